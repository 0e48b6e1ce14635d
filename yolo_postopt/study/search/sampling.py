"""Proposing trials at a cost that does not grow with their number."""

import optuna
from optuna.trial import FrozenTrial, TrialState

_BEST_COUNT, _RECENT_COUNT, _REFRESH_INTERVAL = 20, 60, 40


def list_finished_trials(study: optuna.Study) -> list[FrozenTrial]:
    return study.get_trials(deepcopy=False, states=(TrialState.COMPLETE,))


class BoundedHistory:
    """An in-memory copy of the best and the most recent trials of `study`, which its sampler reads in its place.

    TPE reads its whole history for every parameter of every trial. A refresh also brings in the trials of other
    processes that share `study`.
    """

    def __init__(self, study: optuna.Study) -> None:
        self._study, self._proposal_count = study, 0

    def ask(self) -> optuna.Trial:
        if self._proposal_count % _REFRESH_INTERVAL == 0:
            trials = list_finished_trials(self._study)
            best = sorted(trials[:-_RECENT_COUNT], key=lambda trial: -trial.values[0])[:_BEST_COUNT]
            self._copy = optuna.create_study(direction="maximize", sampler=self._study.sampler)
            for trial in (*best, *trials[-_RECENT_COUNT:]):
                self._copy.add_trial(
                    optuna.trial.create_trial(params=trial.params, distributions=trial.distributions, value=trial.value)
                )
        self._proposal_count += 1
        return self._copy.ask()

    def tell(self, trial: optuna.Trial, value: float) -> None:
        self._copy.tell(trial, value)
