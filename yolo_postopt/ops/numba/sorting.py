"""A stable radix sort, and the operations that order boxes by score."""

import numpy as np

from yolo_postopt.ops.boxes import merge_by_score, replace_scores, sort_by_score
from yolo_postopt.ops.dispatch import implements
from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.jit import helper, kernel

BUCKET_COUNT = 256
_MAX_INSERTION_SORT_COUNT = 48


@helper
def sort_rows(keys: np.ndarray, rows: np.ndarray, buffer: np.ndarray, counts: np.ndarray) -> None:
    """Sort `rows` in place by the uint32 `keys[row]`. `buffer` is as long as `rows`; `counts` has `BUCKET_COUNT`."""
    row_count = len(rows)
    if row_count <= _MAX_INSERTION_SORT_COUNT:
        for index in range(1, row_count):
            row = rows[index]
            while index > 0 and keys[rows[index - 1]] > keys[row]:
                rows[index] = rows[index - 1]
                index -= 1
            rows[index] = row
        return
    varying_bits = 0
    for row in rows:
        varying_bits |= keys[np.uint64(row)] ^ keys[rows[0]]
    for shift in range(0, 32, 8):
        if (varying_bits >> shift) & 255 == 0:
            continue
        for bucket in range(BUCKET_COUNT):
            counts[bucket] = 0
        for index in range(row_count):
            buffer[index] = rows[index]
            counts[(keys[np.uint64(rows[index])] >> shift) & 255] += 1
        start = 0
        for bucket in range(BUCKET_COUNT):
            bucket_size = counts[bucket]
            counts[bucket] = start
            start += bucket_size
        for row in buffer:
            bucket = (keys[np.uint64(row)] >> shift) & 255
            rows[np.uint64(counts[bucket])] = row
            counts[bucket] += 1


@kernel
def argsort_keys(values: np.ndarray, offsets: np.ndarray, inverted_bits: int) -> np.ndarray:
    """Return the rows of each span in ascending order of the uint32 `values ^ inverted_bits`."""
    rows = np.empty(len(values), np.int64)
    buffer = np.empty(len(values), np.int64)
    keys = np.empty(len(values), np.uint32)
    counts = np.empty(BUCKET_COUNT, np.int64)
    for row in range(len(values)):
        rows[row] = row
        keys[row] = values[row] ^ inverted_bits
    for span in range(len(offsets) - 1):
        start, stop = offsets[span], offsets[span + 1]
        sort_rows(keys, rows[start:stop], buffer[: stop - start], counts)
    return rows


def argsort_ascending(keys: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the rows of each span in ascending order of their uint32 key."""
    return argsort_keys(keys, offsets, 0)


def argsort_descending(scores: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the rows of each span in descending order of their non-negative float32 score."""
    return argsort_keys(scores.view(np.uint32), offsets, -1)  # such floats sort as their bit patterns do


@kernel
def _merge_rows(scores: np.ndarray, first_offsets: np.ndarray, second_offsets: np.ndarray) -> np.ndarray:
    """Return the rows of two sorted batches, by image and descending score. The first batch wins a tie.

    `scores` has the rows of the first batch, then those of the second.
    """
    rows = np.empty(len(scores), np.int64)
    shift = first_offsets[-1]
    index = 0
    for image in range(len(first_offsets) - 1):
        first, first_stop = first_offsets[image], first_offsets[image + 1]
        second, second_stop = second_offsets[image] + shift, second_offsets[image + 1] + shift
        while first < first_stop or second < second_stop:
            if second == second_stop or (first < first_stop and scores[first] >= scores[second]):
                rows[index] = first
                first += 1
            else:
                rows[index] = second
                second += 1
            index += 1
    return rows


@implements(merge_by_score)
def _merge_by_score(first: Detections, second: Detections) -> Detections:
    names = (name for name in first.fields if name in second.fields)
    fields = {name: np.concatenate((first.fields[name], second.fields[name])) for name in names}
    offsets = first.offsets + second.offsets
    rows = _merge_rows(fields["scores"], first.offsets, second.offsets)
    return Detections(offsets, **fields).take(rows, offsets)


@implements(replace_scores)
def _replace_scores(detections: Detections, scores: np.ndarray) -> Detections:
    return _sort_by_score(detections.replace(scores=scores))


@implements(sort_by_score)
def _sort_by_score(detections: Detections) -> Detections:
    return detections.take(argsort_descending(detections.scores, detections.offsets), detections.offsets)
