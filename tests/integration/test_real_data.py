"""Ultralytics, the study, val and predict agree on real models and images."""

import pytest
from helpers.agreement import QUIET, assert_same_results, compute_predict_map, list_images
from ultralytics import YOLO

import yolo_postopt

pytestmark = pytest.mark.parametrize(
    ("name", "directory", "imgsz", "head"),
    [
        ("neu-yolov8n", "neu-det", 224, {}),
        ("bccd-yolo11n", "bccd", 320, {}),
        ("coco-yolov8n", "coco256", 640, {}),
        ("neu-yolo26n", "neu-det", 224, {}),
        ("neu-yolo26n", "neu-det", 224, {"nms": False}),
    ],
)


def test_nms_preset_matches_ultralytics(real, name, directory, imgsz, head):
    model, data, arguments = (
        YOLO(real / "models" / f"{name}.pt"),
        real / directory / "data.yaml",
        {"imgsz": imgsz, **head},
    )
    expected, actual = (
        model.val(data=data, postprocess=preset, **arguments, **QUIET).box.map for preset in (None, "nms")
    )
    assert actual == pytest.approx(expected, abs=1e-4)
    for files in (list_images(data, count=12), *list_images(data, "test", 6)):
        assert_same_results(
            model.predict(files, postprocess="nms", conf=0.05, **arguments),
            model.predict(files, conf=0.05, **arguments),
        )


def test_study_metrics_match_val_and_predict(real, name, directory, imgsz, head):
    weights, data = real / "models" / f"{name}.pt", real / directory / "data.yaml"
    study = yolo_postopt.tune(weights, data, imgsz=imgsz, trials=12, pad=16, mlflow=False, plots=False, **head)
    recipe = study.save_dir / "recipe.yaml"
    metrics = YOLO(weights).val(data=data, postprocess=recipe, batch=7, **QUIET)
    assert metrics.box.map == pytest.approx(study.tuned["map"], abs=1e-3)
    assert metrics.at_thresholds["f1"] == pytest.approx(study.tuned["f1"], abs=1e-3)
    predicted = compute_predict_map(YOLO(weights), list_images(data), batch=5, postprocess=recipe)
    assert predicted == pytest.approx(study.tuned["map"], abs=1e-3)
