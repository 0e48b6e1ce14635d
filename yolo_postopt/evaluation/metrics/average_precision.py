"""Average precision (AP) under any weighting of the images."""

import numpy as np

from yolo_postopt.evaluation.matching import Matches
from yolo_postopt.evaluation.protocols.overlaps import IOU_THRESHOLDS
from yolo_postopt.evaluation.protocols.tasks import EXCLUDED_FROM_AP
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.ops.numba.sorting import argsort_ascending
from yolo_postopt.structures.detections import compute_offsets
from yolo_postopt.utils.jit import inline_helper, kernel, max2

_RECALLS = np.linspace(0, 1, 101)


@inline_helper
def _integrate_curve(
    curves: np.ndarray,
    level: int,
    length: int,
    max_recall: float,
    ground_truth_count: float,
    recalls: np.ndarray,
    uses_mean: bool,
) -> float:
    """Return the area under the precision envelope of the first `length` points of `curves[level]`.

    The mean reads the envelope at the first true positive that reaches each of `recalls`, and the trapezoidal rule at
    the first one beyond it.
    """
    index = length - 1
    recall = max_recall
    envelope = 0.0
    area = 0.0
    for point in range(len(recalls) - 1, -1, -1):
        while index >= 0 and (recall > recalls[point] or (uses_mean and recall == recalls[point])):
            envelope = max2(envelope, curves[level, index, 0] / curves[level, index, 1])
            index -= 1
            recall = curves[level, max2(index, 0), 0] / ground_truth_count
        area += envelope if uses_mean or 0 < point < len(recalls) - 1 else envelope / 2
    return area / (len(recalls) if uses_mean else len(recalls) - 1)


@kernel
def _compute_average_precision(
    images: np.ndarray,
    true_positive_bits: np.ndarray,
    ignored_bits: np.ndarray,
    class_offsets: np.ndarray,
    weights: np.ndarray,
    ground_truth_counts: np.ndarray,
    max_count: float,
    recalls: np.ndarray,
    level_count: int,
    uses_mean: bool,
) -> np.ndarray:
    """Return `(resample_count * class_count, level_count)`. The rows are sorted by class and descending score."""
    resample_count, class_count = ground_truth_counts.shape
    result = np.zeros((resample_count * class_count, level_count))
    # Per level and true positive: the weighted numbers of true positives and of detections up to it. Of the copies of
    # one detection, the last has the highest precision, so the envelope needs no other.
    curves = np.empty((level_count, int(max_count) + 1, 2), np.int32)
    lengths, positive_counts, ignored_counts = np.empty((3, level_count), np.int64)
    for resample in range(resample_count):
        for class_id in range(class_count):
            ground_truth_count = ground_truth_counts[resample, class_id]
            if ground_truth_count == 0:
                continue
            detection_count = 0
            for level in range(level_count):
                lengths[level] = positive_counts[level] = ignored_counts[level] = 0
            for row in range(np.uint64(class_offsets[class_id]), np.uint64(class_offsets[class_id + 1])):
                weight = np.int64(weights[resample, np.uint64(images[row])])
                positive = np.int64(true_positive_bits[row])
                ignored = np.int64(ignored_bits[row])
                if ignored & EXCLUDED_FROM_AP:
                    continue
                detection_count += weight
                if (positive | ignored) * weight == 0:  # one test for both factors, because neither is predictable
                    continue
                for level in range(np.uint64(level_count)):  # without a branch, which would be unpredictable
                    positive_bit = (positive >> np.int64(level)) & 1
                    ignored_bit = (ignored >> np.int64(level)) & 1
                    length = np.uint64(lengths[level])
                    ignored_counts[level] += weight * ignored_bit
                    positive_counts[level] += weight * positive_bit
                    curves[level, length, 0] = positive_counts[level]
                    curves[level, length, 1] = detection_count - ignored_counts[level]
                    lengths[level] += positive_bit
            for level in range(level_count):
                max_recall = positive_counts[level] / ground_truth_count
                result[resample * class_count + class_id, level] = _integrate_curve(
                    curves, level, lengths[level], max_recall, ground_truth_count, recalls, uses_mean
                )
    return result


def compute_average_precision(matches: Matches, resamples: ResamplingWeights) -> np.ndarray:
    """Return `(resample_count, class_count, len(IOU_THRESHOLDS))`; 0 for a class without ground truth."""
    order = argsort_ascending(matches.classes.view(np.uint32), np.array([0, len(matches)]))
    class_offsets = compute_offsets(np.bincount(matches.classes, minlength=resamples.class_count))
    average_precision = _compute_average_precision(
        images=matches.images[order],
        true_positive_bits=matches.true_positive_bits[order],
        ignored_bits=matches.ignored_bits[order],
        class_offsets=class_offsets,
        weights=resamples.weights,
        ground_truth_counts=resamples.ground_truth_counts,
        max_count=resamples.ground_truth_counts.max(initial=0),
        recalls=_RECALLS,
        level_count=len(IOU_THRESHOLDS),
        uses_mean=resamples.ap_integration == "mean",
    )
    return average_precision.reshape(len(resamples), resamples.class_count, -1)


def average_over_classes(average_precision: np.ndarray, class_weights: np.ndarray) -> dict[str, np.ndarray]:
    """Return `map` (mAP50-95) and `map50` per resample."""
    return {
        "map": (average_precision.mean(axis=2) * class_weights).sum(axis=1),
        "map50": (average_precision[..., 0] * class_weights).sum(axis=1),
    }


def compute_map(matches: Matches, resamples: ResamplingWeights) -> dict[str, np.ndarray]:
    """Return `map` and `map50` per resample, over the classes that have ground truth."""
    return average_over_classes(compute_average_precision(matches, resamples), resamples.class_weights)
