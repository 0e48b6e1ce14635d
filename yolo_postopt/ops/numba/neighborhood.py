"""The sums and maxima over a box's neighbors, from which `ops/refinement_features.py` computes its features."""

import math

import numpy as np

from yolo_postopt.ops.dispatch import implements
from yolo_postopt.ops.numba.overlap import (
    SpatialIndex,
    compute_bounding_box,
    compute_geometry,
    compute_overlaps,
    find_search_range,
    get_overlap_type,
    get_spatial_index,
)
from yolo_postopt.ops.numba.rescoring import resolve_size_frame, to_bits, to_float
from yolo_postopt.ops.refinement_features import (
    AGREEMENT_MARGIN,
    FEATURE_COUNT,
    MAX_ROTATED_IOU,
    MIN_NEIGHBOR_IOU,
    MIN_SIDE,
    TERM_COUNT,
    Features,
    Neighborhood,
    compute_features,
    measure_features,
)
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.model_spec import SizeFrame
from yolo_postopt.utils.jit import helper, inline_helper, kernel, max2, min2, reduction_helper

_ZERO, _ONE = np.float32(0), np.float32(1)


_CANDIDATE_SCORE, _SUPPORT, _RANK, _AGREEMENT, _OFFSET = map(
    Neighborhood._fields.index, ("candidate_score", "support_1", "rank", "agreement_1", "offset_1")
)
_RECORD_TYPE = np.dtype([(name, "f", (4,) * name.startswith("offset")) for name in Neighborhood._fields])
COLUMN_COUNT = _RECORD_TYPE.itemsize // 4


@implements(measure_features)
def _measure_features(
    detections: Detections, candidates: Candidates, view_weights: np.ndarray, size_frame: SizeFrame
) -> Features:
    neighborhoods = measure_neighborhoods(detections, candidates, view_weights, size_frame)
    return Features(*compute_feature_rows(detections.scores, neighborhoods))


@inline_helper
def _store_row(values: tuple[float, ...], table: np.ndarray, row: int) -> None:
    for column, value in enumerate(values):
        table[row, column] = value


@kernel
def compute_feature_rows(scores: np.ndarray, neighborhoods: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the fields of `Features`, from the result of `measure_neighborhoods`."""
    count, records = len(scores), neighborhoods.view(_RECORD_TYPE)
    inputs, terms = np.empty((count, FEATURE_COUNT), np.float32), np.empty((count, TERM_COUNT), np.float32)
    offsets, logits = np.empty((count, 8), np.float32), np.empty(count, np.float32)
    scales, retained_scores = np.empty(count, np.float32), np.empty(count, np.float32)
    for row in range(count):
        row_inputs, row_terms, logit, row_offsets, scale, retained = compute_features(scores[row], records[row, 0])
        _store_row(row_inputs, inputs, row)
        _store_row(row_terms, terms, row)
        _store_row(row_offsets, offsets, row)
        logits[row], scales[row], retained_scores[row] = logit, scale, retained
    return inputs, terms, logits, offsets, scales, retained_scores


def measure_neighborhoods(
    detections: Detections, candidates: Candidates, view_weights: np.ndarray, size_frame: SizeFrame
) -> np.ndarray:
    """Return per box a row with the values of `Neighborhood`."""
    raw, weights_key = candidates.detections, view_weights.tobytes()
    raw_index, cached = get_spatial_index(raw)[1], candidates.cache.get("neighborhood")
    if cached is None or cached[0] != weights_key:
        tables = _tabulate_candidates(
            raw.boxes, raw.scores, raw.classes, raw.view_index, raw.offsets, raw_index[2], view_weights
        )
        cached = candidates.cache["neighborhood"] = weights_key, *tables
    _, voters, context = cached
    return _measure_boxes(
        detections.boxes, detections.scores, detections.classes, detections.index, detections.offsets,
        get_spatial_index(detections)[1], raw.offsets, raw_index, voters, context, candidates.image_sizes,
        tuple(size_frame), get_overlap_type(detections), view_weights,
    )  # fmt: skip


@helper
def measure_box_sides(boxes: np.ndarray, row: int) -> tuple[float, float]:
    """Return a box's width and height. The longer side of an oriented box is its width."""
    first, second, third, fourth = boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3]
    width, height = (
        (third - first, fourth - second) if boxes.shape[1] == 4 else (max2(third, fourth), min2(third, fourth))
    )
    return max2(width, np.float32(MIN_SIDE)), max2(height, np.float32(MIN_SIDE))


