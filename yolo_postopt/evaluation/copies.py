"""Exact copies among the images of a capture. They add no evidence, so nothing is fitted on them."""

import numpy as np

from yolo_postopt.evaluation.capture import Capture

_COMPARED_CANDIDATE_COUNT = 3
_SCORE_DECIMALS = 3  # the network's output for an image differs in its last digits between batches


def find_distinct_images(capture: Capture) -> np.ndarray:
    """Return the ascending indices of the images that no earlier one of their group equals in labels and output."""
    groups = capture.get_group_ids()
    is_distinct = np.ones(len(capture), np.bool_)
    signatures = set()
    for image in np.flatnonzero(np.bincount(groups)[groups] > 1).tolist():
        labels = capture.ground_truth.select_image(image)
        best = capture.candidates.detections.select_image(image).select_top(_COMPARED_CANDIDATE_COUNT)
        arrays = labels.boxes, labels.classes, best.boxes.round(), best.scores.round(_SCORE_DECIMALS)
        signature = (groups[image], *(array.tobytes() for array in arrays))
        is_distinct[image] = signature not in signatures or not (len(labels) or len(best))
        signatures.add(signature)
    return np.flatnonzero(is_distinct)
