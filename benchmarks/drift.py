"""How often `check` without labels fails: on new images of the same set, and after dimming, blur or a change of scale.

Usage: python benchmarks/drift.py [DATASET ...]
"""

import sys
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import cv2
import numpy as np
from common import ALL_DATASETS, capture_dataset, locate_dataset, print_table

from yolo_postopt.checks.drift.detection import check_observations
from yolo_postopt.evaluation.matching import match_detections
from yolo_postopt.evaluation.reference_statistics import create_reference_statistics
from yolo_postopt.evaluation.replay import Evaluation
from yolo_postopt.inference.postprocessor import apply_thresholds
from yolo_postopt.integrations.ultralytics.data.frames import Frame
from yolo_postopt.sources.images import ImageObserver
from yolo_postopt.structures.detections import Detections, compute_offsets
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.runner import run_study
from yolo_postopt.study.summary import summarize_evaluation

NEW_IMAGE_COUNT = 100
REFERENCE_COUNTS = (300, 80)  # the numbers of images that reference statistics are recorded on
CHANGED_IMAGE_COUNT = 150  # the new images of a split are drawn from these, which bounds the forward passes
UNCHANGED_SPLIT_COUNT = 200
CHANGED_SPLIT_COUNT = 40
TRIAL_COUNT = 20
HARMFUL_F1_LOSS = 5
MIN_VISIBLE_FRACTION = 0.5


def dim_image(gain, image, ground_truth, imgsz):
    return cv2.convertScaleAbs(image, alpha=gain), ground_truth


def blur_image(sigma, image, ground_truth, imgsz):
    """`sigma` is in pixels of the network's input."""
    return cv2.GaussianBlur(image, (0, 0), sigma * max(image.shape) / imgsz), ground_truth


def scale_image(factor, image, ground_truth, imgsz, *, is_mirrored=False):
    """Scale about the center. A smaller image is surrounded by its mean color, or by its mirror images."""
    size = np.array(image.shape[1::-1])
    interpolation = cv2.INTER_AREA if factor < 1 else cv2.INTER_LINEAR
    scaled = cv2.resize(image, None, fx=factor, fy=factor, interpolation=interpolation)
    scaled_size = np.array(scaled.shape[1::-1])
    offset = (size - scaled_size) // 2
    border = {"borderMode": cv2.BORDER_REFLECT} if is_mirrored else {"borderValue": cv2.mean(image)}
    result = cv2.warpAffine(scaled, np.column_stack([np.eye(2), offset]), size.tolist(), **border)

    corners = ground_truth.boxes.reshape(-1, 2, 2) * factor
    tiles = np.array(list(product((-1, 0, 1) if is_mirrored else (0,), repeat=2)))
    corners = np.concatenate([np.where(tile, (tile + 1) * scaled_size - corners, corners) for tile in tiles])
    corners = np.sort(corners, axis=1) + offset
    clipped = corners.clip(0, size)
    is_visible = np.ptp(clipped, axis=1).prod(1) >= MIN_VISIBLE_FRACTION * np.ptp(corners, axis=1).prod(1)
    boxes = clipped.reshape(-1, 4).astype(np.float32)
    classes = np.tile(ground_truth.classes, len(tiles))
    return result, Detections(compute_offsets([len(boxes)]), boxes=boxes, classes=classes).filter(is_visible)


CHANGES = (
    {f"dim x{gain}": partial(dim_image, gain) for gain in (0.9, 0.5, 0.25, 0.12)}
    | {f"blur {sigma} px": partial(blur_image, sigma) for sigma in (0.8, 1.3, 2)}
    | {f"scale x{factor}": partial(scale_image, factor) for factor in (0.7, 1.5, 2)}
    | {f"scale x{factor}, mirrored": partial(scale_image, factor, is_mirrored=True) for factor in (0.5, 0.7)}
)


