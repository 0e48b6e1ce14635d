"""Label-free statistics of a recipe's output on its tuning images, which `check` compares new images with."""

from typing import Annotated

from pydantic import Field

from yolo_postopt.structures.class_map import MAX_CLASS_NAMES
from yolo_postopt.utils.validation import Name, StrictModel

_MAX_MAGNITUDE = 1e9  # keeps the squares of the test finite
# Of a per-image value: its mean, its standard deviation, and the effective number of independent images.
Moments = tuple[
    Annotated[float, Field(ge=-_MAX_MAGNITUDE, le=_MAX_MAGNITUDE)],
    Annotated[float, Field(ge=0, le=_MAX_MAGNITUDE)],
    Annotated[int, Field(ge=1, le=int(_MAX_MAGNITUDE))],
]


class ReferenceStatistics(StrictModel):
    """`overall` is by metric, and `classes` by class key and metric. A metric that `check` does not know is ignored."""

    images: Annotated[int, Field(ge=1)]
    overall: dict[str, Moments]
    classes: Annotated[dict[Name, dict[str, Moments]], Field(max_length=MAX_CLASS_NAMES)] = Field(default_factory=dict)
