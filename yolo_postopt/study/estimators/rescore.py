"""The estimator of `rescore`: ridge logistic regression with a prior that keeps scores unchanged.

The target mixes the fraction of the ten IoU thresholds at which a box is a true positive, so that well-localized boxes
rank first, with the outcome at 0.5 alone, so that a duplicate with a tighter fit is still a duplicate. A trial needs
six fits in a few milliseconds, so this is Newton's method on sums that are kept per partition and class.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
from scipy.special import logit

from yolo_postopt.evaluation.matching import Matches, match_detections
from yolo_postopt.evaluation.protocols.overlaps import IOU_THRESHOLDS
from yolo_postopt.evaluation.protocols.tasks import MATCH_LEVEL
from yolo_postopt.evaluation.replay import Chunk
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.ops.numba import rescoring
from yolo_postopt.ops.numba.rescoring import FEATURES, RANGE_NAMES
from yolo_postopt.steps.rescore import Rescore
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.structures.detections import Detections
from yolo_postopt.study.estimators.base import Estimator, FitContext, sample_rows
from yolo_postopt.utils.jit import kernel
from yolo_postopt.utils.selection import select_largest

_CLASS_TERMS = [FEATURES.index(name) for name in ("bias", "width", "height", "aspect", "crowding")]
_SIZE_TERMS = [FEATURES.index(name) for name in rescoring.SIZE_FEATURES]
_BIAS, _SCORE = FEATURES.index("bias"), FEATURES.index("score")
_MAX_ITERATIONS, _EXACT_TOLERANCE, _APPROXIMATE_TOLERANCE = 30, 1e-3, 0.5
_MAX_LOGIT_STEP, _INITIAL_BIAS, _MIN_CALIBRATION_SLOPE = 1.5, -0.7, 0.1
_TARGETS = np.array([
    STATISTICS.rescore_localization_weight * (bits % (1 << MATCH_LEVEL)).bit_count() / len(IOU_THRESHOLDS)
    + (1 - STATISTICS.rescore_localization_weight) * (bits >> MATCH_LEVEL)
    for bits in range(2 << MATCH_LEVEL)
])  # fmt: skip


class Features(NamedTuple):
    """`(N, len(FEATURES))` values with clamped sizes, and each box's minimum new score."""

    values: np.ndarray
    min_scores: np.ndarray


class TrainingSet(NamedTuple):
    """One row per example."""

    features: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    classes: np.ndarray
    images: np.ndarray


@kernel
def _accumulate_derivatives(
    features: np.ndarray, targets: np.ndarray, weights: np.ndarray, cells: np.ndarray, coefficients: np.ndarray
) -> np.ndarray:
    """Return per cell the negated Hessian of the log-likelihood, followed by one row with its gradient."""
    feature_count = features.shape[1]
    sums = np.zeros((len(coefficients), feature_count + 1, feature_count))
    for row in range(len(features)):
        cell, log_odds = np.uint64(cells[row]), 0.0
        for column in range(feature_count):
            log_odds += features[row, column] * coefficients[cell, column]
        probability = rescoring.compute_sigmoid(log_odds)
        curvature = weights[row] * probability * (1 - probability)
        residual = weights[row] * (targets[row] - probability)
        for other in range(feature_count + 1):
            factor = curvature * features[row, other] if other < feature_count else residual
            for column in range(feature_count):
                sums[cell, other, column] += factor * features[row, column]
    return sums


