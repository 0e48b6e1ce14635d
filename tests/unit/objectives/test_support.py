"""A study changes only what its ground truth supports."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.plans import compile_plan
from helpers.scenes import create_capture, create_noisy_capture
from helpers.synthetic_study import TEST_CAPTURE, TUNING_CAPTURE, run_synthetic_study

from yolo_postopt import Recipe
from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.report.console import format_study

OBJECTIVES = [
    {},
    {"objective": "count"},
    {"objective": "cost"},
    {"objective": "precision", "min_recall": 0.7},
    {"objective": lambda metrics: metrics["precision"] + metrics["recall"]},
]


def list_reported_scores(recipe, class_id):
    matches = Replay(TEST_CAPTURE, BASELINE_VIEW_INDICES).evaluate(recipe).thresholded_matches
    return matches.scores[matches.classes == class_id].tolist()


@pytest.mark.parametrize("options", OBJECTIVES, ids=lambda options: str(options.get("objective"))[:9])
@pytest.mark.parametrize("ground_truth_count", [0, 2])
@pytest.mark.parametrize(("methods", "preset"), [("nms,vote,rescore", "nms"), (None, "auto")])
def test_untuned_class_keeps_detections_of_preset(options, ground_truth_count, methods, preset):
    classes = TUNING_CAPTURE.ground_truth.classes
    is_kept = (classes != 1) | ((classes == 1).cumsum() <= ground_truth_count)
    capture = replace(TUNING_CAPTURE, ground_truth=TUNING_CAPTURE.ground_truth.filter(is_kept))
    outcome = run_synthetic_study(capture, methods=methods, **options)
    expected = list_reported_scores(Recipe.load(preset), 1)
    assert expected
    assert list_reported_scores(outcome.recipe, 1) == pytest.approx(expected, abs=1e-6)
    assert list_reported_scores(outcome.recipe, 0) != list_reported_scores(Recipe.load(preset), 0)
    assert "are left untuned: b." in format_study(outcome.results, outcome.recipe)


@pytest.mark.parametrize("method", ["rescore", "refine"])
def test_learned_step_keeps_confident_box_outside_fitted_size_range(method):
    """In the tuning images, the smaller a box is, the more likely it is a false positive. `fbeta` has no `trust`."""
    rng = np.random.default_rng(0)
    corners = np.arange(5)[:, None] * [120.0, 0]
    images = []
    for _ in range(60):
        sides = rng.uniform(60, 110, (5, 1))
        boxes = np.hstack([corners, corners + sides])
        is_object = sides[:, 0] > rng.normal(80, 5, 5)
        images.append((boxes, rng.uniform(0.3, 0.9, 5), [0] * 5, boxes[is_object], [0] * is_object.sum()))
    recipe = run_synthetic_study(create_capture(images, ("a",)), methods=method, objective="fbeta", beta=1).recipe

    def is_reported(side, score):
        """Test a box among others of the usual sizes, because `refine` also compares a box with the others."""
        sides = np.array([side, 75, 85, 95, 105])[:, None]
        boxes = np.hstack([corners, corners + sides])
        return 0 in recipe.apply(boxes, [score, *[0.6] * 4], [0] * 5, image_shape=(640, 640)).index

    assert [is_reported(*case) for case in ((105, 0.6), (68, 0.6), (20, 0.6), (20, 0.2))] == [True, False, True, False]


def test_class_without_ground_truth_does_not_shift_thresholds():
    capture = create_noisy_capture(0, 80, classes=(0, 2), low_confidence_class=2)
    recipe = run_synthetic_study(capture, trials=5, methods="nms").recipe
    assert set(recipe.class_conf) == {"a", "c"}
    thresholds = compile_plan(recipe, capture.names).score_thresholds
    assert thresholds[1:3] == pytest.approx([0.25, recipe.class_conf["c"]])
