"""The `diou_nms` step."""

from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from yolo_postopt.ops.boxes import apply_nms
from yolo_postopt.steps.base import Iou, Range, Step
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.model_spec import DEFAULT_IOU
from yolo_postopt.utils.validation import CaseInsensitive, Positive


class DiouNms(Step):
    """NMS on the IoU minus a penalty for the distance between the centers."""

    name = "diou_nms"
    summary = "NMS that keeps an overlapping box if its center is far from that of the higher-scoring box."
    search_order = 30
    search_spaces: ClassVar = {"diou-nms": {"iou": Range(0.3, 0.9, 0.025, initial=0.75)}}
    is_suppressor = True
    is_pairwise = True
    is_top_down = True

    iou: Iou = DEFAULT_IOU
    alpha: Annotated[float, Field(ge=0)] = 1.0
    power: Positive = 2.0
    norm: Annotated[Literal["enclosing", "kept"], CaseInsensitive] = "enclosing"
    agnostic: bool = False

    def apply(self, detections: Detections, candidates: Candidates, compiled: np.ndarray) -> Detections:
        return apply_nms(
            detections, compiled, alpha=self.alpha, power=self.power, norm=self.norm, agnostic=self.agnostic
        )
