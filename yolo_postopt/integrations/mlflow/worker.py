"""Writing one run from a second process, which imports MLflow while a command does its work.

The imports take longer than a search, and would hold the GIL in a thread.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from yolo_postopt.integrations.mlflow.store import MlflowStore, RunRecord, WriteResult, write_to_store

_idle_workers: list[tuple[subprocess.Popen[bytes], Path]] = []


@contextmanager
def start_worker() -> Iterator[None]:
    """Start the process that `write_run` uses within the block. It has the present environment and directory.

    Its result comes in a file, because anything that Python imports may print to standard output.
    """
    with tempfile.TemporaryDirectory() as directory:
        result_path = Path(directory, "result")
        command = [sys.executable, "-P", "-m", __name__, str(result_path)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
            _idle_workers.append((process, result_path))
            try:
                yield
            finally:
                _idle_workers.clear()
                process.kill()


def write_run(record: RunRecord) -> WriteResult:
    """Write `record`. Once this process has imported MLflow, it may have an active run that the worker lacks."""
    if not _idle_workers or "mlflow" in sys.modules:
        return write_to_store(record)
    process, result_path = _idle_workers.pop()
    if process.poll() is not None:
        return write_to_store(record)
    process.communicate(pickle.dumps(record))
    if process.returncode:
        return WriteResult(None, f"could not log to MLflow: its process ended with status {process.returncode}")
    return pickle.loads(result_path.read_bytes())


def _serve_request(result_path: Path) -> None:
    with suppress(Exception):  # the write reports the same error
        MlflowStore().preload()
    with suppress(EOFError):  # the command was killed
        result = write_to_store(pickle.load(sys.stdin.buffer))
        result_path.write_bytes(pickle.dumps(result))
    os._exit(0)  # unloading the modules would delay the command


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C ends a search, and its result is still logged
    _serve_request(Path(sys.argv[1]))
