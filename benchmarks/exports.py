"""Exports of a default study's recipe, on the test split: agreement with predict, the gain that is kept, and time.

Usage: exports.py [accuracy|speed [DATASET ...]]. ONNX files run in the interpreter `BARE_PYTHON`, by default this one.
"""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import openvino
import torch
from common import ALL_DATASETS, locate_dataset, print_table
from ultralytics import YOLO

import yolo_postopt
from yolo_postopt.demo import onnx_client
from yolo_postopt.evaluation.agreement import Agreement, Tolerance
from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES
from yolo_postopt.evaluation.matching import Matches, match_detections
from yolo_postopt.evaluation.protocols.tasks import BoxProtocol
from yolo_postopt.evaluation.replay import Evaluation, Replay
from yolo_postopt.graph.spec import raise_low_scores
from yolo_postopt.inference.plan import Mode
from yolo_postopt.integrations.ultralytics.export.check import convert_results
from yolo_postopt.objectives.definitions import create_objective
from yolo_postopt.sources.model import ModelSource
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.image_transform import create_letterbox
from yolo_postopt.structures.model_spec import DEFAULT_CONF, InputSpec
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.search.view_planning import capture_views
from yolo_postopt.study.summary import summarize_evaluation

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.task_models import write_model_and_data

RUNTIMES = [("onnx", 32), ("openvino", 32), ("torchscript", 32), ("onnx", 16), ("openvino", 16)]
TOLERANCE = Tolerance(score=0.001, pixels=0.1, size_fraction=0, unequal_fraction=0)  # in pixels of the original image
SCENE_COUNT = 120
TIMED_IMAGE_COUNT = 60
MAP_CONF = 0.001
ACCURACY_CASES = [*ALL_DATASETS, "crack-seg", "pose", "obb"]
ACCURACY_CASES += [f"{name} format=onnx" for name in ("COCO", "scut-head", "fire")]  # their images have mixed shapes
SPEED_CASES = [*ALL_DATASETS, "crack-seg", "BCCD pad=16", "NEU-DET format=onnx"]
BARE_PROGRAM = """
import pickle, sys, cv2, onnxruntime
from onnx_client import letterbox_image
session = onnxruntime.InferenceSession(sys.argv[1])
inputs = (letterbox_image(cv2.imread(file), *session.get_inputs()[0].shape[2:])[0] for file in sys.argv[2:])
sys.stdout.buffer.write(pickle.dumps([session.run(None, {"images": tensor})[0][0] for tensor in inputs]))
"""


def unpack_rows(rows, spec, transform):
    """Return a graph's output for one image as clipped detections in the original image, without masks."""
    rows = rows[: np.count_nonzero(rows[:, 4])]
    input_boxes = rows[:, [0, 1, 2, 3, 6]] if spec.task == "obb" else rows[:, :4]
    detections = Detections(
        np.array([0, len(rows)]),
        boxes=transform.map_boxes_to_image(input_boxes),
        scores=rows[:, 4].copy(),
        classes=rows[:, 5].astype(np.int64),
    )
    if spec.keypoint_shape is not None:
        keypoints = rows[:, 6:].reshape(len(rows), *spec.keypoint_shape)
        detections.keypoints = np.dstack([transform.map_points_to_image(keypoints[..., :2]), keypoints[..., 2:]])
    return detections.clip(np.array([transform.image_region[2:]], np.float32))


