"""The pip requirements of a logged model. This package is bundled in it as a wheel, so no index needs to have it."""

import base64
import hashlib
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from yolo_postopt.recipe.presets import list_presets

_PINNED_DISTRIBUTIONS = ("mlflow", "ultralytics", "torch", "torchvision", "numba", "numpy", "opencv-python")
_PACKAGED_SUFFIXES = (".npz", ".py", ".html", ".css", ".js")  # not the caches or the demo's weights
_WHEEL_METADATA = b"Wheel-Version: 1.0\nGenerator: yolo-postopt\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def get_wheel_path() -> str:
    """Return the wheel's path within the model."""
    return f"wheels/yolo_postopt-{distribution('yolo-postopt').version}-py3-none-any.whl"


def list_requirements(runtimes: Sequence[str]) -> list[str]:
    """Pin the installed libraries that determine the detections. A local version, as in `+cpu`, is not on PyPI."""
    pins = {}
    for name in (*_PINNED_DISTRIBUTIONS, *runtimes):
        with suppress(PackageNotFoundError):
            pins[name] = distribution(name).version.partition("+")[0]
    return [*(f"{name}=={version}" for name, version in pins.items()), get_wheel_path()]


def _read_package_files() -> dict[str, bytes]:
    """Return the content of the installed package and of its presets, by path within a wheel."""
    package_directory = Path(__file__).parents[2]
    files = {}
    for file in sorted(package_directory.rglob("*.*")):
        if file.suffix in _PACKAGED_SUFFIXES:
            files[file.relative_to(package_directory.parent).as_posix()] = file.read_bytes()
    for file in list_presets().values():
        files[f"yolo_postopt_presets/{file.name}"] = file.read_bytes()
    return files


def write_wheel(path: Path) -> None:
    """Pack the installed package and its presets. A build tool cannot, because an installation has no build files."""
    installed = distribution("yolo-postopt")
    dist_info = f"yolo_postopt-{installed.version}.dist-info"
    files = _read_package_files()
    files[f"{dist_info}/METADATA"] = (installed.read_text("METADATA") or "").encode()
    files[f"{dist_info}/WHEEL"] = _WHEEL_METADATA
    record = [f"{name},sha256={_encode_digest(content)},{len(content)}\n" for name, content in files.items()]
    files[f"{dist_info}/RECORD"] = "".join([*record, f"{dist_info}/RECORD,,\n"]).encode()
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)


def _encode_digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
