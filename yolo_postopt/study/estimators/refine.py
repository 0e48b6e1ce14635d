"""The estimator of `refine`: each weight is fitted to the labels under a Gaussian prior at its pretrained value."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from yolo_postopt.evaluation.matching import Matches
from yolo_postopt.evaluation.replay import Chunk
from yolo_postopt.evaluation.resampling import compute_shrinkage
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.ops import refinement
from yolo_postopt.ops.numba.rescoring import REFERENCE_SIZE
from yolo_postopt.ops.refinement import Adaptation, Changes, predict_changes
from yolo_postopt.ops.refinement_features import Features
from yolo_postopt.ops.trust import measure_sizes
from yolo_postopt.steps.refine import WEIGHT_TYPE, Refine, encode_weights, load_prior
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.structures.detections import Detections
from yolo_postopt.study.estimators.base import Estimator, EstimatorTags, FitContext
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


class RefineEstimator(Estimator):
    """A model is an `Adaptation`. Its last class row serves the classes that have none of their own."""

    step_type = Refine
    tags = EstimatorTags(defers_fit=True, has_gain_prior=True, ranks_duplicates=True, corrects_boxes=True)

    def __init__(self, context: FitContext) -> None:
        super().__init__(context)
        counts, capture = context.support.effective_counts * ~context.support.is_untuned, context.capture
        self._class_weights = compute_class_weights(counts)
        self._own_classes = select_largest(counts, min(int(np.count_nonzero(counts)), STATISTICS.refine_max_classes))
        self._own_class_counts = counts[self._own_classes]
        self._class_rows = np.full(len(counts), len(self._own_classes))
        self._class_rows[self._own_classes] = np.arange(len(self._own_classes))
        # Moving a box improves no mask or keypoint, and an export's client would crop the mask with the moved box.
        self._can_move = capture.protocol.scores_boxes and not capture.ground_truth.is_rotated
        self._scale_range = self._find_scale_range()

    def _find_scale_range(self) -> tuple[float, float]:
        """Return the range of the labels that have others near their size, so that stray ones do not widen it."""
        capture = self.context.capture
        ground_truth = capture.counted_ground_truth
        weights = self.context.image_weights[ground_truth.get_image_indices()]
        sizes = measure_sizes(ground_truth, capture.candidates.image_sizes, self.context.size_frame)
        counts = sum_in_ranges(sizes, weights, sizes - STATISTICS.size_radius, sizes + STATISTICS.size_radius)
        scales = sizes[counts >= min(STATISTICS.size_min_count, counts.max(initial=0))] - math.log(REFERENCE_SIZE)
        low, high = (float(scales.min()), float(scales.max())) if len(scales) else (0.0, 0.0)
        return round(low - STATISTICS.size_margin, _DECIMALS), round(high + STATISTICS.size_margin, _DECIMALS)

    def compute_features(
        self, detections: Detections, candidates: Candidates, view_weights: np.ndarray
    ) -> tuple[Detections, Features]:
        return refinement.select_boxes(detections, candidates, view_weights, self.context.size_frame)

    def create_training_set(
        self, detections: Detections, features: tuple[Detections, Features], chunk: Chunk
    ) -> Examples:
        examples = create_examples(*features, chunk.capture, chunk.first_image)
        coverage = refinement.compute_coverage(examples.scales, self._scale_range)
        weights = coverage * self._class_weights[examples.classes] * self.context.image_weights[examples.images]
        weights = (examples.weights * weights).astype(np.float32)
        return examples._replace(weights=weights, classes=self._class_rows[examples.classes]).take(weights > 0)

    def fit(
        self,
        step: Refine,
        training_sets: Sequence[Examples],
        partitions: np.ndarray,
        subsets: np.ndarray,
        *,
        exact: bool,
    ) -> list[Adaptation]:
        prior, examples, row_count = load_prior(step.prior), Examples.concatenate(training_sets), len(self._own_classes)
        examples = examples._replace(inputs=prior.standardize(examples.inputs))
        rates = Parameters.create(row_count + 1, STATISTICS.refine_learning_rate, STATISTICS.refine_term_learning_rate)
        evidence = compute_shrinkage(self.context.image_weights.sum(), STATISTICS.refine_ridge_image_count)
        ridge = float(np.interp(evidence, (0, 1), STATISTICS.refine_ridges))
        ridges = Parameters.create(
            row_count + 1, ridge, float(np.interp(evidence, (0, 1), STATISTICS.refine_term_ridges))
        )
        class_evidence = compute_shrinkage(self._own_class_counts, STATISTICS.refine_term_ridge_label_count)
        ridges.class_terms[:-1] = np.interp(class_evidence, (0, 1), STATISTICS.refine_term_ridges)[:, None]
        rates.class_terms[-1], rates.network.calibration[:] = 0, STATISTICS.refine_term_learning_rate
        ridges.network.calibration[:] = STATISTICS.refine_calibration_ridge
        batch_size = max(STATISTICS.refine_batch_size, len(examples.weights) // _MAX_BATCH_COUNT)
        centers = Parameters.create(row_count + 1, prior.weights)
        schedule = Schedule(STATISTICS.refine_step_count, batch_size, rates, ridges, centers)

        def fit_subset(subset: np.ndarray) -> Adaptation:
            parameters, selected = Parameters.create(row_count + 1, prior.weights), subset[partitions[examples.images]]
            match_iou = self.context.capture.protocol.match_iou
            train_refiner(parameters, examples.take(selected), schedule, match_iou, moves_boxes=self._moves_boxes(step))
            # Rounded as a recipe stores them, so that the result is that of the saved recipe.
            class_terms = (parameters.class_terms + parameters.shared_terms).round(_DECIMALS)
            return Adaptation(
                parameters.weights.astype(WEIGHT_TYPE).astype(np.float32),
                class_terms[np.append(self._class_rows, -1)],
                self._scale_range,
            )

        return map_in_threads(fit_subset, subsets)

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
        prior, (selected, all_features) = load_prior(step.prior), features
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
        keys = [*map(ClassMap(self.context.capture.names).get_key, self._own_classes), "default"]
        rows = model.class_terms[[*self._own_classes, -1]].astype(np.float64).round(_DECIMALS).tolist()
        return ({} if self._can_move else {"move": False}) | {
            "class_terms": dict(zip(keys, map(tuple, rows), strict=True)),
            "scale_range": model.scale_range,
            "weights": encode_weights(model.weights),
        }
