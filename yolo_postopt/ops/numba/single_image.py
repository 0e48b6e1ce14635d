"""Whole operations on one image as one kernel. On few boxes, each call from Python takes longer than the work."""

import math

import numpy as np

from yolo_postopt.ops.numba.overlap import MAX_CLASS_COUNT, ROTATED, build_index
from yolo_postopt.ops.numba.soft_suppression import suppress_softly
from yolo_postopt.ops.numba.sorting import BUCKET_COUNT, argsort_keys, sort_rows
from yolo_postopt.ops.numba.suppression import Penalty, suppress
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.jit import kernel

# Offsets, boxes, scores, classes, and each box's row in the input.
SortedArrays = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]
_ERROR_MESSAGES = (
    "boxes[{}] is not finite",
    "scores[{}] is not between 0 and 1",
    f"classes[{{}}] is not between 0 and {MAX_CLASS_COUNT - 1}",
)


class InvalidRowError(PostoptError):
    """Its arguments are an index into `_ERROR_MESSAGES` and a row, because a kernel formats no text."""

    def __str__(self) -> str:
        return _ERROR_MESSAGES[self.args[0]].format(self.args[1])


@kernel
def _take_rows(
    boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray, rows: np.ndarray, index: np.ndarray
) -> SortedArrays:
    count, offsets = len(rows), np.empty(2, np.int64)
    new_boxes, new_scores = np.empty((count, boxes.shape[1]), np.float32), np.empty(count, np.float32)
    new_classes = np.empty(count, np.int64)
    offsets[0], offsets[1] = 0, count
    for new_row, row in enumerate(rows):
        new_scores[new_row], new_classes[new_row] = abs(scores[row]), classes[row]
        for column in range(boxes.shape[1]):
            new_boxes[new_row, column] = boxes[row, column]
    return offsets, new_boxes, new_scores, new_classes, index


@kernel
def validate_and_sort(boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray) -> SortedArrays:
    """Return the boxes by descending score, or raise `InvalidRowError` for the first row with an invalid value."""
    count, column_count = boxes.shape
    order, buffer, keys = np.empty(count, np.int64), np.empty(count, np.int64), np.empty(count, np.uint32)
    for row in range(count):
        order[row] = row
        keys[row] = ~np.float32(abs(scores[row])).view(np.uint32)
        total = 0.0
        for column in range(column_count):
            total += boxes[row, column]
        is_valid = math.isfinite(total), 0 <= scores[row] <= 1, 0 <= classes[row] < MAX_CLASS_COUNT
        if not (is_valid[0] and is_valid[1] and is_valid[2]):
            raise InvalidRowError(is_valid[0] * (1 + is_valid[1]), row)
    sort_rows(keys, order, buffer, np.empty(BUCKET_COUNT, np.int64))
    return _take_rows(boxes, scores, classes, order, order)


@kernel
def run_nms(
    boxes: np.ndarray,
    scores: np.ndarray,
    classes: np.ndarray,
    iou_thresholds: np.ndarray,
    overlap_type: int,
    penalty: Penalty | None,
) -> SortedArrays:
    """`overlap_type` is without `ROTATED`, which follows from `boxes`."""
    offsets, boxes, scores, classes, order = validate_and_sort(boxes, scores, classes)
    spatial_index, overlap_type = build_index(boxes, classes, offsets), overlap_type + ROTATED * (boxes.shape[1] == 5)
    rows = suppress(boxes, classes, offsets, spatial_index, iou_thresholds, overlap_type, penalty, np.bool_(False))[0]
    for new_row, row in enumerate(rows):  # the rows ascend, so none is overwritten before it is read
        order[new_row] = order[row]
    return _take_rows(boxes, scores, classes, rows, order[: len(rows)])


@kernel
def run_soft_nms(
    boxes: np.ndarray,
    scores: np.ndarray,
    classes: np.ndarray,
    iou_thresholds: np.ndarray,
    decay_rate: float,
    min_score: float,
) -> SortedArrays:
    offsets, boxes, scores, classes, order = validate_and_sort(boxes, scores, classes)
    spatial_index, overlap_type = build_index(boxes, classes, offsets), ROTATED * (boxes.shape[1] == 5)
    kept_rows, kept_scores, offsets = suppress_softly(
        boxes, scores, classes, offsets, spatial_index, iou_thresholds, overlap_type, decay_rate, min_score
    )
    rows, index = argsort_keys(kept_scores.view(np.uint32), offsets, np.int64(-1)), np.empty(len(kept_rows), np.int64)
    for new_row, kept in enumerate(rows):
        row = kept_rows[kept]
        rows[new_row], index[new_row], scores[row] = row, order[row], kept_scores[kept]
    return _take_rows(boxes, scores, classes, rows, index)
