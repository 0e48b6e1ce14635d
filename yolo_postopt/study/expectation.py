"""What to expect of the saved recipe on new images: per class, and as the record that `check` tests."""

from collections.abc import Mapping
from dataclasses import astuple
from typing import Any

import numpy as np

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.metrics.counts import ConfusionCounts
from yolo_postopt.evaluation.metrics.image_counts import ImageCounts
from yolo_postopt.evaluation.metrics.proportions import get_batch_significance
from yolo_postopt.evaluation.metrics.resampled import ResampledMetrics
from yolo_postopt.evaluation.replay import Evaluation
from yolo_postopt.evaluation.resampling import Estimate, ResamplingWeights, compute_margin
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.objectives.definitions import Objective
from yolo_postopt.objectives.names import get_builtin_name, is_fraction
from yolo_postopt.recipe.origin import ClassExpectation, Origin
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.study.config import ObjectiveOptions
from yolo_postopt.study.results import Metrics
from yolo_postopt.study.selection import ESTIMATED_METRICS
from yolo_postopt.utils.selection import select_largest

MAX_RECORDED_CLASSES = 300  # those with the most labels, which keeps a recipe quick to load
_RANGES = {"count_error": (0, np.inf), "count_bias": (-np.inf, np.inf)}
_DIGITS = 4


def _round_values(first: Any, second: Any) -> tuple[float, float]:
    return float(f"{first:.{_DIGITS}g}"), float(f"{second:.{_DIGITS}g}")


class Expectation:
    """`evaluation` is out of fold. `reference` is what gains are measured against, on the same `capture`."""

    def __init__(
        self, capture: Capture, evaluation: Evaluation, reference: Evaluation, objective: Objective, seed: int
    ) -> None:
        self._capture = capture
        self._reference = reference
        self._objective = objective
        self._resamples = resamples = ResamplingWeights.from_bootstrap(capture, seed, includes_original=True)
        scores = ResampledMetrics(evaluation, resamples)
        self._metrics, self._class_metrics = objective.summarize_scores(scores), scores.compute_class_metrics()
        counts = ImageCounts.from_matches(evaluation.thresholded_matches, resamples)
        self._proportions = {
            prefix + metric: selected.measure_proportion(metric, resamples.groups)
            for prefix, selected in (("", counts), ("image_", counts.to_decisions()))
            for metric in ("precision", "recall")
        }

    def measure_gain(self) -> dict[str, Estimate]:
        """Return by metric the gain over `reference` at the saved thresholds, paired by image."""
        before = self._objective.compute_metrics(self._reference, self._resamples)
        estimates = {}
        for name in ESTIMATED_METRICS:
            gains = self._objective.get_sign(name) * (self._metrics[name] - before[name]) + 0.0
            variance = gains[1:].var() * STATISTICS.interval_inflation**2
            estimates[name] = Estimate.from_variance(gains[0], variance, self._capture.count_groups())
        return estimates

    def estimate_metrics(self, reference: Metrics, gain: Mapping[str, Estimate] | None) -> dict[str, Estimate]:
        """Return by metric `reference` plus any `gain`, with the interval for a new set of as many images."""
        estimates = {}
        for name in ESTIMATED_METRICS:
            value = getattr(reference, name) + (self._objective.get_sign(name) * gain[name].value if gain else 0.0)
            # These images and the new ones each have the bootstrap's variance.
            variance = 2 * self._metrics[name][1:].var() * STATISTICS.prediction_inflation**2
            estimate = Estimate.from_variance(value, variance, self._capture.count_groups())
            estimates[name] = Estimate(*np.clip(astuple(estimate), *self._get_range(name)).tolist())
        return estimates

    def _get_range(self, metric: str) -> tuple[float, float]:
        if metric != "objective" or is_fraction(self._objective.name):
            return 0, 1
        return (0 if self._objective.sign < 0 else -np.inf), np.inf

    def list_class_estimates(self) -> list[dict[str, Estimate] | None]:
        """Return by metric the interval for a new set of as many images; None for a class without ground truth."""
        significance, columns = get_batch_significance((1 - STATISTICS.confidence_level) / 2), {}
        for name, values in self._class_metrics.items():
            if proportion := self._proportions.get(name):  # exact near 0 and 1, where the bootstrap has no variance
                bounds = proportion.compute_lower_bound(significance), proportion.compute_upper_bound(significance)
            else:
                margins = compute_margin(2 * values[1:].var(axis=0), self._capture.count_groups())
                bounds = np.clip([values[0] - margins, values[0] + margins], *_RANGES.get(name, (0, 1)))
            columns[name] = np.transpose([values[0], *bounds]).tolist()
        return [
            {name: Estimate(*column[class_id]) for name, column in columns.items()} if count else None
            for class_id, count in enumerate(self._resamples.ground_truth_counts[0])
        ]

    def create_origin(self, config: ObjectiveOptions, estimates: Mapping[str, Estimate], **fields: Any) -> Origin:
        """Return the study's options and the values of `estimates`, with these further `fields`."""
        resamples, metrics, get_key = self._resamples, self._metrics, ClassMap(self._capture.names).get_key
        reference_f1 = ConfusionCounts.from_matches(
            self._reference.thresholded_matches, resamples
        ).compute_class_fbeta()
        gains, counts = self._class_metrics["f1"] - reference_f1, resamples.ground_truth_counts[0]
        class_ids = select_largest(counts, min(int(np.count_nonzero(counts)), MAX_RECORDED_CLASSES))
        classes = {
            get_key(class_id): ClassExpectation(
                groups=round(float(self._proportions["recall"].min_sample_size[class_id]), 2),
                recall=_round_values(*self._proportions["recall"].select_entry(class_id)[:2]),
                precision=_round_values(*self._proportions["precision"].select_entry(class_id)[:2]),
                f1_gain=_round_values(gains[0, class_id], gains[1:, class_id].std()),
            )
            for class_id in class_ids.tolist()
        }
        expected = {name: _round_values(item.value, metrics[name][1:].std()) for name, item in estimates.items()}
        fields |= config.to_objective_settings() | {"objective": get_builtin_name(config.objective)}
        fields |= self._objective.constraints.to_options(self._capture.names)
        return Origin(expected=expected, expected_classes=classes, classes=self._capture.classes, **fields)
