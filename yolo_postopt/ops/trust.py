"""Trust: from 0 to 1, how well the labels of a study cover a box. docs/reference/recipe.md has the formulas.

The formulas here run on both arrays and tensors, so they select values by multiplying with a mask.
"""

from typing import Any, NamedTuple

import numpy as np

from yolo_postopt.ops.dispatch import look_up, operation
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.model_spec import SizeFrame

AXES = ("box_size", "mean_size", "crowding")
# A curve has `KNOT_COUNT` values, at steps of `KNOT_STEP` from `MIN_KNOT`, and is linear between them.
MIN_KNOT = -8.0
KNOT_STEP = 0.125
KNOT_COUNT = 129
MIN_MASS = 0.01  # keeps the crowding of a nearly empty image finite
MAX_UNRAISED_SCORE = 0.004  # no box up to this score is raised over its threshold, so predict can drop it early
_MIN_TRUST = 1e-3


class TrustTables(NamedTuple):
    """A recipe's `trust` as arrays.

    Attributes:
        curves: `KNOT_COUNT` values for each of `AXES`.
        classes: A class table of trust.
        default_threshold: The threshold of a box without trust.
        tuned_thresholds: The class table of thresholds for a box with full trust; None while a study solves it.
        size_frame: How the sizes of boxes are measured.
    """

    curves: np.ndarray
    classes: np.ndarray
    default_threshold: float
    tuned_thresholds: np.ndarray | None
    size_frame: SizeFrame


@operation
def measure_sizes(detections: Detections, image_sizes: np.ndarray, size_frame: SizeFrame) -> np.ndarray:
    """Return each box's `box_size`: the mean logarithm of its sides, as fractions of `size_frame`.

    Only the Numba back end implements this.
    """
    raise NotImplementedError


@operation
def measure_images(candidates: Candidates, view_weights: np.ndarray, size_frame: SizeFrame) -> np.ndarray:
    """Return `(image_count, 2)`: each image's `mean_size` and `crowding`. Only the Numba back end implements this."""
    raise NotImplementedError


@operation
def compute_trust(
    detections: Detections, candidates: Candidates, view_weights: np.ndarray, tables: TrustTables
) -> np.ndarray:
    """Return each box's trust: the minimum of the trust of its class and the value of each curve."""
    raise NotImplementedError


def discount_additions(detections: Detections, trust: Any, tables: TrustTables) -> Any:
    """Return `trust`, squared for the boxes that would not be reported without it: most of those are false."""
    is_addition = detections.scores * detections.prior_ratios <= tables.default_threshold
    return trust - trust * (1 - trust) * is_addition


def _blend_scores(detections: Detections, trust: Any) -> Any:
    """Interpolate from the prior's score at a `trust` of 0 to the adapted score at a `trust` of 1."""
    scores = detections.scores
    ratios = detections.prior_ratios
    return scores * (ratios + trust * (1 - ratios)) * (scores > MAX_UNRAISED_SCORE)


def fade_scores(detections: Detections, trust: Any, tables: TrustTables) -> Any:
    """Return scores that are above the tuned thresholds where the blended score is above the box's own threshold."""
    assert tables.tuned_thresholds is not None
    scores = detections.scores
    thresholds = look_up(detections.classes, tables.tuned_thresholds)
    box_thresholds = tables.default_threshold + trust * (thresholds - tables.default_threshold)
    margins = _blend_scores(detections, trust) - box_thresholds
    limits = (thresholds * (1 + margins / 2)).clip(max=1.0)
    increases = (limits - scores).clip(min=0.0) * (margins > 0)
    decreases = (scores - limits).clip(min=0.0) * (margins <= 0)
    return scores + increases - decreases


def compute_decision_scores(detections: Detections, trust: np.ndarray, tables: TrustTables) -> np.ndarray:
    """Return per box the tuned threshold up to which `fade_scores` reports it, from 0 to 1."""
    margins = _blend_scores(detections, trust) - tables.default_threshold
    return (tables.default_threshold + margins / trust.clip(_MIN_TRUST)).clip(0, 1)
