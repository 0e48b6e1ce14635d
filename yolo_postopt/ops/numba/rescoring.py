"""Rescoring: per-box features, and a logistic model over them. docs/reference/steps.md defines each feature."""

import math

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
    RANGE_NAMES,  # noqa: F401
    REFERENCE_SIZE,
    SIZE_FEATURES,  # noqa: F401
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
_CANDIDATE_FEATURE_COUNT = FEATURES.index("bias")  # the leading features depend only on the box and the candidates
_AGREEMENT, _WIDTH, _CROWDING_50, _RIVAL = map(FEATURES.index, ("agreement", "width", "crowding_50", "rival"))
_ZERO, _SUPPORT_IOU, _CROWDING_IOU = np.float32(0), np.float32(0.5), np.float32(0.2)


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
    """Return `(len(detections), len(FEATURES))` float32. `view_weights` sum to 1."""
    raw, weights_key = candidates.detections, view_weights.tobytes()
    # The leading features of a box that no step has moved are the same in every trial.
    cached = candidates.cache.get("rescoring")
    if cached is None or cached[0] != weights_key:
        cached = candidates.cache["rescoring"] = weights_key, np.zeros((len(raw), _CANDIDATE_FEATURE_COUNT), np.float32)
    return _compute_features(
        detections.boxes, detections.scores, detections.classes, detections.index, detections.offsets,
        get_spatial_index(detections, True)[1], raw.boxes, raw.scores, raw.view_index, raw.offsets,
        get_spatial_index(raw)[1], view_weights, candidates.image_sizes, tuple(size_frame),
        get_overlap_type(detections), cached[1],
    )  # fmt: skip


def extract_sizes(features: np.ndarray) -> np.ndarray:
    """Return the `(N, 4)` quantities of `RANGE_NAMES`."""
    return np.column_stack([features[:, _WIDTH : _WIDTH + 3], features[:, _WIDTH : _WIDTH + 2].mean(axis=1)])


@helper
def compute_sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-max2(logit, -80.0)))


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
        index, scale = min2(classes[row], len(ranges) - 1), (features[row, _WIDTH] + features[row, _WIDTH + 1]) / 2
        distance = max2(ranges[index, 3, 0] - scale, scale - ranges[index, 3, 1])
        if distance > 0 and scores[row] > DEFAULT_CONF and features[row, _CROWDING_50] + features[row, _RIVAL] == 0:
            min_scores[row] = compute_retained_scores(scores[row]) * min2(distance / TRANSITION_WIDTH, 1)
        for column in range(3):
            value = features[row, _WIDTH + column]
            features[row, _WIDTH + column] = min2(max2(value, ranges[index, column, 0]), ranges[index, column, 1])
        width, height = np.float64(features[row, _WIDTH]), np.float64(features[row, _WIDTH + 1])
        features[row, _WIDTH + 3], features[row, _WIDTH + 4] = width * width, height * height
        features[row, _WIDTH + 5] = width * height
    return min_scores


@kernel
def _compute_probabilities(
    features: np.ndarray, coefficients: np.ndarray, model_indices: np.ndarray, max_scores: np.ndarray
) -> np.ndarray:
    result = np.empty(len(features), np.float32)
    for row in range(len(features)):
        model, logit = np.uint64(min2(model_indices[row], len(coefficients) - 1)), 0.0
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
    """Non-negative floats compare as their bit patterns do, and only a maximum of integers is vectorized."""
    return np.float32(value).view(np.int32)


@inline_helper
def to_float(bits: int) -> float:
    """The inverse of `to_bits`."""
    return np.int32(bits).view(np.float32)


@reduction_helper
def _sum_support(ious: np.ndarray, votes: np.ndarray, low: int, high: int) -> tuple[float, float, float, float]:
    """Return the sums of the votes above IoU 0.5, 0.7 and 0.85, and the first sum weighted by IoU."""
    support_50 = support_70 = support_85 = weighted_iou = _ZERO
    for index in range(np.uint64(low), np.uint64(high)):
        iou, vote = ious[index], votes[index]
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
    """Among the rows before `row`: the maximum IoU and IoU times score in its class, and score in another class."""
    crowding = shadow = rival = zero = np.int32(0)
    for index in range(np.uint64(low), np.uint64(high)):
        iou, score_bits = ious[index], attributes[2, index]
        is_higher, is_same_class = attributes[0, index] < np.int32(row), attributes[1, index] == np.int32(class_id)
        is_crowding = is_higher & is_same_class & (iou > _CROWDING_IOU)
        crowding = max2(crowding, to_bits(iou) if is_crowding else zero)
        shadow = max2(shadow, to_bits(iou * to_float(score_bits)) if is_crowding else zero)
        rival = max2(rival, score_bits if is_higher & (not is_same_class) & (iou > _SUPPORT_IOU) else zero)
    return to_float(crowding), to_float(shadow), to_float(rival)


