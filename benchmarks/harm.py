"""Harm on images unlike the tuning split: on backgrounds, and on the opposite slice of the same dataset.

python benchmarks/harm.py [backgrounds] [slices] [DATASET ...]

The prior that scores a dataset is never fitted on it. The exit status is 1 if a figure is beyond its limit.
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
MAX_LOSS = 3.0  # points of recall or F1


def count_alarms(recipe, capture):
    """Return the number of images in which predict reports a box."""
    return len(np.unique(Replay(capture).evaluate(recipe).thresholded_matches.images))


def measure_backgrounds(dataset_name):
    """Return a row of the table, and whether its figures are within the limit."""
    capture, view_space = capture_dataset(dataset_name, ["val"])
    tuned = run_study(capture, view_space, TuningConfig()).recipe
    row = [dataset_name]
    is_within_limit = True
    for kind in GENERATORS:
        backgrounds = capture_backgrounds(dataset_name, kind, "test")
        recipes = view_space.create_baseline(), Recipe.load("auto"), tuned
        counts = [count_alarms(recipe, backgrounds) for recipe in recipes]
        row += [len(backgrounds), *counts]
        is_within_limit &= max(counts[1:]) <= MAX_ALARM_RATIO * counts[0]
    return row, is_within_limit


def measure_slice(tuning, scored, view_space):
    """Return the changes of recall and F1 on `scored`: by `auto`, by a study, and by a study with a stray label."""
    recipes = [Recipe.load("auto")]
    for capture in (tuning, add_stray_label(tuning, scored)):
        recipes.append(run_study(capture, view_space, TuningConfig()).recipe)
    baseline = compute_metrics(view_space.create_baseline(), scored)
    all_metrics = [compute_metrics(recipe, scored) for recipe in recipes]
    return [100 * (metrics[key] - baseline[key]) for metrics in all_metrics for key in ("recall", "f1")]


def measure_slices(dataset_name):
    """Return a row of the table per slice, and whether all figures are within the limit."""
    val, view_space = capture_dataset(dataset_name, ["val"])
    test = capture_dataset(dataset_name, ["test"])[0]
    changes = {
        name: measure_slice(select_slice(val, name), select_slice(test, opposite_name), view_space)
        for name, opposite_name in OPPOSITE_SLICES.items()
    }
    rows = [[f"{dataset_name}, {name}", *(f"{value:+.1f}" for value in values)] for name, values in changes.items()]
    return rows, np.min(list(changes.values())) >= -MAX_LOSS


def main():
    names = [word for word in sys.argv[1:] if word in SCORED_DATASETS] or list(SCORED_DATASETS)
    modes = [word for word in sys.argv[1:] if word in ("backgrounds", "slices")] or ["backgrounds", "slices"]
    background_rows, slice_rows, outcomes = [], [], []
    for name in names:
        exclude_from_prior(name)
        if "backgrounds" in modes:
            row, is_within_limit = measure_backgrounds(name)
            background_rows.append(row)
            outcomes.append(is_within_limit)
        if "slices" in modes:
            rows, is_within_limit = measure_slices(name)
            slice_rows += rows
            outcomes.append(is_within_limit)
    if background_rows:
        header = [title for kind in GENERATORS for title in (kind, "stock", "auto", "study")]
        print_table("Backgrounds, and those with an alarm", ["", *header], *background_rows)
    if slice_rows:
        header = [title for name in ("auto", "study", "with a stray label") for title in (f"{name}: recall", "F1")]
        print_table("Change on the opposite slice, in points", ["tuned on", *header], *slice_rows)
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
