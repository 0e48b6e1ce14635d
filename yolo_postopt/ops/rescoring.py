"""Rescoring: a kept box's new score is a logistic function of what its neighbours say about it."""

import math

import numpy as np

from yolo_postopt.detections import DEFAULT_FLOOR, Candidates, Detections
from yolo_postopt.ops.compiling import inlined, kernel, summing
from yolo_postopt.ops.overlap import Layout, grouped, measure_of, overlaps, shape_of, store, window
from yolo_postopt.ops.sorting import rescored

# Stored recipes hold coefficients by these names, so a definition never changes. docs/recipes.md gives each one.
FEATURES = (
    "support_50", "support_70", "support_85", "agreement", "sources", "bias", "score", "sure", "steadiness",
    "crowding", "crowding_50", "crowding_70", "shadow", "rival", "width", "height", "aspect", "width_squared",
    "height_squared", "width_height",
)  # fmt: skip
_COUNT, _AROUND = len(FEATURES), FEATURES.index("bias")
_TYPICAL_SIDE = 0.2  # of the image; centring there keeps the squared terms apart from the linear ones
_ZERO, _NEAR, _TOUCHING = np.float32(0), np.float32(0.5), np.float32(0.2)
_AGREEMENT = FEATURES.index("agreement")
SIZE_FEATURES = FEATURES[FEATURES.index("width") :]
RANGE_NAMES = ("width", "height", "aspect", "scale")  # `scale` is the mean of `width` and `height`
_WIDTH, _CROWDING, _RIVAL = (FEATURES.index(name) for name in ("width", "crowding_50", "rival"))
_CONFIDENT, _RETAINED_SCORE, _TRANSITION_WIDTH = 0.25, 0.5, 0.2


def features(kept: Detections, candidates: Candidates, weights: np.ndarray) -> np.ndarray:
    """(len(kept), len(FEATURES)) float32. `weights` add up to 1."""
    raw, key = candidates.detections, weights.tobytes()
    # The first features of a box that no step has moved are the same in every trial, so they are worked out once.
    known = candidates.support
    if known is None or known[0] != key:
        known = candidates.support = key, np.zeros((len(raw), _AROUND), np.float32)
    return _features(
        kept.boxes, kept.scores, kept.classes, kept.index, kept.offsets, grouped(kept, agnostic=True)[1], raw.boxes,
        raw.scores, candidates.sources, raw.offsets, grouped(raw)[1], weights, candidates.sizes, measure_of(kept),
        known[1],
    )  # fmt: skip


def measure_sizes(values: np.ndarray) -> np.ndarray:
    """`(N, 4)`: the quantities of `RANGE_NAMES`, from the boxes' features."""
    return np.column_stack([values[:, _WIDTH : _WIDTH + 3], values[:, _WIDTH : _WIDTH + 2].mean(axis=1)])


