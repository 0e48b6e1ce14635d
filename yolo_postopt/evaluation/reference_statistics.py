"""Recording the label-free statistics of a recipe's output, which `check` compares unlabeled images with."""

from collections.abc import Sequence

import numpy as np

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.image_statistics import (
    BOX_COUNT_KEY,
    NO_PIXEL_VALUES,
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

_MAX_IMAGES = 2_000
_MAX_PIXEL_IMAGES = 128  # decoding is slow, and a harmful change of the pixels is large
_MAX_CLASSES = 30
_DECIMALS = 4

Summary = dict[StatisticKey, Moments]


def create_reference_statistics(
    recipe: RecipeConfig, capture: Capture, view_indices: Sequence[int]
) -> ReferenceStatistics:
    """Return the statistics of what `recipe` outputs for `capture`, in which its views have `view_indices`."""
    rng = np.random.default_rng(0)
    if len(capture) > _MAX_IMAGES:
        capture = capture.select_images(select_randomly(len(capture), _MAX_IMAGES, rng))
    detections = Replay(capture, tuple(view_indices)).run(capture.compile(recipe, Mode.PREDICT))
    pixel_values = _measure_pixel_sample(capture, get_pixel_side(recipe), rng)
    class_ids = [] if recipe.input_config.single_cls else _select_classes(capture, detections)
    values = compute_image_values(
        detections, image_sizes=capture.candidates.image_sizes, pixel_values=pixel_values, class_ids=class_ids
    )
    summary = summarize_values(values, capture.get_group_ids())

    class_map = ClassMap(capture.names)
    overall: dict[str, Moments] = {}
    classes: dict[str, dict[str, Moments]] = {}
    for key, (mean, deviation, count) in summary.items():
        entries = overall if key.class_id is None else classes.setdefault(class_map.get_key(key.class_id), {})
        entries[key.metric] = (round(mean, _DECIMALS), round(deviation, _DECIMALS), count)
    return ReferenceStatistics(images=len(capture), overall=overall, classes=classes)


def read_reference_statistics(statistics: ReferenceStatistics, names: Sequence[str]) -> Summary:
    """Return `statistics` by metric and class id, for a model with these class `names`."""
    class_map = ClassMap(names)
    summary = {StatisticKey(metric): moments for metric, moments in statistics.overall.items()}
    for class_key, entries in statistics.classes.items():
        for metric, moments in entries.items():
            summary[StatisticKey(metric, class_map.get_id(class_key))] = moments
    return summary


def summarize_values(values: ImageValues, groups: np.ndarray, *, is_sequence: bool = False) -> Summary:
    """Return the moments of each statistic that some image has. `groups` numbers related images from 0.

    The effective count is Kish's, for groups whose images are identical. Images without boxes look alike under a fixed
    camera even if they show different parts, so a group of those is discounted by `max_group_discount` at most.
    With `is_sequence`, the images are consecutive frames, and the autocorrelation of a statistic limits its count too.
    """
    has_boxes = np.bincount(groups, values[BOX_COUNT_KEY]) > 0
    summary = {}
    for key, column in values.items():
        is_defined = ~np.isnan(column)
        if not is_defined.any():
            continue
        samples = column[is_defined]
        group_sizes = np.bincount(groups[is_defined], minlength=len(has_boxes))
        group_discounts = np.where(has_boxes, group_sizes, group_sizes.clip(max=STATISTICS.max_group_discount))
        correlation_time = _estimate_correlation_time(samples) if is_sequence else 1.0
        discount = max(int(group_sizes @ group_discounts) / len(samples), correlation_time)
        effective_count = max(round(len(samples) / discount), 1)
        summary[key] = (float(samples.mean()), float(samples.std()), effective_count)
    return summary


def _measure_pixel_sample(capture: Capture, side: int | None, rng: np.random.Generator) -> np.ndarray:
    """Return the pixel metrics by image: measured for a random sample of the images, and NaN for the others."""
    pixel_values = np.tile(NO_PIXEL_VALUES, (len(capture), 1))
    if side:
        images = rng.permutation(len(capture))[:_MAX_PIXEL_IMAGES]
        pixel_values[images] = map_in_threads(lambda image: measure_image_file(capture.files[image], side), images)
    return pixel_values


def _select_classes(capture: Capture, detections: Detections) -> list[int]:
    """Return the evaluated classes with the most boxes; none if only one class is evaluated."""
    class_ids = np.arange(len(capture.names)) if capture.classes is None else np.unique(capture.classes)
    if len(class_ids) <= 1:
        return []
    counts = np.bincount(detections.classes, minlength=len(capture.names))[class_ids]
    return class_ids[select_largest(counts, _MAX_CLASSES)].tolist()


def _estimate_correlation_time(series: np.ndarray) -> float:
    """Return the integrated autocorrelation time, summed up to the first lag whose correlation is not positive."""
    if not np.ptp(series):
        return 1.0
    residuals = series - series.mean()
    covariances = np.correlate(residuals, residuals, "full")[len(series) - 1 :]
    stop_lag = np.argmax(covariances <= 0)
    return float(1 + 2 * covariances[1:stop_lag].sum() / covariances[0])
