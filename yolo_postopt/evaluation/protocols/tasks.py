"""Evaluation protocols: how a task measures overlap with the ground truth, and which detections it ignores."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np

from yolo_postopt.evaluation.protocols.overlaps import (
    IOU_THRESHOLDS,
    SparseOverlaps,
    find_box_overlaps,
    list_same_class_pairs,
    match_greedily,
)
from yolo_postopt.recipe.counting import DEFAULT_MATCH_IOU
from yolo_postopt.structures.detections import Detections, compute_offsets
from yolo_postopt.utils.jit import inline_helper, kernel

MATCH_LEVEL = len(IOU_THRESHOLDS)  # the bit for `match_iou`, after those of mAP
EXCLUDED_FROM_AP = 1 << 15  # a flag among the ignored bits
_POLYGON_PREFILTER_RATIO = 1.2  # rectangles with an IoU of u up to 0.5 have a ProbIoU well above this times u squared
_OKS_AREA_RATIO = 0.53  # the fraction of its box that Ultralytics takes a body to cover


def _add_match_level(bits: np.ndarray, match_iou_bits: np.ndarray) -> np.ndarray:
    """Return `bits` with the lowest bit of `match_iou_bits` as the bit `MATCH_LEVEL`."""
    return bits | ((match_iou_bits & 1) << MATCH_LEVEL)


@dataclass(frozen=True)
class BoxProtocol:
    """Ultralytics' evaluation by the IoU of boxes.

    Attributes:
        formula: The name of this evaluation in `results.json`.
        scores_boxes: Whether a detection's overlap depends on its box.
        match_iou: The overlap that makes a true positive for every metric but mAP.
    """

    formula: ClassVar[str] = "ultralytics"
    scores_boxes: ClassVar[bool] = True
    match_iou: float = field(default=DEFAULT_MATCH_IOU, kw_only=True)

    @property
    def min_iou(self) -> float:
        """The lowest overlap that any metric reads."""
        return min(self.match_iou, float(IOU_THRESHOLDS[0]))

    def find_overlaps(self, detections: Detections, ground_truth: Detections) -> SparseOverlaps:
        return find_box_overlaps(detections, ground_truth, self.min_iou)

    def match_boxes(
        self,
        detections: Detections,
        ground_truth: Detections,
        overlaps: SparseOverlaps,
        *,
        initial_bits: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Match greedily at each of `IOU_THRESHOLDS`, and at `match_iou` for the bit `MATCH_LEVEL`.

        Returns:
            The bits at which each detection is matched, and those of each ground-truth box. A detection's
            `initial_bits` count as matched already.
        """
        detection_bits, ground_truth_bits = match_greedily(
            detections, ground_truth, overlaps, initial_bits=initial_bits
        )
        if self.match_iou == IOU_THRESHOLDS[0]:
            detection_extra, ground_truth_extra = detection_bits, ground_truth_bits
        else:
            detection_extra, ground_truth_extra = match_greedily(
                detections,
                ground_truth,
                overlaps,
                iou_thresholds=np.array([self.match_iou]),
                initial_bits=None if initial_bits is None else initial_bits >> MATCH_LEVEL,
            )
        detection_bits = _add_match_level(detection_bits, detection_extra)
        ground_truth_bits = _add_match_level(ground_truth_bits, ground_truth_extra)
        return detection_bits, ground_truth_bits

    def find_ignored(self, detections: Detections, ignored: Detections | None, matched_bits: np.ndarray) -> np.ndarray:
        """Return the IoU thresholds, as bits, at which a detection is neither a true nor a false positive.

        `ignored` is the ground truth that need not be detected, if there is any.
        """
        return np.zeros(len(detections), np.uint16)

    def to_arrays(self, candidates: Detections) -> dict[str, np.ndarray]:
        """Return the state for `candidates`, as arrays that can be concatenated with those of other batches."""
        return {}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls()


