"""Every command counts hits and errors as the recipe's study did."""

import csv
from pathlib import Path

import pytest
from helpers.agreement import QUIET
from ultralytics import YOLO

from yolo_postopt import PostoptError, check, compare, inspect, tune


@pytest.mark.parametrize(
    "options",
    [{"match_iou": 0.85}, {"classes": [0, 2], "objective": "f1"}, {"classes": [0, 2], "single_cls": True}],
    ids=str,
)
def test_commands_count_as_the_study(weights, data, options):
    study = tune(weights, data, split="test", trials=2, plots=False, **options)
    recipe, expected = study.recipe, study.tuned
    assert expected["misses"]
    assert check(weights, recipe, data=data, split="test").results["tuned"] == pytest.approx(expected)
    row = compare(weights, data, ["nms", recipe], split="test")[1]
    assert (row["recall"], row["objective"]) == pytest.approx((expected["recall"], expected["objective"]))
    metrics = YOLO(weights).val(data=data, split="test", postprocess=recipe, **QUIET).at_thresholds
    assert metrics == pytest.approx({name: expected[name] for name in metrics})
    with (inspect(weights, Path(data).parent / "images/test", recipe) / "misses.csv").open() as file:
        assert len(list(csv.DictReader(file))) == expected["misses"]


def test_check_needs_the_python_objective_again(weights, data, tuned):
    recipe = tuned.replace(origin={"objective": "custom"})
    with pytest.raises(PostoptError, match="Python function"):
        check(weights, recipe, data=data)
    assert len(compare(weights, data, ["nms", recipe])) == 2


def test_check_exits_with_status_3_for_too_little_evidence(weights, data, tuned, run_cli):
    tuned.save("recipe.yaml")
    argv = "check", f"model={weights}", f"data={data}", "postprocess=recipe.yaml"
    recall = check(weights, tuned, data=data, split="test").results["tuned"]["recall"]
    targets = recall - 0.2, recall + 0.003, 1
    assert [run_cli(*argv, "split=test", f"min_recall={target}")[0] for target in targets] == [0, 3, 1]
    assert run_cli(*argv, "split=train")[0] == 3
