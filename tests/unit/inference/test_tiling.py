"""Merging boxes at tile boundaries."""

import numpy as np

from yolo_postopt.ops.boxes import merge_truncated_boxes
from yolo_postopt.ops.validation import validate_detections


def test_merge_truncated_boxes_merges_fragments_but_not_neighbors():
    left = [0, 0, 200, 200]
    right = [160, 0, 360, 200]
    detections = validate_detections([[100, 50, 200, 90], [160, 50, 280, 90], [160, 120, 300, 160]], [0.8] * 3, None)
    merged = merge_truncated_boxes(detections, np.array([left, right, right], "f"), (360, 200))
    assert merged.tolist() == [[100, 50, 280, 90], [100, 50, 280, 90], [160, 120, 300, 160]]
