"""The connection to an MLflow store. An unreachable store delays a command by seconds, and loses no result."""

import itertools
import json
import logging
import os
import re
import sqlite3
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.logging import LOGGER
from yolo_postopt.utils.redaction import redact_credentials
from yolo_postopt.utils.shell import quote_argument

DEFAULT_EXPERIMENT = "yolo-postopt"
_STALL_TIMEOUT = 20  # seconds; MLflow retries a database that is down for minutes, and has no setting for that
_REQUEST_TIMEOUT, _TRANSFER_TIMEOUT = 5, 120
_MIN_TRANSFER_RATE = 100_000  # bytes per second
_METRICS_PER_CALL, _PARAMS_PER_CALL = 900, 100
_MAX_RUN_NAME_LENGTH, _MAX_DATASET_NAME_LENGTH = 250, 500
_TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_HIDDEN_LINKS_VARIABLE = "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"
Finisher = Callable[["MlflowStore", str], None]  # receives the store and the id of a run


class Run(NamedTuple):
    id: str
    name: str


class RunRecord(NamedTuple):
    """The content of a run, as plain data.

    Attributes:
        metrics: Each has its key, value and step.
        texts: Each artifact's content by file name.
        dataset: The arguments of `MlflowStore.log_dataset`.
    """

    name: str
    params: Mapping[str, Any]
    metrics: Sequence[tuple[str, float, int]]
    texts: Mapping[str, str] = {}
    dataset: tuple[str, str, str, Mapping[str, int]] | None = None
    children: Sequence["RunRecord"] = ()


class WriteResult(NamedTuple):
    """`run_id` is None if the write has failed. `text` is for the user."""

    run_id: str | None
    text: str


def disable_telemetry() -> None:
    """MLflow reads the variable when it is imported, which Ultralytics' trainer or the user may have done already."""
    if "MLFLOW_DISABLE_TELEMETRY" not in os.environ:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        if telemetry := sys.modules.get("mlflow.telemetry"):
            telemetry.set_telemetry_client()


@contextmanager
def hide_run_links() -> Iterator[None]:
    """Within the block, MLflow prints no link to a finished run. It has the store's password, and an emoji."""
    is_set = _HIDDEN_LINKS_VARIABLE in os.environ
    os.environ.setdefault(_HIDDEN_LINKS_VARIABLE, "true")
    try:
        yield
    finally:
        if not is_set:
            os.environ.pop(_HIDDEN_LINKS_VARIABLE, None)


def _to_sqlite_uri(path: Path) -> str:
    from sqlalchemy import URL

    return URL.create("sqlite", database=path.as_posix()).render_as_string()


@cache
def _create_empty_database(artifact_root: Path) -> bytes:
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_root:
        complete_path = Path(temporary_root, "mlflow.db")
        logger = logging.getLogger("mlflow")
        level = logger.level
        logger.setLevel(logging.WARNING)
        try:
            SqlAlchemyStore(_to_sqlite_uri(complete_path), artifact_root.as_uri()).engine.dispose()
        finally:
            logger.setLevel(level)
        return complete_path.read_bytes()


def _create_database(path: Path) -> None:
    """Create MLflow's tables elsewhere, then link the file into place: a half-migrated database never recovers."""
    content = _create_empty_database(Path("mlruns").absolute())
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}-") as staging_directory:
        staged_path = Path(staging_directory, path.name)
        staged_path.write_bytes(content)
        try:
            path.hardlink_to(staged_path)  # unlike a rename, it never replaces the store of a concurrent process
        except OSError:
            if not path.exists():  # a file system without links
                staged_path.rename(path)


def _relocate_artifacts(database: Path, experiment: Any, *, requires_files: bool = False) -> None:
    """Point an experiment at the `mlruns` beside its database, if the project was moved or copied.

    MLflow stores absolute locations, and has no call that changes them. `requires_files` limits this to an experiment
    whose files exist only at the new location.
    """
    from mlflow.utils.file_utils import local_file_uri_to_path
    from mlflow.utils.uri import is_local_uri

    location = experiment.artifact_location
    if not is_local_uri(location, is_tracking_or_registry_uri=False):
        return
    old = Path(local_file_uri_to_path(location))
    new = database.parent / "mlruns" / old.name
    if old == new or old.parent.name != "mlruns" or (old.exists() and not new.exists()):
        return
    if requires_files and (old.exists() or not new.exists()):
        return
    values = {"old": location, "new": new.as_uri(), "id": experiment.experiment_id}
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE experiments SET artifact_location = :new WHERE experiment_id = :id", values)
        for table, column, condition in (
            ("runs", "artifact_uri", "experiment_id = :id"),
            ("logged_models", "artifact_location", "experiment_id = :id"),
            ("model_versions", "storage_location", "run_id IN (SELECT run_uuid FROM runs WHERE experiment_id = :id)"),
        ):
            connection.execute(f"UPDATE {table} SET {column} = replace({column}, :old, :new) WHERE {condition}", values)


