"""The trust of each box."""

import math

import numpy as np

from yolo_postopt.ops.dispatch import implements, look_up
from yolo_postopt.ops.numba.neighborhood import measure_box_sides
from yolo_postopt.ops.numba.rescoring import resolve_size_frame
from yolo_postopt.ops.trust import (
    KNOT_COUNT,
    KNOT_STEP,
    MIN_KNOT,
    MIN_MASS,
    TrustTables,
    compute_trust,
    measure_images,
    measure_sizes,
)
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.model_spec import SizeFrame
from yolo_postopt.utils.jit import helper, kernel, max2, min2


@implements(measure_sizes)
def _measure_sizes(detections: Detections, image_sizes: np.ndarray, size_frame: SizeFrame) -> np.ndarray:
    return _compute_box_sizes(detections.boxes, detections.offsets, image_sizes, tuple(size_frame))


@implements(measure_images)
def _measure_images(candidates: Candidates, view_weights: np.ndarray, size_frame: SizeFrame) -> np.ndarray:
    key = ("trust", view_weights.tobytes(), size_frame)
    if key not in candidates.cache:  # the trials of a study share the result
        raw = candidates.detections
        sizes = _measure_sizes(raw, candidates.image_sizes, size_frame)
        candidates.cache[key] = _compute_image_coordinates(sizes, raw.scores, raw.view_index, raw.offsets, view_weights)
    return candidates.cache[key]


@implements(compute_trust)
def _compute_trust(
    detections: Detections, candidates: Candidates, view_weights: np.ndarray, tables: TrustTables
) -> np.ndarray:
    sizes = _measure_sizes(detections, candidates.image_sizes, tables.size_frame)
    images = _measure_images(candidates, view_weights, tables.size_frame)
    class_trust = look_up(detections.classes, tables.classes)
    return _apply_curves(class_trust, sizes, images, detections.offsets, tables.curves)


@kernel
def _compute_box_sizes(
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
def _compute_image_coordinates(
    sizes: np.ndarray, scores: np.ndarray, view_indices: np.ndarray, offsets: np.ndarray, view_weights: np.ndarray
) -> np.ndarray:
    """Return each image's `mean_size` and `crowding`, with its candidates weighted by their squared scores."""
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
