"""The typed result of a constraint, and the base class of all results that are stored as JSON."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, computed_field, model_serializer

from yolo_postopt.objectives.outcome import Outcome
from yolo_postopt.recipe.origin import Level


class ResultModel(BaseModel):
    """An immutable result. A field's alias is its key in the stored file, where that differs from its name."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, as JSON values."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class ConstraintResult(ResultModel):
    """One constraint on one set of images.

    Attributes:
        class_name: None for all classes together.
        bound: The lower confidence bound. The constraint is met if this reaches `target`.
        upper_bound: The upper confidence bound, on images that test a finished recipe.
        value: The measured metric; None if there is nothing to measure it on.
        missing_image_count: About how many more images would certify the constraint, if `value` stays the same.
        missing_label_count: The number of the constraint's ground-truth boxes in those images.
    """

    metric: str
    class_name: str | None = Field(serialization_alias="class")
    level: Level
    target: float
    bound: float
    upper_bound: float | None = None
    outcome: Outcome
    value: float | None
    missing_image_count: int | None = Field(default=None, serialization_alias="more_images")
    missing_label_count: int | None = Field(default=None, serialization_alias="more_labels")

    @computed_field(alias="met")  # type: ignore[prop-decorator]
    @property
    def is_met(self) -> bool:
        return self.outcome is Outcome.MET

    @property
    def is_reached(self) -> bool:
        """Whether the measured value is at least the target, whatever the noise."""
        return self.value is not None and self.value >= self.target

    @model_serializer(mode="wrap")
    def _keep_class(self, serialize: Any, info: Any) -> dict[str, Any]:
        """Store the class of a constraint on all classes as null, although other fields that are None are omitted."""
        class_key = "class" if info.by_alias else "class_name"
        return {"metric": self.metric, class_key: None} | serialize(self)
