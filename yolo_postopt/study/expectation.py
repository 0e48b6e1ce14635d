"""What to expect of the saved recipe on new images: per class, and as the record that `check` tests."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.metrics.counts import ConfusionCounts, MetricArrays
from yolo_postopt.evaluation.metrics.image_counts import ImageCounts
from yolo_postopt.evaluation.metrics.proportions import Proportion, get_batch_significance
from yolo_postopt.evaluation.metrics.resampled import ResampledMetrics
from yolo_postopt.evaluation.replay import Evaluation
from yolo_postopt.evaluation.resampling import Estimate, ResamplingWeights, compute_margin
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.objectives.config import ObjectiveConfig
from yolo_postopt.objectives.definitions import Objective
from yolo_postopt.objectives.names import get_builtin_name, is_fraction
from yolo_postopt.recipe.origin import ClassExpectation, Origin
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.study.results import Metrics
from yolo_postopt.study.selection import ESTIMATED_METRICS
from yolo_postopt.utils.selection import select_largest

MAX_RECORDED_CLASSES = 300  # those with the most labels, which keeps a recipe quick to load
_CLASS_METRIC_RANGES = {"count_error": (0, np.inf), "count_bias": (-np.inf, np.inf)}  # the others are fractions
_SIGNIFICANT_DIGITS = 4


def _round_values(first: Any, second: Any) -> tuple[float, float]:
    return float(f"{first:.{_SIGNIFICANT_DIGITS}g}"), float(f"{second:.{_SIGNIFICANT_DIGITS}g}")


@dataclass(frozen=True, kw_only=True)
class Expectation:
    """The bootstrap distribution of a recipe's out-of-fold metrics. Resample 0 is `capture` itself.

    Attributes:
        baseline: The output on `capture` that gains are measured against.
        metrics: By name, the value on each resample.
        class_metrics: By name, the value on each resample for each class.
        proportions: Precision and recall by class, of boxes and, with the prefix `image_`, of images.
    """

    capture: Capture
    objective: Objective
    baseline: Evaluation
    resamples: ResamplingWeights
    metrics: MetricArrays
    class_metrics: MetricArrays
    proportions: Mapping[str, Proportion]

    @classmethod
    def from_evaluation(
        cls, out_of_fold: Evaluation, *, baseline: Evaluation, capture: Capture, objective: Objective, seed: int
    ) -> "Expectation":
        resamples = ResamplingWeights.from_bootstrap(capture, seed, includes_original=True)
        resampled_metrics = ResampledMetrics(out_of_fold, resamples)
        box_counts = ImageCounts.from_matches(out_of_fold.thresholded_matches, resamples)
        decision_counts = box_counts.to_decisions()
        proportions = {}
        for metric in ("precision", "recall"):
            proportions[metric] = box_counts.measure_proportion(metric, resamples.groups)
            proportions[f"image_{metric}"] = decision_counts.measure_proportion(metric, resamples.groups)
        return cls(
            capture=capture,
            objective=objective,
            baseline=baseline,
            resamples=resamples,
            metrics=objective.summarize_scores(resampled_metrics),
            class_metrics=resampled_metrics.compute_class_metrics(),
            proportions=proportions,
        )

    def measure_gain(self) -> dict[str, Estimate]:
        """Return by metric the gain over `baseline` at the saved thresholds, paired by image."""
        baseline_metrics = self.objective.compute_metrics(self.baseline, self.resamples)
        estimates = {}
        for name in ESTIMATED_METRICS:
            # Adding 0.0 turns a negative zero into a positive one.
            gains = self.objective.get_sign(name) * (self.metrics[name] - baseline_metrics[name]) + 0.0
            variance = gains[1:].var() * STATISTICS.interval_inflation**2
            estimates[name] = Estimate.from_variance(gains[0], variance, self.capture.count_groups())
        return estimates

    def estimate_metrics(self, baseline: Metrics, gain: Mapping[str, Estimate] | None) -> dict[str, Estimate]:
        """Return by metric `baseline` plus any `gain`, with the interval for a new set of as many images."""
        estimates = {}
        for name in ESTIMATED_METRICS:
            change = self.objective.get_sign(name) * gain[name].value if gain else 0.0
            # These images and the new ones each have the bootstrap's variance.
            variance = 2 * self.metrics[name][1:].var() * STATISTICS.prediction_inflation**2
            estimate = Estimate.from_variance(getattr(baseline, name) + change, variance, self.capture.count_groups())
            estimates[name] = Estimate(*np.clip(astuple(estimate), *self._get_range(name)).tolist())
        return estimates

    def list_class_estimates(self) -> list[dict[str, Estimate] | None]:
        """Return by metric the interval for a new set of as many images; None for a class without ground truth."""
        rows_by_metric = {
            name: np.transpose([values[0], *self._compute_class_bounds(name)]).tolist()
            for name, values in self.class_metrics.items()
        }
        return [
            {name: Estimate(*rows[class_id]) for name, rows in rows_by_metric.items()} if count else None
            for class_id, count in enumerate(self.resamples.ground_truth_counts[0])
        ]

    def create_origin(self, config: ObjectiveConfig, estimates: Mapping[str, Estimate], **fields: Any) -> Origin:
        """Return the study's options and the values of `estimates`, with these further `fields`."""
        expected = {
            name: _round_values(estimate.value, self.metrics[name][1:].std()) for name, estimate in estimates.items()
        }
        fields |= config.to_objective_settings() | {"objective": get_builtin_name(config.objective)}
        fields |= self.objective.constraints.to_options(self.capture.names)
        return Origin(
            expected=expected,
            expected_classes=self._create_class_expectations(),
            classes=self.capture.classes,
            **fields,
        )

    def _get_range(self, metric: str) -> tuple[float, float]:
        if metric != "objective" or is_fraction(self.objective.name):
            return 0, 1
        if self.objective.sign < 0:
            return 0, np.inf
        return -np.inf, np.inf

    def _compute_class_bounds(self, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and the upper bound of each class."""
        if metric in self.proportions:  # exact near 0 and 1, where the bootstrap has no variance
            proportion = self.proportions[metric]
            significance = get_batch_significance((1 - STATISTICS.confidence_level) / 2)
            return proportion.compute_lower_bound(significance), proportion.compute_upper_bound(significance)
        values = self.class_metrics[metric]
        margins = compute_margin(2 * values[1:].var(axis=0), self.capture.count_groups())
        limits = _CLASS_METRIC_RANGES.get(metric, (0, 1))
        return np.clip(values[0] - margins, *limits), np.clip(values[0] + margins, *limits)

    def _create_class_expectations(self) -> dict[str, ClassExpectation]:
        """Return by class key what `check` tests, for the classes with the most labels."""
        baseline_counts = ConfusionCounts.from_matches(self.baseline.thresholded_matches, self.resamples)
        f1_gains = self.class_metrics["f1"] - baseline_counts.compute_class_fbeta()
        label_counts = self.resamples.ground_truth_counts[0]
        class_ids = select_largest(label_counts, min(int(np.count_nonzero(label_counts)), MAX_RECORDED_CLASSES))
        recall = self.proportions["recall"]
        precision = self.proportions["precision"]
        class_map = ClassMap(self.capture.names)
        return {
            class_map.get_key(class_id): ClassExpectation(
                groups=round(float(recall.min_sample_size[class_id]), 2),
                recall=_round_values(*recall.select_entry(class_id)[:2]),
                precision=_round_values(*precision.select_entry(class_id)[:2]),
                f1_gain=_round_values(f1_gains[0, class_id], f1_gains[1:, class_id].std()),
            )
            for class_id in class_ids.tolist()
        }
