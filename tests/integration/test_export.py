"""Exports with a recipe built in, run by Ultralytics alone and compared with predict."""

import json
import shutil
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers.agreement import QUIET, list_images
from helpers.task_models import write_model_and_data
from ultralytics import YOLO
from ultralytics.utils.torch_utils import prepare_qat

import yolo_postopt
from yolo_postopt import PostoptError, Recipe
from yolo_postopt.demo.onnx_client import detect_objects
from yolo_postopt.demo.scenes import NAMES, SIZE
from yolo_postopt.graph import postprocessor
from yolo_postopt.integrations.ultralytics.export import check as export_check

INPUT = {"imgsz": SIZE, "size_reference": SIZE, "multi_label": True, "flip_idx": [0, 2, 1]}
RESCORE = {"rescore": {"coefficients": {"score": 0.8, "support_50": 0.3, "width": 0.4, "aspect": -1}, "max_lift": 10}}
LIMITS = {"conf": 0.2, "max_det": 14}
PADDED = Recipe(input=INPUT | {"pad": 16}, steps=["nms", "vote", RESCORE, "inter_class_nms"], **LIMITS)
SEQUENTIAL = Recipe(input=INPUT, steps=["wbf", "soft_nms"], untuned_classes=["apple"], **LIMITS)
VIEWS = Recipe(
    input=INPUT,
    views=[{"flip": "lr"}, {"flip": "ud", "weight": 0}, {"scale": 1.2, "rotate": 90, "pad": 8}],
    steps=["diou_nms", {"vote": {"score": "source_mean"}}],
    **LIMITS,
)
REFINE = {
    "refine": {
        "prior": 2,
        "class_terms": {"default": [0.5, 0, 0.2, 0, 0, -0.3, 1, 0, 0, -1]},
        "scale_range": [-0.3, 0.1],
    }
}
TRUST = {
    "box_size": {"start": -2.25, "values": [0, 0.5, 1, 1, 1, 0.6, 0.2]},
    "mean_size": {"start": -2.5, "values": [0.9] * 12},
    "crowding": {"start": 0, "values": [index / 24 for index in range(24)]},
    "thresholds": {"default": 0.2},
}
REFINED = Recipe(
    input=INPUT,
    steps=[{"nms": {"iou": 0.9}}, REFINE],
    trust=TRUST,
    untuned_classes=["apple"],
    image_conf=0.25,
    **LIMITS,
)
# By name: the kind of model, the recipe and the arguments of export.
CASES = {
    "torchscript": ("detect", SEQUENTIAL, {"format": "torchscript", "dynamic": True, "batch": 2}),
    "openvino": ("detect", SEQUENTIAL.replace(steps=[*SEQUENTIAL.steps, *PADDED.steps]), {"format": "openvino"}),
    "segment": (
        "segment",
        PADDED.replace(steps=["nms", RESCORE]),
        {"format": "torchscript", "dynamic": True, "batch": 2},
    ),
    "pose": ("pose", VIEWS, {"format": "onnx", "dynamic": True, "batch": 2}),
    "obb": ("obb", VIEWS, {"format": "torchscript", "batch": 2}),
    "refine-onnx": ("detect", REFINED, {"format": "onnx", "dynamic": True, "batch": 2}),
    "refine-openvino": ("detect", REFINED, {"format": "openvino"}),
    "refine-views": ("obb", VIEWS.replace(steps=REFINED.steps), {"format": "torchscript", "batch": 2}),
    "nms-free": ("yolov10", PADDED.replace_input(nms_free=True), {"format": "onnx", "dynamic": True}),
}
STATIC_OPERATORS = {
    "Abs", "Add", "And", "Cast", "Clip", "Cos", "Div", "Equal", "Exp", "Floor", "Greater", "GreaterOrEqual", "Less",
    "Log", "Max", "Min", "Mul", "Neg", "Not", "Or", "Pow", "Relu", "Sigmoid", "Sin", "Sqrt", "Sub", "Where",
    "ArgMax", "CumSum", "Gather", "GatherElements", "MatMul", "ReduceMax", "ReduceSum", "TopK",
    "Concat", "Constant", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose",
    "Unsqueeze",
}  # fmt: skip


@pytest.fixture(scope="module")
def get_weights(tmp_path_factory, weights):
    @cache
    def get_path(kind):
        return weights if kind == "detect" else write_model_and_data(kind, tmp_path_factory.mktemp(kind), 1)[0]

    return lambda kind: shutil.copyfile(get_path(kind), "best.pt")


@pytest.fixture(scope="module")
def images(data):
    """Scenes that are not square and have odd margins, one without any object, and the scene with the most."""
    scenes = list(map(cv2.imread, list_images(data, count=6)))
    return [scenes[0][:101], scenes[1][:, :149], np.full_like(scenes[0], np.median(scenes[0], (0, 1))), *scenes[2:]]


