"""One model on a labeled split, captured for finished recipes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from yolo_postopt.checks.captured_recipe import CapturedRecipe, merge_views
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.plan import Mode, compile_recipe
from yolo_postopt.integrations.ultralytics.arguments import resolve_arguments
from yolo_postopt.integrations.ultralytics.model.runner import MultiViewRunner
from yolo_postopt.objectives.config import ObjectiveConfig
from yolo_postopt.sources.model_split import ModelSplit
from yolo_postopt.structures.model_spec import DEFAULT_MIN_SCORE
from yolo_postopt.study.config import SplitOptions
from yolo_postopt.study.spaces.view_space import ViewSearchSpace
from yolo_postopt.utils.errors import PostoptError


@dataclass(frozen=True, kw_only=True)
class RecipeCaptureSource:
    """Recipes that share the forward passes of one model on one split. Create it with `load`."""

    model_split: ModelSplit
    recipes: tuple[Recipe, ...]

    @classmethod
    def load(
        cls,
        *,
        model: Any,
        data: object,
        recipes: Sequence[Recipe],
        split_options: SplitOptions,
        objective_config: ObjectiveConfig,
        arguments: Mapping[str, Any],
    ) -> Self:
        """Load `model` and its split with `arguments`, and with the further arguments that `recipes` require.

        Raises:
            PostoptError: If the recipes disagree on an argument, or a recipe or the data does not fit the model.
        """
        model_split = ModelSplit.load(
            models=[model],
            data=data,
            split_name=split_options.split,
            groups=split_options.groups,
            arguments=_merge_required_arguments(recipes, arguments),
            required_precision=arguments.get("quantize"),  # a recipe's own 16 bits apply only on a device that has them
            objective_config=objective_config,
        )
        return cls(model_split=model_split, recipes=tuple(_adapt_recipe(recipe, model_split) for recipe in recipes))

    def with_baseline(self) -> Self:
        """Return a copy with one more recipe: the baseline that a study of the first recipe would have."""
        view_space = ViewSearchSpace(
            template=self.model_split.create_template(), baseline_has_max_det=self.model_split.baseline_has_max_det
        )
        baseline = view_space.create_baseline().replace_input(rect=self.recipes[0].input_config.rect)
        return replace(self, recipes=(*self.recipes, baseline))

    def capture_recipes(self, *, measures_time: bool = False) -> list[CapturedRecipe]:
        """Return each recipe with the shared capture, and with `measures_time` the duration of its forward passes."""
        views, indices_by_recipe = merge_views(self.recipes)
        capture = self.model_split.capture_views(views)
        milliseconds = self.model_split.measure_views(views) if measures_time else {}
        return [
            CapturedRecipe(
                recipe=recipe,
                capture=capture,
                view_indices=view_indices,
                forward_milliseconds=sum(milliseconds.get(view_index, 0) for view_index in view_indices),
            )
            for recipe, view_indices in zip(self.recipes, indices_by_recipe, strict=True)
        ]


def _merge_required_arguments(recipes: Sequence[Recipe], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return `arguments` with those that the recipes determine."""
    sizes = {recipe.input_config.imgsz for recipe in recipes} - {None}
    if len(sizes) > 1:
        raise PostoptError(f"the recipes require different sizes, so they cannot share a capture: imgsz={sizes}")
    merged = dict(arguments)
    for recipe in recipes:
        merged |= resolve_arguments(recipe.replace(max_det=None), arguments, "predict")  # each keeps its own max_det
    return merged


def _adapt_recipe(recipe: Recipe, model_split: ModelSplit) -> Recipe:
    """Return `recipe` with the `max_det` that val would give it, and prepare the model for the recipe's own limit.

    Raises:
        PostoptError: If `recipe` does not fit the model, or needs candidates that a capture lacks.
    """
    adapter = model_split.adapter
    adapter.reserve_detections(recipe.max_det)
    compile_recipe(adapter.adapt_recipe(recipe, {}), adapter.create_model_spec(), Mode.VAL)
    MultiViewRunner.from_views(adapter, recipe.resolve_views())  # rejects members and views that cannot run

    floor = recipe.input_config.floor
    if floor is not None and floor < DEFAULT_MIN_SCORE:
        raise PostoptError(f"a capture has candidates from {DEFAULT_MIN_SCORE} up, so it cannot honor a lower floor")
    max_det = model_split.arguments.get("max_det") or recipe.max_det or model_split.split.baseline_max_det
    return recipe.replace(max_det=max_det)
