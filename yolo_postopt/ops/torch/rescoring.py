"""Rescoring. docs/reference/steps.md defines each feature."""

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
    ious, votes = compute_class_overlaps(detections, voters), compute_votes(voters, view_weights).unsqueeze(2)
    origins = voters.take(detections.index)
    prior = origins.scores.relu() / 10 + 1e-9
    is_member = {level: (ious > level / 100).float() for level in (50, 70, 85)}
    supports = {level: (mask @ votes).flatten(1) for level, mask in is_member.items()}
    features = {f"support_{level}": ((prior + support) / prior / 10).log() for level, support in supports.items()}
    features["agreement"] = (prior / 2 + ((is_member[50] * ious) @ votes).flatten(1)) / (prior + supports[50])
    if len(view_weights) > 1:
        maxima = compute_view_maxima(is_member[50], voters, len(view_weights))
        mean = (maxima * to_tensor(view_weights, maxima)).sum(2)
        features["sources"] = (torch.max(mean, prior) / torch.max(maxima.amax(2), prior)).log()
    boxes, origin_boxes = (item.boxes.reshape(-1, 1, 4 + item.is_rotated) for item in (detections, origins))
    steadiness = compute_overlaps(boxes, origin_boxes, detections.is_rotated).reshape(prior.shape[0], -1)
    is_unmoved = (detections.boxes - origins.boxes).abs().sum(2) == 0
    return features | {"steadiness": torch.where(is_unmoved, 1.0, steadiness)}


def _compute_crowding(detections: PaddedDetections, scores: Tensor) -> Features:
    """Return the features that compare a box with the higher-scoring boxes, which are the columns."""
    ranks, other_scores = -rank_rows(scores), detections.scores.unsqueeze(1)
    boxes = detections.boxes * detections.is_valid.float().unsqueeze(2)
    ious = compute_overlaps(boxes, boxes, detections.is_rotated) * order_pairs(ranks, ranks).float()
    class_ious = ious * match_pairs(detections.classes, detections.classes).float()
    crowding_ious = class_ious * (class_ious > 0.2).float()
    crowding, rival = crowding_ious.amax(2), (((ious - class_ious) > 0.5).float() * other_scores).amax(2)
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


def _compute_sizes(detections: PaddedDetections, reference: int) -> Tensor:
    """Return `(batch, rows, 3)`: the features `width`, `height` and `aspect`."""
    sides = measure_sides(detections)
    aspects = (sides[:, :, :1].clamp(min=1.0) / sides[:, :, 1:].clamp(min=1.0)).log().abs()
    return torch.cat([((sides / reference).clamp(1e-3, 1.0) / REFERENCE_SIZE).log(), aspects], 2)


def _clamp_sizes(sizes: Tensor, ranges: Tensor, scores: Tensor, features: Features) -> tuple[Tensor, Tensor]:
    """As the Numba back end's `clamp_sizes`: return the clamped sizes, and each box's minimum new score."""
    low, high, scale = ranges[:, :, :, 0], ranges[:, :, :, 1], (sizes[:, :, 0] + sizes[:, :, 1]) / 2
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
    sizes, min_scores = _compute_sizes(detections, model.size_frame.reference), scores * 0
    if model.size_ranges is not None:
        ranges = look_up(detections.classes, model.size_ranges.clip(-1e3, 1e3))
        sizes, min_scores = _clamp_sizes(sizes, ranges, detections.scores, features)
    (width, height, aspect), logits = sizes.unbind(2), (scores / (1 - scores)).log()
    features |= {
        "bias": scores * 0 + 1, "score": logits, "sure": logits.relu(), "width": width, "height": height,
        "aspect": aspect, "width_squared": width * width, "height_squared": height * height,
        "width_height": width * height,
    }  # fmt: skip
    coefficients = model.coefficients[:, list(map(FEATURES.index, features))]
    terms = torch.stack(list(features.values()), 2) * look_up(detections.classes, coefficients)
    probabilities = terms.sum(2).sigmoid()
    probabilities = torch.max(torch.max(probabilities, DEFAULT_MIN_SCORE + probabilities / 2), min_scores)
    return detections.replace_scores(torch.min(probabilities, detections.scores * model.max_lift))
