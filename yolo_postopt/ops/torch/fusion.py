"""Weighted boxes fusion.

A box is compared with each cluster's mean over all earlier boxes, which is sequential. So the assignments of a block
of boxes are computed as a fixed point: each round updates all of them, and corrects at least the first wrong one.
"""

import math

import numpy as np
import torch
from torch import Tensor

from yolo_postopt.ops.boxes import apply_wbf
from yolo_postopt.ops.dispatch import implements, look_up
from yolo_postopt.ops.torch.overlap import compute_overlaps, match_pairs, order_pairs
from yolo_postopt.ops.torch.padded import PaddedDetections, flatten_rows, restore_keypoint_shape, select_top_rows
from yolo_postopt.ops.torch.tensors import count_rows, gather_vectors, rank_rows, script_if_tracing, to_tensor
from yolo_postopt.ops.torch.voting import compute_view_maxima, compute_votes, count_quarter_turns

_BLOCK_SIZE = 48
_MIN_WEIGHT = 1e-12


def _compute_means(sums: Tensor) -> Tensor:
    """Return the other columns of `sums` divided by the first, which is the total weight."""
    return sums[:, :, 1:] / sums[:, :, :1].clamp(min=1e-30)


def _align_boxes(boxes: Tensor, target_angles: Tensor) -> Tensor:
    """Return each oriented box in its equivalent form whose angle is closest to its target angle."""
    turns, is_odd = count_quarter_turns(boxes[:, :, 4], target_angles)
    change = is_odd * (boxes[:, :, 3] - boxes[:, :, 2])
    return boxes + torch.stack([change * 0, change * 0, change, -change, turns * (-math.pi / 2)], 2)


def _follow_links(parents: Tensor) -> Tensor:
    return parents.gather(1, parents.gather(1, parents.gather(1, parents)))


def _find_roots(parents: Tensor) -> Tensor:
    """Follow 64 links, more than a block has rows. A Python loop would become a slow loop of the graph."""
    return _follow_links(_follow_links(_follow_links(parents)))


def _assign_block(block: Tensor, sums: Tensor, classes: Tensor, is_rotated: bool) -> tuple[Tensor, Tensor]:
    """Return each row's cluster and weighted box. A cluster is a row of `sums`, or beyond that a row of `block`."""
    block_classes = block[:, :, 0]
    thresholds = block[:, :, 1]
    weights = block[:, :, 2:3]
    boxes = block[:, :, 3:]
    values = torch.cat([weights, boxes * weights], 2)
    all_sums = torch.cat([sums, values * 0], 1)
    means = _compute_means(sums)
    ranks = rank_rows(thresholds)
    existing_ids = rank_rows(classes).long() - 1
    new_ids = ranks.long() + existing_ids[:, -1:]
    is_earlier = order_pairs(ranks, ranks).float()
    is_not_later = 1 - is_earlier
    existing_ious = compute_overlaps(means, boxes, is_rotated) * match_pairs(classes, block_classes).float()
    is_comparable = match_pairs(block_classes, block_classes).float() * is_earlier
    ids = new_ids
    has_changed = True
    round_count = 0
    while has_changed:
        is_same = match_pairs(ids, ids).float()
        states = _compute_means((is_same * is_not_later) @ values + gather_vectors(all_sums, ids))  # after each row
        # A state counts for a row unless another row has joined its cluster in between.
        joins = torch.cat([match_pairs(existing_ids, ids).float(), is_same * is_earlier], 1) @ is_earlier
        ious = torch.cat([existing_ious, compute_overlaps(states, boxes, is_rotated) * is_comparable], 1) - joins
        best_ious, best = ious.max(1)
        has_cluster = best_ious > thresholds
        previous_ids = ids
        parents = torch.cat([existing_ids, torch.where(has_cluster, best, new_ids)], 1)
        ids = _find_roots(parents).gather(1, new_ids)
        changes = (ids - previous_ids).abs().sum().float()
        if is_rotated:
            angles = torch.cat([means[:, :, 4], states[:, :, 4]], 1).gather(1, best)
            aligned = _align_boxes(boxes, torch.where(has_cluster, angles, boxes[:, :, 4]))
            changes = changes + (aligned * weights - values[:, :, 1:]).abs().sum()
            values = torch.cat([weights, aligned * weights], 2)
        round_count += 1
        has_changed = bool(changes * (ids.shape[1] - round_count) > 0)  # one round per row always suffices
    return ids, values


