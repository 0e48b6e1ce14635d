"""The features of `rescore`, and the logistic model over them. docs/reference/steps.md defines each feature."""

import math
from collections import namedtuple
from typing import Any

import numpy as np

from yolo_postopt.ops.boxes import replace_scores
from yolo_postopt.ops.dispatch import implements
from yolo_postopt.ops.numba.overlap import (
    SpatialIndex,
    compute_geometry,
    compute_overlaps,
    find_search_range,
    get_overlap_type,
    get_spatial_index,
    store_geometry,
)
from yolo_postopt.ops.rescoring import (
    FEATURES,
    RANGE_NAMES,
    REFERENCE_SIZE,
    TRANSITION_WIDTH,
    RescoringModel,
    apply_rescoring_model,
    compute_retained_scores,
)
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.model_spec import DEFAULT_CONF, DEFAULT_MIN_SCORE, IMAGE_FRAME, SizeFrame
from yolo_postopt.utils.jit import helper, inline_helper, kernel, max2, min2, reduction_helper

_FEATURE_COUNT = len(FEATURES)
_COLUMNS: Any = namedtuple("Columns", FEATURES)(*range(_FEATURE_COUNT))  # the column of each feature
_CANDIDATE_FEATURE_COUNT = _COLUMNS.bias  # the leading features depend only on the box and the candidates
_WIDTH = _COLUMNS.width  # `height` and `aspect` follow, in the order of `RANGE_NAMES`
_SCALE = RANGE_NAMES.index("scale")
_ZERO = np.float32(0)
_SUPPORT_IOU = np.float32(0.5)
_CROWDING_IOU = np.float32(0.2)


@implements(apply_rescoring_model)
def _apply_rescoring_model(detections: Detections, candidates: Candidates, model: RescoringModel) -> Detections:
    features = compute_features(detections, candidates, model.view_weights, model.size_frame)
    min_scores: np.ndarray | float = 0.0
    if model.size_ranges is not None:
        min_scores = clamp_sizes(features, detections.scores, detections.classes, model.size_ranges)
    return apply_rescoring(detections, features, model.coefficients, detections.classes, model.max_lift, min_scores)


def compute_features(
    detections: Detections, candidates: Candidates, view_weights: np.ndarray, size_frame: SizeFrame = IMAGE_FRAME
) -> np.ndarray:
    """Return `FEATURES` as a float32 array with one row per box. `view_weights` sum to 1."""
    raw = candidates.detections
    weights_key = view_weights.tobytes()
    # The leading features of a box that no step has moved are the same in every trial.
    cached = candidates.cache.get("rescoring")
    if cached is None or cached[0] != weights_key:
        cached = weights_key, np.zeros((len(raw), _CANDIDATE_FEATURE_COUNT), np.float32)
        candidates.cache["rescoring"] = cached
    _, candidate_features = cached
    _, spatial_index = get_spatial_index(detections, agnostic=True)
    _, raw_spatial_index = get_spatial_index(raw)
    return _compute_features(
        detections.boxes,
        detections.scores,
        detections.classes,
        detections.index,
        detections.offsets,
        spatial_index,
        raw.boxes,
        raw.scores,
        raw.view_index,
        raw.offsets,
        raw_spatial_index,
        view_weights,
        candidates.image_sizes,
        tuple(size_frame),
        get_overlap_type(detections),
        candidate_features,
    )


def extract_sizes(features: np.ndarray) -> np.ndarray:
    """Return the `(N, 4)` quantities of `RANGE_NAMES`."""
    return np.column_stack([features[:, _WIDTH : _WIDTH + 3], features[:, _WIDTH : _WIDTH + 2].mean(axis=1)])


@helper
def compute_sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-max2(logit, -80.0)))


@inline_helper
def _write_size_products(features: np.ndarray, row: int, width: float, height: float) -> None:
    features[row, _COLUMNS.width_squared] = width * width
    features[row, _COLUMNS.height_squared] = height * height
    features[row, _COLUMNS.width_height] = width * height


