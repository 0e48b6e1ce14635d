"""A finished trial, and the comparisons between trials that the search and the selection share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from yolo_postopt.study.evaluator import TrialConfig
from yolo_postopt.study.spaces.step_space import Point


@dataclass(frozen=True, kw_only=True)
class Trial:
    """A finished trial. Each array has one value for all data, and then one for all data without each fold.

    Attributes:
        selection_scores: What ranks trials; higher is better.
        double_label_penalties: The penalty for double labels that is subtracted in `selection_scores`.
        view_scores: What ranks trials that differ in their views only.
        is_allowed: Whether it satisfies `max_ms` and uses only eligible views.
        is_predefined: Whether its steps were chosen before any data was seen.
    """

    number: int
    config: TrialConfig
    parameters: Point
    metrics: dict[str, float]
    selection_scores: np.ndarray
    double_label_penalties: np.ndarray
    view_scores: np.ndarray
    is_allowed: bool
    is_predefined: bool
    seconds: float

    @property
    def method(self) -> str:
        """The names of the trial's methods, such as `nms + vote`."""
        optional_methods = [name for name, value in self.parameters.items() if value is True and "." not in name]
        return " + ".join([self.parameters["method"], *optional_methods])


def list_view_trials(trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials that compare the views: those with the first predefined steps after the baseline."""
    method = next((trial.method for trial in trials if trial.number), None)
    return [trial for trial in trials if trial.is_predefined and trial.method == method]


def remove_double_label_credit(scores: np.ndarray, penalties: np.ndarray, is_predefined: np.ndarray) -> np.ndarray:
    """Return `scores`, by trial and resample, with no credit to a searched trial for fewer double labels.

    The search would achieve that by suppressing the weaker of two similar classes.
    """
    if not is_predefined.any():
        return scores
    best_rows = np.where(is_predefined[:, None], scores, -np.inf).argmax(axis=0)
    predefined_penalties = penalties[best_rows, np.arange(penalties.shape[1])]
    credits = (predefined_penalties - penalties).clip(0)
    return np.where(is_predefined[:, None], scores, scores - credits)
