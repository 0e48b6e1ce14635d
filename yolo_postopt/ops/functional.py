"""The public array functions: argument validation around the Numba back end."""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np

from yolo_postopt.ops.boxes import DEFAULT_SOFT_NMS_IOU, DEFAULT_WBF_IOU, FusedScore, apply_inter_class_nms, apply_wbf
from yolo_postopt.ops.numba.overlap import OVER_SMALLER
from yolo_postopt.ops.numba.single_image import run_nms, run_soft_nms
from yolo_postopt.ops.numba.soft_suppression import compute_decay_rate
from yolo_postopt.ops.numba.suppression import create_penalty
from yolo_postopt.ops.validation import (
    ArrayLike,
    PerClass,
    build_iou_table,
    convert_array,
    convert_arrays,
    validate_choice,
    validate_class_ids,
    validate_detections,
    validate_fraction,
    validate_positive,
    wrap_arrays,
)
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.model_spec import DEFAULT_IOU
from yolo_postopt.utils.errors import PostoptError

_FUSED_SCORES = get_args(FusedScore)


def nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    classes: ArrayLike = None,
    *,
    iou: PerClass = DEFAULT_IOU,
    overlap: Literal["iou", "ios"] = "iou",
) -> Detections:
    """Greedy non-maximum suppression: keep a box unless a kept, higher-scoring box of its class overlaps it.

    Args:
        boxes: `(N, 4)` `xyxy` or `(N, 5)` `xywhr`.
        scores: `(N,)` in [0, 1].
        classes: `(N,)` class ids, or None for one class.
        iou: The overlap above which a box is suppressed.
        overlap: `iou` divides the intersection by the union; `ios` by the smaller box, which removes nested boxes.

    Returns:
        The kept boxes.

    Raises:
        PostoptError: If a shape does not match, or a value is not finite or out of range.
    """
    validate_choice("overlap", overlap, ("iou", "ios"))
    boxes, scores, classes = convert_arrays(boxes, scores, classes)
    overlap_type = OVER_SMALLER if overlap == "ios" else 0
    return wrap_arrays(run_nms(boxes, scores, classes, build_iou_table(iou, DEFAULT_IOU), overlap_type, None))


def diou_nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    classes: ArrayLike = None,
    *,
    iou: PerClass = DEFAULT_IOU,
    alpha: float = 1.0,
    power: float = 2.0,
    norm: Literal["enclosing", "kept"] = "enclosing",
) -> Detections:
    """NMS on `IoU - alpha * (d / n) ** power`, where `d` is the distance between the centers of two boxes.

    Args:
        boxes: `(N, 4)` `xyxy` or `(N, 5)` `xywhr`.
        scores: `(N,)` in [0, 1].
        classes: `(N,)` class ids, or None for one class.
        iou: The penalized IoU above which a box is suppressed.
        alpha: The weight of the penalty, 0 or more.
        power: The exponent of the penalty, above 0.
        norm: Whether `n` is the diagonal of the box `enclosing` both, or of the `kept` box.

    Returns:
        The kept boxes.

    Raises:
        PostoptError: If a shape does not match, or a value is not finite or out of range.
    """
    validate_choice("norm", norm, ("enclosing", "kept"))
    if not 0 <= alpha < np.inf:
        raise PostoptError(f"alpha must be 0 or more, got {alpha}")
    iou_thresholds = build_iou_table(iou, DEFAULT_IOU)
    power = validate_positive("power", power)
    penalty = create_penalty(float(alpha), power, norm)
    return wrap_arrays(run_nms(*convert_arrays(boxes, scores, classes), iou_thresholds, 0, penalty))


def soft_nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    classes: ArrayLike = None,
    *,
    decay: Literal["gaussian", "linear"] = "gaussian",
    sigma: float = 0.5,
    iou: PerClass = DEFAULT_SOFT_NMS_IOU,
    floor: float = 0.001,
) -> Detections:
    """Soft-NMS: repeatedly keep the highest-scoring box and decay the scores of overlapping boxes of its class.

    Args:
        boxes: `(N, 4)` `xyxy` or `(N, 5)` `xywhr`.
        scores: `(N,)` in [0, 1].
        classes: `(N,)` class ids, or None for one class.
        decay: `gaussian` multiplies a score by `exp(-IoU**2 / sigma)`, `linear` by `1 - IoU`.
        sigma: The width of the Gaussian decay, above 0.
        iou: The IoU above which the linear decay applies.
        floor: The score below which a box is dropped.

    Returns:
        The remaining boxes with their decayed scores.

    Raises:
        PostoptError: If a shape does not match, or a value is not finite or out of range.
    """
    validate_choice("decay", decay, ("gaussian", "linear"))
    iou_thresholds = build_iou_table(iou, DEFAULT_SOFT_NMS_IOU)
    sigma = validate_positive("sigma", sigma)
    min_score = validate_fraction("floor", floor)
    decay_rate = compute_decay_rate(decay, sigma)
    return wrap_arrays(run_soft_nms(*convert_arrays(boxes, scores, classes), iou_thresholds, decay_rate, min_score))


