"""Weighted boxes fusion."""

from typing import get_args

import numpy as np

from yolo_postopt.ops.boxes import FusedScore, apply_wbf
from yolo_postopt.ops.dispatch import implements
from yolo_postopt.ops.numba.overlap import (
    compute_geometry,
    compute_overlaps,
    get_class_value,
    get_overlap_type,
    store_geometry,
)
from yolo_postopt.ops.numba.sorting import argsort_ascending, argsort_descending
from yolo_postopt.ops.numba.voting import (
    BOX_SUM_COUNT,
    accumulate_box,
    clear_row,
    flatten_keypoints,
    replace_coordinates,
    write_mean,
)
from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.jit import inline_helper, kernel, max2, min2

_FORMULAS = get_args(FusedScore)
_SOURCE_MEAN, _WEIGHTED, _AVG, _MAX, _BOX_AND_MODEL_AVG, _ABSENT_MODEL_AWARE_AVG = range(len(_FORMULAS))
# Columns of a cluster's totals, with s a member's score and w its view's weight. `_VIEW_W` and `_VIEW_WS` count only
# the first member from each view; the columns from `_VIEW_FLAGS` on record which views have one.
_MEMBER_COUNT, _W, _WS, _WSS, _MAX_WS, _VIEW_W, _VIEW_WS, _VIEW_FLAGS = range(8)
_MAX_CLUSTER = (1 << 32) - 1


@implements(apply_wbf)
def _apply_wbf(
    detections: Detections,
    iou_thresholds: np.ndarray,
    *,
    view_weights: np.ndarray,
    min_score: float,
    formula: str,
    agnostic: bool = False,
) -> Detections:
    if min_score > 0 or not view_weights.all():
        has_weight = (view_weights > 0)[detections.view_index]
        detections = detections.filter((detections.scores >= np.float32(min_score)) & has_weight)
    view_indices = detections.view_index
    offsets = detections.offsets
    classes = np.zeros(len(detections), np.int64) if agnostic else detections.classes
    order = argsort_descending((detections.scores * view_weights[view_indices]).astype(np.float32), offsets)
    order = order[argsort_ascending(classes[order].astype(np.uint32), offsets)]
    boxes = detections.boxes.copy()
    keypoints = flatten_keypoints(detections).copy()
    fused_scores = _fuse_clusters(
        boxes,
        keypoints,
        detections.scores,
        classes,
        view_indices,
        offsets,
        order,
        view_weights,
        iou_thresholds,
        get_overlap_type(detections),
        _FORMULAS.index(formula),
    )
    rows = (fused_scores >= 0).nonzero()[0]
    offsets = rows.searchsorted(offsets)
    fused = replace_coordinates(detections, boxes, keypoints)
    fused.scores = fused_scores
    return fused.take(rows[argsort_descending(fused_scores[rows], offsets)], offsets)


@inline_helper
def _compute_fused_score(
    totals: np.ndarray, cluster: int, formula: int, view_summary: tuple[int, float, float]
) -> float:
    """Return the score of `cluster` under the `formula` with this index in `FusedScore`.

    `view_summary` holds the number of views, their total weight and their maximum weight.
    """
    view_count, total_weight, max_weight = view_summary
    weighted_sum = totals[cluster, _WS]
    if formula == _SOURCE_MEAN:
        return totals[cluster, _VIEW_WS] / total_weight
    if formula == _WEIGHTED:
        return totals[cluster, _WSS] / max2(weighted_sum, 1e-300)
    if formula == _AVG:
        member_count = totals[cluster, _MEMBER_COUNT]
        return weighted_sum / member_count * min2(member_count, view_count) / total_weight
    if formula == _MAX:
        return totals[cluster, _MAX_WS] / max_weight
    if formula == _BOX_AND_MODEL_AVG:
        return weighted_sum / totals[cluster, _W] * totals[cluster, _VIEW_W] / total_weight
    return weighted_sum / (totals[cluster, _W] + total_weight - totals[cluster, _VIEW_W])


