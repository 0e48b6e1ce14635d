"""Fitting the refiner by Adam, for pretraining and for adaptation. It needs no torch, so its gradient is explicit.

The loss has four terms, summed over the examples:

- The cross-entropy of the score. Its target is what the box adds to the metrics under the network's own ranking: the
  fraction of mAP's IoU thresholds at which it is the first box on its object, mixed with that outcome at `match_iou`.
- For a duplicate, the cube of its score: it may rank second for mAP, but must stay below any useful threshold.
- For the first box on each object, a smooth count of the IoU thresholds that its corrected edges miss.
- The cross-entropy of the calibrated score for the outcome at `match_iou`. Only the calibration follows this gradient.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.protocols.overlaps import IOU_THRESHOLDS, MIN_MATCH_IOU
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.ops.numba.matrices import multiply_row
from yolo_postopt.ops.numba.network import (
    CLASS_TERM_COUNT,
    EDGE_UNIT,
    LAYER_STARTS,
    OUTPUT_COUNT,
    WEIGHT_COUNT,
    WIDTH,
    Network,
    run_layers,
)
from yolo_postopt.ops.numba.rescoring import compute_sigmoid
from yolo_postopt.ops.refinement_features import TERM_COUNT, Features
from yolo_postopt.structures.detections import Detections
from yolo_postopt.study.estimators.base import sample_rows
from yolo_postopt.utils.jit import helper, kernel

_IOU_MARGIN = 0.1  # a box this far below a match can still be moved onto its object
_WARM_UP_FRACTION, _MOMENTUM, _SQUARE_MOMENTUM = 0.05, 0.9, 0.99
_IOU_STEP = float(IOU_THRESHOLDS[1] - IOU_THRESHOLDS[0])


class Examples(NamedTuple):
    """One row per box. The first six arrays are those of `Features`.

    Attributes:
        objects: An id of the object that the box overlaps most, or -1.
        overlaps: That overlap.
        targets, bounds: The object's box and the image, in coordinates in which the box is `(0, 0, 1, 1)`.
    """

    inputs: np.ndarray
    terms: np.ndarray
    logits: np.ndarray
    offsets: np.ndarray
    scales: np.ndarray
    retained_scores: np.ndarray
    classes: np.ndarray
    images: np.ndarray
    weights: np.ndarray
    objects: np.ndarray
    overlaps: np.ndarray
    targets: np.ndarray
    bounds: np.ndarray

    def take(self, rows: np.ndarray) -> "Examples":
        """`rows` are indices or a mask."""
        rows = rows.nonzero()[0] if rows.dtype == np.bool_ else rows
        return Examples(*(column.take(rows, 0) for column in self))

    @staticmethod
    def concatenate(parts: Sequence["Examples"]) -> "Examples":
        return Examples(*map(np.concatenate, zip(*parts, strict=True)))


def create_examples(detections: Detections, features: Features, capture: Capture, first_image: int = 0) -> Examples:
    """Return the examples for the images of `capture`. Low-confidence boxes away from any object are subsampled."""
    ground_truth, protocol, clipped = capture.counted_ground_truth, capture.protocol, capture.clip(detections)
    widened = replace(protocol, match_iou=max(protocol.min_iou - _IOU_MARGIN, MIN_MATCH_IOU))
    pairs = widened.find_overlaps(clipped, ground_truth)
    order, images = np.argsort(pairs.ious, kind="stable"), detections.get_image_indices()
    rows, target_rows = (column[order] for column in pairs.list_pairs(clipped, ground_truth))
    objects, overlaps = np.full(len(detections), -1), np.zeros(len(detections), np.float32)
    objects[rows], overlaps[rows] = (images[rows] + first_image << 32) + pairs.targets[order], pairs.ious[order]

    targets, bounds = np.zeros((2, len(detections), 4), np.float32)
    if not detections.is_rotated:
        origins = np.tile(detections.boxes[:, :2], 2)
        sides = np.tile(detections.boxes[:, 2:] - detections.boxes[:, :2], 2).clip(1e-3)
        targets[rows], bounds[:, 2:] = ground_truth.boxes[target_rows], capture.candidates.image_sizes[images]
        bounds += np.array([-1e6, -1e6, 1e6, 1e6], np.float32) * (not capture.model_spec.clips_boxes)
        targets, bounds = (targets - origins) / sides, (bounds - origins) / sides

    sampled, rates = sample_rows(detections, images + first_image, objects >= 0)
    if capture.ignored_ground_truth is not None:
        matched_bits = protocol.match_boxes(clipped, ground_truth, pairs)[0]
        sampled &= protocol.find_ignored(clipped, capture.ignored_ground_truth, matched_bits) & 1 == 0
    weights = (1 / rates).astype(np.float32)
    examples = Examples(
        *features, detections.classes, images + first_image, weights, objects, overlaps, targets, bounds
    )
    return examples.take(sampled.nonzero()[0])


def compute_class_weights(label_counts: np.ndarray) -> np.ndarray:
    """Return weights with a mean of 1 per label. mAP averages over classes, so a rare class's boxes count more."""
    weights = (label_counts + STATISTICS.class_weight_prior_count) ** -STATISTICS.refine_class_weight_power
    return (weights * label_counts.sum() / max(weights @ label_counts, 1e-9)).astype(np.float32)


