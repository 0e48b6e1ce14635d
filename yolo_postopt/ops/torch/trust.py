"""The trust of each box, for padded tensors."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolo_postopt.ops.dispatch import implements, look_up
from yolo_postopt.ops.refinement_features import MIN_SIDE
from yolo_postopt.ops.torch.padded import PaddedCandidates, PaddedDetections
from yolo_postopt.ops.torch.rescoring import measure_sides
from yolo_postopt.ops.trust import KNOT_COUNT, KNOT_STEP, MIN_KNOT, MIN_MASS, TrustTables, compute_trust


def _interpolate_curve(coordinates: Tensor, curve: np.ndarray) -> Tensor:
    positions = ((coordinates - MIN_KNOT) / KNOT_STEP).clamp(0.0, KNOT_COUNT - 2.0)
    knots = positions.floor()
    return look_up(knots, curve) + (positions - knots) * look_up(knots, np.diff(curve))


def _measure_sizes(detections: PaddedDetections, tables: TrustTables) -> Tensor:
    return measure_sides(detections).clamp(min=MIN_SIDE).log().mean(2) - math.log(max(tables.size_frame.reference, 1))


@implements(compute_trust)
def _compute_trust(
    detections: PaddedDetections, candidates: PaddedCandidates, view_weights: np.ndarray, tables: TrustTables
) -> Tensor:
    raw: Any = candidates.detections
    weights = look_up(raw.view_index, view_weights) * raw.scores.relu() * raw.scores
    mass = weights.sum(1, keepdim=True)
    mean_sizes = (weights * _measure_sizes(raw, tables)).sum(1, keepdim=True) / mass.clamp(min=1e-7)
    crowding = (mass + MIN_MASS).log() / 2
    trust = look_up(detections.classes, tables.classes)
    box_sizes = _measure_sizes(detections, tables)
    for coordinates, curve in zip((box_sizes, mean_sizes, crowding), tables.curves, strict=True):
        trust = torch.min(trust, _interpolate_curve(coordinates, curve))
    return trust