@inline_helper
def resolve_size_frame(
    image_sizes: np.ndarray, image: int, size_frame: tuple[int, int, int]
) -> tuple[float, float, float, float]:
    """Return the gains from the image's pixels to those of the frame, as `create_letterbox` rounds, and its sides."""
    (input_height, input_width, reference), width, height = size_frame, image_sizes[image, 0], image_sizes[image, 1]
    if reference == 0:
        return np.float32(1), np.float32(1), width, height
    gain = min2(input_height / np.float64(height), input_width / np.float64(width))
    gain_x, gain_y = max2(np.rint(width * gain), 1) / width, max2(np.rint(height * gain), 1) / height
    return np.float32(gain_x), np.float32(gain_y), np.float32(reference), np.float32(reference)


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
    (geometries, keys, order), (raw_geometries, raw_keys, raw_order) = spatial_index, raw_spatial_index
    ious, view_maxima = np.empty(len(raw_boxes) + 1, np.float32), np.empty(len(view_weights), np.float32)
    out, one_geometry = np.empty((len(boxes), _FEATURE_COUNT), np.float32), np.empty((5, 1), np.float32)
    zero = np.int64(0)
    # In the order of the spatial indices, so that a search range is contiguous in memory.
    votes, attributes = np.empty(len(raw_boxes), np.float32), np.empty((3, len(boxes)), np.int32)
    for index in range(len(raw_boxes)):
        votes[index] = raw_scores[raw_order[index]] * view_weights[raw_view_indices[raw_order[index]]]
    for index in range(len(boxes)):
        attributes[0, index], attributes[1, index] = order[index], classes[order[index]]
        attributes[2, index] = to_bits(scores[order[index]])
    for image in range(len(offsets) - 1):
        start, stop = offsets[image], offsets[image + 1]
        raw_start, raw_stop = raw_offsets[image], raw_offsets[image + 1]
        gain_x, gain_y, reference_width, reference_height = resolve_size_frame(image_sizes, image, size_frame)
        for row in range(start, stop):
            raw_row, score = raw_rows[row], min2(max2(scores[row], 1e-6), 1 - 1e-6)
            geometry, raw_geometry = compute_geometry(boxes, row), compute_geometry(raw_boxes, raw_row)
            is_unmoved = geometry == raw_geometry
            if is_unmoved and cache[raw_row, _AGREEMENT] > 0:
                for column in range(_CANDIDATE_FEATURE_COUNT):
                    out[row, column] = cache[raw_row, column]
            else:
                low, high = find_search_range(
                    geometry, classes[row], raw_keys, raw_start, raw_stop, overlap_type, _SUPPORT_IOU
                )
                compute_overlaps(geometry, raw_geometries, low, high, overlap_type, ious)
                support_50, support_70, support_85, weighted_iou = _sum_support(ious, votes, low, high)
                prior = raw_scores[raw_row] / 10 + 1e-9  # keeps the logarithms finite for a box without neighbors
                for column, support in enumerate((support_50, support_70, support_85)):
                    out[row, column] = math.log((prior + support) / prior / 10)
                out[row, _AGREEMENT], out[row, 4] = (prior / 2 + weighted_iou) / (prior + support_50), 0
                if len(view_weights) > 1:
                    for view_index in range(len(view_weights)):
                        view_maxima[view_index] = 0
                    for sorted_index in range(np.uint64(low), np.uint64(high)):
                        if ious[sorted_index] > _SUPPORT_IOU:
                            view_index = raw_view_indices[raw_order[sorted_index]]
                            view_maxima[view_index] = max2(view_maxima[view_index], raw_scores[raw_order[sorted_index]])
                    mean, maximum = 0.0, prior
                    for view_index in range(len(view_weights)):
                        mean += view_weights[view_index] * view_maxima[view_index]
                        maximum = max2(maximum, view_maxima[view_index])
                    out[row, 4] = math.log(max2(mean, prior) / maximum)
                for column in range(_CANDIDATE_FEATURE_COUNT * is_unmoved):
                    cache[raw_row, column] = out[row, column]
            low, high = find_search_range(geometry, zero, keys, start, stop, overlap_type, _CROWDING_IOU)
            compute_overlaps(geometry, geometries, low, high, overlap_type, ious)
            crowding, shadow, rival = _scan_higher_ranked(ious, attributes, low, high, row, classes[row])
            ious[0] = 1
            if not is_unmoved:
                store_geometry(raw_geometry, one_geometry, zero)
                compute_overlaps(geometry, one_geometry, zero, zero + 1, overlap_type, ious)
            if boxes.shape[1] == 4:
                box_width, box_height = boxes[row, 2] - boxes[row, 0], boxes[row, 3] - boxes[row, 1]
            else:
                box_width, box_height = max2(boxes[row, 2], boxes[row, 3]), min2(boxes[row, 2], boxes[row, 3])
            box_width, box_height = box_width * gain_x, box_height * gain_y
            width = math.log(min2(max2(box_width / reference_width, 1e-3), 1) / REFERENCE_SIZE)
            height = math.log(min2(max2(box_height / reference_height, 1e-3), 1) / REFERENCE_SIZE)
            logit = math.log(score / (1 - score))
            out[row, 5], out[row, 6], out[row, 7] = 1, logit, max2(logit, 0)
            out[row, 8], out[row, 9] = ious[0], max2(crowding - 0.2, 0)
            out[row, 10], out[row, 11] = max2(crowding - 0.5, 0), max2(crowding - 0.7, 0)
            out[row, 12], out[row, 13] = shadow, math.log(rival / score) if rival > score else 0
            out[row, 14], out[row, 15] = width, height
            out[row, 16] = abs(math.log(max2(box_width, 1) / max2(box_height, 1)))
            out[row, 17], out[row, 18], out[row, 19] = width * width, height * height, width * height
    return out
