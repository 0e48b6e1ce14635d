"""Metrics at fixed confidence thresholds and `match_iou`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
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
        """Return the mean F-beta score over the classes that have ground truth."""
        class_counts = (self.ground_truth > 0).sum(axis=1)
        return self.compute_class_fbeta(beta).sum(axis=1) / class_counts.clip(1)

    def compute_class_metrics(self) -> MetricArrays:
        """Return precision, recall and F1, each `(resample_count, class_count)`."""
        return {
            "precision": self.true_positives / self.detections.clip(1),
            "recall": self.true_positives / self.ground_truth.clip(1),
            "f1": self.compute_class_fbeta(),
        }

    def compute_metrics(self) -> MetricArrays:
        """Return each metric per resample. F1 is the mean over classes; the other metrics pool all boxes."""
        true_positives = self.true_positives.sum(axis=1)
        detections = self.detections.sum(axis=1)
        ground_truth = self.ground_truth.sum(axis=1)
        return {
            "f1": self.compute_mean_fbeta(),
            "precision": true_positives / detections.clip(1),
            "recall": true_positives / ground_truth.clip(1),
            "misses": ground_truth - true_positives,
            "false_alarms": detections - true_positives,
        }


def _sum_by_key(keys: np.ndarray, weights: np.ndarray, key_count: int) -> np.ndarray:
    """Return `(resample_count, key_count)` sums of the `(resample_count, len(keys))` weights."""
    keys = keys.astype(np.intp)
    return np.stack([np.bincount(keys, row_weights, key_count) for row_weights in weights])


def _count_decisions(has_box: np.ndarray, resamples: ResamplingWeights) -> ClassCounts:
    """Count the images with any box and with any object, as one class. `has_box` has a row per resample."""

    def count_images(mask: np.ndarray) -> np.ndarray:
        return (resamples.weights * mask).sum(axis=1, keepdims=True, dtype=float)

    has_object = resamples.counts_per_image > 0
    return ClassCounts(
        true_positives=count_images(has_box & has_object),
        detections=count_images(has_box),
        ground_truth=count_images(has_object),
    )


class ImageCountSums:
    """Sums functions of `ImageCounts` over the images of each resample. Most objectives need none, so it is lazy."""

    def __init__(self, matches: Matches, resamples: ResamplingWeights, mask: np.ndarray | None) -> None:
        self._matches = matches
        self._resamples = resamples
        self._mask = mask
        self._image_counts: list[ImageCounts] | None = None

    def _list_image_counts(self) -> list[ImageCounts]:
        """Return the counts of each resample, or without a mask the one set of counts that all resamples share."""
        if self._mask is None:
            return [ImageCounts.from_matches(self._matches, self._resamples)]
        return [ImageCounts.from_matches(self._matches.take(rows), self._resamples) for rows in self._mask]

    def compute_sum(self, function: Callable[[ImageCounts], Any]) -> np.ndarray:
        """Return `(resample_count, class_count)` sums of the `(image_count, class_count)` result of `function`."""
        if self._image_counts is None:
            self._image_counts = self._list_image_counts()
        weight_blocks = np.split(self._resamples.weights, len(self._image_counts))
        pairs = zip(weight_blocks, self._image_counts, strict=True)
        return np.vstack([weights @ function(counts) for weights, counts in pairs])


@dataclass(frozen=True, kw_only=True)
class ConfusionCounts(ClassCounts):
    """The counts per class, plus totals of shape `(resample_count,)` and the counts of the decision per image.

    Attributes:
        count_errors: The sum of the absolute error of each image's box count.
        images: The number of images, at least 1.
        decisions: Whether an image has any box, counted as one class.
    """

    duplicates: np.ndarray
    double_labels: np.ndarray
    count_errors: np.ndarray
    images: np.ndarray
    decisions: ClassCounts
    image_sums: ImageCountSums

    @classmethod
    def from_matches(
        cls, matches: Matches, resamples: ResamplingWeights, mask: np.ndarray | None = None
    ) -> "ConfusionCounts":
        """Count thresholded `matches`. A `(resample_count, len(matches))` mask gives each resample its own rows."""
        weights = resamples.weights.take(matches.images, axis=1)
        if mask is not None:
            weights = weights * mask
        positive_rows = np.flatnonzero(matches.is_true_positive)
        positive_weights = weights.take(positive_rows, axis=1)
        detections_per_image = _sum_by_key(matches.images, weights, resamples.image_count)
        objects_per_image = resamples.weights * resamples.counts_per_image
        return cls(
            true_positives=_sum_by_key(matches.classes[positive_rows], positive_weights, resamples.class_count),
            detections=_sum_by_key(matches.classes, weights, resamples.class_count),
            ground_truth=resamples.ground_truth_counts,
            duplicates=weights[:, matches.is_duplicate].sum(axis=1, dtype=np.int64),
            double_labels=weights[:, matches.is_double_label].sum(axis=1, dtype=np.int64),
            count_errors=np.abs(detections_per_image - objects_per_image).sum(axis=1),
            images=resamples.weights.sum(axis=1, dtype=np.int64).clip(1),
            decisions=_count_decisions(detections_per_image > 0, resamples),
            image_sums=ImageCountSums(matches, resamples, mask),
        )

    @cached_property
    def class_decisions(self) -> ClassCounts:
        """The counts of whether an image has any box of each class."""
        return ClassCounts(
            true_positives=self.image_sums.compute_sum(lambda counts: counts.to_decisions().true_positives),
            detections=self.image_sums.compute_sum(lambda counts: counts.detections.sign()),
            ground_truth=self.image_sums.compute_sum(lambda counts: counts.ground_truth.sign()),
        )

    def compute_class_count_errors(self) -> np.ndarray:
        """Return `(resample_count, class_count)`: the mean absolute error of each class's box count per image."""
        errors = self.image_sums.compute_sum(lambda counts: abs(counts.detections - counts.ground_truth))
        return errors / self.images[:, None]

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
    gaps = np.bincount(bins, matches.scores - matches.is_true_positive)
    return float(np.abs(gaps).sum() / max(len(matches), 1))