def inter_class_nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    classes: ArrayLike,
    *,
    iou: PerClass = DEFAULT_IOU,
    groups: Sequence[Sequence[int]] | None = None,
    priority: Sequence[int] | None = None,
    priority_floor: float = 0.25,
    demote: float = 0.0,
    winner_floor: float = 0.0,
) -> Detections:
    """NMS between boxes of different classes. Boxes of the same class do not affect each other.

    Args:
        boxes: `(N, 4)` `xyxy` or `(N, 5)` `xywhr`.
        scores: `(N,)` in [0, 1].
        classes: `(N,)` class ids.
        iou: The IoU above which a box is suppressed. A per-class value is that of the suppressing box.
        groups: Lists of class ids. Only classes that share a list suppress each other. None is one list of all.
        priority: Class ids that take precedence over higher scores, the earlier over the later.
        priority_floor: The minimum score for `priority` to apply to a box.
        demote: If above 0, a suppressed box is kept and its score is multiplied by this factor.
        winner_floor: The minimum score for a box to suppress another.

    Returns:
        The kept boxes.

    Raises:
        PostoptError: If a shape does not match, or a value is not finite or out of range.
    """
    return apply_inter_class_nms(
        validate_detections(boxes, scores, classes),
        iou_thresholds=build_iou_table(iou, DEFAULT_IOU),
        priority_min_score=validate_fraction("priority_floor", priority_floor),
        demotion_factor=validate_fraction("demote", demote),
        suppressor_min_score=validate_fraction("winner_floor", winner_floor),
        class_groups=None if groups is None else [validate_class_ids("each group", group) for group in groups],
        priority=None if priority is None else validate_class_ids("priority", priority),
    )


def wbf(
    boxes: Sequence[ArrayLike],
    scores: Sequence[ArrayLike],
    classes: Sequence[ArrayLike] | None,
    *,
    weights: ArrayLike = None,
    iou: PerClass = DEFAULT_WBF_IOU,
    floor: float = 0.0,
    score: FusedScore = "source_mean",
) -> Detections:
    """Weighted boxes fusion of several sources, such as models or views.

    In order of score times source weight, each box joins the cluster of its class whose fused box it overlaps most.
    Coordinates are averaged with the same products as weights.

    Args:
        boxes: Per source, `(N, 4)` `xyxy` or `(N, 5)` `xywhr`.
        scores: Per source, `(N,)` in [0, 1].
        classes: Per source, `(N,)` class ids; or None for one class.
        weights: One weight per source, 1 by default. A source of weight 0 is left out.
        iou: The IoU above which a box joins a cluster.
        floor: The score below which a box is left out.
        score: The formula of a cluster's score, as for the `wbf` step.

    Returns:
        One box per cluster. `index` is the row of its first member in the concatenated input.

    Raises:
        PostoptError: If a shape does not match, or a value is not finite or out of range.
    """
    validate_choice("score", score, _FUSED_SCORES)
    view_count = len(boxes)
    if len(scores) != view_count or (classes is not None and len(classes) != view_count):
        raise PostoptError("boxes, scores and classes must each have one entry per source")
    if view_count == 0:
        return validate_detections([], [], None)
    view_weights = _validate_weights(weights, view_count)
    detections = _concatenate_views(boxes, scores, classes)
    iou_thresholds = build_iou_table(iou, DEFAULT_WBF_IOU)
    min_score = validate_fraction("floor", floor)
    return apply_wbf(detections, iou_thresholds, view_weights=view_weights, min_score=min_score, formula=score)


def _validate_weights(weights: ArrayLike, view_count: int) -> np.ndarray:
    weights = np.ones(view_count) if weights is None else convert_array(weights, np.dtype(float), "weights")
    if weights.shape != (view_count,) or not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
        raise PostoptError(f"weights must be {view_count} numbers, none below 0 and not all 0, got {weights.tolist()}")
    return weights


def _concatenate_views(
    boxes: Sequence[ArrayLike], scores: Sequence[ArrayLike], classes: Sequence[ArrayLike] | None
) -> Detections:
    """Return the validated boxes of all views as one image, with the field `view_index`."""
    views = [
        convert_arrays(boxes[view_index], scores[view_index], None if classes is None else classes[view_index])
        for view_index in range(len(boxes))
    ]
    non_empty = [arrays for arrays in views if len(arrays[0])] or views[:1]
    if len({arrays[0].shape[1] for arrays in non_empty}) > 1:
        raise PostoptError("boxes must be all xyxy or all xywhr")
    detections = validate_detections(*(np.concatenate(column) for column in zip(*non_empty, strict=True)))
    view_indices = np.arange(len(views)).repeat([len(arrays[0]) for arrays in views])
    detections.fields["view_index"] = view_indices[detections.index]
    return detections
