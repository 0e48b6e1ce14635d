"""Input files and detections for the tests of commands and of the report."""

import json
import shutil
from pathlib import Path

import numpy as np
from ultralytics import YOLO

from yolo_postopt.structures.detections import Detections

SPECIAL_NAMES = ("<script>alert(1)</script>", "=1+1", "$x_1$ 划痕")
SPECIAL_FILE_PREFIX = "=1+1 <script>$x_1$划痕"


def copy_with_special_names(weights, data, directory):
    """Return copies of the model and the data, with names that look like markup, a formula and mathematics."""
    destination = directory / "special"
    shutil.copytree(Path(data).parent, destination, ignore=shutil.ignore_patterns("*.cache"))
    for file in list(destination.glob("*/val/*")):
        file.rename(file.with_name(SPECIAL_FILE_PREFIX + file.name))
    data_config = {"train": "images/train", "val": "images/val", "names": SPECIAL_NAMES}
    (destination / "data.yaml").write_text(json.dumps(data_config))
    model = YOLO(weights)
    model.model.names = dict(enumerate(SPECIAL_NAMES))
    model.save(destination / "special.pt")
    return destination / "special.pt", destination / "data.yaml"


def create_detections(boxes, scores, classes):
    """Return the detections of one image, in the given order."""
    count = len(scores)
    return Detections(
        np.array([0, count]),
        boxes=np.array(boxes, np.float32),
        scores=np.array(scores, np.float32),
        classes=np.array(classes, np.int64),
        index=np.arange(count),
    )


def write_coco_files(predictions_path, labels_path):
    """Write COCO-format results and labels: 30 images, 80 categories and a crowd region."""
    rng = np.random.default_rng(0)
    labels = []
    predictions = []
    for image in range(30):
        for category in rng.integers(0, 80, 8).tolist():
            box = np.array([*rng.uniform(0, 500, 2), 60, 60])
            label = {"image_id": image, "category_id": category, "bbox": box.tolist()}
            labels.append(label)
            for score in rng.random(3):
                predicted_box = box + rng.normal(0, 4, 4)
                predictions.append(label | {"bbox": predicted_box.tolist(), "score": score})
    labels[0]["iscrowd"] = True
    ground_truth = {
        "images": [{"id": image, "width": 640, "height": 640} for image in range(30)],
        "annotations": labels,
        "categories": [{"id": category_id} for category_id in range(80)],
    }
    Path(labels_path).write_text(json.dumps(ground_truth))
    Path(predictions_path).write_text(json.dumps(predictions))