@script_if_tracing
def _assign_clusters(table: Tensor, is_rotated: bool, block_size: int) -> tuple[Tensor, Tensor]:
    """Return each row's cluster, as the row of its first member, and there the cluster's weight and weighted box.

    A row of `table` is a class, an IoU threshold, a weight and a box. OpenVINO needs the state to keep its shape.
    """
    all_rows = rank_rows(table[:, :, 0]).long() - 1
    sums = table[:, :, 2:] * 0
    leaders = all_rows
    for block_index in range((table.shape[1] + block_size - 1) // block_size):
        start = block_index * block_size
        clusters = sums[:, :, 0].topk(int(count_rows(sums[:, :, 0] > 0)), 1)[1]
        block = table[:, start : start + block_size]
        rows = all_rows[:, start : start + block_size]
        ids, values = _assign_block(
            block, gather_vectors(sums, clusters), table[:, :, 0].gather(1, clusters), is_rotated
        )
        block_leaders = torch.cat([clusters, rows], 1).gather(1, ids)
        leaders = leaders.scatter(1, rows, block_leaders)
        sums = sums + match_pairs(all_rows, block_leaders).float() @ values
    return leaders, sums


def _compute_fused_scores(
    is_member: Tensor, members: PaddedDetections, view_weights: np.ndarray, formula: str
) -> Tensor:
    """Return each cluster's score under `formula`. `is_member` is `(batch, clusters, members)`."""
    weights = look_up(members.view_index, view_weights)
    scores = members.scores
    columns = torch.stack([weights * 0 + 1, weights, weights * scores, weights * scores * scores], 2)
    count, weight, weighted_sum, weighted_squares = (is_member @ columns).unbind(2)
    table = to_tensor(view_weights, scores)
    total_weight = float(view_weights.sum())
    maxima = compute_view_maxima(is_member, members, len(view_weights)) * table
    is_from_view = torch.stack(
        [(members.view_index == view_index).float() for view_index in range(len(view_weights))], 2
    )
    present_weight = ((is_member @ is_from_view).clamp(max=1.0) * table).sum(2)
    formulas = {
        "source_mean": lambda: maxima.sum(2) / total_weight,
        "weighted": lambda: weighted_squares / weighted_sum.clamp(min=_MIN_WEIGHT),
        "avg": lambda: weighted_sum / count.clamp(min=1.0) * count.clamp(max=len(view_weights)) / total_weight,
        "max": lambda: maxima.amax(2) / float(view_weights.max()),
        "box_and_model_avg": lambda: weighted_sum / weight.clamp(min=_MIN_WEIGHT) * present_weight / total_weight,
        "absent_model_aware_avg": lambda: weighted_sum / (weight + total_weight - present_weight),
    }
    return formulas[formula]().clamp(max=1.0)


@implements(apply_wbf)
def _apply_wbf(
    detections: PaddedDetections,
    iou_thresholds: np.ndarray,
    *,
    view_weights: np.ndarray,
    min_score: float,
    formula: str,
    agnostic: bool = False,
) -> PaddedDetections:
    has_weight = look_up(detections.view_index, view_weights) > 0
    members = detections.mask((detections.scores >= min_score) & has_weight)
    keys = torch.where(members.is_valid, compute_votes(members, view_weights), -1.0)
    members = members.take(select_top_rows(keys, is_static=False, max_count=None))
    classes = members.classes * 0 if agnostic else members.classes
    is_valid = members.is_valid
    weights = compute_votes(members, view_weights).clamp(min=_MIN_WEIGHT) * is_valid.float()
    thresholds = torch.where(is_valid, look_up(classes, iou_thresholds), 2.0)  # padding joins no cluster
    table = torch.cat([torch.stack([classes.float(), thresholds, weights], 2), members.boxes], 2)
    leaders, sums = _assign_clusters(table, members.is_rotated, _BLOCK_SIZE)

    is_leader = leaders + 1 == rank_rows(leaders).long()
    fused = members.replace(leader=leaders, sums=sums).filter(is_leader)
    is_member = match_pairs(fused.leader, leaders).float()
    sums = fused.sums
    fused = fused.replace(boxes=_compute_means(sums)).drop("leader", "sums")
    keypoints = members.keypoints
    if keypoints is not None:
        keypoint_sums = is_member @ (flatten_rows(keypoints) * weights.unsqueeze(2))
        keypoint_means = _compute_means(torch.cat([sums[:, :, :1], keypoint_sums], 2))
        fused.keypoints = restore_keypoint_shape(keypoint_means, keypoints)
    scores = _compute_fused_scores(is_member, members, view_weights, formula)
    return fused.replace_scores(scores)
