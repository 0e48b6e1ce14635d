"""`Recipe.apply` on boxes and on raw output."""

import numpy as np
import pytest
from helpers.scenes import create_clustered_boxes

from yolo_postopt import Recipe

BOX = [0, 0, 100, 100]
SINGLE_PASS_PRESETS = ["nms", "soft-nms", "soft-nms-linear", "diou-nms", "wbf", "inter-class"]


@pytest.mark.parametrize("preset", SINGLE_PASS_PRESETS)
def test_apply_separates_classes_at_large_coordinates(preset):
    result = Recipe.load(preset).apply([[7700, 7700, 7800, 7800], [20, 20, 120, 120]], [0.9, 0.8], [0, 1])
    assert result.scores == pytest.approx([0.9, 0.8])


@pytest.mark.parametrize(("preset", "count"), [("inter-class", 1), ("nms", 2)])
def test_apply_runs_steps_on_nms_free_output(preset, count):
    output = np.array([[[*BOX, 0.9, 0], [*BOX, 0.8, 1]]])
    assert len(Recipe.load(preset).apply(output, image_shape=(640, 640), input_size=640)) == count


@pytest.mark.parametrize("steps", [["nms"], ["soft_nms"], ["wbf"], ["nms", "vote"], ["nms", "inter_class_nms"]])
def test_apply_conf_only_filters_output_of_steps(steps):
    unfiltered, filtered = (Recipe(steps=steps).apply(*create_clustered_boxes(0), conf=conf) for conf in (0.001, 0.4))
    np.testing.assert_array_equal(filtered.boxes, unfiltered.boxes[unfiltered.scores > 0.4])


def test_apply_tta_average_keeps_separate_objects_of_one_class():
    boxes = [[0, 0, 100, 100], [10, 0, 110, 100], [300, 0, 400, 100]]
    result = Recipe.load("tta-average").replace(views=[]).apply(boxes, [0.9, 0.3, 0.5], [0, 0, 0])
    np.testing.assert_allclose(result.boxes, [[2.5, 0, 102.5, 100], boxes[2]])
    assert result.scores == pytest.approx([0.75, 0.5])
