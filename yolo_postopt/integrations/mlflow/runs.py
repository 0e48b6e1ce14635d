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
from yolo_postopt.integrations.mlflow.store import StoreError
from yolo_postopt.integrations.mlflow.worker import write_run
from yolo_postopt.integrations.mlflow.writing import RunRecord
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.recipe.uris import find_downloader
from yolo_postopt.utils.logging import LOGGER

_LIBRARIES = ("yolo-postopt", "ultralytics", "torch", "numba", "numpy", "optuna", "mlflow")


def get_library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}


def _get_recipe_name(postprocess: str) -> str:
    """Return the stem of a recipe file or preset, or the path of a URI."""
    return postprocess.partition("/")[2] if find_downloader(postprocess) else Path(postprocess).stem


def _log_run(*, name: str, params: Mapping[str, Any], metrics: Mapping[str, Any], texts: Mapping[str, str]) -> None:
    """Log one run, with nested `metrics`, and `texts` as artifacts by file name. A failure is only a warning."""
    all_params = {**params, **flatten_values({"versions": get_library_versions()})}
    param_texts = {key: str(value) for key, value in all_params.items()}
    record = RunRecord(name=name, params=param_texts, metrics=list_metrics(metrics), texts=texts)
    try:
        result = write_run(record)
    except StoreError as error:
        LOGGER.warning(str(error))
    else:
        result.log_messages()


def log_comparison(
    name: str,
    settings: Mapping[str, Any],
    rows: Sequence[Mapping[str, Any]],
    recipes: Sequence[RecipeConfig],
    texts: Mapping[str, str],
) -> None:
    """Log one run, which has each recipe's metrics and file under a key of its own. `rows` has a row per recipe."""
    metrics = {}
    all_texts = dict(texts)
    for number, (row, recipe) in enumerate(zip(rows, recipes, strict=True), 1):
        recipe_name = re.sub(r"[^\w\-]", "_", _get_recipe_name(row["postprocess"]))[:100]
        key = f"{number}_{recipe_name}"
        metrics[key] = index_rows(row, lambda class_row: select_class_metrics(class_row, settings))
        all_texts[f"{key}.yaml"] = recipe.to_yaml()
    _log_run(name=name, params=settings, metrics=metrics, texts=all_texts)


def log_check(name: str, results: Mapping[str, Any], recipe: RecipeConfig, texts: Mapping[str, str]) -> None:
    """Log one run from `results`, which is the content of `check.json`."""
    settings = results["settings"]
    measurements = {key: value for key, value in results.items() if key not in ("settings", "version")}
    metrics = index_rows(measurements, lambda row: select_class_metrics(row["tuned"], settings))
    for row in results.get("statistics", ()):
        if row.get("class") is None:
            metrics[f"drift/{row['metric']}"] = {key: row[key] for key in ("reference", "value", "passed")}
    params = {**settings, "passed": results["passed"], **format_recipe_parameters(recipe)}
    _log_run(name=name, params=params, metrics=metrics, texts={**texts, RECIPE_FILE: recipe.to_yaml()})


def log_validation(recipe: RecipeConfig, settings: Mapping[str, Any], val_metrics: Any) -> None:
    """Log one run from the result of `Model.val`. Its metrics keep the names that Ultralytics' callback gives them."""
    metrics = {re.sub("[()]", "", key): value for key, value in val_metrics.results_dict.items()}
    metrics["at_thresholds"] = getattr(val_metrics, "at_thresholds", None)
    for class_id in val_metrics.ap_class_index:
        metrics[format_class_key(class_id, val_metrics.names[class_id])] = {
            "map": val_metrics.box.maps[class_id],
            "at_thresholds": getattr(val_metrics, "classes_at_thresholds", {}).get(class_id),
        }
    _log_run(
        name=f"val {_get_recipe_name(settings['postprocess'])}",
        params={**settings, **format_recipe_parameters(recipe)},
        metrics=metrics,
        texts={RECIPE_FILE: recipe.to_yaml()},
    )
