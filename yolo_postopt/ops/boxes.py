"""The operations that sort, suppress and merge the boxes of a batch.

The boxes of each image are in order of descending score, in the input and in the output, unless a docstring says
otherwise. `iou_thresholds` is a class table, and `view_weights` has one entry per view. With `agnostic`, all boxes are
treated as one class.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from yolo_postopt.ops.dispatch import operation
from yolo_postopt.structures.detections import Detections

DEFAULT_SOFT_NMS_IOU = 0.3
DEFAULT_WBF_IOU = 0.55
FusedScore = Literal["source_mean", "weighted", "avg", "max", "box_and_model_avg", "absent_model_aware_avg"]


@operation
def sort_by_score(detections: Detections) -> Detections:
    """Return unsorted boxes in order of descending score within each image. Equal scores keep their order.

    Only the Numba back end implements this.
    """
    raise NotImplementedError


@operation
def replace_scores(detections: Detections, scores: np.ndarray) -> Detections:
    """Return the same boxes with new `scores`, sorted again."""
    raise NotImplementedError


@operation
def merge_by_score(first: Detections, second: Detections) -> Detections:
    """Return the boxes of two batches over the same images as one batch, with the fields that both have."""
    raise NotImplementedError


@operation
def apply_nms(
    detections: Detections,
    iou_thresholds: np.ndarray,
    *,
    overlap: str = "iou",
    alpha: float = 0.0,
    power: float = 2.0,
    norm: str = "enclosing",
    agnostic: bool = False,
    use_fast_nms: bool = False,
) -> Detections:
    """Return the boxes that no kept, higher-scoring box of their class overlaps by more than its threshold.

    Args:
        overlap: `iou` divides the intersection by the union, and `ios` by the area of the smaller box.
        alpha, power, norm: DIoU's penalty `alpha * (d / n) ** power` is subtracted from the overlap. `d` is the
            distance between the centers, and `n` the diagonal of the `enclosing` box or of the `kept` box.
        use_fast_nms: Whether a suppressed box still suppresses others.
    """
    raise NotImplementedError


@operation
def apply_soft_nms(
    detections: Detections,
    iou_thresholds: np.ndarray,
    *,
    decay: str,
    sigma: float,
    min_score: float,
    agnostic: bool = False,
) -> Detections:
    """Repeatedly keep the highest-scoring box, and decay the scores of the boxes of its class that overlap it.

    Args:
        decay: `gaussian` multiplies a score by `exp(-IoU**2 / sigma)`, and `linear` by `1 - IoU` if the IoU exceeds
            the threshold.
        min_score: The score below which a box is dropped.
    """
    raise NotImplementedError


@operation
def apply_inter_class_nms(
    detections: Detections,
    iou_thresholds: np.ndarray,
    *,
    class_groups: Sequence[Sequence[int] | np.ndarray] | None,
    priority: Sequence[int] | np.ndarray | None,
    priority_min_score: float,
    demotion_factor: float,
    suppressor_min_score: float,
) -> Detections:
    """Suppress each box that a kept box of another class overlaps by more than the threshold of that class.

    Args:
        class_groups: Only classes that share a group suppress each other. None is one group of all classes.
        priority: Class ids that take precedence over higher scores, the earlier over the later.
        priority_min_score: The minimum score for `priority` to apply to a box.
        demotion_factor: If above 0, a suppressed box is kept and its score is multiplied by this factor.
        suppressor_min_score: The minimum score for a box to suppress another.
    """
    raise NotImplementedError


@operation
def apply_wbf(
    detections: Detections,
    iou_thresholds: np.ndarray,
    *,
    view_weights: np.ndarray,
    min_score: float,
    formula: str,
    agnostic: bool = False,
) -> Detections:
    """Return one box per cluster of overlapping boxes: their mean, weighted by score times view weight.

    Args:
        detections: Boxes with the field `view_index`. A fused box has the other fields of its first member.
        min_score: The score below which a box is left out.
        formula: The value of `FusedScore` that gives a cluster's score.
    """
    raise NotImplementedError


@operation
def apply_voting(
    detections: Detections,
    iou_thresholds: np.ndarray,
    *,
    voters: Detections,
    view_weights: np.ndarray,
    min_score: float,
) -> tuple[Detections, np.ndarray]:
    """Move each box that scores at least `min_score` to the weighted mean of the `voters` that overlap it.

    Returns:
        The moved boxes, and each box's view agreement: the weighted mean over the views of their highest voter score,
        divided by the highest voter score of any view.
    """
    raise NotImplementedError


@operation
def merge_truncated_boxes(detections: Detections, crops: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    """Return one image's boxes, each extended from a tile boundary to where another pass saw the object end.

    `crops` is the `(N, 4)` region of each box's pass. The fragments of an object then coincide, and the recipe's steps
    reduce them to one box. A fragment that no other pass confirms is unchanged. The boxes need not be sorted. A graph
    has no tiles, so only the Numba back end implements this.
    """
    raise NotImplementedError
