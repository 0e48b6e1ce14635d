"""COCO files of 5,000 images and 500,000 boxes, beside the fastest evaluators. Each may use all cores."""

import contextlib
import io
import json
import tempfile
from pathlib import Path

import hotcoco
import numpy as np
import ultrafast_pycocotools
from common import capture_dataset, measure_command_seconds, measure_in_turn, print_table
from vernier import instance as vernier

import yolo_postopt
from yolo_postopt import Recipe
from yolo_postopt.evaluation.metrics.average_precision import compute_map
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.inference.plan import Mode
from yolo_postopt.inference.postprocessor import run_plan
from yolo_postopt.sources.coco_files import CocoFiles
from yolo_postopt.utils.threads import CPU_COUNT

IMAGE_COUNT = 5_000
RESULT_COUNT = 500_000
RESULTS = Path("results.json")
LABELS = Path("labels.json")


def write_files():
    """Write randomly scaled, shifted and jittered copies of the COCO images' labels and stock detections."""
    rng = np.random.default_rng(0)
    capture = capture_dataset("COCO")[0]
    capture = capture.select_images(np.arange(IMAGE_COUNT) % len(capture))
    detections = run_plan(capture.compile(Recipe(steps=["nms"]), Mode.VAL), capture.candidates)
    detections = detections.replace(scores=detections.scores * rng.uniform(0.9, 1, len(detections)))
    detections = detections.filter(detections.scores >= np.sort(detections.scores)[-RESULT_COUNT])
    gains = rng.uniform(0.7, 1.3, (IMAGE_COUNT, 2))
    shifts = rng.uniform(0, 300, (IMAGE_COUNT, 2))

    def list_rows(boxes):
        images = boxes.get_image_indices()
        corners = boxes.boxes.reshape(-1, 2, 2) * gains[images, None] + shifts[images, None]
        xywh = np.hstack([corners[:, 0] + rng.normal(0, 0.5, (len(images), 2)), corners[:, 1] - corners[:, 0]])
        columns = images.tolist(), boxes.classes.tolist(), xywh.round(3).tolist()
        return [{"image_id": i + 1, "category_id": c + 1, "bbox": box} for i, c, box in zip(*columns, strict=True)]

    sizes = (capture.candidates.image_sizes * gains + 300).astype(int).tolist()
    labels = {
        "images": [{"id": i, "width": width, "height": height} for i, (width, height) in enumerate(sizes, 1)],
        "categories": [{"id": i, "name": name} for i, name in enumerate(capture.names, 1)],
        "annotations": [
            row | {"id": i, "iscrowd": int(i % 80 == 0), "area": row["bbox"][2] * row["bbox"][3]}
            for i, row in enumerate(list_rows(capture.ground_truth), 1)
        ],
    }
    scores = detections.scores.round(5).tolist()
    LABELS.write_text(json.dumps(labels))
    RESULTS.write_text(json.dumps([row | {"score": s} for row, s in zip(list_rows(detections), scores, strict=True)]))


def create_cocoeval(library):
    def read_files():
        labels = library.COCO(str(LABELS))
        return labels, labels.loadRes(str(RESULTS))

    def score_files(files):
        evaluator = library.COCOeval(*files, "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
        return evaluator.stats[0]

    return read_files, score_files


def read_for_vernier():
    """It parses results while it scores them, and has no call that parses them beforehand."""
    return vernier.CocoDataset.from_json(LABELS.read_bytes()), RESULTS.read_bytes()


def score_with_vernier(files):
    return vernier.Evaluator(iou=vernier.Bbox(), parity_mode="strict").evaluate(*files, num_threads=CPU_COUNT).stats[0]


def score_capture(capture):
    return compute_map(Replay(capture).match(Recipe(steps=())), ResamplingWeights.from_capture(capture))["map"][0]


LIBRARIES = {
    "yolo-postopt": (lambda: CocoFiles.read([RESULTS], LABELS).capture, score_capture),
    "hotcoco": create_cocoeval(hotcoco),
    "ultrafast-pycocotools": create_cocoeval(ultrafast_pycocotools),
    "vernier": (read_for_vernier, score_with_vernier),
}


def list_calls():
    """Return the calls to time by name, and each library's mAP."""
    calls = {}
    values = {}
    files = {"predictions": RESULTS, "labels": LABELS}
    for name, (read_files, score_files) in LIBRARIES.items():
        loaded = read_files()
        values[name] = score_files(loaded)
        calls[f"{name}: score"] = lambda score=score_files, loaded=loaded: score(loaded)
        calls[f"{name}: read and score"] = lambda score=score_files, read=read_files: score(read())
    recipe = yolo_postopt.tune(**files, mlflow=False).save_dir / "recipe.yaml"
    argv = [f"{key}={path}" for key, path in files.items()]
    calls |= {
        "tune()": lambda: yolo_postopt.tune(**files),
        "apply()": lambda: yolo_postopt.apply(**files, postprocess=recipe),
        "tune, as a process": lambda: measure_command_seconds("yolo-postopt", "tune", *argv),
        "apply, as a process": lambda: measure_command_seconds("yolo-postopt", "apply", *argv, f"postprocess={recipe}"),
    }
    return calls, values


def main():
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_files()
        with contextlib.redirect_stdout(io.StringIO()):
            calls, values = list_calls()
            seconds = measure_in_turn(calls)
    print_table("mAP", *([name, f"{value:.6f}"] for name, value in values.items()))
    print_table("Seconds", *([name, f"{value:.2f}"] for name, value in seconds.items()))


if __name__ == "__main__":
    main()
