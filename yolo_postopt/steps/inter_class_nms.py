"""The `inter_class_nms` step."""

from typing import Annotated, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from yolo_postopt.ops.boxes import apply_inter_class_nms
from yolo_postopt.steps.base import LOW_CONFIDENCE_SCORE, CompileContext, Iou, Range, Step
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.class_map import ClassNames
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.model_spec import DEFAULT_IOU
from yolo_postopt.utils.validation import Fraction


class CompiledInterClassNms(NamedTuple):
    """The step's parameters with class ids in place of class names."""

    iou_thresholds: np.ndarray
    class_groups: list[list[int]] | None
    priority: list[int] | None


class InterClassNms(Step):
    """NMS between boxes of different classes."""

    name = "inter_class_nms"
    summary = "Where boxes of two classes overlap by more than iou, remove the lower one, or scale it by demote."
    search_order = 70
    search_spaces: ClassVar = {
        "inter-class": {
            "iou": Range(0.5, 0.95, 0.05, initial=0.8),
            "demote": (0.6, 0.3, 0.0),
            "winner_floor": (LOW_CONFIDENCE_SCORE,),
        }
    }
    is_pairwise = True
    needs_multiple_classes = True

    iou: Iou = DEFAULT_IOU
    groups: Annotated[tuple[ClassNames, ...], Field(max_length=100)] | None = None
    priority: ClassNames | None = None
    priority_floor: Fraction = 0.25
    demote: Fraction = 0.0
    winner_floor: Fraction = 0.0

    def get_min_input_score(self, min_output_score: float) -> float:
        return 0.0 if self.priority else min_output_score

    def compile(self, context: CompileContext) -> CompiledInterClassNms:
        get_id = context.class_map.get_id
        class_groups = None if self.groups is None else [list(map(get_id, group)) for group in self.groups]
        priority = list(map(get_id, self.priority)) if self.priority else None
        return CompiledInterClassNms(super().compile(context), class_groups, priority)

    def apply(self, detections: Detections, candidates: Candidates, compiled: CompiledInterClassNms) -> Detections:
        return apply_inter_class_nms(
            detections,
            compiled.iou_thresholds,
            class_groups=compiled.class_groups,
            priority=compiled.priority,
            priority_min_score=self.priority_floor,
            demotion_factor=self.demote,
            suppressor_min_score=self.winner_floor,
        )
