"""The refiner: a small network that gives each box a new score and corrects its edges, for both back ends."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from yolo_postopt.ops.boxes import merge_by_score, replace_scores
from yolo_postopt.ops.network import CLASS_TERM_COUNT, WEIGHT_COUNT, WIDTH, Network, run_network, shift_edges
from yolo_postopt.ops.refinement_features import FEATURE_COUNT, Features, measure_features
from yolo_postopt.ops.rescoring import TRANSITION_WIDTH
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.model_spec import DEFAULT_MIN_SCORE, SizeFrame

# Most kept boxes score at most this. They skip the network, and rank below nearly all that do not.
MAX_SKIPPED_SCORE = 0.01
SKIPPED_SCORE_FACTOR = 0.2
# Under a recipe's `trust`, this keeps every box that the prior reports above `MAX_UNRAISED_SCORE`.
MAX_PRIOR_RATIO = 32
_NO_CLASS_TERMS = np.zeros((1, CLASS_TERM_COUNT), np.float32)
_FIRST_BIAS_START = FEATURE_COUNT * WIDTH
# The lengths of stored weights: prior 1 has three features fewer.
STORED_WEIGHT_COUNTS = (WEIGHT_COUNT - 3 * WIDTH, WEIGHT_COUNT)


def pad_weights(weights: np.ndarray) -> np.ndarray:
    """Return the `WEIGHT_COUNT` weights of a network that was stored with fewer features."""
    missing_count = WEIGHT_COUNT - len(weights)
    return np.insert(weights, _FIRST_BIAS_START - missing_count, np.zeros(missing_count, weights.dtype))


class Prior(NamedTuple):
    """A pretrained network. The defaults are those of prior 1, whose file lacks these values.

    Attributes:
        weights: The flat vector of a `Network`.
        mean, deviation: These standardize each feature. The network ignores one whose deviation is infinite.
        lift_slope: Where the network raises a score without adaptation, only the fraction `lift_slope * score` of
            the rise applies. With None, all of it does.
        conf: The threshold that suits its scores. Stored recipes rely on it for the boxes that they have not tuned.
    """

    weights: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray
    lift_slope: float | None = None
    conf: float = 0.3

    @classmethod
    def from_stored(cls, weights: np.ndarray, mean: np.ndarray, deviation: np.ndarray, **scalars: Any) -> "Prior":
        """Return a prior that ignores the features which were added after it was stored."""
        padding = (0, FEATURE_COUNT - len(mean))
        return cls(
            weights=pad_weights(weights),
            mean=np.pad(mean, padding),
            deviation=np.pad(deviation, padding, constant_values=np.inf),
            **{name: float(value) for name, value in scalars.items()},
        )

    def standardize(self, inputs: np.ndarray) -> np.ndarray:
        return (inputs - self.mean) / self.deviation

    def fold(self, weights: np.ndarray) -> np.ndarray:
        """Return a copy of `weights` whose first layer standardizes its input."""
        folded = weights.copy()
        network = Network.from_vector(folded)
        network.first_weights[:] /= self.deviation[:, None]
        network.first_bias[:] -= self.mean.astype(np.float64) @ network.first_weights
        return folded


class Adaptation(NamedTuple):
    """The parameters that a study fits to labels.

    Attributes:
        weights: The flat vector of a `Network`.
        class_terms: A class table of `CLASS_TERM_COUNT` coefficients.
        scale_range: The range of `Features.scales` that the labels cover.
    """

    weights: np.ndarray
    class_terms: np.ndarray
    scale_range: tuple[float, float]


@dataclass(frozen=True, kw_only=True, eq=False)
class Refiner:
    """The parameters of the `refine` step as arrays. The weights of both networks are folded."""

    prior: Prior
    adaptation: Adaptation | None
    view_weights: np.ndarray
    size_frame: SizeFrame
    moves_boxes: bool


class Changes(NamedTuple):
    """The refiner's output per box: its probability, the shifts of its edges, and its probability under the prior."""

    probabilities: Any
    shifts: Any
    prior_probabilities: Any


