"""Which thresholds of a sweep certify a constraint, at one significance for all of them together.

The thresholds are tested in an order that is fixed before any outcome is read, so they need no correction.
"""

from itertools import pairwise

import numpy as np

from yolo_postopt.evaluation.metrics.proportions import Proportion
from yolo_postopt.evaluation.statistics import STATISTICS


def certify_recall(recall: Proportion, target: float, significance: float) -> np.ndarray:
    """Return whether each entry of `recall`, by descending threshold, is certified. Testing starts at the lowest."""
    passes = recall.exceeds_target(target, significance)
    return np.logical_and.accumulate(passes[::-1])[::-1]


def certify_precision(precision: Proportion, target: float, significance: float) -> np.ndarray:
    """Return whether each entry of `precision`, by descending threshold, is certified.

    A high threshold has few boxes and a low one has a low precision, so no start is known to pass. In the fallback
    procedure, several starts share the significance. The tests run from each toward lower thresholds, up to the first
    failure, and a sequence that reaches the next start adds its share to that one's.
    """
    is_certified = np.zeros(len(precision.value), np.bool_)
    starts = _select_starts(precision.min_sample_size, target, significance)
    level = 0.0
    for start, stop in pairwise([*starts, len(is_certified)]):
        level += significance / len(starts)
        passes = precision.select_entry(slice(start, stop)).exceeds_target(target, level)
        is_certified[start:stop] = np.logical_and.accumulate(passes)
        if not passes.all():
            level = 0.0
    return is_certified


def _select_starts(sample_sizes: np.ndarray, target: float, significance: float) -> list[int]:
    """Return ascending indices whose `sample_sizes` grow by a constant factor. Those depend on no box's outcome."""
    sample_sizes = np.maximum.accumulate(sample_sizes)

    def list_sufficient_sizes(level: float) -> np.ndarray:
        """Return the sizes that pass at `level` if every box is correct."""
        return sample_sizes[target**sample_sizes <= level]

    sizes = list_sufficient_sizes(significance)
    if not len(sizes):
        return []
    step_count = int(np.log(sizes[-1] / sizes[0]) / np.log(STATISTICS.precision_start_ratio))
    start_count = min(step_count + 1, STATISTICS.max_precision_starts)
    sizes = list_sufficient_sizes(significance / start_count)
    start_sizes = np.geomspace(sizes[0], sizes[-1], start_count).clip(sizes[0], sizes[-1])
    return np.unique(sample_sizes.searchsorted(start_sizes)).tolist()
