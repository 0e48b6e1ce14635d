"""Greedy NMS: within a class, optionally with DIoU's distance penalty, and between classes."""

from collections.abc import Sequence

import numpy as np

from yolo_postopt.ops.boxes import apply_inter_class_nms, apply_nms, replace_scores
from yolo_postopt.ops.dispatch import implements
from yolo_postopt.ops.numba.overlap import (
    SpatialIndex,
    compute_bounding_box,
    compute_geometry,
    compute_overlaps,
    find_neighbors,
    find_search_range,
    get_class_value,
    get_overlap_type,
    get_spatial_index,
)
from yolo_postopt.ops.numba.sorting import argsort_ascending
from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.jit import helper, kernel, max2, min2

Penalty = tuple[float, float, bool]  # DIoU's `alpha`, its `power`, and whether its `norm` is `kept`
_ALL_CLASSES_COMPETE = np.ones((1, 1), np.bool_)


def create_penalty(alpha: float, power: float, norm: str) -> Penalty | None:
    """Return DIoU's parameters in the form that the kernels take, or None for plain NMS."""
    return (alpha, power, norm == "kept") if alpha else None


@implements(apply_nms)
def _apply_nms(
    detections: Detections,
    iou_thresholds: np.ndarray,
    *,
    overlap: str = "iou",
    alpha: float = 0.0,
    power: float = 2.0,
    norm: str = "enclosing",
    agnostic: bool = False,
    use_fast_nms: bool = False,
) -> Detections:
    classes, spatial_index = get_spatial_index(detections, agnostic)
    overlap_type = get_overlap_type(detections, overlap)
    penalty = create_penalty(alpha, power, norm)
    rows, offsets = suppress(
        detections.boxes,
        classes,
        detections.offsets,
        spatial_index,
        iou_thresholds,
        overlap_type,
        penalty,
        use_fast_nms,
    )
    return detections.take(rows, offsets)


@helper
def _compute_distance_penalty(boxes: np.ndarray, kept: int, other: int, penalty: Penalty) -> float:
    alpha, power, normalizes_by_kept = penalty
    x1, y1, x2, y2 = compute_bounding_box(boxes, kept)
    other_x1, other_y1, other_x2, other_y2 = compute_bounding_box(boxes, other)
    dx, dy = (x1 + x2 - other_x1 - other_x2) / 2, (y1 + y2 - other_y1 - other_y2) / 2
    width = x2 - x1 if normalizes_by_kept else max2(x2, other_x2) - min2(x1, other_x1)
    height = y2 - y1 if normalizes_by_kept else max2(y2, other_y2) - min2(y1, other_y1)
    squared_ratio = (dx * dx + dy * dy) / (width * width + height * height)
    return alpha * (squared_ratio if power == 2 else squared_ratio ** (power / 2))


