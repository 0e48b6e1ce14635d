"""The content of a run as plain data, and writing it to a store."""

import json
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from yolo_postopt.integrations.mlflow.parameters import MetricPoint
from yolo_postopt.integrations.mlflow.store import MlflowStore
from yolo_postopt.utils.logging import LOGGER
from yolo_postopt.utils.redaction import redact_credentials
from yolo_postopt.utils.shell import quote_argument

_METRICS_PER_CALL = 900
_PARAMS_PER_CALL = 100
_MAX_PARAM_LENGTH = 6000
_MAX_RUN_NAME_LENGTH = 250
_MAX_DATASET_NAME_LENGTH = 500

RunCallback = Callable[[MlflowStore, str], None]  # receives the store and the id of a run


@dataclass(frozen=True, kw_only=True)
class DatasetRecord:
    """The data set that is a run's input. `profile` has its counts of images and labels."""

    name: str
    path: str
    digest: str
    profile: Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The content of a run. `texts` has each artifact's content by file name."""

    name: str
    params: Mapping[str, Any]
    metrics: Sequence[MetricPoint]
    texts: Mapping[str, str] = field(default_factory=dict)
    dataset: DatasetRecord | None = None
    children: Sequence["RunRecord"] = ()


class WriteResult(NamedTuple):
    """The id of a new run, and the messages about it. They are data, so that the worker can send them."""

    run_id: str
    summary: str
    warning: str | None

    def log_messages(self) -> None:
        """Show the messages. The logger masks the credentials of the store's URI in them."""
        if self.warning:
            LOGGER.warning(self.warning)
        LOGGER.info(self.summary)


class _Run(NamedTuple):
    id: str
    name: str


def write_to_store(record: RunRecord, before_end: RunCallback | None = None) -> WriteResult:
    """Write `record` from this process, and call `before_end` while the run is still open.

    Raises:
        StoreError: If the store cannot be written.
    """
    store = MlflowStore.from_environment()

    def connect_and_write() -> str:
        store.connect_for_writing()
        return _write_top_level_run(store, record, before_end)

    run_id = store.run_operation(connect_and_write, "could not log to MLflow")
    if store.project_directory:
        summary = f"Logged to MLflow. View it with: mlflow ui --backend-store-uri {quote_argument(store.uri)}"
    else:
        summary = f"Logged to MLflow at {store.uri}"
    return WriteResult(run_id, summary, store.warning)


def _write_top_level_run(store: MlflowStore, record: RunRecord, before_end: RunCallback | None) -> str:
    """Return the id of the new run. It is named by `MLFLOW_RUN`, or else gets a name that no other run has."""
    explicit_name = None if store.active_run_id else os.environ.get("MLFLOW_RUN")
    with _start_run(store, explicit_name or record.name, store.active_run_id) as created_run:
        run = created_run if explicit_name else _make_name_distinct(store, created_run)
        _write_content(store, run, record)
        if before_end:
            before_end(store, run.id)
    return run.id


@contextmanager
def _start_run(store: MlflowStore, name: str, parent_id: str | None) -> Iterator[_Run]:
    """Create a run, and end it with the block: as failed if the block raises."""
    name = name[:_MAX_RUN_NAME_LENGTH]
    tags = {"mlflow.parentRunId": parent_id} if parent_id else {}
    run_id = store.client.create_run(store.experiment_id, tags=tags, run_name=name).info.run_id
    try:
        yield _Run(run_id, name)
    except Exception:
        store.extend_deadline()
        with suppress(Exception):  # the store itself may be gone
            store.client.set_terminated(run_id, "FAILED")
        raise
    store.client.set_terminated(run_id)
    store.extend_deadline()


def _make_name_distinct(store: MlflowStore, run: _Run) -> _Run:
    """Append the start of the id if another run has the name. Of two concurrent runs, the later sees the other."""
    pattern = re.sub(r"[^\w /.\-]", "_", run.name)  # MLflow's filters have no escapes; `_` matches any character
    matches = store.client.search_runs([store.experiment_id], f"attributes.run_name LIKE '{pattern}'")
    if not any(other.info.run_name == run.name and other.info.run_id != run.id for other in matches):
        return run
    suffix = f" {run.id[:8]}"
    name = run.name[: _MAX_RUN_NAME_LENGTH - len(suffix)] + suffix
    store.client.update_run(run.id, name=name)
    return _Run(run.id, name)


def _write_content(store: MlflowStore, run: _Run, record: RunRecord) -> None:
    _log_values(store, run.id, record)
    if record.dataset:
        _log_dataset(store, run.id, record.dataset)
    for file_name, text in record.texts.items():
        with store.allow_transfer():
            store.client.log_text(run.id, text, file_name)
    for child in record.children:
        with _start_run(store, f"{child.name} ({run.name})", run.id) as child_run:
            _write_content(store, child_run, child)


def _log_values(store: MlflowStore, run_id: str, record: RunRecord) -> None:
    """Log the parameters and the metrics, in batches of the size that a store accepts."""
    from mlflow.entities import Metric, Param

    timestamp = int(time.time() * 1000)
    params = [Param(key, redact_credentials(str(value))[:_MAX_PARAM_LENGTH]) for key, value in record.params.items()]
    metrics = [Metric(point.key, point.value, timestamp, point.step) for point in record.metrics]
    while params or metrics:
        store.client.log_batch(run_id, metrics[:_METRICS_PER_CALL], params[:_PARAMS_PER_CALL])
        metrics = metrics[_METRICS_PER_CALL:]
        params = params[_PARAMS_PER_CALL:]
        store.extend_deadline()


def _log_dataset(store: MlflowStore, run_id: str, record: DatasetRecord) -> None:
    """Record a data set as the run's input. Unlike `mlflow.data`, these entities do not import pandas."""
    from mlflow.entities import Dataset, DatasetInput, InputTag

    dataset = Dataset(
        name=record.name[:_MAX_DATASET_NAME_LENGTH],
        digest=record.digest,
        source_type="local",
        source=json.dumps({"uri": record.path}),
        profile=json.dumps(record.profile),
    )
    store.client.log_inputs(run_id, [DatasetInput(dataset, [InputTag("mlflow.data.context", "tuning")])])
    store.extend_deadline()
