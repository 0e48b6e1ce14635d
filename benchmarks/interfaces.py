"""Wall time of the commands, and post-processing time in predict and val compared with Ultralytics' NMS.

python benchmarks/interfaces.py [startup] [commands] [postprocessing] [DATASET ...]
"""

import contextlib
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from common import (
    ALL_DATASETS,
    DATASETS,
    locate_dataset,
    measure_command_seconds,
    measure_in_turn,
    print_table,
    select_arguments,
)
from ultralytics import YOLO

import yolo_postopt
from yolo_postopt.integrations.ultralytics.model.loading import load_adapter

REPEAT_COUNT = 3
PREDICT_IMAGE_COUNT = 60
DATASET_NAMES = select_arguments(ALL_DATASETS) or [*DATASETS, "hardhat"]
# Prints the milliseconds of `Recipe.load`, and of the first and the second `apply`.
FIRST_APPLY = """
import sys, timeit, numpy as np
from yolo_postopt import Recipe
output = np.load(sys.argv[2])
recipes = []
load = lambda: recipes.append(Recipe.load(sys.argv[1]))
apply = lambda: recipes[0].apply([output], image_shape=(224, 224))
print(*(f"{1000 * timeit.timeit(call, number=1):.1f}" for call in (load, apply, apply)))
"""


def measure_postprocessing(dataset_name, recipes, **arguments):
    """Return two table cells: each recipe's milliseconds per image as predict reports them, and as val does.

    The recipes are interleaved, and each value is the minimum of `REPEAT_COUNT` repeats. None is Ultralytics' NMS.
    """
    weights, data, imgsz = locate_dataset(dataset_name)
    image_paths = sorted((data.parent / "images/test").iterdir())[:PREDICT_IMAGE_COUNT]
    calls = [(YOLO(weights), {"postprocess": recipe, "imgsz": imgsz, **arguments}) for recipe in recipes]
    val_arguments = {"data": data, "split": "test", "plots": False, "project": Path.cwd()}

    def measure_predict():
        milliseconds = [
            [model.predict(path, **call_arguments)[0].speed["postprocess"] for model, call_arguments in calls]
            for path in image_paths
        ]
        return np.mean(milliseconds, axis=0)

    def measure_val():
        return [
            YOLO(weights).val(**val_arguments, **call_arguments).speed["postprocess"] for _, call_arguments in calls
        ]

    minima = (np.min([measure() for _ in range(REPEAT_COUNT)], axis=0) for measure in (measure_predict, measure_val))
    return [" / ".join(f"{value:.2f}" for value in per_recipe) for per_recipe in minima]


def tune_recipe(dataset_name):
    """Return the file of a default study's recipe."""
    path = Path(dataset_name, "recipe.yaml").resolve()
    if not path.exists():
        weights, data, imgsz = locate_dataset(dataset_name)
        yolo_postopt.tune(weights, data, imgsz=imgsz, project=Path.cwd(), name=dataset_name, mlflow=False)
    return path


def time_commands(dataset_name):
    """Each command has a new cache and a new MLflow database, except for the second study."""
    weights, data, imgsz = locate_dataset(dataset_name)
    recipe = tune_recipe(dataset_name)
    arguments = [f"model={weights}", f"data={data}", f"imgsz={imgsz}", f"project={Path.cwd()}"]
    directories = []

    def run_command(*argv, is_first=True):
        if is_first:
            directories.append(tempfile.mkdtemp(dir=Path.cwd()))
        with contextlib.chdir(directories[-1]):
            measure_command_seconds(*argv, *arguments, YOLO_POSTOPT_CACHE=directories[-1])

    calls = {
        "val": partial(run_command, "yolo", "val"),
        "tune": partial(run_command, "yolo-postopt", "tune"),
        "tune again": partial(run_command, "yolo-postopt", "tune", is_first=False),
        "check": partial(run_command, "yolo-postopt", "check", f"postprocess={recipe}"),
        "compare": partial(run_command, "yolo-postopt", "compare", f"postprocess=nms,{recipe}"),
    }
    seconds = measure_in_turn(calls)
    return [dataset_name, *(f"{value:.1f} ({value / seconds['val']:.2f}x)" for value in seconds.values())]


def measure_commands():
    header = ["seconds", "yolo val", "tune", "tune again", "check", "compare"]
    print_table("Whole processes", header, *map(time_commands, DATASET_NAMES))


def measure_startup():
    """The time to compile is the difference between a first `yolo predict` with an empty cache and a second one."""
    weights, data, _ = locate_dataset("NEU-DET")
    recipe = tune_recipe("NEU-DET")
    image = min((data.parent / "images/test").iterdir())
    caches = []

    def run_predict(postprocess, is_first):
        if is_first:
            caches.append(tempfile.mkdtemp(dir=Path.cwd()))
        argv = [f"model={weights}", f"source={image}", f"postprocess={postprocess}", "save=False"]
        measure_command_seconds("yolo", "predict", *argv, NUMBA_CACHE_DIR=caches[-1])

    rows = [["--help, s", f"{min(measure_command_seconds('yolo-postopt', '--help') for _ in range(5)):.2f}"]]
    for name, postprocess in (("nms", "nms"), ("auto", "auto"), ("tuned", recipe)):
        seconds = measure_in_turn({is_first: partial(run_predict, postprocess, is_first) for is_first in (True, False)})
        rows.append([f"compiling for {name}, s", f"{seconds[True] - seconds[False]:.1f}"])
    adapter = load_adapter(YOLO(weights), {})
    np.save("output.npy", adapter.forward(adapter.to_tensor([cv2.resize(cv2.imread(image), (224, 224))]))[0].detach())
    times = subprocess.check_output([sys.executable, "-c", FIRST_APPLY, recipe, "output.npy"], text=True).split()
    print_table("Start-up", *rows, ["load / first apply / second apply, ms", " / ".join(times)])


def measure_all_postprocessing():
    rows = ([name, *measure_postprocessing(name, (None, "nms", "auto", tune_recipe(name)))] for name in DATASET_NAMES)
    print_table("Post-processing per image, ms: stock / nms / auto / tuned", ["", "predict", "val"], *rows)


MODES = {"startup": measure_startup, "commands": measure_commands, "postprocessing": measure_all_postprocessing}


def main():
    yolo_postopt.register()
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        for mode in select_arguments(MODES) or MODES:
            MODES[mode]()


if __name__ == "__main__":
    main()
