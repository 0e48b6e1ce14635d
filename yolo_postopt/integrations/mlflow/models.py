"""Logging a bundle as a pyfunc model, and registering it."""

import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import mlflow.pyfunc
from mlflow.entities import LoggedModelOutput
from mlflow.models import Model

from yolo_postopt.integrations.mlflow import pyfunc
from yolo_postopt.integrations.mlflow.bundle import ModelBundle
from yolo_postopt.integrations.mlflow.requirements import get_wheel_path, list_requirements, write_wheel
from yolo_postopt.integrations.mlflow.store import MlflowStore


def _save_model(bundle: ModelBundle, metadata: Model, directory: Path) -> None:
    """Write the model's files, with the wheel of this package, to `directory`.

    The model has a loader module, which needs no pickle. MLflow's "models from code" and its `log_model` would write
    local paths into `MLmodel`.
    """
    mlflow.pyfunc.save_model(
        str(directory),
        loader_module=pyfunc.__name__,
        data_path=str(bundle.directory),
        mlflow_model=metadata,
        signature=pyfunc.create_signature(bundle.task),
        input_example=pyfunc.create_input_example(),
        model_config={"weights": bundle.weights.relative_to(bundle.directory).as_posix(), "task": bundle.task},
        pip_requirements=list_requirements(bundle.runtimes),
        uv_project_path=bundle.directory,  # by default, MLflow adds the working directory's pyproject.toml and uv.lock
    )
    write_wheel(directory / get_wheel_path())


def log_model(store: MlflowStore, run_id: str, bundle: ModelBundle, params: Mapping[str, str]) -> str:
    """Log `bundle` as an output of the run, and return the model's URI."""
    client = store.client
    model_id = client.create_logged_model(store.experiment_id, "model", run_id, params=dict(params)).model_id
    byte_count = sum(file.stat().st_size for file in bundle.directory.rglob("*"))
    try:
        with store.allow_transfer(byte_count), tempfile.TemporaryDirectory() as directory:
            metadata = Model(run_id=run_id, model_id=model_id, model_uuid=model_id)
            _save_model(bundle, metadata, Path(directory))
            client.log_model_artifacts(model_id, directory)
    except Exception:
        with suppress(Exception):  # the store itself may be gone
            client.finalize_logged_model(model_id, "FAILED")
        raise
    client.finalize_logged_model(model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(model_id, step=0)])
    return f"models:/{model_id}"


def register_model(store: MlflowStore, model_uri: str, name: str) -> str:
    """Add a version to the registered model `name`, and return that version's URI."""
    with store.allow_transfer():  # some registries copy the files
        version = mlflow.register_model(model_uri, name).version
    return f"models:/{name}/{version}"
