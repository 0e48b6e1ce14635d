"""Compiling a recipe into a plan, and running the plan."""

import numpy as np
import pytest
from helpers.plans import create_candidates, run_recipe
from helpers.scenes import create_capture, create_clustered_boxes
from hypothesis import given
from hypothesis import strategies as st

from yolo_postopt import Recipe
from yolo_postopt.inference.plan import Mode, compile_recipe
from yolo_postopt.structures.model_spec import ModelSpec

SINGLE_PASS_PRESETS = ["nms", "soft-nms", "soft-nms-linear", "diou-nms", "wbf", "inter-class"]
AUTO_NMS = [{"nms": {"iou": "auto"}}]


@pytest.mark.parametrize(
    ("fields", "val_iou", "predict_iou"),
    [
        ({}, 0.7, 0.5),
        ({"input": {"predict_iou": 0.4}}, 0.7, 0.4),
        ({"input": {"predict_iou": 0.0}}, 0.7, 0.0),
        ({"input": {"predict_iou": 0.4, "multi_label": False}}, 0.4, 0.4),
        ({"names": ["a"]}, 0.7, 0.7),
        ({"names": ["a"], "input": {"predict_iou": 0.4}}, 0.7, 0.4),
        ({"steps": [{"nms": {"iou": 0.6}}], "input": {"predict_iou": 0.4}}, 0.6, 0.6),
    ],
    ids=str,
)
def test_compile_recipe_resolves_auto_iou_by_mode(fields, val_iou, predict_iou):
    recipe = Recipe(**{"steps": AUTO_NMS} | fields)
    model_spec = ModelSpec(("a",), predict_iou=0.5)
    for mode, expected in ((Mode.VAL, val_iou), (Mode.PREDICT, predict_iou)):
        assert compile_recipe(recipe, model_spec, mode).steps[0].compiled == pytest.approx([expected])


@pytest.mark.parametrize("fields", [{"steps": AUTO_NMS}, {"steps": [], "untuned_classes": ["0"]}], ids=str)
@pytest.mark.parametrize("predict_iou", [0.4, 0.8])
def test_run_plan_suppresses_at_predict_iou(fields, predict_iou):
    candidates = create_candidates(0)
    candidates = candidates.filter(candidates.detections.classes == 0)
    actual = run_recipe(Recipe(**fields, input={"predict_iou": predict_iou}), candidates, Mode.PREDICT)
    expected = run_recipe(Recipe(steps=[{"nms": {"iou": predict_iou}}]), candidates, Mode.PREDICT)
    assert actual.index.tolist() == expected.index.tolist() != []


@given(
    st.integers(0, 999),
    st.permutations(["nms", "soft_nms", "wbf", "vote", "rescore", "inter_class_nms"]),
    st.integers(1, 4),
)
def test_run_plan_output_is_unchanged_by_dropping_low_scores_early(seed, names, count):
    rescore_parameters = {"coefficients": {"bias": 2, "score": 0.7, "support_50": 0.5, "shadow": -3}, "max_lift": 4}
    parameters = {
        "rescore": rescore_parameters,
        "inter_class_nms": {"iou": 0.4, "priority": [1] if seed % 2 else [], "priority_floor": 0},
    }
    recipe = Recipe(steps=[{name: parameters.get(name)} for name in names[:count]], conf=0.3)
    candidates = create_candidates(seed)
    actual = run_recipe(recipe, candidates, Mode.PREDICT)
    expected = run_recipe(recipe, candidates, Mode.VAL).filter_by_score(0.3)
    np.testing.assert_allclose(actual.boxes, expected.boxes, rtol=1e-6)
    np.testing.assert_allclose(actual.scores, expected.scores, rtol=1e-5)


@pytest.mark.parametrize("preset", SINGLE_PASS_PRESETS)
def test_run_plan_gives_same_result_in_dense_batch_as_for_single_image(preset):
    capture = create_capture([(*create_clustered_boxes(seed, 15_000, 2_000), [], []) for seed in range(8)])
    recipe = Recipe.load(preset)
    expected = run_recipe(recipe, capture.select_images(np.array([7])).candidates)
    assert len(expected) == 300
    np.testing.assert_array_equal(run_recipe(recipe, capture.candidates).select_image(7).boxes, expected.boxes)
