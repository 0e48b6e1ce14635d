"""Confidence thresholds, solved by one sweep over the matches in descending order of score."""

from collections.abc import Callable

import numpy as np
from scipy.special import expit, logit

from yolo_postopt.evaluation.matching import Matches
from yolo_postopt.evaluation.resampling import ResamplingWeights, compute_shrinkage
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.objectives.support import THRESHOLD_DECIMALS, DefaultThresholds
from yolo_postopt.structures.model_spec import DEFAULT_CONF
from yolo_postopt.utils.jit import kernel

_MAX_THRESHOLD = 0.9999  # keeps logits finite
# A class's term of the objective, from its counts of true positives, detections and ground truth, and its id.
ClassValue = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]


@kernel
def accumulate_by_key(values: np.ndarray, keys: np.ndarray, key_count: int) -> np.ndarray:
    """Return, along each row of `values`, the cumulative sum over the columns with the same key."""
    result, totals = np.empty(values.shape, np.float64), np.zeros((len(values), key_count))
    for row in range(len(values)):
        for column in range(len(keys)):
            totals[row, keys[column]] += values[row, column]
            result[row, column] = totals[row, keys[column]]
    return result


@kernel
def _average_thresholds(
    gains: np.ndarray,
    scores: np.ndarray,
    classes: np.ndarray,
    class_count: int,
    temperature: float,
    min_threshold: float,
) -> np.ndarray:
    thresholds = np.empty((len(gains), class_count))
    for resample in range(len(gains)):
        total, max_total, sum_of_squares, variance = np.zeros((4, class_count))
        for row in range(len(scores)):
            class_id = classes[row]
            total[class_id] += gains[resample, row]
            sum_of_squares[class_id] += gains[resample, row] ** 2
            if total[class_id] > max_total[class_id]:
                max_total[class_id], variance[class_id] = total[class_id], sum_of_squares[class_id]
        # The second pass keeps its sums relative to the highest total so far that a threshold can select, because
        # tied scores can make the maximum of the first pass unreachable.
        total, peak, mass, moment = np.zeros((4, class_count))
        peak -= np.inf
        previous_score, scale = np.ones(class_count), temperature * np.sqrt(variance) + 1e-12
        for row in range(len(scores) + class_count):
            is_end = row >= len(scores)  # one more iteration per class, for the thresholds below all of its rows
            class_id, score = (row - len(scores), min_threshold) if is_end else (classes[row], np.float64(scores[row]))
            exponent = (total[class_id] - peak[class_id]) / scale[class_id]
            if score < previous_score[class_id] and exponent > -30:
                if exponent > 0:
                    mass[class_id] *= np.exp(-exponent)
                    moment[class_id] *= np.exp(-exponent)
                    peak[class_id], exponent = total[class_id], 0.0
                weight = (previous_score[class_id] - score) * np.exp(exponent)
                mass[class_id] += weight
                moment[class_id] += weight * (previous_score[class_id] + score) / 2
            if is_end:
                mean = moment[class_id] / mass[class_id]
                thresholds[resample, class_id] = mean if sum_of_squares[class_id] else np.nan
            else:
                total[class_id] += gains[resample, row]
                previous_score[class_id] = score
    return thresholds


def _sweep_by_class(gains: np.ndarray, scores: np.ndarray, classes: np.ndarray, class_count: int) -> np.ndarray:
    """Return per resample and class a threshold above which `gains` sum to nearly the maximum; NaN without rows.

    The exact maximum is mostly noise, so this is the mean of all thresholds under a softmax of their sums.
    """
    temperature, min_threshold = STATISTICS.threshold_temperature, STATISTICS.min_threshold
    return _average_thresholds(gains, scores, classes, class_count, temperature, min_threshold)