@pytest.fixture
def _one_sample_image(monkeypatch, images):
    monkeypatch.setattr(export_check, "_create_sample_images", lambda reference: images[:1])


def raise_scores(results):
    """Return `results` with the scores that an export reports for a recipe with a threshold under 0.25."""
    boxes = results.boxes if results.obb is None else results.obb
    boxes.data = boxes.data.clone()
    boxes.data[:, -2] = torch.maximum(boxes.conf, 0.252 + boxes.conf / 100)
    return results


def assert_same_boxes(actual, expected):
    """Ultralytics maps boxes to the image with one gain for both axes, which is off by up to half a pixel."""
    actual_rows, expected_rows = (export_check.convert_results(results) for results in (actual, expected))
    assert actual_rows.classes.tolist() == expected_rows.classes.tolist()
    for name, field in expected_rows.fields.items():
        np.testing.assert_allclose(actual_rows.fields[name], field, atol=1e-3 if name == "scores" else 0.05)
    if expected.masks is not None:
        assert (actual.masks.data != expected.masks.data).float().mean() < 1e-4


@pytest.mark.usefixtures("_one_sample_image")
@pytest.mark.parametrize("name", CASES)
def test_export_gives_boxes_of_predict(name, get_weights, images):
    kind, recipe, arguments = CASES[name]
    model = YOLO(get_weights(kind))
    exported = YOLO(model.export(postprocess=recipe, **arguments), task=model.task)
    rect, counts = bool(arguments.get("dynamic")) and not (recipe.views or recipe.input.nms_free), []
    for image in images:
        batch = [image, image[::-1].copy()][: arguments.get("batch", 1)]
        expected = model.predict(batch, postprocess=recipe, rect=rect, verbose=False)
        for pair in zip(exported.predict(batch, imgsz=SIZE, verbose=False), map(raise_scores, expected), strict=True):
            assert_same_boxes(*pair)
        counts.append(len(expected[0]))
    assert (min(counts), max(counts)) == (0, recipe.max_det)
    if arguments.get("dynamic") and not rect:
        with pytest.raises(Exception, match="broadcast"):
            exported.predict(images[-1], imgsz=2 * SIZE)


@pytest.mark.usefixtures("_one_sample_image")
def test_export_has_interface_of_ultralytics_nms(get_weights, images):
    model, sessions = YOLO(get_weights("detect")), []
    for arguments in ({"nms": True}, {"postprocess": "nms"}):
        path = model.export(format="onnx", conf=0.4, iou=0.6, max_det=40, simplify=False, **arguments)
        sessions.append(onnxruntime.InferenceSession(path))
    tensor = images[-1][None, ..., ::-1].transpose(0, 3, 1, 2) / np.float32(255)
    expected, actual = (session.run(["output0"], {"images": tensor})[0] for session in sessions)
    assert 0 < np.count_nonzero(expected[0, :, 4]) < 40
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert [entry.shape for entry in sessions[1].get_outputs()] == [[1, 40, 6]]
    with pytest.raises(PostoptError, match="has a recipe built in"):
        YOLO(path).predict(images[0], postprocess="nms")


@pytest.mark.usefixtures("_one_sample_image")
def test_static_export_in_16_bits_has_only_safe_operators_in_32_bits(get_weights):
    recipe = PADDED.replace(steps=[*PADDED.steps, REFINE], untuned_classes=["apple"]).replace_input(max_candidates=200)
    path = YOLO(get_weights("obb")).export(format="onnx", postprocess=recipe, static=True, quantize=16)
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    nodes = [node for node in graph.node if node.name.startswith("/recipe")]
    assert {node.op_type for node in nodes} <= STATIC_OPERATORS
    constants = {node.output[0]: node.attribute[0].t for node in nodes if node.op_type == "Constant"}
    constants |= {tensor.name: tensor for tensor in graph.initializer}
    counts = [onnx.numpy_helper.to_array(constants[node.input[1]]).item() for node in nodes if node.op_type == "TopK"]
    assert max(counts) == 200
    assert {node.domain for node in graph.node} == {""}
    types = {value.name: value.type.tensor_type for value in (*graph.value_info, *graph.output)}
    for value_type in (types[name] for node in nodes for name in node.output):
        assert value_type.elem_type != onnx.TensorProto.FLOAT16
        assert value_type.HasField("shape")
        assert all(dimension.dim_value for dimension in value_type.shape.dim)
    assert onnx.TensorProto.FLOAT16 in {tensor.data_type for tensor in graph.initializer}


