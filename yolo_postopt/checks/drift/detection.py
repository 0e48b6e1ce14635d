"""The reference of a recipe's output, and the test of new output against it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import scipy  # imports `scipy.stats` on first use, which keeps it out of the start-up time

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.image_statistics import (
    NO_PIXEL_VALUES,
    PIXEL_METRICS,
    ImageValues,
    StatisticKey,
    compute_image_values,
    get_pixel_side,
    measure_image_file,
)
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.inference.plan import Mode
from yolo_postopt.recipe.reference_statistics import Moments, ReferenceStatistics
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.selection import select_largest, select_randomly
from yolo_postopt.utils.threads import map_in_threads

LOGARITHMIC_METRICS = ("box_size", *PIXEL_METRICS)
IMAGE_COUNT_KEY = StatisticKey("boxes_per_image")  # every image has this value
_DECIMALS = 4
Summary = dict[StatisticKey, Moments]


@dataclass(frozen=True)
class DriftConfig:
    """The statistical constants of `check` without labels."""

    # The reference
    max_reference_images: int = 2_000
    max_pixel_images: int = 128  # decoding is slow, and a harmful change of the pixels is large
    max_classes: int = 30

    # The test
    false_alarm_rate: float = 0.025  # of all statistics together
    # Each metric's fraction of that rate. The statistics of single classes divide the remainder.
    rate_fractions: Mapping[str, float] = field(
        default_factory=lambda: (
            {"boxes_per_image": 0.15, "empty_fraction": 0.1, "score": 0.1, "box_size": 0.3}
            | dict.fromkeys(PIXEL_METRICS, 0.05)
        )
    )
    # A smaller change passes, however certain it is: a difference for `empty_fraction` and `score`, else a log ratio.
    tolerances: Mapping[str, float] = field(
        default_factory=lambda: (
            {"boxes_per_image": 0.15, "empty_fraction": 0.05, "score": 0.03, "box_size": 0.1}
            | {"brightness": 0.25, "contrast": 0.25, "sharpness": 0.16}
        )
    )
    min_skewed_images: int = 10  # independent images, below which a mean of counts is far from normal
    min_class_boxes: int = 10  # in both sets together

    # The source
    min_images: int = 10
    max_images: int = 10_000
    min_informative_images: int = 30
    max_frozen_fraction: float = 0.5
    max_frozen_difference: float = 0.5  # in gray levels per pixel, which is below the noise of a live sensor
    min_sequence_fraction: float = 0.25  # of image files related to their predecessor, from which they count as a video

    # Images to label
    max_images_to_label: int = 20
    uncertain_score_ratio: float = 1.5  # to the threshold, in either direction
    atypical_deviations: float = 2.5


DRIFT = DriftConfig()


class Comparison(NamedTuple):
    """`reference` and `value` are means in the metric's own unit; geometric ones for `LOGARITHMIC_METRICS`."""

    key: StatisticKey
    reference: float
    value: float
    has_drifted: bool


def create_reference_statistics(
    recipe: RecipeConfig, capture: Capture, view_indices: Sequence[int]
) -> ReferenceStatistics:
    """Return the statistics of what `recipe` outputs for `capture`, whose `sources` are the recipe's views."""
    rng = np.random.default_rng(0)
    if len(capture) > DRIFT.max_reference_images:
        capture = capture.select_images(select_randomly(len(capture), DRIFT.max_reference_images, rng))
    detections = Replay(capture, tuple(view_indices)).run(capture.compile(recipe, Mode.PREDICT))
    pixel_values = np.tile(NO_PIXEL_VALUES, (len(capture), 1))
    if side := get_pixel_side(recipe):
        images = rng.permutation(len(capture))[: DRIFT.max_pixel_images]
        pixel_values[images] = map_in_threads(lambda image: measure_image_file(capture.files[image], side), images)
    class_ids = [] if recipe.input_config.single_cls else _select_classes(capture, detections)
    values = compute_image_values(detections, capture.candidates.image_sizes, pixel_values, class_ids)

    class_map, overall, classes = ClassMap(capture.names), dict[str, Moments](), dict[str, dict[str, Moments]]()
    for (metric, class_id), (mean, deviation, count) in summarize_values(values, capture.get_group_ids()).items():
        entries = overall if class_id is None else classes.setdefault(class_map.get_key(class_id), {})
        entries[metric] = round(mean, _DECIMALS), round(deviation, _DECIMALS), count
    return ReferenceStatistics(images=len(capture), overall=overall, classes=classes)


def _select_classes(capture: Capture, detections: Detections) -> list[int]:
    """Return the evaluated classes with the most boxes; none if there is only one."""
    class_ids = np.arange(len(capture.names)) if capture.classes is None else np.unique(capture.classes)
    counts = np.bincount(detections.classes, minlength=len(capture.names))[class_ids]
    selected = class_ids[select_largest(counts, DRIFT.max_classes)]
    return selected.tolist() if len(class_ids) > 1 else []


