"""The refiner: a small network that gives each box a new score and corrects its edges, for both back ends."""

from typing import Any, NamedTuple

import numpy as np

from yolo_postopt.ops.dispatch import may_be_any
from yolo_postopt.ops.numba.neighborhood import COLUMN_COUNT, compute_feature_rows, measure_features
from yolo_postopt.ops.numba.network import CLASS_TERM_COUNT, WEIGHT_COUNT, Network, run_network, shift_edges
from yolo_postopt.ops.numba.rescoring import TRANSITION_WIDTH
from yolo_postopt.ops.numba.sorting import merge_by_score, replace_scores
from yolo_postopt.ops.refinement_features import Features
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.model_spec import DEFAULT_MIN_SCORE, SizeFrame

# Most kept boxes score at most this. They skip the network, and rank below nearly all that do not.
MAX_SKIPPED_SCORE, SKIPPED_SCORE_FACTOR = 0.01, 0.2
_NO_CLASS_TERMS = np.zeros((1, CLASS_TERM_COUNT), np.float32)


class Prior(NamedTuple):
    """The pretrained weights, and the mean and deviation that standardize each feature."""

    weights: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray

    def standardize(self, inputs: np.ndarray) -> np.ndarray:
        return (inputs - self.mean) / self.deviation

    def fold(self, weights: np.ndarray) -> np.ndarray:
        """Return a copy of `weights` whose first layer standardizes its input."""
        network = Network.from_vector(weights := weights.copy())
        network.first_weights[:] /= self.deviation[:, None]
        network.first_bias[:] -= self.mean.astype(np.float64) @ network.first_weights
        return weights


class Adaptation(NamedTuple):
    """Weights that are fitted to labels, a class table of coefficients, and the range of scales that they saw."""

    weights: np.ndarray
    class_terms: np.ndarray
    scale_range: tuple[float, float]


class Refiner(NamedTuple):
    """All that the step needs. All weights are folded."""

    prior_weights: np.ndarray
    adaptation: Adaptation | None
    source_weights: np.ndarray
    size_frame: SizeFrame
    moves_boxes: bool


def compute_coverage(scales: Any, scale_range: tuple[float, float]) -> Any:
    """Return 1 for a box inside `scale_range`, falling to 0 just outside."""
    low, high = scale_range
    distances = abs(scales - (low + high) / 2) - (high - low) / 2
    return (1 - distances / TRANSITION_WIDTH).clip(0.0, 1.0)


def predict_changes(
    prior_weights: np.ndarray, adaptation: Adaptation | None, features: Features, classes: Any
) -> tuple[Any, Any]:
    """Return each box's probability and its shifts. The prior applies as far as `adaptation` does not cover it."""
    arguments = features.inputs, features.terms, features.logits, features.offsets, classes
    if adaptation is None:
        return run_network(*arguments, prior_weights, _NO_CLASS_TERMS)
    adapted_scores, adapted_shifts = run_network(*arguments, adaptation.weights, adaptation.class_terms)
    low, high = adaptation.scale_range
    if not (may_be_any(features.scales > high) or may_be_any(low > features.scales)):
        return adapted_scores, adapted_shifts
    scores, shifts = run_network(*arguments, prior_weights, _NO_CLASS_TERMS)
    scores = scores.clip(min=features.retained_scores)  # the tuned thresholds may be above the prior's
    coverage = compute_coverage(features.scales, adaptation.scale_range)
    return scores + coverage * (adapted_scores - scores), shifts + coverage[..., None] * (adapted_shifts - shifts)


def select_boxes(
    detections: Detections, candidates: Candidates, source_weights: np.ndarray, size_frame: SizeFrame
) -> tuple[Detections, Features]:
    """Return the boxes that enter the network, and their features."""
    selected = detections.filter_by_score(MAX_SKIPPED_SCORE)
    return selected, measure_features(selected, candidates, source_weights, size_frame)


def apply_changes(detections: Detections, selected: Detections, probabilities: Any, shifts: Any | None) -> Detections:
    """Return `detections` with new scores, and with the `selected` ones moved by any `shifts`.

    Every score stays above `DEFAULT_MIN_SCORE`, where mAP still counts the box.
    """
    refined = selected
    if shifts is not None and not selected.is_rotated:
        refined = selected.replace(boxes=shift_edges(selected.boxes, shifts))
    refined = replace_scores(refined, DEFAULT_MIN_SCORE + (1 - DEFAULT_MIN_SCORE) * probabilities)
    if selected is detections:
        return refined
    skipped = detections.filter(~(detections.scores > MAX_SKIPPED_SCORE))
    skipped_scores = DEFAULT_MIN_SCORE + SKIPPED_SCORE_FACTOR * skipped.scores
    return merge_by_score(refined, replace_scores(skipped, skipped_scores))


def load_network_kernels() -> None:
    """Run the kernels that follow `measure_neighborhoods`, on no box."""
    features = Features(*compute_feature_rows(np.empty(0, np.float32), np.empty((0, COLUMN_COUNT), np.float32)))
    shifts = predict_changes(np.zeros(WEIGHT_COUNT, np.float32), None, features, np.empty(0, np.int64))[1]
    shift_edges(shifts, shifts)


def apply_refiner(detections: Detections, candidates: Candidates, refiner: Refiner) -> Detections:
    """Run the `refine` step on a batch."""
    selected, features = select_boxes(detections, candidates, refiner.source_weights, refiner.size_frame)
    probabilities, shifts = predict_changes(refiner.prior_weights, refiner.adaptation, features, selected.classes)
    return apply_changes(detections, selected, probabilities, shifts if refiner.moves_boxes else None)
