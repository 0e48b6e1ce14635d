"""On a CUDA GPU, in 32 and 16 bits: agreement with Ultralytics' NMS, and post-processing time."""

import contextlib
import sys
import tempfile
from pathlib import Path

import torch
from common import DATASETS, locate_dataset, print_table
from interfaces import measure_postprocessing
from ultralytics import YOLO

import yolo_postopt

DEVICE = 0


def measure_dataset(dataset_name, quantize):
    """Return the rows of each table."""
    weights, data, imgsz = locate_dataset(dataset_name)
    gpu_arguments = {"device": DEVICE, "quantize": quantize}
    arguments = {"imgsz": imgsz, "plots": False, "project": Path.cwd(), **gpu_arguments}

    def compute_val_map(recipe):
        return 100 * YOLO(weights).val(data=data, postprocess=recipe, **arguments).box.map

    study = yolo_postopt.tune(weights, data, mlflow=False, **arguments)
    row_name = f"{dataset_name}, {quantize} bits"
    recipe = study.recipe
    map_values = [compute_val_map(None), compute_val_map("nms"), 100 * study.tuned["map"], compute_val_map(recipe)]
    timings = measure_postprocessing(dataset_name, (None, "nms", recipe), **gpu_arguments)
    return [[row_name, *(f"{value:.3f}" for value in map_values)]], [[row_name, *timings]]


def main():
    if not torch.cuda.is_available():
        print("\nSkipping the GPU benchmark: CUDA is not available.")
        sys.exit()
    yolo_postopt.register()
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        results = [measure_dataset(name, quantize) for name in sys.argv[1:] or DATASETS for quantize in (32, 16)]
    tables = {
        f"mAP50-95 on {torch.cuda.get_device_name()}": ["baseline", "nms", "study", "val with its recipe"],
        "Post-processing per image, ms: baseline / nms / tuned": ["predict", "val"],
    }
    for (title, header), parts in zip(tables.items(), zip(*results, strict=True), strict=True):
        print_table(title, ["", *header], *(row for rows in parts for row in rows))


if __name__ == "__main__":
    main()
