"""The names of parameters and metrics, and a recipe as parameters."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from yolo_postopt.objectives.names import COUNT_OBJECTIVES
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.structures.class_map import ClassMap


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
        key = f"constraint/{index}_{row['metric']}" + (f"_{_escape_name(row['class'])}" if row["class"] else "")
        values[key] = {name: row.get(name) for name in ("target", "value", "bound", "met")}
    return values | {format_class_key(row["id"], row["name"]): select_values(row) for row in section.get("classes", ())}


def list_metrics(values: Mapping[str, Any]) -> list[tuple[str, float, int]]:
    """Return the numbers and flags among the nested `values`, each as its key, its value and the step 0."""
    return [(key, float(value), 0) for key, value in flatten_values(values).items() if isinstance(value, int | float)]


def select_class_metrics(metrics: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a class's `metrics` that matter for these options. A store takes long for thousands."""
    names = ["f1", "precision", "recall"]
    names += ["image_precision", "image_recall"] if settings.get("level") == "image" else []
    names += ["count_error", "count_bias"] if settings.get("objective") in COUNT_OBJECTIVES else []
    return {name: metrics.get(name) for name in names}


def _format_value(value: Any) -> str:
    """A value per class stays one parameter, because a class name need not be a valid key."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else str(value)


def format_recipe_parameters(recipe: RecipeConfig) -> dict[str, str]:
    """Return the input, views, steps and thresholds, without the fitted coefficients."""
    step_names = [step.name for step in recipe.steps]
    content = recipe.map_model_paths(lambda path: Path(path).name).to_dict()
    values = {"steps": " + ".join(step_names) or "none"} | flatten_values(
        {key: content.get(key) for key in ("input", "views", "conf", "image_conf", "max_det")}
    )
    for index, step in enumerate(recipe.steps):
        occurrence = step_names[: index + 1].count(step.name)
        prefix = step.name if occurrence == 1 else f"{step.name}_{occurrence}"
        fields = step.model_dump(mode="json", exclude=set(step.fitted_fields))
        values |= {f"{prefix}/{key}": value for key, value in fields.items()}
    if recipe.names is None:  # its keys cannot be resolved to ids
        values["class_conf"] = recipe.class_conf or None
    else:
        class_ids = map(ClassMap(recipe.names).get_id, recipe.class_conf)
        for class_id, conf in zip(class_ids, recipe.class_conf.values(), strict=True):
            values[f"{format_class_key(class_id, recipe.names[class_id])}/conf"] = conf
    return {f"recipe/{key}": _format_value(value) for key, value in values.items() if value is not None}
