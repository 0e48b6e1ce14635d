"""Rejecting ground truth that does not belong to the detector: a study would fit the mismatch and call it a gain."""

import re
from collections.abc import Sequence

import numpy as np

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.protocols.overlaps import find_box_overlaps
from yolo_postopt.ops.boxes import apply_nms
from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.selection import select_evenly

_MAX_CHECKED_IMAGES = 2_000
_MIN_GROUND_TRUTH_COUNT = 20  # fewer can disagree by chance
_MIN_CLASS_MATCHES = 8
_CONFUSION_FRACTION = 0.8
_SHUFFLE_COUNT = 5
_PLACEHOLDER = re.compile(r"(class)?\d+")


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def validate_class_names(
    model_names: Sequence[str], data_names: Sequence[str], labeled_ids: Sequence[int], *, is_selection: bool = False
) -> bool:
    """Reject data whose classes are the model's in another order, or another number of other classes.

    Names that merely differ in spelling go by id. `is_selection` is whether `classes=` names the ids to use.
    Returns whether any name confirms that the classes are the same.
    """
    model = list(map(_normalize_name, model_names))
    data = list(map(_normalize_name, data_names))
    model_ids = {name: class_id for class_id, name in enumerate(model) if not _PLACEHOLDER.fullmatch(name)}
    for class_id, name in enumerate(data):
        has_same_id = class_id < len(model) and model[class_id] == name
        if name in model_ids and not has_same_id:
            raise PostoptError(
                f"the data's classes are not in the model's order: '{data_names[class_id]}' is class {class_id} in the "
                f"data and class {model_ids[name]} in the model. Use the data.yaml that the model was trained with"
            )
    agreement_count = sum(first == second for first, second in zip(model, data, strict=False))
    has_same_prefix = is_selection or agreement_count >= min(len(model), len(data)) / 2
    is_subset = has_same_prefix and max(labeled_ids, default=0) < len(model)
    if len(model) != len(data) and not is_subset:
        raise PostoptError(
            f"the labels do not belong to this model: it has {len(model)} classes ({_abbreviate_names(model_names)}), "
            f"and the data has {len(data)} ({_abbreviate_names(data_names)})"
        )
    return agreement_count > 0 and bool(model_ids)


def _abbreviate_names(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")


def _select_sample(capture: Capture, view_index: int) -> tuple[Detections, Detections, np.ndarray]:
    """Return the detections, the ground truth and the sizes of a sample of the images.

    The detections are those of one view after NMS with the highest scores, twice as many as the ground-truth boxes.
    """
    images = select_evenly(len(capture), _MAX_CHECKED_IMAGES)
    sample = capture.select_images(images) if len(images) < len(capture) else capture
    ground_truth = sample.counted_ground_truth
    detections = sample.candidates.detections
    detections = detections.filter(detections.is_top_class & (detections.view_index == view_index))
    if capture.classes is not None:
        detections = detections.filter(np.isin(detections.classes, capture.classes))
    detections = apply_nms(detections, np.array([0.7], np.float32))
    max_count = 2 * len(ground_truth)
    if 0 < max_count < len(detections):
        min_score = np.sort(detections.scores)[-max_count]
        detections = detections.filter(detections.scores >= min_score)
    return detections, ground_truth, sample.candidates.image_sizes


def _find_best_boxes(detections: Detections, ground_truth: Detections) -> np.ndarray:
    """Return per ground-truth box the top detection of any class that overlaps it by at least 0.5; -1 for none."""
    detections = detections.replace(classes=np.zeros_like(detections.classes))
    ground_truth = ground_truth.replace(classes=np.zeros_like(ground_truth.classes))
    rows, ground_truth_rows = find_box_overlaps(detections, ground_truth).list_pairs(detections, ground_truth)
    best = np.full(len(ground_truth), len(detections))
    np.minimum.at(best, ground_truth_rows, rows)
    return np.where(best < len(detections), best, -1)


def _count_matched(detections: Detections, ground_truth: Detections) -> int:
    return int((_find_best_boxes(detections, ground_truth) >= 0).sum())


def validate_box_format(capture: Capture, view_index: int, name: str) -> None:
    """Reject a file of results whose `bbox` fits the labels far better if it is read in another format."""
    detections, ground_truth, image_sizes = _select_sample(capture, view_index)
    if not len(detections):
        return
    # The first and the second pair of numbers of each `bbox`, as the file has them.
    first = detections.boxes[:, :2]
    second = detections.boxes[:, 2:] - first
    if max(first.max(), second.max()) <= 1.5 and image_sizes.max() > 16:
        raise PostoptError(f"{name}: bbox is normalized to 0 to 1, but COCO's is [x, y, width, height] in pixels")
    interpretations = {
        "[x1, y1, x2, y2]": (first, second),
        "[center x, center y, width, height]": (first - second / 2, first + second / 2),
    }
    matched_count = _count_matched(detections, ground_truth)
    for layout, corners in interpretations.items():
        alternative_count = _count_matched(detections.replace(boxes=np.hstack(corners)), ground_truth)
        if alternative_count >= max(1.5 * matched_count + 3, len(ground_truth) / 5):
            raise PostoptError(
                f"{name}: bbox seems to be {layout}, but COCO's is [x, y, width, height]: read that way, the boxes "
                f"fit {alternative_count} labels in place of {matched_count}"
            )


def validate_image_pairing(capture: Capture, view_index: int, name: str, likely_cause: str) -> None:
    """Reject boxes that fit their own image's labels no better than those of another image."""
    detections, ground_truth, _ = _select_sample(capture, view_index)
    matched_count = _count_matched(detections, ground_truth)
    if min(len(ground_truth), len(detections)) < _MIN_GROUND_TRUTH_COUNT or matched_count >= len(ground_truth) / 2:
        return
    shuffles = (np.random.default_rng(seed).permutation(ground_truth.image_count) for seed in range(_SHUFFLE_COUNT))
    chance_count = np.mean([_count_matched(detections, ground_truth.select_images(order)) for order in shuffles])
    if matched_count <= chance_count + 2 * np.sqrt(chance_count) + len(ground_truth) / 100:
        raise PostoptError(
            f"{name}: the boxes fit {matched_count} of {len(ground_truth)} labels, "
            f"no more than by chance ({chance_count:.0f}). {likely_cause}"
        )


def validate_class_pairing(capture: Capture, view_index: int, name: str) -> None:
    """Reject class ids that are permuted or shifted: one class is found as another, which is not found as itself."""
    detections, ground_truth, _ = _select_sample(capture, view_index)
    best = _find_best_boxes(detections, ground_truth)
    is_found = best >= 0
    actual = ground_truth.classes[is_found]
    predicted = detections.classes[best[is_found]]
    class_count = len(capture.names)
    totals = np.bincount(actual, minlength=class_count)
    correct = np.bincount(actual[actual == predicted], minlength=class_count)
    is_confused = (totals >= _MIN_CLASS_MATCHES) & (correct <= (1 - _CONFUSION_FRACTION) * totals)
    is_plausible_target = is_confused | ((totals == 0) & (correct.sum() < totals.sum() / 10))
    for class_id in is_confused.nonzero()[0]:
        counts = np.bincount(predicted[actual == class_id], minlength=class_count)
        other_id = counts.argmax()
        if counts.max() >= _CONFUSION_FRACTION * totals[class_id] and is_plausible_target[other_id]:
            raise PostoptError(
                f"{name}: the class ids do not match the labels': {counts.max()} of {totals[class_id]} objects labeled "
                f"'{capture.names[class_id]}' are detected as '{capture.names[other_id]}'. "
                "Are the ids shifted or reordered?"
            )
