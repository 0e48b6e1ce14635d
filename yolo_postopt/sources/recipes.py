"""One model on a labeled split, captured for finished recipes."""

from collections.abc import Mapping, Sequence
from typing import Any

from yolo_postopt.checks.comparison import CapturedRecipe, merge_views
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.integrations.ultralytics.arguments import resolve_arguments
from yolo_postopt.sources.model import ModelSource
from yolo_postopt.structures.model_spec import DEFAULT_MIN_SCORE
from yolo_postopt.study.config import ObjectiveOptions, SplitOptions, TuningConfig
from yolo_postopt.utils.errors import PostoptError


class RecipeCaptureSource(ModelSource):
    """`recipes` share the model's forward passes, so they must agree on its arguments."""

    def __init__(
        self,
        model: Any,
        data: object,
        recipes: Sequence[Recipe],
        options: SplitOptions,
        objective: ObjectiveOptions,
        arguments: Mapping[str, Any],
    ) -> None:
        config = TuningConfig(
            split=options.split,
            groups=options.groups,
            seed=options.seed,
            min_recall=objective.min_recall,
            min_precision=objective.min_precision,
        )
        self._explicit_precision = arguments.get("quantize")
        super().__init__([model], data, config, _merge_required_arguments(recipes, arguments))
        self._recipes = list(map(self._adapt_recipe, recipes))

    def _get_required_precision(self) -> int | str | None:
        """A recipe's own 16 bits apply only on a device that has them."""
        return self._explicit_precision

    def _adapt_recipe(self, recipe: Recipe) -> Recipe:
        """Return `recipe` with the `max_det` that val would give it, or raise `PostoptError` if it does not fit."""
        self.validate_recipe(recipe)
        if (floor := recipe.input_config.floor) is not None and floor < DEFAULT_MIN_SCORE:
            raise PostoptError(
                f"a capture has candidates from {DEFAULT_MIN_SCORE} up, so it cannot honor a lower floor"
            )
        return recipe.replace(max_det=self._arguments.get("max_det") or recipe.max_det or self.split.baseline_max_det)

    def add_baseline(self) -> None:
        """Add the baseline that a study of the first recipe would have."""
        baseline = self._view_space.create_baseline().replace_input(rect=self._recipes[0].input_config.rect)
        self._recipes.append(baseline)

    def capture_recipes(self, *, measures_time: bool = False) -> list[CapturedRecipe]:
        views, all_view_indices = merge_views(self._recipes)
        capture = self.capture_views(views)
        milliseconds = self.measure_views(views) if measures_time else {}
        return [
            CapturedRecipe(
                recipe, capture, view_indices, sum(milliseconds.get(view_index, 0) for view_index in view_indices)
            )
            for recipe, view_indices in zip(self._recipes, all_view_indices, strict=True)
        ]


def _merge_required_arguments(recipes: Sequence[Recipe], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return `arguments` with those that the recipes determine."""
    if len(sizes := {recipe.input_config.imgsz for recipe in recipes} - {None}) > 1:
        raise PostoptError(f"the recipes require different sizes, so they cannot share a capture: imgsz={sizes}")
    merged = dict(arguments)
    for recipe in recipes:
        merged |= resolve_arguments(recipe.replace(max_det=None), arguments, "predict")  # each keeps its own max_det
    return merged
