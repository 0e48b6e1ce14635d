"""On a CUDA GPU, in 32 and 16 bits: agreement with Ultralytics' NMS, and post-processing time.

The last table times both back ends on the network's output as it lies on the device.
"""

import contextlib
import sys
import tempfile
from functools import partial
from pathlib import Path

import cv2
import torch
from common import DATASETS, locate_dataset, measure_milliseconds, print_table
from interfaces import measure_postprocessing
from ultralytics import YOLO

import yolo_postopt
from yolo_postopt.graph.postprocessor import GraphPostprocessor
from yolo_postopt.graph.spec import GraphSpec
from yolo_postopt.inference.decoding import decode_outputs
from yolo_postopt.inference.plan import Mode, compile_recipe
from yolo_postopt.inference.postprocessor import run_plan
from yolo_postopt.integrations.ultralytics.model import loading
from yolo_postopt.integrations.ultralytics.model.runner import wrap_raw_output
from yolo_postopt.structures.image_transform import create_letterbox

DEVICE = 0
BATCH_SIZES = (1, 16, 64)


@torch.inference_mode()
def measure_back_ends(dataset_name, recipe, mode):
    """Return per batch size the milliseconds per image of Numba, transfer included, and of torch on the device."""
    weights, data, imgsz = locate_dataset(dataset_name)
    adapter = loading.load_adapter(YOLO(weights), {"imgsz": imgsz, "device": DEVICE})
    plan, input_spec = compile_recipe(recipe, adapter.create_model_spec(), mode), adapter.input_spec
    graph = GraphPostprocessor(GraphSpec(recipe, plan, input_spec, adapter.output_spec), [])
    files = sorted((data.parent / "images/test").iterdir())[: max(BATCH_SIZES)]
    images = [cv2.resize(cv2.imread(str(file)), (imgsz, imgsz)) for file in files]
    transform = create_letterbox((0, 0, imgsz, imgsz), input_spec, recipe.input_config.pad)
    raw_output = adapter.forward(adapter.to_tensor(list(map(transform.apply, images))))[0]

    def run_numba(batches):
        for batch in batches:
            outputs = wrap_raw_output(adapter, batch, [transform] * len(batch), plan.candidate_filter.min_score)
            torch.from_numpy(run_plan(plan, decode_outputs(outputs, plan.candidate_filter)).boxes).to(adapter.device)

    def run_torch(batches):
        for batch in batches:
            graph(batch, batch)
        torch.cuda.synchronize()

    return [
        " / ".join(
            f"{measure_milliseconds(partial(run, raw_output.split(batch_size)), 0.2) / len(images):.2f}"
            for run in (run_numba, run_torch)
        )
        for batch_size in BATCH_SIZES
    ]


def measure_dataset(dataset_name, quantize):
    """Return the rows of each table."""
    weights, data, imgsz = locate_dataset(dataset_name)
    gpu_arguments = {"device": DEVICE, "quantize": quantize}
    arguments = {"imgsz": imgsz, "plots": False, "project": Path.cwd(), **gpu_arguments}

    def compute_val_map(recipe):
        return 100 * YOLO(weights).val(data=data, postprocess=recipe, **arguments).box.map

    study = yolo_postopt.tune(weights, data, mlflow=False, **arguments)
    row_name, recipe = f"{dataset_name}, {quantize} bits", study.recipe
    map_values = [compute_val_map(None), compute_val_map("nms"), 100 * study.tuned["map"], compute_val_map(recipe)]
    timings = measure_postprocessing(dataset_name, (None, "nms", recipe), **gpu_arguments)
    back_end_rows = [
        [f"{dataset_name}, {name}, {mode.name.lower()}", *measure_back_ends(dataset_name, item, mode)]
        for name, item in (("nms", yolo_postopt.Recipe.load("nms")), ("tuned", recipe))
        for mode in (Mode.PREDICT, Mode.VAL)
        if quantize == 32
    ]
    return [[row_name, *(f"{value:.3f}" for value in map_values)]], [[row_name, *timings]], back_end_rows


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
        "Per image, ms: Numba / torch": [f"batch {batch_size}" for batch_size in BATCH_SIZES],
    }
    for (title, header), parts in zip(tables.items(), zip(*results, strict=True), strict=True):
        print_table(title, ["", *header], *(row for rows in parts for row in rows))


if __name__ == "__main__":
    main()
