"""Creating validator and predictor classes that carry a recipe."""

import copyreg
from functools import lru_cache
from typing import Any, Literal

from ultralytics.models import yolo

from yolo_postopt.inference.deployment import Recipe, RecipeSource
from yolo_postopt.integrations.ultralytics.compatibility import require_methods
from yolo_postopt.integrations.ultralytics.model.adapter import validate_task
from yolo_postopt.integrations.ultralytics.model.origin import load_recipe
from yolo_postopt.integrations.ultralytics.modes.predictor import FixedInputPredictor, RecipePredictor
from yolo_postopt.integrations.ultralytics.modes.validator import RecipeValidator
from yolo_postopt.utils.errors import PostoptError

Role = Literal["validator", "predictor"]
_CLASS_PREFIXES = {"detect": "Detection", "segment": "Segmentation", "pose": "Pose", "obb": "OBB"}
_REQUIRED_METHODS = {
    "validator": (
        "init_metrics",
        "preprocess",
        "postprocess",
        "update_metrics",
        "gather_stats",
        "_prepare_batch",
        "_process_batch",
    ),
    "predictor": ("setup_source", "preprocess", "inference", "postprocess"),
}
_MODEL_FAMILIES = ("YOLO", "YOLOWorld", "YOLOE", "RTDETR")


class _RecipeClass(type):
    """The type of a class that no module has as an attribute, and that is therefore pickled by its arguments."""

    base: type
    recipe: Recipe
    role: Role


@lru_cache(maxsize=32)
def create_recipe_class(base: type, recipe: Recipe, role: Role) -> Any:
    """Cached, because Ultralytics sets a model up again whenever its predictor's class changes."""
    require_methods(base, _REQUIRED_METHODS[role])
    predictor_mixin = FixedInputPredictor if recipe.has_fixed_input else RecipePredictor
    mixin = RecipeValidator if role == "validator" else predictor_mixin
    return _RecipeClass(f"Recipe{base.__name__}", (mixin, base), {"recipe": recipe, "base": base, "role": role})


copyreg.pickle(_RecipeClass, lambda cls: (create_recipe_class, (cls.base, cls.recipe, cls.role)))


def get_default_class(model: Any, role: Role) -> Any:
    """Return the validator or predictor class of `model`, or raise `PostoptError` if it cannot take a recipe."""
    validate_task(model.task)
    family = next(base.__name__ for base in type(model).__mro__ if base.__module__.startswith("ultralytics."))
    if family not in _MODEL_FAMILIES:
        raise PostoptError(f"{family} models are not supported. Supported: {', '.join(_MODEL_FAMILIES)}")
    return model.task_map[model.task][role]


def _create_task_class(recipe: RecipeSource, task: str, role: Role) -> type:
    validate_task(task)
    base = getattr(getattr(yolo, task), _CLASS_PREFIXES[task] + role.title())
    return create_recipe_class(base, load_recipe(recipe), role)


def validator(recipe: RecipeSource, task: str = "detect") -> type:
    """Create a validator that post-processes with a recipe, without `register`.

    Args:
        recipe: A preset's name, a recipe file or a `Recipe`.
        task: The model's task: `detect`, `segment`, `pose` or `obb`.

    Returns:
        The class to pass as `model.val(validator=...)`.

    Raises:
        PostoptError: If the recipe or the task is invalid.
    """
    return _create_task_class(recipe, task, "validator")


def predictor(recipe: RecipeSource, task: str = "detect") -> type:
    """Create a predictor that post-processes with a recipe, without `register`.

    Args:
        recipe: A preset's name, a recipe file or a `Recipe`.
        task: The model's task: `detect`, `segment`, `pose` or `obb`.

    Returns:
        The class to pass as `model.predict(predictor=...)`.

    Raises:
        PostoptError: If the recipe or the task is invalid.
    """
    return _create_task_class(recipe, task, "predictor")
