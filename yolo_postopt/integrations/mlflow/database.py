"""The files of a local store: a SQLite database, and the artifact directory `mlruns` beside it."""

import logging
import tempfile
from functools import cache
from pathlib import Path
from urllib.parse import urlparse

ARTIFACT_DIRECTORY = "mlruns"


def format_sqlite_uri(path: Path) -> str:
    from sqlalchemy import URL

    return URL.create("sqlite", database=path.as_posix()).render_as_string()


def parse_sqlite_uri(uri: str) -> Path | None:
    """Return the database file that a tracking URI names, or None for any other kind of store."""
    from sqlalchemy import make_url

    if not uri.startswith("sqlite:"):
        return None
    file_name = make_url(uri).database
    if not file_name or file_name.startswith((":", "file:")):
        return None
    return Path(file_name).resolve()


@cache
def _build_empty_database(working_directory: Path) -> bytes:
    """Run MLflow's migrations in a temporary file, and return its content.

    `working_directory` is only the key of the cache: MLflow stores it in the location of its default experiment.
    """
    import mlflow

    logger = logging.getLogger("mlflow")
    original_level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            path = Path(directory, "mlflow.db")
            mlflow.MlflowClient(format_sqlite_uri(path)).search_experiments()  # the first access creates the tables
            return path.read_bytes()
    finally:
        logger.setLevel(original_level)


def preload_database(path: Path) -> None:
    """Do the slow part of creating or opening the database at `path`, without any access to that file."""
    if path.exists():
        # No public call loads these modules without opening a database. The import takes over a second.
        import mlflow.store.tracking.sqlalchemy_store  # noqa: F401
    else:
        _build_empty_database(Path.cwd())


def create_database(path: Path) -> None:
    """Create MLflow's tables elsewhere, then link the file into place: a half-migrated database never recovers."""
    content = _build_empty_database(Path.cwd())
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}-") as staging_directory:
        staged_path = Path(staging_directory, path.name)
        staged_path.write_bytes(content)
        try:
            path.hardlink_to(staged_path)  # unlike a rename, it never replaces the store of a concurrent process
        except OSError:
            if not path.exists():  # a file system without links
                staged_path.rename(path)


def parse_local_location(location: str) -> Path | None:
    """Return the directory that an artifact location names, or None if the location is remote."""
    from urllib.request import url2pathname

    if location.startswith("file:"):
        return Path(url2pathname(urlparse(location).path))
    return Path(location) if Path(location).is_absolute() else None


def map_to_project(stored_path: Path, project_directory: Path) -> Path:
    """Return where a path below any `mlruns` lies in `project_directory`. Any other path is returned unchanged.

    MLflow stores absolute locations and has no call that changes them, so they go stale when a project is moved.
    """
    for parent in stored_path.parents:
        if parent.name == ARTIFACT_DIRECTORY:
            return project_directory / stored_path.relative_to(parent.parent)
    return stored_path
