"""The connection to an MLflow store. An unreachable store delays a command by seconds, and loses no result."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from yolo_postopt.integrations.mlflow.database import create_database, format_sqlite_uri, parse_sqlite_uri
from yolo_postopt.integrations.mlflow.environment import disable_telemetry, hide_run_links, set_default_variables
from yolo_postopt.integrations.mlflow.experiments import get_experiment_name, open_experiment
from yolo_postopt.utils.errors import PostoptError

# Timeouts are in seconds.
_STALL_TIMEOUT = 20  # MLflow retries a database that is down for minutes, and has no setting for that
_REQUEST_TIMEOUT = 5
_TRANSFER_TIMEOUT = 120
_MIN_TRANSFER_RATE = 100_000  # bytes per second
_TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"

_Result = TypeVar("_Result")


class StoreError(PostoptError):
    """An operation on the store has failed or timed out."""


@dataclass(kw_only=True)
class MlflowStore:
    """A client that starts no global MLflow run.

    Attributes:
        uri: The tracking URI.
        project_directory: The directory of the default store, or None for a store that the user has configured.
        experiment_id: The experiment that receives runs. If it is None, `connect_for_writing` selects one by name.
        active_run_id: The user's active run, which becomes the parent of a new run.
        has_user_timeout: Whether the user has set the timeout of a request, which then stays unchanged.
        client: The `MlflowClient`, once connected.
        warning: Why runs go to another experiment than the requested one, if they do.
        deadline: The value of `time.monotonic` at which the store counts as unresponsive.
    """

    uri: str
    project_directory: Path | None
    experiment_id: str | None
    active_run_id: str | None
    has_user_timeout: bool
    client: Any = field(default=None, init=False)
    warning: str | None = field(default=None, init=False)
    deadline: float = field(default=math.inf, init=False)

    @classmethod
    def from_environment(cls) -> Self:
        """Return the store that MLflow's variables and global state select, without contacting it."""
        disable_telemetry()
        import mlflow

        active_run = mlflow.active_run()
        # `mlflow.set_experiment` also sets this variable.
        experiment_id = active_run.info.experiment_id if active_run else os.environ.get("MLFLOW_EXPERIMENT_ID")
        if mlflow.is_tracking_uri_set() or experiment_id:
            uri = mlflow.get_tracking_uri()
            project_directory = None
        else:  # MLflow's own default becomes an old `./mlruns` store, if there is one, which it then refuses to open
            database = Path("mlflow.db").resolve()
            uri = format_sqlite_uri(database)
            project_directory = database.parent
        return cls(
            uri=uri,
            project_directory=project_directory,
            experiment_id=experiment_id,
            active_run_id=active_run.info.run_id if active_run else None,
            has_user_timeout=_TIMEOUT_VARIABLE in os.environ,
        )

    def connect_for_reading(self) -> None:
        """Connect without creating a database or an experiment."""
        database = parse_sqlite_uri(self.uri)
        if database and not database.exists():
            raise PostoptError("that database does not exist; set MLFLOW_TRACKING_URI to the store that has the recipe")
        self._create_client()

    def connect_for_writing(self) -> None:
        """Connect, and create the database and the experiment if they do not exist."""
        database = parse_sqlite_uri(self.uri)
        if database and not database.exists():
            create_database(database)
        self._create_client()
        if not self.experiment_id:
            name = get_experiment_name(self.uri)
            self.experiment_id, self.warning = open_experiment(self.client, name, self.project_directory)

    def _create_client(self) -> None:
        import mlflow

        self.extend_deadline()
        self.client = mlflow.MlflowClient(self.uri)

    def extend_deadline(self, request_timeout: int = _REQUEST_TIMEOUT) -> None:
        """Record that the store has responded, and set the timeout of the next requests."""
        if not self.has_user_timeout:
            os.environ[_TIMEOUT_VARIABLE] = str(request_timeout)
        self.deadline = time.monotonic() + max(_STALL_TIMEOUT, 2 * int(os.environ[_TIMEOUT_VARIABLE]))

    @contextmanager
    def allow_transfer(self, byte_count: int = 0) -> Iterator[None]:
        """Raise the timeouts for the transfer of files, which has no progress to observe."""
        self.extend_deadline(_TRANSFER_TIMEOUT)
        self.deadline += byte_count / _MIN_TRANSFER_RATE
        try:
            yield
        finally:
            self.extend_deadline()

    def run_operation(self, operation: Callable[[], _Result], error_prefix: str) -> _Result:
        """Return the result of `operation`, which runs in a thread so that it can be abandoned at the deadline.

        Raises:
            StoreError: If `operation` fails or times out. The message is `error_prefix`, the URI and the cause.
        """
        results: list[_Result] = []
        errors: list[Exception] = []

        def run_in_thread() -> None:
            try:
                with hide_run_links():  # in the thread, which may still end a run after the deadline
                    results.append(operation())
            except Exception as error:  # stores, drivers and artifact back ends each have errors of their own
                errors.append(error)

        thread = threading.Thread(target=run_in_thread, daemon=True)
        with set_default_variables(self._get_default_variables()):
            thread.start()
            while thread.is_alive() and time.monotonic() < self.deadline:
                thread.join(0.2)
        if results:
            return results[0]
        cause = _summarize_error(errors[0]) if errors else "the request timed out"
        raise StoreError(f"{error_prefix} at {self.uri}: {cause}")

    def _get_default_variables(self) -> dict[str, str]:
        defaults = {
            _TIMEOUT_VARIABLE: str(_REQUEST_TIMEOUT),
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
            "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
        }
        if self.project_directory:  # MLflow resolves `models:/` with clients of its own
            defaults["MLFLOW_TRACKING_URI"] = self.uri
        return defaults


def _summarize_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line or repr(error)