def read_reference(reference: ReferenceStatistics, names: Sequence[str]) -> Summary:
    """Return the statistics of `reference` by class id, for a model with these class `names`."""
    class_map = ClassMap(names)
    summary = {StatisticKey(metric): moments for metric, moments in reference.overall.items()}
    for class_key, entries in reference.classes.items():
        summary |= {StatisticKey(metric, class_map.get_id(class_key)): moments for metric, moments in entries.items()}
    return summary


def summarize_values(values: ImageValues, groups: np.ndarray, *, is_sequence: bool = False) -> Summary:
    """Return the moments of each statistic that some image has. `groups` numbers related images from 0.

    The effective count is Kish's, for groups whose images are identical. Images without boxes look alike under a fixed
    camera even if they show different parts, so a group of those is discounted by `max_group_discount` at most.
    With `is_sequence`, the images are consecutive frames, and the autocorrelation of a statistic limits its count too.
    """
    has_boxes, summary = np.bincount(groups, values[IMAGE_COUNT_KEY]) > 0, {}
    for key, column in values.items():
        if (is_defined := ~np.isnan(column)).any():
            column, sizes = column[is_defined], np.bincount(groups[is_defined], minlength=len(has_boxes))
            discounts = np.where(has_boxes, sizes, sizes.clip(max=STATISTICS.max_group_discount))
            correlation_time = _estimate_correlation_time(column) if is_sequence else 1.0
            discount = max(int(sizes @ discounts) / len(column), correlation_time)
            count = max(round(len(column) / discount), 1)
            summary[key] = float(column.mean()), float(column.std()), count
    return summary


def _estimate_correlation_time(series: np.ndarray) -> float:
    """Return the integrated autocorrelation time, summed up to the first lag whose correlation is not positive."""
    if not np.ptp(series):
        return 1.0
    residuals = series - series.mean()
    covariances = np.correlate(residuals, residuals, "full")[len(series) - 1 :]
    return float(1 + 2 * covariances[1 : np.argmax(covariances <= 0)].sum() / covariances[0])


def compare_summaries(reference: Summary, new: Summary) -> list[Comparison]:
    """Test the statistics that both have enough data for, with a weighted Bonferroni correction."""
    keys = [key for key in reference if key in new and _is_testable(key, reference[key], new[key])]
    class_key_count = sum(key.class_id is not None for key in keys)
    class_fraction = (1 - sum(DRIFT.rate_fractions.values())) / max(class_key_count, 1)
    comparisons = []
    for key in keys:
        level = DRIFT.false_alarm_rate * (DRIFT.rate_fractions[key.metric] if key.class_id is None else class_fraction)
        compute_p_value = _compare_fractions if key.metric == "empty_fraction" else _compare_means
        means = reference[key][0], new[key][0]
        has_drifted = _exceeds_tolerance(key.metric, *means) and compute_p_value(reference[key], new[key]) < level
        recorded, measured = (convert_to_unit(key.metric, mean) for mean in means)
        comparisons.append(Comparison(key, recorded, measured, bool(has_drifted)))
    return comparisons


def convert_to_unit(metric: str, value: float) -> float:
    """Undo the logarithm of one of `LOGARITHMIC_METRICS`."""
    return float(np.exp(value) if metric in LOGARITHMIC_METRICS else value)


def _is_testable(key: StatisticKey, *samples: Moments) -> bool:
    counts = [count for _, _, count in samples]
    if key.class_id is None and key.metric != "boxes_per_image":
        return sum(counts) > 2
    is_rare = (
        key.metric == "boxes_per_image" and sum(mean * count for mean, _, count in samples) < DRIFT.min_class_boxes
    )
    return min(counts) >= DRIFT.min_skewed_images and not (is_rare and key.class_id is not None)


def _exceeds_tolerance(metric: str, *means: float) -> bool:
    low, high = sorted(means)
    tolerance = DRIFT.tolerances[metric]
    return high > low * np.exp(tolerance) if metric == "boxes_per_image" else high - low > tolerance


def _compare_fractions(*samples: Moments) -> float:
    """Return the p-value of Fisher's exact test on the effective counts."""
    positives = [(round(float(np.clip(share, 0, 1)) * count), count) for share, _, count in samples]
    return float(scipy.stats.fisher_exact([[positive, count - positive] for positive, count in positives])[1])


def _compare_means(*samples: Moments) -> float:
    """Return the two-sided p-value of a t-test with the larger of Student's and Welch's standard errors.

    For skewed values and unequal counts, each of the two is too small on one side.
    """
    means, deviations, counts = np.array(samples).T
    degrees_of_freedom = counts.sum() - 2
    pooled_variance = counts @ deviations**2 / degrees_of_freedom
    variance = max(pooled_variance * (1 / counts).sum(), (deviations**2 / (counts - 1).clip(1)).sum(), 1e-12)
    return float(2 * scipy.special.stdtr(degrees_of_freedom, -abs(means[1] - means[0]) / np.sqrt(variance)))