class RescoreEstimator(Estimator):
    """A model is a `(row_count, len(FEATURES))` array: one row per frequent class, and a last row for all others."""

    step_type = Rescore

    def __init__(self, context: FitContext) -> None:
        super().__init__(context)
        counts = context.support.effective_counts
        frequent = select_largest(counts, STATISTICS.rescore_max_classes if len(counts) > 1 else 0)
        self._frequent_classes = frequent[counts[frequent] >= STATISTICS.rescore_class_min_count]
        frequent_count, feature_count, term_count = len(self._frequent_classes), len(FEATURES), len(_CLASS_TERMS)
        self._class_rows = np.full(len(counts), frequent_count)
        self._class_rows[self._frequent_classes] = np.arange(frequent_count)
        # The model is `_design @ parameters`: shared parameters first, then those of each frequent class.
        self._design = np.zeros((frequent_count + 1, feature_count, feature_count + term_count * frequent_count))
        self._design[:, :, :feature_count] = np.eye(feature_count)
        for row in range(frequent_count):
            self._design[row, _CLASS_TERMS, feature_count + row * term_count + np.arange(term_count)] = 1
        if frequent_count:  # the size terms then describe those classes, and say nothing about the others
            self._design[-1, _SIZE_TERMS] = 0
        self._size_ranges = self._find_size_ranges()
        self._size_range_table = self._size_ranges[self._class_rows].astype(np.float32)

    def _find_size_ranges(self) -> np.ndarray:
        """Return `(row_count, 4, 2)` ranges of the ground truth. `scale` also spans the baseline's detections."""
        capture, row_count = self.context.capture, len(self._design)

        def list_sizes_by_row(boxes: Detections) -> list[np.ndarray]:
            scored = boxes.replace(scores=np.ones(len(boxes), np.float32))
            candidates = Candidates.from_detections(scored, capture.candidates.image_sizes)
            features = rescoring.compute_features(
                candidates.detections, candidates, np.ones(1), self.context.size_frame
            )
            sizes = rescoring.extract_sizes(features)
            rows = np.where(self.context.support.is_untuned[boxes.classes], -1, self._class_rows[boxes.classes])
            return [sizes[rows == row] for row in range(row_count)]

        ranges, outlier_fraction = np.zeros((row_count, len(RANGE_NAMES), 2)), STATISTICS.size_outlier_fraction
        all_sizes = map(list_sizes_by_row, (capture.counted_ground_truth, self.context.baseline_detections))
        for row_ranges, ground_truth_sizes, baseline_sizes in zip(ranges, *all_sizes, strict=True):
            if len(ground_truth_sizes):
                row_ranges[:] = np.quantile(ground_truth_sizes, (0, 1), axis=0).T
            if len(ground_truth_sizes) and len(baseline_sizes):
                low, high = np.quantile(baseline_sizes[:, -1], (outlier_fraction, 1 - outlier_fraction))
                row_ranges[-1] = min(row_ranges[-1, 0], low), max(row_ranges[-1, 1], high)
        return ranges.round(3)

    def compute_features(self, detections: Detections, candidates: Candidates, view_weights: np.ndarray) -> Features:
        values = rescoring.compute_features(detections, candidates, view_weights, self.context.size_frame)
        min_scores = rescoring.clamp_sizes(values, detections.scores, detections.classes, self._size_range_table)
        return Features(values, min_scores)

    def create_training_set(self, detections: Detections, features: Features, chunk: Chunk) -> TrainingSet:
        """Low-confidence false positives are subsampled, and weighted up accordingly."""
        capture = chunk.capture
        matches = match_detections(capture.clip(detections), capture, chunk.first_image, finds_double_labels=False)
        is_sampled, rates = sample_rows(detections, matches.images, matches.true_positive_bits > 0)
        rows = (is_sampled & ~matches.is_ignored).nonzero()[0]
        images, targets = matches.images[rows], _TARGETS[matches.true_positive_bits[rows]]
        weights = self.context.image_weights[images] / rates[rows]
        return TrainingSet(features.values.take(rows, axis=0), targets, weights, matches.classes[rows], images)

    def fit(
        self,
        step: Rescore,
        training_sets: Sequence[TrainingSet],
        partitions: np.ndarray,
        subsets: np.ndarray,
        *,
        exact: bool,
    ) -> np.ndarray:
        """Unless `exact`, each further model is one Newton step from the first."""
        examples, design = TrainingSet(*map(np.concatenate, zip(*training_sets, strict=True))), self._design
        partition_count, parameter_count = subsets.shape[1], design.shape[2]
        cells = partitions[examples.images] * len(design) + self._class_rows[examples.classes]
        variances = examples.features.var(axis=0) if len(cells) else np.zeros(len(FEATURES))
        ridge, prior = np.full(parameter_count, STATISTICS.rescore_class_ridge), np.zeros(parameter_count)
        ridge[: len(FEATURES)] = STATISTICS.rescore_ridge * (variances + 1e-3)
        ridge[[_BIAS, _SCORE]] = STATISTICS.rescore_bias_ridge, STATISTICS.rescore_score_ridge
        prior[: len(FEATURES)] = [STATISTICS.rescore_prior.get(name, 0.0) for name in FEATURES]

        def compute_derivatives(parameters: np.ndarray) -> np.ndarray:
            coefficients = np.tile(design @ parameters, (partition_count, 1))
            sums = _accumulate_derivatives(examples.features, examples.targets, examples.weights, cells, coefficients)
            return sums.reshape(partition_count, len(design), *sums.shape[1:])

        def compute_step(parameters: np.ndarray, sums: np.ndarray) -> tuple[np.ndarray, float]:
            flat_design = design.reshape(-1, parameter_count)
            hessian = flat_design.T @ (sums[:, :-1] @ design).reshape(-1, parameter_count) + np.diag(ridge)
            gradient = sums[:, -1].ravel() @ flat_design - ridge * (parameters - prior)
            step = np.linalg.solve(hessian, gradient)
            # Far from the optimum a full step can overshoot, so limit the typical change of an example's logit.
            decrement = float(step @ gradient)
            return step / max(1, math.sqrt(max(decrement, 0) / hessian[_BIAS, _BIAS]) / _MAX_LOGIT_STEP), decrement

        def optimize_parameters(parameters: np.ndarray, subset: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            for _ in range(_MAX_ITERATIONS):
                sums = compute_derivatives(parameters)
                step, decrement = compute_step(parameters, sums[subset].sum(axis=0))
                if decrement < (_EXACT_TOLERANCE if exact else _APPROXIMATE_TOLERANCE):
                    break
                parameters = parameters + step
            return parameters, sums

        first, sums = optimize_parameters(prior + _INITIAL_BIAS * (np.arange(parameter_count) == _BIAS), subsets[0])
        models = [design @ first]
        for subset in subsets[1:]:
            parameters = first + compute_step(first, sums[subset].sum(axis=0))[0]
            models.append(design @ (optimize_parameters(parameters, subset)[0] if exact else parameters))
        return np.stack(models)

    def predict(
        self, step: Rescore, detections: Detections, features: Features, models: np.ndarray, model_indices: np.ndarray
    ) -> Detections:
        rows = model_indices[detections.get_image_indices()] * len(self._design) + self._class_rows[detections.classes]
        coefficients = models.reshape(-1, len(FEATURES))
        return rescoring.apply_rescoring(
            detections, features.values, coefficients, rows, step.max_lift, features.min_scores
        )

    def export_fields(self, model: np.ndarray, out_of_fold_matches: Matches) -> dict[str, Any]:
        """The model is calibrated, so that a score is the probability of a true positive at `match_iou`."""
        matches, class_map = out_of_fold_matches.select_thresholdable(), ClassMap(self.context.capture.names)
        intercept, slope = fit_platt_scaling(matches.take(~self.context.support.is_untuned[matches.classes]))
        model = model * slope
        model[:, _BIAS] += intercept

        def name_coefficients(row: np.ndarray) -> dict[str, float]:
            return {name: value for name, value in zip(FEATURES, row.round(4).tolist(), strict=True) if value}

        per_class = {
            class_map.get_key(class_id): name_coefficients(model[row] - model[-1])
            for row, class_id in enumerate(self._frequent_classes)
        }
        size_ranges = {
            key: dict(zip(RANGE_NAMES, map(tuple, ranges), strict=True))
            for key, ranges in zip([*per_class, "default"], self._size_ranges.tolist(), strict=True)
            if np.any(ranges)  # else no class uses this row
        }
        fields = {"coefficients": name_coefficients(model[-1]), "size_ranges": size_ranges}
        return fields | ({"class_coefficients": per_class} if per_class else {})


def fit_platt_scaling(matches: Matches) -> tuple[float, float]:
    """Return the intercept and slope, regularized toward the identity. A positive slope preserves the ranking."""
    inputs = np.column_stack([np.ones(len(matches)), logit(matches.scores.clip(max=1 - 1e-6))]).astype(np.float32)
    targets, weights = matches.is_true_positive.astype(np.float64), np.ones(len(matches))
    identity, ridge = np.array([0.0, 1.0]), np.array(STATISTICS.calibration_ridge)
    cells = np.zeros(len(matches), np.int64)

    def compute_derivatives(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (sums,) = _accumulate_derivatives(inputs, targets, weights, cells, np.array([parameters]))
        return ridge * (parameters - identity) - sums[2], sums[:2] + np.diag(ridge)

    intercept, slope = scipy.optimize.root(compute_derivatives, identity, jac=True, method="lm", tol=1e-12).x
    return float(intercept), max(float(slope), _MIN_CALIBRATION_SLOPE)
