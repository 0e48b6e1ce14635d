"""Merging boxes that are truncated at tile boundaries."""

import numpy as np

from yolo_postopt.ops.boxes import merge_truncated_boxes
from yolo_postopt.ops.dispatch import implements
from yolo_postopt.ops.numba.overlap import SpatialIndex, build_index, compute_geometry, find_neighbors
from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.jit import inline_helper, kernel, max2, min2

_BOUNDARY_MARGIN = 0.02  # as a fraction of a tile's side: a box that ends this close to a boundary may be truncated
_MIN_SHARED_IOU = 0.5  # within the region that both passes cover, above which two boxes are one object
_ROUND_COUNT = 2  # the second round merges the results of the first, as at the corner of four tiles
_OUTWARD = np.array([-1, -1, 1, 1], np.float32)


@implements(merge_truncated_boxes)
def _merge_truncated_boxes(detections: Detections, crops: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    boxes = detections.boxes
    classes = detections.classes
    offsets = np.array([0, len(boxes)])
    margins = np.float32(_BOUNDARY_MARGIN) * np.tile(crops[:, 2:] - crops[:, :2], 2)
    regions = crops + margins * _OUTWARD
    is_tile_boundary = np.column_stack([crops[:, :2] > 0, crops[:, 2:] < image_size])
    is_truncated = np.ascontiguousarray(is_tile_boundary & ((crops - boxes) * _OUTWARD < margins))
    rows = np.flatnonzero(is_truncated.any(axis=1))
    # Tiles without overlap leave a gap between fragments, so the search extends beyond each truncated edge.
    search_margins = np.where(is_truncated, 2 * margins, 0) * _OUTWARD
    for _ in range(_ROUND_COUNT):
        spatial_index = build_index(boxes, classes, offsets)
        queries = boxes + search_margins
        extended = boxes.copy()
        _extend_boxes(extended, boxes, queries, detections.scores, classes, regions, is_truncated, rows, spatial_index)
        boxes = extended
    return boxes


@inline_helper
def _compute_shared_iou(boxes: np.ndarray, regions: np.ndarray, row: int, other: int) -> float:
    """Return the IoU of two boxes within the region that both of their passes cover."""
    intersection = area = other_area = 1.0
    for axis in range(2):
        low = max2(regions[row, axis], regions[other, axis])
        high = min2(regions[row, axis + 2], regions[other, axis + 2])
        start = max2(boxes[row, axis], low)
        stop = min2(boxes[row, axis + 2], high)
        other_start = max2(boxes[other, axis], low)
        other_stop = min2(boxes[other, axis + 2], high)
        intersection *= max2(min2(stop, other_stop) - max2(start, other_start), 0)
        area *= max2(stop - start, 0)
        other_area *= max2(other_stop - other_start, 0)
    return intersection / (area + other_area - intersection + 1e-9)


@kernel
def _extend_boxes(
    extended: np.ndarray,
    boxes: np.ndarray,
    queries: np.ndarray,
    scores: np.ndarray,
    classes: np.ndarray,
    regions: np.ndarray,
    is_truncated: np.ndarray,
    rows: np.ndarray,
    spatial_index: SpatialIndex,
) -> None:
    """Write to `extended` each truncated edge of `rows`, moved to that of the best match from a pass that sees more."""
    count = len(boxes)
    start = overlap_type = np.int64(0)
    min_iou = np.float32(0)
    index_rows = spatial_index[2]
    neighbors = np.empty(count, np.int64)
    ious = np.empty(count, np.float32)
    for row in rows:
        geometry = compute_geometry(queries, row)
        neighbor_count = find_neighbors(
            geometry, classes[row], spatial_index, start, count, overlap_type, min_iou, neighbors, ious
        )
        for side in range(4):
            if not is_truncated[row, side]:
                continue
            outward = 1 if side > 1 else -1
            best_quality = 0.0
            for neighbor in range(neighbor_count):
                other = index_rows[neighbors[neighbor]]
                if scores[other] > best_quality and outward * (regions[other, side] - regions[row, side]) > 0:
                    shared_iou = _compute_shared_iou(boxes, regions, row, other)
                    if shared_iou > _MIN_SHARED_IOU and shared_iou * scores[other] > best_quality:
                        best_quality = shared_iou * scores[other]
                        extended[row, side] = outward * max2(outward * boxes[row, side], outward * boxes[other, side])
