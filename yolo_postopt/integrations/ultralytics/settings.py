"""Ultralytics' `mlflow` setting, which a study of COCO files follows without importing torch."""

import json
import os
import sys
import tempfile
from pathlib import Path


def _list_settings_files() -> list[Path]:
    """Return the locations that Ultralytics' `get_user_config_dir` tries, in its order."""
    home = Path("~").expanduser()
    temporary_root = Path(tempfile.gettempdir())
    platform_roots = {"win32": home / "AppData" / "Roaming", "darwin": home / "Library" / "Application Support"}
    root = os.environ.get("YOLO_CONFIG_DIR") or platform_roots.get(sys.platform)
    directories = [Path(root or os.environ.get("XDG_CONFIG_HOME") or home / ".config").expanduser() / "Ultralytics"]
    if sys.platform != "win32":
        directories.append(temporary_root / f"Ultralytics-{os.getuid()}")
    return [directory / "settings.json" for directory in (*directories, temporary_root / "Ultralytics")]


def is_mlflow_enabled(option: bool | None) -> bool:
    """Return whether to log. The option `mlflow=` overrides Ultralytics' setting, whose default is true."""
    if option is not None:
        return option
    if utils := sys.modules.get("ultralytics.utils"):
        return bool(utils.SETTINGS.get("mlflow", True))
    path = next(filter(os.path.isfile, _list_settings_files()), None)
    try:
        return path is None or bool(json.loads(path.read_bytes()).get("mlflow", True))
    except (OSError, ValueError):  # Ultralytics resets such a file to its defaults
        return True
