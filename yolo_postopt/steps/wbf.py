"""The `wbf` step."""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from yolo_postopt.ops.boxes import DEFAULT_WBF_IOU, FusedScore, apply_wbf
from yolo_postopt.steps.base import CompileContext, Iou, Range, Step
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.validation import CaseInsensitive, Fraction


class Wbf(Step):
    """Weighted boxes fusion. `weights` replaces the weights of the recipe's views."""

    name = "wbf"
    summary = "Merge the boxes of a class that overlap by more than iou into their weighted mean."
    search_order = 40
    search_spaces: ClassVar = {"wbf": {"iou": Range(0.4, 0.85, 0.025, initial=0.7)}}
    is_suppressor = True
    is_pairwise = True
    is_sequential = True
    moves_boxes = True

    iou: Iou = DEFAULT_WBF_IOU
    floor: Fraction = 0.0
    score: Annotated[FusedScore, CaseInsensitive] = "source_mean"
    weights: tuple[Annotated[float, Field(ge=0)], ...] | None = None
    agnostic: bool = False

    def compile(self, context: CompileContext) -> tuple[np.ndarray, np.ndarray]:
        view_weights = context.view_weights
        if self.weights is not None:
            if len(self.weights) != len(view_weights) or not any(self.weights):
                raise PostoptError(
                    f"wbf needs {len(view_weights)} weights, one per view and not all 0, got {list(self.weights)}"
                )
            view_weights = np.array(self.weights, np.float64)
        return view_weights, super().compile(context)

    def apply(
        self, detections: Detections, candidates: Candidates, compiled: tuple[np.ndarray, np.ndarray]
    ) -> Detections:
        view_weights, iou_thresholds = compiled
        return apply_wbf(
            detections,
            iou_thresholds,
            view_weights=view_weights,
            min_score=self.floor,
            formula=self.score,
            agnostic=self.agnostic,
        )
