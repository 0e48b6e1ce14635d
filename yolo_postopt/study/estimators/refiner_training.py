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
from yolo_postopt.evaluation.protocols.overlaps import MIN_MATCH_IOU
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.ops.network import CLASS_TERM_COUNT, WEIGHT_COUNT, Network
from yolo_postopt.ops.numba.network import run_layers
from yolo_postopt.ops.refinement_features import Features
from yolo_postopt.structures.detections import Detections
from yolo_postopt.study.estimators.base import sample_rows
from yolo_postopt.study.estimators.refiner_gradients import backpropagate, differentiate_loss

_IOU_MARGIN = 0.1  # a box this far below a match can still be moved onto its object
_UNCLIPPED_MARGIN = 1e6  # in pixels around the image: the bounds of a model that does not clip its boxes
_WARM_UP_FRACTION = 0.05
_MOMENTUM = 0.9
_SQUARE_MOMENTUM = 0.99


class Examples(NamedTuple):
    """Training examples, one row per box. The first six arrays are the fields of `Features`.

    Attributes:
        objects: An id of the object that the box overlaps most, or -1.
        overlaps: The overlap of the box with that object.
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
        """Return the examples at `rows`, which are indices or a mask."""
        rows = rows.nonzero()[0] if rows.dtype == np.bool_ else rows
        return Examples(*(column.take(rows, 0) for column in self))

    @staticmethod
    def concatenate(parts: Sequence["Examples"]) -> "Examples":
        return Examples(*map(np.concatenate, zip(*parts, strict=True)))


def _express_in_box_coordinates(
    detections: Detections, object_boxes: np.ndarray, capture: Capture
) -> tuple[np.ndarray, np.ndarray]:
    """Return `object_boxes` and the bounds of the image, in coordinates in which each detection is `(0, 0, 1, 1)`."""
    bounds = np.zeros((len(detections), 4), np.float32)
    bounds[:, 2:] = capture.candidates.image_sizes[detections.get_image_indices()]
    if not capture.model_spec.clips_boxes:
        bounds[:, :2] -= _UNCLIPPED_MARGIN
        bounds[:, 2:] += _UNCLIPPED_MARGIN
    corners = np.tile(detections.boxes[:, :2], 2)
    sides = np.tile(detections.boxes[:, 2:] - detections.boxes[:, :2], 2).clip(1e-3)
    return (object_boxes - corners) / sides, (bounds - corners) / sides


def create_examples(detections: Detections, features: Features, capture: Capture, first_image: int = 0) -> Examples:
    """Return the examples for the images of `capture`. Low-confidence boxes away from any object are subsampled."""
    ground_truth = capture.counted_ground_truth
    protocol = capture.protocol
    clipped = capture.clip(detections)
    images = detections.get_image_indices() + first_image
    widened_protocol = replace(protocol, match_iou=max(protocol.min_iou - _IOU_MARGIN, MIN_MATCH_IOU))
    pairs = widened_protocol.find_overlaps(clipped, ground_truth)

    # The pairs are assigned in ascending order of IoU, so each box keeps the object that it overlaps most.
    order = np.argsort(pairs.ious, kind="stable")
    rows, target_rows = (column[order] for column in pairs.list_pairs(clipped, ground_truth))
    objects = np.full(len(detections), -1)
    objects[rows] = (images[rows] << 32) + pairs.targets[order]
    overlaps = np.zeros(len(detections), np.float32)
    overlaps[rows] = pairs.ious[order]
    targets, bounds = np.zeros((2, len(detections), 4), np.float32)
    if not detections.is_rotated:
        targets[rows] = ground_truth.boxes[target_rows]
        targets, bounds = _express_in_box_coordinates(detections, targets, capture)

    is_sampled, rates = sample_rows(detections, images, is_required=objects >= 0)
    if capture.ignored_ground_truth is not None:
        matched_bits, _ = protocol.match_boxes(clipped, ground_truth, pairs)
        ignored_bits = protocol.find_ignored(clipped, capture.ignored_ground_truth, matched_bits)
        is_sampled &= (ignored_bits & 1) == 0
    examples = Examples(
        **features._asdict(),
        classes=detections.classes,
        images=images,
        weights=(1 / rates).astype(np.float32),
        objects=objects,
        overlaps=overlaps,
        targets=targets,
        bounds=bounds,
    )
    return examples.take(is_sampled)


def compute_class_weights(label_counts: np.ndarray) -> np.ndarray:
    """Return weights with a mean of 1 per label. mAP averages over classes, so a rare class's boxes count more."""
    weights = (label_counts + STATISTICS.class_weight_prior_count) ** -STATISTICS.refine_class_weight_power
    return (weights * label_counts.sum() / max(weights @ label_counts, 1e-9)).astype(np.float32)


