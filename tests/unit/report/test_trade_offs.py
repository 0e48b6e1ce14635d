"""The sweep of stock NMS, and the sentences on what a recipe gives up."""

import pytest
from helpers.scenes import create_noisy_capture
from helpers.synthetic_study import TEST_CAPTURE, compute_metrics, run_synthetic_study

from yolo_postopt.evaluation.resampling import Estimate
from yolo_postopt.report.console import format_study
from yolo_postopt.report.trade_offs import describe_class_losses, describe_redundancy, describe_trade
from yolo_postopt.study.results import Metrics


@pytest.mark.parametrize(
    ("recall", "precision", "expected"),
    [
        (-0.09, 0.07, "It trades 9 points of recall for 7 of precision."),
        (0.1, -0.04, "It trades 4 points of precision for 10 of recall."),
        (-0.05, -0.01, "It gives up 5 points of recall."),
        (-0.02, 0.2, ""),
    ],
)
def test_describe_trade_states_large_losses_only(recall, precision, expected):
    assert describe_trade({"recall": recall, "precision": precision}) == expected


def test_study_states_the_recall_that_it_gives_up():
    results = run_synthetic_study(trials=3, objective="cost", false_alarm_cost=20, methods="nms").results
    assert f"It trades {-100 * results.expected_gain['recall'].value:.0f} points of recall" in results.conclusion.text
    assert describe_class_losses(results.classes, "recall").startswith("Recall falls by")
    assert describe_class_losses(results.classes, "recall") in results.conclusion.text


def test_constrained_study_names_the_class_that_loses_recall():
    capture = create_noisy_capture(0, 120, low_confidence_class=1)
    results = run_synthetic_study(capture, trials=3, min_precision={"a": 0.7}, methods="nms").results
    loss = results.classes[0].baseline.recall - results.classes[0].expected["recall"].value
    assert f"Recall falls by {100 * loss:.0f} points for a" in results.conclusion.text
    row = results.classes[2]
    less_precise = row.model_copy(update={"expected": {"precision": Estimate(row.baseline.precision - 0.2, 0, 1)}})
    without_estimate = row.model_copy(update={"expected": None})
    assert describe_class_losses([less_precise, without_estimate], "precision") == "Precision falls by 20 points for c."


def test_describe_redundancy_states_large_rises_only():
    baseline = Metrics.model_construct(duplicates=5, double_labels=23)
    tuned = Metrics.model_construct(duplicates=20, double_labels=119)
    assert describe_redundancy(baseline, tuned, 1_000) == "On the tuning images, double labels rise from 23 to 119."


def test_study_shows_stock_nms_with_tuned_thresholds_and_each_class():
    outcome = run_synthetic_study(holdout=TEST_CAPTURE, trials=3)
    results = outcome.results
    sweep = results.sweep
    recipe = outcome.view_space.create_baseline().replace(conf=sweep.conf, class_conf=sweep.class_conf)
    assert results.holdout.sweep.to_dict() == compute_metrics(recipe, TEST_CAPTURE, outcome.objective)
    assert sweep.metrics.f1 > results.baseline.f1 and sweep.metrics.map == results.baseline.map
    assert sweep.expected_gain["f1"].value < results.expected_gain["f1"].value
    rows = [line.split() for line in format_study(results, outcome.recipe).splitlines() if line]
    assert rows[0][:3] == ["stock", "sweep", "tuned"]
    assert [row[:2] for row in rows if row[0] in "abc"] == [
        [row.name, str(row.ground_truth_count)] for row in results.classes
    ]
