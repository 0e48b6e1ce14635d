"""An evaluation under some resamples: what its overall and its per-class metrics share."""

from yolo_postopt.evaluation.metrics.average_precision import average_over_classes, compute_average_precision
from yolo_postopt.evaluation.metrics.counts import ConfusionCounts, MetricArrays
from yolo_postopt.evaluation.replay import Evaluation
from yolo_postopt.evaluation.resampling import ResamplingWeights


class ResampledMetrics:
    def __init__(self, evaluation: Evaluation, resamples: ResamplingWeights) -> None:
        self.counts = ConfusionCounts.from_matches(evaluation.thresholded_matches, resamples)
        self._average_precision = compute_average_precision(evaluation.all_matches, resamples)
        self._class_weights = resamples.class_weights

    def compute_metrics(self) -> MetricArrays:
        return average_over_classes(self._average_precision, self._class_weights) | self.counts.compute_metrics()

    def compute_class_metrics(self) -> MetricArrays:
        """Return each metric as `(resample_count, class_count)`."""
        return {"map": self._average_precision.mean(axis=2), **self.counts.compute_class_metrics()}
