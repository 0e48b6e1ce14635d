"""Locating presets and recipe files."""

import os
from functools import cache
from pathlib import Path

from yolo_postopt.recipe.uris import find_downloader
from yolo_postopt.utils.errors import PostoptError, create_unknown_name_error
from yolo_postopt.utils.files import PathLike
from yolo_postopt.utils.validation import normalize_name


@cache
def list_presets() -> dict[str, Path]:
    """Return the presets' files by name. The wheel installs the repository's `recipes/` beside the package."""
    root = Path(__file__).parents[2]
    installed_directory = root / "yolo_postopt_presets"
    directory = installed_directory if installed_directory.is_dir() else root / "recipes"
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def locate_recipe(source: PathLike) -> Path:
    """Return the file for a preset's name, a path, or an MLflow URI."""
    download = find_downloader(source)
    if download:
        return Path(download(os.fspath(source)))
    if isinstance(source, str):
        preset_name = normalize_name(source).replace("_", "-")
        if preset_name in list_presets():
            return list_presets()[preset_name]
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        raise PostoptError(f"'{path}' is a directory, not a recipe file")
    if path.suffix or len(path.parts) > 1:
        raise PostoptError(f"recipe file '{path}' does not exist")
    raise create_unknown_name_error("preset", source, list_presets())
