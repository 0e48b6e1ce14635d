"""NMS between boxes of different classes."""

from collections.abc import Sequence

import numpy as np
import torch

from yolo_postopt.ops.boxes import apply_inter_class_nms
from yolo_postopt.ops.dispatch import implements, look_up
from yolo_postopt.ops.torch.overlap import compute_overlaps, match_pairs, order_pairs
from yolo_postopt.ops.torch.padded import PaddedDetections
from yolo_postopt.ops.torch.suppression import resolve_suppression
from yolo_postopt.ops.torch.tensors import rank_rows
from yolo_postopt.structures.class_map import build_class_table


@implements(apply_inter_class_nms)
def _apply_inter_class_nms(
    detections: PaddedDetections,
    iou_thresholds: np.ndarray,
    *,
    class_groups: Sequence[Sequence[int]] | None,
    priority: Sequence[int] | None,
    priority_min_score: float,
    demotion_factor: float,
    suppressor_min_score: float,
) -> PaddedDetections:
    classes = detections.classes
    scores = detections.scores
    ranks = rank_rows(detections.scores)
    is_earlier = order_pairs(ranks, ranks)
    if priority is not None:
        table = build_class_table({class_id: list(priority).index(class_id) for class_id in priority}, len(priority))
        tiers = torch.where(scores >= priority_min_score, look_up(classes, table), float(len(priority)))
        is_earlier = order_pairs(tiers, tiers) | (match_pairs(tiers, tiers) & is_earlier)
    # No IoU exceeds a threshold of 2.
    thresholds = torch.where(scores >= suppressor_min_score, look_up(classes, iou_thresholds), 2.0)
    ious = compute_overlaps(detections.boxes, detections.boxes, detections.is_rotated)
    suppresses = (ious > thresholds.unsqueeze(2)) & is_earlier & ~match_pairs(classes, classes)
    if class_groups is not None:
        groups = [set(group) for group in class_groups] or [set()]
        by_id = {class_id: [class_id in group for group in groups] for class_id in set().union(*groups)}
        memberships = look_up(classes, build_class_table(by_id, [False] * len(groups)))
        suppresses = suppresses & (memberships @ memberships.transpose(1, 2) > 0)
    is_kept = resolve_suppression(suppresses, detections.is_valid, detections.is_static)
    if demotion_factor:
        return detections.replace_scores(torch.where(is_kept, scores, scores * demotion_factor))
    return detections.filter(is_kept)
