"""Saving the weights of a study for another machine."""

import copy
import pickle
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from ultralytics.engine.model import Model

from yolo_postopt.integrations.ultralytics.checkpoints import STATE_ATTRIBUTE
from yolo_postopt.integrations.ultralytics.model.adapter import read_member_checkpoint
from yolo_postopt.utils.errors import PostoptError

# Inference needs none of these. They hold paths of the training's machine, or a cached text encoder.
_OMITTED_ATTRIBUTES = ("args", "pt_path", "criterion", "clip_model", STATE_ATTRIBUTE)
# By the end of an export's name, the distributions that can run it.
_RUNTIMES = {
    ".onnx": ("onnx", "onnxruntime", "onnxruntime-gpu"),
    "_openvino_model": ("openvino",),
    ".engine": ("tensorrt", "tensorrt-cu12", "tensorrt-cu13"),
    ".tflite": ("ai-edge-litert",),
    ".mlpackage": ("coremltools",),
    ".mlmodel": ("coremltools",),
    ".mnn": ("MNN",),
    "_ncnn_model": ("ncnn",),
}


def _save_checkpoint(module: Any, train_args: Mapping[str, Any], path: Path) -> None:
    """Save `module` at its own precision, unlike `Model.save`, and without the training's paths and optimizer."""
    module = copy.deepcopy(module).cpu()
    for name in _OMITTED_ATTRIBUTES:
        if hasattr(module, name):
            delattr(module, name)
    module.yaml = {key: value for key, value in module.yaml.items() if key != "yaml_file"}
    arguments = {
        key: value for key, value in train_args.items() if key in ("task", "imgsz") or isinstance(value, int | float)
    }
    path.parent.mkdir(parents=True)
    torch.save({"model": module, "train_args": arguments}, path)


def save_weights(model: Model, directory: Path) -> Path:
    """Save `model` as it is in memory, or copy its export. The name is kept: Ultralytics infers the format from it."""
    source = Path(model.model_name)
    path = directory / source.absolute().name
    if isinstance(model.model, torch.nn.Module):
        path = path.with_suffix(".pt")
        try:
            _save_checkpoint(model.model, (model.ckpt or {}).get("train_args", {}) | {"task": model.task}, path)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise PostoptError(f"log_model=True cannot save the model '{model.model_name}': {error}") from None
    elif source.is_dir():
        shutil.copytree(source, path)
    elif source.is_file():
        directory.mkdir(parents=True)
        shutil.copyfile(source, path)
    else:
        raise PostoptError("log_model=True needs local weights, but model= is served remotely")
    return path


def save_member(source: Path, path: Path) -> None:
    """Save an ensemble member. As in inference, its pickle is not run."""
    checkpoint = read_member_checkpoint(source)
    _save_checkpoint(checkpoint.get("ema") or checkpoint["model"], checkpoint.get("train_args", {}), path)


def get_class_names(model: Model) -> tuple[str, ...] | None:
    """Return the names of a module's classes; None for an export, whose names cannot be changed in memory."""
    return tuple(map(str, model.names.values())) if isinstance(model.model, torch.nn.Module) else None


def list_runtimes(weights: Path) -> Sequence[str]:
    """Return the distributions, other than torch, that can run `weights`."""
    return next((names for ending, names in _RUNTIMES.items() if weights.name.lower().endswith(ending)), ())
