"""The `vote` step."""

import numpy as np
from helpers import naive
from helpers.scenes import create_clustered_boxes

from yolo_postopt import Recipe


def test_vote_matches_reference_implementation():
    inputs = create_clustered_boxes(9)
    result = Recipe(steps=[{"nms": {"iou": 0.5}}, {"vote": {"iou": 0.6}}], conf=0.001).apply(*inputs)
    kept_rows, _, _ = naive.nms(*inputs, iou=0.5)
    np.testing.assert_allclose(result.boxes, naive.vote_boxes(kept_rows, *inputs, iou=0.6), atol=1e-3)


def test_vote_does_not_move_boxes_below_floor():
    inputs = create_clustered_boxes(9)
    unvoted, voted, voted_above_floor = (
        Recipe(steps=["nms", *step], conf=0).apply(*inputs) for step in ([], ["vote"], [{"vote": {"floor": 0.3}}])
    )
    np.testing.assert_array_equal(
        voted_above_floor.boxes, np.where(unvoted.scores[:, None] >= 0.3, voted.boxes, unvoted.boxes)
    )
