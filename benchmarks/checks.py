"""`check` with labels: how often it passes the tuned model on new images, and fails one whose class has collapsed.

python benchmarks/checks.py [same] [retrained] [DATASET ...] [SPLIT_COUNT]
"""

import sys
from dataclasses import replace

import numpy as np
from common import ALL_DATASETS, capture_dataset, generate_splits, print_table
from priors import exclude_from_prior

from yolo_postopt.checks.acceptance import check_acceptance
from yolo_postopt.checks.comparison import CapturedRecipe
from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES
from yolo_postopt.objectives.outcome import Outcome
from yolo_postopt.ops.numba.sorting import argsort_descending
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.runner import run_study

SPLIT_COUNT = next((int(word) for word in sys.argv[1:] if word.isdecimal()), 100)
TRIAL_COUNT = 5
DEFAULT_DATASETS = ("NEU-DET", "COCO", "hardhat", "fire")
STEEL_OPTIONS = {"objective": "cost", "miss_cost": {"scratches": 20, "default": 1}}
CASES = {
    "default": {},
    "cost": {"objective": "cost", "min_recall": 0.45},
    "precision": {"objective": "precision", "min_recall": 0.65},
}
COLLAPSE_SCORE_RATIO, COLLAPSE_RECALL_RATIO = 0.2, 0.25


def run_check(outcome, config, capture):
    recipes = (outcome.recipe, outcome.view_indices), (outcome.view_space.create_baseline(), BASELINE_VIEW_INDICES)
    tuned, baseline = (CapturedRecipe(recipe, capture, sources) for recipe, sources in recipes)
    return check_acceptance(tuned, baseline, config, config.seed)


def scale_class_scores(capture, class_id):
    """Return the capture of a model that has lost its confidence in one class."""
    detections = capture.candidates.detections
    scores = np.where(detections.classes == class_id, COLLAPSE_SCORE_RATIO, 1).astype(np.float32) * detections.scores
    scaled = detections.replace(scores=scores).take(argsort_descending(scores, detections.offsets), detections.offsets)
    return replace(capture, candidates=capture.candidates.replace_detections(scaled))


def count_collapses(pairs):
    """`pairs` are the checks of the tuned model and of another. Return the collapsed classes, and those named."""
    is_named = [
        after.name in other.failed_classes
        for same, other in pairs
        for before, after in zip(same.classes, other.classes, strict=True)
        if before.tuned.recall >= 0.1
        and before.ground_truth_count >= 30
        and after.tuned.recall <= COLLAPSE_RECALL_RATIO * before.tuned.recall
    ]
    return f"{sum(is_named)} of {len(is_named)}"


def measure_same_model(dataset_names):
    rows = [["", f"passed of {SPLIT_COUNT}", "undecided", "failed", "collapses named"]]
    for dataset_name in dataset_names:
        capture, view_space = capture_dataset(dataset_name)
        class_id = np.argsort(-np.bincount(capture.counted_ground_truth.classes))[:2][-1]
        exclude_from_prior(dataset_name)
        for name, options in CASES.items():
            config, pairs = TuningConfig(trials=TRIAL_COUNT, **options), []
            for tuning, holdout in generate_splits(capture, SPLIT_COUNT):
                outcome = run_study(tuning, view_space, config)
                pairs.append(
                    [run_check(outcome, config, item) for item in (holdout, scale_class_scores(holdout, class_id))]
                )
            counts = (sum(same.outcome is outcome for same, _ in pairs) for outcome in Outcome)
            rows.append([f"{dataset_name}, {name}", *counts, count_collapses(pairs)])
    print_table("The same model on new images, and with one class's scores divided by 5", *rows)


def measure_retrained_model(_):
    capture, view_space = capture_dataset("NEU-DET")
    retrained, _ = capture_dataset("NEU-DET", weights_names=["neu-yolo11n.pt"])
    config, pairs = TuningConfig(trials=TRIAL_COUNT, **STEEL_OPTIONS), []
    for (tuning, holdout), (_, other) in zip(
        *(generate_splits(item, SPLIT_COUNT) for item in (capture, retrained)), strict=True
    ):
        outcome = run_study(tuning, view_space, config)
        pairs.append([run_check(outcome, config, item) for item in (holdout, other)])
    passed_counts = [sum(result.passed for result in results) for results in zip(*pairs, strict=True)]
    header = ["YOLOv8n passed", "YOLO11n passed", "collapses named"]
    print_table(f"NEU-DET, {STEEL_OPTIONS}, {SPLIT_COUNT} splits", header, [*passed_counts, count_collapses(pairs)])


MODES = {"same": measure_same_model, "retrained": measure_retrained_model}

if __name__ == "__main__":
    for mode in [word for word in sys.argv[1:] if word in MODES] or MODES:
        MODES[mode]([word for word in sys.argv[1:] if word in ALL_DATASETS] or DEFAULT_DATASETS)
