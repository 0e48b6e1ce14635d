"""The refiner's network: the layout of its weights, and its forward pass."""

import math
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from yolo_postopt.ops.dispatch import operation
from yolo_postopt.ops.numba.matrices import multiply_row
from yolo_postopt.ops.refinement_features import FEATURE_COUNT, TERM_COUNT
from yolo_postopt.utils.jit import helper, kernel, max2, min2

WIDTH = 32
OUTPUT_COUNT = 7  # the change of the logit, a gate for each of the two offsets, and one constant per edge
EDGE_UNIT = 0.03  # of a side: the unit of the outputs and coefficients that move an edge by a constant
CLASS_TERM_COUNT = TERM_COUNT + 4  # the coefficients of `Features.terms`, then one constant per edge
MAX_LOGIT = 10.0
MAX_SHIFT = 0.4  # of a side, so that no box is inverted
_SHAPES = (FEATURE_COUNT, WIDTH), (WIDTH,), (WIDTH, WIDTH), (WIDTH,), (WIDTH, OUTPUT_COUNT), (OUTPUT_COUNT,), (2,)
_BOUNDS = list(accumulate(map(math.prod, _SHAPES), initial=0))
LAYER_STARTS, CALIBRATION_START, WEIGHT_COUNT = tuple(_BOUNDS[:6:2]), _BOUNDS[-2], _BOUNDS[-1]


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
        """Return views of the `WEIGHT_COUNT` values."""
        spans = pairwise(_BOUNDS)
        return cls(*(weights[start:stop].reshape(shape) for (start, stop), shape in zip(spans, _SHAPES, strict=True)))


@operation
def run_network(
    inputs: Any, terms: Any, logits: Any, offsets: Any, classes: Any, weights: np.ndarray, class_terms: np.ndarray
) -> tuple[Any, Any]:
    """Return each box's probability, and the movement of each of its edges in units of its sides.

    The first four arguments are those of `Features`. `class_terms` is a class table.
    """
    return run_layers(inputs, terms, logits, offsets, classes, weights, class_terms)[:2]


@operation
def shift_edges(boxes: Any, shifts: Any) -> Any:
    """Return `xyxy` boxes with each edge moved by its shift, in units of the sides."""
    return _shift_edges(boxes, shifts)


@kernel
def _shift_edges(boxes: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    result = np.empty(boxes.shape, np.float32)
    for row in range(len(boxes)):
        for edge in range(4):
            shift = max2(min2(shifts[row, edge], np.float32(MAX_SHIFT)), np.float32(-MAX_SHIFT))
            result[row, edge] = boxes[row, edge] + shift * (boxes[row, 2 + (edge & 1)] - boxes[row, edge & 1])
    return result


@helper
def _apply_layer(inputs: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """`weights` begins with the layer's matrix, and its bias follows."""
    bias_start = inputs.shape[1] * out.shape[1]
    for row in range(len(inputs)):
        if out.shape[1] == WIDTH:
            multiply_row(out[row], inputs[row], weights, WIDTH)
        else:
            multiply_row(out[row], inputs[row], weights, OUTPUT_COUNT)
    minimum = np.float32(0 if out.shape[1] == WIDTH else -np.inf)
    for row in range(len(inputs)):
        for column in range(np.uint64(out.shape[1])):
            out[row, column] = max2(out[row, column] + weights[np.uint64(bias_start) + column], minimum)


@kernel
def run_layers(
    inputs: np.ndarray,
    terms: np.ndarray,
    logits: np.ndarray,
    offsets: np.ndarray,
    classes: np.ndarray,
    weights: np.ndarray,
    class_terms: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Return the results of `run_network`, the logits before calibration, and the output of each hidden layer."""
    count = len(inputs)
    first, second = np.empty((count, WIDTH), np.float32), np.empty((count, WIDTH), np.float32)
    outputs, shifts = np.empty((count, OUTPUT_COUNT), np.float32), np.empty((count, 4), np.float32)
    new_logits, probabilities = np.empty(count, np.float32), np.empty(count, np.float32)
    _apply_layer(inputs, weights, first)
    _apply_layer(first, weights[LAYER_STARTS[1] :], second)
    _apply_layer(second, weights[LAYER_STARTS[2] :], outputs)
    for row in range(count):
        logit, class_row = logits[row] + outputs[row, 0], min2(classes[row], len(class_terms) - 1)
        for column in range(TERM_COUNT):
            logit += class_terms[class_row, column] * terms[row, column]
        calibrated = weights[CALIBRATION_START] + weights[CALIBRATION_START + 1] * logit
        odds = math.exp(max2(min2(calibrated, np.float32(MAX_LOGIT)), np.float32(-MAX_LOGIT)))
        new_logits[row], probabilities[row] = logit, odds / (1 + odds)
        for edge in range(4):
            shift = outputs[row, 1] * offsets[row, edge] + outputs[row, 2] * offsets[row, 4 + edge]
            shifts[row, edge] = shift + EDGE_UNIT * (outputs[row, 3 + edge] + class_terms[class_row, TERM_COUNT + edge])
    return probabilities, shifts, new_logits, first, second
