"""Writing one run from a second process, which imports MLflow while a command does its work.

The imports take longer than a search, and would hold the GIL in a thread.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from yolo_postopt.integrations.mlflow.store import MlflowStore, RunRecord, WriteResult, write_to_store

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
    """Write `record`. Once this process has imported MLflow, it may have an active run that the worker lacks."""
    if _idle_workers and "mlflow" not in sys.modules and (process := _idle_workers.pop()).poll() is None:
        output = process.communicate(pickle.dumps(record))[0]
        return pickle.loads(output) if output else WriteResult(None, "could not log to MLflow: its process was ended")
    return write_to_store(record)


def _serve_request() -> None:
    output, sys.stdout = sys.stdout.buffer, sys.stderr
    with suppress(Exception):  # the write reports the same error
        MlflowStore().preload()
    with suppress(EOFError):  # the command was killed
        pickle.dump(write_to_store(pickle.load(sys.stdin.buffer)), output)
    output.flush()
    os._exit(0)  # unloading the modules would delay the command


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C ends a search, and its result is still logged
    _serve_request()
