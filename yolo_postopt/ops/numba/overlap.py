"""Box overlap, and a spatial index for finding overlapping boxes. Every kernel computes overlap here.

A box's *geometry* is five float32 values: `x1, y1, x2, y2, area`, or for an oriented box its center and the three
terms of its covariance matrix. Geometries are stored as a `(5, N)` array, so that loops over them are vectorized.
"""

import math
from weakref import WeakKeyDictionary

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from yolo_postopt.ops.numba.sorting import BUCKET_COUNT, sort_rows
from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.jit import helper, inline_helper, kernel, max2, min2

Geometry = tuple[float, float, float, float, float]
# Geometries, search keys and original rows, all sorted by image, class and left edge. A `sorted_index` indexes them.
SpatialIndex = tuple[np.ndarray, np.ndarray, np.ndarray]

MAX_CLASS_COUNT = 1 << 24
# An `overlap_type` is a sum of these flags; 0 is the IoU of axis-aligned boxes.
OVER_SMALLER, ROTATED = 1, 2

_MAX_COORDINATE = float(1 << 24)
_KEYS_PER_PIXEL = float(1 << 12)
_KEYS_PER_CLASS = 1 << 38
_ZERO = np.float32(0)
_MIN_AREA = np.float32(1e-30)
_EPSILON = 1e-7  # as in Ultralytics' ProbIoU
# ProbIoU never reaches zero, but is below 0.001 for boxes this many standard deviations apart.
_MAX_DEVIATIONS = 5.0
_MAX_COARSE_COUNT = 8_192  # boxes in an image, above which finer bins are worth a further pass of the sort
_index_caches: dict[bool, WeakKeyDictionary] = {False: WeakKeyDictionary(), True: WeakKeyDictionary()}  # by `agnostic`


def get_overlap_type(detections: Detections, overlap: str = "iou") -> int:
    overlap_type = OVER_SMALLER if overlap == "ios" else 0
    return overlap_type | ROTATED if detections.is_rotated else overlap_type


@inline_helper
def compute_geometry(boxes: np.ndarray, row: int) -> Geometry:
    if boxes.shape[1] == 4:
        x1, y1, x2, y2 = boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3]
        return x1, y1, x2, y2, (x2 - x1) * (y2 - y1)
    x, y, width, height = boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3]
    width_variance = height_variance = 0.0
    if width > 0 and height > 0:
        width_variance = width * width / 12
        height_variance = height * height / 12
    cos, sin = math.cos(boxes[row, 4]), math.sin(boxes[row, 4])
    xx = width_variance * cos * cos + height_variance * sin * sin
    yy = width_variance * sin * sin + height_variance * cos * cos
    xy = (width_variance - height_variance) * cos * sin
    return x, y, np.float32(xx), np.float32(yy), np.float32(xy)


@helper
def store_geometry(geometry: Geometry, table: np.ndarray, index: int) -> None:
    table[0, index], table[1, index], table[2, index], table[3, index], table[4, index] = geometry


@helper
def compute_bounding_box(boxes: np.ndarray, row: int) -> tuple[float, float, float, float]:
    """Return the axis-aligned `xyxy` box around a box of either type."""
    if boxes.shape[1] == 4:
        return float(boxes[row, 0]), float(boxes[row, 1]), float(boxes[row, 2]), float(boxes[row, 3])
    x, y, width, height = float(boxes[row, 0]), float(boxes[row, 1]), float(boxes[row, 2]), float(boxes[row, 3])
    cos, sin = abs(math.cos(boxes[row, 4])), abs(math.sin(boxes[row, 4]))
    half_width = (width * cos + height * sin) / 2
    half_height = (width * sin + height * cos) / 2
    return x - half_width, y - half_height, x + half_width, y + half_height


