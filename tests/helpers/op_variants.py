"""Variants of the array functions on both back ends, each paired with its reference implementation."""

import math
from functools import partial
from unittest.mock import patch

import pytest

from helpers import naive
from helpers.padding import from_padded, to_padded
from yolo_postopt import ops
from yolo_postopt.ops import functional
from yolo_postopt.ops.boxes import apply_inter_class_nms, apply_nms, apply_soft_nms, apply_wbf
from yolo_postopt.ops.validation import validate_detections


def fuse_single_view(boxes, scores, classes, **options):
    return ops.wbf([boxes], [scores], [classes], score="weighted", **options)


def pair_with_naive(name, **options):
    """Return the array function `name` and its reference implementation, both with these `options`."""
    return partial(getattr(ops, name), **options), partial(getattr(naive, name), **options)


IMPLEMENTATIONS = {
    "nms": pair_with_naive("nms", iou=0.5),
    "ios": pair_with_naive("nms", overlap="ios"),
    "gaussian": pair_with_naive("soft_nms", sigma=0.3),
    "linear": pair_with_naive("soft_nms", decay="linear"),
    "diou": pair_with_naive("diou_nms", iou=0.5),
    "diou-kept": pair_with_naive("diou_nms", iou=0.4, alpha=0.5, power=1, norm="kept"),
    "inter-class": pair_with_naive("inter_class_nms"),
    "groups": pair_with_naive("inter_class_nms", iou=0.5, groups=[[0, 1], [1, 2]], priority=[2, 1]),
    "winner-floor": pair_with_naive("inter_class_nms", iou=0.5, winner_floor=0.3),
    "wbf": (fuse_single_view, naive.wbf),
}


def run_padded(operation, detections, *args, **kwargs):
    return from_padded(operation(to_padded(detections), *args, **kwargs))


def run_padded_nms(boxes, scores, classes, iou_thresholds, overlap_type, penalty):
    options = {"overlap": "ios" if overlap_type else "iou"}
    if penalty:
        alpha, power, normalizes_by_kept = penalty
        options |= {"alpha": alpha, "power": power, "norm": "kept" if normalizes_by_kept else "enclosing"}
    kept = run_padded(apply_nms, validate_detections(boxes, scores, classes), iou_thresholds, **options)
    return kept.offsets, kept.boxes, kept.scores, kept.classes, kept.index


def run_padded_soft_nms(boxes, scores, classes, iou_thresholds, decay_rate, min_score):
    options = {"decay": "gaussian" if decay_rate else "linear", "sigma": 1 / ((decay_rate or 1) * math.log(2))}
    detections = validate_detections(boxes, scores, classes)
    kept = run_padded(apply_soft_nms, detections, iou_thresholds, min_score=min_score, **options)
    return kept.offsets, kept.boxes, kept.scores, kept.classes, kept.index


def use_torch(op):
    """Return `op` with the torch back end in place of each Numba operation."""

    def run_op(*args, **kwargs):
        with patch.multiple(
            functional,
            run_nms=run_padded_nms,
            run_soft_nms=run_padded_soft_nms,
            apply_inter_class_nms=partial(run_padded, apply_inter_class_nms),
            apply_wbf=partial(run_padded, apply_wbf),
        ):
            return op(*args, **kwargs)

    return run_op


IMPLEMENTATIONS |= {f"{name}-torch": (use_torch(op), naive_op) for name, (op, naive_op) in IMPLEMENTATIONS.items()}
parametrize_ops = pytest.mark.parametrize("op", [pair[0] for pair in IMPLEMENTATIONS.values()], ids=IMPLEMENTATIONS)
