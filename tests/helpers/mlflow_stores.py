"""MLflow stores for tests."""

import tempfile
from functools import cache
from pathlib import Path

import mlflow

from yolo_postopt.integrations.mlflow.database import create_database


@cache
def _read_empty_database():
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "mlflow.db")
        create_database(path)
        return path.read_bytes()


def write_empty_database(path="mlflow.db"):
    """Write a database that has MLflow's tables. The migrations take seconds, so they run once per process."""
    Path(path).write_bytes(_read_empty_database())


def list_runs(uri=None, experiment="yolo-postopt"):
    """Return the client, the top-level runs and the child runs. The latest run is first."""
    client = mlflow.MlflowClient(uri or f"sqlite:///{Path('mlflow.db').resolve()}")
    runs = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    top_level_runs = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    child_runs = [run for run in runs if "mlflow.parentRunId" in run.data.tags]
    return client, top_level_runs, child_runs