def test_default_study_exports_at_its_input_shape(get_weights, data_copy, run_cli, log_lines):
    for file in list_images(data_copy):
        cv2.imwrite(file, cv2.resize(cv2.imread(file), (301, 240)))
    weights = get_weights("detect")
    study = yolo_postopt.tune(weights, data_copy, trials=6, methods="rescore", plots=False)
    assert "rescore" in [step.name for step in study.recipe.steps]
    argv = f"model={weights}", f"data={data_copy}", f"postprocess={study.save_dir / 'recipe.yaml'}"
    assert run_cli("export", "format=onnx", "simplify=False", "split=train", *argv) == (0, "")
    assert any("split 'train': 16 of 16 images" in line for line in log_lines)
    session = onnxruntime.InferenceSession("best.onnx")
    assert session.get_inputs()[0].shape == [1, 3, 160, SIZE]
    for file in list_images(data_copy, count=4):
        (expected,) = YOLO(weights).predict(file, postprocess=study.recipe, verbose=False)
        np.testing.assert_allclose(detect_objects(session, cv2.imread(file)), expected.boxes.data, atol=2e-3)


@pytest.mark.usefixtures("_one_sample_image")
def test_default_export_gives_boxes_of_recipe_in_every_client(get_weights, data, tuned, log_lines):
    recipe, files = tuned.replace(conf=0.03, class_conf={}), list_images(data, count=3)
    model = YOLO(get_weights("detect"))
    expected = [raise_scores(results) for results in model.predict(files, postprocess=recipe)]
    assert any((results.boxes.conf < 0.255).any() for results in expected)
    tensors = [cv2.dnn.blobFromImage(cv2.imread(file), 1 / 255, swapRB=True) for file in files]

    def assert_client_agrees(run_network):
        for tensor, results in zip(tensors, expected, strict=True):
            rows = run_network(tensor)[0]
            np.testing.assert_allclose(rows[rows[:, 4] > 0.25, 4:], results.boxes.data[:, 4:], atol=1e-3)

    def run_opencv(tensor):
        network = cv2.dnn.readNetFromONNX(path)
        network.setInput(tensor)
        return network.forward()

    path = model.export(format="onnx", postprocess=recipe)
    session = onnxruntime.InferenceSession(path)
    assert_client_agrees(lambda tensor: session.run(None, {"images": tensor})[0])
    for file, results in zip(files, expected, strict=True):
        assert_same_boxes(YOLO(path).predict(file)[0], results)
    assert json.loads(session.get_modelmeta().custom_metadata_map["recipe"]).keys() == recipe.to_dict().keys() - {
        "origin"
    }
    with pytest.raises(cv2.error):
        run_opencv(tensors[0])
    assert any("static=True for OpenCV" in line for line in log_lines)
    path = model.export(format="onnx", postprocess=recipe, static=True)
    assert_client_agrees(run_opencv)


@pytest.mark.usefixtures("_one_sample_image")
def test_export_with_more_boxes_than_a_client_reports(get_weights, log_lines):
    model = YOLO(get_weights("detect"))
    recipe = Recipe(input=INPUT | {"floor": 0}, steps=[], conf=0, max_det=2_000)
    with pytest.raises(PostoptError, match="pass max_det=2000 both here and to the client"):
        model.export(postprocess=recipe)
    model.export(postprocess=recipe, max_det=2_000)
    assert any(line.endswith("model=best.torchscript max_det=2000") for line in log_lines)


def test_static_export_with_too_large_top_k_is_rejected(get_weights):
    with pytest.raises(PostoptError, match="TopK of 4,000 rows"):
        YOLO(get_weights("yolov10")).export(
            format="onnx", postprocess="nms", nms=False, static=True, imgsz=448, max_det=4_000, simplify=False
        )


def test_quantization_aware_checkpoint_does_not_pass_as_32_bits(get_weights, data):
    model = YOLO(get_weights("detect"))
    prepare_qat(model.model, [torch.rand(1, 3, SIZE, SIZE)], lambda images: images)
    with pytest.raises(PostoptError, match="would have 8 bits"):
        model.export(format="onnx", postprocess="nms")
    assert yolo_postopt.tune(model, data, trials=1, plots=False).results["settings"]["quantize"] == 8


def test_study_for_static_format_applies_its_limits(weights, data_copy):
    for file in list_images(data_copy)[20:]:
        Path(file).unlink()
    for file in list_images(data_copy):
        cv2.imwrite(file, cv2.resize(cv2.imread(file), (240, 201)))
    study = yolo_postopt.tune(weights, data_copy, format="TensorRT", passes=2, trials=16, plots=False)
    assert study.results["command"].startswith("yolo export")
    assert not {"wbf", "soft-nms"} & study.results["settings"]["methods"].keys()
    assert (study.recipe.input.rect, study.recipe.input.max_candidates) == (False, 1024)

    def compute_map(**fields):
        return YOLO(weights).val(data=data_copy, postprocess=study.recipe.replace_input(**fields), **QUIET).box.map

    assert compute_map() == pytest.approx(study.tuned["map"], abs=1e-4)
    assert compute_map(max_candidates=20) < study.tuned["map"] - 0.05


