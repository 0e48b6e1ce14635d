"""Splitting an image into tiles, and merging boxes that are truncated at tile boundaries."""

import numpy as np

from yolo_postopt.ops.numba.overlap import SpatialIndex, build_spatial_index, compute_geometry, find_neighbors
from yolo_postopt.recipe.views import Tile
from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.jit import inline_helper, kernel, max2, min2

MAX_TILE_COUNT = 4_096
MIN_MERGED_SCORE = 0.01  # the many boxes up to this score are neither extended nor used to extend others
_BOUNDARY_MARGIN = 0.02  # of a tile's side: a box that ends this close to a boundary may be truncated
_MIN_SHARED_IOU = 0.5  # within the region that both passes cover, above which two boxes are one object
_ROUND_COUNT = 2  # the second round merges the results of the first, as at the corner of four tiles
_OUTWARD = np.array([-1, -1, 1, 1], np.float32)  # the direction in which each side of an `xyxy` box grows


def compute_tile_crops(tile: Tile, width: int, height: int) -> list[tuple[int, int, int, int]]:
    """Return the `xyxy` region of each tile; none if the image fits in one."""
    size = tile.size
    if max(width, height) <= size:
        return []
    xs = _list_tile_starts(tile, width)
    ys = _list_tile_starts(tile, height)
    if len(xs) * len(ys) > MAX_TILE_COUNT:
        raise PostoptError(f"tile size {size} splits a {width}x{height} image into more than {MAX_TILE_COUNT} tiles")
    return [(x, y, min(x + size, width), min(y + size, height)) for y in ys for x in xs]


def _list_tile_starts(tile: Tile, length: int) -> list[int]:
    """Return the first coordinate of each tile along an axis of `length` pixels. The last tile ends with the axis."""
    stride = tile.size - int(tile.size * tile.overlap)
    last_start = max(length - tile.size, 0)
    return [*range(0, last_start, stride), last_start]


def merge_truncated_boxes(detections: Detections, crops: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    """Return one image's boxes, each extended from a tile boundary to where another pass saw the object end.

    `crops` is the `(N, 4)` region of each box's pass. The fragments of an object then coincide, and the recipe's steps
    reduce them to one box. A fragment that no other pass confirms is unchanged.
    """
    boxes = detections.boxes
    scores = detections.scores
    classes = detections.classes
    margins = np.float32(_BOUNDARY_MARGIN) * np.tile(crops[:, 2:] - crops[:, :2], 2)
    is_tile_boundary = np.column_stack([crops[:, :2] > 0, crops[:, 2:] < image_size])
    is_truncated = np.ascontiguousarray(is_tile_boundary & ((crops - boxes) * _OUTWARD < margins))
    regions = crops + margins * _OUTWARD
    rows = np.flatnonzero(is_truncated.any(axis=1))
    for _ in range(_ROUND_COUNT):
        spatial_index = build_spatial_index(Detections(np.array([0, len(boxes)]), boxes=boxes, classes=classes))[1]
        queries = boxes + 2 * margins * is_truncated * _OUTWARD  # tiles without overlap leave a gap between fragments
        extended = boxes.copy()
        _extend_boxes(extended, boxes, queries, scores, classes, regions, is_truncated, rows, spatial_index)
        boxes = extended
    return boxes


@inline_helper
def _compute_shared_iou(boxes: np.ndarray, regions: np.ndarray, row: int, other: int) -> float:
    """Return the IoU of two boxes within the region that both of their passes cover."""
    intersection = 1.0
    area = 1.0
    other_area = 1.0
    for axis in range(2):
        low = max2(regions[row, axis], regions[other, axis])
        high = min2(regions[row, axis + 2], regions[other, axis + 2])
        start = max2(boxes[row, axis], low)
        end = min2(boxes[row, axis + 2], high)
        other_start = max2(boxes[other, axis], low)
        other_end = min2(boxes[other, axis + 2], high)
        intersection *= max2(min2(end, other_end) - max2(start, other_start), 0)
        area *= max2(end - start, 0)
        other_area *= max2(other_end - other_start, 0)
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
    """Write to `extended` the new position of each truncated side of the boxes in `rows`.

    A side moves outward to that of the best match: the box of the same class, from a pass whose region reaches further
    on that side, that has the highest product of its score and the shared IoU.
    """
    count = len(boxes)
    zero = np.int64(0)
    neighbors = np.empty(count, np.int64)
    ious = np.empty(count, np.float32)
    for row in rows:
        neighbor_count = find_neighbors(
            compute_geometry(queries, row),
            classes[row],
            spatial_index,
            zero,
            count,
            zero,
            np.float32(0),
            neighbors,
            ious,
        )
        for side in range(4):
            if not is_truncated[row, side]:
                continue
            outward = 1 if side > 1 else -1
            best_quality = 0.0
            for neighbor in range(neighbor_count):
                other = spatial_index[2][neighbors[neighbor]]
                if scores[other] > best_quality and outward * (regions[other, side] - regions[row, side]) > 0:
                    shared_iou = _compute_shared_iou(boxes, regions, row, other)
                    if shared_iou > _MIN_SHARED_IOU and shared_iou * scores[other] > best_quality:
                        best_quality = shared_iou * scores[other]
                        extended[row, side] = outward * max2(outward * boxes[row, side], outward * boxes[other, side])
