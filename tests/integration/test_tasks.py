"""Every task, family and export: `nms` matches Ultralytics, and a study's metrics match val's."""

import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers.agreement import QUIET, assert_same_results, get_task_map, list_images
from helpers.servers import copy_compiled_kernels
from helpers.task_models import write_model_and_data
from ultralytics import YOLO
from ultralytics.nn.tasks import YOLOEModel
from ultralytics.utils import ASSETS

import yolo_postopt
from yolo_postopt import PostoptError, Recipe
from yolo_postopt.demo.scenes import write_dataset

STUDY_OPTIONS = {"trials": 12, "mlflow": False}
SCENE_COUNT = 14  # for tests that compare two computations, and need no significant gain
FLIPS = [{"flip": "lr"}, {"flip": "ud", "rotate": 90, "pad": 16}]


@pytest.fixture(scope="module", params=["segment", "pose", "obb"])
def task(request, tmp_path_factory, registered):
    return request.param, *write_model_and_data(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def small_data(tmp_path_factory):
    return str(write_dataset(tmp_path_factory.mktemp("small"), {"val": SCENE_COUNT}))


def assert_nms_and_study_match_val(weights, data, min_map=0.05, study=None, **arguments):
    model, files = YOLO(weights), list_images(data, count=4)
    expected, actual = (model.val(data=data, postprocess=p, **arguments, **QUIET) for p in (None, "nms"))
    assert get_task_map(expected) > min_map
    assert actual.results_dict == pytest.approx(expected.results_dict, abs=1e-4)
    assert_same_results(*(model.predict(files, postprocess=p, conf=0.02, **arguments) for p in ("nms", None)))
    study = yolo_postopt.tune(weights, data, **STUDY_OPTIONS, **arguments, **study or {})
    validated = YOLO(weights).val(data=data, postprocess=study.save_dir / "recipe.yaml", batch=5, **QUIET)
    assert get_task_map(validated) == pytest.approx(study.tuned["map"], abs=1e-3)
    assert validated.at_thresholds["f1"] == pytest.approx(study.tuned["f1"], abs=1e-3)
    assert len(YOLO(weights).predict(files, postprocess=study.recipe.replace(max_det=2), conf=0.002)[0]) == 2
    return study


def test_task_matches_ultralytics_and_study(task):
    assert assert_nms_and_study_match_val(*task[1:], study={"pad": 16}).verdict != "none"


def test_flipped_views_restore_masks_keypoints_and_angles(task):
    _, weights, data = task
    model = YOLO(weights)
    arguments = {"data": data, "fraction": 0.5, **QUIET}
    baseline_map = get_task_map(model.val(postprocess=Recipe(views=[{}], steps=["nms"]), **arguments))
    for views in ([FLIPS[0]], [FLIPS[1]], [{}, *FLIPS]):
        recipe = Recipe(input={"flip_idx": [0, 2, 1]}, views=views, steps=["wbf", "nms"])
        assert get_task_map(model.val(postprocess=recipe, **arguments)) > 0.6 * baseline_map
    result = model.predict(cv2.imread(list_images(data)[0])[:150], postprocess=recipe, conf=0.02, retina_masks=True)[0]
    assert result.plot().shape == (150, 192, 3)


def test_task_saves_and_tracks_as_ultralytics(task, video):
    _, weights, data = task
    saved = (
        YOLO(weights)
        .val(data=data, postprocess="tta-wbf", save_json=True, save_txt=True, fraction=0.2, batch=4)
        .save_dir
    )
    assert {"predictions.json", "val_batch0_pred.jpg", "labels"} <= {path.name for path in saved.iterdir()}
    assert_same_results(*(YOLO(weights).track(video, postprocess=p, tracker="bytetrack.yaml") for p in ("nms", None)))


def test_tiles_require_detect_task(task):
    with pytest.raises(PostoptError, match=f"not for task '{task[0]}'"):
        YOLO(task[1]).predict(list_images(task[2], count=1), postprocess=Recipe(views=[{"tile": 96}], steps=["nms"]))


@pytest.mark.parametrize(
    ("family", "arguments"), [("yolov10", {"nms": False}), ("rtdetr", {}), ("world", {}), ("yoloe", {})]
)
def test_model_family_matches_ultralytics_and_study(family, arguments, tmp_path, registered, monkeypatch):
    # YOLOE's validator always encodes the names again, with a text encoder that it would download.
    monkeypatch.setattr(YOLOEModel, "get_text_pe", lambda model, names: model.pe)
    assert_nms_and_study_match_val(*write_model_and_data(family, tmp_path, SCENE_COUNT), min_map=0.3, **arguments)


def export_model(weights, **arguments):
    return YOLO(shutil.copy(weights, "seeds.pt")).export(**arguments)


@pytest.mark.parametrize(
    "arguments",
    [{"format": "onnx"}, {"format": "onnx", "nms": True}, {"format": "openvino"}, {"format": "torchscript"}],
    ids=str,
)
def test_export_matches_ultralytics_and_study(weights, small_data, arguments):
    path = export_model(weights, **arguments)
    assert_nms_and_study_match_val(path, small_data, min_map=0.3)
    with pytest.raises(PostoptError, match=r"scale=0\.83 needs another input size"):
        YOLO(path).predict(list_images(small_data, count=1), postprocess="tta-wbf")


@pytest.mark.parametrize("dynamic", [False, True])
def test_onnx_runtime_without_torch_matches_predict(weights, small_data, command, dynamic, bare_python):
    path = export_model(weights, format="onnx", dynamic=dynamic)
    study = yolo_postopt.tune(path, small_data, **STUDY_OPTIONS, plots=False, passes=2 if dynamic else 1)
    recipe = study.save_dir / "recipe.yaml"
    cv2.imwrite("odd.png", cv2.resize(cv2.imread(list_images(small_data)[0])[:151], None, fx=1.7, fy=1.7))
    script = Path(__file__).parents[2] / "examples/onnx_runtime.py"
    run = command(bare_python, script, path, recipe, "odd.png")
    rows = np.array([line.split() for line in run.stdout.splitlines() if line[0].isdigit()], "f")
    expected = YOLO(path).predict("odd.png", postprocess=recipe)[0].boxes.data
    assert len(expected) > 3, run.stdout
    torch.testing.assert_close(torch.tensor(rows), expected, atol=0.01, rtol=0)


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory, command):
    """An environment made by the install line in docs/how-to/deploy-without-torch.md."""
    directory = tmp_path_factory.mktemp("bare")
    python = directory / "bin/python"
    assert command(sys.executable, "-m", "venv", "--without-pip", directory).returncode == 0
    libraries = ["numba", "pydantic", "ruamel.yaml", "opencv-python-headless", "onnxruntime"]
    for arguments in (libraries, ["--no-deps", Path(__file__).parents[2]]):
        run = command(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", *arguments)
        assert run.returncode == 0, run.stdout
    assert "No module named 'torch'" in command(python, "-c", "import torch").stdout
    copy_compiled_kernels(next(directory.glob("lib/*/site-packages")))
    return python


def test_nms_preset_matches_ultralytics_masks_on_large_image(registered, tmp_path):
    """Newer releases decode the masks of a large image in another way, which also changes which are empty."""
    model = YOLO(write_model_and_data("segment", tmp_path, 1)[0])
    assert_same_results(
        *(model.predict(ASSETS / "zidane.jpg", postprocess=p, retina_masks=True) for p in ("nms", None))
    )