class Parameters(NamedTuple):
    """Views of one `vector`. A class's coefficients are its row of `class_terms` plus `shared_terms`."""

    vector: np.ndarray
    weights: np.ndarray
    network: Network
    shared_terms: np.ndarray
    class_terms: np.ndarray

    @classmethod
    def create(cls, class_count: int, weights: np.ndarray | float = 0.0, terms: float = 0.0) -> "Parameters":
        vector = np.full(WEIGHT_COUNT + (1 + class_count) * CLASS_TERM_COUNT, terms, np.float32)
        vector[:WEIGHT_COUNT], table = weights, vector[WEIGHT_COUNT:].reshape(-1, CLASS_TERM_COUNT)
        return cls(vector, vector[:WEIGHT_COUNT], Network.from_vector(vector), table[0], table[1:])


class Schedule(NamedTuple):
    """Each parameter has its own peak learning rate, and its own `ridge` that pulls it toward `centers`."""

    step_count: int
    batch_size: int
    rates: Parameters
    ridges: Parameters
    centers: Parameters


@helper
def _count_thresholds(iou: float) -> int:
    return min(max(int((iou - IOU_THRESHOLDS[0]) / _IOU_STEP + 1), 0), len(IOU_THRESHOLDS))


@helper
def _measure_moved_box(row: int, shifts: np.ndarray, targets: np.ndarray, bounds: np.ndarray, out: np.ndarray) -> float:
    """Return the IoU of the moved and clipped box with its target, and write its derivative by each edge to `out`."""
    left, top = max(shifts[row, 0] + 0.0, bounds[row, 0]), max(shifts[row, 1] + 0.0, bounds[row, 1])
    right, bottom = min(shifts[row, 2] + 1.0, bounds[row, 2]), min(shifts[row, 3] + 1.0, bounds[row, 3])
    edges, sides = (left, top, right, bottom), (right - left, bottom - top)
    common_sides = (
        min(right, targets[row, 2]) - max(left, targets[row, 0]),
        min(bottom, targets[row, 3]) - max(top, targets[row, 1]),
    )
    if min(common_sides) <= 0:
        return 0.0
    intersection = common_sides[0] * common_sides[1]
    target_area = (targets[row, 2] - targets[row, 0]) * (targets[row, 3] - targets[row, 1])
    union = sides[0] * sides[1] + target_area - intersection
    for edge in range(4):
        sign, other_axis = 1.0 if edge >= 2 else -1.0, 1 - (edge & 1)
        growth = common_sides[other_axis] * ((targets[row, edge] - edges[edge]) * sign > 0)
        derivative = sign * (growth * (union + intersection) - intersection * sides[other_axis]) / union**2
        out[row, edge] = derivative * (edges[edge] != bounds[row, edge])
    return intersection / union


