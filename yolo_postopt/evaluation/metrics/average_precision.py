"""Average precision (AP) under any weighting of the images."""

import numpy as np

from yolo_postopt.evaluation.matching import Matches
from yolo_postopt.evaluation.protocols.overlaps import IOU_THRESHOLDS
from yolo_postopt.evaluation.protocols.tasks import EXCLUDED_FROM_AP
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.ops.numba.sorting import argsort_ascending
from yolo_postopt.structures.detections import compute_offsets
from yolo_postopt.utils.jit import kernel, max2

_RECALLS = np.linspace(0, 1, 101)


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
    resample_count, class_count = ground_truth_counts.shape
    result = np.zeros((resample_count * class_count, level_count))
    # Per level and true positive: the weighted numbers of true positives and of detections up to it. Of the copies of
    # one detection, the last has the highest precision, so the envelope needs no other.
    curves = np.empty((level_count, int(max_count) + 1, 2), np.int32)
    lengths, positive_counts, ignored_counts = np.empty((3, level_count), np.int64)
    for resample in range(resample_count):
        for class_id in range(class_count):
            total, detection_count = ground_truth_counts[resample, class_id], 0
            if total == 0:
                continue
            for level in range(level_count):
                lengths[level] = positive_counts[level] = ignored_counts[level] = 0
            for row in range(np.uint64(class_offsets[class_id]), np.uint64(class_offsets[class_id + 1])):
                weight = np.int64(weights[resample, np.uint64(images[row])])
                positive_bits, ignored = np.int64(true_positive_bits[row]), np.int64(ignored_bits[row])
                detection_count += weight * (not ignored & EXCLUDED_FROM_AP)
                if not (positive_bits | ignored) * weight or ignored & EXCLUDED_FROM_AP:
                    continue
                for level in range(np.uint64(level_count)):  # without a branch, which would be unpredictable
                    is_positive, length = positive_bits >> np.int64(level) & 1, np.uint64(lengths[level])
                    ignored_counts[level] += weight * (ignored >> np.int64(level) & 1)
                    positive_counts[level] += weight * is_positive
                    curves[level, length, 0] = positive_counts[level]
                    curves[level, length, 1] = detection_count - ignored_counts[level]
                    lengths[level] += is_positive
            for level in range(level_count):
                # The mean reads the precision envelope at the first true positive that reaches each recall, and the
                # trapezoidal rule at the first one beyond it.
                index, envelope, area = lengths[level] - 1, 0.0, 0.0
                recall = positive_counts[level] / total
                for point in range(len(recalls) - 1, -1, -1):
                    while index >= 0 and (recall > recalls[point] or (uses_mean and recall == recalls[point])):
                        envelope = max2(envelope, curves[level, index, 0] / curves[level, index, 1])
                        index -= 1
                        recall = curves[level, max2(index, 0), 0] / total
                    area += envelope if uses_mean or 0 < point < len(recalls) - 1 else envelope / 2
                result[resample * class_count + class_id, level] = area / (len(recalls) - 1 + uses_mean)
    return result


def compute_average_precision(matches: Matches, resamples: ResamplingWeights) -> np.ndarray:
    """Return `(resample_count, class_count, len(IOU_THRESHOLDS))`; 0 for a class without ground truth."""
    order = argsort_ascending(matches.classes.view(np.uint32), np.array([0, len(matches)]))
    class_offsets = compute_offsets(np.bincount(matches.classes, minlength=resamples.class_count))
    average_precision = _compute_average_precision(
        matches.images[order], matches.true_positive_bits[order], matches.ignored_bits[order], class_offsets,
        resamples.weights, resamples.ground_truth_counts, resamples.ground_truth_counts.max(initial=0), _RECALLS,
        len(IOU_THRESHOLDS), resamples.ap_integration == "mean",
    )  # fmt: skip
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
