"""Atomic writes, output directories and content hashes."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PathLike = str | os.PathLike[str]
DEFAULT_PROJECT = Path("runs", "postopt")


@contextmanager
def name_path_in_errors(path: PathLike) -> Iterator[None]:
    """Re-raise an `OSError` of the block with `path` as its file name.

    The error of a failed `write` has no file name, and the name of a temporary file would mislead the user.
    """
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


def write_atomically(path: Path, content: str) -> None:
    """Write a UTF-8 file. A crash or a full disk leaves either the old content or the new content.

    A file name in `content` need not be valid Unicode; such characters are replaced.
    """
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    with name_path_in_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("w", encoding="utf-8", errors="replace", newline="") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


@contextmanager
def create_output_directory(project: PathLike | None, name: str, exist_ok: bool) -> Iterator[Path]:
    """Create `project/name`, or `name-2` and so on if it exists. It is removed again if it stays empty."""
    project_directory = Path(project or DEFAULT_PROJECT).expanduser()
    for suffix in itertools.count(1):
        directory = project_directory / (name if suffix == 1 else f"{name}-{suffix}")
        directory.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            directory.mkdir(exist_ok=exist_ok)  # atomic, so two processes never get the same directory
            break
    try:
        yield directory
    finally:
        with suppress(OSError):
            directory.rmdir()


def hash_file(path: PathLike) -> bytes:
    """Return the SHA-256 digest of a file's content."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def compute_fingerprint(chunks: Iterable[bytes]) -> str:
    """Return 32 hexadecimal digits that identify a sequence of byte strings."""
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(len(chunk).to_bytes(8, "little") + chunk)
    return digest.hexdigest()[:32]
