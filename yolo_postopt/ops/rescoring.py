"""Rescoring: a logistic model over per-box features. docs/reference/steps.md defines each feature."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from yolo_postopt.ops.dispatch import operation
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.model_spec import DEFAULT_CONF, SizeFrame
from yolo_postopt.utils.jit import formula

# Stored recipes have coefficients under these names, so a definition must never change.
FEATURES = (
    "support_50", "support_70", "support_85", "agreement", "sources", "bias", "score", "sure", "steadiness",
    "crowding", "crowding_50", "crowding_70", "shadow", "rival", "width", "height", "aspect", "width_squared",
    "height_squared", "width_height",
)  # fmt: skip
SIZE_FEATURES = FEATURES[FEATURES.index("width") :]
RANGE_NAMES = ("width", "height", "aspect", "scale")  # `scale` is the mean of `width` and `height`
REFERENCE_SIZE = 0.2  # as a fraction of the image; centering there decorrelates the squared terms from the linear ones
TRANSITION_WIDTH = 0.2  # the distance from a fitted range of scales over which a fit stops applying
_RETAINED_SCORE = 0.5


@dataclass(frozen=True, kw_only=True, eq=False)
class RescoringModel:
    """The parameters of the `rescore` step as arrays.

    Attributes:
        view_weights: One weight per view, summing to 1.
        coefficients: A class table with one coefficient for each of `FEATURES`.
        size_ranges: A class table with the low and high end of each of `RANGE_NAMES`, or None for no limits.
        size_frame: How the sizes of boxes are measured.
        max_lift: The maximum ratio of a new score to the old one.
    """

    view_weights: np.ndarray
    coefficients: np.ndarray
    size_ranges: np.ndarray | None
    size_frame: SizeFrame
    max_lift: float


@operation
def apply_rescoring_model(detections: Detections, candidates: Candidates, model: RescoringModel) -> Detections:
    """Return `detections` with the probability that `model` gives each box as its score, sorted again."""
    raise NotImplementedError


@formula
def compute_retained_scores(scores: Any) -> Any:
    """Return the minimum new score of a box that no fit covers: `DEFAULT_CONF` to 1 becomes `_RETAINED_SCORE` to 1."""
    return 1 - (1 - scores) * ((1 - _RETAINED_SCORE) / (1 - DEFAULT_CONF))
