"""The operations for which NumPy needs no kernel."""

import numpy as np

from yolo_postopt.ops.dispatch import implements, is_member, look_up, may_be_any
from yolo_postopt.ops.image_scores import compute_image_scores, score_images
from yolo_postopt.structures.class_map import look_up_classes
from yolo_postopt.structures.detections import Detections


@implements(look_up)
def _look_up(indices: np.ndarray, table: np.ndarray) -> np.ndarray:
    return look_up_classes(table, indices)


@implements(may_be_any)
def _may_be_any(mask: np.ndarray) -> bool:
    return bool(np.count_nonzero(mask))


@implements(score_images)
def _score_images(candidates: Detections, view_weights: np.ndarray, classes: tuple[int, ...] | None) -> np.ndarray:
    if classes is not None:
        candidates = candidates.filter(is_member(candidates.classes, classes))
    view_count = len(view_weights)
    best_scores = np.zeros(candidates.image_count * view_count, np.float32)
    np.maximum.at(best_scores, candidates.get_image_indices() * view_count + candidates.view_index, candidates.scores)
    return (best_scores.reshape(-1, view_count) @ view_weights).astype(np.float32)


@implements(compute_image_scores)
def _compute_image_scores(
    detections: Detections, candidates: Detections, view_weights: np.ndarray, classes: tuple[int, ...] | None
) -> np.ndarray:
    return _score_images(candidates, view_weights, classes)[detections.get_image_indices()]
