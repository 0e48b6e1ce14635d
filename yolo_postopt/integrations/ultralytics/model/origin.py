"""Recognizing the weights that a recipe was tuned on, and warning about others."""

import mmap
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from ultralytics.engine.model import Model
from ultralytics.nn.autobackend import AutoBackend
from ultralytics.nn.modules import Conv

from yolo_postopt.inference.deployment import Recipe, RecipeSource
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.utils.files import PathLike, compute_fingerprint
from yolo_postopt.utils.logging import LOGGER
from yolo_postopt.utils.shell import format_command

_Recipe = TypeVar("_Recipe", bound=RecipeConfig)
_DIGEST_LENGTH = 8
_BRANCHED_LAYERS = {"Conv2", "RepConv", "RepVGGDW"}  # fusion adds up their branches
_SAMPLED_FILTER_COUNT = 16
_MIN_MAGNITUDE = 1e-4  # converters to half precision treat smaller values in different ways
# By part of a fingerprint, a layer of the head that has no batch normalization, so that fusion leaves it unchanged.
_BOX_LAYERS = {"box": "cv2.0.2", "box_e2e": "one2one_cv2.0.2"}
_HEAD_LAYERS = _BOX_LAYERS | {"class": "cv3.0.2", "class_e2e": "one2one_cv3.0.2", "query": "enc_score_head"}
# An ONNX `TensorProto` of float32 or float16 as it is serialized: data type, name, and the length of its raw data.
_ONNX_TENSOR = re.compile(
    rb"\x10([\x01\x0a])\x42.(?:model\.)+\d+\.((?:one2one_)?cv2\.0\.2)\.weight\x4a([\x80-\xff]{0,4}[\x00-\x7f])",
    re.DOTALL,
)
_ONNX_DTYPES = {b"\x01": "<f4", b"\x0a": "<f2"}
_recipe_sources: dict[Recipe, PathLike] = {}
_reported_fingerprints: dict[Recipe, list[str]] = {}


def compute_weights_fingerprint(model: Any) -> str | None:
    """Return digests of parts of the weights, as `body=1a2b3c4d box=...`; None for an export that has no such part.

    Fusion, precision and saving change no digest. A part can be absent: fusion deletes the unused one of two heads, and
    an ONNX export has the box layer only. Therefore compare with `has_other_weights`, not with `==`.

    Args:
        model: An Ultralytics model, its module, or the path of an export.
    """
    network = model.model if isinstance(model, Model) else model
    if isinstance(network, torch.nn.Module):
        digests = _digest_module(network)
    elif str(network).endswith(".onnx"):
        digests = _digest_onnx(Path(network))
    else:
        return None
    return " ".join(f"{part}={digest[:_DIGEST_LENGTH]}" for part, digest in digests.items()) or None


def has_other_weights(recipe: RecipeConfig, model: Any) -> bool:
    """Return whether `model` is known to differ from the weights that `recipe` was tuned on."""
    return _find_other_fingerprint(recipe, model) is not None


def load_recipe(source: RecipeSource) -> Recipe:
    """Load a recipe, and remember its `source` for the command that `warn_about_other_weights` suggests."""
    recipe = Recipe.load(source)
    if recipe.origin and not isinstance(source, Recipe):
        _recipe_sources[recipe] = source
    return recipe


def drop_origin(recipe: _Recipe) -> _Recipe:
    """Return `recipe` for a checkpoint or an export. Those are shared, and `origin` has costs and statistics."""
    return recipe.replace(origin=None)


def warn_about_other_weights(recipe: Recipe, model: Any, name: object, data: object = None, split: str = "val") -> None:
    """Warn if `recipe` was tuned on other weights than those of `model`, once per recipe and weights.

    Args:
        recipe: The recipe as it was loaded.
        model: An Ultralytics model, or the `AutoBackend` of a predictor or validator.
        name: The path that `model` was loaded from.
        data: The data YAML for the suggested command, if it is known.
        split: The split for that command.
    """
    if isinstance(model, AutoBackend):
        model = model.model if model.format == "pt" else name
    fingerprint = _find_other_fingerprint(recipe, model)
    if fingerprint is None:
        return
    reported = _reported_fingerprints.setdefault(recipe, [])
    if not all(_are_different(fingerprint, other) for other in reported):
        return
    reported.append(fingerprint)
    command = format_command(
        "yolo-postopt check",
        model=name or "MODEL.pt",
        postprocess=_recipe_sources.get(recipe, "RECIPE.yaml"),
        data=data or "DATA.yaml",
        **({} if split == "val" else {"split": split}),
    )
    LOGGER.warning(
        f"This recipe was tuned on other weights, so its thresholds may not fit this model. Test it with:\n  {command}"
    )


def _find_other_fingerprint(recipe: RecipeConfig, model: Any) -> str | None:
    if recipe.origin is None or recipe.origin.weights is None:
        return None
    fingerprint = compute_weights_fingerprint(model)
    return fingerprint if fingerprint and _are_different(fingerprint, recipe.origin.weights) else None


def _are_different(*fingerprints: str) -> bool:
    first, second = (dict(re.findall(r"(\w+)=(\w+)", fingerprint)) for fingerprint in fingerprints)
    return any(first[part] != second[part] for part in first.keys() & second.keys())


def _digest_values(values: np.ndarray) -> str:
    rounded = values.astype("<f2")
    return compute_fingerprint([np.where(np.abs(rounded) < _MIN_MAGNITUDE, 0, rounded).astype("<f2").tobytes()])


def _digest_module(module: Any) -> dict[str, str]:
    if not isinstance(getattr(module, "model", None), torch.nn.Sequential):
        return {}
    *body, head = module.model
    digests = {"body": compute_fingerprint(chunk for layer in body for chunk in _generate_sign_patterns(layer))}
    parameters = dict(head.named_parameters())
    for part, layer in _HEAD_LAYERS.items():
        weight = parameters.get(f"{layer}.weight")
        if weight is not None:
            # A class's bias is often edited or trained alone. An ONNX export is compared by the box weights only.
            tensors = [weight] if part in _BOX_LAYERS else [weight, parameters[f"{layer}.bias"]]
            digests[part] = _digest_values(
                torch.cat([tensor.flatten() for tensor in tensors]).float().numpy(force=True)
            )
    return digests


def _generate_sign_patterns(module: Any) -> Iterator[bytes]:
    """Yield per convolution the signs of its weights relative to each filter's first. Fusion only scales a filter."""
    if any(base.__name__ in _BRANCHED_LAYERS for base in type(module).__mro__):
        return
    if isinstance(module, Conv):
        signs = np.signbit(module.conv.weight[:_SAMPLED_FILTER_COUNT].flatten(1).float().numpy(force=True))
        yield (signs ^ signs[:, :1]).tobytes()
    for child in module.children():
        yield from _generate_sign_patterns(child)


def _digest_onnx(path: Path) -> dict[str, str]:
    """Return the digests of the box layers, except quantized ones. Parsing the file would load all weights."""
    if not path.is_file() or not path.stat().st_size:
        return {}
    parts = {layer: part for part, layer in _BOX_LAYERS.items()}
    digests = {}
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for match in list(_ONNX_TENSOR.finditer(content)):
            size = sum((byte & 0x7F) << 7 * index for index, byte in enumerate(match[3]))
            values = np.frombuffer(content[match.end() : match.end() + size], _ONNX_DTYPES[match[1]])
            digests[parts[match[2].decode()]] = _digest_values(values)
    return digests
