"""The estimator of `rescore`: ridge logistic regression with a prior that keeps scores unchanged.

The target mixes the fraction of the ten IoU thresholds at which a box is a true positive, so that well-localized boxes
rank first, with the outcome at 0.5 alone, so that a duplicate with a tighter fit is still a duplicate. A trial needs
six fits in a few milliseconds, so this is Newton's method on sums that are kept per partition and class.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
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
from yolo_postopt.ops.rescoring import FEATURES, RANGE_NAMES, SIZE_FEATURES
from yolo_postopt.steps.rescore import Rescore
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.structures.detections import Detections
from yolo_postopt.study.estimators.base import Estimator, assign_class_rows, sample_rows
from yolo_postopt.utils.jit import kernel
from yolo_postopt.utils.selection import select_largest

_CLASS_TERMS = [FEATURES.index(name) for name in ("bias", "width", "height", "aspect", "crowding")]
_SIZE_TERMS = [FEATURES.index(name) for name in SIZE_FEATURES]
_BIAS = FEATURES.index("bias")
_SCORE = FEATURES.index("score")
_MAX_ITERATIONS = 30
_EXACT_TOLERANCE = 1e-3
_APPROXIMATE_TOLERANCE = 0.5
_MAX_LOGIT_STEP = 1.5
_INITIAL_BIAS = -0.7
_MIN_CALIBRATION_SLOPE = 0.1


def _compute_target(true_positive_bits: int) -> float:
    outcome, threshold_bits = divmod(true_positive_bits, 1 << MATCH_LEVEL)
    weight = STATISTICS.rescore_localization_weight
    return weight * threshold_bits.bit_count() / len(IOU_THRESHOLDS) + (1 - weight) * outcome


_TARGETS = np.array([_compute_target(bits) for bits in range(2 << MATCH_LEVEL)])  # by `true_positive_bits`


class Features(NamedTuple):
    """`(N, len(FEATURES))` values with clamped sizes, and each box's minimum new score."""

    values: np.ndarray
    min_scores: np.ndarray


class TrainingSet(NamedTuple):
    """The examples of the regression, one row per box."""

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
        cell = np.uint64(cells[row])
        log_odds = 0.0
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


