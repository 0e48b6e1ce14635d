"""The refiner's network: the layout of its weights, and the operations that run it."""

import math
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from yolo_postopt.ops.dispatch import operation
from yolo_postopt.ops.refinement_features import FEATURE_COUNT, TERM_COUNT

WIDTH = 32
OUTPUT_COUNT = 7  # the change of the logit, a gate for each of the two offsets, and one constant per edge
EDGE_UNIT = 0.03  # as a fraction of a side: the unit of the outputs and coefficients that move an edge by a constant
CLASS_TERM_COUNT = TERM_COUNT + 4  # the coefficients of `Features.terms`, then one constant per edge
MAX_LOGIT = 10.0
MAX_SHIFT = 0.4  # as a fraction of a side, so that no box is inverted

# The shape of each field of `Network`, and the boundaries of the fields in the flat vector of weights.
_SHAPES = (FEATURE_COUNT, WIDTH), (WIDTH,), (WIDTH, WIDTH), (WIDTH,), (WIDTH, OUTPUT_COUNT), (OUTPUT_COUNT,), (2,)
_BOUNDS = list(accumulate(map(math.prod, _SHAPES), initial=0))
LAYER_STARTS = tuple(_BOUNDS[:6:2])
CALIBRATION_START = _BOUNDS[-2]
WEIGHT_COUNT = _BOUNDS[-1]


class Network(NamedTuple):
    """Two hidden layers, the output layer, and the intercept and slope that calibrate the logit."""

    first_weights: np.ndarray
    first_bias: np.ndarray
    second_weights: np.ndarray
    second_bias: np.ndarray
    output_weights: np.ndarray
    output_bias: np.ndarray
    calibration: np.ndarray

    @classmethod
    def from_vector(cls, weights: np.ndarray) -> "Network":
        """Return a network whose arrays share the memory of `weights`, a vector of `WEIGHT_COUNT` values."""
        spans = pairwise(_BOUNDS)
        return cls(*(weights[start:stop].reshape(shape) for (start, stop), shape in zip(spans, _SHAPES, strict=True)))


@operation
def run_network(
    inputs: Any, terms: Any, logits: Any, offsets: Any, classes: Any, weights: np.ndarray, class_terms: np.ndarray
) -> tuple[Any, Any]:
    """Return each box's probability, and the shift of each of its edges in units of its sides.

    Args:
        inputs, terms, logits, offsets: The fields of `Features` with these names.
        classes: Each box's class id.
        weights: The flat vector of a `Network`.
        class_terms: A class table of `CLASS_TERM_COUNT` coefficients.
    """
    raise NotImplementedError


@operation
def shift_edges(boxes: Any, shifts: Any) -> Any:
    """Return `xyxy` boxes with each edge moved by its shift, in units of the sides and at most by `MAX_SHIFT`."""
    raise NotImplementedError