@inline_helper
def _store_corners(box: np.ndarray, target: np.ndarray, polygon: np.ndarray) -> None:
    """Write the four corners of the `xywhr` box to `polygon`, in the coordinates of the center and axes of `target`."""
    dx, dy = box[0] - target[0], box[1] - target[1]
    cos, sin = math.cos(target[4]), math.sin(target[4])
    center_x, center_y = dx * cos + dy * sin, dy * cos - dx * sin
    cos, sin = math.cos(box[4] - target[4]), math.sin(box[4] - target[4])
    for corner in range(4):
        x = box[2] * (0.5 if corner < 2 else -0.5)
        y = box[3] * (0.5 if 0 < corner < 3 else -0.5)
        polygon[corner, 0] = center_x + x * cos - y * sin
        polygon[corner, 1] = center_y + x * sin + y * cos


@inline_helper
def _clip_polygon(polygon: np.ndarray, count: int, axis: int, sign: float, limit: float, clipped: np.ndarray) -> int:
    """Write the part of `polygon[:count]` with `sign * point[axis] <= limit` to `clipped`. Return its vertex count."""
    clipped_count = 0
    for vertex in range(count):
        start, end = polygon[vertex], polygon[(vertex + 1) % count]
        start_margin = limit - sign * start[axis]
        end_margin = limit - sign * end[axis]
        if start_margin >= 0:
            clipped[clipped_count, 0] = start[0]
            clipped[clipped_count, 1] = start[1]
            clipped_count += 1
        if start_margin * end_margin < 0:
            fraction = start_margin / (start_margin - end_margin)
            clipped[clipped_count, 0] = start[0] + fraction * (end[0] - start[0])
            clipped[clipped_count, 1] = start[1] + fraction * (end[1] - start[1])
            clipped_count += 1
    return clipped_count


@inline_helper
def _compute_polygon_area(polygon: np.ndarray, count: int) -> float:
    area = 0.0
    for vertex in range(count):
        start, end = polygon[vertex], polygon[(vertex + 1) % count]
        area += (start[0] * end[1] - start[1] * end[0]) / 2
    return area