def compute_coverage(scales: Any, scale_range: tuple[float, float]) -> Any:
    """Return 1 for a box inside `scale_range`, falling to 0 just outside."""
    low, high = scale_range
    distances = abs(scales - (low + high) / 2) - (high - low) / 2
    return (1 - distances / TRANSITION_WIDTH).clip(0.0, 1.0)


def predict_changes(prior: Prior, adaptation: Adaptation | None, features: Features, boxes: Detections) -> Changes:
    """Run both networks, whose weights are folded. The prior applies as far as `adaptation` does not cover a box."""
    arguments = features.inputs, features.terms, features.logits, features.offsets, boxes.classes
    prior_scores, prior_shifts = run_network(*arguments, prior.weights, _NO_CLASS_TERMS)
    if prior.lift_slope is not None:
        lifts = (prior_scores - boxes.scores).clip(min=0.0)
        prior_scores = prior_scores - (1 - prior.lift_slope * boxes.scores) * lifts
    if adaptation is None:
        return Changes(prior_scores, prior_shifts, prior_scores)
    scores, shifts = run_network(*arguments, adaptation.weights, adaptation.class_terms)
    uncovered_scores = prior_scores.clip(min=features.retained_scores)  # a tuned threshold may be above the prior's
    coverage = compute_coverage(features.scales, adaptation.scale_range)
    scores = uncovered_scores + coverage * (scores - uncovered_scores)
    shifts = prior_shifts + coverage[..., None] * (shifts - prior_shifts)
    return Changes(scores, shifts, prior_scores)


def select_boxes(
    detections: Detections, candidates: Candidates, view_weights: np.ndarray, size_frame: SizeFrame
) -> tuple[Detections, Features]:
    """Return the boxes that enter the network, and their features."""
    selected = detections.filter_by_score(MAX_SKIPPED_SCORE)
    return selected, measure_features(selected, candidates, view_weights, size_frame)


def _convert_to_scores(probabilities: Any) -> Any:
    """Map probabilities linearly onto the range from `DEFAULT_MIN_SCORE` to 1."""
    return DEFAULT_MIN_SCORE + (1 - DEFAULT_MIN_SCORE) * probabilities


def apply_changes(detections: Detections, selected: Detections, changes: Changes, *, moves_boxes: bool) -> Detections:
    """Return `detections` with new scores, and with `changes` applied to the `selected` ones.

    Every score stays above `DEFAULT_MIN_SCORE`, where mAP still counts the box.
    """
    refined = selected
    scores = _convert_to_scores(changes.probabilities)
    if moves_boxes and not selected.is_rotated:
        refined = refined.replace(boxes=shift_edges(selected.boxes, changes.shifts))
    if "prior_ratios" in selected.fields:
        prior_scores = _convert_to_scores(changes.prior_probabilities)
        scores = scores.clip(min=prior_scores / MAX_PRIOR_RATIO)
        refined = refined.replace(prior_ratios=prior_scores / scores)
    refined = replace_scores(refined, scores)
    if selected is detections:
        return refined
    skipped = detections.filter(~(detections.scores > MAX_SKIPPED_SCORE))
    skipped_scores = DEFAULT_MIN_SCORE + SKIPPED_SCORE_FACTOR * skipped.scores
    return merge_by_score(refined, replace_scores(skipped, skipped_scores))


def apply_refiner(detections: Detections, candidates: Candidates, refiner: Refiner) -> Detections:
    """Return `detections` with the scores and edges that `refiner` predicts, sorted again."""
    selected, features = select_boxes(detections, candidates, refiner.view_weights, refiner.size_frame)
    changes = predict_changes(refiner.prior, refiner.adaptation, features, selected)
    return apply_changes(detections, selected, changes, moves_boxes=refiner.moves_boxes)
