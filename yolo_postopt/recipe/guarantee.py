"""Checks of a recipe's guarantee at deployment.

A recipe whose study could not meet its constraints is rejected. One whose study met them gets a warning if an edit or
an argument voids that guarantee.
"""

import logging
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.structures.model_spec import DEFAULT_MAX_DET
from yolo_postopt.utils.errors import PostoptError

_LOGGER = logging.getLogger("ultralytics.postopt")  # `utils.logging` needs tqdm, which a deployment may lack


def validate_deployable(recipe: RecipeConfig) -> None:
    """Raise `PostoptError` for a recipe whose study could not guarantee its constraints, unless it allows that."""
    if not recipe.is_deployable:
        raise PostoptError(
            "this recipe's study could not guarantee its constraints (verdict: infeasible), so it runs in val, check, "
            "compare and inspect only. Tune again or, to deploy it with no guarantee, add the line "
            "'allow_infeasible: true' to its file"
        )


def warn_about_void_guarantee(recipe: RecipeConfig, explicit: Mapping[str, Any]) -> None:
    """Warn once if an edit of `recipe`, or one of the caller's `explicit` arguments, changes what was guaranteed."""
    origin = recipe.origin
    if origin is None or not origin.has_guarantee:
        return
    changes = []
    if explicit.get("conf") is not None:
        changes.append("conf=")
    max_det = explicit.get("max_det")
    if max_det and max_det < (recipe.max_det or DEFAULT_MAX_DET):
        changes.append("max_det=")
    if explicit.get("classes") is not None:
        selected_ids = set(np.atleast_1d(explicit["classes"]).tolist())
        guaranteed_ids = set(origin.classes or range(len(recipe.names or ())))
        if selected_ids != guaranteed_ids:
            changes.append("classes=")
    _warn_once(recipe, tuple(changes))


@lru_cache(maxsize=32)
def _warn_once(recipe: RecipeConfig, changes: tuple[str, ...]) -> None:
    if recipe.origin and recipe.origin.certified not in (None, recipe.compute_behavior_digest()):
        changes = (*changes, "the edit of the recipe")
    if changes:
        _LOGGER.warning(
            f"The guarantee of this recipe's study is void with {' and '.join(changes)}, as it holds only for the "
            "boxes that the study measured."
        )
