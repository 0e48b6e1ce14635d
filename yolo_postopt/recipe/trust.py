"""The recipe's key `trust`: which boxes the labels of its study cover."""

from typing import Annotated

import numpy as np
from pydantic import Field

from yolo_postopt.ops.trust import AXES, KNOT_COUNT, KNOT_STEP, MIN_KNOT, TrustTables
from yolo_postopt.structures.class_map import MAX_CLASS_NAMES, ClassMap
from yolo_postopt.structures.model_spec import SizeFrame
from yolo_postopt.utils.validation import Fraction, Name, StrictModel

KNOTS = MIN_KNOT + KNOT_STEP * np.arange(KNOT_COUNT)
_ClassFractions = Annotated[dict[Name, Fraction], Field(max_length=MAX_CLASS_NAMES + 1)]


class Curve(StrictModel):
    """A piecewise linear function with `values` at `start` and then at intervals of `KNOT_STEP`. It is 0 elsewhere."""

    start: Annotated[float, Field(ge=KNOTS[0], le=KNOTS[-1])]
    values: Annotated[tuple[Fraction, ...], Field(min_length=1, max_length=KNOT_COUNT)]

    def sample(self) -> np.ndarray:
        """Return the value at each of `KNOTS`."""
        positions = self.start + KNOT_STEP * np.arange(len(self.values))
        return np.interp(KNOTS, positions, self.values, left=0, right=0)


class Trust(StrictModel):
    """How well the study's labels cover a box, from 0 to 1. `box_size`, `mean_size` and `crowding` are the axes.

    Attributes:
        classes: By class key, the trust of each class that has less than 1.
        thresholds: By class key, the confidence thresholds that the study solved.
    """

    box_size: Curve
    mean_size: Curve
    crowding: Curve
    classes: _ClassFractions = Field(default_factory=dict)
    thresholds: _ClassFractions = Field(default_factory=dict)

    def compile(self, class_map: ClassMap, default_threshold: float, size_frame: SizeFrame) -> TrustTables:
        """Return the curves and class tables as the arrays that a plan holds."""
        return TrustTables(
            curves=np.array([getattr(self, axis).sample() for axis in AXES], np.float32),
            classes=class_map.build_table(self.classes, 1.0),
            default_threshold=default_threshold,
            tuned_thresholds=class_map.build_table(self.thresholds, default_threshold) if self.thresholds else None,
            size_frame=size_frame,
        )
