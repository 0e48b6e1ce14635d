"""Box voting."""

import math

import numpy as np
import torch
from torch import Tensor

from yolo_postopt.ops.boxes import apply_voting
from yolo_postopt.ops.dispatch import implements, look_up
from yolo_postopt.ops.torch.overlap import compute_overlaps, match_pairs
from yolo_postopt.ops.torch.padded import PaddedDetections, flatten_rows, restore_keypoint_shape
from yolo_postopt.ops.torch.tensors import to_tensor


def compute_class_overlaps(detections: PaddedDetections, voters: PaddedDetections) -> Tensor:
    """Return `(batch, boxes, voters)` IoUs, which are 0 between different classes."""
    ious = compute_overlaps(detections.boxes, voters.boxes, detections.is_rotated)
    return ious * match_pairs(detections.classes.float(), voters.classes.float()).float()


def compute_votes(voters: PaddedDetections, view_weights: np.ndarray) -> Tensor:
    """Return each voter's score times its view's weight; 0 for padding."""
    return voters.scores.relu() * look_up(voters.view_index, view_weights)


def compute_view_maxima(is_member: Tensor, voters: PaddedDetections, view_count: int) -> Tensor:
    """Return `(batch, boxes, view_count)`: each view's highest score among a box's members, or 0."""
    per_view = (voters.scores.relu() * (voters.view_index == view_index).float() for view_index in range(view_count))
    return torch.stack([(is_member * scores.unsqueeze(1)).amax(2) for scores in per_view], 2)


def count_quarter_turns(angles: Tensor, target_angles: Tensor) -> tuple[Tensor, Tensor]:
    """Return the quarter turns that bring oriented boxes closest to `target_angles`, and whether each is odd."""
    turns = ((angles - target_angles) / (math.pi / 2) + 0.5).floor()
    return turns, turns - (turns / 2).floor() * 2


def _average_rotated(boxes: Tensor, voter_boxes: Tensor, weights: Tensor) -> Tensor:
    """Return each oriented box's mean of `voter_boxes`, with `weights` that sum to 1 per box.

    A quarter turn with width and height swapped is the same box, so each voter counts in its closest form.
    """
    turns, is_odd = count_quarter_turns(voter_boxes[:, :, 4].unsqueeze(1), boxes[:, :, 4:])
    size_change = (weights * is_odd) @ (voter_boxes[:, :, 3:4] - voter_boxes[:, :, 2:3])
    angle_change = (weights * turns).sum(2, keepdim=True) * (-math.pi / 2)
    zeros = size_change * 0
    return weights @ voter_boxes + torch.cat([zeros, zeros, size_change, -size_change, angle_change], 2)


@implements(apply_voting)
def _apply_voting(
    detections: PaddedDetections,
    iou_thresholds: np.ndarray,
    *,
    voters: PaddedDetections,
    view_weights: np.ndarray,
    min_score: float,
) -> tuple[PaddedDetections, Tensor]:
    # No IoU exceeds a threshold of 2.
    thresholds = torch.where(detections.scores >= min_score, look_up(detections.classes, iou_thresholds), 2.0)
    is_member = (compute_class_overlaps(detections, voters) > thresholds.unsqueeze(2)).float()
    votes = compute_votes(voters, view_weights).unsqueeze(2)
    totals = is_member @ votes
    has_voters = totals > 0
    totals = totals.clamp(min=1e-12)
    if detections.is_rotated:
        means = _average_rotated(detections.boxes, voters.boxes, is_member * votes.transpose(1, 2) / totals)
    else:
        means = is_member @ (voters.boxes * votes) / totals
    moved = detections.replace(boxes=torch.where(has_voters, means, detections.boxes))
    keypoints = detections.keypoints
    if keypoints is not None and voters.keypoints is not None:
        means = is_member @ (flatten_rows(voters.keypoints) * votes) / totals
        moved.keypoints = restore_keypoint_shape(torch.where(has_voters, means, flatten_rows(keypoints)), keypoints)
    maxima = compute_view_maxima(is_member, voters, len(view_weights))
    mean = (maxima * to_tensor(view_weights, maxima)).sum(2)
    maximum = maxima.amax(2)
    view_agreement = (mean / maximum.clamp(min=1e-12)).clamp(max=1.0)
    return moved, torch.where(maximum > 0, view_agreement, 1.0)
