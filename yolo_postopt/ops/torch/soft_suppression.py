"""Soft-NMS. Scores only fall, so all boxes that outscore their undecided neighbors can be decided at once."""

import numpy as np
import torch
from torch import Tensor

from yolo_postopt.ops.boxes import apply_soft_nms
from yolo_postopt.ops.dispatch import implements, look_up
from yolo_postopt.ops.torch.overlap import compute_overlaps, match_pairs, order_pairs
from yolo_postopt.ops.torch.padded import PaddedDetections
from yolo_postopt.ops.torch.suppression import BLOCK_SIZE
from yolo_postopt.ops.torch.tensors import (
    count_rows,
    find_top_rows,
    gather_vectors,
    rank_rows,
    script_if_tracing,
    sum_rows,
)

# Whether boxes are oriented, the rate of a Gaussian decay or 0 for a linear one, and the minimum score.
Decay = tuple[bool, float, float]


def _compute_exponents(first: Tensor, second: Tensor, decay: Decay) -> Tensor:
    """Return the negative logarithm of each pair's decay. Each row is a class, an IoU threshold and a box."""
    is_rotated, rate, _ = decay
    ious = compute_overlaps(first[:, :, 2:], second[:, :, 2:], is_rotated)
    ious = ious * match_pairs(first[:, :, 0], second[:, :, 0]).float()
    if rate > 0:
        return ious * ious * rate
    return -(1 - ious * (ious > first[:, :, 1:2]).float()).clamp(min=1e-38).log()


def _decide_block(scores: Tensor, exponents: Tensor, min_scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the block's new scores, and which are final: those from `min_scores` up, which no outside box reaches."""
    ranks = rank_rows(scores)
    is_earlier = order_pairs(ranks, ranks)
    is_neighbor = (exponents > 0) & ~match_pairs(ranks, ranks)
    exponents = exponents * is_neighbor.float()
    is_final = scores * 0
    is_undecided = (scores >= min_scores).float()
    has_undecided = True
    while has_undecided:
        is_higher = (scores.unsqueeze(2) > scores.unsqueeze(1)) | (match_pairs(scores, scores) & is_earlier)
        is_decided = (is_undecided - sum_rows(is_undecided, (is_higher & is_neighbor).float())).relu()
        is_final = is_final + is_decided
        scores = scores * (sum_rows(is_decided, exponents) * (is_final - 1)).exp()
        is_undecided = (is_undecided - is_decided) * (scores >= min_scores).float()
        has_undecided = bool(is_undecided.sum() > 0)
    return scores, is_final


@script_if_tracing
def _decay_in_blocks(table: Tensor, scores: Tensor, decay: Decay, block_size: int, is_onnx: bool) -> Tensor:
    """Return the final scores; those of dropped boxes are below the minimum."""
    min_score = decay[2]
    is_undecided = (scores >= min_score).float()
    has_undecided = bool(is_undecided.sum() > 0)
    while has_undecided:
        undecided_scores = torch.where(is_undecided > 0, scores, -1.0)
        keys, rows = find_top_rows(undecided_scores, int(count_rows(is_undecided)), is_onnx)
        undecided = gather_vectors(table, rows)
        is_outside = (rank_rows(keys) > block_size).float()
        exponents = _compute_exponents(undecided[:, :block_size], undecided, decay)
        min_scores = (keys * is_outside).amax(1, keepdim=True).clamp(min=min_score)
        block_scores, is_final = _decide_block(keys[:, :block_size], exponents[:, :, :block_size], min_scores)
        outside_scores = (keys * (-sum_rows(is_final, exponents)).exp())[:, block_size:]
        decayed = torch.cat([block_scores, outside_scores], 1)
        scores = scores.scatter(1, rows, torch.where(keys >= 0, decayed, scores.gather(1, rows)))
        is_final = torch.cat([is_final, is_outside[:, block_size:] * 0], 1)
        is_undecided = is_undecided.scatter(1, rows, (decayed >= min_score).float() * (keys >= 0).float() - is_final)
        has_undecided = bool(is_undecided.sum() > 0)
    return scores


@implements(apply_soft_nms)
def _apply_soft_nms(
    detections: PaddedDetections,
    iou_thresholds: np.ndarray,
    *,
    decay: str,
    sigma: float,
    min_score: float,
    agnostic: bool = False,
) -> PaddedDetections:
    classes = detections.classes * 0 if agnostic else detections.classes
    table = torch.cat([torch.stack([classes.float(), look_up(classes, iou_thresholds)], 2), detections.boxes], 2)
    rate = min(1 / sigma, 1e30) if decay == "gaussian" else 0.0
    parameters = detections.is_rotated, rate, float(min_score)
    scores = _decay_in_blocks(table, detections.scores, parameters, BLOCK_SIZE, torch.onnx.is_in_onnx_export())
    return detections.mask(scores >= min_score).replace_scores(scores)
