"""Creating validator and predictor classes that carry a recipe."""

from functools import lru_cache
from typing import Any

from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.integrations.ultralytics.model.loading import Role
from yolo_postopt.integrations.ultralytics.modes.predictor import FixedInputPredictor, RecipePredictor
from yolo_postopt.integrations.ultralytics.modes.validator import RecipeValidator


class RecipeClass(type):
    """The type of a validator or predictor class with a recipe. `base` is the class of Ultralytics that it extends."""

    base: type
    recipe: Recipe
    role: Role


@lru_cache(maxsize=32)
def create_recipe_class(base: type, recipe: Recipe, role: Role) -> Any:
    """Return `base` with `recipe`. Cached, because a model is set up again whenever its predictor's class changes."""
    predictor_mixin = FixedInputPredictor if recipe.has_fixed_input else RecipePredictor
    mixin = RecipeValidator if role == "validator" else predictor_mixin
    return RecipeClass(f"Recipe{base.__name__}", (mixin, base), {"recipe": recipe, "base": base, "role": role})
