"""Selecting the experiment that receives a run, and creating it."""

import itertools
import os
import uuid
from pathlib import Path
from typing import Any

from yolo_postopt.integrations.mlflow.database import ARTIFACT_DIRECTORY, map_to_project, parse_local_location

DEFAULT_EXPERIMENT = "yolo-postopt"


def get_experiment_name(tracking_uri: str) -> str:
    """Return `MLFLOW_EXPERIMENT_NAME` or the default name, which on Databricks is an absolute path."""
    default = f"/Shared/{DEFAULT_EXPERIMENT}" if tracking_uri.startswith("databricks") else DEFAULT_EXPERIMENT
    return os.environ.get("MLFLOW_EXPERIMENT_NAME") or default


def open_experiment(client: Any, requested_name: str, project_directory: Path | None) -> tuple[str, str | None]:
    """Return the id of the experiment with `requested_name`, which is created if necessary, and a warning or None.

    An experiment that cannot receive runs keeps its name, so the first usable of `NAME-2`, `NAME-3`, ... replaces it.
    The warning then says why.

    Args:
        client: An `MlflowClient`.
        requested_name: The name to try first.
        project_directory: The directory of the default store, or None for a store that the user has configured.
    """
    experiment = _get_or_create_experiment(client, requested_name, project_directory)
    problem = _describe_problem(experiment, project_directory)
    if problem is None:
        return experiment.experiment_id, None
    for suffix in itertools.count(2):
        experiment = _get_or_create_experiment(client, f"{requested_name}-{suffix}", project_directory)
        if _describe_problem(experiment, project_directory) is None:
            break
    warning = f"The MLflow experiment '{requested_name}' {problem}, so this run goes to '{experiment.name}'"
    return experiment.experiment_id, warning


def _get_or_create_experiment(client: Any, name: str, project_directory: Path | None) -> Any:
    from mlflow import MlflowException

    if experiment := client.get_experiment_by_name(name):
        return experiment
    location = None
    if project_directory:  # as a URI, since MLflow misreads a plain path that holds `?`, `#` or `%`
        location = (project_directory / ARTIFACT_DIRECTORY / uuid.uuid4().hex).as_uri()
    try:
        client.create_experiment(name, location, {"mlflow.experimentKind": "custom_model_development"})
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another process has just created it
            raise
    return client.get_experiment_by_name(name)


def _describe_problem(experiment: Any, project_directory: Path | None) -> str | None:
    """Return why `experiment` cannot receive runs, as the predicate of a sentence, or None if it can."""
    if experiment.lifecycle_stage != "active":
        return "is deleted"
    if project_directory is None:
        return None
    stored_path = parse_local_location(experiment.artifact_location)
    if stored_path and _is_stale(stored_path, project_directory):
        return f"stores its artifacts in '{stored_path.parent}', from where this project was moved or copied"
    return None


def _is_stale(stored_path: Path, project_directory: Path) -> bool:
    """Return whether an experiment's artifact directory belongs to an earlier location of the project."""
    current_path = map_to_project(stored_path, project_directory)
    if stored_path.parent.name != ARTIFACT_DIRECTORY or stored_path.resolve() == current_path.resolve():
        return False
    # A directory that exists only at its stored location is one that the user has chosen.
    return current_path.exists() or not stored_path.exists()
