"""Boxes as polygons to draw over an image."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from yolo_postopt.evaluation.error_analysis import LOST_IN_POSTPROCESSING, NEVER_PROPOSED, ErrorAnalysis, ErrorType
from yolo_postopt.structures.detections import Detections

Role = Literal["true-positive", "false-positive", "false-negative", "neutral"]  # also the CSS classes
_ROLES: dict[ErrorType, Role] = {ErrorType.TRUE_POSITIVE: "true-positive", ErrorType.IGNORED: "neutral"}
_UNIT_SQUARE = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])


@dataclass(frozen=True, kw_only=True)
class Overlay:
    """One box. Ground truth has no score."""

    corners: np.ndarray
    role: Role
    class_id: int
    score: float | None = None
    note: str = ""


def compute_corners(box: np.ndarray) -> np.ndarray:
    """Return the `(4, 2)` corners of an `xyxy` or `xywhr` box."""
    if len(box) == 4:
        return box[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)
    cos = np.cos(box[4])
    sin = np.sin(box[4])
    return _UNIT_SQUARE * box[2:4] @ np.array([[cos, sin], [-sin, cos]]) + box[:2]


def create_neutral_overlays(detections: Detections) -> list[Overlay]:
    rows = zip(detections.boxes, detections.classes.tolist(), detections.scores.tolist(), strict=True)
    return [
        Overlay(corners=compute_corners(box), role="neutral", class_id=class_id, score=score)
        for box, class_id, score in rows
    ]


def _create_detection_overlay(errors: ErrorAnalysis, row: int) -> Overlay:
    error_type = ErrorType(errors.error_types[row])
    return Overlay(
        corners=compute_corners(errors.detections.boxes[row]),
        role=_ROLES.get(error_type, "false-positive"),
        class_id=errors.detections.classes[row],
        score=errors.detections.scores[row],
        note=error_type.display_name,
    )


def _create_false_negative_overlay(errors: ErrorAnalysis, row: int) -> Overlay:
    return Overlay(
        corners=compute_corners(errors.ground_truth.boxes[row]),
        role="false-negative",
        class_id=errors.ground_truth.classes[row],
        note=LOST_IN_POSTPROCESSING if errors.has_candidate[row] else NEVER_PROPOSED,
    )


def create_error_overlays(errors: ErrorAnalysis, image_index: int) -> list[Overlay]:
    """Return an image's true positives, then its false positives, then its false negatives."""
    detection_rows = range(*errors.detections.offsets[image_index : image_index + 2])
    ground_truth_rows = range(*errors.ground_truth.offsets[image_index : image_index + 2])
    ordered_rows = sorted(detection_rows, key=lambda row: errors.error_types[row])
    missed_rows = [row for row in ground_truth_rows if errors.is_false_negative[row]]
    overlays = [_create_detection_overlay(errors, row) for row in ordered_rows]
    overlays += [_create_false_negative_overlay(errors, row) for row in missed_rows]
    return overlays


def format_role_counts(overlays: Sequence[Overlay]) -> str:
    counts = Counter(overlay.role for overlay in overlays)
    return f"{counts['true-positive']} found, {counts['false-positive']} false, {counts['false-negative']} missed"