@kernel
def _compute_polygon_ious(boxes: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the IoU of each `xywhr` box with the target in the same row, by Sutherland-Hodgman clipping."""
    ious = np.empty(len(boxes), np.float32)
    polygon = np.empty((16, 2))
    clipped = np.empty((16, 2))
    for row in range(len(boxes)):
        box = boxes[row]
        target = targets[row]
        _store_corners(box, target, polygon)
        count = 4
        for edge in range(4):
            axis = edge % 2
            sign = 1.0 if edge < 2 else -1.0
            count = _clip_polygon(polygon, count, axis, sign, target[2 + axis] / 2, clipped)
            polygon, clipped = clipped, polygon
        intersection = _compute_polygon_area(polygon, count)
        ious[row] = intersection / (box[2] * box[3] + target[2] * target[3] - intersection + 1e-7)
    return ious


@dataclass(frozen=True)
class PolygonProtocol(BoxProtocol):
    """Evaluation of rotated boxes by their exact IoU. `BoxProtocol` uses ProbIoU for them."""

    def find_overlaps(self, detections: Detections, ground_truth: Detections) -> SparseOverlaps:
        approximate = find_box_overlaps(detections, ground_truth, _POLYGON_PREFILTER_RATIO * self.min_iou**2)
        rows, target_rows = approximate.list_pairs(detections, ground_truth)
        ious = _compute_polygon_ious(
            detections.boxes[rows].astype(np.float64), ground_truth.boxes[target_rows].astype(np.float64)
        )
        return SparseOverlaps.from_pairs(
            rows, approximate.targets, ious, row_count=len(detections), min_iou=self.min_iou
        )


@dataclass(frozen=True)
class MaskProtocol(BoxProtocol):
    """Evaluation by the IoU of masks, which is precomputed. The field `protocol_row` of a box indexes `overlaps`."""

    scores_boxes: ClassVar[bool] = False
    overlaps: SparseOverlaps

    def find_overlaps(self, detections: Detections, ground_truth: Detections) -> SparseOverlaps:
        return self.overlaps.take(detections.protocol_row).filter_by_iou(self.min_iou)

    def to_arrays(self, candidates: Detections) -> dict[str, np.ndarray]:
        overlaps = self.overlaps.take(candidates.protocol_row)
        return {"counts": np.diff(overlaps.offsets), "targets": overlaps.targets, "ious": overlaps.ious}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(SparseOverlaps(compute_offsets(arrays["counts"]), arrays["targets"], arrays["ious"]))


@kernel
def _compute_similarities(
    keypoints: np.ndarray, rows: np.ndarray, targets: np.ndarray, target_rows: np.ndarray, tolerances: np.ndarray
) -> np.ndarray:
    """Return the OKS of each pair of `keypoints[rows]` and `targets[target_rows]`."""
    similarities = np.empty(len(rows), np.float32)
    for pair in range(len(rows)):
        row = rows[pair]
        target = target_rows[pair]
        total = 0.0
        visible_count = 1e-7
        for point in range(targets.shape[1]):
            if targets[target, point, 2] != 0:
                dx = keypoints[row, point, 0] - targets[target, point, 0]
                dy = keypoints[row, point, 1] - targets[target, point, 1]
                error = (dx * dx + dy * dy) / tolerances[target, point]
                total += math.exp(-error) if error < 20 else 0.0
                visible_count += 1
        similarities[pair] = total / visible_count
    return similarities


@dataclass(frozen=True)
class KeypointProtocol(BoxProtocol):
    """Evaluation by object keypoint similarity (OKS). Ignored ground truth has no visible keypoint."""

    scores_boxes: ClassVar[bool] = False
    sigmas: tuple[float, ...]

    def _compute_tolerances(self, ground_truth: Detections) -> np.ndarray:
        areas = (ground_truth.boxes[:, 2:] - ground_truth.boxes[:, :2]).prod(axis=1) * _OKS_AREA_RATIO + 1e-7
        return 8 * np.outer(areas, np.square(self.sigmas))

    def find_overlaps(self, detections: Detections, ground_truth: Detections) -> SparseOverlaps:
        assert detections.keypoints is not None and ground_truth.keypoints is not None
        rows, target_rows = list_same_class_pairs(detections, ground_truth)
        tolerances = self._compute_tolerances(ground_truth)
        similarities = _compute_similarities(
            detections.keypoints, rows, ground_truth.keypoints, target_rows, tolerances
        )
        targets = target_rows - ground_truth.offsets[detections.get_image_indices()[rows]]
        return SparseOverlaps.from_pairs(rows, targets, similarities, row_count=len(detections), min_iou=self.min_iou)

    def _find_ignored_overlaps(self, detections: Detections, ignored: Detections) -> SparseOverlaps:
        """Without visible keypoints, OKS uses the distance to the box enlarged by its own size on each side."""
        assert detections.keypoints is not None
        rows, target_rows = list_same_class_pairs(detections, ignored)
        points = detections.keypoints[rows, :, :2]
        low, high = np.split(ignored.boxes[target_rows, None], 2, axis=2)
        squared_distances = np.square(points - points.clip(2 * low - high, 2 * high - low)).sum(axis=2)
        tolerances = self._compute_tolerances(ignored)[target_rows]
        similarities = np.exp(-squared_distances / tolerances).mean(axis=1).astype(np.float32)
        targets = target_rows - ignored.offsets[detections.get_image_indices()[rows]]
        return SparseOverlaps.from_pairs(rows, targets, similarities, row_count=len(detections), min_iou=self.min_iou)

    def find_ignored(self, detections: Detections, ignored: Detections | None, matched_bits: np.ndarray) -> np.ndarray:
        if ignored is None:
            return super().find_ignored(detections, ignored, matched_bits)
        overlaps = self._find_ignored_overlaps(detections, ignored)
        detection_bits, _ = self.match_boxes(detections, ignored, overlaps, initial_bits=matched_bits)
        return detection_bits & ~matched_bits

    def to_arrays(self, candidates: Detections) -> dict[str, np.ndarray]:
        return {"sigmas": np.array([self.sigmas])}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(tuple(arrays["sigmas"][0].tolist()))
