"""Recall by object size."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from yolo_postopt.evaluation.error_analysis import ErrorAnalysis

# Of the root of a box's area over the image's longer side. At 640 pixels, these are 16, 32, 96 and 256 pixels.
SIZE_BOUNDS = (0.0, 0.025, 0.05, 0.15, 0.4, np.inf)


class SizeRecall(NamedTuple):
    """The objects whose size is from `low` up to `high`. The recalls are 0 if there is none."""

    low: float
    high: float
    ground_truth_count: int
    baseline: float
    tuned: float


def compute_size_recalls(baseline: ErrorAnalysis, tuned: ErrorAnalysis, image_sizes: np.ndarray) -> list[SizeRecall]:
    """Return a row per range of `SIZE_BOUNDS`. Both analyses are of the same images."""
    ground_truth = baseline.ground_truth
    boxes = ground_truth.boxes
    sides = boxes[:, 2:4] if ground_truth.is_rotated else boxes[:, 2:] - boxes[:, :2]
    sizes = np.sqrt(sides.clip(0).prod(axis=1)) / image_sizes.max(axis=1)[ground_truth.get_image_indices()]
    rows = []
    for low, high in pairwise(SIZE_BOUNDS):
        is_in_range = (low <= sizes) & (sizes < high)
        count = int(is_in_range.sum())
        recalls = (float((is_in_range & ~item.is_false_negative).sum() / max(count, 1)) for item in (baseline, tuned))
        rows.append(SizeRecall(low, high, count, *recalls))
    return rows