@kernel
def suppress(
    boxes: np.ndarray,
    classes: np.ndarray,
    offsets: np.ndarray,
    spatial_index: SpatialIndex,
    iou_thresholds: np.ndarray,
    overlap_type: int,
    penalty: Penalty | None,
    use_fast_nms: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Run greedy NMS. Return the kept rows in ascending order, and their offsets."""
    count = len(boxes)
    geometries, keys, rows = spatial_index
    neighbors = np.empty(count, np.int64)
    overlaps = np.empty(count, np.float32)
    sorted_indices = np.empty(count, np.uint32)
    is_suppressed = np.empty(count, np.int32)
    for sorted_index in range(count):
        sorted_indices[np.uint64(rows[sorted_index])] = sorted_index
        is_suppressed[sorted_index] = 0
    kept_rows = np.empty(count, np.int64)
    kept_offsets = np.empty(len(offsets), np.int64)
    kept_offsets[0] = 0
    kept_count = 0
    for image in range(len(offsets) - 1):
        start, stop = offsets[image], offsets[image + 1]
        for row in range(start, stop):
            if not is_suppressed[sorted_indices[row]]:
                kept_rows[kept_count] = row
                kept_count += 1
            elif not use_fast_nms:
                continue
            # Rows that have already been visited may be marked too, which has no effect.
            geometry = compute_geometry(boxes, row)
            threshold = get_class_value(iou_thresholds, classes[row])
            if penalty is None:  # Numba compiles only the branch that applies
                low, high = find_search_range(geometry, classes[row], keys, start, stop, overlap_type, threshold)
                compute_overlaps(geometry, geometries, low, high, overlap_type, overlaps)
                for other in range(np.uint64(low), np.uint64(high)):
                    is_suppressed[other] |= overlaps[other] > threshold
            else:
                neighbor_count = find_neighbors(
                    geometry, classes[row], spatial_index, start, stop, overlap_type, threshold, neighbors, overlaps
                )
                for neighbor in range(neighbor_count):
                    sorted_index = neighbors[neighbor]
                    distance_penalty = _compute_distance_penalty(boxes, row, rows[sorted_index], penalty)
                    is_suppressed[sorted_index] |= overlaps[sorted_index] - distance_penalty > threshold
        kept_offsets[image + 1] = kept_count
    return kept_rows[:kept_count], kept_offsets


def _tabulate_groups(
    classes: np.ndarray, class_groups: Sequence[Sequence[int] | np.ndarray] | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return a square table of which classes suppress each other, and each box's index into it."""
    if class_groups is None:
        return _ALL_CLASSES_COMPETE, np.zeros(len(classes), np.int64)
    present_classes, class_indices = np.unique(classes, return_inverse=True)
    competes = np.zeros((len(present_classes), len(present_classes)), np.bool_)
    for class_group in class_groups:
        members = np.isin(present_classes, class_group).nonzero()[0]
        competes[np.ix_(members, members)] = True
    return competes, class_indices


def _argsort_by_priority(
    detections: Detections, priority: Sequence[int] | np.ndarray | None, min_score: float
) -> np.ndarray:
    """Return each image's rows in order of `priority`, which applies from `min_score` up, and then of score."""
    if priority is None:
        return np.arange(len(detections))
    is_eligible = detections.scores >= np.float32(min_score)
    ranks = np.full(len(detections), len(priority), np.uint32)
    for rank in reversed(range(len(priority))):
        ranks[(detections.classes == priority[rank]) & is_eligible] = rank
    return argsort_ascending(ranks, detections.offsets)


@implements(apply_inter_class_nms)
def _apply_inter_class_nms(
    detections: Detections,
    iou_thresholds: np.ndarray,
    *,
    class_groups: Sequence[Sequence[int] | np.ndarray] | None,
    priority: Sequence[int] | np.ndarray | None,
    priority_min_score: float,
    demotion_factor: float,
    suppressor_min_score: float,
) -> Detections:
    competes, class_indices = _tabulate_groups(detections.classes, class_groups)
    order = _argsort_by_priority(detections, priority, priority_min_score)
    _, spatial_index = get_spatial_index(detections, agnostic=True)
    is_kept, scores = _suppress_other_classes(
        detections.boxes,
        detections.scores,
        detections.classes,
        detections.offsets,
        spatial_index,
        order,
        class_indices,
        competes,
        iou_thresholds,
        get_overlap_type(detections),
        demotion_factor,
        suppressor_min_score,
    )
    return replace_scores(detections, scores) if demotion_factor else detections.filter(is_kept)


@kernel
def _suppress_other_classes(
    boxes: np.ndarray,
    scores: np.ndarray,
    classes: np.ndarray,
    offsets: np.ndarray,
    spatial_index: SpatialIndex,
    order: np.ndarray,
    class_indices: np.ndarray,
    competes: np.ndarray,
    iou_thresholds: np.ndarray,
    overlap_type: int,
    demotion_factor: float,
    suppressor_min_score: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return which rows are not suppressed, and the scores with those of the suppressed rows demoted."""
    count = len(boxes)
    rows = spatial_index[2]
    any_class = np.int64(0)
    neighbors = np.empty(count, np.int64)
    ious = np.empty(count, np.float32)
    is_kept = np.zeros(count, np.bool_)
    is_suppressed = np.zeros(count, np.bool_)
    new_scores = np.empty(count, np.float32)
    for image in range(len(offsets) - 1):
        start, stop = offsets[image], offsets[image + 1]
        for row in order[start:stop]:
            is_kept[row] = not is_suppressed[row]
            new_scores[row] = scores[row] * np.float32(demotion_factor if is_suppressed[row] else 1)
            if is_suppressed[row] or scores[row] < np.float32(suppressor_min_score):
                continue
            geometry = compute_geometry(boxes, row)
            threshold = get_class_value(iou_thresholds, classes[row])
            neighbor_count = find_neighbors(
                geometry, any_class, spatial_index, start, stop, overlap_type, threshold, neighbors, ious
            )
            for neighbor in range(neighbor_count):
                other = rows[neighbors[neighbor]]
                if classes[other] != classes[row] and competes[class_indices[row], class_indices[other]]:
                    is_suppressed[other] = True
    return is_kept, new_scores
