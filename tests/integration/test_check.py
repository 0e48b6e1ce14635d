"""`check` with labels, on a real model."""

import json
from pathlib import Path

import pytest
import torch
from ultralytics import YOLO

from yolo_postopt import PostoptError, check, compare, tune


@pytest.fixture(scope="module")
def study(weights, data, tmp_path_factory):
    options = {"objective": "cost", "miss_cost": "{apple:3}", "min_recall": "{apple:0.5}", "match_iou": 0.4}
    return tune(
        weights, data, holdout="test", trials=3, plots=False, project=tmp_path_factory.mktemp("runs"), **options
    )


@pytest.fixture(scope="module")
def collapsed_weights(weights, tmp_path_factory):
    """The model with far lower scores for its class `apple`."""
    model = YOLO(weights)
    path = tmp_path_factory.mktemp("models") / "retrained.pt"
    with torch.no_grad():
        for branch in model.model.model[-1].cv3:
            branch[-1].bias[list(model.names.values()).index("apple")] -= 5
    model.save(path)
    return path


def test_check_passes_tuned_model_with_metrics_of_holdout(weights, data, study):
    outcome = check(weights, study.recipe, data=data, split="test")
    assert (outcome.passed, outcome.exit_status, outcome.results["other_weights"]) == (True, 0, False)
    assert outcome.results["tuned"] == pytest.approx(study.results["holdout"]["tuned"])
    assert outcome.results["baseline"] == pytest.approx(study.results["holdout"]["floor_baseline"])
    assert outcome.results["constraints"] == study.results["holdout"]["constraints"]
    assert "tuned on" in check(weights, study.recipe, data=data).results["notes"][0]


def test_check_command_fails_names_class_and_logs(collapsed_weights, data, study, run_cli, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    uri = f"sqlite:///{tmp_path}/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    arguments = f"model={collapsed_weights}", f"postprocess={study.save_dir / 'recipe.yaml'}", f"data={data}"
    assert run_cli("check", *arguments, "split=test", "mlflow=True")[0] == 1
    results = json.loads(Path("runs/postopt/check/check.json").read_text())
    assert (results["passed"], results["other_weights"], results["failed_classes"][0]) == (False, True, "apple")
    (run,) = MlflowClient(uri).search_runs(["1"])
    assert run.data.metrics["passed"] == run.data.metrics["constraint/1_recall_apple/met"] == 0
    assert run.data.metrics["tuned/objective"] == results["tuned"]["objective"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either data="),
        (["data=DATA", "source=."], "either data="),
        (["source=.", "min_recall=0.5"], "min_recall= needs labels"),
        (["data=DATA", "min_recall={pear:0.5}"], "unknown class 'pear'"),
        (["data=DATA", "min_recall={apple:", "0.5}", "classes=0"], "which classes= leaves out"),
        (["data=DATA", "min_recall={apple:0.5}", "single_cls=True"], "must be one number"),
        (["source=.", "classes=0"], "classes= cannot be used with source="),
        (["data=DATA", "model=a.pt,b.pt"], "check takes one model"),
    ],
)
def test_check_command_rejects_invalid_input(weights, data, run_cli, arguments, message):
    argv = [argument.replace("DATA", data) for argument in arguments]
    status, error = run_cli("check", f"model={weights}", "postprocess=nms", *argv)
    assert status == 2
    assert message in error
    assert not Path("runs/postopt/check").exists()


def test_train_rejects_unknown_constrained_class_before_training(weights, data):
    with pytest.raises(PostoptError, match="unknown class 'pear'"):
        YOLO(weights).train(data=data, epochs=1, imgsz=64, plots=False, postprocess="tune", min_recall={"pear": 0.9})
    assert not list(Path().rglob("*.pt"))


def test_compare_takes_model_per_recipe_and_objective(weights, collapsed_weights, data, study, log_lines):
    options = {"split": "test", "objective": "cost", "miss_cost": {"apple": 3}, "match_iou": 0.4, "min_recall": 0.5}
    old, new = compare([weights, collapsed_weights], data, [study.recipe, "nms"], **options)
    assert old["objective"] == pytest.approx(study.results["holdout"]["tuned"]["objective"])
    assert (old["model"], new["model"]) == (weights, str(collapsed_weights))
    assert new["gain"]["objective"]["value"] == pytest.approx(old["objective"] - new["objective"])
    assert new["constraints"][0]["value"] == new["recall"]
    (apple,) = (row for row in new["classes"] if row["name"] == "apple")
    assert apple["gain"]["recall"]["high"] < -0.3
    assert any(f"apple ({apple['labels']} labels)" in line for line in log_lines)
