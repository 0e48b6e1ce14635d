"""The overall and the per-class metrics of an evaluation under some resamples."""

import numpy as np

from yolo_postopt.evaluation.metrics.average_precision import average_over_classes, compute_average_precision
from yolo_postopt.evaluation.metrics.counts import ConfusionCounts, MetricArrays
from yolo_postopt.evaluation.replay import Evaluation
from yolo_postopt.evaluation.resampling import ResamplingWeights


class ResampledMetrics:
    """Computes the counts and the average precision once, on first use, for both kinds of metrics.

    It does not use `cached_property`, whose lock in Python 3.11 would serialize all instances across threads.
    """

    def __init__(self, evaluation: Evaluation, resamples: ResamplingWeights) -> None:
        self._evaluation = evaluation
        self._resamples = resamples
        self._counts: ConfusionCounts | None = None
        self._average_precision: np.ndarray | None = None

    @property
    def counts(self) -> ConfusionCounts:
        if self._counts is None:
            self._counts = ConfusionCounts.from_matches(self._evaluation.thresholded_matches, self._resamples)
        return self._counts

    def _get_average_precision(self) -> np.ndarray:
        if self._average_precision is None:
            self._average_precision = compute_average_precision(self._evaluation.all_matches, self._resamples)
        return self._average_precision

    def compute_metrics(self) -> MetricArrays:
        """Return each metric as `(resample_count,)`."""
        map_metrics = average_over_classes(self._get_average_precision(), self._resamples.class_weights)
        return map_metrics | self.counts.compute_metrics()

    def compute_class_metrics(self) -> MetricArrays:
        """Return each metric as `(resample_count, class_count)`."""
        return {"map": self._get_average_precision().mean(axis=2), **self.counts.compute_class_metrics()}