class Case:
    """A model, its data, and a study on the val split. `name` is a dataset's, followed by any options of `tune`."""

    def __init__(self, name, directory):
        name, *argv = name.split()
        options = dict(argument.split("=") for argument in argv)
        self.directory = directory
        if name in ("pose", "obb"):
            weights, self.data = write_model_and_data(name, directory / "data", SCENE_COUNT)
            self.imgsz = YOLO(weights).overrides["imgsz"]
        else:
            weights, self.data, self.imgsz = locate_dataset(name)
        self.weights = shutil.copyfile(weights, directory / "best.pt")
        self.task = YOLO(weights).task
        self.recipe = self.tune_recipe(**options)
        self.shape = self.recipe.input.export_imgsz or self.recipe.input.imgsz
        self.config = TuningConfig(split="test", **options)
        self.source = ModelSource.load([self.weights], self.data, config=self.config, arguments={"imgsz": self.imgsz})
        self.files = self.source.model_split.split.files

    def tune_recipe(self, **options):
        arguments = {"imgsz": self.imgsz, "plots": False, "mlflow": False, "project": self.directory}
        return yolo_postopt.tune(self.weights, self.data, **arguments, **options).recipe

    def export_model(self, **arguments):
        """Return the path of the export, in a directory of its own."""
        weights = shutil.copy(self.weights, tempfile.mkdtemp(dir=self.directory))
        return YOLO(weights).export(**{"format": "onnx", "imgsz": list(self.shape)} | arguments)

    def run_export(self, path):
        """Return the detections of an export, run without Ultralytics."""
        if path.endswith(".onnx"):
            client_directory = Path(shutil.copy(onnx_client.__file__, self.directory)).parent
            command = [os.environ.get("BARE_PYTHON", sys.executable), "-c", BARE_PROGRAM, path, *self.files]
            outputs = pickle.loads(subprocess.check_output(command, cwd=client_directory))
        else:
            if path.endswith(".torchscript"):
                module = torch.jit.load(path)
                run = torch.no_grad()(lambda tensor: module(torch.from_numpy(tensor)))
            else:
                run = openvino.compile_model(next(Path(path).glob("*.xml")), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
            outputs = (run(onnx_client.letterbox_image(cv2.imread(file), *self.shape)[0]) for file in self.files)
            outputs = [np.asarray(output if torch.is_tensor(output) else output[0])[0] for output in outputs]
        return [self._map_rows(rows, size) for rows, size in zip(outputs, self.image_sizes, strict=True)]

    def _map_rows(self, rows, image_size):
        transform = create_letterbox((0, 0, *map(int, image_size)), InputSpec(self.shape, is_fixed=True))
        return unpack_rows(rows, self.source.model_split.adapter.output_spec, transform)

    def run_predict(self, **arguments):
        model = YOLO(self.weights)
        arguments = {"postprocess": self.recipe, "rect": False, "verbose": False, **arguments}
        return [convert_results(model.predict(file, **arguments)[0]) for file in self.files]

    def measure_accuracy(self, name):
        """Return one row of the agreement table, and one of the gain table."""
        capture = self.source.model_split.capture_views(self.recipe.resolve_views())
        self.image_sizes = capture.candidates.image_sizes
        objective = create_objective(TuningConfig(), capture.names)

        def match(images):
            detections = Detections.concatenate(images)
            fields = {key: np.ascontiguousarray(field) for key, field in detections.fields.items()}
            detections = detections.replace(**fields | {"classes": detections.classes.astype(np.int64)})
            scored = replace(capture, protocol=BoxProtocol()) if self.task == "segment" else capture
            return Matches.merge([match_detections(detections, scored)])

        def score(evaluation):
            metrics = summarize_evaluation(evaluation, capture, objective)
            return 100 * np.array([metrics.map, metrics.f1])

        expected = self.run_predict()
        expected_curve = self.run_predict(conf=MAP_CONF)
        if capture.compile(self.recipe, Mode.PREDICT).score_thresholds.min() < DEFAULT_CONF:
            expected = [image.replace(scores=raise_low_scores(image.scores)) for image in expected]
        expected_map = score(Evaluation(match(expected_curve), match(expected)))[0]
        cells = []
        for export_format, quantize in RUNTIMES:
            arguments = {"format": export_format, "quantize": quantize, "postprocess": self.recipe}
            curve_path = self.export_model(**arguments, conf=MAP_CONF)
            curve = self.run_export(curve_path)
            actual = self.run_export(self.export_model(**arguments)) if quantize == 32 else curve
            metrics = score(Evaluation(match(curve), match(actual)))
            images = f"{format_agreement(expected, actual)}, " if quantize == 32 else ""
            cells.append(f"{images}{metrics[0] - expected_map:+.3f}")
            if (export_format, quantize) == RUNTIMES[0]:
                exported = metrics
                exported_path = curve_path

        # Stock's mAP is with val's looser NMS, which gives the higher figure.
        stock_path = self.export_model(nms=True, conf=MAP_CONF, iou=0.7, max_det=300)
        stock = score(
            Evaluation(match(self.run_export(stock_path)), match(self.run_export(self.export_model(nms=True))))
        )
        if self.task == "segment":  # the mAP of masks, as Ultralytics alone validates each export
            exported[0], stock[0] = (
                100 * YOLO(path).val(data=self.data, split="test", plots=False, project=self.directory).seg.map
                for path in (exported_path, stock_path)
            )
        plain_capture, view_space = capture_views(self.source, self.config)
        baseline = score(Replay(plain_capture, BASELINE_VIEW_INDICES).evaluate(view_space.create_baseline()))
        gains = zip(score(Replay(capture).evaluate(self.recipe)) - baseline, exported - stock, strict=True)
        steps = " ".join(step.name for step in self.recipe.steps) + f", pad={self.recipe.input.pad}"
        return [name, *cells], [name, steps, *(f"{study:+.2f} / {export:+.2f}" for study, export in gains)]

    def measure_speed(self, name):
        """Return a row of the time table. The exports take turns on each image."""
        padded_shape = [side + 2 * self.recipe.input.pad for side in self.shape]
        static_recipe = self.tune_recipe(format="engine", pad=self.recipe.input.pad)
        static_recipe = static_recipe.replace_input(imgsz=self.shape)
        paths = [
            self.export_model(),
            self.export_model(imgsz=padded_shape),
            self.export_model(postprocess=self.recipe),
            self.export_model(postprocess=static_recipe, static=True),
            self.export_model(nms=True),
        ]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        sessions = [onnxruntime.InferenceSession(path, options) for path in paths]
        seconds = []
        for file in self.files[:TIMED_IMAGE_COUNT]:
            create_input = cache(lambda *shape, file=file: onnx_client.letterbox_image(cv2.imread(file), *shape)[0])
            repeats = [
                [measure_seconds(session, create_input(*session.get_inputs()[0].shape[2:])) for session in sessions]
                for _ in range(3)
            ]
            seconds.append(np.min(repeats, axis=0))
        raw, *others = 1000 * np.mean(seconds, axis=0)
        return [name, "x".join(map(str, self.shape)), f"{raw:.1f}", *(f"{value / raw - 1:+.1%}" for value in others)]


def format_agreement(expected, actual):
    """Return how many images have the same boxes in both lists of detections, as `equal/total`."""
    agreement = Agreement(TOLERANCE)
    for expected_image, actual_image in zip(expected, actual, strict=True):
        agreement = agreement.add_image(expected_image, actual_image)
    return f"{agreement.equal_image_count}/{agreement.image_count}"


def measure_seconds(session, tensor):
    start = time.perf_counter()
    session.run(None, {"images": tensor})
    return time.perf_counter() - start


def measure_cases(method, names):
    for name in names:
        with tempfile.TemporaryDirectory() as directory:
            rows = method(Case(name, Path(directory)), name)
        print(rows, file=sys.stderr)
        yield rows


def main():
    yolo_postopt.register()
    parts = sys.argv[1:2] or ("accuracy", "speed")
    names = sys.argv[2:]
    if "accuracy" in parts:
        rows = measure_cases(Case.measure_accuracy, names or ACCURACY_CASES)
        agreement_rows, gain_rows = zip(*rows, strict=True)
        header = ["", *(f"{export_format} {quantize}" for export_format, quantize in RUNTIMES)]
        print_table("Images with predict's boxes, and the difference in mAP", header, *agreement_rows)
        print_table("Gain of the study / of the export", ["", "recipe", "mAP", "F1"], *gain_rows)
    if "speed" in parts:
        header = ["", "input", "raw, ms", "raw, padded", "recipe", "static", "nms=True"]
        print_table("ONNX Runtime on one thread", header, *measure_cases(Case.measure_speed, names or SPEED_CASES))


if __name__ == "__main__":
    main()
