"""Shared by the benchmarks: the datasets, their captures, random splits, timing and table output."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("YOLO_VERBOSE", "false")

import numpy as np

from yolo_postopt.evaluation import reference_statistics
from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES, Capture
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.objectives.definitions import create_objective
from yolo_postopt.report.console import format_table
from yolo_postopt.sources.model import ModelSource
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.runner import StudyOutcome, run_study
from yolo_postopt.study.search.view_planning import capture_views
from yolo_postopt.study.summary import summarize_evaluation

# The studies of a benchmark would each decode the same images for their recipe's reference statistics.
reference_statistics.measure_image_file = cache(reference_statistics.measure_image_file)

# By name: the weights file, the dataset directory and `imgsz`.
DATASETS = {
    "NEU-DET": ("neu-yolov8n.pt", "neu-det", 224),
    "BCCD": ("bccd-yolo11n.pt", "bccd", 320),
    "COCO": ("coco-yolov8n.pt", "coco256", 640),
}
ALL_DATASETS = DATASETS | {
    "hardhat": ("hardhat-yolov8n.pt", "hardhat", 256),
    "scut-head": ("scut-head-yolo11n.pt", "scut-head", 352),
    "dhaka-traffic": ("dhaka-traffic-yolov8n.pt", "dhaka-traffic", 352),
    "fire": ("fire-yolo11n.pt", "fire", 224),
}
# Other people trained these models in full.
FULLY_TRAINED_DATASETS = {
    "aquarium": ("aquarium-yolo26n.pt", "aquarium", 640),
    "construction-ppe": ("construction-ppe-yolov8n.pt", "construction-ppe", 640),
    "person-vehicle": ("person-vehicle-yolo26n.pt", "person-vehicle", 640),
}
SCORED_DATASETS = ALL_DATASETS | FULLY_TRAINED_DATASETS
SEGMENT_DATASETS = {"crack-seg": ("crack-seg-yolo11n.pt", "crack-seg", 224)}


class HoldoutRun(NamedTuple):
    """A study, and the metrics of the baseline and of the study's recipe on `holdout`."""

    outcome: StudyOutcome
    holdout: Capture
    baseline: dict[str, float]
    tuned: dict[str, float]


def select_arguments(choices) -> list[str]:
    """Return the command-line arguments that are among `choices`."""
    return [argument for argument in sys.argv[1:] if argument in choices]


def parse_count_argument(default: int) -> int:
    """Return the first command-line argument that is a number, or `default`."""
    return next((int(argument) for argument in sys.argv[1:] if argument.isdecimal()), default)


def copy_fixtures() -> Path:
    """Return a writable copy of the fixtures, because Ultralytics writes a cache file next to the labels."""
    source = os.environ.get("YOLO_POSTOPT_FIXTURES")
    if not source:
        sys.exit("YOLO_POSTOPT_FIXTURES is not set: see docs/benchmarks.md")
    destination = Path(tempfile.gettempdir(), "yolo-postopt-benchmarks")
    if not destination.exists():
        shutil.copytree(source, destination, copy_function=shutil.copyfile)
        for directory in (destination, *destination.rglob("*/")):
            directory.chmod(0o755)
    return destination


def locate_dataset(dataset_name) -> tuple[Path, Path, int]:
    """Return the path of the weights, the path of `data.yaml`, and `imgsz`."""
    weights_name, directory_name, imgsz = (SCORED_DATASETS | SEGMENT_DATASETS)[dataset_name]
    root = copy_fixtures()
    return root / "models" / weights_name, root / directory_name / "data.yaml", imgsz


def capture_models(models, data, config, arguments):
    """Return the capture that a study with `config` tunes on, and its `ViewSearchSpace`."""
    return capture_views(ModelSource.load(models, data, config=config, arguments=arguments), config)


