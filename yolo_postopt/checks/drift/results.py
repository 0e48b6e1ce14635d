"""The typed result of `check` without labels. An alias is a field's key in `check.json`."""

from pydantic import Field

from yolo_postopt.study.results import CheckResult, ResultModel


class DriftStatistic(ResultModel):
    """One comparison with the reference. `class_name` is None for all classes together."""

    metric: str
    class_name: str | None = Field(serialization_alias="class")
    reference: float
    value: float
    passed: bool


class ImageToLabel(ResultModel):
    """`frame` counts from 1, as Ultralytics does, and is None for an image file."""

    file: str
    frame: int | None
    reason: str


class DriftResult(CheckResult):
    """New images against a recipe's `origin.output`."""

    statistics: list[DriftStatistic]
    images_to_label: list[ImageToLabel]
