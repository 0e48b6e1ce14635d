"""A new per-box field needs no change to the code that carries boxes."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.plans import run_recipe
from helpers.scenes import create_noisy_capture

from yolo_postopt import Recipe
from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.storage import load_capture, save_capture
from yolo_postopt.inference.plan import Mode
from yolo_postopt.steps.base import STEP_TYPES


def create_tagged_capture(seed):
    """Return a capture whose candidates have the field `tag`, which can be recomputed from `boxes`."""
    capture = create_noisy_capture(seed, 6)
    detections = capture.candidates.detections
    tagged = detections.replace(tag=detections.boxes[:, :2] * 2)
    return replace(capture, candidates=capture.candidates.replace_detections(tagged))


def assert_tags_match_boxes(detections):
    assert len(detections)
    np.testing.assert_array_equal(detections.tag, detections.boxes[:, :2] * 2)


@pytest.mark.parametrize("untuned_classes", [[], ["1"]], ids=str)
@pytest.mark.parametrize("step", STEP_TYPES)
def test_new_field_survives_run_plan(step, untuned_classes):
    candidates = create_tagged_capture(0).candidates
    recipe = Recipe(steps=[step], untuned_classes=untuned_classes, max_det=20)
    detections = run_recipe(recipe, candidates, Mode.INSPECT)
    assert 0 < len(detections) < len(candidates.detections)
    np.testing.assert_array_equal(detections.tag, candidates.detections.tag[detections.index])


def test_new_field_survives_select_images():
    assert_tags_match_boxes(create_tagged_capture(0).select_images(np.array([4, 1, 1])).candidates.detections)


def test_new_field_survives_concatenate():
    capture = Capture.concatenate([create_tagged_capture(0), create_tagged_capture(1)])
    assert len(capture) == 12
    assert_tags_match_boxes(capture.candidates.detections)


def test_new_field_survives_save_and_load_capture(tmp_path):
    save_capture([create_tagged_capture(0), create_tagged_capture(1)], tmp_path / "capture")
    assert_tags_match_boxes(load_capture(tmp_path / "capture").candidates.detections)
