"""Detections matched to the ground truth: the input of every metric."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.protocols.tasks import MATCH_LEVEL
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.ops.numba.overlap import (
    SpatialIndex,
    build_spatial_index,
    compute_geometry,
    find_neighbors,
    get_overlap_type,
)
from yolo_postopt.ops.numba.sorting import argsort_descending
from yolo_postopt.structures.class_map import look_up_classes
from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.jit import kernel

_WITHHELD = np.float32(-1)  # the decision score of a box that no threshold reports


def is_set_at_match_iou(bits: np.ndarray) -> np.ndarray:
    """Return the bit for the IoU threshold at which precision, recall and F1 are measured."""
    return (bits & (1 << MATCH_LEVEL)).astype(np.bool_)


@dataclass(frozen=True, kw_only=True)
class Matches:
    """One row per detection. After `merge`, rows are in descending order of score across all images.

    Matching is greedy by score, so dropping the rows below a threshold does not change the rows above it.

    Attributes:
        true_positive_bits: Bit `t` is set for a true positive at `IOU_THRESHOLDS[t]`, and bit `MATCH_LEVEL` for one
            at `match_iou`.
        ignored_bits: Bit `t` is set if the detection does not count there. May also have `EXCLUDED_FROM_AP`.
        is_duplicate: A false positive at `match_iou` only because a higher-scoring detection matched its object.
        is_double_label: A higher-scoring detection of another class overlaps it by more than `double_label_iou`.
        decision_scores: What a threshold is compared with: -1 for a withheld box, and else its score, unless the
            recipe has a `trust` whose thresholds are not solved yet.
    """

    scores: np.ndarray
    classes: np.ndarray
    images: np.ndarray
    true_positive_bits: np.ndarray
    ignored_bits: np.ndarray
    is_duplicate: np.ndarray
    is_double_label: np.ndarray
    decision_scores: np.ndarray

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def is_true_positive(self) -> np.ndarray:
        return is_set_at_match_iou(self.true_positive_bits)

    @property
    def is_ignored(self) -> np.ndarray:
        return is_set_at_match_iou(self.ignored_bits)

    def take(self, rows: np.ndarray | slice) -> "Matches":
        return Matches(**{name: column[rows] for name, column in vars(self).items()})

    def select_thresholdable(self) -> "Matches":
        """Return the rows that a study solves its thresholds on, as if each had full trust."""
        count = np.count_nonzero(self.scores > np.float32(STATISTICS.min_threshold))
        matches = self.take(slice(count))
        matches = matches.take(~matches.is_ignored & (matches.decision_scores != _WITHHELD))
        return replace(matches, decision_scores=matches.scores)

    def apply_thresholds(self, score_thresholds: np.ndarray) -> "Matches":
        """Return the rows that count at `match_iou` and are reported under the class table `score_thresholds`."""
        is_above = self.decision_scores > look_up_classes(score_thresholds.astype(np.float32), self.classes)
        return self.take((is_above & ~self.is_ignored).nonzero()[0])

    @staticmethod
    def merge(chunks: Sequence["Matches"]) -> "Matches":
        """Return the rows of all `chunks` in descending order of score."""
        columns = {name: np.concatenate([getattr(chunk, name) for chunk in chunks]) for name in vars(chunks[0])}
        matches = Matches(**columns)
        return matches.take(argsort_descending(matches.scores, np.array([0, len(matches)])))


@kernel
def _mark_double_labels(
    boxes: np.ndarray,
    classes: np.ndarray,
    offsets: np.ndarray,
    spatial_index: SpatialIndex,
    overlap_type: int,
    min_iou: float,
) -> np.ndarray:
    any_class = np.int64(0)
    original_rows = spatial_index[2]
    neighbors = np.empty(len(boxes), np.int64)
    ious = np.empty(len(boxes), np.float32)
    is_double_label = np.zeros(len(boxes), np.bool_)
    for image in range(len(offsets) - 1):
        start, stop = offsets[image], offsets[image + 1]
        for row in range(start, stop):
            geometry = compute_geometry(boxes, row)
            neighbor_count = find_neighbors(
                geometry, any_class, spatial_index, start, stop, overlap_type, min_iou, neighbors, ious
            )
            for neighbor in range(neighbor_count):
                other = original_rows[neighbors[neighbor]]
                is_double_label[row] |= other < row and classes[other] != classes[row]
    return is_double_label


def _find_double_labels(detections: Detections) -> np.ndarray:
    """Return `Matches.is_double_label`, which is false for every box that scores at most `min_threshold`."""
    is_confident = detections.scores > np.float32(STATISTICS.min_threshold)
    confident = Detections(detections.offsets, boxes=detections.boxes, classes=detections.classes).filter(is_confident)
    _, spatial_index = build_spatial_index(confident, agnostic=True)
    is_double_label = np.zeros(len(detections), np.bool_)
    is_double_label[is_confident] = _mark_double_labels(
        confident.boxes,
        confident.classes,
        confident.offsets,
        spatial_index,
        get_overlap_type(confident),
        np.float32(STATISTICS.double_label_iou),
    )
    return is_double_label


def _get_decision_scores(detections: Detections) -> np.ndarray:
    decision_scores = detections.fields.get("decision_scores", detections.scores)
    if "is_withheld" in detections.fields:
        return np.where(detections.is_withheld, _WITHHELD, decision_scores)
    return decision_scores


def match_detections(
    detections: Detections, capture: Capture, first_image: int = 0, *, finds_double_labels: bool = True
) -> Matches:
    """Match the detections for `capture`, keeping their order. `first_image` is added to each image index."""
    ground_truth = capture.counted_ground_truth
    protocol = capture.protocol
    overlaps = protocol.find_overlaps(detections, ground_truth)
    true_positive_bits, _ = protocol.match_boxes(detections, ground_truth, overlaps)
    entry_offsets = overlaps.filter_by_iou(protocol.match_iou).offsets
    overlaps_object = entry_offsets[1:] > entry_offsets[:-1]
    return Matches(
        scores=detections.scores,
        classes=detections.classes.astype(np.int32),
        images=(detections.get_image_indices() + first_image).astype(np.int32),
        true_positive_bits=true_positive_bits,
        ignored_bits=protocol.find_ignored(detections, capture.ignored_ground_truth, true_positive_bits),
        is_duplicate=overlaps_object & ~is_set_at_match_iou(true_positive_bits),
        is_double_label=_find_double_labels(detections) if finds_double_labels else np.zeros(len(detections), np.bool_),
        decision_scores=_get_decision_scores(detections),
    )
