"""Recall by object size."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from yolo_postopt.evaluation.error_analysis import ErrorAnalysis

# A size is the root of a box's area over the image's longer side. At 640 pixels, the bounds are 16, 32, 96 and 256.
SIZE_BOUNDS = (0.0, 0.025, 0.05, 0.15, 0.4, np.inf)


class SizeRecall(NamedTuple):
    """Both recalls on the objects whose size is from `low` up to `high`. They are 0 if there is no such object."""

    low: float
    high: float
    ground_truth_count: int
    baseline: float
    tuned: float


def _compute_recall(errors: ErrorAnalysis, mask: np.ndarray) -> float:
    """Return the recall on the ground-truth boxes of `mask`."""
    detected_count = np.count_nonzero(mask & ~errors.is_false_negative)
    return float(detected_count / max(int(mask.sum()), 1))


def compute_size_recalls(baseline: ErrorAnalysis, tuned: ErrorAnalysis, image_sizes: np.ndarray) -> list[SizeRecall]:
    """Return a row per range of `SIZE_BOUNDS`. Both analyses are of the same images."""
    ground_truth = baseline.ground_truth
    boxes = ground_truth.boxes
    sides = boxes[:, 2:4] if ground_truth.is_rotated else boxes[:, 2:] - boxes[:, :2]
    sizes = np.sqrt(sides.clip(0).prod(axis=1)) / image_sizes.max(axis=1)[ground_truth.get_image_indices()]
    rows = []
    for low, high in pairwise(SIZE_BOUNDS):
        is_in_range = (low <= sizes) & (sizes < high)
        row = SizeRecall(
            low=low,
            high=high,
            ground_truth_count=int(is_in_range.sum()),
            baseline=_compute_recall(baseline, is_in_range),
            tuned=_compute_recall(tuned, is_in_range),
        )
        rows.append(row)
    return rows
