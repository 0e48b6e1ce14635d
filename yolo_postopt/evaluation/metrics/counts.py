"""Metrics at fixed confidence thresholds and `match_iou`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from yolo_postopt.evaluation.matching import Matches
from yolo_postopt.evaluation.metrics.image_counts import ImageCounts
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.evaluation.statistics import STATISTICS

MetricArrays = dict[str, np.ndarray]  # by metric name, one value per resample


def compute_fbeta(
    true_positives: np.ndarray, detections: np.ndarray, ground_truth: np.ndarray, beta: float = 1.0
) -> np.ndarray:
    """Return the F-beta score for these counts."""
    return (1 + beta**2) * true_positives / np.maximum(beta**2 * ground_truth + detections, 1e-9)


@dataclass(frozen=True)
class ClassCounts:
    """Counts of shape `(resample_count, class_count)`."""

    true_positives: np.ndarray
    detections: np.ndarray
    ground_truth: np.ndarray

    def compute_class_fbeta(self, beta: float = 1.0) -> np.ndarray:
        return compute_fbeta(self.true_positives, self.detections, self.ground_truth, beta)

    def compute_mean_fbeta(self, beta: float = 1.0) -> np.ndarray:
        """Return the mean over the classes that have ground truth."""
        return self.compute_class_fbeta(beta).sum(axis=1) / (self.ground_truth > 0).sum(axis=1).clip(1)

    def compute_class_metrics(self) -> MetricArrays:
        """Return precision, recall and F1, each `(resample_count, class_count)`."""
        return {
            "precision": self.true_positives / self.detections.clip(1),
            "recall": self.true_positives / self.ground_truth.clip(1),
            "f1": self.compute_class_fbeta(),
        }

    def compute_metrics(self) -> MetricArrays:
        """F1 is the mean over classes; the other metrics pool all boxes."""
        true_positives, detections = self.true_positives.sum(axis=1), self.detections.sum(axis=1)
        ground_truth = self.ground_truth.sum(axis=1)
        return {
            "f1": self.compute_mean_fbeta(),
            "precision": true_positives / detections.clip(1),
            "recall": true_positives / ground_truth.clip(1),
            "misses": ground_truth - true_positives,
            "false_alarms": detections - true_positives,
        }


@dataclass(frozen=True)
class ConfusionCounts(ClassCounts):
    """Adds counts of shape `(resample_count,)`, and the counts of the decision per image.

    Attributes:
        count_errors: The sum of the absolute error of each image's box count.
        decisions: Whether an image has any box, counted as one class.
        sum_over_images: Returns the weighted sum of an `(image_count, class_count)` function of `ImageCounts`.
    """

    duplicates: np.ndarray
    double_labels: np.ndarray
    count_errors: np.ndarray
    images: np.ndarray
    decisions: ClassCounts
    sum_over_images: Callable[[Callable[[ImageCounts], Any]], np.ndarray]

    @classmethod
    def from_matches(
        cls, matches: Matches, resamples: ResamplingWeights, mask: np.ndarray | None = None
    ) -> "ConfusionCounts":
        """Count thresholded `matches`. A `(resample_count, len(matches))` mask gives each resample its own rows."""
        weights = resamples.weights.take(matches.images, 1)
        weights = weights if mask is None else weights * mask

        def count_by_key(keys: np.ndarray, key_count: int, rows: np.ndarray | slice = np.s_[:]) -> np.ndarray:
            selected_keys = keys[rows].astype(np.intp)
            return np.stack([np.bincount(selected_keys, row_weights[rows], key_count) for row_weights in weights])

        @cache
        def list_image_counts() -> list[ImageCounts]:
            subsets = [matches] if mask is None else map(matches.take, mask)
            return [ImageCounts.from_matches(subset, resamples) for subset in subsets]

        def sum_over_images(function: Callable[[ImageCounts], Any]) -> np.ndarray:
            all_counts = list_image_counts()
            all_weights = np.split(resamples.weights, len(all_counts))
            return np.vstack([rows @ function(counts) for rows, counts in zip(all_weights, all_counts, strict=True)])

        detections_per_image = count_by_key(matches.images, resamples.image_count)
        has_box, has_object = detections_per_image > 0, resamples.counts_per_image > 0
        decisions = (has_box & has_object, has_box, has_object)
        return cls(
            count_by_key(matches.classes, resamples.class_count, matches.is_true_positive.nonzero()[0]),
            count_by_key(matches.classes, resamples.class_count),
            resamples.ground_truth_counts,
            weights[:, matches.is_duplicate].sum(axis=1, dtype=np.int64),
            weights[:, matches.is_double_label].sum(axis=1, dtype=np.int64),
            np.abs(detections_per_image - resamples.weights * resamples.counts_per_image).sum(axis=1),
            resamples.weights.sum(axis=1, dtype=np.int64).clip(1),
            ClassCounts(*((resamples.weights * flags).sum(axis=1, keepdims=True, dtype=float) for flags in decisions)),
            sum_over_images,
        )

    @cached_property
    def class_decisions(self) -> ClassCounts:
        """The counts of whether an image has any box of each class."""
        return ClassCounts(
            self.sum_over_images(lambda counts: counts.to_decisions().true_positives),
            self.sum_over_images(lambda counts: counts.detections.sign()),
            self.sum_over_images(lambda counts: counts.ground_truth.sign()),
        )

    def compute_class_count_errors(self) -> np.ndarray:
        """Return `(resample_count, class_count)`: the mean absolute error of each class's box count per image."""
        return self.sum_over_images(lambda counts: abs(counts.detections - counts.ground_truth)) / self.images[:, None]

    def compute_class_metrics(self) -> MetricArrays:
        decision_metrics = self.class_decisions.compute_class_metrics()
        return super().compute_class_metrics() | {
            "image_precision": decision_metrics["precision"],
            "image_recall": decision_metrics["recall"],
            "count_error": self.compute_class_count_errors(),
            "count_bias": (self.detections - self.ground_truth) / self.images[:, None],
        }

    def compute_metrics(self) -> MetricArrays:
        decision_metrics = self.decisions.compute_class_metrics()
        return super().compute_metrics() | {
            "image_precision": decision_metrics["precision"][:, 0],
            "image_recall": decision_metrics["recall"][:, 0],
            "duplicates": self.duplicates,
            "double_labels": self.double_labels,
            "count_error": self.count_errors / self.images,
        }


def compute_calibration_error(matches: Matches) -> float:
    """Return the expected calibration error: the mean gap between score and precision, over bins of score."""
    bin_count = STATISTICS.calibration_bin_count
    matches = matches.take((matches.scores > np.float32(STATISTICS.calibration_min_score)) & ~matches.is_ignored)
    bins = np.minimum(matches.scores * bin_count, bin_count - 1).astype(np.int64)
    return float(np.abs(np.bincount(bins, matches.scores - matches.is_true_positive)).sum() / max(len(matches), 1))
