"""What a comparison, a check and a validation log to MLflow."""

import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from yolo_postopt.integrations.mlflow.bundle import RECIPE_FILE
from yolo_postopt.integrations.mlflow.parameters import (
    flatten_values,
    format_class_key,
    format_recipe_parameters,
    index_rows,
    list_metrics,
    select_class_metrics,
)
from yolo_postopt.integrations.mlflow.store import RunRecord
from yolo_postopt.integrations.mlflow.worker import write_run
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.recipe.uris import find_downloader
from yolo_postopt.utils.logging import LOGGER

_LIBRARIES = ("yolo-postopt", "ultralytics", "torch", "numba", "numpy", "optuna", "mlflow")


def get_library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}


def _get_recipe_name(source: str) -> str:
    return source.partition("/")[2] if find_downloader(source) else Path(source).stem


def _log_run(name: str, params: Mapping[str, Any], metrics: Mapping[str, Any], texts: Mapping[str, str]) -> None:
    """Log one run, with nested `metrics`, and `texts` as artifacts by file name."""
    all_params = {**params, **flatten_values({"versions": get_library_versions()})}
    result = write_run(
        RunRecord(name, {key: str(value) for key, value in all_params.items()}, list_metrics(metrics), texts)
    )
    (LOGGER.info if result.run_id else LOGGER.warning)(result.text)


def log_comparison(
    name: str,
    settings: Mapping[str, Any],
    rows: Sequence[Mapping[str, Any]],
    recipes: Sequence[RecipeConfig],
    texts: Mapping[str, str],
) -> None:
    keys = [
        f"{index}_" + re.sub(r"[^\w\-]", "_", _get_recipe_name(row["postprocess"]))[:100]
        for index, row in enumerate(rows, 1)
    ]
    metrics = {
        key: index_rows(row, lambda class_row: select_class_metrics(class_row, settings))
        for key, row in zip(keys, rows, strict=True)
    }
    recipe_texts = {f"{key}.yaml": recipe.to_yaml() for key, recipe in zip(keys, recipes, strict=True)}
    _log_run(name, settings, metrics, {**texts, **recipe_texts})


def log_check(name: str, results: Mapping[str, Any], recipe: RecipeConfig, texts: Mapping[str, str]) -> None:
    """`results` is the content of `check.json`."""
    settings = results["settings"]
    metrics = index_rows(results, lambda row: select_class_metrics(row["tuned"], settings))
    metrics |= {"settings": None, "version": None}
    for row in results.get("statistics", ()):
        if row.get("class") is None:
            metrics[f"drift/{row['metric']}"] = {key: row[key] for key in ("reference", "value", "passed")}
    params = {**settings, "passed": results["passed"], **format_recipe_parameters(recipe)}
    _log_run(name, params, metrics, {**texts, RECIPE_FILE: recipe.to_yaml()})


def log_validation(recipe: RecipeConfig, settings: Mapping[str, Any], val_metrics: Any) -> None:
    """`val_metrics` is the result of `Model.val`. Its metrics keep the names that Ultralytics' callback gives them."""
    metrics = {re.sub("[()]", "", key): value for key, value in val_metrics.results_dict.items()}
    metrics["at_thresholds"] = getattr(val_metrics, "at_thresholds", None)
    for class_id in val_metrics.ap_class_index:
        metrics[format_class_key(class_id, val_metrics.names[class_id])] = {
            "map": val_metrics.box.maps[class_id],
            "at_thresholds": getattr(val_metrics, "classes_at_thresholds", {}).get(class_id),
        }
    params = {**settings, **format_recipe_parameters(recipe)}
    _log_run(f"val {_get_recipe_name(settings['postprocess'])}", params, metrics, {RECIPE_FILE: recipe.to_yaml()})
