"""The package's logger and progress bars.

The logger is a child of Ultralytics' logger, so it follows that logger's level and handlers. It has a handler of its
own for the commands that never import Ultralytics.
"""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from yolo_postopt.utils.redaction import redact_credentials

_INTERACTIVE_REFRESH_SECONDS = 0.1
_NON_INTERACTIVE_REFRESH_SECONDS = 30
_PARENT = logging.getLogger("ultralytics")
LOGGER = _PARENT.getChild("postopt")


class _FallbackHandler(logging.Handler):
    """Prints records to standard output while Ultralytics' logger has no handler."""

    def emit(self, record: logging.LogRecord) -> None:
        if not _PARENT.handlers:
            text = record.getMessage()
            if record.levelno >= logging.WARNING:
                text = f"WARNING {text}"
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg = redact_credentials(record.getMessage())
    record.args = ()
    return True


LOGGER.addHandler(_FallbackHandler())
LOGGER.addFilter(_redact_record)
_PARENT.addFilter(_redact_record)  # Ultralytics logs the URLs that this package passes to it
if not _PARENT.handlers:
    _is_verbose = os.environ.get("YOLO_VERBOSE", "true").strip().lower() in ("1", "true", "yes", "on", "y", "t")
    _default_level = logging.INFO if _is_verbose else logging.ERROR
    _PARENT.setLevel(_PARENT.level or _default_level)
    _PARENT.propagate = False


@contextmanager
def suppress_info_messages() -> Iterator[None]:
    """Within the block, this package and Ultralytics log only warnings and errors."""
    level = _PARENT.level
    _PARENT.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        _PARENT.setLevel(level)


def create_progress_bar(description: str, items: Iterable[Any] | None = None, total: int | None = None) -> tqdm:
    """Return a progress bar on standard output, which is hidden if the logger is silenced."""
    is_interactive = sys.stdout.isatty() or "ipykernel" in sys.modules
    interval = _INTERACTIVE_REFRESH_SECONDS if is_interactive else _NON_INTERACTIVE_REFRESH_SECONDS
    is_hidden = not LOGGER.isEnabledFor(logging.INFO)
    return tqdm(items, description, total, file=sys.stdout, mininterval=interval, disable=is_hidden)