@kernel
def _differentiate_loss(
    logits: np.ndarray,
    shifts: np.ndarray,
    calibration: np.ndarray,
    weights: np.ndarray,
    objects: np.ndarray,
    overlaps: np.ndarray,
    targets: np.ndarray,
    bounds: np.ndarray,
    match_iou: float,
    moves_boxes: bool,
    constants: tuple[float, float, float, float],
) -> tuple[np.ndarray, np.ndarray, tuple[float, float]]:
    """Return the gradients of `logits`, `shifts` and `calibration`. The rows of an object are consecutive."""
    logit_gradients, shift_gradients = np.empty(len(logits), np.float32), np.zeros((len(logits), 4), np.float32)
    localization_weight, duplicate_weight, box_weight, smoothing = constants
    ious, first_row, intercept_gradient, slope_gradient = np.empty(len(logits)), 0, 0.0, 0.0
    for row in range(len(logits)):
        is_moved = moves_boxes and objects[row] >= 0
        ious[row] = _measure_moved_box(row, shifts, targets, bounds, shift_gradients) if is_moved else overlaps[row]
    for row in range(len(logits)):
        first_row = first_row if objects[row] == objects[first_row] else row
        iou, better_iou, other = ious[row], 0.0, first_row
        while objects[row] >= 0 and other < len(logits) and objects[other] == objects[row]:
            better_iou = max(better_iou, ious[other] * (logits[other] > logits[row]))
            other += 1
        is_match = better_iou < match_iou <= iou
        matched_fraction = max(_count_thresholds(iou) - _count_thresholds(better_iou), 0) / len(IOU_THRESHOLDS)
        target = localization_weight * matched_fraction + (1 - localization_weight) * is_match
        probability, is_duplicate = compute_sigmoid(logits[row]), min(iou, better_iou) >= match_iou
        penalty = duplicate_weight * is_duplicate * probability**3 * (1 - probability)
        logit_gradients[row] = weights[row] * (probability - target + penalty)
        residual = weights[row] * (compute_sigmoid(calibration[0] + calibration[1] * logits[row]) - is_match)
        intercept_gradient, slope_gradient = intercept_gradient + residual, slope_gradient + residual * logits[row]
        # The derivative of the matched fraction by the IoU, with each threshold smoothed.
        low, high = IOU_THRESHOLDS[0] - _IOU_STEP / 2, IOU_THRESHOLDS[-1] + _IOU_STEP / 2
        slope = (compute_sigmoid((iou - low) / smoothing) - compute_sigmoid((iou - high) / smoothing)) / (high - low)
        for edge in range(4):
            shift_gradients[row, edge] *= -box_weight * weights[row] * slope * is_match
    return logit_gradients, shift_gradients, (intercept_gradient, slope_gradient)


@helper
def _differentiate_layer(inputs: np.ndarray, errors: np.ndarray, out: np.ndarray) -> None:
    """Write the gradient of a layer's matrix to the front of `out`, and add that of its bias after it."""
    width = errors.shape[1]
    for index in range(inputs.shape[1]):
        if width == WIDTH:
            multiply_row(out[index * width :], inputs[:, index], errors, WIDTH)
        else:
            multiply_row(out[index * width :], inputs[:, index], errors, OUTPUT_COUNT)
    for row in range(len(errors)):
        for column in range(np.uint64(width)):
            out[np.uint64(inputs.shape[1] * width) + column] += errors[row, column]


@helper
def _propagate_errors(errors: np.ndarray, transposed_matrix: np.ndarray, activations: np.ndarray) -> None:
    """Replace the `activations` of a hidden layer with its errors, from the `errors` of the next layer."""
    for row in range(len(errors)):
        products = transposed_matrix[-1]
        multiply_row(products, errors[row], transposed_matrix, WIDTH)
        for column in range(WIDTH):
            activations[row, column] = products[column] if activations[row, column] > 0 else np.float32(0)


