"""The names of the objectives, their options and their units."""

from collections.abc import Mapping
from typing import Any

from yolo_postopt.utils.errors import PostoptError, create_unknown_name_error

# By objective: the options that only it accepts.
OBJECTIVE_OPTIONS = {
    "balanced": (),
    "map": (),
    "map50": (),
    "f1": (),
    "fbeta": ("beta",),
    "precision": (),
    "recall": (),
    "cost": ("miss_cost", "false_alarm_cost"),
    "count": (),
    "class_count": (),
}
COUNT_OBJECTIVES = ("count", "class_count")
_REQUIRED_OPTIONS = {"fbeta": "beta", "precision": "min_recall", "recall": "min_precision"}
_IMAGE_OBJECTIVES = ("balanced", "f1", "fbeta", "precision", "recall", "cost")
# The descriptions of the objectives that are not fractions.
_QUANTITIES = {
    "cost": "cost per image",
    "count": "the count error per image",
    "class_count": "the sum of the classes' count errors per image",
}


def get_objective_name(objective: Any) -> str:
    """Return the name for the value of `objective=`, which may be a function."""
    return objective if isinstance(objective, str) else getattr(objective, "__name__", "custom")


def validate_objective_options(objective: Any, options: Mapping[str, Any]) -> None:
    """Raise `PostoptError` for an unknown objective, an option that it would ignore, or one that it requires."""
    if not callable(objective) and objective not in OBJECTIVE_OPTIONS:
        raise create_unknown_name_error("objective", objective, OBJECTIVE_OPTIONS)
    for owner, names in OBJECTIVE_OPTIONS.items():
        for name in names:
            if owner != objective and options[name] is not None:
                raise PostoptError(f"{name}= requires objective={owner}, got {get_objective_name(objective)}")
    required = _REQUIRED_OPTIONS.get(get_builtin_name(objective))
    if required and options[required] is None:
        raise PostoptError(f"objective={objective} needs {required}=")
    is_level_used = options["min_recall"] or options["min_precision"] or objective in _IMAGE_OBJECTIVES
    if options["level"] == "image" and not is_level_used:
        raise PostoptError(
            f"level=image needs min_recall=, min_precision=, or one of the objectives {', '.join(_IMAGE_OBJECTIVES)}"
        )


def get_builtin_name(objective: Any) -> str:
    """Return `objective`, or `custom` for a function."""
    return objective if isinstance(objective, str) else "custom"


def describe_objective(objective_name: str, is_image_level: bool) -> str:
    """Return the objective as the subject of a sentence."""
    suffix = " per image" if is_image_level else ""
    return _QUANTITIES.get(objective_name, f"the objective '{objective_name}'{suffix}")


def is_fraction(objective_name: str) -> bool:
    """Return whether the objective runs from 0 to 1, and is therefore displayed in percentage points."""
    return objective_name in OBJECTIVE_OPTIONS and objective_name not in _QUANTITIES


def format_objective(objective_name: str, value: float, sign: str = "") -> str:
    """Format `value` in the objective's unit. `sign="+"` always prints a sign."""
    return f"{value * 100:{sign}.1f}" if is_fraction(objective_name) else f"{value:{sign}.3g}"
