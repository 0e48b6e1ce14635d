"""Overlaps between detections and ground truth, and greedy matching on them."""

from dataclasses import dataclass

import numpy as np

from yolo_postopt.ops.numba.overlap import (
    SpatialIndex,
    compute_geometry,
    compute_overlaps,
    find_neighbors,
    get_overlap_type,
    get_spatial_index,
    store_geometry,
)
from yolo_postopt.recipe.counting import DEFAULT_MATCH_IOU
from yolo_postopt.structures.detections import Detections, compute_offsets, select_spans
from yolo_postopt.utils.jit import kernel

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
MIN_MATCH_IOU = 0.1


@dataclass(frozen=True)
class SparseOverlaps:
    """For each detection, the ground-truth boxes of its class that it overlaps by at least some minimum.

    Attributes:
        offsets: Detection `i` has the entries `offsets[i]:offsets[i + 1]`.
        targets: Each entry's ground-truth box, counted from the first of its image.
        ious: Each entry's overlap.
    """

    offsets: np.ndarray
    targets: np.ndarray
    ious: np.ndarray

    @classmethod
    def from_pairs(
        cls, rows: np.ndarray, targets: np.ndarray, ious: np.ndarray, row_count: int, min_iou: float
    ) -> "SparseOverlaps":
        """Create the overlaps from the pairs that reach `min_iou`. `rows` has each pair's detection, ascending."""
        mask = ious >= min_iou
        return cls(rows[mask].searchsorted(np.arange(row_count + 1)), targets[mask], ious[mask])

    def take(self, rows: np.ndarray) -> "SparseOverlaps":
        entries, offsets = select_spans(self.offsets, rows)
        return SparseOverlaps(offsets, self.targets[entries], self.ious[entries])

    def filter_by_iou(self, min_iou: float) -> "SparseOverlaps":
        mask = self.ious >= min_iou
        if mask.all():
            return self
        return SparseOverlaps(compute_offsets(mask).take(self.offsets), self.targets[mask], self.ious[mask])

    def list_pairs(self, detections: Detections, ground_truth: Detections) -> tuple[np.ndarray, np.ndarray]:
        """Return each entry's row in `detections` and its row in `ground_truth`."""
        rows = np.arange(len(detections)).repeat(np.diff(self.offsets))
        return rows, self.targets + ground_truth.offsets[detections.get_image_indices()[rows]]


