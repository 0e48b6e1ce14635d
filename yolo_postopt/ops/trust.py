"""Trust: from 0 to 1, how well the labels of a study cover a box. docs/reference/recipe.md has the formulas."""

import math
from typing import Any, NamedTuple

import numpy as np

from yolo_postopt.ops.dispatch import look_up, operation
from yolo_postopt.ops.numba.neighborhood import measure_box_sides
from yolo_postopt.ops.numba.rescoring import resolve_size_frame
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.model_spec import SizeFrame
from yolo_postopt.utils.jit import helper, kernel, max2, min2

AXES = ("box_size", "mean_size", "crowding")
# A curve has `KNOT_COUNT` values, at steps of `KNOT_STEP` from `MIN_KNOT`, and is linear between them.
MIN_KNOT = -8.0
KNOT_STEP = 0.125
KNOT_COUNT = 129
MIN_MASS = 0.01  # keeps the crowding of a nearly empty image finite
MAX_UNRAISED_SCORE = 0.004  # no box up to this score is raised over its threshold, so predict can drop it early
_MIN_TRUST = 1e-3


class TrustTables(NamedTuple):
    """A recipe's `trust`.

    Attributes:
        curves: `KNOT_COUNT` values for each of `AXES`.
        classes: A class table of trust.
        default_threshold: The threshold of a box without trust.
        tuned_thresholds: The class table of those of a box with full trust; None while a study solves it.
    """

    curves: np.ndarray
    classes: np.ndarray
    default_threshold: float
    tuned_thresholds: np.ndarray | None
    size_frame: SizeFrame


def measure_sizes(detections: Detections, image_sizes: np.ndarray, size_frame: SizeFrame) -> np.ndarray:
    """Return each box's `box_size`."""
    return _measure_sizes(detections.boxes, detections.offsets, image_sizes, tuple(size_frame))


def measure_images(candidates: Candidates, view_weights: np.ndarray, size_frame: SizeFrame) -> np.ndarray:
    """Return each image's `mean_size` and `crowding`. The result is cached, so that trials share it."""
    key = ("trust", view_weights.tobytes(), size_frame)
    if key not in candidates.cache:
        raw = candidates.detections
        sizes = measure_sizes(raw, candidates.image_sizes, size_frame)
        candidates.cache[key] = _measure_images(sizes, raw.scores, raw.view_index, raw.offsets, view_weights)
    return candidates.cache[key]


@operation
def compute_trust(
    detections: Detections, candidates: Candidates, view_weights: np.ndarray, tables: TrustTables
) -> np.ndarray:
    """Return each box's trust: the least of that of its class and of the values of the curves."""
    sizes = measure_sizes(detections, candidates.image_sizes, tables.size_frame)
    images = measure_images(candidates, view_weights, tables.size_frame)
    class_trust = look_up(detections.classes, tables.classes)
    return _apply_curves(class_trust, sizes, images, detections.offsets, tables.curves)


def discount_additions(detections: Detections, trust: Any, tables: TrustTables) -> Any:
    """Return `trust`, squared for the boxes that would not be reported without it: most of those are false."""
    is_addition = detections.scores * detections.prior_ratios <= tables.default_threshold
    return trust - trust * (1 - trust) * is_addition


def _blend_scores(detections: Detections, trust: Any) -> Any:
    """Return the score of the prior without `trust`, and the adapted score with full trust."""
    scores, ratios = detections.scores, detections.prior_ratios
    return scores * (ratios + trust * (1 - ratios)) * (scores > MAX_UNRAISED_SCORE)


def fade_scores(detections: Detections, trust: Any, tables: TrustTables) -> Any:
    """Return scores that are above the tuned thresholds where the blended score is above the box's own threshold."""
    assert tables.tuned_thresholds is not None
    scores = detections.scores
    thresholds = look_up(detections.classes, tables.tuned_thresholds)
    box_thresholds = tables.default_threshold + trust * (thresholds - tables.default_threshold)
    margins = _blend_scores(detections, trust) - box_thresholds
    limits = (thresholds * (1 + margins / 2)).clip(max=1.0)
    return scores + (limits - scores).clip(min=0.0) * (margins > 0) - (scores - limits).clip(min=0.0) * (margins <= 0)


def compute_decision_scores(detections: Detections, trust: np.ndarray, tables: TrustTables) -> np.ndarray:
    """Return per box the tuned threshold up to which `fade_scores` reports it, from 0 to 1."""
    margins = _blend_scores(detections, trust) - tables.default_threshold
    return (tables.default_threshold + margins / trust.clip(_MIN_TRUST)).clip(0, 1)


@kernel
def _measure_sizes(
    boxes: np.ndarray, offsets: np.ndarray, image_sizes: np.ndarray, size_frame: tuple[int, int, int]
) -> np.ndarray:
    sizes = np.empty(len(boxes), np.float32)
    for image in range(len(offsets) - 1):
        gain_x, gain_y, frame_width, frame_height = resolve_size_frame(image_sizes, image, size_frame)
        area_gain = gain_x / frame_width * gain_y / frame_height
        for row in range(offsets[image], offsets[image + 1]):
            width, height = measure_box_sides(boxes, row)
            sizes[row] = math.log(width * height * area_gain) / 2
    return sizes


@kernel
def _measure_images(
    sizes: np.ndarray, scores: np.ndarray, view_indices: np.ndarray, offsets: np.ndarray, view_weights: np.ndarray
) -> np.ndarray:
    images = np.empty((len(offsets) - 1, 2), np.float32)
    for image in range(len(images)):
        mass = 0.0
        size_sum = 0.0
        for row in range(offsets[image], offsets[image + 1]):
            weight = view_weights[view_indices[row]] * scores[row] * scores[row]
            mass += weight
            size_sum += weight * sizes[row]
        images[image, 0] = size_sum / max2(mass, 1e-12)
        images[image, 1] = math.log(mass + MIN_MASS) / 2
    return images


@helper
def _interpolate_curve(curves: np.ndarray, axis: int, coordinate: float) -> float:
    position = min2(max2((coordinate - MIN_KNOT) / KNOT_STEP, 0.0), KNOT_COUNT - 2.0)
    knot = int(position)
    return curves[axis, knot] + (position - knot) * (curves[axis, knot + 1] - curves[axis, knot])


@kernel
def _apply_curves(
    trust: np.ndarray, sizes: np.ndarray, images: np.ndarray, offsets: np.ndarray, curves: np.ndarray
) -> np.ndarray:
    """Lower `trust` in place to the value of each curve, and return it."""
    for image in range(len(images)):
        image_trust = 1.0
        for column in range(images.shape[1]):
            image_trust = min2(image_trust, _interpolate_curve(curves, 1 + column, images[image, column]))
        for row in range(offsets[image], offsets[image + 1]):
            trust[row] = min2(min2(trust[row], image_trust), _interpolate_curve(curves, np.int64(0), sizes[row]))
    return trust
