"""Default studies on unrepresentative data: a class with 0 or 2 ground-truth boxes, and near-duplicate images.

python benchmarks/safety.py [rare_classes] [copies]
"""

import json
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from common import capture_dataset, capture_models, evaluate_on_holdout, generate_splits, locate_dataset, print_table
from priors import exclude_from_prior
from ultralytics.data.utils import img2label_paths

from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES
from yolo_postopt.evaluation.metrics.counts import ConfusionCounts
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.runner import run_study

RARE_CLASS_DATASETS = ("BCCD", "NEU-DET", "hardhat")
SPLIT_COUNT = 2
STUDY_COUNT = 40
SCENE_COUNT = 12
COPY_COUNT = 5
NOISE_SIGMA = 5


def limit_class(capture, class_id, box_count):
    """Return the capture with `box_count` ground-truth boxes of the class.

    The other images with the class are removed; only their boxes are, if fewer than 20 images lack the class.
    """
    ground_truth = capture.ground_truth
    is_class = ground_truth.classes == class_id
    counts_per_image = np.bincount(ground_truth.get_image_indices()[is_class], minlength=len(capture))
    single_box_images = np.flatnonzero(counts_per_image == 1)[:box_count]
    if (counts_per_image == 0).sum() < 20 or len(single_box_images) < box_count:
        return replace(capture, ground_truth=ground_truth.filter(~is_class | (is_class.cumsum() <= box_count)))
    return capture.select_images(np.union1d(np.flatnonzero(counts_per_image == 0), single_box_images))


def compute_class_recall(recipe, capture, class_id):
    matches = Replay(capture, BASELINE_VIEW_INDICES).evaluate(recipe).thresholded_matches
    counts = ConfusionCounts.from_matches(matches, ResamplingWeights.from_capture(capture))
    return counts.compute_class_metrics()["recall"][0, class_id]


def measure_rare_classes():
    rows = [["", "no labels", "2 labels"]]
    for dataset_name in RARE_CLASS_DATASETS:
        exclude_from_prior(dataset_name)
        capture, view_space = capture_dataset(dataset_name)
        for class_id, class_name in enumerate(capture.names):
            changes_by_box_count: dict[int, list[float]] = {0: [], 2: []}
            for tuning, holdout in generate_splits(capture, SPLIT_COUNT):
                baseline_recall = compute_class_recall(view_space.create_baseline(), holdout, class_id)
                for box_count, changes in changes_by_box_count.items():
                    recipe = run_study(limit_class(tuning, class_id, box_count), view_space, TuningConfig()).recipe
                    changes.append(compute_class_recall(recipe, holdout, class_id) - baseline_recall)
            cells = (f"{100 * min(changes):+.1f}" for changes in changes_by_box_count.values())
            rows.append([f"{dataset_name} {class_name}", *cells])
    print_table(f"Change of the class's recall on the holdout, the minimum of {SPLIT_COUNT} splits", *rows)


def write_copies(image_paths, names, directory, rng):
    """Write noisy copies under random file names, so that only pixels and labels relate them; return `data.yaml`."""
    for subdirectory in ("images", "labels"):
        (directory / subdirectory).mkdir()
    source_paths = image_paths * COPY_COUNT
    for image_path, label_path in zip(source_paths, img2label_paths(source_paths), strict=True):
        image = cv2.imread(image_path)
        stem = f"{rng.integers(16**8):08x}"
        noisy_image = (image + rng.normal(0, NOISE_SIGMA, (*image.shape[:2], 1))).clip(0, 255).astype(np.uint8)
        cv2.imwrite(str(directory / f"images/{stem}.jpg"), noisy_image)
        shutil.copy(label_path, directory / f"labels/{stem}.txt")
    (directory / "data.yaml").write_text(json.dumps({"train": "none", "val": "images", "names": names}))
    return directory / "data.yaml"


def measure_copies():
    exclude_from_prior("NEU-DET")
    capture, _ = capture_dataset("NEU-DET")
    weights, _, imgsz = locate_dataset("NEU-DET")
    records_by_metric: dict[str, list[tuple[float, float, bool]]] = {"objective": [], "map": [], "f1": []}
    group_counts = []
    for rng in map(np.random.default_rng, range(STUDY_COUNT)):
        copied_images, holdout_images = np.split(rng.permutation(len(capture)), [SCENE_COUNT])
        with tempfile.TemporaryDirectory() as directory:
            data = write_copies([capture.files[image] for image in copied_images], capture.names, Path(directory), rng)
            copies, view_space = capture_models([weights], data, TuningConfig(pad=0), {"imgsz": imgsz})
        outcome = run_study(copies, view_space, TuningConfig())
        holdout = capture.select_images(np.sort(holdout_images))
        run = evaluate_on_holdout(outcome, view_space.create_baseline(), holdout)
        group_counts.append(outcome.results.group_count)
        for metric, records in records_by_metric.items():
            estimate = outcome.results.expected_gain[metric]
            gain = run.tuned[metric] - run.baseline[metric]
            records.append((estimate.value, gain, estimate.low <= gain <= estimate.high))
    rows = [["", "estimated", "actual", f"covered of {STUDY_COUNT}"]]
    for metric, records in records_by_metric.items():
        estimated, actual, is_covered = np.transpose(records)
        rows.append(
            [metric, f"{100 * estimated.mean():+.2f}", f"{100 * actual.mean():+.2f}", f"{is_covered.sum():.0f}"]
        )
    title = f"{SCENE_COUNT} scenes in {COPY_COUNT} copies; {min(group_counts)} to {max(group_counts)} groups detected"
    print_table(title, *rows)


MODES = {"rare_classes": measure_rare_classes, "copies": measure_copies}

if __name__ == "__main__":
    for mode in sys.argv[1:] or MODES:
        MODES[mode]()
