"""What the tests expect of the installed Ultralytics. The product itself reads no version number for that."""

import shutil
from pathlib import Path

import ultralytics
from packaging.version import Version
from ultralytics import __version__

IS_LEGACY = Version(__version__) < Version("8.4.255")
RUNS_STREAMS_IN_TURN = Version(__version__) >= Version("8.4.277")


def find_yolo_script():
    """Return the `yolo` program of the imported release. `pip install --target` puts it beside the package."""
    return shutil.which("yolo", path=Path(ultralytics.__file__).parents[1] / "bin") or "yolo"