@kernel
def _tabulate_candidates(
    boxes: np.ndarray,
    scores: np.ndarray,
    classes: np.ndarray,
    view_indices: np.ndarray,
    offsets: np.ndarray,
    order: np.ndarray,
    view_weights: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return `(7, N)` boxes, votes, weights and sources in `order`, and `(N, 7)` values from `candidate_score` on."""
    voters, context = np.empty((7, len(boxes)), np.float32), np.empty((len(boxes), 7), np.float32)
    for image in range(len(offsets) - 1):
        first, stop = offsets[image], offsets[image + 1]
        while first < stop:  # `order` has the rows of a class together
            last, maximum, total, weight, log_width, log_height = first, 0.0, 0.0, 0.0, 0.0, 0.0
            while last < stop and classes[order[last]] == classes[order[first]]:
                row = order[last]
                score, vote = scores[row], scores[row] * view_weights[view_indices[row]]
                voters[0, last], voters[1, last], voters[2, last], voters[3, last] = compute_bounding_box(boxes, row)
                voters[4, last], voters[5, last] = vote, view_weights[view_indices[row]]
                voters[6, last] = view_indices[row]
                width, height = measure_box_sides(boxes, row)
                maximum, total, weight = max2(maximum, score), total + vote, weight + vote * score
                log_width += vote * score * math.log(width)
                log_height += vote * score * math.log(height)
                last += 1
            for sorted_index in range(first, last):
                row = order[sorted_index]
                context[row, 0], context[row, 1], context[row, 2], context[row, 3] = scores[row], maximum, total, weight
                context[row, 4], context[row, 5], context[row, 6] = log_width, log_height, scores[offsets[image]]
            first = last
    return voters, context


@reduction_helper
def _sum_votes(
    ious: np.ndarray, voters: np.ndarray, low: int, high: int, box: tuple[float, float, float, float], max_iou: float
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the values from `support_1` to `count_4`, and both offsets in pixels."""
    support_1 = support_2 = support_4 = support_8 = count_4 = _ZERO
    left_1 = top_1 = right_1 = bottom_1 = left_4 = top_4 = right_4 = bottom_4 = _ZERO
    slope = np.float32(1 / (max_iou - MIN_NEIGHBOR_IOU))
    for index in range(np.uint64(low), np.uint64(high)):
        closeness = min2(max2(ious[index] - np.float32(MIN_NEIGHBOR_IOU), _ZERO) * slope, _ONE)
        vote, squared = voters[4, index], closeness * closeness
        fourth_power = squared * squared
        vote_1, vote_4 = vote * closeness, vote * fourth_power
        support_1, support_2, support_4 = support_1 + vote_1, support_2 + vote * squared, support_4 + vote_4
        support_8, count_4 = support_8 + vote_4 * fourth_power, count_4 + voters[5, index] * fourth_power
        left, top = voters[0, index] - np.float32(box[0]), voters[1, index] - np.float32(box[1])
        right, bottom = voters[2, index] - np.float32(box[2]), voters[3, index] - np.float32(box[3])
        left_1, top_1 = left_1 + vote_1 * left, top_1 + vote_1 * top
        left_4, top_4 = left_4 + vote_4 * left, top_4 + vote_4 * top
        right_1, bottom_1 = right_1 + vote_1 * right, bottom_1 + vote_1 * bottom
        right_4, bottom_4 = right_4 + vote_4 * right, bottom_4 + vote_4 * bottom
    offsets = left_1, top_1, right_1, bottom_1, left_4, top_4, right_4, bottom_4
    return (support_1, support_2, support_4, support_8, count_4), offsets


@helper
def _measure_agreement(
    ious: np.ndarray, voters: np.ndarray, low: int, high: int, max_iou: float, power: int, best_votes: np.ndarray
) -> float:
    """Return the agreement for this `power` of the closeness. `best_votes` is a buffer with an entry per source."""
    for view_index in range(len(best_votes)):
        best_votes[view_index] = 0
    best_score = 0.0
    for index in range(low, high):
        if ious[index] > MIN_NEIGHBOR_IOU and voters[5, index] > 0:
            closeness = min2((ious[index] - MIN_NEIGHBOR_IOU) / (max_iou - MIN_NEIGHBOR_IOU), 1.0)
            vote = voters[4, index] * closeness**power
            view_index = int(voters[6, index])
            best_votes[view_index] = max2(best_votes[view_index], vote)
            best_score = max2(best_score, vote / voters[5, index])
    mean_score = 0.0
    for vote in best_votes:
        mean_score += vote
    return (mean_score + AGREEMENT_MARGIN) / (best_score + AGREEMENT_MARGIN)


@reduction_helper
def _scan_better_boxes(
    ious: np.ndarray, ranked: np.ndarray, low: int, high: int, rank: float, area: float
) -> tuple[float, ...]:
    """Return the values from `max_iou` to `outside`. `ranked` has each box's rank, score and area."""
    max_iou = overlap_score_2 = overlap_score_4 = inside = outside = np.int32(0)
    overlap_score_sum = _ZERO
    for index in range(np.uint64(low), np.uint64(high)):
        iou = ious[index] if ranked[0, index] < rank else _ZERO
        score, other_area = ranked[1, index], ranked[2, index]
        shadow, intersection = score * iou * iou, iou / (_ONE + iou) * (area + other_area)
        own_fraction, other_fraction = min2(intersection / area, _ONE), min2(intersection / other_area, _ONE)
        max_iou, overlap_score_2 = max2(max_iou, to_bits(iou)), max2(overlap_score_2, to_bits(shadow))
        overlap_score_4, overlap_score_sum = (
            max2(overlap_score_4, to_bits(shadow * iou * iou)),
            overlap_score_sum + shadow,
        )
        inside = max2(inside, to_bits(score * own_fraction * own_fraction))
        outside = max2(outside, to_bits(score * other_fraction * other_fraction))
    return (
        to_float(max_iou),
        to_float(overlap_score_2),
        to_float(overlap_score_4),
        overlap_score_sum,
        to_float(inside),
        to_float(outside),
    )


@kernel
def _measure_boxes(
    boxes: np.ndarray,
    scores: np.ndarray,
    classes: np.ndarray,
    raw_rows: np.ndarray,
    offsets: np.ndarray,
    spatial_index: SpatialIndex,
    raw_offsets: np.ndarray,
    raw_spatial_index: SpatialIndex,
    voters: np.ndarray,
    context: np.ndarray,
    image_sizes: np.ndarray,
    size_frame: tuple[int, int, int],
    overlap_type: int,
    view_weights: np.ndarray,
) -> np.ndarray:
    (geometries, keys, order), (raw_geometries, raw_keys, _) = spatial_index, raw_spatial_index
    out = np.empty((len(boxes), COLUMN_COUNT), np.float32)
    ious, ranked = np.empty(len(context), np.float32), np.empty((3, len(boxes)), np.float32)
    class_starts = np.empty(len(boxes), np.int64)  # the first sorted index of its class, where `counts` counts it
    counts = np.zeros(len(boxes), np.float32)
    best_votes = np.empty(len(view_weights), np.float64)
    max_iou = MAX_ROTATED_IOU if boxes.shape[1] == 5 else 1.0
    concentration = 0.0
    for weight in view_weights:
        concentration += weight * weight
    for image in range(len(offsets) - 1):
        start, stop = offsets[image], offsets[image + 1]
        gain_x, gain_y, frame_width, frame_height = resolve_size_frame(image_sizes, image, size_frame)
        log_gain_x, log_gain_y, first = math.log(gain_x / frame_width), math.log(gain_y / frame_height), start
        for sorted_index in range(start, stop):
            row = order[sorted_index]
            first = first if classes[row] == classes[order[first]] else sorted_index
            width, height = measure_box_sides(boxes, row)
            class_starts[row], ranked[1, sorted_index], ranked[2, sorted_index] = first, scores[row], width * height
            out[row, 0], out[row, 1] = math.log(width), math.log(height)
            out[row, 2], out[row, 3] = log_gain_x, log_gain_y
        for row in range(start, stop):
            out[row, _RANK] = counts[class_starts[row]]
            counts[class_starts[row]] += 1
        for sorted_index in range(start, stop):
            ranked[0, sorted_index] = out[order[sorted_index], _RANK]
        for sorted_index in range(start, stop):
            row = order[sorted_index]
            geometry, box = compute_geometry(boxes, row), compute_bounding_box(boxes, row)
            for column in range(context.shape[1]):
                out[row, _CANDIDATE_SCORE + column] = context[raw_rows[row], column]
            low, high = find_search_range(
                geometry, classes[row], raw_keys, raw_offsets[image], raw_offsets[image + 1], overlap_type,
                np.float32(MIN_NEIGHBOR_IOU),
            )  # fmt: skip
            compute_overlaps(geometry, raw_geometries, low, high, overlap_type, ious)
            supports, sums = _sum_votes(ious, voters, low, high, box, max_iou)
            for column, power in enumerate((1, 4)):
                out[row, _AGREEMENT + column] = (
                    _measure_agreement(ious, voters, low, high, max_iou, power, best_votes) if concentration < 1 else 1
                )
            out[row, _AGREEMENT + 2] = concentration
            for column in range(len(supports)):
                out[row, _SUPPORT + column] = supports[column]
            sides = max2(box[2] - box[0], MIN_SIDE), max2(box[3] - box[1], MIN_SIDE)
            for column in range(len(sums)):
                out[row, _OFFSET + column] = sums[column] / sides[column & 1]
            low, high = find_search_range(geometry, classes[row], keys, start, stop, overlap_type, _ZERO)
            compute_overlaps(geometry, geometries, low, high, overlap_type, ious)
            maxima = _scan_better_boxes(ious, ranked, low, high, ranked[0, sorted_index], ranked[2, sorted_index])
            for column in range(len(maxima)):
                out[row, _RANK + 1 + column] = maxima[column]
    return out