class Experiment:
    """One dataset with a tuned recipe."""

    def __init__(self, dataset_name):
        weights, _, self.imgsz = locate_dataset(dataset_name)
        self.capture, view_space = capture_dataset(dataset_name)
        self.groups = self.capture.get_group_ids()
        self.rng = np.random.default_rng(0)
        self.images = np.arange(len(self.capture))
        tuning_images = self.draw_images(self.images, min(len(self.images) // 2, max(REFERENCE_COUNTS)))
        self.outcome = run_study(
            self.capture.select_images(tuning_images), view_space, TuningConfig(trials=TRIAL_COUNT)
        )
        self.observer = ImageObserver.load(weights, self.outcome.recipe, {})

    def draw_images(self, images, count):
        """Return `count` of `images`, in random groups."""
        ranks = self.rng.permutation(len(self.images))[self.groups[images]]
        return np.sort(images[np.argsort(ranks, kind="stable")[:count]])

    def draw_splits(self, images, split_count):
        """Return per split the new images, and by `REFERENCE_COUNTS` statistics from other groups."""
        splits = []
        for _ in range(split_count):
            new_images = self.draw_images(images, min(NEW_IMAGE_COUNT, len(self.images) - min(REFERENCE_COUNTS)))
            others = np.flatnonzero(~np.isin(self.groups, self.groups[new_images]))
            captures = (self.capture.select_images(self.draw_images(others, count)) for count in REFERENCE_COUNTS)
            reference_statistics = [
                create_reference_statistics(self.outcome.recipe, capture, self.outcome.view_indices)
                for capture in captures
            ]
            splits.append((new_images, reference_statistics))
        return splits

    def observe_images(self, images, change=None):
        """Return the observations by image, and the ground truth of `images`."""
        observations = {}
        ground_truths = []
        for image in images:
            file = self.capture.files[image]
            pixels = cv2.imread(file)
            ground_truth = self.capture.ground_truth.select_image(image)
            if change:
                pixels, ground_truth = change(pixels, ground_truth, self.imgsz)
            observations[image] = self.observer.observe_frame(Frame(Path(file), None, pixels))
            ground_truths.append(ground_truth)
        return observations, Detections.concatenate(ground_truths)

    def compute_f1(self, images, observations, ground_truth):
        capture = replace(self.capture.select_images(images), ground_truth=ground_truth)
        detections = Detections.concatenate([observations[image].detections for image in images])
        detections = detections.filter(apply_thresholds(self.observer.score_thresholds, detections))
        matches = match_detections(detections, capture, 0)
        return 100 * summarize_evaluation(Evaluation(matches, matches), capture, self.outcome.objective).f1

    def measure_failure_rates(self, observations, splits):
        """Return the percentage of failed checks, by `REFERENCE_COUNTS`."""
        names = self.observer.names
        thresholds = self.observer.score_thresholds
        has_failed = []
        for images, reference_statistics in splits:
            selected = [observations[image] for image in images]
            results = [check_observations(selected, item, names, thresholds) for item in reference_statistics]
            has_failed.append([bool(result.failures) for result in results])
        return 100 * np.mean(has_failed, axis=0)


def measure_dataset(dataset_name):
    """Return the rates of false alarms, and by change the loss of F1 with the rates of detection."""
    experiment = Experiment(dataset_name)
    observations, _ = experiment.observe_images(experiment.images)
    splits = experiment.draw_splits(experiment.images, UNCHANGED_SPLIT_COUNT)
    false_alarm_rates = experiment.measure_failure_rates(observations, splits)

    images = experiment.draw_images(experiment.images, CHANGED_IMAGE_COUNT)
    f1 = experiment.compute_f1(images, observations, experiment.capture.ground_truth.select_images(images))
    splits = experiment.draw_splits(images, CHANGED_SPLIT_COUNT)
    results = {}
    for name, change in CHANGES.items():
        observations, ground_truth = experiment.observe_images(images, change)
        loss = f1 - experiment.compute_f1(images, observations, ground_truth)
        results[name] = loss, experiment.measure_failure_rates(observations, splits)
    return false_alarm_rates, results


def format_rates(rates):
    return " / ".join(f"{rate:.3g}" for rate in rates)


def main():
    results = {name: measure_dataset(name) for name in sys.argv[1:] or ALL_DATASETS}
    by_change = [changes for _, changes in results.values()]
    reference_counts = " / ".join(map(str, REFERENCE_COUNTS))
    print_table(
        f"Failed checks in percent, with a reference of up to {reference_counts} images (points of F1 lost)",
        ["", *results],
        ["unchanged", *(format_rates(rates) for rates, _ in results.values())],
        *([name, *(f"{format_rates(row[name][1])} ({row[name][0]:.1f})" for row in by_change)] for name in CHANGES),
    )
    harmful = np.array([rates for row in by_change for loss, rates in row.values() if loss >= HARMFUL_F1_LOSS])
    print(
        f"\n{len(harmful)} changes cost at least {HARMFUL_F1_LOSS} points. Of these, "
        f"{format_rates((harmful >= 90).sum(axis=0))} are detected in at least 90% of the splits."
    )


if __name__ == "__main__":
    main()
