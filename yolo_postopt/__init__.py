"""Tuned post-processing for Ultralytics YOLO."""

import os
from importlib import import_module

from yolo_postopt.recipe.uris import DOWNLOADERS

TYPE_CHECKING = False  # importing `typing` would slow down the start of `yolo`
if TYPE_CHECKING:
    from yolo_postopt import ops
    from yolo_postopt.applying import apply
    from yolo_postopt.checking import Check, check
    from yolo_postopt.comparing import compare
    from yolo_postopt.diagnosing import Diagnosis, doctor
    from yolo_postopt.inference.deployment import Recipe
    from yolo_postopt.inspecting import inspect
    from yolo_postopt.plugin import predictor, register, tune_callback, validator
    from yolo_postopt.structures.detections import Detections
    from yolo_postopt.tuning import Study, tune
    from yolo_postopt.utils.errors import PostoptError

__all__ = [
    "Check",
    "Detections",
    "Diagnosis",
    "PostoptError",
    "Recipe",
    "Study",
    "apply",
    "check",
    "compare",
    "doctor",
    "inspect",
    "ops",
    "predictor",
    "register",
    "tune",
    "tune_callback",
    "validator",
]

# Names are imported on first use, so that a deployment never imports torch.
_MODULES = {
    "Check": "checking",
    "Detections": "structures.detections",
    "Diagnosis": "diagnosing",
    "PostoptError": "utils.errors",
    "Recipe": "inference.deployment",
    "Study": "tuning",
    "apply": "applying",
    "check": "checking",
    "compare": "comparing",
    "doctor": "diagnosing",
    "inspect": "inspecting",
    "predictor": "plugin",
    "register": "plugin",
    "tune": "tuning",
    "tune_callback": "plugin",
    "validator": "plugin",
}


def _download_from_mlflow(uri: str) -> os.PathLike[str]:
    from yolo_postopt.integrations.mlflow.downloads import download_recipe

    return download_recipe(uri)


DOWNLOADERS.update(dict.fromkeys(("runs:/", "models:/"), _download_from_mlflow))


def __getattr__(name: str) -> object:
    if name == "ops":
        return import_module("yolo_postopt.ops")
    if name == "__version__":
        return import_module("importlib.metadata").version("yolo-postopt")
    if name not in _MODULES:
        raise AttributeError(f"module 'yolo_postopt' has no attribute '{name}'")
    return getattr(import_module(f"yolo_postopt.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
