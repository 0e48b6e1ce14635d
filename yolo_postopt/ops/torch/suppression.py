"""Greedy NMS as Cluster-NMS: a matrix step that is repeated until nothing changes."""

import numpy as np
import torch
from torch import Tensor

from yolo_postopt.ops.boxes import apply_nms
from yolo_postopt.ops.dispatch import implements, look_up
from yolo_postopt.ops.torch.overlap import compute_distance_ratios, compute_overlaps, match_pairs, order_pairs
from yolo_postopt.ops.torch.padded import PaddedDetections
from yolo_postopt.ops.torch.tensors import count_rows, gather_vectors, rank_rows, script_if_tracing, sum_rows

# A static graph resolves chains of this many boxes, each of which would suppress the next. The number is even, so that
# a box in a longer chain is kept rather than lost.
STATIC_ROUND_COUNT = 32
BLOCK_SIZE = 128
# Whether boxes are oriented, whether the overlap is over the smaller box, then DIoU's alpha, power and norm == "kept".
Criterion = tuple[bool, bool, float, float, bool]


def _run_round(is_kept: Tensor, suppresses: Tensor, is_valid: Tensor) -> Tensor:
    """Return 1 for each valid row that no row of `is_kept` suppresses, and 0 for the others."""
    return (is_valid - sum_rows(is_kept, suppresses)).relu()


@script_if_tracing
def _resolve_in_loop(suppresses: Tensor, is_valid: Tensor) -> Tensor:
    is_kept = is_valid
    has_changed = True
    while has_changed:
        previous = _run_round(is_kept, suppresses, is_valid)
        is_kept = _run_round(previous, suppresses, is_valid)
        has_changed = bool((is_kept - previous).sum() > 0)
    return is_kept


def resolve_suppression(suppresses: Tensor, is_valid: Tensor, is_static: bool) -> Tensor:
    """Return which valid rows no kept row suppresses. `suppresses[:, i, j]` is whether `i` would suppress `j`."""
    suppresses = suppresses.float()
    is_valid = is_valid.float()
    if not is_static:
        return _resolve_in_loop(suppresses, is_valid) > 0
    is_kept = is_valid
    for _ in range(STATIC_ROUND_COUNT):
        is_kept = _run_round(is_kept, suppresses, is_valid)
    return is_kept > 0


def _find_suppressions(first: Tensor, second: Tensor, criterion: Criterion) -> Tensor:
    """Return whether each row of `first` would suppress each of `second`.

    A row is a rank, a class, an IoU threshold and a box.
    """
    is_rotated, is_over_smaller, alpha, power, normalizes_by_kept = criterion
    boxes = first[:, :, 3:]
    other_boxes = second[:, :, 3:]
    overlaps = compute_overlaps(boxes, other_boxes, is_rotated, is_over_smaller)
    if alpha > 0:
        ratios = compute_distance_ratios(boxes, other_boxes, is_rotated, normalizes_by_kept)
        overlaps = overlaps - alpha * (ratios if power == 2 else ratios.pow(power / 2))
    is_comparable = order_pairs(first[:, :, 0], second[:, :, 0]) & match_pairs(first[:, :, 1], second[:, :, 1])
    return (overlaps > first[:, :, 2:3]) & is_comparable


@script_if_tracing
def _suppress_in_blocks(table: Tensor, is_valid: Tensor, criterion: Criterion, block_size: int) -> Tensor:
    """Resolve the first undecided rows, and let them suppress all others. No matrix has more than `block_size` rows."""
    is_kept = is_valid
    is_undecided = is_valid
    priorities = rank_rows(is_valid).flip(1)
    has_undecided = bool(is_undecided.sum() > 0)
    while has_undecided:
        rows = (is_undecided * priorities).topk(int(count_rows(is_undecided)), 1)[1]
        undecided = gather_vectors(table, rows)
        is_row = is_undecided.gather(1, rows)
        suppresses = _find_suppressions(undecided[:, :block_size], undecided, criterion).float()
        is_block_kept = _resolve_in_loop(suppresses[:, :, :block_size], is_row[:, :block_size])
        survives = _run_round(is_block_kept, suppresses, is_row)
        is_kept = is_kept.scatter(1, rows, is_kept.gather(1, rows) - is_row + survives)
        is_undecided = is_undecided.scatter(1, rows, survives * (rank_rows(survives) > block_size).float())
        has_undecided = bool(is_undecided.sum() > 0)
    return is_kept


@implements(apply_nms)
def _apply_nms(
    detections: PaddedDetections,
    iou_thresholds: np.ndarray,
    *,
    overlap: str = "iou",
    alpha: float = 0.0,
    power: float = 2.0,
    norm: str = "enclosing",
    agnostic: bool = False,
    use_fast_nms: bool = False,
) -> PaddedDetections:
    classes = detections.classes * 0 if agnostic else detections.classes
    is_valid = detections.is_valid
    columns = torch.stack([rank_rows(classes), classes.float(), look_up(classes, iou_thresholds)], 2)
    table = torch.cat([columns, detections.boxes], 2)
    criterion = detections.is_rotated, overlap == "ios", float(alpha), float(power), norm == "kept"
    if use_fast_nms:
        suppresses = _find_suppressions(table, table, criterion).float()
        is_kept = _run_round(is_valid.float(), suppresses, is_valid.float()) > 0
    elif detections.is_static:
        is_kept = resolve_suppression(_find_suppressions(table, table, criterion), is_valid, is_static=True)
    else:
        is_kept = _suppress_in_blocks(table, is_valid.float(), criterion, BLOCK_SIZE) > 0
    return detections.filter(is_kept)
