"""The `nms` step."""

from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from yolo_postopt.ops.boxes import apply_nms
from yolo_postopt.steps.base import CompileContext, Range, Step, validate_iou
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.model_spec import DEFAULT_IOU
from yolo_postopt.utils.validation import CaseInsensitive

_CLASS_OFFSET = 7680  # in pixels: Ultralytics shifts each box by its class id times this


def _validate_iou_or_auto(value: Any) -> Any:
    return "auto" if str(value).lower() == "auto" else validate_iou(value)


def _round_as_ultralytics(boxes: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return `boxes` with the rounding error of Ultralytics' float32 offset between classes.

    That error decides overlaps close to the threshold.
    """
    shifted_columns = (1, 1, 1, 1) if boxes.shape[1] == 4 else (1, 1, 0, 0, 0)
    offsets = np.outer(classes * _CLASS_OFFSET, shifted_columns).astype(np.float32)
    return (boxes + offsets) - offsets


class Nms(Step):
    """Greedy NMS. With `stock`, it is Ultralytics' NMS: Fast-NMS for oriented boxes, none for NMS-free output."""

    name = "nms"
    summary = "Remove a box if a higher-scoring box of its class overlaps it by more than iou."
    search_order = 10
    search_spaces: ClassVar = {"nms": {"iou": Range(0.3, 0.95, 0.025, initial=0.75), "overlap": ("iou", "ios")}}
    is_suppressor = True
    is_pairwise = True
    is_top_down = True

    iou: Annotated[
        float | dict[str, float] | Literal["auto"],
        PlainValidator(_validate_iou_or_auto),
        PlainSerializer(lambda value: value),
    ] = DEFAULT_IOU
    overlap: Annotated[Literal["iou", "ios"], CaseInsensitive] = "iou"
    agnostic: bool = False
    stock: bool = False

    @property
    def is_ultralytics_nms(self) -> bool:
        return self.stock

    def override_iou(self, iou: float, is_nms_free: bool) -> Self:
        return self.replace(iou=iou, stock=False) if is_nms_free else self.replace(iou=iou)

    def compile(self, context: CompileContext) -> np.ndarray:
        if self.iou == "auto":
            return np.array([context.default_iou], np.float32)
        return super().compile(context)

    def apply(self, detections: Detections, candidates: Candidates, compiled: np.ndarray) -> Detections:
        if self.stock and candidates.nms_free_views and candidates.view_count == 1:
            return detections
        if not (self.stock and "input_boxes" in detections.fields):
            return self._suppress(detections, compiled)
        offset_classes = np.zeros_like(detections.classes) if self.agnostic else detections.classes
        boxes = _round_as_ultralytics(detections.input_boxes, offset_classes)
        rounded = Detections(detections.offsets, boxes=boxes, classes=detections.classes, row=np.arange(len(boxes)))
        kept = self._suppress(rounded, compiled)
        return detections.take(kept.row, kept.offsets)

    def _suppress(self, detections: Detections, iou_thresholds: np.ndarray) -> Detections:
        use_fast_nms = self.stock and detections.is_rotated
        return apply_nms(
            detections, iou_thresholds, overlap=self.overlap, agnostic=self.agnostic, use_fast_nms=use_fast_nms
        )
