"""Write the outputs of every public entry point for fixed seeds, so that a refactoring can be checked with `diff -r`.

    python scripts/write_reference_outputs.py INPUT_DIRECTORY OUTPUT_DIRECTORY

Run it before and after the change with the same `INPUT_DIRECTORY`, which is created on first use. Timings are omitted.
"""

import contextlib
import csv
import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("YOLO_VERBOSE", "false")

import cv2
import numpy as np
from ultralytics import YOLO

import yolo_postopt
from yolo_postopt import Recipe
from yolo_postopt.comparing import compare
from yolo_postopt.inspecting import inspect

KINDS = ("detect", "segment", "pose", "obb", "yolov10", "rtdetr")
PRESETS = ("nms", "soft-nms", "soft-nms-linear", "diou-nms", "wbf", "inter-class", "tta-wbf")
STUDIES = {
    "default": {"trials": 120, "holdout": "test", "plots": True},
    "seed": {"seed": 3, "objective": "f1"},
    "grid": {"sampler": "grid", "methods": "nms,inter-class"},
    "random": {"sampler": "random", "objective": "fbeta", "beta": 2},
    "recall-constraint": {"objective": "precision", "min_recall": 0.8, "holdout": "test"},
    "precision-constraint": {"objective": "recall", "min_precision": 0.9},
    "infeasible": {"objective": "precision", "min_recall": 0.9999, "trials": 5},
    "cost": {"objective": "cost", "miss_cost": {"apple": 9, "default": 2}},
    "count": {"objective": "count"},
    "function": {"objective": lambda metrics: metrics["recall"] - metrics["count_error"]},
    "passes": {"passes": 2},
    "classes": {"classes": [0, 2]},
    "single-class": {"single_cls": True},
}
# Timings, library versions and message texts.
VOLATILE_KEYS = {"milliseconds", "forward_ms", "seconds", "versions", "text", "explanation", "statistics"}


def drop_volatile(value):
    if isinstance(value, dict):
        return {key: drop_volatile(item) for key, item in value.items() if key not in VOLATILE_KEYS}
    return [drop_volatile(item) for item in value] if isinstance(value, list) else value


