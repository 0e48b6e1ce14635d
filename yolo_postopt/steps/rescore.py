"""The `rescore` step. `study/estimators/rescore.py` fits it."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from yolo_postopt.ops.rescoring import FEATURES, RANGE_NAMES, RescoringModel, apply_rescoring_model
from yolo_postopt.steps.base import CompileContext, Step
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.class_map import build_class_table
from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.validation import Name

Coefficient = Annotated[float, Field(ge=-1e6, le=1e6)]
Coefficients = dict[Literal[FEATURES], Coefficient]  # type: ignore[valid-type]
SizeRanges = dict[Literal[RANGE_NAMES], tuple[Coefficient, Coefficient]]  # type: ignore[valid-type]


def _list_coefficients(by_feature: Mapping[Any, float]) -> np.ndarray:
    return np.array([by_feature.get(feature, 0.0) for feature in FEATURES])


def _list_ranges(by_name: Mapping[Any, tuple[float, float]]) -> list[tuple[float, float]]:
    return [by_name.get(name, (-np.inf, np.inf)) for name in RANGE_NAMES]


class Rescore(Step):
    """A logistic model over per-box features. `class_coefficients` are added to `coefficients`."""

    name = "rescore"
    summary = "Replace each score with the fitted probability that the box is a true positive. Do not edit."
    search_order = 60
    search_spaces: ClassVar = {"rescore": {"max_lift": (10.0,)}}
    is_default = False  # `refine` gains more, and this step before it adds nothing
    reads_candidates = True
    fitted_fields = ("coefficients", "class_coefficients", "size_ranges")

    coefficients: Coefficients = Field(default={"score": 1.0})
    class_coefficients: dict[Name, Coefficients] = Field(default_factory=dict)
    size_ranges: dict[Name, SizeRanges] = Field(default_factory=dict, repr=False)
    max_lift: Annotated[float, Field(ge=1, le=1e9)] = 1e9

    @property
    def needs_image_size(self) -> bool:
        return True

    def get_min_input_score(self, min_output_score: float) -> float:
        return min_output_score / self.max_lift * 0.999  # a margin for rounding

    def compile(self, context: CompileContext) -> RescoringModel:
        shared = _list_coefficients(self.coefficients)
        per_class = {
            context.class_map.get_id(key): shared + _list_coefficients(coefficients)
            for key, coefficients in self.class_coefficients.items()
        }
        size_ranges = {key: _list_ranges(ranges) for key, ranges in self.size_ranges.items()}
        return RescoringModel(
            view_weights=context.view_weights,
            coefficients=build_class_table(per_class, shared, np.float64),
            size_ranges=context.class_map.build_table(size_ranges, _list_ranges({})) if size_ranges else None,
            size_frame=context.size_frame,
            max_lift=self.max_lift,
        )

    def apply(self, detections: Detections, candidates: Candidates, compiled: RescoringModel) -> Detections:
        return apply_rescoring_model(detections, candidates, compiled)
