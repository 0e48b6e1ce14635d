"""The score of a whole image, which a recipe's `image_conf` is compared with."""

import numpy as np

from yolo_postopt.ops.dispatch import operation
from yolo_postopt.structures.detections import Detections


@operation
def score_images(candidates: Detections, view_weights: np.ndarray, classes: tuple[int, ...] | None) -> np.ndarray:
    """Return each image's score: the weighted mean, over the views, of their highest candidate score in `classes`.

    Only the Numba back end implements this.
    """
    raise NotImplementedError


@operation
def compute_image_scores(
    detections: Detections, candidates: Detections, view_weights: np.ndarray, classes: tuple[int, ...] | None
) -> np.ndarray:
    """Return for each of `detections` the score of its image, which `score_images` defines."""
    raise NotImplementedError
