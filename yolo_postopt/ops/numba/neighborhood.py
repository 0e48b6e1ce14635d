"""The sums and maxima over a box's neighbors, from which `ops/refinement_features.py` computes its features."""

import math
from itertools import accumulate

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
# A row of the table of neighborhoods, in which an offset has four columns, and the first column of each field.
_COLUMN_COUNTS = {name: 4 if name.startswith("offset") else 1 for name in Neighborhood._fields}
_RECORD_TYPE = np.dtype([(name, "f", (count,) if count > 1 else ()) for name, count in _COLUMN_COUNTS.items()])
*_FIRST_COLUMNS, COLUMN_COUNT = accumulate(_COLUMN_COUNTS.values(), initial=0)
_COLUMNS = Neighborhood(*_FIRST_COLUMNS)
# The rows of the table of voters that follow the four coordinates of each candidate's bounding box.
_VOTE, _VIEW_WEIGHT, _VIEW_INDEX = range(4, 7)
# The rows of the table of ranked boxes.
_RANK, _SCORE, _AREA = range(3)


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
    count = len(scores)
    records = neighborhoods.view(_RECORD_TYPE)
    inputs = np.empty((count, FEATURE_COUNT), np.float32)
    terms = np.empty((count, TERM_COUNT), np.float32)
    offsets = np.empty((count, 8), np.float32)
    logits = np.empty(count, np.float32)
    scales = np.empty(count, np.float32)
    retained_scores = np.empty(count, np.float32)
    for row in range(count):
        row_inputs, row_terms, logit, row_offsets, scale, retained = compute_features(scores[row], records[row, 0])
        _store_row(row_inputs, inputs, row)
        _store_row(row_terms, terms, row)
        _store_row(row_offsets, offsets, row)
        logits[row] = logit
        scales[row] = scale
        retained_scores[row] = retained
    return inputs, terms, logits, offsets, scales, retained_scores


def measure_neighborhoods(
    detections: Detections, candidates: Candidates, view_weights: np.ndarray, size_frame: SizeFrame
) -> np.ndarray:
    """Return a table with one row per box, and the values of `Neighborhood` as its columns."""
    raw = candidates.detections
    _, spatial_index = get_spatial_index(detections)
    _, raw_spatial_index = get_spatial_index(raw)
    weights_key = view_weights.tobytes()
    cached = candidates.cache.get("neighborhood")
    if cached is None or cached[0] != weights_key:
        tables = _tabulate_candidates(
            raw.boxes, raw.scores, raw.classes, raw.view_index, raw.offsets, raw_spatial_index[2], view_weights
        )
        cached = weights_key, *tables
        candidates.cache["neighborhood"] = cached
    _, voters, context = cached
    return _measure_boxes(
        detections.boxes,
        detections.scores,
        detections.classes,
        detections.index,
        detections.offsets,
        spatial_index,
        raw.offsets,
        raw_spatial_index,
        voters,
        context,
        candidates.image_sizes,
        tuple(size_frame),
        get_overlap_type(detections),
        view_weights,
    )


@helper
def measure_box_sides(boxes: np.ndarray, row: int) -> tuple[float, float]:
    """Return a box's width and height. The longer side of an oriented box is its width."""
    if boxes.shape[1] == 4:
        width, height = boxes[row, 2] - boxes[row, 0], boxes[row, 3] - boxes[row, 1]
    else:
        width, height = max2(boxes[row, 2], boxes[row, 3]), min2(boxes[row, 2], boxes[row, 3])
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
    """Return the two tables of the candidates that all boxes share.

    Returns:
        `(7, N)` voters in `order`: the bounding box, the vote, the view's weight and the view's index.
        `(N, 7)` context by row: the values of `Neighborhood` from `candidate_score` to `image_max`.
    """
    voters = np.empty((7, len(boxes)), np.float32)
    context = np.empty((len(boxes), 7), np.float32)
    for image in range(len(offsets) - 1):
        first, stop = offsets[image], offsets[image + 1]
        while first < stop:  # `order` has the rows of a class together
            last = first
            class_max = class_sum = class_weight = log_width = log_height = 0.0
            while last < stop and classes[order[last]] == classes[order[first]]:
                row = order[last]
                score = scores[row]
                view_weight = view_weights[view_indices[row]]
                vote = score * view_weight
                voters[0, last], voters[1, last], voters[2, last], voters[3, last] = compute_bounding_box(boxes, row)
                voters[_VOTE, last] = vote
                voters[_VIEW_WEIGHT, last] = view_weight
                voters[_VIEW_INDEX, last] = view_indices[row]
                width, height = measure_box_sides(boxes, row)
                class_max = max2(class_max, score)
                class_sum += vote
                class_weight += vote * score
                log_width += vote * score * math.log(width)
                log_height += vote * score * math.log(height)
                last += 1
            for sorted_index in range(first, last):
                row = order[sorted_index]
                context[row, 0] = scores[row]
                context[row, 1] = class_max
                context[row, 2] = class_sum
                context[row, 3] = class_weight
                context[row, 4] = log_width
                context[row, 5] = log_height
                context[row, 6] = scores[offsets[image]]
            first = last
    return voters, context