def read_csv(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def describe_results(results):
    rows = []
    for result in results:
        fields = {name: getattr(result, name) for name in ("boxes", "obb", "keypoints")}
        rows.append({name: field.data.tolist() for name, field in fields.items() if field is not None})
        if result.masks is not None:
            rows[-1]["masks"] = hashlib.sha256(result.masks.data.numpy().tobytes()).hexdigest()
    return rows


def run_study(name, **arguments):
    study = yolo_postopt.tune(name=name, mlflow=False, **{"trials": 30, "plots": False, **arguments})
    outputs = {"recipe": study.recipe.to_dict(), "results": study.results}
    outputs["trials"] = read_csv(study.save_dir / "trials.csv")
    report = study.save_dir / "report.html"
    if report.exists():
        sections = re.findall(r'(?s)<section id="(errors|classes|heat)">(.*?)</section>', report.read_text())
        outputs["report"] = {key: re.findall(r">(\d[\d.,]*)<", text) for key, text in sections}
    return study, outputs


def generate_outputs(input_directory):
    for kind in KINDS:
        weights = input_directory / kind / "model.pt"
        data = input_directory / kind / "data.yaml"
        head_arguments = {"nms": False} if kind == "yolov10" else {}
        study, outputs = run_study(kind, model=weights, data=data, **head_arguments)
        images = [
            cv2.imread(str(path))[:170] for path in sorted((input_directory / kind / "images/test").iterdir())[:4]
        ]
        presets = PRESETS[:-1] if kind == "pose" else PRESETS  # a flipped view of a pose model needs flip_idx
        for name, recipe in {"tuned": study.recipe, **{preset: preset for preset in presets}}.items():
            outputs[f"predict {name}"] = describe_results(
                YOLO(weights).predict(images, postprocess=recipe, **head_arguments)
            )
            if name in ("tuned", "nms", "soft-nms"):
                metrics = YOLO(weights).val(data=data, split="test", postprocess=recipe, plots=False, **head_arguments)
                outputs[f"val {name}"] = [metrics.results_dict, metrics.at_thresholds]
        yield kind, outputs

    weights = input_directory / "detect/model.pt"
    data = input_directory / "detect/data.yaml"
    studies = {}
    for name, options in STUDIES.items():
        studies[name], outputs = run_study(name, model=weights, data=data, **options)
        yield f"study-{name}", outputs
    recipe = studies["default"].recipe
    image = cv2.imread(str(input_directory / "detect/images/test/0000.png"))
    tiled_recipe = Recipe(views=[{"tile": 96}], steps=["nms", "vote"])
    yield "tiles", describe_results(YOLO(weights).predict(image, postprocess=tiled_recipe))
    yield "untuned", describe_results(YOLO(weights).predict(image, postprocess=studies["classes"].recipe))
    tracker = YOLO(weights)
    frames = [np.roll(image, shift, axis=1) for shift in range(4)]
    tracks = [tracker.track(frame, persist=True, tracker="bytetrack.yaml", postprocess=recipe)[0] for frame in frames]
    yield "track", describe_results(tracks)
    yield "compare", compare(weights, data, ["nms", "wbf", "tta-wbf", recipe], split="test", mlflow=False)
    yield "inspect", read_csv(inspect(weights, input_directory / "detect/images/test", recipe) / "misses.csv")

    import torch

    with torch.inference_mode():
        raw_outputs = [
            YOLO(weights).model.eval()(torch.from_numpy(array))[0].numpy() for array in recipe.prepare(image)
        ]
    detections = recipe.apply(raw_outputs, image_shape=image.shape)
    yield "apply", [getattr(detections, name).tolist() for name in ("boxes", "scores", "classes", "index")]

    files = {"predictions": input_directory / "predictions.json", "labels": input_directory / "labels.json"}
    study, outputs = run_study("coco", **files)
    yield "study-coco", outputs
    from yolo_postopt import cli

    sys.argv[1:] = ["apply", *(f"{key}={path}" for key, path in files.items()), "output=applied.json"]
    sys.argv.append(f"postprocess={study.save_dir / 'recipe.yaml'}")
    cli.main()
    yield "apply-coco", json.loads(Path("applied.json").read_text())


def write_inputs(directory):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from helpers.task_models import write_model_and_data

    from yolo_postopt.demo.run import WEIGHTS
    from yolo_postopt.demo.scenes import NAMES, SIZE, write_dataset

    for kind in KINDS[1:]:
        write_model_and_data(kind, directory / kind)
    data = write_dataset(directory / "detect", {"val": 60, "test": 24})
    weights = shutil.copy(WEIGHTS, directory / "detect/model.pt")
    metrics = YOLO(weights).val(data=data, save_json=True, iou=0.9, conf=0.01, plots=False, project=directory)
    shutil.copy(metrics.save_dir / "predictions.json", directory)
    labels = {
        "images": [],
        "annotations": [],
        "categories": [{"id": class_id + 1, "name": name} for class_id, name in enumerate(NAMES)],
    }
    for image_id, path in enumerate(sorted((directory / "detect/labels/val").iterdir())):
        labels["images"].append({"id": image_id, "width": SIZE, "height": SIZE})
        for class_id, x, y, width, height in np.loadtxt(path).tolist():
            box = [SIZE * value for value in (x - width / 2, y - height / 2, width, height)]
            labels["annotations"].append({"image_id": image_id, "category_id": int(class_id) + 1, "bbox": box})
    (directory / "labels.json").write_text(json.dumps(labels))


if __name__ == "__main__":
    input_directory, output_directory = (Path(argument).resolve() for argument in sys.argv[1:])
    yolo_postopt.register()
    if not input_directory.exists():
        write_inputs(input_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        os.environ["YOLO_POSTOPT_CACHE"] = working_directory
        for output_name, content in generate_outputs(input_directory):
            text = json.dumps(drop_volatile(content), indent=1, sort_keys=True, default=float)
            (output_directory / f"{output_name}.json").write_text(text + "\n")
