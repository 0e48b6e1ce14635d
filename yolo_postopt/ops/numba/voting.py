"""Box voting."""

import numpy as np

from yolo_postopt.ops.dispatch import operation
from yolo_postopt.ops.numba.averaging import (
    BOX_SUM_COUNT,
    accumulate_box,
    clear_row,
    flatten_keypoints,
    replace_coordinates,
    write_mean,
)
from yolo_postopt.ops.numba.overlap import (
    SpatialIndex,
    compute_geometry,
    find_neighbors,
    get_class_value,
    get_overlap_type,
    get_spatial_index,
)
from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.jit import kernel, max2, min2


@operation
def apply_voting(
    detections: Detections, voters: Detections, view_weights: np.ndarray, iou_thresholds: np.ndarray, min_score: float
) -> tuple[Detections, np.ndarray]:
    """Move each box that scores at least `min_score` to the weighted mean of its overlapping `voters`.

    Returns:
        The moved boxes, and per box the weighted mean of each source's best voter score over the best of all.
    """
    boxes, keypoints = detections.boxes.copy(), flatten_keypoints(detections).copy()
    source_agreement = _average_voters(
        boxes, keypoints, detections.scores, detections.classes, detections.offsets, voters.boxes,
        flatten_keypoints(voters), voters.scores, voters.view_index, voters.offsets, get_spatial_index(voters)[1],
        view_weights, iou_thresholds, get_overlap_type(detections), min_score,
    )  # fmt: skip
    return replace_coordinates(detections, boxes, keypoints), source_agreement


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
    neighbors, ious = np.empty(len(voter_boxes), np.int64), np.empty(len(voter_boxes), np.float32)
    sums, cluster = np.empty((1, BOX_SUM_COUNT + keypoints.shape[1])), np.int64(0)
    view_maxima, source_agreement = np.empty(len(view_weights)), np.ones(len(boxes), np.float32)
    for image in range(len(offsets) - 1):
        start, stop = voter_offsets[image], voter_offsets[image + 1]
        for row in range(offsets[image], offsets[image + 1]):
            if scores[row] < np.float32(min_score):
                break
            clear_row(sums, cluster)
            for view_index in range(len(view_weights)):
                view_maxima[view_index] = 0
            geometry, threshold = compute_geometry(boxes, row), get_class_value(iou_thresholds, classes[row])
            neighbor_count = find_neighbors(
                geometry, classes[row], spatial_index, start, stop, overlap_type, threshold, neighbors, ious
            )
            for neighbor in range(neighbor_count):
                voter = spatial_index[2][neighbors[neighbor]]
                score, view_index = voter_scores[voter], voter_view_indices[voter]
                weight = score * view_weights[view_index]
                accumulate_box(sums, cluster, voter_boxes, voter_keypoints, voter, weight, boxes[row, -1])
                view_maxima[view_index] = max2(view_maxima[view_index], score)
            write_mean(sums, cluster, boxes, keypoints, row)
            mean, maximum = 0.0, 0.0
            for view_index in range(len(view_weights)):
                mean += view_weights[view_index] * view_maxima[view_index]
                maximum = max2(maximum, view_maxima[view_index])
            source_agreement[row] = min2(mean / maximum, 1.0) if maximum > 0 else 1.0
    return source_agreement