@helper
def _compute_rotated_overlaps(
    geometry: Geometry, others: np.ndarray, start: int, stop: int, overlap_type: int, out: np.ndarray
) -> None:
    x, y = np.float64(geometry[0]), np.float64(geometry[1])
    xx, yy, xy = geometry[2] * 1.0, geometry[3] * 1.0, geometry[4] * 1.0
    area = math.sqrt(max2(xx * yy - xy * xy, 0.0))  # up to a constant factor
    for index in range(start, stop):
        out[index] = 0
        dx, dy = x - others[0, index], y - others[1, index]
        other_xx, other_yy, other_xy = others[2, index] * 1.0, others[3, index] * 1.0, others[4, index] * 1.0
        sum_xx, sum_yy, sum_xy = xx + other_xx, yy + other_yy, xy + other_xy
        determinant = sum_xx * sum_yy - sum_xy * sum_xy
        center_term = (sum_xx * dy * dy + sum_yy * dx * dx - 2 * sum_xy * dx * dy) / (determinant + _EPSILON) / 4
        if not center_term < _MAX_DEVIATIONS**2 / 4:
            continue
        other_area = math.sqrt(max2(other_xx * other_yy - other_xy * other_xy, 0.0))
        if area * other_area > 0:
            distance = center_term + math.log(determinant / (4 * area * other_area + _EPSILON) + _EPSILON) / 2
            overlap = max2(1 - math.sqrt(1 - math.exp(-max2(distance, _EPSILON)) + _EPSILON), 0.0)
            if overlap_type & OVER_SMALLER:  # from the intersection that this IoU implies
                overlap = min2(overlap / (1 + overlap) * (area + other_area) / min2(area, other_area), 1.0)
            out[index] = overlap


@inline_helper
def compute_overlaps(
    geometry: Geometry, others: np.ndarray, start: int, stop: int, overlap_type: int, out: np.ndarray
) -> None:
    """Write the overlaps of `geometry` with `others[:, start:stop]` to `out[start:stop]`."""
    if overlap_type & ROTATED:
        _compute_rotated_overlaps(geometry, others, start, stop, overlap_type, out)
        return
    x1, y1, x2, y2, area = geometry
    for index in range(np.uint64(start), np.uint64(stop)):  # unsigned, or the loop is not vectorized
        width = max2(min2(x2, others[2, index]) - max2(x1, others[0, index]), _ZERO)
        height = max2(min2(y2, others[3, index]) - max2(y1, others[1, index]), _ZERO)
        intersection = width * height
        other_area = others[4, index]
        denominator = min2(area, other_area) if overlap_type & OVER_SMALLER else area + other_area - intersection
        out[index] = intersection / max2(denominator, _MIN_AREA)


@inline_helper
def _compute_key_range(geometry: Geometry, is_rotated: bool, class_id: int) -> tuple[int, int]:
    """Return the x range in which a box can overlap others, as keys that sort by class first."""
    left, right = geometry[0] * 1.0, geometry[2] * 1.0
    if is_rotated:
        radius = _MAX_DEVIATIONS * math.sqrt(geometry[2])
        left, right = left - radius, left + radius
    left = min2(_MAX_COORDINATE, max2(-_MAX_COORDINATE, left))
    right = min2(_MAX_COORDINATE, max2(-_MAX_COORDINATE, right))
    class_key = class_id * _KEYS_PER_CLASS
    return class_key + int(left * _KEYS_PER_PIXEL), class_key + int(right * _KEYS_PER_PIXEL)


@kernel
def build_index(boxes: np.ndarray, classes: np.ndarray, offsets: np.ndarray) -> SpatialIndex:
    """Return the spatial index of a batch, in which `find_search_range` finds the boxes that a box can overlap."""
    count = len(boxes)
    geometries = np.empty((5, count), np.float32)
    keys = np.empty((3, count), np.int64)
    rows = np.empty(count, np.int64)
    bins = np.empty(count, np.uint32)
    buffer = np.empty(count, np.int64)
    counts = np.empty(BUCKET_COUNT, np.int64)
    for image in range(len(offsets) - 1):
        start, stop = offsets[image], offsets[image + 1]
        min_x = np.inf
        max_x = -np.inf
        max_class = 0
        for row in range(start, stop):
            min_x = min2(min_x, boxes[row, 0])
            max_x = max2(max_x, boxes[row, 0])
            max_class = max2(max_class, classes[row])
        bin_bits = 16 if stop - start > _MAX_COARSE_COUNT and max_class < 1 << 16 else 8  # the class has the other bits
        last_bin = (1 << bin_bits) - 1
        bins_per_pixel = last_bin / (max_x - min_x + 1e-30)
        for row in range(start, stop):
            rows[row] = row
            bins[row] = classes[row] << bin_bits | int((boxes[row, 0] - min_x) * bins_per_pixel) & last_bin
        sort_rows(bins, rows[start:stop], buffer[: stop - start], counts)
        # The bins sort only coarsely, so running extrema make the keys monotonic: the suffix minimum of the left
        # edges, the prefix maximum of the right edges, and the prefix maximum of the left edges.
        max_right = -_KEYS_PER_CLASS
        max_left = -_KEYS_PER_CLASS
        min_left = MAX_CLASS_COUNT * _KEYS_PER_CLASS
        for sorted_index in range(start, stop):
            geometry = compute_geometry(boxes, rows[sorted_index])
            store_geometry(geometry, geometries, sorted_index)
            left, right = _compute_key_range(geometry, boxes.shape[1] == 5, classes[rows[sorted_index]])
            keys[0, sorted_index] = left
            keys[1, sorted_index] = max_right = max2(max_right, right)
            keys[2, sorted_index] = max_left = max2(max_left, left)
        for sorted_index in range(stop - 1, start - 1, -1):
            keys[0, sorted_index] = min_left = min2(min_left, keys[0, sorted_index])
    return geometries, keys, rows