def sweep_shared_threshold(gains: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return `(resample_count, 1)` thresholds for all classes together."""
    return np.nan_to_num(_sweep_by_class(gains, scores, np.zeros(len(scores), np.int32), 1), nan=DEFAULT_CONF)


def get_row_weights(matches: Matches, resamples: ResamplingWeights) -> np.ndarray:
    """Return `(resample_count, len(matches))` float64."""
    return resamples.weights.take(matches.images, 1).astype(np.float64)


def _to_logit(thresholds: np.ndarray) -> np.ndarray:
    return logit(thresholds.clip(max=_MAX_THRESHOLD))


def select_image_rows(images: np.ndarray) -> np.ndarray:
    """Return the ascending rows that are the first of their image. Its top box alone decides whether it has any."""
    return np.sort(np.unique(images, return_index=True)[1])


def rank_in_image_and_class(matches: Matches, resamples: ResamplingWeights) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's rank, from 1, among the boxes of its image and class, and the number of such objects."""
    class_count = resamples.class_count
    object_keys = resamples.ground_truth_images * class_count + resamples.ground_truth_classes
    keys, ids = np.unique(
        np.append(matches.images.astype(np.int64) * class_count + matches.classes, object_keys), return_inverse=True
    )
    row_ids, object_ids = np.split(ids, [len(matches)])
    ranks = accumulate_by_key(np.ones((1, len(matches))), row_ids, len(keys))[0]
    return ranks, np.bincount(object_ids, minlength=len(keys))[row_ids]


def compute_row_gains(
    weights: np.ndarray, is_positive: np.ndarray, classes: np.ndarray, totals: np.ndarray, compute_value: ClassValue
) -> np.ndarray:
    """Return by how much each row changes its class's value. `totals` are the counts of ground truth per class."""
    positive_weights, ground_truth = weights * is_positive, totals.take(classes, 1)
    true_positives = accumulate_by_key(positive_weights, classes, totals.shape[1])
    detections = accumulate_by_key(weights, classes, totals.shape[1])
    return np.ascontiguousarray(
        compute_value(true_positives, detections, ground_truth, classes)
        - compute_value(true_positives - positive_weights, detections - weights, ground_truth, classes)
    )


def solve_image_threshold(
    matches: Matches, resamples: ResamplingWeights, prior: DefaultThresholds, compute_value: ClassValue
) -> np.ndarray:
    """Return the tables of one shared threshold that maximizes a value of the decision whether an image has a box."""
    matches, has_object = prior.fix_untuned_scores(matches), resamples.counts_per_image > 0
    matches = matches.take(select_image_rows(matches.images))
    totals = (resamples.weights * has_object).sum(axis=1, keepdims=True, dtype=np.float64)
    weights, classes = get_row_weights(matches, resamples), np.zeros_like(matches.classes)
    gains = compute_row_gains(weights, has_object[matches.images], classes, totals, compute_value)
    return prior.build_tables(sweep_shared_threshold(gains, matches.scores))


def solve_class_thresholds(
    matches: Matches,
    resamples: ResamplingWeights,
    prior: DefaultThresholds,
    compute_gains: Callable[[Matches, np.ndarray], np.ndarray],
    logit_offsets: np.ndarray | None = None,
) -> np.ndarray:
    """Return `(resample_count, class_count + 1)` thresholds that maximize a sum over classes; the last is shared.

    `compute_gains` returns from matches and their row weights by how much each row changes that sum.
    `logit_offsets` is how far each threshold is expected to be from the shared one.
    """
    matches, class_count = prior.select_tuned(matches), resamples.class_count
    classes, weights = matches.classes, get_row_weights(matches, resamples)
    positive_weights, gains = weights * matches.is_true_positive, compute_gains(matches, weights)
    if logit_offsets is None or not logit_offsets.any():
        logit_offsets = np.zeros(class_count + 1)
        logits = _to_logit(sweep_shared_threshold(gains, matches.scores)) + logit_offsets
    else:
        shifted_scores = expit(logit(matches.scores) - logit_offsets[classes]).astype(np.float32)
        order = np.argsort(-shifted_scores, kind="stable")
        logits = _to_logit(sweep_shared_threshold(gains.take(order, axis=1), shifted_scores[order])) + logit_offsets

    # A class's own optimum is mostly noise if it has little ground truth, so it is shrunk toward the shared one.
    class_logits, support = logits[:, :-1], prior.support
    shrinkage = compute_shrinkage(resamples.effective_counts, STATISTICS.threshold_prior_count)
    class_optima = _to_logit(_sweep_by_class(gains, matches.scores, classes, class_count))
    class_logits += shrinkage * np.nan_to_num(class_optima - class_logits)
    if len(matches):  # such a class also stays near the threshold at which the recipe has the baseline's total recall
        baseline_positives = prior.baseline.true_positives[:, ~support.is_untuned].sum(axis=1, keepdims=True)
        last_rows = (positive_weights.cumsum(axis=1) < baseline_positives).sum(axis=1).clip(max=len(matches) - 1)
        excess = class_logits - _to_logit(matches.scores[last_rows, None]) - logit_offsets[:-1]
        class_logits -= excess * (1 - np.where(excess > 0, support.raising_weights, support.lowering_weights))
    class_logits[:] = np.where(support.is_untuned, logit(prior.untuned_conf) + logit_offsets[:-1], class_logits)
    return expit(logits).clip(STATISTICS.min_threshold).round(THRESHOLD_DECIMALS)


def solve_counting_threshold(matches: Matches, resamples: ResamplingWeights, prior: DefaultThresholds) -> np.ndarray:
    """Return the tables of one shared threshold that minimizes the error of the box count per image."""
    matches = prior.fix_untuned_scores(matches)
    ranks = accumulate_by_key(np.ones((1, len(matches))), matches.images, resamples.image_count)
    gains = get_row_weights(matches, resamples) * np.where(ranks <= resamples.counts_per_image[matches.images], 1, -1)
    tuned_rows = (~prior.support.is_untuned[matches.classes]).nonzero()[0]
    return prior.build_tables(sweep_shared_threshold(gains.take(tuned_rows, axis=1), matches.scores[tuned_rows]))


def compute_threshold_mask(matches: Matches, thresholds: np.ndarray) -> np.ndarray:
    """Return `(resample_count, len(matches))`: whether each row is above that resample's threshold for its class."""
    return matches.decision_scores > thresholds.astype(np.float32).take(matches.classes, 1)
