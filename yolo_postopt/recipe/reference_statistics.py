"""Label-free statistics of a recipe's output on its tuning images, which `check` compares new images with."""

from typing import Annotated

from pydantic import Field

from yolo_postopt.structures.class_map import MAX_CLASS_NAMES
from yolo_postopt.utils.validation import Name, StrictModel

_MAX_MAGNITUDE = 1e9  # keeps the squares of the test finite
# The mean of a per-image value, its standard deviation, and the effective number of independent images.
Moments = tuple[
    Annotated[float, Field(ge=-_MAX_MAGNITUDE, le=_MAX_MAGNITUDE)],
    Annotated[float, Field(ge=0, le=_MAX_MAGNITUDE)],
    Annotated[int, Field(ge=1, le=int(_MAX_MAGNITUDE))],
]


class ReferenceStatistics(StrictModel):
    """The moments of per-image metrics on the tuning images. A metric that `check` does not know is ignored.

    Attributes:
        images: The number of images.
        overall: The moments by metric.
        classes: The moments by class key and metric.
    """

    images: Annotated[int, Field(ge=1)]
    overall: dict[str, Moments]
    classes: Annotated[dict[Name, dict[str, Moments]], Field(max_length=MAX_CLASS_NAMES)] = Field(default_factory=dict)
