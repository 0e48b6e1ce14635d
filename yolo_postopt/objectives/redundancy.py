"""The limit on redundant detections: no more duplicates and double labels than the baseline has."""

from collections.abc import Iterator

import numpy as np

from yolo_postopt.evaluation.matching import Matches
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.objectives.support import THRESHOLD_DECIMALS, DefaultThresholds
from yolo_postopt.objectives.thresholds import compute_threshold_mask


def _find_excess(
    thresholds: np.ndarray, matches: Matches, resamples: ResamplingWeights, defaults: DefaultThresholds
) -> Iterator[tuple[int, int, Matches]]:
    """Yield the type (0 for duplicates, 1 for double labels), the resample and the lowest-scoring excess rows.

    Those of untuned classes use up the baseline's count first and are never yielded, as their thresholds are fixed.
    """
    redundancy_types = (
        (matches.is_duplicate, defaults.baseline.duplicates),
        (matches.is_double_label, defaults.baseline.double_labels),
    )
    for type_index, (is_redundant, max_counts) in enumerate(redundancy_types):
        redundant = matches.take(is_redundant.nonzero()[0])
        is_untuned = defaults.support.is_untuned[redundant.classes]
        is_reported = compute_threshold_mask(redundant, thresholds) & (resamples.weights[:, redundant.images] > 0)
        for resample in (is_reported.sum(axis=1) > max_counts).nonzero()[0]:
            untuned_count = (is_reported[resample] & is_untuned).sum()
            allowed_count = max(max_counts[resample] - untuned_count, 0)
            tuned_rows = (is_reported[resample] & ~is_untuned).nonzero()[0]
            yield type_index, resample, redundant.take(tuned_rows[allowed_count:])


def count_excess_redundancy(
    thresholds: np.ndarray, matches: Matches, resamples: ResamplingWeights, defaults: DefaultThresholds
) -> np.ndarray:
    """Return `(2, resample_count)`: the number of duplicates and of double labels beyond the baseline's."""
    counts = np.zeros((2, len(resamples)))
    for type_index, resample, excess in _find_excess(thresholds, matches, resamples, defaults):
        counts[type_index, resample] = len(excess)
    return counts


def limit_redundancy(
    thresholds: np.ndarray, matches: Matches, resamples: ResamplingWeights, defaults: DefaultThresholds
) -> np.ndarray:
    """Return `thresholds`, raised until there is no excess."""
    thresholds = thresholds.copy()
    for _, resample, excess in _find_excess(thresholds, matches, resamples, defaults):
        raised = (excess.scores.astype(np.float64) + 10.0**-THRESHOLD_DECIMALS).round(THRESHOLD_DECIMALS).clip(max=1)
        np.maximum.at(thresholds[resample], excess.classes, raised)
    return thresholds
