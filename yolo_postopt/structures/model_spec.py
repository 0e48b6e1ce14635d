"""Descriptions of a detector: its input, its output, and the defaults of the program that runs it."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

TASKS = ("detect", "segment", "pose", "obb")
# Ultralytics' defaults.
DEFAULT_MIN_SCORE = 0.001  # `conf` in val: the end of the precision-recall curve
DEFAULT_CONF = 0.25  # `conf` in predict
DEFAULT_IOU = 0.7  # `iou` in val
DEFAULT_MAX_DET = 300  # `max_det` in val
NO_MIN_SCORE = -1.0  # a threshold that a score of 0 passes too
PROTOTYPE_STRIDE = 4  # input pixels per pixel of a segment model's mask prototypes
_MASK_COEFFICIENT_COUNT = 32


@dataclass(frozen=True)
class ModelSpec:
    """A detector's classes, and the defaults that apply where a recipe specifies nothing.

    Attributes:
        names: The class names in the order of their ids, or None if only ids are known.
        min_score: The score up to which candidates are dropped.
        max_det: The maximum number of detections per image.
        predict_iou: The IoU threshold of NMS in Ultralytics' predict.
        clips_boxes: Whether final detections are clipped to the image.
    """

    names: tuple[str, ...] | None = None
    _: KW_ONLY
    min_score: float = DEFAULT_MIN_SCORE
    max_det: int = DEFAULT_MAX_DET
    predict_iou: float = DEFAULT_IOU
    clips_boxes: bool = True


@dataclass(frozen=True)
class InputSpec:
    """A network's input.

    Attributes:
        imgsz: Height and width.
        stride: The number that both must be a multiple of.
        is_fixed: Whether the network accepts no other size, as with a fixed-shape export.
        resize_mode: `letterbox` keeps the aspect ratio and pads; `stretch` fills the input.
        canvas: The height and width that every image is first padded to, if its view is computed from that.
    """

    imgsz: tuple[int, int]
    _: KW_ONLY
    stride: int = 32
    is_fixed: bool = False
    resize_mode: Literal["letterbox", "stretch"] = "letterbox"
    canvas: tuple[int, int] | None = None


class SizeFrame(NamedTuple):
    """The coordinate frame in which the sizes of boxes are measured.

    Attributes:
        height: The height of the input in which a box is measured, in pixels.
        width: The width of that input.
        reference: The recipe's `input.size_reference`: the length in pixels that counts as a size of 1. With 0, sizes
            are fractions of the original image's sides, which an export does not know.
    """

    height: int = 0
    width: int = 0
    reference: int = 0


IMAGE_FRAME = SizeFrame()


@dataclass(frozen=True)
class OutputSpec:
    """The layout of a network's output for one image.

    Raw output is `(4 + class_count + extra_count, anchor_count)` with `xywh` boxes. NMS-free output is
    `(box_count, 6 + extra_count)`: box, score and class id.

    Attributes:
        is_normalized: Whether NMS-free boxes are `xywh` as fractions of the input (RT-DETR), not `xyxy` in pixels.
        flip_idx: The permutation of the keypoints under a flip.
        class_id_map: For an ensemble member, each class's id in the main model, or -1.
    """

    class_count: int
    _: KW_ONLY
    task: str = "detect"
    is_nms_free: bool = False
    is_normalized: bool = False
    keypoint_shape: tuple[int, ...] | None = None
    flip_idx: tuple[int, ...] | None = None
    class_id_map: tuple[int, ...] | None = None

    @property
    def extra_count(self) -> int:
        """The number of mask coefficients, keypoint coordinates or angles per box."""
        counts = {"segment": _MASK_COEFFICIENT_COUNT, "obb": 1, "pose": math.prod(self.keypoint_shape or (0,))}
        return counts.get(self.task, 0)

    @property
    def anchor_axis(self) -> int:
        """The axis of a batch's output that has the anchors, or the boxes of NMS-free output."""
        return 1 if self.is_nms_free else 2

    def infer_layout(self, output_shape: Sequence[int]) -> "OutputSpec":
        """Return the specification that matches one image's output of this shape."""
        if output_shape[1] == 6 + self.extra_count:
            return replace(self, is_nms_free=True)
        return replace(self, is_nms_free=False, class_count=output_shape[0] - 4 - self.extra_count)

    def get_extras(self, output: np.ndarray, anchors: np.ndarray) -> np.ndarray:
        """Return the `(len(anchors), extra_count)` extra values of these anchors."""
        return output[anchors, 6:] if self.is_nms_free else output[4 + self.class_count :, anchors].T
