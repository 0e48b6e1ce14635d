"""The forward pass of the refiner's network."""

import math

import numpy as np

from yolo_postopt.ops.dispatch import implements
from yolo_postopt.ops.network import (
    CALIBRATION_START,
    EDGE_UNIT,
    LAYER_STARTS,
    MAX_LOGIT,
    MAX_SHIFT,
    OUTPUT_COUNT,
    WIDTH,
    run_network,
    shift_edges,
)
from yolo_postopt.ops.numba.matrices import multiply_row
from yolo_postopt.ops.refinement_features import TERM_COUNT
from yolo_postopt.utils.jit import helper, kernel, max2, min2


@implements(run_network)
def _run_network(
    inputs: np.ndarray,
    terms: np.ndarray,
    logits: np.ndarray,
    offsets: np.ndarray,
    classes: np.ndarray,
    weights: np.ndarray,
    class_terms: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    return run_layers(inputs, terms, logits, offsets, classes, weights, class_terms)[:2]


@implements(shift_edges)
def _shift_edges(boxes: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    return _add_shifts(boxes, shifts)


@kernel
def _add_shifts(boxes: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    result = np.empty(boxes.shape, np.float32)
    for row in range(len(boxes)):
        for edge in range(4):
            shift = max2(min2(shifts[row, edge], np.float32(MAX_SHIFT)), np.float32(-MAX_SHIFT))
            result[row, edge] = boxes[row, edge] + shift * (boxes[row, 2 + (edge & 1)] - boxes[row, edge & 1])
    return result


@helper
def _apply_layer(inputs: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Write a layer's output to `out`, with ReLU for a hidden layer. `weights` begins with its matrix and its bias."""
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
    """Return the probabilities, the shifts, the logits before calibration, and the output of each hidden layer."""
    count = len(inputs)
    first = np.empty((count, WIDTH), np.float32)
    second = np.empty((count, WIDTH), np.float32)
    outputs = np.empty((count, OUTPUT_COUNT), np.float32)
    shifts = np.empty((count, 4), np.float32)
    new_logits = np.empty(count, np.float32)
    probabilities = np.empty(count, np.float32)
    _apply_layer(inputs, weights, first)
    _apply_layer(first, weights[LAYER_STARTS[1] :], second)
    _apply_layer(second, weights[LAYER_STARTS[2] :], outputs)
    for row in range(count):
        logit = logits[row] + outputs[row, 0]
        class_row = min2(classes[row], len(class_terms) - 1)
        for column in range(TERM_COUNT):
            logit += class_terms[class_row, column] * terms[row, column]
        calibrated = weights[CALIBRATION_START] + weights[CALIBRATION_START + 1] * logit
        odds = math.exp(max2(min2(calibrated, np.float32(MAX_LOGIT)), np.float32(-MAX_LOGIT)))
        new_logits[row] = logit
        probabilities[row] = odds / (1 + odds)
        for edge in range(4):
            shift = outputs[row, 1] * offsets[row, edge] + outputs[row, 2] * offsets[row, 4 + edge]
            shifts[row, edge] = shift + EDGE_UNIT * (outputs[row, 3 + edge] + class_terms[class_row, TERM_COUNT + edge])
    return probabilities, shifts, new_logits, first, second
