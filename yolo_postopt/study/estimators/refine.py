"""The estimator of `refine`: each weight is fitted to the labels under a Gaussian prior at its pretrained value."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from yolo_postopt.evaluation.matching import Matches
from yolo_postopt.evaluation.replay import Chunk
from yolo_postopt.evaluation.resampling import compute_shrinkage
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.ops import refinement
from yolo_postopt.ops.refinement import Adaptation, Changes, predict_changes
from yolo_postopt.ops.refinement_features import Features
from yolo_postopt.ops.rescoring import REFERENCE_SIZE
from yolo_postopt.ops.trust import measure_sizes
from yolo_postopt.steps.refine import WEIGHT_TYPE, Refine, encode_weights, load_prior
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.structures.detections import Detections
from yolo_postopt.study.estimators.base import Estimator, EstimatorTags, assign_class_rows
from yolo_postopt.study.estimators.refiner_training import (
    Examples,
    Parameters,
    Schedule,
    compute_class_weights,
    create_examples,
    train_refiner,
)
from yolo_postopt.study.trust import sum_in_ranges
from yolo_postopt.utils.selection import select_largest
from yolo_postopt.utils.threads import map_in_threads

_DECIMALS = 3
_MAX_BATCH_COUNT = 20  # so that every example is read several times


def _interpolate_ridge(ridges: tuple[float, float], count: np.ndarray, halfway_count: float) -> np.ndarray:
    """Return a ridge that goes from `ridges[0]` without observations to `ridges[1]` for a large `count` of them."""
    return np.interp(compute_shrinkage(count, halfway_count), (0, 1), ridges)


class RefineEstimator(Estimator):
    """Fits an `Adaptation` of the pretrained network.

    The most frequent classes have their own row of class terms, and the last row serves all other classes.
    """

    step_type = Refine
    tags = EstimatorTags(defers_fit=True, has_gain_prior=True, ranks_duplicates=True, corrects_boxes=True)

    @cached_property
    def _label_counts(self) -> np.ndarray:
        """The effective number of labels of each class; 0 for an untuned class."""
        return np.where(self.context.support.is_untuned, 0, self.context.support.effective_counts)

    @cached_property
    def _own_classes(self) -> np.ndarray:
        """The ids of the classes that have their own row, in the order of the rows."""
        count = min(int(np.count_nonzero(self._label_counts)), STATISTICS.refine_max_classes)
        return select_largest(self._label_counts, count)

    @cached_property
    def _class_rows(self) -> np.ndarray:
        return assign_class_rows(self._own_classes, len(self._label_counts))

    @property
    def _row_count(self) -> int:
        return len(self._own_classes) + 1

    @property
    def _can_move(self) -> bool:
        # Moving a box improves no mask or keypoint, and an export's client would crop the mask with the moved box.
        capture = self.context.capture
        return capture.protocol.scores_boxes and not capture.ground_truth.is_rotated

    @cached_property
    def _scale_range(self) -> tuple[float, float]:
        """The range of the scales of the labels that have others near their size, so that outliers do not widen it."""
        capture = self.context.capture
        ground_truth = capture.counted_ground_truth
        weights = self.context.image_weights[ground_truth.get_image_indices()]
        sizes = measure_sizes(ground_truth, capture.candidates.image_sizes, self.context.size_frame)
        counts = sum_in_ranges(sizes, weights, sizes - STATISTICS.size_radius, sizes + STATISTICS.size_radius)
        min_count = min(STATISTICS.size_min_count, counts.max(initial=0))
        scales = sizes[counts >= min_count] - math.log(REFERENCE_SIZE)
        low = float(scales.min()) if len(scales) else 0.0
        high = float(scales.max()) if len(scales) else 0.0
        return round(low - STATISTICS.size_margin, _DECIMALS), round(high + STATISTICS.size_margin, _DECIMALS)

    def compute_features(
        self, detections: Detections, candidates: Candidates, view_weights: np.ndarray
    ) -> tuple[Detections, Features]:
        return refinement.select_boxes(detections, candidates, view_weights, self.context.size_frame)

    def create_training_set(
        self, detections: Detections, features: tuple[Detections, Features], chunk: Chunk
    ) -> Examples:
        selected, box_features = features
        examples = create_examples(selected, box_features, chunk.capture, first_image=chunk.first_image)
        coverage = refinement.compute_coverage(examples.scales, self._scale_range)
        class_weights = compute_class_weights(self._label_counts)[examples.classes]
        factors = coverage * class_weights * self.context.image_weights[examples.images]
        weights = (examples.weights * factors).astype(np.float32)
        examples = examples._replace(weights=weights, classes=self._class_rows[examples.classes])
        return examples.take(weights > 0)

    def fit(
        self,
        step: Refine,
        training_sets: Sequence[Examples],
        partitions: np.ndarray,
        subsets: np.ndarray,
        *,
        exact: bool,
    ) -> list[Adaptation]:
        prior = load_prior(step.prior)
        examples = Examples.concatenate(training_sets)
        examples = examples._replace(inputs=prior.standardize(examples.inputs))
        schedule = Schedule(
            step_count=STATISTICS.refine_step_count,
            batch_size=max(STATISTICS.refine_batch_size, len(examples.weights) // _MAX_BATCH_COUNT),
            rates=self._create_learning_rates(),
            ridges=self._create_ridges(),
            centers=Parameters.create(self._row_count, weights=prior.weights),
        )
        match_iou = self.context.capture.protocol.match_iou

        def fit_subset(subset: np.ndarray) -> Adaptation:
            parameters = Parameters.create(self._row_count, weights=prior.weights)
            subset_examples = examples.take(subset[partitions[examples.images]])
            train_refiner(parameters, subset_examples, schedule, match_iou, moves_boxes=self._moves_boxes(step))
            return self._create_adaptation(parameters)

        return map_in_threads(fit_subset, subsets)

    def _create_learning_rates(self) -> Parameters:
        term_rate = STATISTICS.refine_term_learning_rate
        rates = Parameters.create(self._row_count, weights=STATISTICS.refine_learning_rate, terms=term_rate)
        rates.network.calibration[:] = term_rate
        rates.class_terms[-1] = 0  # the classes without their own row have the shared terms only
        return rates

    def _create_ridges(self) -> Parameters:
        image_count = self.context.image_weights.sum()
        halfway_count = STATISTICS.refine_ridge_image_count
        ridges = Parameters.create(
            self._row_count,
            weights=float(_interpolate_ridge(STATISTICS.refine_ridges, image_count, halfway_count)),
            terms=float(_interpolate_ridge(STATISTICS.refine_term_ridges, image_count, halfway_count)),
        )
        ridges.network.calibration[:] = STATISTICS.refine_calibration_ridge
        label_counts = self._label_counts[self._own_classes]
        class_ridges = _interpolate_ridge(
            STATISTICS.refine_term_ridges, label_counts, STATISTICS.refine_term_ridge_label_count
        )
        ridges.class_terms[:-1] = class_ridges[:, None]
        return ridges

    def _create_adaptation(self, parameters: Parameters) -> Adaptation:
        """Return `parameters` rounded as a recipe stores them, so that a trial scores exactly as its saved recipe."""
        class_terms = (parameters.class_terms + parameters.shared_terms).round(_DECIMALS)
        return Adaptation(
            weights=parameters.weights.astype(WEIGHT_TYPE).astype(np.float32),
            class_terms=class_terms[np.append(self._class_rows, -1)],
            scale_range=self._scale_range,
        )

    def _moves_boxes(self, step: Refine) -> bool:
        return step.move and self._can_move

    def predict(
        self,
        step: Refine,
        detections: Detections,
        features: tuple[Detections, Features],
        models: Sequence[Adaptation],
        model_indices: np.ndarray,
    ) -> Detections:
        selected, all_features = features
        prior = load_prior(step.prior)
        folded_prior = prior._replace(weights=prior.fold(prior.weights))
        box_models = model_indices[selected.get_image_indices()]
        changes = Changes(*(np.empty((len(selected), *shape), np.float32) for shape in ((), (4,), ())))
        for index in np.unique(box_models):
            is_in_fold = box_models == index
            fold_features = Features(*(column[is_in_fold] for column in all_features))
            adaptation = models[index]._replace(weights=prior.fold(models[index].weights))
            fold_changes = predict_changes(folded_prior, adaptation, fold_features, selected.filter(is_in_fold))
            for column, values in zip(changes, fold_changes, strict=True):
                column[is_in_fold] = values
        return refinement.apply_changes(detections, selected, changes, moves_boxes=self._moves_boxes(step))

    def export_fields(self, model: Adaptation, out_of_fold_matches: Matches) -> dict[str, Any]:
        class_map = ClassMap(self.context.capture.names)
        keys = [*map(class_map.get_key, self._own_classes), "default"]
        rows = model.class_terms[[*self._own_classes, -1]].astype(np.float64).round(_DECIMALS).tolist()
        fields: dict[str, Any] = {} if self._can_move else {"move": False}
        fields["class_terms"] = {key: tuple(row) for key, row in zip(keys, rows, strict=True)}
        fields["scale_range"] = model.scale_range
        fields["weights"] = encode_weights(model.weights)
        return fields
