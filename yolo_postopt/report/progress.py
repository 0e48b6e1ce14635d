"""The progress bar of a search."""

from contextlib import AbstractContextManager

from yolo_postopt.objectives.names import format_objective
from yolo_postopt.study.search.trials import Trial
from yolo_postopt.utils.logging import create_progress_bar


class TrialProgress(AbstractContextManager["TrialProgress"]):
    """Counts trials, and shows the best one so far."""

    def __init__(self, trial_count: int, objective_name: str) -> None:
        self._bar = create_progress_bar("Tuning", total=trial_count)
        self._objective_name = objective_name
        self._best_score = -float("inf")

    def __exit__(self, *exception_info: object) -> None:
        self._bar.close()

    def update(self, trial: Trial) -> None:
        if trial.is_allowed and trial.selection_scores[0] > self._best_score:
            self._best_score = trial.selection_scores[0]
            value = format_objective(self._objective_name, trial.metrics["objective"])
            self._bar.set_description_str(f"Tuning: {self._objective_name} {value} with {trial.method}", refresh=False)
        self._bar.update()
        if self._bar.n >= self._bar.total:  # before the holdout, which has its own progress bar
            self._bar.close()
