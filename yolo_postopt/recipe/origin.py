"""The recipe's key `origin`: what a study recorded, for `check` to test. Nothing in it changes a box."""

from typing import Annotated, Literal

from pydantic import Field

from yolo_postopt.recipe.reference_statistics import ReferenceStatistics
from yolo_postopt.structures.class_map import MAX_CLASS_NAMES
from yolo_postopt.utils.validation import Fraction, Name, Positive, StrictModel

Level = Literal["box", "image"]
_NonNegative = Annotated[float, Field(ge=0)]
_Measurement = tuple[float, _NonNegative]  # a value and its standard error
_Rate = tuple[Fraction, _NonNegative]  # a proportion and its effective sample size


class ClassExpectation(StrictModel):
    """The out-of-fold metrics of one class.

    Attributes:
        groups: The sample size of its recall if all labels in a group of images had the same outcome.
        recall: Its recall and the effective sample size.
        precision: Its precision and the effective sample size.
        f1_gain: Its gain in F1 over Ultralytics' NMS, and the standard error.
    """

    groups: Positive
    recall: _Rate
    precision: _Rate
    f1_gain: _Measurement


class Origin(StrictModel):
    """The record of the study that tuned a recipe. The keys from `objective` to `classes` are the study's options.

    Attributes:
        weights: The fingerprint of the model's weights.
        data: The fingerprint of the tuning split.
        certified: With a guarantee, the `compute_behavior_digest` of the recipe that it holds for.
        stock_conf: With constraints, the class table of thresholds that were solved for Ultralytics' NMS.
        expected: By metric, the out-of-fold value and its standard error.
        expected_classes: By class key, the out-of-fold metrics of the class.
        output: Label-free statistics of the recipe's output on the tuning images.
    """

    weights: Name | None = None
    data: Name | None = None
    images: Annotated[int, Field(ge=1)] | None = None
    verdict: str | None = None
    certified: Name | None = None
    objective: str | None = None
    beta: Positive | None = None
    miss_cost: Positive | dict[Name, Positive] | None = None
    false_alarm_cost: Positive | dict[Name, Positive] | None = None
    min_recall: Fraction | dict[Name, Fraction] | None = None
    min_precision: Fraction | dict[Name, Fraction] | None = None
    level: Level | None = None
    match_iou: Fraction | None = None
    classes: Annotated[tuple[int, ...], Field(max_length=MAX_CLASS_NAMES)] | None = None
    stock_conf: Annotated[tuple[Fraction, ...], Field(min_length=1, max_length=MAX_CLASS_NAMES + 1)] | None = None
    expected: dict[str, _Measurement] = Field(default_factory=dict)
    expected_classes: dict[Name, ClassExpectation] = Field(default_factory=dict)
    output: ReferenceStatistics | None = None

    @property
    def has_guarantee(self) -> bool:
        """Whether the study had constraints, and met them."""
        return bool(self.min_recall or self.min_precision) and self.verdict != "infeasible"
