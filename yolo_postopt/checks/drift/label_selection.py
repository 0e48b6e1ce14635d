"""Selecting the unlabeled images whose labels would say most about a recipe."""

from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest

import numpy as np

from yolo_postopt.checks.drift.config import DRIFT
from yolo_postopt.checks.drift.findings import AtypicalValue, EmptyImage, UncertainBoxes
from yolo_postopt.checks.drift.significance import Comparison, convert_to_unit
from yolo_postopt.checks.findings import Finding
from yolo_postopt.evaluation.image_statistics import ImageValues
from yolo_postopt.evaluation.reference_statistics import Summary
from yolo_postopt.structures.class_map import look_up_classes
from yolo_postopt.structures.detections import Detections

Ranking = Iterator[tuple[int, Finding]]  # image indices with the reason for each, most informative first


def rank_uncertain_images(detections: Detections, score_thresholds: np.ndarray) -> Ranking:
    """Rank the images by their boxes near the thresholds. `detections` include those just below them."""
    thresholds = look_up_classes(score_thresholds, detections.classes).clip(1e-6)
    distances = np.abs(np.log(detections.scores / thresholds)) / np.log(DRIFT.uncertain_score_ratio)
    images = detections.get_image_indices()
    box_counts = np.diff(detections.offsets)
    near_counts = np.bincount(images[distances < 1], minlength=len(box_counts))
    # Without the divisor, only the most crowded images would be selected.
    uncertainties = np.bincount(images, (1 - distances).clip(0), len(box_counts)) / np.sqrt(box_counts.clip(1))
    order = np.argsort(-uncertainties, kind="stable")
    for image in order[: np.count_nonzero(near_counts)].tolist():
        yield image, UncertainBoxes(int(near_counts[image]))


def rank_atypical_images(
    values: ImageValues, *, recorded: Summary, comparisons: Sequence[Comparison], names: Sequence[str]
) -> Ranking:
    """Rank images by their distance from `recorded`: along the drift if there is any, else in both directions."""
    drifted = [comparison for comparison in comparisons if comparison.has_drifted]
    selected = drifted or [comparison for comparison in comparisons if comparison.key.class_id is None]
    if not selected:
        return
    distances = np.array([_compute_distances(values, recorded, comparison) for comparison in selected])
    max_distances = distances.max(axis=0)
    comparison_indices = distances.argmax(axis=0)
    min_distance = 0 if drifted else DRIFT.atypical_deviations
    order = np.argsort(-max_distances, kind="stable")
    for image in order[: np.count_nonzero(max_distances > min_distance)].tolist():
        comparison = selected[comparison_indices[image]]
        yield image, _create_reason(comparison, values[comparison.key][image], names)


def _compute_distances(values: ImageValues, recorded: Summary, comparison: Comparison) -> np.ndarray:
    """Return each image's distance from the recorded mean in standard deviations, signed along any drift."""
    mean, deviation, _ = recorded[comparison.key]
    scale = max(deviation, DRIFT.tolerances[comparison.key.metric])
    distances = np.nan_to_num(values[comparison.key] - mean) / scale
    if comparison.has_drifted:
        return distances * np.sign(comparison.measured - comparison.recorded)
    return np.abs(distances)


def _create_reason(comparison: Comparison, image_value: float, names: Sequence[str]) -> Finding:
    key = comparison.key
    if key.metric == "empty_fraction" and image_value:
        return EmptyImage()
    return AtypicalValue(
        metric=key.metric,
        class_name=key.get_class_name(names),
        recorded=comparison.recorded,
        measured=convert_to_unit(key.metric, image_value),
    )


def select_images_to_label(rankings: Sequence[Ranking], groups: np.ndarray, is_frame: np.ndarray) -> dict[int, Finding]:
    """Take from `rankings` in turn: one image per group, and frames of a video only at a distance from each other."""
    image_count = len(groups)
    frame_distance = max(image_count // (4 * DRIFT.max_images_to_label), 1)
    interleaved = filter(None, chain.from_iterable(zip_longest(*rankings)))
    is_excluded = np.zeros(image_count, np.bool_)
    selection: dict[int, Finding] = {}
    for image, reason in interleaved:
        if len(selection) == DRIFT.max_images_to_label:
            break
        if is_excluded[image]:
            continue
        selection[image] = reason
        is_excluded |= groups == groups[image]
        if is_frame[image]:
            is_excluded |= is_frame & (np.abs(np.arange(image_count) - image) <= frame_distance)
    return selection