@kernel
def clamp_sizes(values: np.ndarray, scores: np.ndarray, classes: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """Clamp the size features in `values` in place, so that their terms never extrapolate.

    `ranges` is `(classes, 4, 2)`: low and high of each of `RANGE_NAMES`. Its last row serves all further classes.
    Returns each box's minimum new score: 0, except for a confident box outside the range of `scale`, about which the
    fit knows nothing. Such a box stays above the usual thresholds, unless it lies on a better box.
    """
    min_scores = np.zeros(len(values), np.float32)
    for row in range(len(values)):
        index, scale = min(classes[row], len(ranges) - 1), (values[row, _WIDTH] + values[row, _WIDTH + 1]) / 2
        distance = max(ranges[index, 3, 0] - scale, scale - ranges[index, 3, 1])
        if distance > 0 and scores[row] > _CONFIDENT and values[row, _CROWDING] + values[row, _RIVAL] == 0:
            retained = 1 - (1 - scores[row]) * (1 - _RETAINED_SCORE) / (1 - _CONFIDENT)
            min_scores[row] = retained * min(distance / _TRANSITION_WIDTH, 1)
        for column in range(3):
            value = values[row, _WIDTH + column]
            values[row, _WIDTH + column] = min(max(value, ranges[index, column, 0]), ranges[index, column, 1])
        width, height = np.float64(values[row, _WIDTH]), np.float64(values[row, _WIDTH + 1])
        values[row, _WIDTH + 3], values[row, _WIDTH + 4] = width * width, height * height
        values[row, _WIDTH + 5] = width * height
    return min_scores


@kernel
def probabilities(values: np.ndarray, coefficients: np.ndarray, models: np.ndarray, most: np.ndarray) -> np.ndarray:
    """The logistic of each row of features under the row of `coefficients` that `models` names, or the last."""
    result = np.empty(len(values), np.float32)
    for row in range(len(values)):
        model, total = np.uint64(min(models[row], len(coefficients) - 1)), 0.0
        for column in range(_COUNT):
            total += values[row, column] * coefficients[model, column]
        chance = 1 / (1 + math.exp(-max(total, -80.0)))
        # The least likely boxes keep their order just above the floor, so they still add recall at the curve's end.
        result[row] = min(max(chance, DEFAULT_FLOOR + chance / 2), most[row])
    return result


def rescore(
    kept: Detections,
    values: np.ndarray,
    coefficients: np.ndarray,
    models: np.ndarray,
    max_lift: float,
    min_scores: np.ndarray | float = 0.0,
) -> Detections:
    """The boxes with the `probabilities` of their features as scores, each at most `max_lift` times the old one."""
    max_scores = kept.scores * np.float32(max_lift)
    scores = probabilities(values, coefficients, models, max_scores)
    return rescored(kept, np.maximum(scores, np.minimum(min_scores, max_scores)))


@inlined
def _bits(value: float) -> int:
    """Floats that are not negative compare as their bits do, and only a maximum of integers is vectorised."""
    return np.float32(value).view(np.int32)


@summing
def _support(values: np.ndarray, votes: np.ndarray, low: int, high: int) -> tuple[float, float, float, float]:
    """The votes of the slots that overlap by more than 0.5, 0.7 and 0.85, and the first weighted by the overlap."""
    over_50 = over_70 = over_85 = agreement = _ZERO
    for slot in range(np.uint64(low), np.uint64(high)):
        overlap, vote = values[slot], votes[slot]
        near = vote if overlap > _NEAR else _ZERO
        over_50 += near
        over_70 += vote if overlap > np.float32(0.7) else _ZERO
        over_85 += vote if overlap > np.float32(0.85) else _ZERO
        agreement += near * overlap
    return over_50, over_70, over_85, agreement


@inlined
def _better_boxes(
    values: np.ndarray, by_slot: np.ndarray, low: int, high: int, row: int, label: int
) -> tuple[float, float, float]:
    """Of the rows before `row`: the highest overlap and overlap times score in its class, and the best other score."""
    crowding = shadow = rival = none = np.int32(0)
    for slot in range(np.uint64(low), np.uint64(high)):
        overlap, score = values[slot], by_slot[2, slot]
        better, same = by_slot[0, slot] < np.int32(row), by_slot[1, slot] == np.int32(label)
        crowds = better & same & (overlap > _TOUCHING)
        crowding = max(crowding, _bits(overlap) if crowds else none)
        shadow = max(shadow, _bits(overlap * np.int32(score).view(np.float32)) if crowds else none)
        rival = max(rival, score if better & (not same) & (overlap > _NEAR) else none)
    return np.int32(crowding).view(np.float32), np.int32(shadow).view(np.float32), np.int32(rival).view(np.float32)


@kernel
def _features(
    boxes: np.ndarray,
    scores: np.ndarray,
    classes: np.ndarray,
    index: np.ndarray,
    offsets: np.ndarray,
    layout: Layout,
    raw_boxes: np.ndarray,
    raw_scores: np.ndarray,
    sources: np.ndarray,
    raw_offsets: np.ndarray,
    raw_layout: Layout,
    weights: np.ndarray,
    sizes: np.ndarray,
    measure: int,
    known: np.ndarray,
) -> np.ndarray:
    raw_rows, rows, zero = raw_layout[2], layout[2], np.int64(0)
    values, best = np.empty(len(raw_boxes) + 1, np.float32), np.empty(len(weights), np.float32)
    out, plane = np.empty((len(boxes), _COUNT), np.float32), np.empty((5, 1), np.float32)
    # In the order of the slots, so that a window is read straight through.
    votes, by_slot = np.empty(len(raw_boxes), np.float32), np.empty((3, len(boxes)), np.int32)
    for slot in range(len(raw_boxes)):
        votes[slot] = raw_scores[raw_rows[slot]] * weights[sources[raw_rows[slot]]]
    for slot in range(len(boxes)):
        by_slot[0, slot], by_slot[1, slot] = rows[slot], classes[rows[slot]]
        by_slot[2, slot] = _bits(scores[rows[slot]])
    for image in range(len(offsets) - 1):
        start, stop = offsets[image], offsets[image + 1]
        raw_start, raw_stop = raw_offsets[image], raw_offsets[image + 1]
        for row in range(start, stop):
            own, score = index[row], min(max(scores[row], 1e-6), 1 - 1e-6)
            shape, origin = shape_of(boxes, row), shape_of(raw_boxes, own)
            unmoved = shape == origin
            if unmoved and known[own, _AGREEMENT] > 0:
                for column in range(_AROUND):
                    out[row, column] = known[own, column]
            else:
                low, high = window(shape, classes[row], raw_layout[1], raw_start, raw_stop, measure, _NEAR)
                overlaps(shape, raw_layout[0], low, high, measure, values)
                over_50, over_70, over_85, agreement = _support(values, votes, low, high)
                prior = raw_scores[own] / 10 + 1e-9  # keeps the logarithms finite for a box without neighbours
                for column, support in enumerate((over_50, over_70, over_85)):
                    out[row, column] = math.log((prior + support) / prior / 10)
                out[row, _AGREEMENT], out[row, 4] = (prior / 2 + agreement) / (prior + over_50), 0
                if len(weights) > 1:
                    for source in range(len(weights)):
                        best[source] = 0
                    for slot in range(np.uint64(low), np.uint64(high)):
                        if values[slot] > _NEAR:
                            source = sources[raw_rows[slot]]
                            best[source] = max(best[source], raw_scores[raw_rows[slot]])
                    mean, most = 0.0, prior
                    for source in range(len(weights)):
                        mean, most = mean + weights[source] * best[source], max(most, best[source])
                    out[row, 4] = math.log(max(mean, prior) / most)
                for column in range(_AROUND * unmoved):
                    known[own, column] = out[row, column]
            low, high = window(shape, zero, layout[1], start, stop, measure, _TOUCHING)
            overlaps(shape, layout[0], low, high, measure, values)
            crowding, shadow, rival = _better_boxes(values, by_slot, low, high, row, classes[row])
            values[0] = 1
            if not unmoved:
                store(origin, plane, zero)
                overlaps(shape, plane, zero, zero + 1, measure, values)
            if boxes.shape[1] == 4:
                across, down = boxes[row, 2] - boxes[row, 0], boxes[row, 3] - boxes[row, 1]
            else:
                across, down = max(boxes[row, 2], boxes[row, 3]), min(boxes[row, 2], boxes[row, 3])
            width = math.log(min(max(across / sizes[image, 0], 1e-3), 1) / _TYPICAL_SIDE)
            height = math.log(min(max(down / sizes[image, 1], 1e-3), 1) / _TYPICAL_SIDE)
            logit = math.log(score / (1 - score))
            out[row, 5], out[row, 6], out[row, 7] = 1, logit, max(logit, 0)
            out[row, 8], out[row, 9] = values[0], max(crowding - 0.2, 0)
            out[row, 10], out[row, 11] = max(crowding - 0.5, 0), max(crowding - 0.7, 0)
            out[row, 12], out[row, 13] = shadow, math.log(rival / score) if rival > score else 0
            out[row, 14], out[row, 15] = width, height
            out[row, 16] = abs(math.log(max(across, 1) / max(down, 1)))
            out[row, 17], out[row, 18], out[row, 19] = width * width, height * height, width * height
    return out
