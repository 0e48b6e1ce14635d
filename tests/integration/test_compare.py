"""`compare`."""

import json
from pathlib import Path

import pytest
from ultralytics import YOLO

from yolo_postopt import PostoptError, Recipe
from yolo_postopt.comparing import compare
from yolo_postopt.sources import model_split

FIXED_INPUT = {"imgsz": 160, "pad": 16, "multi_label": True}


def test_compare_matches_val_for_each_recipe_from_one_capture(weights, data, monkeypatch, tmp_path):
    recipes = [
        Recipe(input=FIXED_INPUT, steps=["nms"], conf=0.4),
        Recipe(input=FIXED_INPUT | {"floor": 0.2}, steps=["soft_nms", "vote"], class_conf={"apple": 0.5}, max_det=12),
        Recipe(input=FIXED_INPUT, views=[{"flip": "lr", "pad": 0}, {"weight": 2}, {}], steps=["wbf"], conf=0.3),
    ]
    captured_views = []
    capture_split = model_split.capture_split

    def record_capture(split, views):
        captured_views.append(views)
        return capture_split(split, views)

    monkeypatch.setenv("YOLO_POSTOPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(model_split, "capture_split", record_capture)
    rows = compare(weights, data, recipes, split="test", mlflow=False)
    assert list(map(len, captured_views)) == [3]
    assert [row["passes"] for row in rows] == [1, 1, 3]
    for recipe, row in zip(recipes, rows, strict=True):
        val_metrics = YOLO(weights).val(data=data, split="test", postprocess=recipe, plots=False)
        assert row["map"] == pytest.approx(val_metrics.box.map, abs=1e-3)
        assert row["f1"] == pytest.approx(val_metrics.at_thresholds["f1"], abs=1e-3)


def test_compare_intervals_are_paired(weights, data):
    baseline, duplicate, soft_nms = compare(weights, data, "nms,nms,soft-nms", mlflow=False)
    assert duplicate["gain"]["map"] == {"value": 0, "low": 0, "high": 0}
    gain = soft_nms["gain"]["f1"]
    assert gain["value"] == pytest.approx(soft_nms["f1"] - baseline["f1"])
    assert 0 < gain["low"] < gain["value"] < gain["high"]


def test_compare_command_prints_saves_and_logs(weights, data, command, tmp_path):
    from mlflow import MlflowClient

    Recipe(steps=["wbf"], conf=0.4).save("=1+1 <划痕>.yaml")
    process = command(
        "yolo-postopt", "compare", f"model={weights}", f"data={data}", "postprocess=nms,=1+1 <划痕>.yaml", "mlflow=True"
    )
    assert process.returncode == 0, process.stdout
    _, row = json.loads(Path("runs/postopt/compare/compare.json").read_text(encoding="utf-8"))["rows"]
    assert row["postprocess"] == "=1+1 <划痕>.yaml"
    assert f"{row['f1'] * 100:.1f} ({row['gain']['f1']['value'] * 100:+.1f}, " in process.stdout
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    (run,) = client.search_runs(["1"])
    assert run.data.params["postprocess"] == "nms,=1+1 <划痕>.yaml"
    assert run.data.metrics["2__1_1__划痕_/gain/f1/low"] == row["gain"]["f1"]["low"]
    assert {"compare.json", "1_nms.yaml"} <= {file.path for file in client.list_artifacts(run.info.run_id)}


@pytest.mark.parametrize(
    ("postprocess", "arguments", "message"),
    [
        ("nms", {}, "two or more"),
        ("nms,wbf", {"objective": "cost", "miss_cost": {"pear": 2}}, "unknown class"),
        ("nms,wfb", {}, "unknown preset 'wfb'"),
        ("nms,wbf", {"trials": 5}, "unknown argument 'trials'"),
        ("nms,wbf", {"conf": 0.5}, "conf="),
        (["nms", Recipe(input=FIXED_INPUT, steps=["nms"])], {"imgsz": 192}, "requires imgsz=160"),
        ([Recipe(input={"imgsz": size}, steps=["nms"]) for size in (160, 192)], {}, "different sizes"),
        (["nms", Recipe(steps=["nms"], names=["cat"])], {}, "other classes"),
        (["nms", Recipe(input={"floor": 0}, steps=["nms"])], {}, "lower floor"),
    ],
)
def test_compare_rejects_invalid_input(weights, data, postprocess, arguments, message):
    with pytest.raises(PostoptError, match=message):
        compare(weights, data, postprocess, **arguments)
    assert not Path("runs/postopt").exists()
