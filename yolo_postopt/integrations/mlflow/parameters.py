"""The names of parameters and metrics, and a recipe as parameters."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from yolo_postopt.objectives.names import COUNT_OBJECTIVES
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.structures.class_map import ClassMap


class MetricPoint(NamedTuple):
    key: str
    value: float
    step: int = 0


def _escape_name(name: str) -> str:
    return re.sub(r"[^\w\- ]", "_", name)[:100]


def format_class_key(class_id: int, name: str) -> str:
    """Return a valid metric name. The id separates classes whose names differ only in invalid characters."""
    return f"class/{class_id}_{_escape_name(name)}"


def flatten_values(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the nested values that are not None, by keys that are joined with `/`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten_values(value, f"{prefix}{key}/")
        elif value is not None:
            flat[f"{prefix}{key}"] = value
    return flat


def index_rows(section: Mapping[str, Any], select_values: Callable[[Mapping[str, Any]], Any]) -> dict[str, Any]:
    """Return `section` with the rows of `constraints` and `classes` under keys of their own.

    `select_values` returns the metrics of a class's row.
    """
    values = {key: value for key, value in section.items() if key not in ("constraints", "classes")}
    for index, row in enumerate(section.get("constraints", ()), 1):
        key = f"constraint/{index}_{row['metric']}"
        if row["class"]:
            key += f"_{_escape_name(row['class'])}"
        values[key] = {name: row.get(name) for name in ("target", "value", "bound", "met")}
    for row in section.get("classes", ()):
        values[format_class_key(row["id"], row["name"])] = select_values(row)
    return values


def list_metrics(values: Mapping[str, Any]) -> list[MetricPoint]:
    """Return the numbers and flags among the nested `values`."""
    flat_values = flatten_values(values)
    return [MetricPoint(key, float(value)) for key, value in flat_values.items() if isinstance(value, int | float)]


def select_class_metrics(metrics: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a class's `metrics` that matter for `settings`, because a store is slow to write thousands."""
    names = ["f1", "precision", "recall"]
    if settings.get("level") == "image":
        names += ["image_precision", "image_recall"]
    if settings.get("objective") in COUNT_OBJECTIVES:
        names += ["count_error", "count_bias"]
    return {name: metrics.get(name) for name in names}


def _format_value(value: Any) -> str:
    """Return a parameter's text. Values by class stay one parameter, because a class name need not be a valid key."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else str(value)


def _collect_step_fields(recipe: RecipeConfig) -> dict[str, Any]:
    """Return the fields of all steps, other than fitted ones. A repeated step is numbered, as in `nms_2/iou`."""
    values: dict[str, Any] = {}
    occurrences: Counter[str] = Counter()
    for step in recipe.steps:
        occurrences[step.name] += 1
        prefix = step.name if occurrences[step.name] == 1 else f"{step.name}_{occurrences[step.name]}"
        fields = step.model_dump(mode="json", exclude=set(step.fitted_fields))
        values |= {f"{prefix}/{key}": value for key, value in fields.items()}
    return values


def _collect_class_thresholds(recipe: RecipeConfig) -> dict[str, Any]:
    if recipe.names is None:  # the keys of `class_conf` cannot be resolved to ids
        return {"class_conf": recipe.class_conf or None}
    class_map = ClassMap(recipe.names)
    values = {}
    for key, conf in recipe.class_conf.items():
        class_id = class_map.get_id(key)
        values[f"{format_class_key(class_id, recipe.names[class_id])}/conf"] = conf
    return values


def format_recipe_parameters(recipe: RecipeConfig) -> dict[str, str]:
    """Return the input, views, steps and thresholds, without the fitted coefficients."""
    content = recipe.map_model_paths(lambda path: Path(path).name).to_dict()
    values = {
        "steps": " + ".join(step.name for step in recipe.steps) or "none",
        **flatten_values({key: content.get(key) for key in ("input", "views", "conf", "image_conf", "max_det")}),
        **_collect_step_fields(recipe),
        **_collect_class_thresholds(recipe),
    }
    return {f"recipe/{key}": _format_value(value) for key, value in values.items() if value is not None}
