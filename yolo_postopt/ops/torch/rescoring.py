"""The features of `rescore`, and the logistic model over them. docs/reference/steps.md defines each feature."""

import numpy as np
import torch
from torch import Tensor

from yolo_postopt.ops.dispatch import implements, look_up
from yolo_postopt.ops.rescoring import (
    FEATURES,
    REFERENCE_SIZE,
    TRANSITION_WIDTH,
    RescoringModel,
    apply_rescoring_model,
    compute_retained_scores,
)
from yolo_postopt.ops.torch.overlap import compute_overlaps, match_pairs, order_pairs
from yolo_postopt.ops.torch.padded import PaddedCandidates, PaddedDetections
from yolo_postopt.ops.torch.tensors import rank_rows, to_tensor
from yolo_postopt.ops.torch.voting import compute_class_overlaps, compute_view_maxima, compute_votes
from yolo_postopt.structures.model_spec import DEFAULT_CONF, DEFAULT_MIN_SCORE

Features = dict[str, Tensor]


def _compute_support(detections: PaddedDetections, voters: PaddedDetections, view_weights: np.ndarray) -> Features:
    """Return the features that compare a box with the candidates."""
    ious = compute_class_overlaps(detections, voters)
    votes = compute_votes(voters, view_weights).unsqueeze(2)
    own_candidates = voters.take(detections.index)
    smoothing = own_candidates.scores.relu() / 10 + 1e-9  # keeps the logarithms finite without neighbors
    is_member = {level: (ious > level / 100).float() for level in (50, 70, 85)}
    supports = {level: (mask @ votes).flatten(1) for level, mask in is_member.items()}
    features = {
        f"support_{level}": ((smoothing + support) / smoothing / 10).log() for level, support in supports.items()
    }
    features["agreement"] = (smoothing / 2 + ((is_member[50] * ious) @ votes).flatten(1)) / (smoothing + supports[50])
    if len(view_weights) > 1:
        maxima = compute_view_maxima(is_member[50], voters, len(view_weights))
        mean = (maxima * to_tensor(view_weights, maxima)).sum(2)
        features["sources"] = (torch.max(mean, smoothing) / torch.max(maxima.amax(2), smoothing)).log()
    column_count = 5 if detections.is_rotated else 4
    boxes = detections.boxes.reshape(-1, 1, column_count)
    unmoved_boxes = own_candidates.boxes.reshape(-1, 1, column_count)
    steadiness = compute_overlaps(boxes, unmoved_boxes, detections.is_rotated).reshape(smoothing.shape[0], -1)
    is_unmoved = (detections.boxes - own_candidates.boxes).abs().sum(2) == 0
    return features | {"steadiness": torch.where(is_unmoved, 1.0, steadiness)}


def _compute_crowding(detections: PaddedDetections, scores: Tensor) -> Features:
    """Return the features that compare a box with the higher-scoring boxes, which are the columns."""
    ranks = -rank_rows(scores)
    other_scores = detections.scores.unsqueeze(1)
    boxes = detections.boxes * detections.is_valid.float().unsqueeze(2)
    ious = compute_overlaps(boxes, boxes, detections.is_rotated) * order_pairs(ranks, ranks).float()
    class_ious = ious * match_pairs(detections.classes, detections.classes).float()
    crowding_ious = class_ious * (class_ious > 0.2).float()
    crowding = crowding_ious.amax(2)
    rival = (((ious - class_ious) > 0.5).float() * other_scores).amax(2)
    return {
        "crowding": (crowding - 0.2).relu(),
        "crowding_50": (crowding - 0.5).relu(),
        "crowding_70": (crowding - 0.7).relu(),
        "shadow": (crowding_ious * other_scores).amax(2),
        "rival": (torch.max(rival, scores) / scores).log(),
    }


def measure_sides(detections: PaddedDetections) -> Tensor:
    """Return `(batch, rows, 2)` widths and heights. The longer side of an oriented box is its width."""
    first, second, third, fourth = detections.boxes.unbind(2)[:4]
    if detections.is_rotated:
        return torch.stack([torch.max(third, fourth), torch.min(third, fourth)], 2)
    return torch.stack([third - first, fourth - second], 2)


def _compute_sizes(detections: PaddedDetections, frame_side: int) -> Tensor:
    """Return `(batch, rows, 3)`: the features `width`, `height` and `aspect`."""
    sides = measure_sides(detections)
    aspects = (sides[:, :, :1].clamp(min=1.0) / sides[:, :, 1:].clamp(min=1.0)).log().abs()
    return torch.cat([((sides / frame_side).clamp(1e-3, 1.0) / REFERENCE_SIZE).log(), aspects], 2)


def _clamp_sizes(sizes: Tensor, ranges: Tensor, scores: Tensor, features: Features) -> tuple[Tensor, Tensor]:
    """Return `sizes` clamped to each box's `ranges`, and each box's minimum new score.

    That is 0, except for a high-confidence box outside the range of `scale` that overlaps no higher-scoring box.
    """
    low, high = ranges[:, :, :, 0], ranges[:, :, :, 1]
    scale = (sizes[:, :, 0] + sizes[:, :, 1]) / 2
    distance = torch.max(low[:, :, 3] - scale, scale - high[:, :, 3])
    is_retained = (scores > DEFAULT_CONF) & (features["crowding_50"] + features["rival"] == 0)
    retained = compute_retained_scores(scores)
    min_scores = retained * (distance / TRANSITION_WIDTH).clamp(0.0, 1.0) * is_retained.float()
    return torch.min(torch.max(sizes, low[:, :, :3]), high[:, :, :3]), min_scores


@implements(apply_rescoring_model)
def _apply_rescoring_model(
    detections: PaddedDetections, candidates: PaddedCandidates, model: RescoringModel
) -> PaddedDetections:
    scores = detections.scores.clamp(1e-6, 1 - 1e-6)
    features = _compute_support(detections, candidates.detections, model.view_weights)  # type: ignore[arg-type]
    features |= _compute_crowding(detections, scores)
    sizes = _compute_sizes(detections, model.size_frame.reference)
    min_scores = scores * 0
    if model.size_ranges is not None:
        ranges = look_up(detections.classes, model.size_ranges.clip(-1e3, 1e3))
        sizes, min_scores = _clamp_sizes(sizes, ranges, detections.scores, features)
    width, height, aspect = sizes.unbind(2)
    logits = (scores / (1 - scores)).log()
    features |= {
        "bias": scores * 0 + 1,
        "score": logits,
        "sure": logits.relu(),
        "width": width,
        "height": height,
        "aspect": aspect,
        "width_squared": width * width,
        "height_squared": height * height,
        "width_height": width * height,
    }
    coefficients = model.coefficients[:, list(map(FEATURES.index, features))]
    terms = torch.stack(list(features.values()), 2) * look_up(detections.classes, coefficients)
    probabilities = terms.sum(2).sigmoid()
    probabilities = torch.max(torch.max(probabilities, DEFAULT_MIN_SCORE + probabilities / 2), min_scores)
    return detections.replace_scores(torch.min(probabilities, detections.scores * model.max_lift))
