"""Comparing what val, predict and a study give."""

from pathlib import Path

import cv2
import numpy as np
import torch
from ultralytics.data.utils import img2label_paths
from ultralytics.models.yolo.detect import DetectionValidator
from ultralytics.utils.metrics import ap_per_class, box_iou
from ultralytics.utils.ops import xywhn2xyxy

QUIET = {"plots": False, "verbose": False}


def list_images(data, split="val", count=None):
    return sorted(map(str, (Path(data).parent / "images" / split).iterdir()))[:count]


def get_task_map(metrics):
    """mAP50-95 of masks or keypoints where the task has them."""
    return list(metrics.results_dict.values())[-2]


def assert_same_results(actual, expected):
    assert len(actual) == len(expected)
    assert sum(map(len, expected))
    for a, b in zip(actual, expected, strict=True):
        for field in ("boxes", "obb", "keypoints"):
            if getattr(b, field) is not None:
                torch.testing.assert_close(getattr(a, field).data, getattr(b, field).data, atol=2e-3, rtol=1e-5)
        if b.masks is not None:
            assert (a.masks.data != b.masks.data).float().mean() < 1e-5


def compute_predict_map(model, files, batch, **arguments):
    """Score predict's output with Ultralytics' own matching and AP."""
    matcher, rows, target_classes = DetectionValidator(save_dir=Path("unused")), [], []
    for start in range(0, len(files), batch):
        batch_files = files[start : start + batch]
        results = model.predict([cv2.imread(file) for file in batch_files], conf=0.001, verbose=False, **arguments)
        results = [result.cpu() for result in results]
        for result, path in zip(results, map(Path, img2label_paths(batch_files)), strict=True):
            text = path.read_text() if path.exists() else ""
            labels = torch.tensor(np.unique(np.array(text.split(), "f").reshape(-1, 5), axis=0))
            iou = box_iou(xywhn2xyxy(labels[:, 1:], *result.orig_shape[::-1]), result.boxes.xyxy)
            true_positives = matcher.match_predictions(result.boxes.cls, labels[:, 0], iou)
            rows.append((true_positives, result.boxes.conf, result.boxes.cls))
            target_classes.append(labels[:, 0])
    columns = (torch.cat(column).numpy() for column in zip(*rows, strict=True))
    return ap_per_class(*columns, torch.cat(target_classes).numpy())[5].mean()
