"""Inputs and outputs other than those of a three-channel PyTorch detector with stride 32."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers.agreement import QUIET, assert_same_results, list_images
from helpers.task_models import write_model_and_data
from PIL import Image
from ultralytics import YOLO
from ultralytics.nn.autobackend import AutoBackend
from ultralytics.nn.tasks import DetectionModel, yaml_model_load

import yolo_postopt
from yolo_postopt import PostoptError, Recipe
from yolo_postopt.inspecting import inspect
from yolo_postopt.integrations.ultralytics.model.adapter import ModelAdapter
from yolo_postopt.integrations.ultralytics.model.runner import MultiViewRunner

FLIPPED = Recipe(views=[{}, {"flip": "lr"}], steps=["wbf"])


def export_model(weights, **arguments):
    return YOLO(shutil.copy(weights, "copy.pt")).export(**arguments)


@pytest.mark.parametrize("arguments", [{"format": "onnx", "batch": 3}, {"format": "torchscript", "nms": True}], ids=str)
def test_val_runs_multiple_views_on_fixed_shape_export(weights, data, arguments):
    path = export_model(weights, **arguments)
    for recipe in (FLIPPED, Recipe(views=[{"tile": 128}], steps=["nms"])):
        actual, expected = (YOLO(m).val(data=data, split="train", postprocess=recipe, **QUIET) for m in (path, weights))
        assert actual.box.map == pytest.approx(expected.box.map, abs=0.08 if "nms" in arguments else 1e-3)


@pytest.mark.parametrize("kind", ["yolov10", "detect"])
def test_export_without_metadata_matches_ultralytics(kind, weights, data, tmp_path):
    import onnx

    path = export_model(
        weights if kind == "detect" else write_model_and_data(kind, tmp_path, 1)[0], format="onnx", nms=False
    )
    graph, files = onnx.load(path), list_images(data, count=2)
    del graph.metadata_props[:]
    onnx.save(graph, path)
    model, size = YOLO(path, task="detect"), {"imgsz": 192}
    assert_same_results(*(model.predict(files[0], postprocess=p, **size) for p in ("nms", None)))
    actual, expected = (model.val(data=data, split="train", postprocess=p, **size, **QUIET) for p in ("nms", None))
    assert actual.box.map == expected.box.map > 0.3
    study = yolo_postopt.tune(model, data, split="test", trials=3, plots=False, **size)
    assert len(YOLO(path, task="detect").predict(files[0], postprocess=study.recipe)[0]) > 3


def test_predict_copies_reused_backend_buffers(tmp_path, registered, monkeypatch):
    weights, data = write_model_and_data("segment", tmp_path, 3)
    path, files, forward, buffers = (
        export_model(weights, format="torchscript"),
        list_images(data),
        AutoBackend.forward,
        [],
    )
    expected = YOLO(path).predict(files, postprocess=FLIPPED)

    def forward_into_buffers(self, *arguments, **keywords):
        outputs = forward(self, *arguments, **keywords)
        buffers[:] = [buffer.copy_(output) for buffer, output in zip(buffers or outputs, outputs, strict=True)]
        return buffers

    monkeypatch.setattr(AutoBackend, "forward", forward_into_buffers)
    assert_same_results(YOLO(path).predict(files, postprocess=FLIPPED), expected)


def test_runner_limits_batch_size_to_engine_profile(weights, data):
    backend = AutoBackend(export_model(weights, format="torchscript", dynamic=True, batch=2))
    backend.format = "engine"
    runner = MultiViewRunner.from_views(ModelAdapter.from_model(backend, task="detect", imgsz=192), FLIPPED.views)
    images = [cv2.imread(list_images(data)[0])] * 3
    assert [len(batch.tensor) for batch in runner.generate_batches(runner.create_outputs(images), images)] == [2, 2, 2]


def write_untrained(layout, channels):
    layout = yaml_model_load(layout) | {"scales": {"n": [0.33, 0.0625, 512]}, "nc": 3}
    torch.save({"model": DetectionModel(layout, ch=channels, verbose=False).eval(), "train_args": {}}, "untrained.pt")
    return YOLO("untrained.pt")


def record_input(model, source, **arguments):
    """The tensor that predict gives the network."""
    model.predict(source, verbose=False, **arguments)
    tensors = []
    with model.predictor.model.model.model[0].register_forward_pre_hook(lambda _, inputs: tensors.append(inputs[0])):
        model.predict(source, verbose=False, **arguments)
    return tensors[-1].numpy()


@pytest.mark.parametrize(
    ("layout", "channels", "stride"), [("yolov8n.yaml", 1, 32), ("yolov8n-p6.yaml", 3, 64), ("yolov8n.yaml", 4, 32)]
)
def test_prepare_matches_predict_input_tensor(layout, channels, stride, registered):
    model, pixels = write_untrained(layout, channels), np.random.default_rng(0).integers(0, 256, (70, 128, 4), np.uint8)
    recipe = Recipe(input={"imgsz": 128, "channels": channels, "stride": stride}, steps=["nms"])
    images = [pixels, pixels[..., 0]] + ([] if channels == 4 else [pixels[..., :3].copy(), Image.fromarray(pixels)])
    for image in images:
        expected = record_input(model, image, imgsz=128)
        np.testing.assert_array_equal(recipe.prepare(image)[0], expected)
        np.testing.assert_array_equal(record_input(model, image, postprocess=recipe), expected)
    np.testing.assert_array_equal(record_input(model, torch.from_numpy(expected), postprocess=recipe), expected)
    tensor = torch.from_numpy(recipe.prepare(pixels)[0])
    np.testing.assert_array_equal(record_input(model, tensor, postprocess=recipe), tensor)


def test_inspect_accepts_single_channel_model(data, registered):
    assert (inspect(write_untrained("yolov8n.yaml", 1), list_images(data)[0], imgsz=64) / "0000-steps.jpg").is_file()


def make_output(extra_count=0):
    rng = np.random.default_rng(0)
    return np.vstack([rng.uniform(9, 180, (4, 756)), rng.random((3, 756)), rng.normal(0, 2, (extra_count, 756))])


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (make_output() / 192, "coordinates from 0 to 1"),
        (np.random.default_rng(0).random((300, 84)), "RT-DETR"),
        (np.tile([0.5, 0.5, 0.1, 0.1, 0.9, 2], (300, 1)), "RT-DETR"),
        (make_output(32), "pass task='segment'"),
        (make_output().T, "anchors"),
    ],
    ids=["LiteRT", "RT-DETR", "RT-DETR, top-k", "segment", "transposed"],
)
def test_apply_rejects_unsupported_output_layout(output, message):
    with pytest.raises(PostoptError, match=message):
        Recipe.load("nms").apply(output[None], image_shape=(192, 192), input_size=192)


def test_apply_decodes_segment_output_with_task():
    recipe, options = Recipe.load("nms"), {"image_shape": (192, 192), "input_size": 192}
    np.testing.assert_array_equal(
        recipe.apply(make_output(32), task="segment", **options).boxes, recipe.apply(make_output(), **options).boxes
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [("0 80 90 30 30", "Divide pixels"), ("0 .5 .5 .2 .2 .91", "save_conf"), ("0 .5 .5 .2 .2 .91 1", "track id")],
)
def test_inspect_rejects_unsupported_label_format(weights, data, row, message):
    Path("labels.txt").write_text(f"{row}\n")
    with pytest.raises(PostoptError, match=f"labels.txt, line 1: .*{message}"):
        inspect(weights, list_images(data)[0], labels="labels.txt")
