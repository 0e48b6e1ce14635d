"""The `soft_nms` step."""

from typing import Annotated, ClassVar, Literal, Self

import numpy as np

from yolo_postopt.ops.boxes import DEFAULT_SOFT_NMS_IOU, apply_soft_nms
from yolo_postopt.steps.base import Iou, Range, Step
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.validation import CaseInsensitive, Fraction, Positive


class SoftNms(Step):
    """Soft-NMS with Gaussian or linear decay."""

    name = "soft_nms"
    summary = "Lower the score of a box that overlaps a higher-scoring box of its class."
    search_order = 20
    search_spaces: ClassVar = {
        "soft-nms": {"sigma": Range(0.05, 0.8, 0.05)},
        "soft-nms-linear": {"decay": ("linear",), "iou": Range(0.2, 0.8, 0.05)},
    }
    is_suppressor = True
    is_pairwise = True
    is_top_down = True
    is_sequential = True

    decay: Annotated[Literal["gaussian", "linear"], CaseInsensitive] = "gaussian"
    sigma: Positive = 0.5
    iou: Iou = DEFAULT_SOFT_NMS_IOU
    floor: Fraction = 0.001
    agnostic: bool = False

    def override_iou(self, iou: float, is_nms_free: bool) -> Self:
        if self.decay == "gaussian":
            raise PostoptError("iou= has no effect on Gaussian Soft-NMS; set its sigma in a recipe file")
        return self.replace(iou=iou)

    def apply(self, detections: Detections, candidates: Candidates, compiled: np.ndarray) -> Detections:
        return apply_soft_nms(
            detections, compiled, decay=self.decay, sigma=self.sigma, min_score=self.floor, agnostic=self.agnostic
        )
