"""Estimating a recipe's `trust` from the labels."""

import numpy as np

from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES, Capture
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.objectives.support import ClassSupport
from yolo_postopt.ops.trust import KNOT_STEP, measure_images, measure_sizes
from yolo_postopt.recipe.trust import KNOTS, Curve, Trust
from yolo_postopt.recipe.views import InputConfig
from yolo_postopt.structures.class_map import ClassMap

_DECIMALS = 2
_MIN_PEAK_FRACTION = 0.9


def _rate_evidence(counts: np.ndarray, count_range: tuple[float, float]) -> np.ndarray:
    """Return the trust for these `counts`: 0 up to the first end of `count_range`, and 1 from the second."""
    return np.interp(counts, count_range, (0, 1)).round(_DECIMALS)


def sum_in_ranges(coordinates: np.ndarray, weights: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
    """Return for each range, from `lows` up to `highs`, the sum of the `weights` of the `coordinates` in it."""
    order = np.argsort(coordinates)
    sorted_coordinates = coordinates[order]
    totals = np.append(0, weights[order].cumsum())
    return totals[sorted_coordinates.searchsorted(highs)] - totals[sorted_coordinates.searchsorted(lows)]


def _count_narrow_peak(coordinates: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return per knot half the weight of a peak that fits between two knots, where neither has weight on both sides.

    A fixed camera on equal parts gives such a peak. Without one, all counts are 0.
    """
    center = np.median(coordinates) if len(coordinates) else 0.0
    peak_weight = weights[np.abs(coordinates - center) <= KNOT_STEP / 2].sum()
    is_narrow = peak_weight >= _MIN_PEAK_FRACTION * weights.sum()
    is_adjacent = np.abs(KNOTS - center) <= KNOT_STEP
    return np.where(is_narrow & is_adjacent, peak_weight / 2, 0.0)


def _fit_curve(coordinates: np.ndarray, weights: np.ndarray, count_range: tuple[float, float]) -> Curve:
    """Rate each knot by the weight near it on both sides. The lesser side counts, so trust never extrapolates."""
    lower_counts = sum_in_ranges(coordinates, weights, KNOTS - STATISTICS.trust_radius, KNOTS)
    upper_counts = sum_in_ranges(coordinates, weights, KNOTS, KNOTS + STATISTICS.trust_radius)
    counts = np.minimum(lower_counts, upper_counts)
    counts = np.maximum(counts, _count_narrow_peak(coordinates, weights))
    values = _rate_evidence(counts, count_range)
    first = last = 0
    if values.any():
        first, last = np.flatnonzero(values)[[0, -1]]
    return Curve(start=KNOTS[first], values=values[first : last + 1].tolist())


def estimate_trust(capture: Capture, support: ClassSupport, input_config: InputConfig) -> Trust:
    """Return the trust that the labels of `capture` justify. Related images are discounted."""
    size_frame = input_config.get_size_frame()
    image_weights = ResamplingWeights.from_capture(capture).independence_weights
    ground_truth = capture.counted_ground_truth
    label_sizes = measure_sizes(ground_truth, capture.candidates.image_sizes, size_frame)
    label_weights = image_weights[ground_truth.get_image_indices()]
    baseline_candidates = capture.candidates.select_views(BASELINE_VIEW_INDICES)
    mean_sizes, crowding = measure_images(baseline_candidates, np.ones(1), size_frame).T
    class_trust = _rate_evidence(support.effective_counts, STATISTICS.trust_class_counts)
    get_key = ClassMap(capture.names).get_key
    class_ids = np.flatnonzero((class_trust < 1) & ~support.is_untuned).tolist()
    classes = {"default" if input_config.single_cls else get_key(index): class_trust[index] for index in class_ids}
    return Trust(
        box_size=_fit_curve(label_sizes, label_weights, STATISTICS.trust_label_counts),
        mean_size=_fit_curve(mean_sizes, image_weights, STATISTICS.trust_image_counts),
        crowding=_fit_curve(crowding, image_weights, STATISTICS.trust_image_counts),
        classes=classes,
    )
