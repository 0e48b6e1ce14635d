"""Harm on images unlike the tuning split: on backgrounds, and on the opposite slice of the same dataset.

python benchmarks/harm.py [quick | DATASET ...]

The prior that scores a dataset is never fitted on it, except in `quick`, the part that the tests run. The exit status
is 1 if a figure is beyond its limit.
"""

import sys

import numpy as np
from backgrounds import GENERATORS, capture_backgrounds
from common import SCORED_DATASETS, capture_dataset, compute_metrics, print_table
from priors import exclude_from_prior
from slices import OPPOSITE_SLICES, add_stray_label, select_slice

from yolo_postopt import Recipe
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.runner import run_study

MAX_ALARM_RATIO = 1.1
METRICS = ("recall", "f1", "map")
LIMITED_METRIC_COUNT = 2  # the first of `METRICS` may each lose at most `MAX_LOSS` points
MAX_LOSS = 3.0


def count_alarms(recipe, capture):
    """Return the number of images in which predict reports a box."""
    return len(np.unique(Replay(capture).evaluate(recipe).thresholded_matches.images))


def measure_backgrounds(dataset_name, kinds=tuple(GENERATORS)):
    """Return per kind of background its name, and the number of images and of alarms by each recipe."""
    capture, view_space = capture_dataset(dataset_name, ["val"])
    recipes = view_space.create_baseline(), Recipe.load("auto"), run_study(capture, view_space, TuningConfig()).recipe
    rows = {}
    for kind in kinds:
        backgrounds = capture_backgrounds(dataset_name, kind, "test")
        rows[f"{dataset_name}, {kind}"] = [len(backgrounds), *(count_alarms(recipe, backgrounds) for recipe in recipes)]
    return rows


def measure_slices(dataset_name, slice_names=tuple(OPPOSITE_SLICES)):
    """Return per slice the changes of `METRICS` on the opposite one: by `auto`, a study, and one with a stray label."""
    val, view_space = capture_dataset(dataset_name, ["val"])
    test = capture_dataset(dataset_name, ["test"])[0]
    rows = {}
    for name in slice_names:
        tuning = select_slice(val, name)
        scored = select_slice(test, OPPOSITE_SLICES[name])
        recipes = [Recipe.load("auto")]
        for capture in (tuning, add_stray_label(tuning, scored)):
            recipes.append(run_study(capture, view_space, TuningConfig()).recipe)
        baseline = compute_metrics(view_space.create_baseline(), scored)
        all_metrics = [compute_metrics(recipe, scored) for recipe in recipes]
        rows[f"{dataset_name}, {name}"] = np.array(
            [[100 * (metrics[key] - baseline[key]) for key in METRICS] for metrics in all_metrics]
        )
    return rows


def main():
    alarms = {}
    changes = {}
    if sys.argv[1:] == ["quick"]:
        alarms |= measure_backgrounds("fire", ["crops"])
        changes |= measure_slices("scut-head", ["large", "sparse"])
    else:
        for name in sys.argv[1:] or SCORED_DATASETS:
            exclude_from_prior(name)
            alarms |= measure_backgrounds(name)
            changes |= measure_slices(name)
    header = ["", "images", "stock", "auto", "study"]
    print_table("Backgrounds with an alarm", header, *([name, *counts] for name, counts in alarms.items()))
    header = ["tuned on", *(f"{name}: {key}" for name in ("auto", "study", "stray") for key in METRICS)]
    rows = ([name, *(f"{value:+.1f}" for value in values.flat)] for name, values in changes.items())
    print_table("Change on the opposite slice, in points", header, *rows)
    failures = [name for name, (_, stock, *others) in alarms.items() if max(others) > MAX_ALARM_RATIO * stock]
    failures += [name for name, values in changes.items() if values[:, :LIMITED_METRIC_COUNT].min() < -MAX_LOSS]
    if failures:
        sys.exit(f"Beyond the limit: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
