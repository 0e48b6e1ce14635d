"""Downloading the recipe that a `runs:/` or `models:/` URI names."""

import atexit
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any

from yolo_postopt.integrations.mlflow.bundle import BUNDLE_PATH, MEMBER_DIRECTORY, RECIPE_FILE
from yolo_postopt.integrations.mlflow.database import map_to_project, parse_local_location
from yolo_postopt.integrations.mlflow.store import MlflowStore
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.yaml_io import parse_yaml, read_yaml_bytes

_downloaded_recipes: dict[tuple[str, str], Path] = {}  # by the store's URI and the recipe's
_lock = threading.Lock()


def download_recipe(uri: str) -> Path:
    """Return the recipe's file, which exists until the process ends. Only the first call contacts the store."""
    with _lock:
        try:
            store = MlflowStore.from_environment()
        except ModuleNotFoundError as error:  # a deployment may be installed without dependencies
            raise PostoptError(f"loading {uri} needs MLflow: {error}") from None
        key = (store.uri, uri)
        if key not in _downloaded_recipes:
            _downloaded_recipes[key] = store.run_operation(
                lambda: _connect_and_download(store, uri), f"could not load {uri} from MLflow"
            )
        return _downloaded_recipes[key]


def _connect_and_download(store: MlflowStore, uri: str) -> Path:
    store.connect_for_reading()
    directory = Path(tempfile.mkdtemp(prefix="yolo-postopt-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    if uri.startswith("runs:"):
        return _download_from_run(store, uri, directory)
    return _download_from_model(store, uri, directory)


def _list_members(path: Path) -> list[Path]:
    """Return the paths of the recipe's ensemble members, as the file spells them."""
    RecipeConfig.load(path)  # reports invalid content
    views = RecipeConfig.model_validate(parse_yaml(read_yaml_bytes(path), path)).views
    return [Path(view.model) for view in views if view.model]


def _follow_moved_project(store: MlflowStore, repository: Any) -> Any:
    """Return the artifact `repository`, or its counterpart in a default store that has been moved or copied."""
    stored_path = parse_local_location(repository.artifact_uri)
    if store.project_directory is None or stored_path is None:
        return repository
    from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

    current_path = map_to_project(stored_path, store.project_directory)
    return LocalArtifactRepository(current_path.as_uri()) if current_path.exists() else repository


def _download_file(store: MlflowStore, repository: Any, artifact_path: str, directory: Path) -> Path | None:
    """Return the path of the downloaded file, or None if the repository has no such file."""
    # `download_artifacts` does not tell a missing file from other failures.
    files = repository.list_artifacts(artifact_path.rpartition("/")[0] or None)
    if not any(file.path == artifact_path and not file.is_dir for file in files):
        return None
    with store.allow_transfer():
        return Path(repository.download_artifacts(artifact_path, str(directory)))


def _download_from_run(store: MlflowStore, uri: str, directory: Path) -> Path:
    from mlflow.store.artifact.runs_artifact_repo import RunsArtifactRepository

    run_id, artifact_path = RunsArtifactRepository.parse_runs_uri(uri)
    artifact_path = artifact_path or RECIPE_FILE
    run = store.client.get_run(run_id)
    repository = _follow_moved_project(store, RunsArtifactRepository(f"runs:/{run_id}").repo)
    path = _download_file(store, repository, artifact_path, directory)
    if path is None:
        raise PostoptError(f"the run '{run.info.run_name}' has no file '{artifact_path}'")
    if all(member.is_absolute() for member in _list_members(path)):
        return path
    # The members' paths are relative to the study's directory, so only its logged model has them.
    if not (run.outputs and run.outputs.model_outputs and artifact_path == RECIPE_FILE):
        raise PostoptError("the run lacks the members of this ensemble recipe; upload the study with log_model=True")
    return _download_from_model(store, f"models:/{run.outputs.model_outputs[0].model_id}", directory)


def _download_from_model(store: MlflowStore, uri: str, directory: Path) -> Path:
    from mlflow.store.artifact.models_artifact_repo import ModelsArtifactRepository

    model_name = uri.removeprefix("models:/")
    if not (model_name.startswith("m-") or "/" in model_name or "@" in model_name):
        raise PostoptError("expected models:/NAME/VERSION, models:/NAME@ALIAS or models:/MODEL_ID")
    repository = ModelsArtifactRepository(uri)
    if store.project_directory:
        repository = _follow_moved_project(store, repository.repo)
    path = _download_file(store, repository, f"{BUNDLE_PATH}/{RECIPE_FILE}", directory)
    if path is None:
        raise PostoptError("the model has no recipe; only one that was logged with log_model=True does")
    if _list_members(path):
        with store.allow_transfer():
            repository.download_artifacts(f"{BUNDLE_PATH}/{MEMBER_DIRECTORY}", str(directory))
    return path
