"""From the raw output of one view to padded candidates, in tensor operations that a graph can hold."""

import math

import numpy as np
import torch
from torch import Tensor

from yolo_postopt.inference.decoding import MAX_CANDIDATE_COUNT, get_flip_permutation
from yolo_postopt.ops.torch.padded import PADDING_SCORE, PaddedDetections, select_top_rows
from yolo_postopt.ops.torch.tensors import gather_vectors, to_tensor
from yolo_postopt.structures.candidates import CandidateFilter
from yolo_postopt.structures.image_transform import ImageTransform
from yolo_postopt.structures.model_spec import OutputSpec

_MAX_MAGNITUDE = 1e9  # of the values of one candidate together, so that no area overflows


def _mask_scores(scores: Tensor, min_score: float) -> Tensor:
    return torch.where(scores > min_score, scores, PADDING_SCORE)


def _gather_anchors(values: Tensor, anchors: Tensor) -> Tensor:
    """Return these `anchors` of `(batch, channels, anchors)` values as `(batch, count, channels)`.

    Only the selected values are transposed.
    """
    indices = anchors.unsqueeze(1) + to_tensor(np.zeros((int(values.shape[1]), 1)), anchors)
    return values.gather(2, indices).transpose(1, 2)


def _drop_columns(rows: Tensor, count: int) -> Tensor:
    """Return `rows` without the `count` columns after the box."""
    if rows.shape[2] > 4 + count:
        return torch.cat([rows[:, :, :4], rows[:, :, 4 + count :]], 2)
    return rows[:, :, :4]


def _select_raw_candidates(
    values: Tensor, class_count: int, candidate_filter: CandidateFilter, is_static: bool
) -> tuple[PaddedDetections, Tensor]:
    """Return the scores and classes of a raw output's candidates, and for each its box followed by its extra values."""
    max_count = min(candidate_filter.max_count or MAX_CANDIDATE_COUNT, MAX_CANDIDATE_COUNT)
    top_scores = _mask_scores(values[:, 4 : 4 + class_count].amax(1), candidate_filter.min_score)
    anchors = select_top_rows(top_scores, is_static, max_count)
    selected = _gather_anchors(values, anchors)
    class_scores = selected[:, :, 4 : 4 + class_count]
    coordinates = _drop_columns(selected, class_count)
    scores = top_scores.gather(1, anchors)
    top_classes = class_scores.argmax(2)
    classes = top_classes
    if candidate_filter.multi_label and class_count > 1:
        pair_scores = _mask_scores(class_scores.flatten(1), candidate_filter.min_score)  # per anchor and class
        pairs = select_top_rows(pair_scores, is_static, max_count)
        rows = torch.div(pairs, class_count, rounding_mode="trunc")
        scores = pair_scores.gather(1, pairs)
        classes = pairs - rows * class_count
        top_classes = top_classes.gather(1, rows)
        coordinates = gather_vectors(coordinates, rows)
    detections = PaddedDetections(is_static, scores=scores, classes=classes, is_top_class=classes == top_classes)
    return detections, coordinates


def _select_nms_free_candidates(values: Tensor, min_score: float, is_static: bool) -> tuple[PaddedDetections, Tensor]:
    """Return the scores and classes of an NMS-free output's rows, and for each its box followed by its extra values."""
    scores = _mask_scores(values[:, :, 4], min_score)
    classes = values[:, :, 5].long()
    detections = PaddedDetections(is_static, scores=scores, classes=classes, is_top_class=classes >= 0)
    return detections, _drop_columns(values, 2)


def _map_points(points: Tensor, transform: ImageTransform) -> Tensor:
    """Map `(..., 2)` points from the view to the graph's input."""
    matrix = transform.to_image_matrix[:2]
    if np.array_equal(matrix, np.eye(2, 3)):
        return points
    if transform.quarter_turns % 2:
        points = points.flip(-1)
    return points * to_tensor(matrix[:, :2].sum(1), points) + to_tensor(matrix[:, 2], points)


def _map_aligned_boxes(low: Tensor, high: Tensor, transform: ImageTransform) -> Tensor:
    """Return the `xyxy` boxes in the graph's input for their top-left and bottom-right corners in the view."""
    low = _map_points(low, transform)
    high = _map_points(high, transform)
    if transform.preserves_orientation:
        return torch.cat([low, high], 2)
    return torch.cat([torch.min(low, high), torch.max(low, high)], 2)


def _map_rotated_boxes(centers: Tensor, sizes: Tensor, angles: Tensor, transform: ImageTransform) -> Tensor:
    """Return the `xywhr` boxes in the graph's input for their centers, sizes and angles in the view."""
    if not transform.preserves_orientation:
        signs = np.sign(transform.to_image_matrix[:2, :2])
        angles = angles * round(np.linalg.det(signs)) + math.atan2(signs[1, 0], signs[0, 0])
        angles = angles - (angles / math.pi + 0.25).floor() * math.pi
    return torch.cat([_map_points(centers, transform), sizes * to_tensor(transform.pixel_size, sizes), angles], 2)


def _map_keypoints(extras: Tensor, spec: OutputSpec, transform: ImageTransform) -> Tensor:
    """Return the `(batch, rows, *keypoint_shape)` keypoints in the graph's input for the extra values of a view."""
    assert spec.keypoint_shape is not None
    keypoints = extras.reshape(extras.shape[0], -1, *spec.keypoint_shape)
    keypoints = torch.cat([_map_points(keypoints[..., :2], transform), keypoints[..., 2:]], 3)
    if transform.flip:
        return keypoints[:, :, list(get_flip_permutation(spec))]
    return keypoints


def decode_view(
    values: Tensor, spec: OutputSpec, transform: ImageTransform, candidate_filter: CandidateFilter, *, is_static: bool
) -> PaddedDetections:
    """Return the candidates that meet the filter's `min_score`, `multi_label` and `max_count`.

    For a segment model, they have the field `coefficients`.
    """
    if spec.is_nms_free:
        detections, coordinates = _select_nms_free_candidates(values, candidate_filter.min_score, is_static)
    else:
        detections, coordinates = _select_raw_candidates(values, spec.class_count, candidate_filter, is_static)
    is_finite = coordinates.abs().sum(2) < _MAX_MAGNITUDE
    detections = detections.mask(is_finite)
    coordinates = torch.where(is_finite.unsqueeze(2), coordinates, 0.0)

    # The two pairs are the corners of an aligned NMS-free box, and the center and the size of any other box.
    first_pair = coordinates[:, :, :2]
    second_pair = coordinates[:, :, 2:4]
    extras = coordinates[:, :, 4:]
    if spec.task == "obb":
        return detections.replace(boxes=_map_rotated_boxes(first_pair, second_pair, extras, transform))
    if spec.is_nms_free:
        boxes = _map_aligned_boxes(first_pair, second_pair, transform)
    else:
        boxes = _map_aligned_boxes(first_pair - second_pair / 2, first_pair + second_pair / 2, transform)
    detections = detections.replace(boxes=boxes)
    if spec.keypoint_shape is not None:
        detections = detections.replace(keypoints=_map_keypoints(extras, spec, transform))
    if spec.task == "segment":
        detections = detections.replace(coefficients=extras)
    return detections
