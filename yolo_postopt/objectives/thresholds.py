"""Confidence thresholds, solved by one sweep over the matches in descending order of score."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from yolo_postopt.evaluation.matching import Matches
from yolo_postopt.evaluation.metrics.counts import MetricArrays
from yolo_postopt.evaluation.resampling import ResamplingWeights, compute_shrinkage
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.objectives.support import THRESHOLD_DECIMALS, DefaultThresholds
from yolo_postopt.structures.model_spec import DEFAULT_CONF
from yolo_postopt.utils.jit import kernel

_MAX_THRESHOLD = 0.9999  # keeps logits finite
# A class's term of the objective, from its counts of true positives, detections and ground truth, and its id.
ClassValue = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True, kw_only=True)
class ThresholdProblem:
    """The input of a threshold solver, which solves each resample separately.

    Attributes:
        matches: The boxes before any threshold, in descending order of score.
        map_metrics: The metrics that do not depend on the thresholds, per resample.
    """

    matches: Matches
    resamples: ResamplingWeights
    map_metrics: MetricArrays
    defaults: DefaultThresholds


@kernel
def accumulate_by_key(values: np.ndarray, keys: np.ndarray, key_count: int) -> np.ndarray:
    """Return, along each row of `values`, the cumulative sum over the columns with the same key."""
    result = np.empty(values.shape, np.float64)
    totals = np.zeros((len(values), key_count))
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
    """Return per resample and class the mean threshold under a softmax of the sum of `gains` above each threshold.

    The softmax is scaled by `temperature` times the standard deviation of the maximum sum, which a first pass finds.
    """
    thresholds = np.empty((len(gains), class_count))
    for resample in range(len(gains)):
        total, max_total, sum_of_squares, variance = np.zeros((4, class_count))
        for row in range(len(scores)):
            class_id = classes[row]
            total[class_id] += gains[resample, row]
            sum_of_squares[class_id] += gains[resample, row] ** 2
            if total[class_id] > max_total[class_id]:
                max_total[class_id] = total[class_id]
                variance[class_id] = sum_of_squares[class_id]
        # The second pass keeps its sums relative to the highest total so far that a threshold can select, because
        # tied scores can make the maximum of the first pass unreachable.
        total, peak, mass, moment = np.zeros((4, class_count))
        peak -= np.inf
        previous_score = np.ones(class_count)
        scale = temperature * np.sqrt(variance) + 1e-12
        for row in range(len(scores) + class_count):
            is_end = row >= len(scores)  # one more iteration per class, for the thresholds below all of its rows
            class_id = row - len(scores) if is_end else classes[row]
            score = min_threshold if is_end else np.float64(scores[row])
            exponent = (total[class_id] - peak[class_id]) / scale[class_id]
            if score < previous_score[class_id] and exponent > -30:
                if exponent > 0:
                    mass[class_id] *= np.exp(-exponent)
                    moment[class_id] *= np.exp(-exponent)
                    peak[class_id] = total[class_id]
                    exponent = 0.0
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
    return _average_thresholds(
        gains, scores, classes, class_count, STATISTICS.threshold_temperature, STATISTICS.min_threshold
    )


def sweep_shared_threshold(gains: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return `(resample_count, 1)` thresholds for all classes together."""
    thresholds = _sweep_by_class(gains, scores, np.zeros(len(scores), np.int32), 1)
    return np.nan_to_num(thresholds, nan=DEFAULT_CONF)


def _get_row_weights(matches: Matches, resamples: ResamplingWeights) -> np.ndarray:
    """Return `(resample_count, len(matches))` float64: the weight of each row's image in each resample."""
    return resamples.weights.take(matches.images, 1).astype(np.float64)


def _to_logit(thresholds: np.ndarray) -> np.ndarray:
    return logit(thresholds.clip(max=_MAX_THRESHOLD))


def select_image_rows(images: np.ndarray) -> np.ndarray:
    """Return the first row of each image, in ascending order. The top box alone decides whether an image has any."""
    return np.sort(np.unique(images, return_index=True)[1])


def rank_in_image_and_class(matches: Matches, resamples: ResamplingWeights) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's rank, from 1, among the boxes of its image and class, and the number of such objects."""
    class_count = resamples.class_count
    row_keys = matches.images.astype(np.int64) * class_count + matches.classes
    object_keys = resamples.ground_truth_images * class_count + resamples.ground_truth_classes
    keys, ids = np.unique(np.append(row_keys, object_keys), return_inverse=True)
    row_ids, object_ids = np.split(ids, [len(matches)])
    ranks = accumulate_by_key(np.ones((1, len(matches))), row_ids, len(keys))[0]
    return ranks, np.bincount(object_ids, minlength=len(keys))[row_ids]


def compute_row_gains(
    *,
    weights: np.ndarray,
    is_positive: np.ndarray,
    classes: np.ndarray,
    ground_truth_counts: np.ndarray,
    compute_value: ClassValue,
) -> np.ndarray:
    """Return by how much each row changes its class's value. `ground_truth_counts` is by resample and class."""
    class_count = ground_truth_counts.shape[1]
    positive_weights = weights * is_positive
    ground_truth = ground_truth_counts.take(classes, 1)
    true_positives = accumulate_by_key(positive_weights, classes, class_count)
    detections = accumulate_by_key(weights, classes, class_count)
    with_row = compute_value(true_positives, detections, ground_truth, classes)
    without_row = compute_value(true_positives - positive_weights, detections - weights, ground_truth, classes)
    return np.ascontiguousarray(with_row - without_row)


