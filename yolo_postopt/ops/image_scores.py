"""The score of a whole image, which a recipe's `image_conf` is compared with."""

import numpy as np

from yolo_postopt.ops.dispatch import is_member, operation
from yolo_postopt.structures.detections import Detections


def score_images(candidates: Detections, view_weights: np.ndarray, classes: tuple[int, ...] | None) -> np.ndarray:
    """Return per image the weighted mean, over the sources, of the score of their best candidate of `classes`."""
    if classes is not None:
        candidates = candidates.filter(is_member(candidates.classes, classes))
    view_count = len(view_weights)
    best_scores = np.zeros(candidates.image_count * view_count, np.float32)
    np.maximum.at(best_scores, candidates.get_image_indices() * view_count + candidates.view_index, candidates.scores)
    return (best_scores.reshape(-1, view_count) @ view_weights).astype(np.float32)


@operation
def compute_image_scores(
    detections: Detections, candidates: Detections, view_weights: np.ndarray, classes: tuple[int, ...] | None
) -> np.ndarray:
    """Return for each of `detections` the value of `score_images` for its image."""
    return score_images(candidates, view_weights, classes)[detections.get_image_indices()]