class Parameters(NamedTuple):
    """The trainable parameters, as views of one `vector`.

    A class's coefficients are its row of `class_terms` plus `shared_terms`.
    """

    vector: np.ndarray
    weights: np.ndarray
    network: Network
    shared_terms: np.ndarray
    class_terms: np.ndarray

    @classmethod
    def create(cls, class_count: int, weights: np.ndarray | float = 0.0, terms: float = 0.0) -> "Parameters":
        """Return parameters with these network `weights`, and with `terms` as every shared and class term."""
        vector = np.full(WEIGHT_COUNT + (1 + class_count) * CLASS_TERM_COUNT, terms, np.float32)
        vector[:WEIGHT_COUNT] = weights
        term_table = vector[WEIGHT_COUNT:].reshape(-1, CLASS_TERM_COUNT)
        return cls(
            vector=vector,
            weights=vector[:WEIGHT_COUNT],
            network=Network.from_vector(vector),
            shared_terms=term_table[0],
            class_terms=term_table[1:],
        )


class Schedule(NamedTuple):
    """The settings of Adam. Each parameter has its own peak learning rate, and a ridge that pulls it to its center."""

    step_count: int
    batch_size: int
    rates: Parameters
    ridges: Parameters
    centers: Parameters


def compute_gradient(parameters: Parameters, batch: Examples, match_iou: float, *, moves_boxes: bool) -> Parameters:
    """Return the gradient of the loss on `batch`, in which the rows of an object are consecutive."""
    class_terms = parameters.class_terms + parameters.shared_terms
    _, shifts, logits, first_activations, second_activations = run_layers(
        batch.inputs, batch.terms, batch.logits, batch.offsets, batch.classes, parameters.weights, class_terms
    )
    constants = (
        STATISTICS.refine_localization_weight,
        STATISTICS.refine_duplicate_weight,
        STATISTICS.refine_box_weight,
        STATISTICS.refine_iou_smoothing,
    )
    logit_gradients, shift_gradients, calibration_gradient = differentiate_loss(
        logits,
        shifts,
        parameters.network.calibration,
        batch.weights,
        batch.objects,
        batch.overlaps,
        batch.targets,
        batch.bounds,
        match_iou,
        moves_boxes,
        constants,
    )
    gradient = Parameters.create(len(parameters.class_terms))
    gradient.network.calibration[:] = calibration_gradient
    backpropagate(
        logit_gradients,
        shift_gradients,
        (batch.inputs, first_activations, second_activations),
        batch.terms,
        batch.offsets,
        batch.classes,
        parameters.weights,
        gradient.weights,
        gradient.class_terms,
    )
    gradient.shared_terms[:] = gradient.class_terms.sum(axis=0)
    return gradient


def _split_batches(examples: Examples, batch_size: int, seed: int) -> list[Examples]:
    """Return random batches, each with all rows of its objects."""
    row_count = len(examples.objects)
    # A unit is all rows of one object, or a single row without an object.
    unit_ids = np.where(examples.objects >= 0, examples.objects, -1 - np.arange(row_count))
    distinct_ids, unit_indices = np.unique(unit_ids, return_inverse=True)
    keys = np.random.default_rng(seed).random(len(distinct_ids))[unit_indices]
    order = np.argsort(keys, kind="stable")
    batch_count = max(row_count // batch_size, 1)
    boundaries = keys[order].searchsorted(np.linspace(0, 1, batch_count + 1))
    return [examples.take(order[start:stop]) for start, stop in pairwise(boundaries)]


def _compute_rate_factor(step: int, step_count: int) -> float:
    """Return the factor of the peak learning rates at `step`, which counts from 1."""
    warm_up = min(step / step_count / _WARM_UP_FRACTION, 1)
    cosine_decay = (1 + math.cos(math.pi * (step - 1) / step_count)) / 2
    bias_correction = math.sqrt(1 - _SQUARE_MOMENTUM**step) / (1 - _MOMENTUM**step)
    return warm_up * cosine_decay * bias_correction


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
    batches = _split_batches(examples, schedule.batch_size, seed)
    vector = parameters.vector
    ridges = schedule.ridges.vector * np.float32(2 / len(batches))
    momentum, square_momentum = np.zeros((2, len(vector)), np.float32)
    for step in range(1, schedule.step_count + 1):
        batch = batches[step % len(batches)]
        gradient = compute_gradient(parameters, batch, match_iou, moves_boxes=moves_boxes).vector
        gradient += ridges * (vector - schedule.centers.vector)
        momentum += (1 - _MOMENTUM) * (gradient - momentum)
        square_momentum += (1 - _SQUARE_MOMENTUM) * (gradient * gradient - square_momentum)
        factor = _compute_rate_factor(step, schedule.step_count)
        vector -= factor * schedule.rates.vector * momentum / (np.sqrt(square_momentum) + 1e-6)