def solve_image_threshold(problem: ThresholdProblem, compute_value: ClassValue) -> np.ndarray:
    """Return the tables of one shared threshold that maximizes a value of the decision whether an image has a box."""
    resamples = problem.resamples
    matches = problem.defaults.fix_untuned_scores(problem.matches)
    matches = matches.take(select_image_rows(matches.images))
    has_object = resamples.counts_per_image > 0
    gains = compute_row_gains(
        weights=_get_row_weights(matches, resamples),
        is_positive=has_object[matches.images],
        classes=np.zeros_like(matches.classes),
        ground_truth_counts=(resamples.weights * has_object).sum(axis=1, keepdims=True, dtype=np.float64),
        compute_value=compute_value,
    )
    return problem.defaults.build_tables(sweep_shared_threshold(gains, matches.scores))


def solve_class_thresholds(
    problem: ThresholdProblem,
    compute_gains: Callable[[Matches, np.ndarray], np.ndarray],
    logit_offsets: np.ndarray | None = None,
) -> np.ndarray:
    """Return `(resample_count, class_count + 1)` thresholds that maximize a sum over classes; the last is shared.

    `compute_gains` returns from matches and their row weights by how much each row changes that sum.
    `logit_offsets` is how far each threshold is expected to be from the shared one.
    """
    resamples = problem.resamples
    defaults = problem.defaults
    support = defaults.support
    if logit_offsets is None:
        logit_offsets = np.zeros(resamples.class_count + 1)
    class_offsets = logit_offsets[:-1]
    matches = defaults.select_tuned(problem.matches)
    weights = _get_row_weights(matches, resamples)
    gains = compute_gains(matches, weights)
    logits = _solve_shared_logit(gains, matches, logit_offsets) + logit_offsets

    # A class's own optimum is mostly noise if it has little ground truth, so it is shrunk toward the shared one.
    class_logits = logits[:, :-1]  # a view, through which `logits` is updated
    shrinkage = compute_shrinkage(resamples.effective_counts, STATISTICS.threshold_prior_count)
    class_optima = _to_logit(_sweep_by_class(gains, matches.scores, matches.classes, resamples.class_count))
    class_logits += shrinkage * np.nan_to_num(class_optima - class_logits)
    if len(matches):  # such a class also stays near the threshold at which the recipe has the baseline's total recall
        excess = class_logits - _to_logit(_find_baseline_recall_scores(matches, weights, defaults)) - class_offsets
        class_logits -= excess * (1 - np.where(excess > 0, support.raising_weights, support.lowering_weights))
    class_logits[:] = np.where(support.is_untuned, logit(defaults.untuned_conf) + class_offsets, class_logits)
    return expit(logits).clip(STATISTICS.min_threshold).round(THRESHOLD_DECIMALS)


def _solve_shared_logit(gains: np.ndarray, matches: Matches, logit_offsets: np.ndarray) -> np.ndarray:
    """Return `(resample_count, 1)` logits of one threshold for the scores minus their classes' `logit_offsets`."""
    if not logit_offsets.any():
        return _to_logit(sweep_shared_threshold(gains, matches.scores))
    shifted_scores = expit(logit(matches.scores) - logit_offsets[matches.classes]).astype(np.float32)
    order = np.argsort(-shifted_scores, kind="stable")
    return _to_logit(sweep_shared_threshold(gains.take(order, axis=1), shifted_scores[order]))


def _find_baseline_recall_scores(matches: Matches, weights: np.ndarray, defaults: DefaultThresholds) -> np.ndarray:
    """Return `(resample_count, 1)` scores at which `matches` reach the baseline's true positives of tuned classes."""
    baseline_positives = defaults.baseline.true_positives[:, ~defaults.support.is_untuned].sum(axis=1, keepdims=True)
    cumulative_positives = (weights * matches.is_true_positive).cumsum(axis=1)
    last_rows = (cumulative_positives < baseline_positives).sum(axis=1).clip(max=len(matches) - 1)
    return matches.scores[last_rows, None]


def solve_counting_threshold(problem: ThresholdProblem) -> np.ndarray:
    """Return the tables of one shared threshold that minimizes the error of the box count per image."""
    resamples = problem.resamples
    defaults = problem.defaults
    matches = defaults.fix_untuned_scores(problem.matches)
    ranks = accumulate_by_key(np.ones((1, len(matches))), matches.images, resamples.image_count)
    reduces_error = ranks <= resamples.counts_per_image[matches.images]
    gains = _get_row_weights(matches, resamples) * np.where(reduces_error, 1, -1)
    tuned_rows = (~defaults.support.is_untuned[matches.classes]).nonzero()[0]
    return defaults.build_tables(sweep_shared_threshold(gains.take(tuned_rows, axis=1), matches.scores[tuned_rows]))


def compute_threshold_mask(matches: Matches, thresholds: np.ndarray) -> np.ndarray:
    """Return `(resample_count, len(matches))`: whether each row is above that resample's threshold for its class."""
    return matches.decision_scores > thresholds.astype(np.float32).take(matches.classes, 1)
