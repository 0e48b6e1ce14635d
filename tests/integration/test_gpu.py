"""Half precision, and agreement with the CPU. Where there is a GPU, Ultralytics runs the other tests on it too."""

import pytest
import torch
from helpers.agreement import QUIET, assert_same_results, list_images
from ultralytics import YOLO

import yolo_postopt

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
    pytest.mark.parametrize("bits", [32, 16]),
]


def test_nms_preset_matches_ultralytics_on_gpu(weights, data, bits):
    gpu_arguments = {"device": 0, "quantize": bits, **QUIET}
    expected, actual = (YOLO(weights).val(data=data, postprocess=p, **gpu_arguments).box.map for p in (None, "nms"))
    assert actual == pytest.approx(expected, abs=1e-4)
    expected, actual = (
        YOLO(weights).predict(list_images(data, count=8), postprocess=p, **gpu_arguments) for p in (None, "nms")
    )
    assert all(result.boxes.data.is_cuda for result in actual)
    assert_same_results(actual, expected)


@pytest.mark.parametrize("passes", [1, 3])
def test_study_matches_val_on_gpu_and_cpu(weights, data, bits, passes):
    study = yolo_postopt.tune(weights, data, trials=12, mlflow=False, passes=passes, device=0, quantize=bits)
    for device_arguments, tolerance in ({"device": 0, "quantize": bits}, 1e-3), ({"device": "cpu"}, 5e-3):
        validated = YOLO(weights).val(data=data, postprocess=study.recipe, **device_arguments, **QUIET)
        assert validated.box.map == pytest.approx(study.tuned["map"], abs=tolerance)


def test_recipe_runs_at_the_precision_of_its_study(weights, data, bits):
    study = yolo_postopt.tune(weights, data, trials=3, mlflow=False, plots=False, device=0, quantize=bits)
    assert study.recipe.input.quantize == (16 if bits == 16 else None)
    model = YOLO(weights)
    for recipe in (None, study.recipe):
        model.predict(list_images(data, count=1), postprocess=recipe, device=0)
    assert model.predictor.model.fp16 == (bits == 16)
    model.predict(list_images(data, count=1), device=0)
    assert not model.predictor.model.fp16
    validated = model.val(data=data, postprocess=study.recipe, device=0, **QUIET)
    assert validated.box.map == pytest.approx(study.tuned["map"], abs=1e-5)
    checked = yolo_postopt.check(weights, study.recipe, data=data, device=0, mlflow=False).results
    assert (checked["settings"].get("quantize", 32), checked["tuned"]) == (bits, pytest.approx(study.tuned))