@dataclass(frozen=True, kw_only=True)
class _Regression:
    """A ridge logistic regression that can be solved on any subset of the partitions of its examples.

    Attributes:
        cells: Each example's index into the flattened `(partition_count, row_count)` table of sums.
        design: The `(row_count, len(FEATURES), parameter_count)` linear map from parameters to coefficients.
        ridges: Each parameter's weight of its squared distance from `prior`.
    """

    examples: TrainingSet
    cells: np.ndarray
    partition_count: int
    design: np.ndarray
    ridges: np.ndarray
    prior: np.ndarray

    def compute_derivatives(self, parameters: np.ndarray) -> np.ndarray:
        """Return per partition and row the negated Hessian of the log-likelihood, followed by its gradient."""
        examples = self.examples
        coefficients = np.tile(self.design @ parameters, (self.partition_count, 1))
        sums = _accumulate_derivatives(examples.features, examples.targets, examples.weights, self.cells, coefficients)
        return sums.reshape(self.partition_count, len(self.design), *sums.shape[1:])

    def compute_step(
        self, parameters: np.ndarray, derivatives: np.ndarray, subset: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Return the Newton step for the partitions of `subset`, and the squared Newton decrement."""
        sums = derivatives[subset].sum(axis=0)
        flat_design = self.design.reshape(-1, len(parameters))
        hessian = flat_design.T @ (sums[:, :-1] @ self.design).reshape(-1, len(parameters)) + np.diag(self.ridges)
        gradient = sums[:, -1].ravel() @ flat_design - self.ridges * (parameters - self.prior)
        step = np.linalg.solve(hessian, gradient)
        decrement = float(step @ gradient)
        # Far from the optimum a full step can overshoot, so limit the typical change of an example's logit.
        logit_change = math.sqrt(max(decrement, 0) / hessian[_BIAS, _BIAS])
        return step / max(1, logit_change / _MAX_LOGIT_STEP), decrement

    def optimize_parameters(
        self, parameters: np.ndarray, subset: np.ndarray, tolerance: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the optimum for the partitions of `subset`, starting from `parameters`, and the last derivatives."""
        for _ in range(_MAX_ITERATIONS):
            derivatives = self.compute_derivatives(parameters)
            step, decrement = self.compute_step(parameters, derivatives, subset)
            if decrement < tolerance:
                break
            parameters = parameters + step
        return parameters, derivatives


def _name_coefficients(row: np.ndarray) -> dict[str, float]:
    """Return the rounded, nonzero coefficients of `row` by feature name."""
    return {name: value for name, value in zip(FEATURES, row.round(4).tolist(), strict=True) if value}


class RescoreEstimator(Estimator):
    """Fits a `(row_count, len(FEATURES))` array of coefficients: a row per frequent class, and one for all others."""

    step_type = Rescore

    @cached_property
    def _frequent_classes(self) -> np.ndarray:
        """The ids of the classes that have their own row, in the order of the rows."""
        counts = self.context.support.effective_counts
        largest = select_largest(counts, STATISTICS.rescore_max_classes if len(counts) > 1 else 0)
        return largest[counts[largest] >= STATISTICS.rescore_class_min_count]

    @cached_property
    def _class_rows(self) -> np.ndarray:
        return assign_class_rows(self._frequent_classes, len(self.context.support.effective_counts))

    @property
    def _row_count(self) -> int:
        return len(self._frequent_classes) + 1

    @cached_property
    def _design(self) -> np.ndarray:
        """The map from parameters to a model. The shared parameters come first, then those of each frequent class."""
        frequent_count = len(self._frequent_classes)
        feature_count = len(FEATURES)
        term_count = len(_CLASS_TERMS)
        design = np.zeros((self._row_count, feature_count, feature_count + term_count * frequent_count))
        design[:, :, :feature_count] = np.eye(feature_count)
        for row in range(frequent_count):
            design[row, _CLASS_TERMS, feature_count + row * term_count + np.arange(term_count)] = 1
        if frequent_count:  # the size terms then describe those classes, and say nothing about the others
            design[-1, _SIZE_TERMS] = 0
        return design

    @cached_property
    def _size_ranges(self) -> np.ndarray:
        """The `(row_count, 4, 2)` ranges of the ground truth. The last, `scale`, also spans the baseline's boxes."""
        ranges = np.zeros((self._row_count, len(RANGE_NAMES), 2))
        ground_truth_sizes = self._list_sizes_by_row(self.context.capture.counted_ground_truth)
        baseline_sizes = self._list_sizes_by_row(self.context.baseline_detections)
        outlier_fraction = STATISTICS.size_outlier_fraction
        for row in range(self._row_count):
            if not len(ground_truth_sizes[row]):
                continue
            ranges[row] = np.quantile(ground_truth_sizes[row], (0, 1), axis=0).T
            if len(baseline_sizes[row]):
                low, high = np.quantile(baseline_sizes[row][:, -1], (outlier_fraction, 1 - outlier_fraction))
                ranges[row, -1, 0] = min(ranges[row, -1, 0], low)
                ranges[row, -1, 1] = max(ranges[row, -1, 1], high)
        return ranges.round(3)

    def _list_sizes_by_row(self, boxes: Detections) -> list[np.ndarray]:
        """Return for each row the `(N, 4)` sizes of the `boxes` of its classes, except the untuned ones."""
        scored = boxes.replace(scores=np.ones(len(boxes), np.float32))
        candidates = Candidates.from_detections(scored, self.context.capture.candidates.image_sizes)
        features = rescoring.compute_features(candidates.detections, candidates, np.ones(1), self.context.size_frame)
        sizes = rescoring.extract_sizes(features)
        rows = np.where(self.context.support.is_untuned[boxes.classes], -1, self._class_rows[boxes.classes])
        return [sizes[rows == row] for row in range(self._row_count)]

    def compute_features(self, detections: Detections, candidates: Candidates, view_weights: np.ndarray) -> Features:
        values = rescoring.compute_features(detections, candidates, view_weights, self.context.size_frame)
        class_ranges = self._size_ranges[self._class_rows].astype(np.float32)
        min_scores = rescoring.clamp_sizes(values, detections.scores, detections.classes, class_ranges)
        return Features(values, min_scores)

    def create_training_set(self, detections: Detections, features: Features, chunk: Chunk) -> TrainingSet:
        """Return the examples of `chunk`. Low-confidence false positives are subsampled, and weighted accordingly."""
        capture = chunk.capture
        matches = match_detections(capture.clip(detections), capture, chunk.first_image, finds_double_labels=False)
        is_sampled, rates = sample_rows(detections, matches.images, is_required=matches.true_positive_bits > 0)
        rows = np.flatnonzero(is_sampled & ~matches.is_ignored)
        images = matches.images[rows]
        return TrainingSet(
            features=features.values.take(rows, axis=0),
            targets=_TARGETS[matches.true_positive_bits[rows]],
            weights=self.context.image_weights[images] / rates[rows],
            classes=matches.classes[rows],
            images=images,
        )

    def _create_regression(self, examples: TrainingSet, partitions: np.ndarray, partition_count: int) -> _Regression:
        parameter_count = self._design.shape[2]
        variances = examples.features.var(axis=0) if len(examples.features) else np.zeros(len(FEATURES))
        ridges = np.full(parameter_count, STATISTICS.rescore_class_ridge)
        ridges[: len(FEATURES)] = STATISTICS.rescore_ridge * (variances + 1e-3)
        ridges[_BIAS] = STATISTICS.rescore_bias_ridge
        ridges[_SCORE] = STATISTICS.rescore_score_ridge
        prior = np.zeros(parameter_count)
        prior[: len(FEATURES)] = [STATISTICS.rescore_prior.get(name, 0.0) for name in FEATURES]
        return _Regression(
            examples=examples,
            cells=partitions[examples.images] * self._row_count + self._class_rows[examples.classes],
            partition_count=partition_count,
            design=self._design,
            ridges=ridges,
            prior=prior,
        )

    def fit(
        self,
        step: Rescore,
        training_sets: Sequence[TrainingSet],
        partitions: np.ndarray,
        subsets: np.ndarray,
        *,
        exact: bool,
    ) -> np.ndarray:
        """Return one model per subset. Unless `exact`, each further model is one Newton step from the first."""
        examples = TrainingSet(*map(np.concatenate, zip(*training_sets, strict=True)))
        regression = self._create_regression(examples, partitions, partition_count=subsets.shape[1])
        tolerance = _EXACT_TOLERANCE if exact else _APPROXIMATE_TOLERANCE
        initial_parameters = regression.prior.copy()
        initial_parameters[_BIAS] += _INITIAL_BIAS
        first_parameters, derivatives = regression.optimize_parameters(initial_parameters, subsets[0], tolerance)
        models = [self._design @ first_parameters]
        for subset in subsets[1:]:
            newton_step, _ = regression.compute_step(first_parameters, derivatives, subset)
            parameters = first_parameters + newton_step
            if exact:
                parameters, _ = regression.optimize_parameters(parameters, subset, tolerance)
            models.append(self._design @ parameters)
        return np.stack(models)

    def predict(
        self, step: Rescore, detections: Detections, features: Features, models: np.ndarray, model_indices: np.ndarray
    ) -> Detections:
        rows = model_indices[detections.get_image_indices()] * self._row_count + self._class_rows[detections.classes]
        coefficients = models.reshape(-1, len(FEATURES))
        return rescoring.apply_rescoring(
            detections, features.values, coefficients, rows, step.max_lift, features.min_scores
        )

    def export_fields(self, model: np.ndarray, out_of_fold_matches: Matches) -> dict[str, Any]:
        """Return the fields of `model`, calibrated so that a score is the probability of a match at `match_iou`."""
        matches = out_of_fold_matches.select_thresholdable()
        intercept, slope = fit_platt_scaling(matches.take(~self.context.support.is_untuned[matches.classes]))
        model = model * slope
        model[:, _BIAS] += intercept

        class_map = ClassMap(self.context.capture.names)
        per_class = {
            class_map.get_key(class_id): _name_coefficients(model[row] - model[-1])
            for row, class_id in enumerate(self._frequent_classes)
        }
        size_ranges = {
            key: dict(zip(RANGE_NAMES, map(tuple, ranges), strict=True))
            for key, ranges in zip([*per_class, "default"], self._size_ranges.tolist(), strict=True)
            if np.any(ranges)  # else no class uses this row
        }
        fields: dict[str, Any] = {"coefficients": _name_coefficients(model[-1]), "size_ranges": size_ranges}
        if per_class:
            fields["class_coefficients"] = per_class
        return fields


def fit_platt_scaling(matches: Matches) -> tuple[float, float]:
    """Return the intercept and slope, regularized toward the identity. A positive slope preserves the ranking."""
    logits = logit(matches.scores.clip(max=1 - 1e-6))
    inputs = np.column_stack([np.ones(len(matches)), logits]).astype(np.float32)
    targets = matches.is_true_positive.astype(np.float64)
    weights = np.ones(len(matches))
    identity = np.array([0.0, 1.0])
    ridge = np.array(STATISTICS.calibration_ridge)
    cells = np.zeros(len(matches), np.int64)

    def compute_derivatives(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (sums,) = _accumulate_derivatives(inputs, targets, weights, cells, np.array([parameters]))
        gradient = ridge * (parameters - identity) - sums[2]
        hessian = sums[:2] + np.diag(ridge)
        return gradient, hessian

    intercept, slope = scipy.optimize.root(compute_derivatives, identity, jac=True, method="lm", tol=1e-12).x
    return float(intercept), max(float(slope), _MIN_CALIBRATION_SLOPE)