class MlflowStore:
    """A client that starts no global MLflow run. `deadline` is when the store counts as unresponsive."""

    def __init__(self) -> None:
        disable_telemetry()
        import mlflow

        self._mlflow, self.deadline = mlflow, float("inf")
        self._has_own_timeout = _TIMEOUT_VARIABLE not in os.environ
        active = mlflow.active_run()
        self._active_run = active.info if active else None
        # `set_experiment` sets both of these; in the environment alone, a name comes before an id.
        self.experiment_id = active.info.experiment_id if active else mlflow.tracking.fluent._active_experiment_id
        if not (self.experiment_id or os.environ.get("MLFLOW_EXPERIMENT_NAME")):
            self.experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
        # MLflow's own default becomes an old `./mlruns` store, if there is one, which it then refuses to open.
        self.is_default = not (mlflow.is_tracking_uri_set() or self.experiment_id)
        self.uri = _to_sqlite_uri(Path("mlflow.db").resolve()) if self.is_default else mlflow.get_tracking_uri()

    def _extend_deadline(self, request_timeout: int = _REQUEST_TIMEOUT) -> None:
        if self._has_own_timeout:
            os.environ[_TIMEOUT_VARIABLE] = str(request_timeout)
        self.deadline = time.monotonic() + max(_STALL_TIMEOUT, 2 * int(os.environ[_TIMEOUT_VARIABLE]))

    @contextmanager
    def allow_transfer(self, byte_count: int = 0) -> Iterator[None]:
        """Raise the timeouts for the transfer of files, which has no progress to observe."""
        self._extend_deadline(_TRANSFER_TIMEOUT)
        self.deadline += byte_count / _MIN_TRANSFER_RATE
        try:
            yield
        finally:
            self._extend_deadline()

    def _get_database_path(self) -> Path | None:
        from sqlalchemy import make_url

        file_name = make_url(self.uri).database if self.uri.startswith("sqlite:") else None
        return Path(file_name).resolve() if file_name and not file_name.startswith((":", "file:")) else None

    def preload(self) -> None:
        """Do the slow part of `connect` for a local database, without any access to the store."""
        if database := self._get_database_path():
            import mlflow.store.model_registry.sqlalchemy_store
            import mlflow.store.tracking.sqlalchemy_store  # noqa: F401
            from sqlalchemy.orm import configure_mappers

            configure_mappers()
            if not database.exists():
                _create_empty_database(Path("mlruns").absolute())

    def connect_for_reading(self) -> None:
        """Connect without creating a database or an experiment."""
        database = self._get_database_path()
        if database and not database.exists():
            raise PostoptError("that database does not exist; set MLFLOW_TRACKING_URI to the store that has the recipe")
        self._extend_deadline()
        self.client = self._mlflow.MlflowClient(self.uri)
        if database and self.is_default:
            for experiment in self.client.search_experiments():
                _relocate_artifacts(database, experiment, requires_files=True)

    def connect(self) -> None:
        database = self._get_database_path()
        if database and not database.exists():
            _create_database(database)
        self._extend_deadline()
        self.client = self._mlflow.MlflowClient(self.uri)
        if not self.experiment_id:
            experiment = self._open_experiment(database if self.is_default else None)
            self.experiment_id = experiment.experiment_id
            if database and self.is_default:
                _relocate_artifacts(database, experiment)

    def _open_experiment(self, local_database: Path | None) -> Any:
        """Return the experiment by name. A deleted one keeps its name, so the next free number is appended."""
        default = f"/Shared/{DEFAULT_EXPERIMENT}" if self.uri.startswith("databricks") else DEFAULT_EXPERIMENT
        requested = name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or default
        for suffix in itertools.count(2):
            if (experiment := self.client.get_experiment_by_name(name)) is None:
                # As a URI, since MLflow misreads a plain path that holds `?`, `#` or `%`.
                location = local_database and (local_database.parent / "mlruns" / uuid.uuid4().hex).as_uri()
                try:
                    self.client.create_experiment(name, location, {"mlflow.experimentKind": "custom_model_development"})
                except self._mlflow.MlflowException as error:
                    if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another process has just created it
                        raise
                experiment = self.client.get_experiment_by_name(name)
            if experiment.lifecycle_stage == "active":
                break
            name = f"{requested}-{suffix}"
        if name != requested:
            LOGGER.warning(f"The MLflow experiment '{requested}' is deleted, so this run goes to '{name}'")
        return experiment

    def _make_name_distinct(self, run: Run) -> Run:
        """Append the start of the id if another run has the name. Of two concurrent runs, the later sees the other."""
        pattern = re.sub(r"[^\w /.\-]", "_", run.name)  # MLflow's filters have no escapes; `_` matches any character
        matches = self.client.search_runs([self.experiment_id], f"attributes.run_name LIKE '{pattern}'")
        if any(other.info.run_name == run.name and other.info.run_id != run.id for other in matches):
            run = Run(run.id, f"{run.name[: _MAX_RUN_NAME_LENGTH - 9]} {run.id[:8]}")
            self.client.update_run(run.id, name=run.name)
        return run

    @contextmanager
    def _start_run(self, name: str, parent: str | None) -> Iterator[Run]:
        """A run without `parent` is named by `MLFLOW_RUN`, or else gets a name that no other run has."""
        explicit_name = None if parent or self._active_run else os.environ.get("MLFLOW_RUN")
        name = (explicit_name or name)[:_MAX_RUN_NAME_LENGTH]
        parent_id = parent or (self._active_run and self._active_run.run_id)
        tags = {"mlflow.parentRunId": parent_id} if parent_id else {}
        run_id = self.client.create_run(self.experiment_id, tags=tags, run_name=name).info.run_id
        try:
            yield Run(run_id, name) if parent or explicit_name else self._make_name_distinct(Run(run_id, name))
        except Exception:
            self._extend_deadline()
            with suppress(Exception):  # the store itself may be gone
                self.client.set_terminated(run_id, "FAILED")
            raise
        self.client.set_terminated(run_id)
        self._extend_deadline()

    def write_run(self, record: RunRecord, parent: Run | None = None, finish: Finisher | None = None) -> str:
        """Return the id of the new run. `finish` is called before the run ends."""
        name = f"{record.name} ({parent.name})" if parent else record.name
        with self._start_run(name, parent.id if parent else None) as run:
            self.log_values(run.id, record.params, record.metrics)
            if record.dataset:
                self.log_dataset(run.id, *record.dataset)
            for file_name, text in record.texts.items():
                with self.allow_transfer():
                    self.client.log_text(run.id, text, file_name)
            for child in record.children:
                self.write_run(child, run)
            if finish:
                finish(self, run.id)
        return run.id

    def log_values(self, run_id: str, params: Mapping[str, Any], metrics: Sequence[tuple[str, float, int]]) -> None:
        entities, now = self._mlflow.entities, int(time.time() * 1000)
        texts = [entities.Param(key, redact_credentials(str(value))[:6000]) for key, value in params.items()]
        points = [entities.Metric(key, float(value), now, step) for key, value, step in metrics]
        while texts or points:
            self.client.log_batch(run_id, points[:_METRICS_PER_CALL], texts[:_PARAMS_PER_CALL])
            texts, points = texts[_PARAMS_PER_CALL:], points[_METRICS_PER_CALL:]
            self._extend_deadline()

    def log_dataset(self, run_id: str, name: str, path: str, digest: str, profile: Mapping[str, int]) -> None:
        """Record a data set as the run's input. Unlike `mlflow.data`, these entities do not import pandas."""
        entities, source = self._mlflow.entities, json.dumps({"uri": path})
        dataset = entities.Dataset(name[:_MAX_DATASET_NAME_LENGTH], digest, "local", source, None, json.dumps(profile))
        context = entities.InputTag("mlflow.data.context", "tuning")
        self.client.log_inputs(run_id, [entities.DatasetInput(dataset, [context])])
        self._extend_deadline()


