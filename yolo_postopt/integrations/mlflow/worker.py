"""Writing one run from a second process, which imports MLflow while a command does its work.

The imports take longer than a search, and would hold the GIL in a thread.
"""

import base64
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from yolo_postopt.integrations.mlflow.database import parse_sqlite_uri, preload_database
from yolo_postopt.integrations.mlflow.store import MlflowStore, StoreError
from yolo_postopt.integrations.mlflow.writing import RunRecord, WriteResult, write_to_store

_idle_workers: list[subprocess.Popen[bytes]] = []


@contextmanager
def start_worker() -> Iterator[None]:
    """Start the process that `write_run` uses within the block. It has the present environment and directory."""
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        _idle_workers.append(process)
        try:
            yield
        finally:
            _idle_workers.clear()
            process.kill()


def write_run(record: RunRecord) -> WriteResult:
    """Write `record`: from the worker if one is waiting, and otherwise from this process.

    Raises:
        StoreError: If the store cannot be written.
    """
    # Once this process has imported MLflow, it may have an active run that the worker lacks.
    if not _idle_workers or "mlflow" in sys.modules:
        return write_to_store(record)
    process = _idle_workers.pop()
    if process.poll() is not None:
        return write_to_store(record)
    output, _ = process.communicate(pickle.dumps(record))
    if process.returncode:
        raise StoreError(f"could not log to MLflow: its process ended with status {process.returncode}")
    # Anything that Python imports may print, so the response is only the last line.
    response = pickle.loads(base64.b64decode(output.splitlines()[-1]))
    if isinstance(response, StoreError):
        raise response
    return response


def _serve_request() -> None:
    """Read a `RunRecord` from standard input, write it, and print the `WriteResult` or the `StoreError`."""
    with suppress(Exception):  # the write reports the same error
        database = parse_sqlite_uri(MlflowStore.from_environment().uri)
        if database:
            preload_database(database)
    try:
        record = pickle.load(sys.stdin.buffer)
    except EOFError:  # the command was killed
        return
    response: WriteResult | StoreError
    try:
        response = write_to_store(record)
    except StoreError as error:
        response = error
    with suppress(BrokenPipeError):  # the command was killed
        print("\n" + base64.b64encode(pickle.dumps(response)).decode(), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C ends a search, and its result is still logged
    _serve_request()
    os._exit(0)  # unloading the modules would delay the command