def list_same_class_pairs(detections: Detections, ground_truth: Detections) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of all pairs of a detection and a ground-truth box with the same image and class."""
    ground_truth_rows, offsets = select_spans(ground_truth.offsets, detections.get_image_indices())
    rows = np.arange(len(detections)).repeat(np.diff(offsets))
    is_same_class = detections.classes[rows] == ground_truth.classes[ground_truth_rows]
    return rows[is_same_class], ground_truth_rows[is_same_class]


@kernel
def _find_box_overlaps(
    boxes: np.ndarray,
    classes: np.ndarray,
    offsets: np.ndarray,
    target_index: SpatialIndex,
    target_offsets: np.ndarray,
    overlap_type: int,
    min_iou: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    target_rows = target_index[2]
    neighbors = np.empty(len(target_rows), np.int64)
    neighbor_ious = np.empty(len(target_rows), np.float32)
    entry_offsets = np.empty(len(boxes) + 1, np.int64)
    entry_offsets[0] = 0
    capacity = len(boxes)
    while True:  # a second iteration if there is more than one entry per box, which is rare
        targets = np.empty(capacity, np.int64)
        ious = np.empty(capacity, np.float32)
        count = 0
        for image in range(len(offsets) - 1):
            start, stop = target_offsets[image], target_offsets[image + 1]
            for row in range(offsets[image], offsets[image + 1]):
                geometry = compute_geometry(boxes, row)
                neighbor_count = find_neighbors(
                    geometry, classes[row], target_index, start, stop, overlap_type, min_iou, neighbors, neighbor_ious
                )
                for neighbor in range(neighbor_count):
                    if count < capacity:
                        targets[count] = target_rows[neighbors[neighbor]] - start
                        ious[count] = neighbor_ious[neighbors[neighbor]]
                    count += 1
                entry_offsets[row + 1] = count
        if count <= capacity:
            return entry_offsets, targets[:count], ious[:count]
        capacity = count


def find_box_overlaps(
    detections: Detections, ground_truth: Detections, min_iou: float = DEFAULT_MATCH_IOU
) -> SparseOverlaps:
    """Return the pairs of the same class whose IoU is at least `min_iou`."""
    exclusive_min_iou = np.nextafter(np.float32(min_iou), np.float32(0))
    _, target_index = get_spatial_index(ground_truth)
    offsets, targets, ious = _find_box_overlaps(
        detections.boxes,
        detections.classes,
        detections.offsets,
        target_index,
        ground_truth.offsets,
        get_overlap_type(detections),
        exclusive_min_iou,
    )
    return SparseOverlaps(offsets, targets, ious)


@kernel
def _match_greedily(
    true_positive_bits: np.ndarray,
    offsets: np.ndarray,
    target_offsets: np.ndarray,
    entry_offsets: np.ndarray,
    targets: np.ndarray,
    ious: np.ndarray,
    iou_thresholds: np.ndarray,
) -> np.ndarray:
    """Set the `true_positive_bits` of each detection, and return those of the ground truth."""
    matched_bits = np.zeros(target_offsets[-1], np.uint16)
    for image in range(len(offsets) - 1):
        first_target = target_offsets[image]
        for row in range(offsets[image], offsets[image + 1]):
            start, stop = entry_offsets[row], entry_offsets[row + 1]
            if start == stop:
                continue
            for level in range(len(iou_thresholds)):
                bit = 1 << level
                best_target = -1
                best_iou = iou_thresholds[level]
                reaches_threshold = False
                for entry in range(start, stop):
                    target = targets[entry]
                    iou = ious[entry]
                    reaches_threshold |= iou >= iou_thresholds[level]
                    if matched_bits[first_target + target] & bit:
                        continue
                    if iou > best_iou or (iou == best_iou and (best_target < 0 or target < best_target)):
                        best_target = target
                        best_iou = iou
                if not reaches_threshold:
                    break
                if best_target >= 0 and not true_positive_bits[row] & bit:
                    matched_bits[first_target + best_target] |= bit
                    true_positive_bits[row] |= bit
    return matched_bits


def match_greedily(
    detections: Detections,
    ground_truth: Detections,
    overlaps: SparseOverlaps,
    *,
    iou_thresholds: np.ndarray = IOU_THRESHOLDS,
    initial_bits: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Match in order of score at each of the ascending `iou_thresholds`, which are the bits of the results.

    Returns:
        The bits of the thresholds at which each detection is matched, and those of each ground-truth box. A detection's
        `initial_bits` count as matched already.
    """
    detection_bits = np.zeros(len(detections), np.uint16) if initial_bits is None else initial_bits.copy()
    ground_truth_bits = _match_greedily(
        detection_bits,
        detections.offsets,
        ground_truth.offsets,
        overlaps.offsets,
        overlaps.targets,
        overlaps.ious,
        iou_thresholds.astype(overlaps.ious.dtype),
    )
    return detection_bits, ground_truth_bits


@kernel
def _compute_max_ious(
    boxes: np.ndarray,
    classes: np.ndarray,
    offsets: np.ndarray,
    other_boxes: np.ndarray,
    other_classes: np.ndarray,
    other_offsets: np.ndarray,
    overlap_type: int,
) -> np.ndarray:
    geometries = np.empty((5, len(other_boxes)), np.float32)
    ious = np.empty(len(other_boxes), np.float32)
    for other in range(len(other_boxes)):
        store_geometry(compute_geometry(other_boxes, other), geometries, other)
    max_ious = np.zeros((2, len(boxes)), np.float32)
    for image in range(len(offsets) - 1):
        start, stop = other_offsets[image], other_offsets[image + 1]
        for row in range(offsets[image], offsets[image + 1]):
            compute_overlaps(compute_geometry(boxes, row), geometries, start, stop, overlap_type, ious)
            for other in range(start, stop):
                is_other_class = int(other_classes[other] != classes[row])
                max_ious[is_other_class, row] = max(max_ious[is_other_class, row], ious[other])
    return max_ious


def compute_max_ious(detections: Detections, others: Detections) -> np.ndarray:
    """Return `(2, N)`: each box's maximum IoU with `others` of the same class, and with those of another class."""
    return _compute_max_ious(
        detections.boxes,
        detections.classes,
        detections.offsets,
        others.boxes,
        others.classes,
        others.offsets,
        get_overlap_type(detections),
    )