def capture_dataset(dataset_name, splits=("val", "test"), weights_names=None, arguments=None, **options):
    """Return one capture of all `splits`, and its `ViewSearchSpace`.

    `arguments` are Ultralytics', and `options` are those of `TuningConfig`.
    """
    weights, data, imgsz = locate_dataset(dataset_name)
    models = [weights.with_name(name) for name in weights_names] if weights_names else [weights]
    captures = []
    view_spaces = []
    group_ids = []
    for index, split in enumerate(splits):
        config = TuningConfig(split=split, **options)
        capture, view_space = capture_models(models, data, config, {"imgsz": imgsz, **(arguments or {})})
        assert capture.groups is not None
        captures.append(capture)
        view_spaces.append(view_space)
        group_ids.append(capture.groups * len(splits) + index)
    return replace(Capture.concatenate(captures), groups=np.concatenate(group_ids)), view_spaces[0]


def generate_splits(capture, split_count, tuning_image_count=None):
    """Yield random halves as (tuning, holdout). `tuning_image_count` reduces the size of the first."""
    half_size = len(capture) // 2
    for seed in range(split_count):
        order = np.random.default_rng(seed).permutation(len(capture))
        tuning_images = order[: tuning_image_count or half_size]
        holdout_images = order[half_size:]
        yield capture.select_images(np.sort(tuning_images)), capture.select_images(np.sort(holdout_images))


def compute_metrics(recipe, capture: Capture, view_indices=BASELINE_VIEW_INDICES, objective=None) -> dict[str, float]:
    objective = objective or create_objective(TuningConfig(), capture.names)
    return summarize_evaluation(Replay(capture, view_indices).evaluate(recipe), capture, objective).model_dump()


def evaluate_on_holdout(outcome: StudyOutcome, baseline_recipe, holdout: Capture) -> HoldoutRun:
    baseline = compute_metrics(baseline_recipe, holdout, objective=outcome.objective)
    tuned = compute_metrics(outcome.recipe, holdout, outcome.view_indices, outcome.objective)
    return HoldoutRun(outcome=outcome, holdout=holdout, baseline=baseline, tuned=tuned)


def run_holdout_studies(capture, view_space, split_count, tuning_image_count=None, **options) -> list[HoldoutRun]:
    """Run one study per split of `generate_splits`. `options` are those of `TuningConfig`."""
    baseline_recipe = view_space.create_baseline()
    config = TuningConfig(**options)
    return [
        evaluate_on_holdout(run_study(tuning, view_space, config), baseline_recipe, holdout)
        for tuning, holdout in generate_splits(capture, split_count, tuning_image_count)
    ]


def format_mean_gain(runs, metric):
    """Return the mean gain on the holdouts, in percentage points."""
    return f"{100 * np.mean([run.tuned[metric] - run.baseline[metric] for run in runs]):+.2f}"


def measure_milliseconds(function, budget_seconds):
    """Return the minimum time per call, after a warm-up call. Fast functions are repeated for `budget_seconds`."""
    call_seconds = min(timeit.repeat(function, number=1, repeat=2))
    if call_seconds > budget_seconds:
        return call_seconds * 1000
    call_count = max(int(budget_seconds / 5 / call_seconds), 1)
    return min(timeit.repeat(function, number=call_count, repeat=5)) / call_count * 1000


def measure_command_seconds(program, *arguments, **environment):
    command = [Path(sys.executable).with_name(program), *arguments]
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True, env=os.environ | environment)
    return time.perf_counter() - start


def measure_in_turn(calls, round_count=3):
    """Return by name each call's minimum seconds. The calls take turns, so that a slow phase affects them alike."""
    rounds = [[timeit.timeit(call, "gc.enable()", number=1) for call in calls.values()] for _ in range(round_count)]
    return dict(zip(calls, np.min(rounds, axis=0), strict=True))


def print_table(title, *rows):
    print(f"\n{title}\n{format_table([[str(cell) for cell in row] for row in rows])}", flush=True)
