"""pycocotools' evaluation of boxes."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from yolo_postopt.evaluation.protocols.overlaps import IOU_THRESHOLDS, SparseOverlaps, find_box_overlaps
from yolo_postopt.evaluation.protocols.tasks import EXCLUDED_FROM_AP, MATCH_LEVEL, BoxProtocol
from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.jit import inline_helper, kernel, max2, min2

_MAX_DETECTIONS = 100  # AP counts only this many boxes of each class in an image
_PREFILTER_RATIO = 0.9  # a margin for the rounding of float32 boxes
_Box = tuple[float, float, float, float]
_ExactBoxes = tuple[np.ndarray, np.ndarray, np.ndarray]  # float32 `xyxy`, each one's row in the file, the file's `xywh`


def convert_to_xyxy(xywh: np.ndarray) -> np.ndarray:
    """Convert COCO's float64 `[x, y, width, height]` to float32 `xyxy`."""
    boxes = xywh.astype(np.float32)
    for axis in range(2):
        boxes[:, 2 + axis] = xywh[:, axis] + xywh[:, 2 + axis]
    return boxes


def _pack_boxes(detections: Detections, file_boxes: np.ndarray) -> _ExactBoxes:
    return detections.boxes, detections.protocol_row, file_boxes


@inline_helper
def _get_exact_box(exact_boxes: _ExactBoxes, row: int) -> _Box:
    """Return the float64 `xywh` of a box: the file's own numbers, unless a step has moved the box."""
    boxes, file_rows, xywh = exact_boxes
    file_row = file_rows[row]
    x, y, width, height = xywh[file_row, 0], xywh[file_row, 1], xywh[file_row, 2], xywh[file_row, 3]
    x1, y1, x2, y2 = boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3]
    if (x1, y1, x2, y2) == (np.float32(x), np.float32(y), np.float32(x + width), np.float32(y + height)):
        return x, y, width, height
    return np.float64(x1), np.float64(y1), np.float64(x2) - x1, np.float64(y2) - y1


@inline_helper
def _compute_exact_iou(box: _Box, target: _Box, is_crowd: bool) -> float:
    """Return the IoU, or for a crowd the fraction of `box` inside it, in pycocotools' order of operations."""
    width = min2(box[0] + box[2], target[0] + target[2]) - max2(box[0], target[0])
    height = min2(box[1] + box[3], target[1] + target[3]) - max2(box[1], target[1])
    if width <= 0 or height <= 0:
        return 0.0
    intersection = width * height
    area = box[2] * box[3]
    return intersection / (area if is_crowd else area + target[2] * target[3] - intersection)


@kernel
def _list_exact_boxes(exact_boxes: _ExactBoxes) -> np.ndarray:
    result = np.empty((len(exact_boxes[0]), 4))
    for row in range(len(result)):
        result[row, 0], result[row, 1], result[row, 2], result[row, 3] = _get_exact_box(exact_boxes, row)
    return result


@kernel
def _compute_exact_ious(
    boxes: _ExactBoxes,
    offsets: np.ndarray,
    targets: _ExactBoxes,
    target_offsets: np.ndarray,
    entry_offsets: np.ndarray,
    entry_targets: np.ndarray,
) -> np.ndarray:
    ious = np.empty(len(entry_targets))
    for image in range(len(offsets) - 1):
        for row in range(offsets[image], offsets[image + 1]):
            for entry in range(entry_offsets[row], entry_offsets[row + 1]):
                target = _get_exact_box(targets, target_offsets[image] + entry_targets[entry])
                ious[entry] = _compute_exact_iou(_get_exact_box(boxes, row), target, False)
    return ious


@kernel
def _mark_crowded(
    boxes: _ExactBoxes,
    classes: np.ndarray,
    offsets: np.ndarray,
    crowds: _ExactBoxes,
    crowd_classes: np.ndarray,
    crowd_offsets: np.ndarray,
    iou_thresholds: np.ndarray,
    bits: np.ndarray,
) -> None:
    """Set the bit of each of `iou_thresholds` that the fraction of a box in a crowd of its class reaches."""
    for image in range(len(offsets) - 1):
        for crowd in range(crowd_offsets[image], crowd_offsets[image + 1]):
            for row in range(offsets[image], offsets[image + 1]):
                if classes[row] == crowd_classes[crowd]:
                    fraction = _compute_exact_iou(_get_exact_box(boxes, row), _get_exact_box(crowds, crowd), True)
                    for level in range(len(iou_thresholds)):
                        if fraction >= iou_thresholds[level]:
                            bits[row] |= 1 << level


@kernel
def _mark_excess(classes: np.ndarray, offsets: np.ndarray, counts: np.ndarray, bits: np.ndarray) -> None:
    """Set `EXCLUDED_FROM_AP` beyond the first `_MAX_DETECTIONS` of an image's class. `counts` has a zero per class."""
    for image in range(len(offsets) - 1):
        for row in range(offsets[image], offsets[image + 1]):
            counts[classes[row]] += 1
            if counts[classes[row]] > _MAX_DETECTIONS:
                bits[row] |= EXCLUDED_FROM_AP
        for row in range(offsets[image], offsets[image + 1]):
            counts[classes[row]] = 0


@dataclass(frozen=True)
class CocoProtocol(BoxProtocol):
    """pycocotools' evaluation by the IoU of boxes, in which ignored ground truth is a crowd region.

    An overlap that lies on a threshold is decided in float64, so this keeps the files' own `xywh` boxes. The field
    `protocol_row` indexes `result_boxes` for a detection, and `ground_truth_boxes` for the ground truth.
    """

    formula: ClassVar[str] = "pycocotools"
    result_boxes: np.ndarray
    ground_truth_boxes: np.ndarray

    def get_exact_boxes(self, detections: Detections) -> np.ndarray:
        """Return float64 `xywh`, with the file's own numbers for every box that no step has moved."""
        return _list_exact_boxes(_pack_boxes(detections, self.result_boxes))

    def find_overlaps(self, detections: Detections, ground_truth: Detections) -> SparseOverlaps:
        pairs = find_box_overlaps(detections, ground_truth, _PREFILTER_RATIO * self.min_iou)
        ious = _compute_exact_ious(
            boxes=_pack_boxes(detections, self.result_boxes),
            offsets=detections.offsets,
            targets=_pack_boxes(ground_truth, self.ground_truth_boxes),
            target_offsets=ground_truth.offsets,
            entry_offsets=pairs.offsets,
            entry_targets=pairs.targets,
        )
        return SparseOverlaps(pairs.offsets, pairs.targets, ious).filter_by_iou(self.min_iou)

    def find_ignored(self, detections: Detections, ignored: Detections | None, matched_bits: np.ndarray) -> np.ndarray:
        bits = np.zeros(len(detections), np.uint16)
        if ignored is not None:
            _mark_crowded(
                boxes=_pack_boxes(detections, self.result_boxes),
                classes=detections.classes,
                offsets=detections.offsets,
                crowds=_pack_boxes(ignored, self.ground_truth_boxes),
                crowd_classes=ignored.classes,
                crowd_offsets=ignored.offsets,
                iou_thresholds=np.insert(IOU_THRESHOLDS, MATCH_LEVEL, self.match_iou),
                bits=bits,
            )
            bits &= ~matched_bits
        class_counts = np.zeros(detections.classes.max(initial=0) + 1, np.int64)
        _mark_excess(detections.classes, detections.offsets, class_counts, bits)
        return bits
