"""Selecting the unlabeled images whose labels would say most about a recipe."""

from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest

import numpy as np

from yolo_postopt.checks.drift.detection import DRIFT, Comparison, Summary, convert_to_unit
from yolo_postopt.evaluation.image_statistics import ImageValues
from yolo_postopt.structures.class_map import look_up_classes
from yolo_postopt.structures.detections import Detections

Ranking = Iterator[tuple[int, str]]  # image indices with the reason for each, most informative first


def rank_uncertain_images(detections: Detections, score_thresholds: np.ndarray) -> Ranking:
    """Rank by the boxes near their threshold. `detections` include those just below it."""
    thresholds = look_up_classes(score_thresholds, detections.classes).clip(1e-6)
    distances = np.abs(np.log(detections.scores / thresholds)) / np.log(DRIFT.uncertain_score_ratio)
    images, box_counts = detections.get_image_indices(), np.diff(detections.offsets)
    near_counts = np.bincount(images[distances < 1], minlength=len(box_counts))
    # Without the divisor, only the most crowded images would be selected.
    uncertainties = np.bincount(images, (1 - distances).clip(0), len(box_counts)) / np.sqrt(box_counts.clip(1))
    for image in np.argsort(-uncertainties, kind="stable")[: np.count_nonzero(near_counts)].tolist():
        count = near_counts[image]
        yield image, f"{count} {'box' if count == 1 else 'boxes'} near the threshold"


def rank_atypical_images(
    values: ImageValues, reference: Summary, comparisons: Sequence[Comparison], names: Sequence[str]
) -> Ranking:
    """Rank by the distance from the reference: in the direction of the drift if there is any, else in any direction."""
    drifted = [comparison for comparison in comparisons if comparison.has_drifted]
    selected = drifted or [comparison for comparison in comparisons if comparison.key.class_id is None]
    if not selected:
        return
    rows = []
    for key, recorded, measured, _ in selected:
        mean, deviation, _ = reference[key]
        distances = np.nan_to_num(values[key] - mean) / max(deviation, DRIFT.tolerances[key.metric])
        rows.append(distances * np.sign(measured - recorded) if drifted else np.abs(distances))
    distances = np.max(rows, axis=0)
    count = np.count_nonzero(distances > (0 if drifted else DRIFT.atypical_deviations))
    indices = np.argmax(rows, axis=0)
    for image in np.argsort(-distances, kind="stable")[:count].tolist():
        key, recorded, _, _ = selected[indices[image]]
        value = convert_to_unit(key.metric, values[key][image])
        is_empty = key.metric == "empty_fraction" and value
        yield image, "no box" if is_empty else f"{key.format(names)} is {value:.3g}, against {recorded:.3g} in tuning"


def select_images_to_label(rankings: Sequence[Ranking], groups: np.ndarray, is_frame: np.ndarray) -> dict[int, str]:
    """Take from `rankings` in turn: one image per group, and frames of a video only at a distance from each other."""
    selection, is_excluded = dict[int, str](), np.zeros(len(groups), np.bool_)
    frame_distance = max(len(groups) // (4 * DRIFT.max_images_to_label), 1)
    for image, reason in filter(None, chain.from_iterable(zip_longest(*rankings))):
        if len(selection) == DRIFT.max_images_to_label:
            break
        if not is_excluded[image]:
            selection[image] = reason
            is_neighbor = is_frame & is_frame[image] & (np.abs(np.arange(len(groups)) - image) <= frame_distance)
            is_excluded |= is_neighbor | (groups == groups[image])
    return selection
