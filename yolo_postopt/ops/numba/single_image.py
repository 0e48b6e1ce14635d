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
_INVALID_BOX, _INVALID_SCORE, _INVALID_CLASS = range(len(_ERROR_MESSAGES))


class InvalidRowError(PostoptError):
    """An invalid input value. The arguments are an index into `_ERROR_MESSAGES` and a row: a kernel formats no text."""

    def __str__(self) -> str:
        return _ERROR_MESSAGES[self.args[0]].format(self.args[1])


@kernel
def _take_rows(
    boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray, rows: np.ndarray, index: np.ndarray
) -> SortedArrays:
    """Return these `rows` as one image, with `index` as their rows in the input."""
    count = len(rows)
    offsets = np.empty(2, np.int64)
    new_boxes = np.empty((count, boxes.shape[1]), np.float32)
    new_scores = np.empty(count, np.float32)
    new_classes = np.empty(count, np.int64)
    offsets[0], offsets[1] = 0, count
    for new_row, row in enumerate(rows):
        new_scores[new_row] = abs(scores[row])
        new_classes[new_row] = classes[row]
        for column in range(boxes.shape[1]):
            new_boxes[new_row, column] = boxes[row, column]
    return offsets, new_boxes, new_scores, new_classes, index


@kernel
def validate_and_sort(boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray) -> SortedArrays:
    """Return the boxes by descending score, or raise `InvalidRowError` for the first row with an invalid value."""
    count, column_count = boxes.shape
    order = np.empty(count, np.int64)
    buffer = np.empty(count, np.int64)
    keys = np.empty(count, np.uint32)
    for row in range(count):
        order[row] = row
        keys[row] = ~np.float32(abs(scores[row])).view(np.uint32)
        total = 0.0
        for column in range(column_count):
            total += boxes[row, column]
        if not math.isfinite(total):
            raise InvalidRowError(_INVALID_BOX, row)
        if not 0 <= scores[row] <= 1:
            raise InvalidRowError(_INVALID_SCORE, row)
        if not 0 <= classes[row] < MAX_CLASS_COUNT:
            raise InvalidRowError(_INVALID_CLASS, row)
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
    """Validate and sort the boxes, and return those that NMS keeps. The flag `ROTATED` follows from `boxes`."""
    offsets, boxes, scores, classes, order = validate_and_sort(boxes, scores, classes)
    spatial_index = build_index(boxes, classes, offsets)
    overlap_type += ROTATED if boxes.shape[1] == 5 else 0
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
    """Validate the boxes, and return those that Soft-NMS keeps, sorted by their decayed scores."""
    offsets, boxes, scores, classes, order = validate_and_sort(boxes, scores, classes)
    spatial_index = build_index(boxes, classes, offsets)
    overlap_type = np.int64(ROTATED if boxes.shape[1] == 5 else 0)
    kept_rows, kept_scores, offsets = suppress_softly(
        boxes, scores, classes, offsets, spatial_index, iou_thresholds, overlap_type, decay_rate, min_score
    )
    rows = argsort_keys(kept_scores.view(np.uint32), offsets, np.int64(-1))
    index = np.empty(len(kept_rows), np.int64)
    for new_row, kept in enumerate(rows):
        row = kept_rows[kept]
        rows[new_row] = row
        index[new_row] = order[row]
        scores[row] = kept_scores[kept]
    return _take_rows(boxes, scores, classes, rows, index)
