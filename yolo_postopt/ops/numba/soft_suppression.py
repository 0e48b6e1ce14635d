"""Soft-NMS."""

import math

import numpy as np

from yolo_postopt.ops.boxes import apply_soft_nms
from yolo_postopt.ops.dispatch import implements
from yolo_postopt.ops.numba.overlap import (
    SpatialIndex,
    compute_geometry,
    compute_overlaps,
    find_search_range,
    get_class_value,
    get_overlap_type,
    get_spatial_index,
)
from yolo_postopt.ops.numba.sorting import argsort_descending
from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.jit import helper, kernel, max2, min2

_BLOCK_SIZE = 32
_MAX_ROW = (1 << 32) - 1
_ONE = np.float32(1)
_REMOVED = np.float32(-1)
_EXP_SERIES = tuple(np.float32((-math.log(2)) ** power / math.factorial(power)) for power in range(7))


def compute_decay_rate(decay: str, sigma: float) -> float:
    """Return the factor of the squared IoU in the exponent of 1/2; 0 for the linear decay."""
    return min(1 / (sigma * math.log(2)), 1e30) if decay == "gaussian" else 0.0


@implements(apply_soft_nms)
def _apply_soft_nms(
    detections: Detections,
    iou_thresholds: np.ndarray,
    *,
    decay: str,
    sigma: float,
    min_score: float,
    agnostic: bool = False,
) -> Detections:
    classes, spatial_index = get_spatial_index(detections, agnostic)
    rows, scores, offsets = suppress_softly(
        detections.boxes,
        detections.scores,
        classes,
        detections.offsets,
        spatial_index,
        iou_thresholds,
        get_overlap_type(detections),
        compute_decay_rate(decay, sigma),
        min_score,
    )
    order = argsort_descending(scores, offsets)
    result = detections.take(rows[order], offsets)
    result.scores = scores[order]
    return result


@helper
def _decay_scores(
    scores: np.ndarray, ious: np.ndarray, start: int, stop: int, decay_rate: float, threshold: float, min_score: float
) -> None:
    """Decay `scores[start:stop]`, linearly if `decay_rate` is 0. Scores below `min_score` become `_REMOVED`."""
    c0, c1, c2, c3, c4, c5, c6 = _EXP_SERIES
    for index in range(np.uint64(start), np.uint64(stop)):
        iou = ious[index]
        # 2 ** -exponent from a series and a bit shift: unlike a call of exp, this is vectorized.
        exponent = min2(np.float32(100), iou * iou * decay_rate)
        integer = np.int32(exponent + np.float32(0.5))
        x = exponent - np.float32(integer)
        series = c0 + x * (c1 + x * (c2 + x * (c3 + x * (c4 + x * (c5 + x * c6)))))
        gaussian = series * np.int32((127 - integer) << 23).view(np.float32)
        linear = _ONE - iou if iou > threshold else _ONE
        score = scores[index] * (gaussian if decay_rate > 0 else linear)
        scores[index] = score if (score >= min_score) & (scores[index] >= 0) else _REMOVED


@helper
def _update_block_maxima(
    block_maxima: np.ndarray, score_bits: np.ndarray, rows: np.ndarray, first: int, last: int, low: int, high: int
) -> None:
    """Recompute the maximum of each block of the class `first:last` that intersects `low:high`."""
    for block in range((low - first) // _BLOCK_SIZE, (high - first + _BLOCK_SIZE - 1) // _BLOCK_SIZE):
        maximum = -1
        start = first + block * _BLOCK_SIZE
        for index in range(np.uint64(start), np.uint64(min2(start + _BLOCK_SIZE, last))):
            maximum = max2(maximum, np.int64(score_bits[index]) << 32 | _MAX_ROW - rows[index])  # by score, then row
        block_maxima[block] = maximum


@kernel
def suppress_softly(
    boxes: np.ndarray,
    scores: np.ndarray,
    classes: np.ndarray,
    offsets: np.ndarray,
    spatial_index: SpatialIndex,
    iou_thresholds: np.ndarray,
    overlap_type: int,
    decay_rate: float,
    min_score: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Run Soft-NMS. Return the remaining rows in ascending order, their decayed scores, and their offsets.

    Each class is processed as a span `first:last` of the spatial index. The maximum pending score of each block of
    `_BLOCK_SIZE` boxes is cached, so that selecting the next box rescans only the blocks that changed.
    """
    count = len(boxes)
    geometries, keys, rows = spatial_index
    pending_scores = np.empty(count, np.float32)
    final_scores = np.empty(count, np.float32)
    ious = np.empty(count, np.float32)
    sorted_indices = np.empty(count, np.int64)
    block_maxima = np.empty(count // _BLOCK_SIZE + 1, np.int64)
    score_bits = pending_scores.view(np.int32)
    min_score32 = np.float32(min_score)
    for sorted_index in range(count):
        row = rows[sorted_index]
        sorted_indices[row] = sorted_index
        final_scores[sorted_index] = _REMOVED
        pending_scores[sorted_index] = scores[row] if scores[row] >= min_score32 else _REMOVED
    kept_rows = np.empty(count, np.int64)
    kept_offsets = np.empty(len(offsets), np.int64)
    kept_offsets[0] = 0
    kept_count = 0
    for image in range(len(offsets) - 1):
        last = offsets[image]
        stop = offsets[image + 1]
        while last < stop:
            first = last
            class_id = classes[rows[last]]
            while last < stop and classes[rows[last]] == class_id:
                last += 1
            threshold = get_class_value(iou_thresholds, class_id)
            min_iou = np.float32(0) if decay_rate > 0 else threshold
            _update_block_maxima(block_maxima, score_bits, rows, first, last, first, last)
            while True:
                maximum = -1
                for block in range((last - first + _BLOCK_SIZE - 1) // _BLOCK_SIZE):
                    maximum = max2(maximum, block_maxima[block])
                if maximum < 0:
                    break
                row = _MAX_ROW - (maximum & _MAX_ROW)
                sorted_index = sorted_indices[row]
                geometry = compute_geometry(boxes, row)
                final_scores[row] = pending_scores[sorted_index]
                pending_scores[sorted_index] = _REMOVED
                low, high = first, last
                if last - first > _BLOCK_SIZE:
                    low, high = find_search_range(geometry, class_id, keys, first, last, overlap_type, min_iou)
                compute_overlaps(geometry, geometries, low, high, overlap_type, ious)
                _decay_scores(pending_scores, ious, low, high, np.float32(decay_rate), threshold, min_score32)
                low, high = min2(low, sorted_index), max2(high, sorted_index + 1)
                _update_block_maxima(block_maxima, score_bits, rows, first, last, low, high)
        for row in range(offsets[image], stop):
            if final_scores[row] >= 0:
                kept_rows[kept_count] = row
                final_scores[kept_count] = final_scores[row]
                kept_count += 1
        kept_offsets[image + 1] = kept_count
    return kept_rows[:kept_count], final_scores[:kept_count], kept_offsets
