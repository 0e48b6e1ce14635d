"""`check` with labels, on synthetic captures."""

import re
from dataclasses import replace
from functools import cache

import pytest
from helpers.scenes import create_noisy_capture
from helpers.synthetic_study import TEST_CAPTURE, run_synthetic_study

from yolo_postopt import Recipe
from yolo_postopt.checks.acceptance import check_acceptance
from yolo_postopt.checks.captured_recipe import CapturedRecipe
from yolo_postopt.options import CheckOptions
from yolo_postopt.recipe.counting import CountingRules
from yolo_postopt.report.acceptance import serialize_acceptance

BASELINE = Recipe(steps=[{"nms": {"iou": 0.7, "stock": True}}], conf=0.25)


@cache
def tune_recipe(**options):
    """`refine` would make up for the lower scores and the stricter `match_iou` that these tests simulate."""
    return run_synthetic_study(trials=3, methods="nms,vote,rescore,inter-class", **options).recipe


def resolve_options(recipe, **options):
    check_options = CheckOptions("model.pt", recipe, data="data.yaml", **options)
    return check_options.inherit_rules(CountingRules.from_recipes([recipe], check_options.match_iou))


def run_check(recipe, capture=TEST_CAPTURE, **options):
    tuned, baseline = (CapturedRecipe(item, capture, (0,)) for item in (recipe, BASELINE))
    return check_acceptance(tuned, baseline, resolve_options(recipe, **options), 0)


@pytest.mark.parametrize(
    "options",
    [{}, {"objective": "precision", "min_recall": 0.8}, {"objective": "cost", "false_alarm_cost": "{a:30}"}],
    ids=str,
)
def test_check_passes_same_detector_on_new_images(options):
    recipe = tune_recipe(**options)
    recipe.save("recipe.yaml")
    assert Recipe.load("recipe.yaml") == recipe
    assert [run_check(recipe, create_noisy_capture(seed, 100)).failures for seed in (1, 2, 3)] == [[]] * 3


def test_check_names_collapsed_class_only():
    result = run_check(tune_recipe(), create_noisy_capture(1, 100, low_confidence_class=1))
    assert (result.passed, result.failed_classes) == (False, ["b"])


def test_check_fails_objective_that_is_worse_than_recorded():
    result = run_check(tune_recipe(objective="cost", miss_cost=5), create_noisy_capture(1, 100, low_confidence_class=1))
    assert re.fullmatch(
        r"Here cost per image is [\d.]+, worse than the [\d.]+ recorded.", serialize_acceptance(result)["failures"][0]
    )


def test_check_fails_broken_constraint_and_leaves_close_one_undecided():
    recipe = tune_recipe()
    recall = run_check(recipe).tuned.recall
    undecided, broken = (run_check(recipe, min_recall=recall + excess) for excess in (0.002, 0.02))
    assert (undecided.outcome, undecided.passed, undecided.constraints[0].is_met) == ("undecided", False, False)
    assert "cannot decide" in serialize_acceptance(undecided)["undecided"][0]
    assert [text[:22] for text in serialize_acceptance(broken)["failures"]] == ["A constraint is broken"]
    assert broken.outcome == "not_met"


def test_check_passes_constraint_only_if_its_lower_bound_reaches_the_target():
    recipe = tune_recipe()
    recall = run_check(recipe).tuned.recall
    reached, proven = (serialize_acceptance(run_check(recipe, min_recall=recall - margin)) for margin in (0.002, 0.1))
    assert (reached["outcome"], reached["constraints"][0]["met"]) == ("undecided", False)
    assert "more images like these would prove it" in reached["undecided"][0]
    assert (proven["outcome"], proven["constraints"][0]["met"]) == ("met", True)


def test_check_of_few_images_is_undecided():
    assert run_check(tune_recipe(), create_noisy_capture(1, 6)).outcome == "undecided"


def test_check_fails_false_positives_of_class_without_labels_and_notes_its_constraint():
    recipe = tune_recipe(min_recall="{default:0.5}")
    capture = create_noisy_capture(1, 100, classes=(0, 1))
    result = run_check(recipe, capture)
    assert (result.outcome, [item.class_name for item in result.constraints]) == ("undecided", ["a", "b", "c"])
    assert "the recall of 'c' cannot be measured" in serialize_acceptance(result)["undecided"][0]
    unlabeled = replace(
        TEST_CAPTURE, ground_truth=TEST_CAPTURE.ground_truth.filter(TEST_CAPTURE.ground_truth.classes < 2)
    )
    assert "Most false positives are 'c'" in serialize_acceptance(run_check(recipe, unlabeled))["failures"][-1]


def test_check_gives_infeasible_recipe_no_allowance_for_noise():
    recipe = tune_recipe(min_recall=0.999).replace(conf=0.6, class_conf={})
    recall = run_check(recipe).tuned.recall
    assert recipe.origin.verdict == "infeasible"
    outcomes = [run_check(recipe, min_recall=recall + excess).constraints[0].outcome for excess in (-0.001, 0.001)]
    assert outcomes == ["undecided", "not_met"]


def test_check_fails_precision_constraint_without_any_box():
    result = run_check(Recipe(steps=["nms"], conf=1), min_precision=0.5)
    assert "precision cannot be measured, as there is no box" in serialize_acceptance(result)["failures"][0]


def test_check_does_not_trust_record_of_few_labels():
    recipe = tune_recipe()
    capture = create_noisy_capture(1, 100, low_confidence_class=1)
    records = {"b": {"groups": 2, "recall": (1, 2), "precision": (1, 2), "f1_gain": (0, 0)}}
    result = run_check(recipe.replace(origin={"expected_classes": records}, class_conf={"b": 0.99}), capture)
    assert result.classes[1].tuned.recall < 0.1
    assert not any("recorded" in text for text in serialize_acceptance(result)["failures"])


def test_check_compares_recipe_without_origin_with_stock():
    result = run_check(Recipe(steps=[{"nms": {"iou": 0.4}}], conf=0.25, class_conf={"c": 0.95}))
    assert result.failed_classes == ["c"]
    assert "worse than with stock NMS" in serialize_acceptance(result)["failures"][-1]
    assert "records no objective" in serialize_acceptance(result)["notes"][0]


def test_check_ignores_record_of_other_options():
    result = run_check(tune_recipe(), match_iou=0.8)
    assert result.tuned.recall < tune_recipe().origin.expected["recall"][0] - 0.2
    assert not any("recorded" in text for text in serialize_acceptance(result)["failures"])


def test_explicit_objective_replaces_recorded_options_and_keeps_constraints():
    recipe = Recipe(steps=[], origin={"objective": "cost", "miss_cost": 5, "min_recall": {"a": 0.9}})
    assert resolve_options(recipe, objective="f1").to_objective_settings() == {
        "objective": "f1",
        "min_recall": {"a": 0.9},
    }
