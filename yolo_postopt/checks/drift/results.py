"""The typed result of `check` without labels. An alias is a field's key in `check.json`."""

from pydantic import Field, InstanceOf

from yolo_postopt.checks.findings import Finding
from yolo_postopt.checks.results import CheckResult
from yolo_postopt.objectives.results import ResultModel


class DriftStatistic(ResultModel):
    """One statistic's mean on the tuning images, `reference`, and on the new images, `value`.

    `class_name` is None for all classes together.
    """

    metric: str
    class_name: str | None = Field(serialization_alias="class")
    reference: float
    value: float
    passed: bool


class ImageToLabel(ResultModel):
    """An image whose labels would be informative. `frame` counts from 1, and is None for an image file."""

    file: str
    frame: int | None
    reason: InstanceOf[Finding] = Field(exclude=True)


class DriftResult(CheckResult):
    """The test of new images against a recipe's `origin.output`."""

    statistics: list[DriftStatistic]
    images_to_label: list[ImageToLabel]
