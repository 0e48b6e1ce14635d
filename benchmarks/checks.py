"""`check` with labels: how often it passes the tuned model on new images, and fails one whose class has collapsed.

python benchmarks/checks.py [same] [retrained] [DATASET ...] [SPLIT_COUNT]
"""

from dataclasses import replace

import numpy as np
from common import ALL_DATASETS, capture_dataset, generate_splits, parse_count_argument, print_table, select_arguments
from priors import exclude_from_prior

from yolo_postopt.checks.acceptance import check_acceptance
from yolo_postopt.checks.captured_recipe import CapturedRecipe
from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES
from yolo_postopt.objectives.outcome import Outcome
from yolo_postopt.ops.numba.sorting import argsort_descending
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.runner import run_study

SPLIT_COUNT = parse_count_argument(100)
TRIAL_COUNT = 5
DEFAULT_DATASETS = ("NEU-DET", "COCO", "hardhat", "fire")
STEEL_OPTIONS = {"objective": "cost", "miss_cost": {"scratches": 20, "default": 1}}
CASES = {
    "default": {},
    "cost": {"objective": "cost", "min_recall": 0.45},
    "precision": {"objective": "precision", "min_recall": 0.65},
}
COLLAPSE_SCORE_RATIO = 0.2
COLLAPSE_RECALL_RATIO = 0.25


def run_check(outcome, config, capture):
    tuned = CapturedRecipe(outcome.recipe, capture, outcome.view_indices)
    baseline = CapturedRecipe(outcome.view_space.create_baseline(), capture, BASELINE_VIEW_INDICES)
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
            config = TuningConfig(trials=TRIAL_COUNT, **options)
            pairs = []
            for tuning, holdout in generate_splits(capture, SPLIT_COUNT):
                outcome = run_study(tuning, view_space, config)
                collapsed = scale_class_scores(holdout, class_id)
                pairs.append([run_check(outcome, config, holdout), run_check(outcome, config, collapsed)])
            counts = (sum(same.outcome is outcome for same, _ in pairs) for outcome in Outcome)
            rows.append([f"{dataset_name}, {name}", *counts, count_collapses(pairs)])
    print_table("The same model on new images, and with one class's scores divided by 5", *rows)


def measure_retrained_model(_):
    capture, view_space = capture_dataset("NEU-DET")
    retrained, _ = capture_dataset("NEU-DET", weights_names=["neu-yolo11n.pt"])
    config = TuningConfig(trials=TRIAL_COUNT, **STEEL_OPTIONS)
    splits = generate_splits(capture, SPLIT_COUNT)
    retrained_splits = generate_splits(retrained, SPLIT_COUNT)
    pairs = []
    for (tuning, holdout), (_, other) in zip(splits, retrained_splits, strict=True):
        outcome = run_study(tuning, view_space, config)
        pairs.append([run_check(outcome, config, item) for item in (holdout, other)])
    passed_counts = [sum(result.passed for result in results) for results in zip(*pairs, strict=True)]
    header = ["YOLOv8n passed", "YOLO11n passed", "collapses named"]
    print_table(f"NEU-DET, {STEEL_OPTIONS}, {SPLIT_COUNT} splits", header, [*passed_counts, count_collapses(pairs)])


MODES = {"same": measure_same_model, "retrained": measure_retrained_model}

if __name__ == "__main__":
    for mode in select_arguments(MODES) or MODES:
        MODES[mode](select_arguments(ALL_DATASETS) or DEFAULT_DATASETS)
