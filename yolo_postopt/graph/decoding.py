"""From the raw output of one view to padded candidates, as in `inference/decoding.py`."""

import math

import numpy as np
import torch
from torch import Tensor

from yolo_postopt.inference.decoding import MAX_CANDIDATE_COUNT, get_flip_permutation
from yolo_postopt.inference.plan import CandidateFilter
from yolo_postopt.ops.torch.padded import PADDING_SCORE, PaddedDetections, select_top_rows
from yolo_postopt.ops.torch.tensors import gather_vectors, to_tensor
from yolo_postopt.structures.image_transform import ImageTransform
from yolo_postopt.structures.model_spec import OutputSpec

_MAX_MAGNITUDE = 1e9  # of the values of one candidate together, so that no area overflows


def _mask_scores(scores: Tensor, min_score: float) -> Tensor:
    return torch.where(scores > min_score, scores, PADDING_SCORE)


def _gather_anchors(values: Tensor, anchors: Tensor) -> Tensor:
    """Return `(batch, count, channels)` of `(batch, channels, anchors)`, without transposing all of it."""
    indices = anchors.unsqueeze(1) + to_tensor(np.zeros((int(values.shape[1]), 1)), anchors)
    return values.gather(2, indices).transpose(1, 2)


def _drop_columns(rows: Tensor, count: int) -> Tensor:
    """Return `rows` without the `count` columns after the box."""
    return torch.cat([rows[:, :, :4], rows[:, :, 4 + count :]], 2) if rows.shape[2] > 4 + count else rows[:, :, :4]


def _select_raw(
    values: Tensor, class_count: int, options: CandidateFilter, is_static: bool
) -> tuple[PaddedDetections, Tensor]:
    """Return the scores and classes of the candidates, and for each its box followed by its extra values."""
    max_count = min(options.max_count or MAX_CANDIDATE_COUNT, MAX_CANDIDATE_COUNT)
    class_scores = values[:, 4 : 4 + class_count]
    top_scores = _mask_scores(class_scores.amax(1), options.min_score)
    anchors = select_top_rows(top_scores, is_static, max_count)
    selected = _gather_anchors(values, anchors)
    class_scores = selected[:, :, 4 : 4 + class_count]
    coordinates = _drop_columns(selected, class_count)
    scores, top_classes = top_scores.gather(1, anchors), class_scores.argmax(2)
    classes = top_classes
    if options.multi_label and class_count > 1:
        scores = _mask_scores(class_scores.flatten(1), options.min_score)
        rows = select_top_rows(scores, is_static, max_count)
        anchors = torch.div(rows, class_count, rounding_mode="trunc")
        scores, classes, top_classes = (
            scores.gather(1, rows),
            rows - anchors * class_count,
            top_classes.gather(1, anchors),
        )
        coordinates = gather_vectors(coordinates, anchors)
    return PaddedDetections(is_static, scores=scores, classes=classes, is_top_class=classes == top_classes), coordinates


def _map_points(points: Tensor, transform: ImageTransform) -> Tensor:
    """Map `(..., 2)` points from the view to the graph's input."""
    matrix = transform.to_image_matrix[:2]
    if np.array_equal(matrix, np.eye(2, 3)):
        return points
    points = points.flip(-1) if transform.quarter_turns % 2 else points
    return points * to_tensor(matrix[:, :2].sum(1), points) + to_tensor(matrix[:, 2], points)


def _map_aligned_boxes(low: Tensor, high: Tensor, transform: ImageTransform) -> Tensor:
    low, high = _map_points(low, transform), _map_points(high, transform)
    if transform.preserves_orientation:
        return torch.cat([low, high], 2)
    return torch.cat([torch.min(low, high), torch.max(low, high)], 2)


def _map_rotated_boxes(centers: Tensor, sizes: Tensor, angles: Tensor, transform: ImageTransform) -> Tensor:
    if not transform.preserves_orientation:
        signs = np.sign(transform.to_image_matrix[:2, :2])
        angles = angles * round(np.linalg.det(signs)) + math.atan2(signs[1, 0], signs[0, 0])
        angles = angles - (angles / math.pi + 0.25).floor() * math.pi
    return torch.cat([_map_points(centers, transform), sizes * to_tensor(transform.pixel_size, sizes), angles], 2)


def decode_view(
    values: Tensor, spec: OutputSpec, transform: ImageTransform, options: CandidateFilter, *, is_static: bool
) -> PaddedDetections:
    """Return the candidates that meet the filter's `min_score`, `multi_label` and `max_count`.

    For a segment model, they have the field `coefficients`.
    """
    if spec.is_nms_free:
        scores, classes = _mask_scores(values[:, :, 4], options.min_score), values[:, :, 5].long()
        detections = PaddedDetections(is_static, scores=scores, classes=classes, is_top_class=classes >= 0)
        coordinates = _drop_columns(values, 2)
    else:
        detections, coordinates = _select_raw(values, spec.class_count, options, is_static)
    is_finite = coordinates.abs().sum(2) < _MAX_MAGNITUDE
    detections, coordinates = detections.mask(is_finite), torch.where(is_finite.unsqueeze(2), coordinates, 0.0)
    first, second, extras = coordinates[:, :, :2], coordinates[:, :, 2:4], coordinates[:, :, 4:]
    if spec.task == "obb":
        return detections.replace(boxes=_map_rotated_boxes(first, second, extras, transform))
    low, high = (first, second) if spec.is_nms_free else (first - second / 2, first + second / 2)
    detections = detections.replace(boxes=_map_aligned_boxes(low, high, transform))
    if spec.keypoint_shape is not None:
        keypoints = extras.reshape(extras.shape[0], -1, *spec.keypoint_shape)
        keypoints = torch.cat([_map_points(keypoints[..., :2], transform), keypoints[..., 2:]], 3)
        detections.keypoints = keypoints[:, :, list(get_flip_permutation(spec))] if transform.flip else keypoints
    return detections.replace(coefficients=extras) if spec.task == "segment" else detections
