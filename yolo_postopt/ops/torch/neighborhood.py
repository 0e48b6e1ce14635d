"""The sums and maxima over a box's neighbors, from which `ops/refinement_features.py` computes its features."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolo_postopt.ops.dispatch import implements, look_up
from yolo_postopt.ops.refinement_features import (
    AGREEMENT_MARGIN,
    MAX_ROTATED_IOU,
    MIN_NEIGHBOR_IOU,
    MIN_SIDE,
    Features,
    Neighborhood,
    compute_features,
    measure_features,
)
from yolo_postopt.ops.torch.overlap import compute_bounding_boxes, compute_overlaps, match_pairs, order_pairs
from yolo_postopt.ops.torch.padded import PaddedCandidates, PaddedDetections
from yolo_postopt.ops.torch.rescoring import measure_sides
from yolo_postopt.ops.torch.tensors import rank_rows, to_tensor
from yolo_postopt.structures.model_spec import SizeFrame

Values = dict[str, Any]


def _get_aligned_boxes(detections: PaddedDetections) -> Tensor:
    return compute_bounding_boxes(detections.boxes) if detections.is_rotated else detections.boxes


def _measure_agreement(closeness: Tensor, voters: PaddedDetections, view_weights: np.ndarray) -> Tensor:
    """Return each box's agreement, from this power of its `closeness` to each voter."""
    view_indices = view_weights.nonzero()[0].tolist()
    if len(view_indices) == 1:
        return closeness[:, :, 0] * 0 + 1
    scores = (voters.scores.relu() * (voters.view_index == view_index).float() for view_index in view_indices)
    best_scores = torch.stack([(closeness * values.unsqueeze(1)).amax(2) for values in scores], 2)
    mean_scores = (best_scores * to_tensor(view_weights[view_indices], best_scores)).sum(2)
    return (mean_scores + AGREEMENT_MARGIN) / (best_scores.amax(2) + AGREEMENT_MARGIN)


def _compare_with_candidates(
    detections: PaddedDetections, voters: PaddedDetections, view_weights: np.ndarray
) -> Values:
    """Return the fields of `Neighborhood` that compare each box with the candidates."""
    scores = voters.scores.relu()
    weights = look_up(voters.view_index, view_weights) * voters.is_valid.float()
    votes = scores * weights
    is_same_class = match_pairs(detections.classes.float(), voters.classes.float()).float()
    log_sides = measure_sides(voters).clamp(min=MIN_SIDE).log()
    squares = (votes * scores).unsqueeze(2)
    class_sums = is_same_class @ torch.cat([votes.unsqueeze(2), squares, squares * log_sides], 2)
    names = "class_sum", "class_weight", "class_log_width", "class_log_height"
    values = dict(zip(names, class_sums.unbind(2), strict=True))

    ious = compute_overlaps(detections.boxes, voters.boxes, detections.is_rotated) * is_same_class
    max_iou = MAX_ROTATED_IOU if detections.is_rotated else 1.0
    powers = {1: ((ious - MIN_NEIGHBOR_IOU) * (1 / (max_iou - MIN_NEIGHBOR_IOU))).clamp(0.0, 1.0)}
    for power in (1, 2, 4):
        powers[2 * power] = powers[power] * powers[power]
    supports = {power: closeness @ votes.unsqueeze(2) for power, closeness in powers.items()}
    boxes = _get_aligned_boxes(detections)
    weighted_boxes = _get_aligned_boxes(voters) * votes.unsqueeze(2)
    sides = (boxes[:, :, 2:] - boxes[:, :, :2]).clamp(min=MIN_SIDE)
    for power in (1, 4):
        offsets = powers[power] @ weighted_boxes - supports[power] * boxes
        values[f"offset_{power}"] = (offsets / torch.cat([sides, sides], 2)).unbind(2)
        values[f"agreement_{power}"] = _measure_agreement(powers[power], voters, view_weights)
    candidate_scores = scores.gather(1, detections.index)
    return values | {
        **{f"support_{power}": support.flatten(1) for power, support in supports.items()},
        "count_4": (powers[4] @ weights.unsqueeze(2)).flatten(1),
        "candidate_score": candidate_scores,
        "concentration": candidate_scores * 0 + float(view_weights @ view_weights),
        "class_max": (is_same_class * scores.unsqueeze(1)).amax(2),
        "image_max": candidate_scores * 0 + scores.amax(1, keepdim=True),
    }


def _compare_with_better_boxes(detections: PaddedDetections, sides: Tensor) -> Values:
    """Return the fields of `Neighborhood` that compare each box with the earlier boxes of its class."""
    ranks = -rank_rows(detections.scores)
    scores = detections.scores.relu().unsqueeze(1)
    classes = torch.where(detections.is_valid, detections.classes.float(), -1.0)
    is_better = (order_pairs(ranks, ranks) & match_pairs(classes, classes)).float()
    ious = compute_overlaps(detections.boxes, detections.boxes, detections.is_rotated) * is_better
    squares = ious * ious
    areas = (sides[:, :, :1] / 64) * (sides[:, :, 1:] / 64)  # scaled to stay finite in half precision
    areas = areas.clamp(min=1e-7)
    overlap_scores = squares * scores
    intersections = ious / (1 + ious) * (areas + areas.transpose(1, 2))
    own_fractions = (intersections / areas).clamp(max=1.0)
    other_fractions = (intersections / areas.transpose(1, 2)).clamp(max=1.0)
    return {
        "rank": is_better.sum(2),
        "max_iou": ious.amax(2),
        "overlap_score_2": overlap_scores.amax(2),
        "overlap_score_4": (overlap_scores * squares).amax(2),
        "overlap_score_sum": overlap_scores.sum(2),
        "inside": (own_fractions * own_fractions * scores).amax(2),
        "outside": (other_fractions * other_fractions * scores).amax(2),
    }


@implements(measure_features)
def _measure_features(
    detections: PaddedDetections, candidates: PaddedCandidates, view_weights: np.ndarray, size_frame: SizeFrame
) -> Features:
    sides = measure_sides(detections).clamp(min=MIN_SIDE)
    log_gain = -math.log(max(size_frame.reference, 1))
    log_width, log_height = sides.log().unbind(2)
    neighborhood = Neighborhood(
        log_width=log_width,
        log_height=log_height,
        log_gain_x=log_gain,
        log_gain_y=log_gain,
        **_compare_with_candidates(detections, candidates.detections, view_weights),  # type: ignore[arg-type]
        **_compare_with_better_boxes(detections, sides),
    )
    fields = compute_features(detections.scores, neighborhood)
    return Features(*(torch.stack(field, -1) if isinstance(field, tuple) else field for field in fields))