@reduction_helper
def _sum_votes(
    ious: np.ndarray, voters: np.ndarray, low: int, high: int, box: tuple[float, float, float, float], max_iou: float
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the values of `Neighborhood` from `support_1` to `count_4`, and its two offsets in pixels."""
    support_1 = support_2 = support_4 = support_8 = count_4 = _ZERO
    left_1 = top_1 = right_1 = bottom_1 = left_4 = top_4 = right_4 = bottom_4 = _ZERO
    slope = np.float32(1 / (max_iou - MIN_NEIGHBOR_IOU))
    for index in range(np.uint64(low), np.uint64(high)):
        closeness = min2(max2(ious[index] - np.float32(MIN_NEIGHBOR_IOU), _ZERO) * slope, _ONE)
        vote = voters[_VOTE, index]
        squared = closeness * closeness
        fourth_power = squared * squared
        vote_1 = vote * closeness
        vote_4 = vote * fourth_power
        support_1 += vote_1
        support_2 += vote * squared
        support_4 += vote_4
        support_8 += vote_4 * fourth_power
        count_4 += voters[_VIEW_WEIGHT, index] * fourth_power
        left, top = voters[0, index] - np.float32(box[0]), voters[1, index] - np.float32(box[1])
        right, bottom = voters[2, index] - np.float32(box[2]), voters[3, index] - np.float32(box[3])
        left_1 += vote_1 * left
        top_1 += vote_1 * top
        left_4 += vote_4 * left
        top_4 += vote_4 * top
        right_1 += vote_1 * right
        bottom_1 += vote_1 * bottom
        right_4 += vote_4 * right
        bottom_4 += vote_4 * bottom
    offsets = left_1, top_1, right_1, bottom_1, left_4, top_4, right_4, bottom_4
    return (support_1, support_2, support_4, support_8, count_4), offsets


@helper
def _measure_agreement(
    ious: np.ndarray, voters: np.ndarray, low: int, high: int, max_iou: float, power: int, best_votes: np.ndarray
) -> float:
    """Return the agreement for this `power` of the closeness. `best_votes` is a buffer with an entry per view."""
    for view_index in range(len(best_votes)):
        best_votes[view_index] = 0
    best_score = 0.0
    for index in range(low, high):
        if ious[index] > MIN_NEIGHBOR_IOU and voters[_VIEW_WEIGHT, index] > 0:
            closeness = min2((ious[index] - MIN_NEIGHBOR_IOU) / (max_iou - MIN_NEIGHBOR_IOU), 1.0)
            vote = voters[_VOTE, index] * closeness**power
            view_index = int(voters[_VIEW_INDEX, index])
            best_votes[view_index] = max2(best_votes[view_index], vote)
            best_score = max2(best_score, vote / voters[_VIEW_WEIGHT, index])
    mean_score = 0.0
    for vote in best_votes:
        mean_score += vote
    return (mean_score + AGREEMENT_MARGIN) / (best_score + AGREEMENT_MARGIN)


@reduction_helper
def _scan_better_boxes(
    ious: np.ndarray, ranked: np.ndarray, low: int, high: int, rank: float, area: float
) -> tuple[float, ...]:
    """Return the values of `Neighborhood` from `max_iou` to `outside`. `ranked` has each rank, score and area."""
    max_iou = overlap_score_2 = overlap_score_4 = inside = outside = np.int32(0)
    overlap_score_sum = _ZERO
    for index in range(np.uint64(low), np.uint64(high)):
        iou = ious[index] if ranked[_RANK, index] < rank else _ZERO
        score = ranked[_SCORE, index]
        other_area = ranked[_AREA, index]
        overlap_score = score * iou * iou
        intersection = iou / (_ONE + iou) * (area + other_area)
        own_fraction = min2(intersection / area, _ONE)
        other_fraction = min2(intersection / other_area, _ONE)
        max_iou = max2(max_iou, to_bits(iou))
        overlap_score_2 = max2(overlap_score_2, to_bits(overlap_score))
        overlap_score_4 = max2(overlap_score_4, to_bits(overlap_score * iou * iou))
        overlap_score_sum += overlap_score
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


@inline_helper
def _write_ranks(
    out: np.ndarray,
    classes: np.ndarray,
    order: np.ndarray,
    start: int,
    stop: int,
    class_starts: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Write the rank of each box of the image `start:stop` within its class.

    `class_starts` is a buffer for the first sorted index of each box's class, at which `counts`, all 0, counts it.
    """
    first = start
    for sorted_index in range(start, stop):
        row = order[sorted_index]
        if classes[row] != classes[order[first]]:
            first = sorted_index
        class_starts[row] = first
    for row in range(start, stop):
        out[row, _COLUMNS.rank] = counts[class_starts[row]]
        counts[class_starts[row]] += 1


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
    """Return the table of neighborhoods. `voters` and `context` are the tables of the candidates."""
    geometries, keys, order = spatial_index
    raw_geometries, raw_keys, _ = raw_spatial_index
    out = np.empty((len(boxes), COLUMN_COUNT), np.float32)
    ious = np.empty(len(context), np.float32)
    ranked = np.empty((3, len(boxes)), np.float32)
    class_starts = np.empty(len(boxes), np.int64)
    counts = np.zeros(len(boxes), np.float32)
    best_votes = np.empty(len(view_weights), np.float64)
    max_iou = MAX_ROTATED_IOU if boxes.shape[1] == 5 else 1.0
    min_iou = np.float32(MIN_NEIGHBOR_IOU)
    concentration = 0.0
    for weight in view_weights:
        concentration += weight * weight

    for image in range(len(offsets) - 1):
        start, stop = offsets[image], offsets[image + 1]
        raw_start, raw_stop = raw_offsets[image], raw_offsets[image + 1]
        gain_x, gain_y, frame_width, frame_height = resolve_size_frame(image_sizes, image, size_frame)
        log_gain_x, log_gain_y = math.log(gain_x / frame_width), math.log(gain_y / frame_height)
        _write_ranks(out, classes, order, start, stop, class_starts, counts)
        for sorted_index in range(start, stop):
            row = order[sorted_index]
            width, height = measure_box_sides(boxes, row)
            ranked[_RANK, sorted_index] = out[row, _COLUMNS.rank]
            ranked[_SCORE, sorted_index] = scores[row]
            ranked[_AREA, sorted_index] = width * height
            out[row, _COLUMNS.log_width] = math.log(width)
            out[row, _COLUMNS.log_height] = math.log(height)
            out[row, _COLUMNS.log_gain_x] = log_gain_x
            out[row, _COLUMNS.log_gain_y] = log_gain_y
            out[row, _COLUMNS.concentration] = concentration
            for column in range(context.shape[1]):
                out[row, _COLUMNS.candidate_score + column] = context[raw_rows[row], column]

        for sorted_index in range(start, stop):
            row = order[sorted_index]
            geometry = compute_geometry(boxes, row)
            box = compute_bounding_box(boxes, row)

            # Compare the box with the candidates of its class.
            low, high = find_search_range(geometry, classes[row], raw_keys, raw_start, raw_stop, overlap_type, min_iou)
            compute_overlaps(geometry, raw_geometries, low, high, overlap_type, ious)
            supports, sums = _sum_votes(ious, voters, low, high, box, max_iou)
            for column in range(len(supports)):
                out[row, _COLUMNS.support_1 + column] = supports[column]
            sides = max2(box[2] - box[0], MIN_SIDE), max2(box[3] - box[1], MIN_SIDE)
            for column in range(len(sums)):
                out[row, _COLUMNS.offset_1 + column] = sums[column] / sides[column & 1]
            for column, power in enumerate((1, 4)):
                agreement = 1.0
                if concentration < 1:
                    agreement = _measure_agreement(ious, voters, low, high, max_iou, power, best_votes)
                out[row, _COLUMNS.agreement_1 + column] = agreement

            # Compare it with the better boxes.
            low, high = find_search_range(geometry, classes[row], keys, start, stop, overlap_type, _ZERO)
            compute_overlaps(geometry, geometries, low, high, overlap_type, ious)
            maxima = _scan_better_boxes(
                ious, ranked, low, high, ranked[_RANK, sorted_index], ranked[_AREA, sorted_index]
            )
            for column in range(len(maxima)):
                out[row, _COLUMNS.max_iou + column] = maxima[column]
    return out