def build_spatial_index(detections: Detections, agnostic: bool = False) -> tuple[np.ndarray, SpatialIndex]:
    """Return the class ids to search by, which are all 0 if `agnostic`, and the spatial index."""
    classes = np.zeros(len(detections), np.int64) if agnostic else detections.classes
    return classes, build_index(detections.boxes, classes, detections.offsets)


def get_spatial_index(detections: Detections, agnostic: bool = False) -> tuple[np.ndarray, SpatialIndex]:
    """Return the class ids to search by and the spatial index, cached for the lifetime of `detections`.

    The trials of a study therefore share them.
    """
    cache = _index_caches[agnostic]
    result = cache.get(detections)
    if result is None:
        result = cache[detections] = build_spatial_index(detections, agnostic)
    return result


@inline_helper
def find_search_range(
    geometry: Geometry, class_id: int, keys: np.ndarray, start: int, stop: int, overlap_type: int, min_overlap: float
) -> tuple[int, int]:
    """Narrow an image's `start:stop` to the sorted indices whose overlap can exceed `min_overlap`."""
    if start == stop:
        return start, stop
    key_row = np.uint64(1)
    if overlap_type == 0 and min_overlap > 0.25:  # such an IoU requires left edges that are close together
        x1, y1, x2, y2, area = geometry
        slack = max2(x2 * 1.0 - x1, 0.0) * (1.001 - min_overlap)
        geometry = np.float32(x1 - slack / min_overlap), y1, np.float32(x1 + slack), y2, area
        key_row = np.uint64(2)
    left, right = _compute_key_range(geometry, overlap_type & ROTATED != 0, class_id)
    low = high = start
    size = stop - start
    while size > 1:  # two binary searches at once
        half = size >> 1
        low += half if keys[key_row, np.uint64(low + half)] < left else 0
        high += half if keys[0, np.uint64(high + half)] <= right else 0
        size -= half
    low += keys[key_row, low] < left
    high += keys[0, high] <= right
    return low, max2(low, high)


@inline_helper
def find_neighbors(
    geometry: Geometry,
    class_id: int,
    spatial_index: SpatialIndex,
    start: int,
    stop: int,
    overlap_type: int,
    min_overlap: float,
    neighbors: np.ndarray,
    overlaps: np.ndarray,
) -> int:
    """Return the number of boxes of `class_id` whose overlap with `geometry` exceeds `min_overlap`.

    Their sorted indices are written to the front of `neighbors`, and their overlaps to `overlaps[sorted_index]`.
    """
    geometries, keys, _ = spatial_index
    low, high = find_search_range(geometry, class_id, keys, start, stop, overlap_type, min_overlap)
    compute_overlaps(geometry, geometries, low, high, overlap_type, overlaps)
    count = 0
    # A mask of 32 comparisons is vectorized, which leaves one iteration per neighbor.
    for first in range(low, high, 32):
        mask = np.uint32(0)
        for bit in range(np.uint64(min2(32, high - first))):
            mask = np.uint32(mask | np.uint32(overlaps[np.uint64(first) + bit] > min_overlap) << np.uint32(bit))
        while mask:
            neighbors[np.uint64(count)] = first + trailing_zeros(mask)
            count += 1
            mask = np.uint32(mask & np.uint32(mask - 1))
    return count


@helper
def get_class_value(table: np.ndarray, class_id: int) -> float:
    """Return a class's entry of a class table."""
    return table[min2(class_id, len(table) - 1)]
