"""The `vote` step."""

from typing import Annotated, Any, ClassVar, Literal

import numpy as np

from yolo_postopt.ops.boxes import apply_voting, replace_scores
from yolo_postopt.steps.base import LOW_CONFIDENCE_SCORE, CompileContext, Iou, Range, Step
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.model_spec import DEFAULT_IOU
from yolo_postopt.utils.validation import CaseInsensitive, Fraction


class Vote(Step):
    """Box voting. `score: source_mean` also lowers the score of a box that few views detect."""

    name = "vote"
    summary = "Move each box to the score-weighted mean of the candidates that overlap it by more than iou."
    search_order = 50
    search_spaces: ClassVar = {
        "vote": {
            "iou": Range(0.55, 0.9, 0.025, initial=0.775),
            "score": ("source_mean", "keep"),
            "floor": (LOW_CONFIDENCE_SCORE,),
        }
    }
    initial_values: ClassVar = {"nms.iou": 0.75}  # after a looser NMS, it would make the duplicates coincide
    is_top_down = True
    moves_boxes = True
    reads_candidates = True

    iou: Iou = DEFAULT_IOU
    score: Annotated[Literal["keep", "source_mean"], CaseInsensitive] = "keep"
    floor: Fraction = 0.0

    @classmethod
    def get_fixed_parameters(cls, view_count: int) -> dict[str, Any]:
        # With several views, low-confidence boxes must also lose score where few views agree.
        return {"score": "keep"} if view_count == 1 else {"floor": 0.0}

    def compile(self, context: CompileContext) -> tuple[np.ndarray, np.ndarray]:
        return context.view_weights, super().compile(context)

    def apply(
        self, detections: Detections, candidates: Candidates, compiled: tuple[np.ndarray, np.ndarray]
    ) -> Detections:
        view_weights, iou_thresholds = compiled
        moved, view_agreement = apply_voting(
            detections, iou_thresholds, voters=candidates.detections, view_weights=view_weights, min_score=self.floor
        )
        if self.score == "keep":
            return moved
        return replace_scores(moved, moved.scores * view_agreement)
