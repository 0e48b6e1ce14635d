"""Exact copies among the images of a capture. They add no evidence, so nothing is fitted on them."""

import numpy as np

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.structures.detections import Detections

_COMPARED_CANDIDATE_COUNT = 3
_SCORE_DECIMALS = 3  # the network's output for an image differs in its last digits between batches


def _compute_signature(labels: Detections, top_candidates: Detections) -> tuple[bytes, ...]:
    """Return a hashable value that is equal for copies of one image."""
    return (
        labels.boxes.tobytes(),
        labels.classes.tobytes(),
        top_candidates.boxes.round().tobytes(),
        top_candidates.scores.round(_SCORE_DECIMALS).tobytes(),
    )


def find_distinct_images(capture: Capture) -> np.ndarray:
    """Return the ascending indices of the images that no earlier one of their group equals in labels and output."""
    groups = capture.get_group_ids()
    has_related_image = np.bincount(groups)[groups] > 1
    is_distinct = np.ones(len(capture), np.bool_)
    seen_keys = set()
    for image in np.flatnonzero(has_related_image).tolist():
        labels = capture.ground_truth.select_image(image)
        top_candidates = capture.candidates.detections.select_image(image).select_top(_COMPARED_CANDIDATE_COUNT)
        if not len(labels) and not len(top_candidates):
            continue
        key = (groups[image], _compute_signature(labels, top_candidates))
        is_distinct[image] = key not in seen_keys
        seen_keys.add(key)
    return np.flatnonzero(is_distinct)
