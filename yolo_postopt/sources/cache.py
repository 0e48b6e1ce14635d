"""The cache of captures. A key covers the content of all that determines the candidates."""

import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from yolo_postopt.evaluation import storage
from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.utils.files import compute_fingerprint
from yolo_postopt.utils.logging import LOGGER

MAX_CACHE_BYTES = 10 * 2**30
_ABANDONED_SECONDS = 24 * 3600
_CAPTURE_NAME = re.compile(r"[0-9a-f]{32}")
_TEMPORARY_NAME = re.compile(rf"\.shards-[0-9a-f]{{32}}|{re.escape(storage.TEMPORARY_PREFIX)}\w{{8}}")


def get_cache_directory() -> Path:
    return storage.get_cache_root() / "captures"


def get_shard_directory(capture_directory: Path) -> Path:
    """Return where the shards of an unfinished capture are kept."""
    return capture_directory.with_name(f".shards-{capture_directory.name}")


def load_or_create_capture(
    key: Mapping[str, Any], generate_batches: Callable[[Path], Iterable[Capture]], split_name: str | None = None
) -> Capture:
    """Return the capture for the JSON-like `key`. If it is not cached, `generate_batches(directory)` creates it.

    With `split_name`, the use of the cache is logged.
    """
    text = json.dumps({**key, "format": storage.FORMAT_VERSION}, sort_keys=True, default=str)
    directory = get_cache_directory() / compute_fingerprint([text.encode()])
    if capture := storage.load_capture(directory):
        if split_name:
            LOGGER.info(f"Reusing the cached candidates of split '{split_name}'")
        with suppress(OSError):
            os.utime(directory)  # marks the entry as recently used
        return capture
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent, prefix=storage.TEMPORARY_PREFIX):
            _evict_entries()  # only once the directory has proved writable, and before the network starts
        storage.save_capture(generate_batches(directory), directory)
        if capture := storage.load_capture(directory):
            return capture
        raise OSError("the capture that was just written cannot be read back")
    except OSError as error:  # an error of `generate_batches` itself recurs below
        LOGGER.warning(f"The cache '{directory.parent}' cannot be written, so this capture stays in memory: {error}")
    return Capture.concatenate(list(generate_batches(directory)))


def _evict_entries() -> None:
    """Remove the least recently used captures beyond `MAX_CACHE_BYTES`, and the leftovers of killed processes.

    The directory may contain the user's own files, so only recognized entries are removed.
    """
    captures = []  # the modification time, the size in bytes and the directory of each
    for entry in get_cache_directory().iterdir():
        with suppress(OSError):  # another process may remove it concurrently
            modified = entry.stat().st_mtime
            if _TEMPORARY_NAME.fullmatch(entry.name) and time.time() - modified > _ABANDONED_SECONDS:
                shutil.rmtree(entry)
            elif _is_capture_directory(entry):
                byte_count = sum(file.stat().st_size for file in entry.iterdir())
                captures.append((modified, byte_count, entry))
    total_bytes = 0
    for _, byte_count, entry in sorted(captures, reverse=True):
        total_bytes += byte_count
        if total_bytes > MAX_CACHE_BYTES:
            shutil.rmtree(entry, ignore_errors=True)


def _is_capture_directory(path: Path) -> bool:
    return bool(_CAPTURE_NAME.fullmatch(path.name)) and all((path / name).is_file() for name in storage.MARKER_FILES)
