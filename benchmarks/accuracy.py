"""Gains on unseen images: tune on a random half of val and test, and score on the other half.

python benchmarks/accuracy.py [auto] [few] [study] [DATASET ... | long]

The prior that scores a dataset is never fitted on it. `long` is NEU-DET with a model that is trained for 100 epochs.
"""

import shutil
import tempfile
from functools import partial

import numpy as np
from common import (
    ALL_DATASETS,
    FULLY_TRAINED_DATASETS,
    SCORED_DATASETS,
    capture_dataset,
    compute_metrics,
    generate_splits,
    locate_dataset,
    print_table,
    run_holdout_studies,
    select_arguments,
)
from priors import exclude_from_prior

from yolo_postopt import Recipe
from yolo_postopt.structures.model_spec import DEFAULT_IOU

SPLIT_COUNT = 10
SMALL_SAMPLE_IMAGE_COUNT = 20
LONG_WEIGHTS_NAME = "neu-yolov8n-100-epochs.pt"
LONG_EPOCH_COUNT = 100


def train_long_model():
    """Fine-tune the COCO model on the train split of NEU-DET, unless that is done. It takes an hour on one core."""
    from ultralytics import YOLO

    weights, data, imgsz = locate_dataset("NEU-DET")
    if not weights.with_name(LONG_WEIGHTS_NAME).exists():
        with tempfile.TemporaryDirectory() as directory:
            model = YOLO(locate_dataset("COCO")[0])
            model.train(data=data, epochs=LONG_EPOCH_COUNT, imgsz=imgsz, val=False, plots=False, project=directory)
            shutil.copy(model.trainer.last, weights.with_name(LONG_WEIGHTS_NAME))


def load_dataset(name):
    if name == "long":
        train_long_model()
        exclude_from_prior("NEU-DET")
        return capture_dataset("NEU-DET", weights_names=[LONG_WEIGHTS_NAME])
    exclude_from_prior(name)
    return capture_dataset(name)


def compare_metrics(tuned, holdout, view_space):
    """Return the figures of one split. Ultralytics up to 8.4.190 predicts with the looser NMS of val."""
    recipe = view_space.create_baseline()
    baseline = compute_metrics(recipe, holdout)
    loose = compute_metrics(recipe.replace_input(predict_iou=DEFAULT_IOU), holdout)
    return {
        "mAP": 100 * (tuned["map"] - baseline["map"]),
        "F1": 100 * (tuned["f1"] - baseline["f1"]),
        "recall": 100 * (tuned["recall"] - baseline["recall"]),
        "F1 over iou=0.7": 100 * (tuned["f1"] - loose["f1"]),
        "duplicates, iou=0.7": loose["duplicates"],
        **{
            f"{key}, {name}": metrics[key] * (100 if key == "calibration_error" else 1)
            for key in ("duplicates", "double_labels", "calibration_error")
            for name, metrics in (("baseline", baseline), ("tuned", tuned))
        },
    }


def measure_auto(capture, view_space):
    holdouts = [holdout for _, holdout in generate_splits(capture, SPLIT_COUNT)]
    return [compare_metrics(compute_metrics(Recipe.load("auto"), holdout), holdout, view_space) for holdout in holdouts]


def measure_studies(capture, view_space, image_count=None):
    rows = []
    for run in run_holdout_studies(capture, view_space, SPLIT_COUNT, image_count):
        results = run.outcome.results
        row = compare_metrics(run.tuned, run.holdout, view_space)
        # The interval is widened for the variance of the scored half, which falls with its number of images.
        widening = (1 + results.image_count / len(run.holdout)) ** 0.5
        for key, name in (("map", "mAP"), ("f1", "F1")):
            estimate = results.expected_gain[key]
            row[f"{name}, stated"] = 100 * estimate.value
            is_covered = abs(row[name] / 100 - estimate.value) <= (estimate.high - estimate.value) * widening
            row[f"{name}, covered %"] = 100 if is_covered else 0
        sweep = view_space.create_baseline().replace(conf=results.sweep.conf, class_conf=results.sweep.class_conf)
        row["F1 over the sweep"] = 100 * (run.tuned["f1"] - compute_metrics(sweep, run.holdout)["f1"])
        row["trials"] = results.trial_count
        for verdict in ("gain", "uncertain", "none"):
            row[f"verdict {verdict}, %"] = 100 if results.verdict == verdict else 0
        rows.append(row)
    return rows


MODES = {
    "auto": measure_auto,
    "few": partial(measure_studies, image_count=SMALL_SAMPLE_IMAGE_COUNT),
    "study": measure_studies,
}


def main():
    if names := select_arguments([*SCORED_DATASETS, "long"]):
        print_tables(names)
    else:
        print_tables(list(ALL_DATASETS))
        print_tables(list(FULLY_TRAINED_DATASETS))


def print_tables(names):
    for mode in select_arguments(MODES) or MODES:
        datasets = [MODES[mode](*load_dataset(name)) for name in names]
        means = {key: [np.mean([row[key] for row in rows]) for rows in datasets] for key in datasets[0][0]}
        rows = ([key, *(f"{value:.2f}" for value in (np.mean(values), *values))] for key, values in means.items())
        print_table(mode, ["", "mean", *names], *rows)


if __name__ == "__main__":
    main()
