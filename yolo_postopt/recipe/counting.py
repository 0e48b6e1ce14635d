"""How a recipe's study counted hits and errors. `val`, `check`, `compare` and `inspect` all count in that way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from yolo_postopt.recipe.origin import Origin
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.utils.errors import PostoptError

DEFAULT_MATCH_IOU = 0.5
_OBJECTIVE_KEYS = {"objective", "beta", "miss_cost", "false_alarm_cost", "min_recall", "min_precision", "level"}


@dataclass(frozen=True, kw_only=True)
class CountingRules:
    """The options of a study that determine what is counted.

    Attributes:
        match_iou: The overlap with a label that makes a box correct.
        classes: The classes whose boxes and labels count; None for all. Those of a study are ids.
        single_cls: Whether those classes count as one.
        objective_options: The objective with its options, the constraints and `level`.
    """

    match_iou: float = DEFAULT_MATCH_IOU
    classes: Any = None
    single_cls: bool = False
    objective_options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_recipes(cls, recipes: Sequence[RecipeConfig], match_iou: float | None = None, classes: Any = None) -> Self:
        """Return the rules that the tuned `recipes` share. `match_iou` and `classes` override theirs, unless None.

        Recipes with different objectives have no `objective_options`.

        Raises:
            PostoptError: If the recipes differ in a rule that the caller has not set.
        """
        origins = [recipe.origin for recipe in recipes if recipe.origin] or [Origin()]
        if match_iou is None:
            match_iou = _get_shared_value("match_iou", [origin.match_iou or DEFAULT_MATCH_IOU for origin in origins])
        if classes is None:
            classes = _get_shared_value("classes", [origin.classes and list(origin.classes) for origin in origins])
        first, *others = (origin.model_dump(include=_OBJECTIVE_KEYS, exclude_none=True) for origin in origins)
        return cls(
            match_iou=match_iou,
            classes=classes,
            single_cls=any(recipe.input_config.single_cls for recipe in recipes),
            objective_options=first if all(other == first for other in others) else {},
        )

    def to_arguments(self) -> dict[str, Any]:
        """Return the arguments of Ultralytics that select and merge the classes."""
        arguments = {}
        if self.classes is not None:
            arguments["classes"] = self.classes
        if self.single_cls:
            arguments["single_cls"] = True
        return arguments


def _get_shared_value(name: str, values: Sequence[Any]) -> Any:
    """Return the value that all recipes have for the option `name`, or raise `PostoptError` if they differ."""
    for value in values:
        if value != values[0]:
            raise PostoptError(
                f"the recipes were tuned with {name}={values[0]} and {name}={value}; pass {name}= to count them alike"
            )
    return values[0]
