"""`run_study` on a synthetic capture."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.plans import compile_plan
from helpers.scenes import create_capture, create_noisy_capture
from helpers.synthetic_study import TEST_CAPTURE, TUNING_CAPTURE, compute_metrics, run_synthetic_study

from yolo_postopt import Recipe
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.report.console import create_results_table, describe_recipe
from yolo_postopt.structures.model_spec import ModelSpec
from yolo_postopt.study import runner
from yolo_postopt.study.spaces.step_space import list_methods

LARGE_TEST_CAPTURE = create_noisy_capture(1, 400)


def compute_out_of_sample_metrics(outcome):
    """Return the metrics of the baseline and of the tuned recipe on images that the study did not read."""
    recipes = outcome.view_space.create_baseline(), outcome.recipe
    return [compute_metrics(recipe, LARGE_TEST_CAPTURE, outcome.objective) for recipe in recipes]


def test_study_runs_baseline_first_and_every_method_and_its_gain_generalizes():
    outcome = run_synthetic_study(create_noisy_capture(7, 120), trials=20)  # a 90% interval misses for some seeds
    results = outcome.results.to_dict()
    before, after = compute_out_of_sample_metrics(outcome)
    assert outcome.trials[0].metrics["map"] == results["baseline"]["map"]
    tried_methods = {name for trial in outcome.trials for name in trial.method.split(" + ")}
    assert tried_methods == set(list_methods()) - {"vote", "rescore"}
    assert (results["verdict"], results["trials"]) == ("gain", 20)
    for name in ("map", "f1"):
        assert results["expected_gain"][name]["low"] - 0.01 < after[name] - before[name]
        assert after[name] - before[name] < results["expected_gain"][name]["high"] + 0.01
    for name in ("duplicates", "double_labels"):
        assert results["tuned"][name] <= results["baseline"][name]
    assert after["calibration_error"] < before["calibration_error"] * 2 / 3


def test_study_without_gain_returns_baseline():
    box = [[10, 10, 90, 90]]
    outcome = run_synthetic_study(create_capture([(box, [0.9], [0], box, [0])] * 10), trials=20)
    assert outcome.results.verdict == "none"
    assert outcome.recipe.replace(origin=None) == outcome.view_space.create_baseline()
    assert "The recipe is stock NMS" in outcome.results.conclusion.text


def test_study_reports_no_gain_on_pure_noise():
    """Scores and sizes are independent of the ground truth, so any gain on these images is selection bias."""
    rng = np.random.default_rng(0)
    images = []
    for _ in range(30):
        corners = np.stack(np.meshgrid(*[np.arange(4) * 150.0] * 2), -1).reshape(-1, 2)
        boxes = np.hstack([corners, corners + rng.uniform(40, 120, (16, 2))])
        classes = rng.integers(0, 3, 16)
        is_object = rng.random(16) < 0.5
        images.append((boxes, rng.uniform(0.3, 0.9, 16), classes, boxes[is_object], classes[is_object]))
    results = run_synthetic_study(create_capture(images), objective="map", trials=60).results.to_dict()
    assert results["verdict"] != "gain"


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "map"},
        {"objective": "MAP50"},
        {"objective": "f1"},
        {"objective": "fbeta", "beta": 2},
        {"objective": "cost", "miss_cost": "{a:5,default:2}"},
        {"objective": "count"},
        {"objective": lambda metrics: metrics["recall"] - metrics["false_alarms"] / 1000},
    ],
    ids=lambda options: str(options["objective"])[:9],
)
def test_objective_improves_out_of_sample(options):
    outcome = run_synthetic_study(**options, trials=20)
    before, after = compute_out_of_sample_metrics(outcome)
    assert outcome.objective.sign * (after["objective"] - before["objective"]) > 0
    assert outcome.results.expected_gain["objective"].value > 0
    assert after["f1"] > before["f1"]


@pytest.mark.parametrize(
    ("objective", "constrained_metric", "target"), [("precision", "recall", 0.8), ("recall", "precision", 0.9)]
)
def test_constraint_is_met_with_margin(objective, constrained_metric, target):
    outcome = run_synthetic_study(objective=objective, **{f"min_{constrained_metric}": target}, trials=20)
    assert outcome.results.tuned.to_dict()[constrained_metric] > outcome.results.constraints[0].bound >= target
    assert compute_out_of_sample_metrics(outcome)[1][constrained_metric] >= target


def test_precision_constraint_reports_background_fraction():
    fraction = np.mean(np.diff(TUNING_CAPTURE.ground_truth.offsets) == 0)
    results = run_synthetic_study(objective="recall", min_precision=0.8).results
    assert f"of which {fraction:.0%} are background" in results.conclusion.text


def test_study_searches_subset_of_large_capture_and_evaluates_all_images(monkeypatch):
    monkeypatch.setattr(runner, "STATISTICS", replace(STATISTICS, max_search_images=50))
    outcome = run_synthetic_study(trials=20)
    assert (outcome.results.searched_image_count, outcome.results.image_count) == (50, 120)
    assert outcome.results.tuned.to_dict() == compute_metrics(outcome.recipe, TUNING_CAPTURE, outcome.objective)


@pytest.mark.parametrize("options", [{"objective": "precision", "min_recall": 0.9}, {"objective": "cost"}], ids=str)
def test_results_table_gain_is_difference_of_two_columns(options):
    results = run_synthetic_study(**options).results
    has_constraint = "min_recall" in options
    heading, *rows = create_results_table(results)
    tuned_index = heading.index("tuned")
    baseline_index = tuned_index - 1 if has_constraint else heading.index("stock")
    for row in rows:
        expected_cell, gain_cell = row[tuned_index + 1 : tuned_index + 3]
        if not gain_cell or expected_cell == "100.0":  # the expected value is clipped there
            continue
        difference = float(expected_cell) - float(row[baseline_index])
        gain = float(gain_cell.split()[0])
        if row[0] == "cost":
            assert -difference == pytest.approx(gain, abs=0.02)
        else:
            assert difference == pytest.approx(gain, abs=0.11)
    assert ("conf=" in heading[tuned_index - 1]) == has_constraint == (results.floor is not None)
    assert ("cost per image falls from" in results.conclusion.text) != has_constraint


def transform_scores(capture, transform):
    detections = capture.candidates.detections.replace(scores=transform(capture.candidates.detections.scores))
    return replace(capture, candidates=replace(capture.candidates, detections=detections))


def test_contradicting_holdout_changes_verdict():
    overconfident = transform_scores(TUNING_CAPTURE, lambda scores: scores**0.1)
    overconfident_holdout = transform_scores(TEST_CAPTURE, lambda scores: scores**0.1)
    assert run_synthetic_study(overconfident, overconfident_holdout, objective="f1").results.verdict == "gain"
    # The objective `f1` has `trust`, which would keep the tuned threshold from the holdout's lower scores.
    outcome = run_synthetic_study(overconfident, TEST_CAPTURE, objective="fbeta", beta=1, methods="nms")
    assert outcome.results.verdict == "none"
    assert outcome.recipe.replace(origin=None) == outcome.view_space.create_baseline()
    assert outcome.results.holdout.gain["f1"].high < 0
    results = run_synthetic_study(
        overconfident, TEST_CAPTURE, objective="precision", min_recall=0.8, methods="nms"
    ).results.to_dict()
    assert (results["verdict"], results["conclusion"]["exit_status"]) == ("infeasible", 1)


def test_grouped_copies_do_not_narrow_interval_or_constraint_margin():
    scenes = create_noisy_capture(0, 20)
    copies = replace(scenes.select_images(np.arange(20).repeat(5)), groups=np.arange(20).repeat(5))
    widths = []
    margins = []
    for capture in (scenes, copies, replace(copies, groups=None)):
        results = run_synthetic_study(capture, objective="precision", min_recall=0.6).results.to_dict()
        widths.append(results["expected_gain"]["map"]["high"] - results["expected_gain"]["map"]["low"])
        margins.append(results["tuned"]["recall"] - results["floor"]["bound"])
    assert widths[1] > 1.5 * widths[2]
    assert widths[1] == pytest.approx(widths[0], rel=0.3)
    assert margins[1] > 1.5 * margins[2]


def test_single_group_gives_no_gain_estimate():
    tuning = replace(TUNING_CAPTURE, groups=np.zeros(len(TUNING_CAPTURE), int))
    holdout = replace(TEST_CAPTURE, groups=np.zeros(len(TEST_CAPTURE), int))
    results = run_synthetic_study(tuning, holdout).results.to_dict()
    assert results["holdout"]["gain"]["f1"]["high"] - results["holdout"]["gain"]["f1"]["low"] > 0.01
    assert (results["verdict"], results["groups"], results["conclusion"]["shows_gain"]) == ("uncertain", 1, False)


def test_repeated_and_numeric_class_names_get_separate_thresholds():
    capture = create_noisy_capture(0, 150, names=("1", "x", "x"), low_confidence_class=1)
    recipe = run_synthetic_study(capture, methods="nms").recipe
    recipe.save("recipe.yaml")
    actual = compile_plan(Recipe.load("recipe.yaml"), capture.names).score_thresholds
    renamed = replace(capture, model_spec=ModelSpec(("a", "b", "c")))
    expected = compile_plan(run_synthetic_study(renamed, methods="nms").recipe).score_thresholds
    assert actual.tolist() == expected.tolist()
    assert len(set(actual[:3])) == 3


def test_describe_recipe_formats_per_class_parameters():
    assert describe_recipe(Recipe(steps=[{"nms": {"iou": {"default": 0.7, "dent": 0.5}}}])) == "nms iou=0.7 (dent 0.5)"
