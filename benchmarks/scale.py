"""A default study on large memory-mapped captures: COCO's candidates, repeated with jitter."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from yolo_postopt import Recipe
from yolo_postopt.evaluation.storage import load_capture, save_capture
from yolo_postopt.structures.model_spec import DEFAULT_IOU
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.runner import run_study
from yolo_postopt.study.spaces.view_space import ViewSearchSpace

IMAGE_COUNTS = (5_000, 50_000)
BATCH_SIZE = 250


def generate_batches(capture, image_count):
    rng = np.random.default_rng(0)
    for _ in range(image_count // BATCH_SIZE):
        batch = capture.select_images(rng.integers(0, len(capture), BATCH_SIZE))
        boxes = batch.candidates.detections.boxes
        boxes += rng.normal(0, 0.5, boxes.shape).astype(np.float32)
        yield batch


def measure_study(capture_directory):
    start = time.perf_counter()
    capture = load_capture(capture_directory)
    if capture is None:
        sys.exit(f"capture_directory={capture_directory} is missing or damaged")
    predict_iou = capture.model_spec.predict_iou
    input_config = {} if predict_iou == DEFAULT_IOU else {"predict_iou": predict_iou}
    template = Recipe(steps=[], input=input_config, names=capture.names)
    run_study(capture, ViewSearchSpace(template), TuningConfig())
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{len(capture)} images: {time.perf_counter() - start:.0f} s, peak resident memory {peak_gigabytes:.2f} GB")


def measure_image_counts():
    """Run each study in a subprocess that imports no torch, so that the peak memory is that of the study."""
    from common import capture_dataset

    capture = capture_dataset("COCO")[0]
    for image_count in IMAGE_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            capture_directory = Path(directory, "capture")
            save_capture(generate_batches(capture, image_count), capture_directory)
            subprocess.run([sys.executable, __file__, capture_directory], check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure_study(Path(sys.argv[1]))
    else:
        measure_image_counts()
