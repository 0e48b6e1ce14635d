"""Finished recipes on a capture that they share."""

from collections.abc import Sequence
from typing import NamedTuple

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.recipe.views import View


class CapturedRecipe(NamedTuple):
    """A recipe with a capture that has its views.

    Attributes:
        view_indices: The index in the capture of each of the recipe's views.
        forward_milliseconds: The duration of the recipe's forward passes per image; 0 if it was not measured.
    """

    recipe: Recipe
    capture: Capture
    view_indices: tuple[int, ...]
    forward_milliseconds: float = 0.0


def merge_views(recipes: Sequence[RecipeConfig]) -> tuple[list[View], list[tuple[int, ...]]]:
    """Return the views to capture, shared where recipes have them in common, and each recipe's indices among them."""
    # A recipe that repeats a view needs one index per repetition.
    indices: dict[tuple[View, int], int] = {}
    indices_by_recipe = []
    for recipe in recipes:
        views = [view.model_copy(update={"weight": 1.0, "pad": view.pad or None}) for view in recipe.resolve_views()]
        keys = [(view, views[:position].count(view)) for position, view in enumerate(views)]
        indices_by_recipe.append(tuple(indices.setdefault(key, len(indices)) for key in keys))
    return [view for view, _ in indices], indices_by_recipe