@kernel
def _backpropagate(
    logit_gradients: np.ndarray,
    shift_gradients: np.ndarray,
    activations: tuple[np.ndarray, np.ndarray, np.ndarray],
    terms: np.ndarray,
    offsets: np.ndarray,
    classes: np.ndarray,
    weights: np.ndarray,
    gradient: np.ndarray,
    class_gradients: np.ndarray,
) -> None:
    """Add to the last two arguments. `activations` are the input of each layer, and the hidden ones are overwritten."""
    errors = np.zeros((len(classes), OUTPUT_COUNT), np.float32)
    transposed = np.empty((WIDTH + 1, WIDTH), np.float32)  # the last row is a buffer
    for row in range(len(classes)):
        errors[row, 0] = logit_gradients[row]
        for column in range(TERM_COUNT):
            class_gradients[classes[row], column] += terms[row, column] * logit_gradients[row]
        for edge in range(4):
            errors[row, 1] += shift_gradients[row, edge] * offsets[row, edge]
            errors[row, 2] += shift_gradients[row, edge] * offsets[row, 4 + edge]
            errors[row, 3 + edge] = shift_gradients[row, edge] * EDGE_UNIT
            class_gradients[classes[row], TERM_COUNT + edge] += errors[row, 3 + edge]
    for layer in range(2, -1, -1):
        _differentiate_layer(activations[layer], errors, gradient[LAYER_STARTS[layer] :])
        if layer:
            for index in range(WIDTH):
                for column in range(errors.shape[1]):
                    transposed[column, index] = weights[LAYER_STARTS[layer] + index * errors.shape[1] + column]
            _propagate_errors(errors, transposed, activations[layer])
            errors = activations[layer]


def compute_gradient(parameters: Parameters, batch: Examples, match_iou: float, moves_boxes: bool) -> Parameters:
    """Return the gradient of the loss on `batch`, in which the rows of an object are consecutive."""
    network, gradient = parameters.network, Parameters.create(len(parameters.class_terms))
    _, shifts, logits, first, second = run_layers(
        batch.inputs, batch.terms, batch.logits, batch.offsets, batch.classes, parameters.weights,
        parameters.class_terms + parameters.shared_terms,
    )  # fmt: skip
    constants = (
        STATISTICS.refine_localization_weight, STATISTICS.refine_duplicate_weight, STATISTICS.refine_box_weight,
        STATISTICS.refine_iou_smoothing,
    )  # fmt: skip
    logit_gradients, shift_gradients, gradient.network.calibration[:] = _differentiate_loss(
        logits, shifts, network.calibration, batch.weights, batch.objects, batch.overlaps, batch.targets, batch.bounds,
        match_iou, moves_boxes, constants,
    )  # fmt: skip
    _backpropagate(
        logit_gradients, shift_gradients, (batch.inputs, first, second), batch.terms, batch.offsets, batch.classes,
        parameters.weights, gradient.weights, gradient.class_terms,
    )  # fmt: skip
    gradient.shared_terms[:] = gradient.class_terms.sum(axis=0)
    return gradient


def _split_batches(examples: Examples, batch_size: int, seed: int) -> list[Examples]:
    """Return random batches, each with all rows of its objects."""
    row_count = len(examples.objects)
    units = np.unique(np.where(examples.objects >= 0, examples.objects, -1 - np.arange(row_count)), return_inverse=True)
    keys = np.random.default_rng(seed).random(len(units[0]))[units[1]]
    order = np.argsort(keys, kind="stable")
    boundaries = keys[order].searchsorted(np.linspace(0, 1, max(row_count // batch_size, 1) + 1))
    return [examples.take(order[start:stop]) for start, stop in pairwise(boundaries)]


def train_refiner(
    parameters: Parameters,
    examples: Examples,
    schedule: Schedule,
    match_iou: float,
    *,
    moves_boxes: bool,
    seed: int = 0,
) -> None:
    """Update `parameters` in place. The inputs of `examples` are standardized."""
    batches, vector = _split_batches(examples, schedule.batch_size, seed), parameters.vector
    ridges, step_count = schedule.ridges.vector * np.float32(2 / len(batches)), schedule.step_count
    momentum, square_momentum = np.zeros((2, len(vector)), np.float32)
    for step in range(1, step_count + 1):
        gradient = compute_gradient(parameters, batches[step % len(batches)], match_iou, moves_boxes).vector
        gradient += ridges * (vector - schedule.centers.vector)
        momentum += (1 - _MOMENTUM) * (gradient - momentum)
        square_momentum += (1 - _SQUARE_MOMENTUM) * (gradient * gradient - square_momentum)
        factor = min(step / step_count / _WARM_UP_FRACTION, 1) * (1 + math.cos(math.pi * (step - 1) / step_count)) / 2
        factor *= math.sqrt(1 - _SQUARE_MOMENTUM**step) / (1 - _MOMENTUM**step)
        vector -= factor * schedule.rates.vector * momentum / (np.sqrt(square_momentum) + 1e-6)
