"""Testing whether the statistics of new images differ from the recorded ones."""

from dataclasses import dataclass

import numpy as np
import scipy  # imports `scipy.stats` on first use, which keeps it out of the start-up time

from yolo_postopt.checks.drift.config import DRIFT
from yolo_postopt.evaluation.image_statistics import PIXEL_METRICS, StatisticKey
from yolo_postopt.evaluation.reference_statistics import Summary
from yolo_postopt.recipe.reference_statistics import Moments

_LOGARITHMIC_METRICS = ("box_size", *PIXEL_METRICS)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One statistic's means on the tuning images and on the new ones, in the metric's own unit.

    The means of `box_size` and of the pixel metrics are geometric.
    """

    key: StatisticKey
    recorded: float
    measured: float
    has_drifted: bool


def compare_summaries(recorded: Summary, measured: Summary) -> list[Comparison]:
    """Test the statistics that both summaries have enough data for, with a weighted Bonferroni correction."""
    keys = [key for key in recorded if key in measured and _is_testable(key, recorded[key], measured[key])]
    class_key_count = sum(key.class_id is not None for key in keys)
    class_fraction = (1 - sum(DRIFT.rate_fractions.values())) / max(class_key_count, 1)
    comparisons = []
    for key in keys:
        rate_fraction = DRIFT.rate_fractions[key.metric] if key.class_id is None else class_fraction
        significance = DRIFT.false_alarm_rate * rate_fraction
        compute_p_value = _compare_fractions if key.metric == "empty_fraction" else _compare_means
        recorded_mean = recorded[key][0]
        measured_mean = measured[key][0]
        is_large = _exceeds_tolerance(key.metric, recorded_mean, measured_mean)
        has_drifted = is_large and compute_p_value(recorded[key], measured[key]) < significance
        comparisons.append(
            Comparison(
                key=key,
                recorded=convert_to_unit(key.metric, recorded_mean),
                measured=convert_to_unit(key.metric, measured_mean),
                has_drifted=bool(has_drifted),
            )
        )
    return comparisons


def convert_to_unit(metric: str, value: float) -> float:
    """Return `value` in the unit of `metric`, which undoes the logarithm of `box_size` and of the pixel metrics."""
    return float(np.exp(value) if metric in _LOGARITHMIC_METRICS else value)


def _is_testable(key: StatisticKey, *samples: Moments) -> bool:
    counts = [count for _, _, count in samples]
    is_box_count = key.metric == "boxes_per_image"
    if key.class_id is None and not is_box_count:
        return sum(counts) > 2
    if key.class_id is not None and is_box_count:
        box_count = sum(mean * count for mean, _, count in samples)
        if box_count < DRIFT.min_class_boxes:
            return False
    return min(counts) >= DRIFT.min_skewed_images


def _exceeds_tolerance(metric: str, *means: float) -> bool:
    low, high = sorted(means)
    tolerance = DRIFT.tolerances[metric]
    if metric == "boxes_per_image":
        return high > low * np.exp(tolerance)
    return high - low > tolerance


def _compare_fractions(*samples: Moments) -> float:
    """Return the p-value of Fisher's exact test on the effective counts."""
    table = []
    for fraction, _, count in samples:
        positive_count = round(float(np.clip(fraction, 0, 1)) * count)
        table.append([positive_count, count - positive_count])
    return float(scipy.stats.fisher_exact(table)[1])


def _compare_means(*samples: Moments) -> float:
    """Return the two-sided p-value of a t-test with the larger of Student's and Welch's standard errors.

    For skewed values and unequal counts, each of the two is too small on one side.
    """
    means, deviations, counts = np.array(samples).T
    degrees_of_freedom = counts.sum() - 2
    pooled_variance = counts @ deviations**2 / degrees_of_freedom
    student_variance = pooled_variance * (1 / counts).sum()
    welch_variance = (deviations**2 / (counts - 1).clip(1)).sum()
    standard_error = np.sqrt(max(student_variance, welch_variance, 1e-12))
    return float(2 * scipy.special.stdtr(degrees_of_freedom, -abs(means[1] - means[0]) / standard_error))
