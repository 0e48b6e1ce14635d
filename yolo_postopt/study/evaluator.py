"""The interface through which the search and the selection score trials, whatever data a study tunes on."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES
from yolo_postopt.evaluation.metrics.counts import MetricArrays
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.objectives.definitions import Objective

INFEASIBLE_SCORE = -1e10  # below the value of any objective


@dataclass(frozen=True)
class TrialConfig:
    """A recipe without thresholds and fitted fields, and the indices of its views in the study's search space."""

    recipe: Recipe
    view_indices: tuple[int, ...] = BASELINE_VIEW_INDICES

    def truncate(self, step_count: int) -> "TrialConfig":
        """Return the configuration with only its first `step_count` steps."""
        recipe = self.recipe.model_copy(update={"steps": self.recipe.steps[:step_count]})
        return TrialConfig(recipe, self.view_indices)


@dataclass(frozen=True, kw_only=True)
class TrialScores:
    """A trial's scores, with one value per resample. Resample 0 has all data, and resample `k + 1` all but fold `k`.

    Attributes:
        metrics: The metrics by name, including `objective`.
        selection_scores: What ranks trials; higher is better. It is the signed objective minus the penalty for
            redundant detections. If a constraint is not met, a multiple of `INFEASIBLE_SCORE` is added.
        double_label_penalties: The part of that penalty that is due to double labels.
        weighted_map: The mAP with less weight on rare classes. It ranks views if `Objective.ranks_views_by_map`.
    """

    metrics: MetricArrays
    selection_scores: np.ndarray
    double_label_penalties: np.ndarray
    weighted_map: np.ndarray


ScoresT = TypeVar("ScoresT", bound=TrialScores)
OutputT = TypeVar("OutputT")


class Evaluator(Protocol[ScoresT, OutputT]):
    """Scores trials on fixed data with fixed folds.

    `ScoresT` is the evaluator's subclass of `TrialScores`, and `OutputT` is its representation of a recipe's output on
    all data. The search and the selection do not inspect an output; they only pass it back to the evaluator.

    Attributes:
        objective: What the study optimizes, with its constraints.
        recorded_metrics: The names of the metrics that are stored with each trial.
    """

    objective: Objective
    recorded_metrics: tuple[str, ...]

    @property
    def baseline_output(self) -> OutputT:
        """The output of the baseline recipe."""

    def count_classes(self) -> int:
        """Return the number of classes that the detector can report."""

    def count_groups(self) -> int:
        """Return the number of independent units that the folds and the bootstrap draw from."""

    def get_scoring_method(self) -> tuple[str, ...]:
        """Return names that identify how metrics are computed. A stored trial with other names is scored again."""

    def evaluate_trial(self, config: TrialConfig, *, exact: bool = False, hypothesis_count: int = 1) -> ScoresT:
        """Return the cross-validated scores of a trial.

        Args:
            config: The trial.
            exact: If false, estimators may approximate their fits, and a step with the tag `defers_fit` is not fitted.
            hypothesis_count: The divisor of the error budget under which the constraints are certified.
        """

    def measure_milliseconds(self, config: TrialConfig) -> float:
        """Return the post-processing time per image that the trial's recipe has once it is fitted."""

    def get_out_of_fold_output(self, result: ScoresT) -> OutputT:
        """Return a trial's output, in which each fold is processed as fitted and thresholded without that fold."""

    def compute_fold_metrics(self, output: OutputT) -> MetricArrays:
        """Return the metrics of `output` on all data, and then on all data without each fold."""

    def compute_bootstrap_metrics(self, output: OutputT) -> MetricArrays:
        """Return the metrics of `output` on each bootstrap resample. Every call uses the same resamples."""
