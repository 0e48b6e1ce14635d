"""The step `refine` with its prior, and the preset `auto`."""

import hashlib
from pathlib import Path

import numpy as np
import pytest
from helpers.plans import compile_plan, create_candidates, run_recipe
from helpers.scenes import create_clustered_boxes

from yolo_postopt import PostoptError, Recipe
from yolo_postopt.evaluation.tracing import Trace
from yolo_postopt.inference.plan import Mode
from yolo_postopt.integrations.ultralytics.arguments import override_steps
from yolo_postopt.steps.refine import LATEST_PRIOR, PRIOR_DIRECTORY, Refine, encode_weights, load_prior

AUTO = Recipe.load("auto")
# Stored recipes refer to these files, and rely on the features that they were fitted on.
RELEASED_PRIORS = {"1.npz": "03bb94e86d6bb434", "2.npz": "91323c4761af8986"}
RELEASED_OUTPUT = [
    [178.388, 316.268, 235.442, 358.731, 0.953],
    [81.544, 279.797, 119.353, 365.56, 0.939],
    [195.14, 97.342, 254.445, 211.626, 0.929],
]


def test_released_priors_are_unchanged_and_small():
    paths = list(PRIOR_DIRECTORY.iterdir())
    assert {path.name: hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in paths} == RELEASED_PRIORS
    assert max(path.stat().st_size for path in paths) < 200_000


def test_step_without_parameters_keeps_first_prior_and_its_output():
    result = Recipe(steps=["nms", "refine"]).apply(*create_clustered_boxes(0))
    np.testing.assert_allclose(np.column_stack([result.boxes, result.scores])[:3], RELEASED_OUTPUT, atol=2e-3)


def test_auto_is_fallback_of_latest_prior():
    assert AUTO.steps[-1].prior == LATEST_PRIOR
    assert AUTO.fallback == (AUTO.steps, AUTO.conf)


def create_object(count=10):
    """Candidates around the box (100, 100, 200, 200), of which the best is 6 pixels off."""
    boxes = np.array([100, 100, 200, 200]) + np.random.default_rng(0).normal(0, 2, (count, 4))
    boxes[0] = 106, 100, 206, 200
    return boxes, np.linspace(0.8, 0.7, count)


def test_auto_reports_one_box_per_object_and_moves_it_toward_its_candidates():
    boxes, scores = create_object()
    result = AUTO.apply(boxes, scores)
    assert len(result) == 1
    true_box = [100, 100, 200, 200]
    refined_error = np.abs(result.boxes[0] - true_box).sum()
    original_error = np.abs(boxes[result.index[0]] - true_box).sum()
    assert refined_error < original_error


@pytest.mark.parametrize("score", [0.3, 0.8, 0.999, 1.0])
@pytest.mark.parametrize("iou", [0.7, 0.8, 0.94])
def test_auto_reports_one_of_two_overlapping_boxes_of_any_score(iou, score):
    shift = 100 * (1 - iou) / (1 + iou)
    assert len(AUTO.apply([[0, 0, 100, 100], [shift, 0, 100 + shift, 100]], [score, score])) == 1


def test_latest_prior_does_not_lift_isolated_low_score_box_over_its_threshold():
    boxes, scores = create_object()
    assert len(AUTO.replace(image_conf=None).apply(boxes, scores / 4)) == 0
    assert len(Recipe(steps=[AUTO.steps[0], Refine(prior=1)], conf=0.3).apply(boxes, scores / 4)) == 1


def test_fallback_of_first_prior_keeps_its_threshold():
    assert Recipe(steps=["refine"]).fallback.conf == 0.3


@pytest.mark.parametrize("is_rotated", [False, True])
def test_boxes_stay_without_move_or_if_oriented(is_rotated):
    boxes, scores = create_object()
    if is_rotated:
        boxes = np.column_stack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2], np.full(len(boxes), 0.3)])
    result = Recipe(steps=["nms", {"refine": {"move": is_rotated}}]).apply(boxes, scores)
    assert result.scores[0] != np.float32(scores[result.index[0]])
    np.testing.assert_array_equal(result.boxes, boxes[result.index].astype("f"))


@pytest.mark.parametrize("conf", [0.0015, 0.004, 0.3])
def test_predict_equals_val_above_threshold(conf):
    candidates = create_candidates(1)
    candidates.detections.scores **= 2  # so that some boxes skip the network
    recipe = AUTO.replace(conf=conf)
    expected = run_recipe(recipe, candidates).filter_by_score(conf)
    actual = run_recipe(recipe, candidates, Mode.PREDICT)
    assert actual.index.tolist() == expected.index.tolist() != []
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-6)


def test_every_box_keeps_score_that_map_counts():
    candidates = create_candidates(1)
    candidates.detections.scores **= 2
    kept_count = len(run_recipe(Recipe(steps=AUTO.steps[:1]), candidates))
    assert len(run_recipe(AUTO, candidates)) == kept_count


def test_degenerate_boxes_and_extreme_scores_give_finite_output():
    boxes = [[0, 0, 0, 0], [5, 5, 1, 1], [0, 0, 1e6, 1e-6], [10, 10, 50, 50], [10, 10, 50, 50]]
    result = Recipe(steps=["refine"]).apply(boxes, [1, 0.5, 0.3, 1, 0.02], conf=0)
    assert len(result) == len(boxes)
    assert np.isfinite(result.boxes).all() and ((result.scores > 0) & (result.scores < 1)).all()
    assert len(AUTO.apply([], [])) == 0


def test_adapted_step_round_trips_through_file():
    step = Refine(weights=encode_weights(load_prior(1).weights), class_terms={"a": [0.5] * 10}, scale_range=(-2, 1))
    recipe = Recipe(steps=[step], names=["a"])
    recipe.save("recipe.yaml")
    assert Recipe.load(Path("recipe.yaml")) == recipe
    with pytest.raises(PostoptError, match="image_shape="):
        recipe.apply(*create_object())


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"prior": 99}, "not 99; upgrade"),
        ({"weights": "AAAA"}, "16-bit numbers"),
        ({"weights": "é"}, "16-bit numbers"),
        ({"class_terms": {"a": [1]}}, "at least 10"),
    ],
)
def test_invalid_parameters_are_rejected(parameters, message):
    with pytest.raises(PostoptError, match=message):
        AUTO.replace(steps=[{"refine": parameters}])


def test_agnostic_keeps_one_box_of_two_classes():
    boxes, scores = create_object()
    arguments = np.tile(boxes, (2, 1)), np.append(scores, scores - 0.01), np.repeat([3, 1], len(boxes))
    assert AUTO.apply(*arguments).classes.tolist() == [3, 1]
    agnostic = override_steps(AUTO, {"agnostic_nms": True}, is_agnostic=True, is_nms_free=False)
    assert agnostic.apply(*arguments).classes.tolist() == [3]


def test_trace_attributes_scores_of_untuned_class_to_refine():
    candidates = create_candidates(0)
    names = ("a", "b", "c")
    plan = compile_plan(AUTO.replace(untuned_classes=["a"]), names, Mode.INSPECT)
    stages = {stage.name: stage.detections for stage in Trace(plan, candidates, names).stages}
    is_changed = {name: item.scores != candidates.detections.scores[item.trace_id] for name, item in stages.items()}
    assert not is_changed["nms"].any()
    assert is_changed["refine"].all()