@inline_helper
def _add_member(totals: np.ndarray, cluster: int, score: float, view_index: int, view_weight: float) -> None:
    weighted_score = view_weight * score
    totals[cluster, _MEMBER_COUNT] += 1
    totals[cluster, _W] += view_weight
    totals[cluster, _WS] += weighted_score
    totals[cluster, _WSS] += weighted_score * score
    totals[cluster, _MAX_WS] = max2(totals[cluster, _MAX_WS], weighted_score)
    if not totals[cluster, _VIEW_FLAGS + view_index]:
        totals[cluster, _VIEW_FLAGS + view_index] = 1
        totals[cluster, _VIEW_W] += view_weight
        totals[cluster, _VIEW_WS] += weighted_score


@inline_helper
def _find_best_cluster(iou_bits: np.ndarray, cluster_count: int) -> tuple[int, float]:
    """Return the first cluster with the highest IoU, and that IoU; 0 if there is no cluster.

    A maximum of integers is vectorized and one of floats is not, so each key is an IoU's bits, then the inverted index.
    """
    max_key = np.int64(0)
    for index in range(np.uint64(cluster_count)):
        max_key = max2(max_key, np.int64(iou_bits[index]) << 32 | _MAX_CLUSTER - np.int64(index))
    return _MAX_CLUSTER - (max_key & _MAX_CLUSTER), np.int32(max_key >> 32).view(np.float32)


@kernel
def _fuse_clusters(
    boxes: np.ndarray,
    keypoints: np.ndarray,
    scores: np.ndarray,
    classes: np.ndarray,
    view_indices: np.ndarray,
    offsets: np.ndarray,
    order: np.ndarray,
    view_weights: np.ndarray,
    iou_thresholds: np.ndarray,
    overlap_type: int,
    formula: int,
) -> np.ndarray:
    """Write each cluster's box and keypoints to its first member's row. Return its score there, and -1 elsewhere."""
    capacity = 0
    for image in range(len(offsets) - 1):
        capacity = max2(capacity, offsets[image + 1] - offsets[image])
    total_weight = max_weight = 0.0
    for weight in view_weights:
        total_weight += weight
        max_weight = max2(max_weight, weight)
    view_summary = len(view_weights), total_weight, max_weight

    # These have one entry per cluster of the current image and class.
    geometries = np.empty((5, capacity), np.float32)
    ious = np.empty(capacity, np.float32)
    iou_bits = ious.view(np.int32)
    first_rows = np.empty(capacity, np.int64)
    sums = np.empty((capacity, BOX_SUM_COUNT + keypoints.shape[1]))
    totals = np.empty((capacity, _VIEW_FLAGS + len(view_weights)))

    fused_scores = np.empty(len(boxes), np.float32)
    for image in range(len(offsets) - 1):
        class_id = -1
        cluster_count = 0
        for row in order[offsets[image] : offsets[image + 1]]:
            if classes[row] != class_id:
                class_id = classes[row]
                cluster_count = 0
            compute_overlaps(compute_geometry(boxes, row), geometries, np.int64(0), cluster_count, overlap_type, ious)
            cluster, iou = _find_best_cluster(iou_bits, np.int64(cluster_count))
            if not iou > get_class_value(iou_thresholds, class_id):
                cluster = cluster_count
                cluster_count += 1
                first_rows[cluster] = row
                clear_row(sums, cluster)
                clear_row(totals, cluster)
            first_row = first_rows[cluster]
            view_weight = view_weights[view_indices[row]]
            accumulate_box(sums, cluster, boxes, keypoints, row, view_weight * scores[row], boxes[first_row, -1])
            write_mean(sums, cluster, boxes, keypoints, first_row)
            store_geometry(compute_geometry(boxes, first_row), geometries, cluster)
            _add_member(totals, cluster, scores[row], view_indices[row], view_weight)
            fused_scores[row] = -1
            fused_scores[first_row] = min2(_compute_fused_score(totals, cluster, formula, view_summary), 1)
    return fused_scores