def test_failed_check_keeps_earlier_export(get_weights, images, run_cli, monkeypatch):
    """Without data=, and with sample images in which the model finds nothing."""
    weights, run_plan = get_weights("detect"), postprocessor.run_plan
    Path("best.torchscript").write_text("earlier")
    monkeypatch.setattr(postprocessor, "run_plan", lambda *args: (kept := run_plan(*args)).mask(kept.scores < 0.5))
    monkeypatch.setattr(export_check, "read_model_input", lambda *_: images[2])
    exit_status, error = run_cli("export", f"model={weights}", "postprocess=nms")
    assert (exit_status, "differs from predict" in error) == (1, True)
    assert sorted(path.name for path in Path().iterdir()) == ["best.pt", "best.torchscript"]
    assert Path("best.torchscript").read_text() == "earlier"


@pytest.mark.parametrize(
    ("kind", "fields", "arguments", "message"),
    [
        ("detect", {"steps": ["wbf"]}, {"static": True}, r"(?s)step wbf is sequential.*tune .* format=engine"),
        ("detect", {"steps": ["soft_nms"]}, {"format": "trt"}, "step soft_nms is sequential"),
        ("detect", {"steps": [RESCORE]}, {}, r"(?s)step rescore measures.*tune .* format=onnx"),
        ("detect", {"views": [{"tile": 64}]}, {}, "'tile' needs the original image"),
        ("detect", {"views": [{}, {"model": "other.pt"}]}, {}, "needs another network"),
        ("detect", {"views": [{"scale": 1.2}], "names": NAMES}, {}, "scale=1.2 was tuned on the original"),
        ("detect", {"names": ["x", "y", "z"]}, {}, "tuned for other classes"),
        ("detect", {"input": {"imgsz": SIZE}}, {"imgsz": 64}, "requires imgsz=192"),
        ("detect", {}, {"format": "ncnn"}, "not 'ncnn'"),
        ("detect", {}, {"quantize": 8}, "quantize=8 changes the scores"),
        ("detect", {}, {"augment": True}, "augment=True"),
        ("detect", {}, {"batch": -1}, "batch must be"),
        ("detect", {}, {"device": "cuda:99"}, "device="),
        ("detect", {}, {"opset": 11}, "opset=11"),
        ("detect", {}, {"static": "yes"}, "static must be True or False"),
        ("detect", {}, {"data": "missing.yaml"}, "missing.yaml"),
        ("segment", {"views": [{}, {"flip": "lr"}]}, {}, "one set of mask prototypes"),
        ("rtdetr", {}, {}, "RT-DETR"),
    ],
)
def test_export_rejects_unsupported_input(get_weights, kind, fields, arguments, message):
    with pytest.raises(PostoptError, match=message):
        YOLO(get_weights(kind)).export(
            postprocess=Recipe(**{"steps": ["nms"]} | fields), **{"format": "onnx"} | arguments
        )
    assert [path.name for path in Path().iterdir()] == ["best.pt"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "engine", "methods": "wbf"}, "does not support the method 'wbf'"),
        ({"format": "coreml"}, "not 'coreml'"),
    ],
)
def test_study_rejects_options_that_its_format_does_not_support(weights, data, options, message):
    with pytest.raises(PostoptError, match=message):
        yolo_postopt.tune(weights, data, **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("recipe", [PADDED, SEQUENTIAL, VIEWS], ids=["padded", "sequential", "views"])
def test_torchscript_runs_on_gpu(get_weights, data, images, recipe):
    model = YOLO(get_weights("detect"))
    for arguments in ({"device": 0, "quantize": 16}, {"device": "cpu"}):
        path = model.export(format="torchscript", postprocess=recipe, data=data, **arguments)
        (results,) = YOLO(path).predict(images[-1], conf=0, device=0, quantize=arguments.get("quantize"))
        assert results.boxes.data.is_cuda
        assert len(results) == len(model.predict(images[-1], postprocess=recipe)[0])


def test_segment_study_for_export_moves_no_box(registered, tmp_path):
    study = yolo_postopt.tune(*write_model_and_data("segment", tmp_path, 6), format="onnx", trials=14, plots=False)
    trials = (study.save_dir / "trials.csv").read_text()
    assert "soft-nms" in trials
    assert not any(method in trials for method in ("wbf", "vote"))