@kernel
def clamp_sizes(features: np.ndarray, scores: np.ndarray, classes: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """Clamp the size features in place, so that their terms never extrapolate.

    `ranges` is a class table of shape `(classes, 4, 2)`: the low and high end of each of `RANGE_NAMES`.

    Returns:
        Each box's minimum new score. It is 0, except for a high-confidence box outside the range of `scale` that
        overlaps no higher-scoring box: the fit has no data on such a box, so it stays above common thresholds.
    """
    min_scores = np.zeros(len(features), np.float32)
    for row in range(len(features)):
        class_row = min2(classes[row], len(ranges) - 1)
        scale = (features[row, _COLUMNS.width] + features[row, _COLUMNS.height]) / 2
        distance = max2(ranges[class_row, _SCALE, 0] - scale, scale - ranges[class_row, _SCALE, 1])
        is_isolated = features[row, _COLUMNS.crowding_50] + features[row, _COLUMNS.rival] == 0
        if distance > 0 and scores[row] > DEFAULT_CONF and is_isolated:
            min_scores[row] = compute_retained_scores(scores[row]) * min2(distance / TRANSITION_WIDTH, 1)
        for column in range(_SCALE):
            low, high = ranges[class_row, column, 0], ranges[class_row, column, 1]
            features[row, _WIDTH + column] = min2(max2(features[row, _WIDTH + column], low), high)
        width, height = np.float64(features[row, _COLUMNS.width]), np.float64(features[row, _COLUMNS.height])
        _write_size_products(features, row, width, height)
    return min_scores


@kernel
def _compute_probabilities(
    features: np.ndarray, coefficients: np.ndarray, model_indices: np.ndarray, max_scores: np.ndarray
) -> np.ndarray:
    result = np.empty(len(features), np.float32)
    for row in range(len(features)):
        model = np.uint64(min2(model_indices[row], len(coefficients) - 1))
        logit = 0.0
        for column in range(_FEATURE_COUNT):
            logit += features[row, column] * coefficients[model, column]
        probability = compute_sigmoid(logit)
        # The least probable boxes keep their order just above the minimum score, where they still add recall.
        result[row] = min2(max2(probability, DEFAULT_MIN_SCORE + probability / 2), max_scores[row])
    return result


def apply_rescoring(
    detections: Detections,
    features: np.ndarray,
    coefficients: np.ndarray,
    model_indices: np.ndarray,
    max_lift: float,
    min_scores: np.ndarray | float = 0.0,
) -> Detections:
    """Replace each score with the logistic function of its features, at most `max_lift` times the old score.

    `model_indices` selects each box's row of `coefficients`; an index beyond the end selects the last row.
    """
    max_scores = detections.scores * np.float32(max_lift)
    scores = _compute_probabilities(features, coefficients, model_indices, max_scores)
    return replace_scores(detections, np.maximum(scores, np.minimum(min_scores, max_scores)))


@inline_helper
def to_bits(value: float) -> int:
    """Return the bit pattern of a float32 as an int32.

    Non-negative floats compare as their bit patterns do, and only a maximum of integers is vectorized.
    """
    return np.float32(value).view(np.int32)


@inline_helper
def to_float(bits: int) -> float:
    """Return the float32 with this bit pattern."""
    return np.int32(bits).view(np.float32)


@reduction_helper
def _sum_support(ious: np.ndarray, votes: np.ndarray, low: int, high: int) -> tuple[float, float, float, float]:
    """Return the sums of the votes above IoU 0.5, 0.7 and 0.85, and the first sum weighted by IoU."""
    support_50 = support_70 = support_85 = weighted_iou = _ZERO
    for index in range(np.uint64(low), np.uint64(high)):
        iou = ious[index]
        vote = votes[index]
        vote_50 = vote if iou > _SUPPORT_IOU else _ZERO
        support_50 += vote_50
        support_70 += vote if iou > np.float32(0.7) else _ZERO
        support_85 += vote if iou > np.float32(0.85) else _ZERO
        weighted_iou += vote_50 * iou
    return support_50, support_70, support_85, weighted_iou


@inline_helper
def _scan_higher_ranked(
    ious: np.ndarray, attributes: np.ndarray, low: int, high: int, row: int, class_id: int
) -> tuple[float, float, float]:
    """Compare a box with those in the rows before `row`. `attributes` has each box's row, class and score bits.

    Returns:
        The maximum IoU and the maximum IoU times score within its class, and the maximum score in another class.
    """
    crowding = overlap_score = rival = zero = np.int32(0)
    for index in range(np.uint64(low), np.uint64(high)):
        iou = ious[index]
        score_bits = attributes[2, index]
        is_higher = attributes[0, index] < np.int32(row)
        is_same_class = attributes[1, index] == np.int32(class_id)
        is_crowding = is_higher & is_same_class & (iou > _CROWDING_IOU)
        crowding = max2(crowding, to_bits(iou) if is_crowding else zero)
        overlap_score = max2(overlap_score, to_bits(iou * to_float(score_bits)) if is_crowding else zero)
        is_rival = is_higher & (not is_same_class) & (iou > _SUPPORT_IOU)
        rival = max2(rival, score_bits if is_rival else zero)
    return to_float(crowding), to_float(overlap_score), to_float(rival)


@inline_helper
def resolve_size_frame(
    image_sizes: np.ndarray, image: int, size_frame: tuple[int, int, int]
) -> tuple[float, float, float, float]:
    """Return the x and y gains from the image's pixels to those of the size frame, and the frame's width and height.

    The gains are rounded as in `create_letterbox`.
    """
    input_height, input_width, frame_side = size_frame
    width, height = image_sizes[image, 0], image_sizes[image, 1]
    if frame_side == 0:
        return np.float32(1), np.float32(1), width, height
    gain = min2(input_height / np.float64(height), input_width / np.float64(width))
    gain_x = max2(np.rint(width * gain), 1) / width
    gain_y = max2(np.rint(height * gain), 1) / height
    return np.float32(gain_x), np.float32(gain_y), np.float32(frame_side), np.float32(frame_side)


@inline_helper
def _write_support_features(
    out: np.ndarray, row: int, ious: np.ndarray, votes: np.ndarray, low: int, high: int, smoothing: float
) -> None:
    """Write the three supports and `agreement`, from the `ious` and `votes` of the candidates in `low:high`."""
    support_50, support_70, support_85, weighted_iou = _sum_support(ious, votes, low, high)
    out[row, _COLUMNS.support_50] = math.log((smoothing + support_50) / smoothing / 10)
    out[row, _COLUMNS.support_70] = math.log((smoothing + support_70) / smoothing / 10)
    out[row, _COLUMNS.support_85] = math.log((smoothing + support_85) / smoothing / 10)
    out[row, _COLUMNS.agreement] = (smoothing / 2 + weighted_iou) / (smoothing + support_50)


@inline_helper
def _compare_views(
    ious: np.ndarray,
    low: int,
    high: int,
    raw_order: np.ndarray,
    raw_scores: np.ndarray,
    raw_view_indices: np.ndarray,
    view_weights: np.ndarray,
    view_maxima: np.ndarray,
    smoothing: float,
) -> float:
    """Return the feature `sources`: the logarithm of the mean over the maximum of each view's best supporting score.

    `view_maxima` is a buffer with one entry per view.
    """
    if len(view_weights) <= 1:
        return 0.0
    for view_index in range(len(view_weights)):
        view_maxima[view_index] = 0
    for sorted_index in range(np.uint64(low), np.uint64(high)):
        if ious[sorted_index] > _SUPPORT_IOU:
            raw_row = raw_order[sorted_index]
            view_index = raw_view_indices[raw_row]
            view_maxima[view_index] = max2(view_maxima[view_index], raw_scores[raw_row])
    mean = 0.0
    maximum = smoothing
    for view_index in range(len(view_weights)):
        mean += view_weights[view_index] * view_maxima[view_index]
        maximum = max2(maximum, view_maxima[view_index])
    return math.log(max2(mean, smoothing) / maximum)


@inline_helper
def _write_score_features(
    out: np.ndarray, row: int, box_score: float, higher_ranked: tuple[float, float, float]
) -> None:
    """Write the features of a box's score, and of the maxima over the `higher_ranked` boxes that overlap it."""
    crowding, overlap_score, rival = higher_ranked
    score = min2(max2(box_score, 1e-6), 1 - 1e-6)
    logit = math.log(score / (1 - score))
    out[row, _COLUMNS.bias] = 1
    out[row, _COLUMNS.score] = logit
    out[row, _COLUMNS.sure] = max2(logit, 0)
    out[row, _COLUMNS.crowding] = max2(crowding - 0.2, 0)
    out[row, _COLUMNS.crowding_50] = max2(crowding - 0.5, 0)
    out[row, _COLUMNS.crowding_70] = max2(crowding - 0.7, 0)
    out[row, _COLUMNS.shadow] = overlap_score
    out[row, _COLUMNS.rival] = math.log(rival / score) if rival > score else 0


@inline_helper
def _write_size_features(
    out: np.ndarray, row: int, boxes: np.ndarray, frame: tuple[float, float, float, float]
) -> None:
    """Write `SIZE_FEATURES`. `frame` holds the gains and the sides of the image's size frame."""
    gain_x, gain_y, frame_width, frame_height = frame
    if boxes.shape[1] == 4:
        box_width, box_height = boxes[row, 2] - boxes[row, 0], boxes[row, 3] - boxes[row, 1]
    else:
        box_width, box_height = max2(boxes[row, 2], boxes[row, 3]), min2(boxes[row, 2], boxes[row, 3])
    box_width, box_height = box_width * gain_x, box_height * gain_y
    width = math.log(min2(max2(box_width / frame_width, 1e-3), 1) / REFERENCE_SIZE)
    height = math.log(min2(max2(box_height / frame_height, 1e-3), 1) / REFERENCE_SIZE)
    out[row, _COLUMNS.width] = width
    out[row, _COLUMNS.height] = height
    out[row, _COLUMNS.aspect] = abs(math.log(max2(box_width, 1) / max2(box_height, 1)))
    _write_size_products(out, row, width, height)


@kernel
def _compute_features(
    boxes: np.ndarray,
    scores: np.ndarray,
    classes: np.ndarray,
    raw_rows: np.ndarray,
    offsets: np.ndarray,
    spatial_index: SpatialIndex,
    raw_boxes: np.ndarray,
    raw_scores: np.ndarray,
    raw_view_indices: np.ndarray,
    raw_offsets: np.ndarray,
    raw_spatial_index: SpatialIndex,
    view_weights: np.ndarray,
    image_sizes: np.ndarray,
    size_frame: tuple[int, int, int],
    overlap_type: int,
    cache: np.ndarray,
) -> np.ndarray:
    """Return `FEATURES` per box. `cache` has the leading features by candidate, or zeros, and is filled in place."""
    geometries, keys, order = spatial_index
    raw_geometries, raw_keys, raw_order = raw_spatial_index
    out = np.empty((len(boxes), _FEATURE_COUNT), np.float32)
    ious = np.empty(len(raw_boxes) + 1, np.float32)
    view_maxima = np.empty(len(view_weights), np.float32)
    one_geometry = np.empty((5, 1), np.float32)
    zero = np.int64(0)

    # These are in the order of the spatial indices, so that a search range is contiguous in memory.
    votes = np.empty(len(raw_boxes), np.float32)
    for index, raw_row in enumerate(raw_order):
        votes[index] = raw_scores[raw_row] * view_weights[raw_view_indices[raw_row]]
    attributes = np.empty((3, len(boxes)), np.int32)
    for index, row in enumerate(order):
        attributes[0, index] = row
        attributes[1, index] = classes[row]
        attributes[2, index] = to_bits(scores[row])

    for image in range(len(offsets) - 1):
        start, stop = offsets[image], offsets[image + 1]
        raw_start, raw_stop = raw_offsets[image], raw_offsets[image + 1]
        frame = resolve_size_frame(image_sizes, image, size_frame)
        for row in range(start, stop):
            raw_row = raw_rows[row]
            geometry = compute_geometry(boxes, row)
            raw_geometry = compute_geometry(raw_boxes, raw_row)
            is_unmoved = geometry == raw_geometry
            if is_unmoved and cache[raw_row, _COLUMNS.agreement] > 0:
                for column in range(_CANDIDATE_FEATURE_COUNT):
                    out[row, column] = cache[raw_row, column]
            else:
                low, high = find_search_range(
                    geometry, classes[row], raw_keys, raw_start, raw_stop, overlap_type, _SUPPORT_IOU
                )
                compute_overlaps(geometry, raw_geometries, low, high, overlap_type, ious)
                smoothing = raw_scores[raw_row] / 10 + 1e-9  # keeps the logarithms finite for a box without neighbors
                _write_support_features(out, row, ious, votes, low, high, smoothing)
                out[row, _COLUMNS.sources] = _compare_views(
                    ious, low, high, raw_order, raw_scores, raw_view_indices, view_weights, view_maxima, smoothing
                )
                if is_unmoved:
                    for column in range(_CANDIDATE_FEATURE_COUNT):
                        cache[raw_row, column] = out[row, column]

            low, high = find_search_range(geometry, zero, keys, start, stop, overlap_type, _CROWDING_IOU)
            compute_overlaps(geometry, geometries, low, high, overlap_type, ious)
            higher_ranked = _scan_higher_ranked(ious, attributes, low, high, row, classes[row])
            _write_score_features(out, row, scores[row], higher_ranked)
            _write_size_features(out, row, boxes, frame)

            out[row, _COLUMNS.steadiness] = 1
            if not is_unmoved:
                store_geometry(raw_geometry, one_geometry, zero)
                compute_overlaps(geometry, one_geometry, zero, zero + 1, overlap_type, ious)
                out[row, _COLUMNS.steadiness] = ious[0]
    return out
