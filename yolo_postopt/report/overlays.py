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


@dataclass(frozen=True)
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
    cos, sin = np.cos(box[4]), np.sin(box[4])
    return _UNIT_SQUARE * box[2:4] @ np.array([[cos, sin], [-sin, cos]]) + box[:2]


def create_neutral_overlays(detections: Detections) -> list[Overlay]:
    rows = zip(detections.boxes, detections.classes.tolist(), detections.scores.tolist(), strict=True)
    return [Overlay(compute_corners(box), "neutral", class_id, score) for box, class_id, score in rows]


def create_error_overlays(errors: ErrorAnalysis, image: int) -> list[Overlay]:
    """Return an image's true positives, then its false positives, then its false negatives."""
    detections, ground_truth, overlays = errors.detections, errors.ground_truth, []
    for row in sorted(range(*detections.offsets[image : image + 2]), key=errors.error_types.__getitem__):
        error_type, corners = ErrorType(errors.error_types[row]), compute_corners(detections.boxes[row])
        role = _ROLES.get(error_type, "false-positive")
        overlays.append(
            Overlay(corners, role, detections.classes[row], detections.scores[row], error_type.display_name)
        )
    for row in range(*ground_truth.offsets[image : image + 2]):
        if errors.is_false_negative[row]:
            note = LOST_IN_POSTPROCESSING if errors.has_candidate[row] else NEVER_PROPOSED
            overlays.append(
                Overlay(
                    compute_corners(ground_truth.boxes[row]), "false-negative", ground_truth.classes[row], note=note
                )
            )
    return overlays


def format_role_counts(overlays: Sequence[Overlay]) -> str:
    counts = Counter(overlay.role for overlay in overlays)
    return f"{counts['true-positive']} found, {counts['false-positive']} false, {counts['false-negative']} missed"
