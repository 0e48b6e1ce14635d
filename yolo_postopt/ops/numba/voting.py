"""Box voting, and the weighted means of boxes and keypoints, which fusion also uses."""

import math

import numpy as np

from yolo_postopt.ops.boxes import apply_voting
from yolo_postopt.ops.dispatch import implements
from yolo_postopt.ops.numba.overlap import (
    SpatialIndex,
    compute_geometry,
    find_neighbors,
    get_class_value,
    get_overlap_type,
    get_spatial_index,
)
from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.jit import inline_helper, kernel, max2, min2

BOX_SUM_COUNT = 6  # at most five coordinates, then the weight; the sums of the keypoints follow
_WEIGHT = 5
_QUARTER_TURN = math.pi / 2


def flatten_keypoints(detections: Detections) -> np.ndarray:
    """Return `(N, keypoint values)`; `(N, 0)` without keypoints, so that one kernel serves all tasks."""
    keypoints = detections.keypoints
    if keypoints is None:
        return np.empty((len(detections), 0), np.float32)
    return keypoints.reshape(len(keypoints), keypoints.shape[1] * keypoints.shape[2])


def replace_coordinates(detections: Detections, boxes: np.ndarray, flat_keypoints: np.ndarray) -> Detections:
    """Return `detections` with new boxes and, if it has any, new keypoints."""
    if detections.keypoints is None:
        return detections.replace(boxes=boxes)
    return detections.replace(boxes=boxes, keypoints=flat_keypoints.reshape(detections.keypoints.shape))


@inline_helper
def clear_row(table: np.ndarray, row: int) -> None:
    for column in range(table.shape[1]):
        table[row, column] = 0


@inline_helper
def accumulate_box(
    sums: np.ndarray, cluster: int, boxes: np.ndarray, keypoints: np.ndarray, row: int, weight: float, angle: float
) -> None:
    """Add the box in `row` to the float64 sums of `cluster`. An oriented box is first aligned with `angle`."""
    third, fourth = boxes[row, 2], boxes[row, 3]  # x2 and y2, or width and height
    if boxes.shape[1] == 5:
        # A quarter turn with width and height swapped is the same box: add the form closest to `angle`.
        turns = np.rint((boxes[row, 4] - angle) / _QUARTER_TURN)
        if turns % 2:
            third, fourth = fourth, third
        sums[cluster, 4] += weight * (boxes[row, 4] - turns * _QUARTER_TURN)
    sums[cluster, 0] += weight * boxes[row, 0]
    sums[cluster, 1] += weight * boxes[row, 1]
    sums[cluster, 2] += weight * third
    sums[cluster, 3] += weight * fourth
    sums[cluster, _WEIGHT] += weight
    for column in range(keypoints.shape[1]):
        sums[cluster, BOX_SUM_COUNT + column] += weight * keypoints[row, column]


@inline_helper
def write_mean(sums: np.ndarray, cluster: int, boxes: np.ndarray, keypoints: np.ndarray, row: int) -> None:
    """Write the mean of `cluster` to `row`, which is unchanged if the total weight is 0."""
    if sums[cluster, _WEIGHT] > 0:
        for column in range(boxes.shape[1]):
            boxes[row, column] = sums[cluster, column] / sums[cluster, _WEIGHT]
        for column in range(keypoints.shape[1]):
            keypoints[row, column] = sums[cluster, BOX_SUM_COUNT + column] / sums[cluster, _WEIGHT]


@implements(apply_voting)
def _apply_voting(
    detections: Detections,
    iou_thresholds: np.ndarray,
    *,
    voters: Detections,
    view_weights: np.ndarray,
    min_score: float,
) -> tuple[Detections, np.ndarray]:
    boxes = detections.boxes.copy()
    keypoints = flatten_keypoints(detections).copy()
    _, spatial_index = get_spatial_index(voters)
    view_agreement = _average_voters(
        boxes,
        keypoints,
        detections.scores,
        detections.classes,
        detections.offsets,
        voters.boxes,
        flatten_keypoints(voters),
        voters.scores,
        voters.view_index,
        voters.offsets,
        spatial_index,
        view_weights,
        iou_thresholds,
        get_overlap_type(detections),
        min_score,
    )
    return replace_coordinates(detections, boxes, keypoints), view_agreement


@kernel
def _average_voters(
    boxes: np.ndarray,
    keypoints: np.ndarray,
    scores: np.ndarray,
    classes: np.ndarray,
    offsets: np.ndarray,
    voter_boxes: np.ndarray,
    voter_keypoints: np.ndarray,
    voter_scores: np.ndarray,
    voter_view_indices: np.ndarray,
    voter_offsets: np.ndarray,
    spatial_index: SpatialIndex,
    view_weights: np.ndarray,
    iou_thresholds: np.ndarray,
    overlap_type: int,
    min_score: float,
) -> np.ndarray:
    """Move `boxes` and `keypoints` in place, and return each box's view agreement."""
    voter_rows = spatial_index[2]
    neighbors = np.empty(len(voter_boxes), np.int64)
    ious = np.empty(len(voter_boxes), np.float32)
    sums = np.empty((1, BOX_SUM_COUNT + keypoints.shape[1]))
    cluster = np.int64(0)
    view_maxima = np.empty(len(view_weights))
    view_agreement = np.ones(len(boxes), np.float32)
    for image in range(len(offsets) - 1):
        start, stop = voter_offsets[image], voter_offsets[image + 1]
        for row in range(offsets[image], offsets[image + 1]):
            if scores[row] < np.float32(min_score):
                break
            clear_row(sums, cluster)
            for view_index in range(len(view_weights)):
                view_maxima[view_index] = 0
            geometry = compute_geometry(boxes, row)
            threshold = get_class_value(iou_thresholds, classes[row])
            neighbor_count = find_neighbors(
                geometry, classes[row], spatial_index, start, stop, overlap_type, threshold, neighbors, ious
            )
            for neighbor in range(neighbor_count):
                voter = voter_rows[neighbors[neighbor]]
                score = voter_scores[voter]
                view_index = voter_view_indices[voter]
                weight = score * view_weights[view_index]
                accumulate_box(sums, cluster, voter_boxes, voter_keypoints, voter, weight, boxes[row, -1])
                view_maxima[view_index] = max2(view_maxima[view_index], score)
            write_mean(sums, cluster, boxes, keypoints, row)
            mean = maximum = 0.0
            for view_index in range(len(view_weights)):
                mean += view_weights[view_index] * view_maxima[view_index]
                maximum = max2(maximum, view_maxima[view_index])
            view_agreement[row] = min2(mean / maximum, 1.0) if maximum > 0 else 1.0
    return view_agreement
