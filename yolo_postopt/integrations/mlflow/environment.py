"""The environment variables through which MLflow is configured."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager


@contextmanager
def set_default_variables(defaults: Mapping[str, str]) -> Iterator[None]:
    """Within the block, each variable that is unset or empty has its value from `defaults`."""
    unset_names = [name for name in defaults if not os.environ.get(name)]
    os.environ.update({name: defaults[name] for name in unset_names})
    try:
        yield
    finally:
        for name in unset_names:
            os.environ.pop(name, None)


def hide_run_links() -> AbstractContextManager[None]:
    """Within the block, MLflow prints no link to a finished run. The link has the store's password, and an emoji."""
    return set_default_variables({"MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"})


def disable_telemetry() -> None:
    """Turn off MLflow's telemetry, unless the user has set `MLFLOW_DISABLE_TELEMETRY`."""
    if "MLFLOW_DISABLE_TELEMETRY" in os.environ:
        return
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    # MLflow reads the variable when it is imported, which Ultralytics' trainer or the user may have done already.
    if telemetry := sys.modules.get("mlflow.telemetry"):
        telemetry.set_telemetry_client()
