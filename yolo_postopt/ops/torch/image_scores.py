"""The score of a whole image, for padded tensors."""

import numpy as np
from torch import Tensor

from yolo_postopt.ops.dispatch import implements, is_member
from yolo_postopt.ops.image_scores import compute_image_scores
from yolo_postopt.ops.torch.padded import PaddedDetections


@implements(compute_image_scores)
def _compute_image_scores(
    detections: PaddedDetections,
    candidates: PaddedDetections,
    view_weights: np.ndarray,
    classes: tuple[int, ...] | None,
) -> Tensor:
    scores = candidates.scores.relu()
    if classes is not None:
        scores = scores * is_member(candidates.classes, classes).float()
    image_scores = detections.scores * 0
    for view_index in view_weights.nonzero()[0].tolist():
        best_scores = (scores * (candidates.view_index == view_index).float()).amax(1, keepdim=True)
        image_scores = image_scores + float(view_weights[view_index]) * best_scores
    return image_scores
