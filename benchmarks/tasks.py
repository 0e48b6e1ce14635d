"""A study's holdout gain: each task on the demo's scenes, and YOLO26 with either head."""

import sys
import tempfile
from pathlib import Path

from common import locate_dataset, print_table

import yolo_postopt
from yolo_postopt.demo.run import WEIGHTS
from yolo_postopt.demo.scenes import write_dataset

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.task_models import write_model_and_data

SCENE_COUNT = 80
TRIAL_COUNT = 30
STUDY_OPTIONS = {"holdout": "test", "trials": TRIAL_COUNT, "pad": 0, "plots": False, "mlflow": False}


def create_cases(directory):
    """Return by row name the weights, the data and further arguments of `tune`."""
    cases: dict[str, tuple] = {
        "detect": (WEIGHTS, write_dataset(directory, {"val": SCENE_COUNT, "test": SCENE_COUNT}), {})
    }
    for task in ("segment", "pose", "obb"):
        cases[task] = (*write_model_and_data(task, directory / task, SCENE_COUNT), {})
    weights, data, imgsz = locate_dataset("NEU-DET")
    for head_arguments in ({}, {"nms": False}):
        arguments = {"imgsz": imgsz, **head_arguments}
        cases[f"YOLO26 on NEU-DET {head_arguments or ''}"] = weights.with_name("neu-yolo26n.pt"), data, arguments
    return cases


def main():
    rows = [["", "mAP50-95", "F1"]]
    with tempfile.TemporaryDirectory() as directory:
        for row_name, (weights, data, arguments) in create_cases(Path(directory)).items():
            study = yolo_postopt.tune(weights, data, project=directory, **STUDY_OPTIONS, **arguments)
            baseline, tuned = (study.results["holdout"][key] for key in ("baseline", "tuned"))
            rows.append([row_name, *(f"{baseline[metric]:.1%} to {tuned[metric]:.1%}" for metric in ("map", "f1"))])
    print_table(f"Holdout split, trials={TRIAL_COUNT}, pad=0", *rows)


if __name__ == "__main__":
    main()
