"""Constraints on recall and precision: their thresholds, their bounds and what a study says of them."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.scenes import create_noisy_capture
from helpers.synthetic_study import TEST_CAPTURE, TUNING_CAPTURE, compute_metrics, run_synthetic_study

from yolo_postopt import PostoptError, Recipe
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.objectives.config import ObjectiveConfig
from yolo_postopt.objectives.constrained_thresholds import ConstrainedSolver
from yolo_postopt.objectives.constraints import ConstraintSet
from yolo_postopt.report.console import create_results_table

RECIPE = Recipe(steps=[{"nms": {"iou": 0.4}}])
INITIAL_THRESHOLDS = np.array([[0.3, 0.5, 0.4, 0.4]])


def solve_thresholds(capture=TUNING_CAPTURE, maximized_metric=None, **options):
    """Return the thresholds, the shortfall, and a function from any thresholds to their `ConstraintResult` list."""
    matches = Replay(capture).match(RECIPE).select_thresholdable()
    resamples = ResamplingWeights.from_capture(capture)
    constraints = ConstraintSet.from_config(ObjectiveConfig(**options), capture.names, range(3))
    solver = ConstrainedSolver(constraints, np.zeros(3, bool), maximized_metric)
    (table,), (shortfall,) = solver.solve_thresholds(INITIAL_THRESHOLDS, matches, resamples)

    def certify_thresholds(thresholds):
        return constraints.certify_on_tuning_images(matches.apply_thresholds(thresholds), resamples, capture.names)

    return table, shortfall, certify_thresholds


@pytest.mark.parametrize("level", ["box", "image"])
@pytest.mark.parametrize("seed", range(12))
def test_solver_shortfall_equals_that_of_stored_thresholds(seed, level):
    rng = np.random.default_rng(seed)
    options = {
        name: [rng.uniform(0.3, 0.9), {"b": rng.uniform(0.3, 0.9)}, {"default": rng.uniform(0.3, 0.8)}][rng.integers(3)]
        for name in ("min_recall", "min_precision")
    }
    table, shortfall, certify = solve_thresholds(
        maximized_metric=[None, "precision", "recall"][seed % 3], level=level, **options
    )
    assert table.tolist() == table.round(4).tolist()
    assert shortfall == pytest.approx(max(0, *(item.target - item.bound for item in certify(table))), abs=1e-9)


def test_solver_takes_highest_certified_threshold_of_constrained_class_only():
    table, shortfall, certify = solve_thresholds(min_recall={"b": 0.75})
    assert shortfall == 0
    assert table[[0, 2, 3]].tolist() == [0.3, 0.4, 0.4]
    assert certify(table)[0].is_met
    assert not certify(table + 1e-4)[0].is_met


@pytest.mark.parametrize(
    "options", [{"min_recall": 0.2}, {"min_precision": {"default": 0.2}, "level": "image"}], ids=str
)
def test_solver_keeps_thresholds_that_meet_constraints(options):
    assert solve_thresholds(**options)[0].tolist() == INITIAL_THRESHOLDS[0].tolist()


def test_significance_falls_with_constraints_and_with_trials():
    one, two = (
        ConstraintSet.from_config(ObjectiveConfig(min_recall=0.5, min_precision=target), "abc", ())
        for target in (None, 0.5)
    )
    assert one.significance == pytest.approx(0.01, rel=0.01)
    assert two.significance < one.significance / 2
    assert one.replace_hypothesis_count(1_000).significance == pytest.approx(1e-4)


def test_guarantee_holds_on_new_batches():
    capture = create_noisy_capture(5, 600)
    rng = np.random.default_rng(0)
    matches = Replay(capture).match(RECIPE).select_thresholdable()
    is_tuning = np.array([rng.permutation(600) < 300 for _ in range(200)])
    constraints = ConstraintSet.from_config(ObjectiveConfig(min_recall=0.7), capture.names, ())
    tables, shortfalls = ConstrainedSolver(constraints, np.zeros(3, bool), "precision").solve_thresholds(
        np.full((200, 4), 0.25), matches, ResamplingWeights.from_capture(capture, is_tuning)
    )
    found_counts = (~is_tuning[:, matches.images] & matches.is_true_positive & (matches.scores > tables[:, :1])).sum(1)
    recalls = found_counts / ResamplingWeights.from_capture(capture, ~is_tuning).ground_truth_counts.sum(1)
    assert not shortfalls.any()
    assert 0.9 <= np.mean(recalls >= 0.7) < 0.995


@pytest.mark.parametrize(
    "objective", ["balanced", "map", "precision", "recall", "cost", "count", "class_count", lambda row: -row["misses"]]
)
def test_every_objective_meets_two_constraints(objective):
    outcome = run_synthetic_study(
        holdout=TEST_CAPTURE, objective=objective, min_recall={"b": 0.75}, min_precision=0.6, trials=3
    )
    results = outcome.results.to_dict()
    assert [(row["metric"], row["class"], row["level"], row["met"]) for row in results["constraints"]] == [
        ("recall", "b", "box", True),
        ("precision", None, "box", True),
    ]
    holdout = results["holdout"]
    assert holdout["classes"][1]["tuned"]["recall"] == holdout["constraints"][0]["value"] >= 0.75
    assert holdout["tuned"]["precision"] >= 0.6
    assert min(row["tuned"]["recall"] for row in holdout["classes"]) > 0.5
    assert "75% of the 'b' objects are found and at least 60% of the reported boxes" in results["conclusion"]["text"]


def test_image_level_constraint_applies_to_decision_per_image():
    outcome = run_synthetic_study(objective="precision", min_recall=0.8, level="image", trials=3)
    metrics = compute_metrics(outcome.recipe, TEST_CAPTURE, outcome.objective)
    assert metrics["image_recall"] >= 0.8
    assert outcome.results.constraints[0].value == pytest.approx(outcome.results.tuned.image_recall, abs=0.02)
    assert outcome.results.constraints[0].value > outcome.results.tuned.recall + 0.03
    assert metrics["objective"] == metrics["image_precision"]
    assert "80% of the images with an object get a box" in outcome.results.conclusion.text


def test_too_few_labels_give_estimate_of_missing_images():
    capture = create_noisy_capture(0, 30)
    results = run_synthetic_study(capture, objective="map", min_recall=0.99, level="image", trials=1).results
    (constraint,) = results.constraints
    positive_fraction = 1 - capture.count_background_images() / 30
    assert (results.verdict, constraint.value) == ("infeasible", 1)
    assert (constraint.outcome, results.conclusion.exit_status) == ("undecided", 3)
    # 0.99 ** 459 is 0.01.
    assert (30 + constraint.missing_image_count) * positive_fraction == pytest.approx(459, rel=0.05)
    assert f"about {constraint.missing_image_count} more images" in results.conclusion.text


def test_infeasible_study_still_selects_by_objective():
    results = run_synthetic_study(min_recall={"a": 0.999}).results
    assert results.verdict == "infeasible"
    assert results.tuned.objective >= results.floor.baseline.objective


def test_constraint_on_class_without_labels_is_infeasible_and_keeps_its_threshold():
    outcome = run_synthetic_study(create_noisy_capture(0, classes=(0, 1)), min_recall={"c": 0.5}, trials=1)
    assert outcome.results.verdict == "infeasible"
    assert "0.5 for the recall of 'c', there is no label" in outcome.results.conclusion.text
    assert outcome.results.classes[2].conf == 0.25


def test_constraint_on_all_classes_moves_untuned_class_only_if_it_must():
    capture = create_noisy_capture(2, 150, classes=(0,) * 30 + (1,) * 30 + (2,), low_confidence_class=2)
    easy, hard = (
        run_synthetic_study(capture, objective="recall", min_precision=target, trials=3).results
        for target in (0.6, 0.9)
    )
    assert (easy.untuned_classes, easy.classes[2].conf) == (["c"], Recipe.load("auto").conf)
    assert hard.constraints[0].is_met
    assert hard.classes[2].conf > easy.classes[2].conf


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "cost", "min_recall": 0.95},
        {"objective": "precision", "min_recall": 0.5},
        {"objective": "recall", "min_precision": 0.5},
        {"objective": "balanced"},
        {"objective": "cost", "miss_cost": {"a": 5}},
    ],
    ids=str,
)
def test_image_level_objective_without_negative_images_is_rejected(options):
    capture = create_noisy_capture(0, 30, classes=(0,))
    capture = capture.select_images(np.diff(capture.ground_truth.offsets).nonzero()[0])
    with pytest.raises(PostoptError, match="a box on every image would score best"):
        run_synthetic_study(capture, level="image", **options)


def test_image_precision_without_background_is_not_guaranteed():
    capture = TUNING_CAPTURE.select_images(np.diff(TUNING_CAPTURE.ground_truth.offsets).nonzero()[0])
    results = run_synthetic_study(capture, objective="map", min_precision=0.5, level="image", trials=1).results
    assert results.verdict == "infeasible"
    assert "no background image" in results.conclusion.text


@pytest.mark.parametrize("options", [{"objective": "precision", "min_recall": {"b": 0.8}}, {}], ids=str)
def test_study_has_one_expected_figure(options):
    outcome = run_synthetic_study(trials=3, **options)
    results = outcome.results
    expected = results.expected["objective"]
    assert expected.value == pytest.approx(results.baseline.objective + results.expected_gain["objective"].value)
    assert expected.value == pytest.approx(outcome.recipe.origin.expected["objective"][0], abs=1e-4)
    assert expected.value == pytest.approx(results.tuned.objective, abs=0.03)
    assert f"about {100 * expected.value:.1f} (90% interval {100 * expected.low:.1f} to" in results.conclusion.text
    expected_cells = {row[0]: row[-2] for row in create_results_table(results)}
    assert expected_cells[results.objective] == f"{100 * expected.value:.1f}"


def test_expected_interval_covers_new_images_under_a_constraint():
    covered_count = 0
    for seed in range(10):
        outcome = run_synthetic_study(
            create_noisy_capture(seed, 80), objective="precision", min_recall=0.7, methods="nms", trials=3
        )
        expected = outcome.results.expected["objective"]
        actual = compute_metrics(outcome.recipe, create_noisy_capture(100 + seed, 80), outcome.objective)["objective"]
        covered_count += expected.low <= actual <= expected.high
        assert expected.high - expected.low < 0.25
    assert covered_count >= 8


def test_guarantee_names_every_class_and_its_scope():
    results = run_synthetic_study(
        replace(create_noisy_capture(0, 120, classes=(0, 1)), classes=(0, 1)), min_recall={"default": 0.5}, trials=1
    ).results
    assert "50% of the objects are found for each of 'a', 'b', in" in results.conclusion.guarantee
    assert "counting only 'a', 'b'" in results.conclusion.guarantee


def test_results_table_shows_objective_of_unconstrained_stock():
    results = run_synthetic_study(min_recall=0.95, trials=1).results
    stock = results.baseline
    assert create_results_table(results)[1][:2] == ["balanced", f"{50 * (stock.map + stock.f1):.1f}"]
    assert stock.objective != pytest.approx((stock.map + stock.f1) / 2, abs=0.002)


def test_class_intervals_cover_holdout():
    results = run_synthetic_study(holdout=create_noisy_capture(2, 120), objective="class_count", trials=3).results
    is_covered = [
        estimate.low <= getattr(row.tuned, name) <= estimate.high
        for row in results.holdout.classes
        for name, estimate in row.expected.items()
    ]
    assert np.mean(is_covered) >= 0.8
    assert all(0 < row.expected["recall"].high - row.expected["recall"].low < 0.25 for row in results.classes)
    assert results.tuned.objective == pytest.approx(sum(row.tuned.count_error for row in results.classes))
