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
LOST_IN_POSTPROCESSING, NEVER_PROPOSED = "lost in post-processing", "never proposed"


class ErrorType(IntEnum):
    """What a detection is at `match_iou`. The first type that applies counts."""

    TRUE_POSITIVE = 0
    IGNORED = 1
    DUPLICATE = 2
    WRONG_CLASS = 3
    POOR_LOCATION = 4
    BACKGROUND = 5

    @property
    def display_name(self) -> str:
        return self.name.lower().replace("_", " ")


@dataclass(frozen=True)
class ErrorAnalysis:
    """Detections against ground truth.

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
        """`detections` are a recipe's thresholded output for the capture's candidates."""
        detections, ground_truth, protocol = capture.clip(detections), capture.counted_ground_truth, capture.protocol
        matches = match_detections(detections, capture, finds_double_labels=False)
        same_class_ious, other_class_ious = compute_max_ious(detections, ground_truth)
        conditions = [
            matches.is_true_positive,
            matches.is_ignored,
            matches.is_duplicate,
            (other_class_ious >= protocol.match_iou) & (other_class_ious > same_class_ious),
            np.maximum(same_class_ious, other_class_ious) >= BACKGROUND_IOU,
        ]
        error_types = np.select(conditions, list(ErrorType)[:-1], ErrorType.BACKGROUND)
        overlaps = protocol.find_overlaps(detections, ground_truth)
        is_detected = is_set_at_match_iou(protocol.match_boxes(detections, ground_truth, overlaps)[1])
        candidates, has_candidate = capture.clip(capture.candidates.detections), is_detected.copy()
        overlaps = protocol.find_overlaps(candidates, ground_truth).filter_by_iou(protocol.match_iou)
        has_candidate[overlaps.list_pairs(candidates, ground_truth)[1]] = True
        return cls(detections, ground_truth, error_types, ~is_detected, has_candidate)

    @classmethod
    def from_recipe(cls, recipe: RecipeConfig, capture: Capture, view_indices: tuple[int, ...]) -> "ErrorAnalysis":
        """Analyze what predict reports with `recipe`, whose views are these `sources` of the capture."""
        capture = capture.select_views(view_indices)
        return cls.from_detections(run_plan(capture.compile(recipe, Mode.PREDICT), capture.candidates), capture)

    def count_by_type(self) -> dict[str, int]:
        """Return the number of false positives of each type, then of false negatives of each type."""
        false_positive_types = (error_type for error_type in ErrorType if error_type >= ErrorType.DUPLICATE)
        return {
            **{
                error_type.display_name: int((self.error_types == error_type).sum())
                for error_type in false_positive_types
            },
            LOST_IN_POSTPROCESSING: int((self.is_false_negative & self.has_candidate).sum()),
            NEVER_PROPOSED: int((~self.has_candidate).sum()),
        }

    def count_by_image(self) -> np.ndarray:
        """Return the number of false positives plus false negatives of each image."""
        false_positives = self.detections.get_image_indices()[self.error_types >= ErrorType.DUPLICATE]
        false_negatives = self.ground_truth.get_image_indices()[self.is_false_negative]
        return np.bincount(np.concatenate([false_positives, false_negatives]), minlength=self.ground_truth.image_count)