def access_store(store: MlflowStore, operation: Callable[[], None]) -> str | None:
    """Run `operation` until it ends or the store's deadline passes. Returns why it failed, if it did."""
    failures = []

    def run_operation() -> None:
        try:
            with hide_run_links():
                operation()
        except Exception as error:  # stores, drivers and artifact back ends each have errors of their own
            failures.append(error)

    defaults = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false"}
    if store.is_default:  # MLflow resolves `models:/` with clients of its own
        defaults["MLFLOW_TRACKING_URI"] = store.uri
    unset_variables = {name for name in (_TIMEOUT_VARIABLE, *defaults) if not os.environ.get(name)}
    os.environ.update({name: defaults[name] for name in unset_variables & defaults.keys()})
    try:
        worker = threading.Thread(target=run_operation, daemon=True)
        worker.start()
        while worker.is_alive() and time.monotonic() < store.deadline:
            worker.join(0.2)
    finally:
        for name in unset_variables:
            os.environ.pop(name, None)
    if failures or worker.is_alive():
        cause = failures[0] if failures else "the request timed out"
        return str(cause).strip().split("\n")[0] or repr(cause)
    return None


def write_to_store(record: RunRecord, finish: Finisher | None = None) -> WriteResult:
    """Connect, and call `MlflowStore.write_run`."""
    store, run_ids = MlflowStore(), []

    def connect_and_write() -> None:
        store.connect()
        run_ids.append(store.write_run(record, finish=finish))

    if cause := access_store(store, connect_and_write):
        return WriteResult(None, redact_credentials(f"could not log to MLflow at {store.uri}: {cause}"))
    hint = f"View it with: mlflow ui --backend-store-uri {quote_argument(store.uri)}"
    summary = f"Logged to MLflow. {hint}" if store.is_default else f"Logged to MLflow at {store.uri}"
    return WriteResult(run_ids[0], redact_credentials(summary))
