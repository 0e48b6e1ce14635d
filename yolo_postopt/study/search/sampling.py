"""Proposing trials at a cost that does not grow with their number."""

import optuna
from optuna.trial import FrozenTrial, TrialState

_BEST_COUNT = 20
_RECENT_COUNT = 60
_REFRESH_INTERVAL = 40  # proposals


def list_finished_trials(study: optuna.Study) -> list[FrozenTrial]:
    return study.get_trials(deepcopy=False, states=(TrialState.COMPLETE,))


class BoundedHistory:
    """An in-memory copy of the best and the most recent trials of `study`, which its sampler reads instead of `study`.

    TPE reads its whole history for every parameter of every trial. A refresh also brings in the trials of other
    processes that share `study`.
    """

    def __init__(self, study: optuna.Study) -> None:
        self._study = study
        self._proposal_count = 0

    def ask(self) -> optuna.Trial:
        if self._proposal_count % _REFRESH_INTERVAL == 0:
            self._copy = self._copy_history()
        self._proposal_count += 1
        return self._copy.ask()

    def tell(self, trial: optuna.Trial, value: float) -> None:
        self._copy.tell(trial, value)

    def _copy_history(self) -> optuna.Study:
        trials = list_finished_trials(self._study)
        best_trials = sorted(trials[:-_RECENT_COUNT], key=lambda trial: -trial.values[0])[:_BEST_COUNT]
        copy = optuna.create_study(direction="maximize", sampler=self._study.sampler)
        for trial in (*best_trials, *trials[-_RECENT_COUNT:]):
            copy.add_trial(
                optuna.trial.create_trial(params=trial.params, distributions=trial.distributions, value=trial.value)
            )
        return copy
