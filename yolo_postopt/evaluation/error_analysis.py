"""The type of each false positive, and whether a false negative had a candidate."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.matching import is_set_at_match_iou, match_detections
from yolo_postopt.evaluation.protocols.overlaps import compute_max_ious
from yolo_postopt.inference.plan import Mode
from yolo_postopt.inference.postprocessor import run_plan
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.structures.detections import Detections

BACKGROUND_IOU = 0.1  # a detection that overlaps no ground truth by this much is on the background
LOST_IN_POSTPROCESSING = "lost in post-processing"
NEVER_PROPOSED = "never proposed"


class ErrorType(IntEnum):
    """The classification of a detection at `match_iou`. The first type that applies counts."""

    TRUE_POSITIVE = 0
    IGNORED = 1
    DUPLICATE = 2
    WRONG_CLASS = 3
    POOR_LOCATION = 4
    BACKGROUND = 5

    @property
    def display_name(self) -> str:
        return self.name.lower().replace("_", " ")


def _classify_detections(detections: Detections, capture: Capture) -> np.ndarray:
    """Return the `ErrorType` of each detection."""
    matches = match_detections(detections, capture, finds_double_labels=False)
    same_class_ious, other_class_ious = compute_max_ious(detections, capture.counted_ground_truth)
    conditions = {
        ErrorType.TRUE_POSITIVE: matches.is_true_positive,
        ErrorType.IGNORED: matches.is_ignored,
        ErrorType.DUPLICATE: matches.is_duplicate,
        ErrorType.WRONG_CLASS: (other_class_ious >= capture.protocol.match_iou) & (other_class_ious > same_class_ious),
        ErrorType.POOR_LOCATION: np.maximum(same_class_ious, other_class_ious) >= BACKGROUND_IOU,
    }
    return np.select(list(conditions.values()), list(conditions), ErrorType.BACKGROUND)


def _find_detected_objects(detections: Detections, capture: Capture) -> np.ndarray:
    """Return for each ground-truth box whether a detection is matched to it at `match_iou`."""
    ground_truth = capture.counted_ground_truth
    overlaps = capture.protocol.find_overlaps(detections, ground_truth)
    _, ground_truth_bits = capture.protocol.match_boxes(detections, ground_truth, overlaps)
    return is_set_at_match_iou(ground_truth_bits)


def _find_proposed_objects(capture: Capture) -> np.ndarray:
    """Return for each ground-truth box whether a candidate of its class overlaps it by at least `match_iou`."""
    ground_truth = capture.counted_ground_truth
    candidates = capture.clip(capture.candidates.detections)
    overlaps = capture.protocol.find_overlaps(candidates, ground_truth).filter_by_iou(capture.protocol.match_iou)
    _, ground_truth_rows = overlaps.list_pairs(candidates, ground_truth)
    is_proposed = np.zeros(len(ground_truth), np.bool_)
    is_proposed[ground_truth_rows] = True
    return is_proposed


@dataclass(frozen=True, kw_only=True)
class ErrorAnalysis:
    """The false positives and false negatives of some detections.

    Attributes:
        error_types: An `ErrorType` per detection.
        is_false_negative: A flag per ground-truth box.
        has_candidate: Per ground-truth box, whether a candidate of its class matches it, at any score.
    """

    detections: Detections
    ground_truth: Detections
    error_types: np.ndarray
    is_false_negative: np.ndarray
    has_candidate: np.ndarray

    @classmethod
    def from_detections(cls, detections: Detections, capture: Capture) -> "ErrorAnalysis":
        """Analyze `detections`, which are a recipe's thresholded output for the candidates of `capture`."""
        detections = capture.clip(detections)
        is_detected = _find_detected_objects(detections, capture)
        return cls(
            detections=detections,
            ground_truth=capture.counted_ground_truth,
            error_types=_classify_detections(detections, capture),
            is_false_negative=~is_detected,
            has_candidate=is_detected | _find_proposed_objects(capture),
        )

    @classmethod
    def from_recipe(cls, recipe: RecipeConfig, capture: Capture, view_indices: tuple[int, ...]) -> "ErrorAnalysis":
        """Analyze what predict reports with `recipe`, whose views are those of `capture` at `view_indices`."""
        capture = capture.select_views(view_indices)
        plan = capture.compile(recipe, Mode.PREDICT)
        return cls.from_detections(run_plan(plan, capture.candidates), capture)

    def count_by_type(self) -> dict[str, int]:
        """Return the number of false positives of each type, then of false negatives of each type."""
        counts = {
            error_type.display_name: int((self.error_types == error_type).sum())
            for error_type in ErrorType
            if error_type >= ErrorType.DUPLICATE
        }
        counts[LOST_IN_POSTPROCESSING] = int((self.is_false_negative & self.has_candidate).sum())
        counts[NEVER_PROPOSED] = int((~self.has_candidate).sum())
        return counts

    def count_by_image(self) -> np.ndarray:
        """Return the number of false positives plus false negatives of each image."""
        false_positives = self.detections.get_image_indices()[self.error_types >= ErrorType.DUPLICATE]
        false_negatives = self.ground_truth.get_image_indices()[self.is_false_negative]
        return np.bincount(np.concatenate([false_positives, false_negatives]), minlength=self.ground_truth.image_count)
