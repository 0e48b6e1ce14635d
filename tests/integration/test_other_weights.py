"""The fingerprint of weights, and the warning about a recipe that runs on other ones."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.agreement import QUIET
from helpers.task_models import write_model_and_data
from ultralytics import YOLO, solutions

import yolo_postopt
from yolo_postopt import Recipe
from yolo_postopt.integrations.ultralytics.model import origin
from yolo_postopt.integrations.ultralytics.model.origin import compute_weights_fingerprint, has_other_weights
from yolo_postopt.integrations.ultralytics.model.weights import save_weights

IMAGE = np.zeros((64, 64, 3), np.uint8)
RECIPE_FILE = "my recipe.yaml"


def create_recipe(model):
    return Recipe(steps=["nms"], conf=0.4, origin={"weights": compute_weights_fingerprint(model)})


def perturb_layer(model, layer):
    generator = torch.Generator().manual_seed(0)
    for parameter in model.model.model[layer].parameters():
        parameter.data += 1e-3 * torch.randn(parameter.shape, generator=generator)
    return model


@pytest.fixture
def list_warnings(weights, log_lines, monkeypatch):
    """Writes a recipe for `weights`, and `other.pt`. Returns a function that lists the warnings so far."""
    monkeypatch.setattr(origin, "_reported_fingerprints", {})
    create_recipe(YOLO(weights)).save(RECIPE_FILE)
    perturb_layer(YOLO(weights), -1).save("other.pt")
    return lambda: [line for line in log_lines if "other weights" in line]


def test_fingerprint_ignores_fusion_precision_and_saving(weights):
    model = YOLO(weights)
    expected = compute_weights_fingerprint(model)
    model.predict(IMAGE, verbose=False)
    model.fuse()
    served = save_weights(model, Path("served"))
    model.save("fused.pt")
    for variant in (YOLO(served), YOLO("fused.pt"), model, YOLO(weights).half()):
        assert compute_weights_fingerprint(variant) == expected


@pytest.mark.parametrize("layer", [2, -1])
def test_change_of_backbone_or_head_alone_is_recognized(weights, layer):
    assert has_other_weights(create_recipe(YOLO(weights)), perturb_layer(YOLO(weights), layer))


@pytest.mark.parametrize("nms", [None, False])
def test_either_head_of_a_model_with_two_is_recognized(list_warnings, tmp_path, nms):
    weights, _ = write_model_and_data("yolov10", tmp_path, 1)
    recipe = create_recipe(YOLO(weights))
    YOLO(weights).predict(IMAGE, postprocess=recipe, nms=nms, verbose=False)
    assert not list_warnings()
    perturb_layer(YOLO(weights), -1).predict(IMAGE, postprocess=recipe, nms=nms, verbose=False)
    assert len(list_warnings()) == 1


ROUTES = {
    "predict": lambda model, data: YOLO(model).predict([IMAGE] * 2, postprocess=RECIPE_FILE, verbose=False),
    "track": lambda model, data: YOLO(model).track(IMAGE, postprocess=RECIPE_FILE, tracker="bytetrack.yaml"),
    "predictor": lambda model, data: YOLO(model).predict(IMAGE, predictor=yolo_postopt.predictor(RECIPE_FILE)),
    "val": lambda model, data: YOLO(model).val(data=data, imgsz=32, postprocess=RECIPE_FILE, **QUIET),
    "validator": lambda model, data: YOLO(model).val(yolo_postopt.validator(RECIPE_FILE), data=data, imgsz=32, **QUIET),
    "solution": lambda model, data: solutions.Heatmap(model=model, postprocess=RECIPE_FILE, tracker="bytetrack.yaml")(
        IMAGE
    ),
    "inspect": lambda model, data: yolo_postopt.inspect(model, Path(data).parent / "images/val/0000.png", RECIPE_FILE),
}


@pytest.mark.parametrize("route", ["predict", "val", "inspect"])
def test_same_weights_are_silent(list_warnings, weights, data, route):
    ROUTES[route](weights, data)
    assert not list_warnings()


@pytest.mark.parametrize("route", ROUTES)
def test_other_weights_warn_once_with_the_check_command(list_warnings, weights, data, route):
    ROUTES[route]("other.pt", data)
    (warning,) = list_warnings()
    ROUTES["predict"]("other.pt", data)
    assert list_warnings() == [warning]
    expected_data = data if route.startswith("val") else "DATA.yaml"
    assert warning.endswith(f"yolo-postopt check model=other.pt postprocess='{RECIPE_FILE}' data={expected_data}")


def test_fingerprint_is_not_computed_per_frame(list_warnings, monkeypatch):
    model = YOLO("other.pt")
    model.predict(IMAGE, postprocess=RECIPE_FILE, verbose=False)
    monkeypatch.setattr(origin, "compute_weights_fingerprint", lambda model: pytest.fail("computed again"))
    model.predict(IMAGE, postprocess=RECIPE_FILE, verbose=False)


def test_recipe_without_fingerprint_is_silent(list_warnings):
    YOLO("other.pt").predict(IMAGE, postprocess=Recipe(steps=["nms"], origin={"images": 5}), verbose=False)
    assert not list_warnings()


def test_onnx_export_is_compared_with_its_weights(list_warnings, weights):
    exported = YOLO(shutil.copy(weights, "same.pt")).export(format="onnx", imgsz=64, simplify=False)
    YOLO(exported).predict(IMAGE, postprocess=RECIPE_FILE, verbose=False)
    YOLO(weights).predict(IMAGE, postprocess=create_recipe(YOLO(exported)), verbose=False)
    assert not list_warnings()
    YOLO(exported).predict(IMAGE, postprocess=create_recipe(YOLO("other.pt")), verbose=False)
    assert f"model={exported}" in list_warnings()[0]


def test_export_with_other_weights_warns_once(list_warnings):
    exported = YOLO("other.pt").export(format="torchscript", imgsz=64, postprocess=RECIPE_FILE)
    assert len(list_warnings()) == 1
    assert compute_weights_fingerprint(YOLO(exported)) is None


def test_training_is_silent_and_changes_the_fingerprint(list_warnings, weights, data):
    model = YOLO(weights)
    arguments = {"epochs": 1, "imgsz": 32, "batch": 8, "nbs": 8, "freeze": 22, "amp": False, "plots": False}
    model.train(data=data, postprocess=RECIPE_FILE, project=Path.cwd(), **arguments)
    assert not list_warnings()
    assert has_other_weights(Recipe.load(RECIPE_FILE), model)
