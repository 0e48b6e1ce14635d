"""The score of a whole image, which a recipe's `image_conf` is compared with."""

import numpy as np

from yolo_postopt.ops.dispatch import is_member, operation
from yolo_postopt.structures.detections import Detections


@operation
def compute_image_scores(
    detections: Detections, candidates: Detections, source_weights: np.ndarray, classes: tuple[int, ...] | None
) -> np.ndarray:
    """Return per box its image's score: the weighted mean over the sources of their best candidate of `classes`."""
    if classes is not None:
        candidates = candidates.filter(is_member(candidates.classes, classes))
    source_count = len(source_weights)
    best_scores = np.zeros(candidates.image_count * source_count, np.float32)
    np.maximum.at(best_scores, candidates.get_image_indices() * source_count + candidates.source, candidates.scores)
    image_scores = best_scores.reshape(-1, source_count) @ source_weights
    return image_scores.astype(np.float32)[detections.get_image_indices()]
