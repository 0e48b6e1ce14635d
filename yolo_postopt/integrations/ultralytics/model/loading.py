"""Loading a model and the description of its data, and fingerprinting the model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from ultralytics import YOLO
from ultralytics.data.utils import check_det_dataset
from ultralytics.engine.model import Model

from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.integrations.ultralytics import upstream
from yolo_postopt.integrations.ultralytics.arguments import resolve_arguments
from yolo_postopt.integrations.ultralytics.model.adapter import ModelAdapter, has_quantized_layers, validate_task
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.files import compute_fingerprint, hash_file

Role = Literal["validator", "predictor"]
_MODEL_FAMILIES = ("YOLO", "YOLOWorld", "YOLOE", "RTDETR")


def get_default_class(model: Any, role: Role) -> Any:
    """Return the validator or predictor class of `model`, or raise `PostoptError` if it cannot take a recipe."""
    validate_task(model.task)
    family = next(base.__name__ for base in type(model).__mro__ if base.__module__.startswith("ultralytics."))
    if family not in _MODEL_FAMILIES:
        raise PostoptError(f"{family} models are not supported. Supported: {', '.join(_MODEL_FAMILIES)}")
    return model.task_map[model.task][role]


def load_model(model: Any, task: str | None = None) -> Model:
    """Return the Ultralytics model at the path `model`, or `model` itself if it is one."""
    try:
        return model if isinstance(model, Model) else YOLO(str(model), task=task)
    except ConnectionError as error:  # its traceback would show the credentials of the URL
        raise PostoptError(f"model={model}: {error}") from None


def resolve_member_paths(members: Sequence[Any]) -> list[Path]:
    """Return the file of each ensemble member, which is a path or an Ultralytics model."""
    return [Path(getattr(member, "ckpt_path", member)).resolve() for member in members]


def load_adapter(model: Model, arguments: Mapping[str, Any], flip_idx: Sequence[int] | None = None) -> ModelAdapter:
    """Set `model` up as predict does with these arguments."""
    predictor = get_default_class(model, "predictor")(overrides={**model.overrides, **arguments, "mode": "predict"})
    predictor.setup_model(model.model, verbose=False)
    adapter = ModelAdapter.from_model(predictor.model, task=model.task, imgsz=predictor.args.imgsz, flip_idx=flip_idx)
    adapter.reserve_detections(predictor.args.max_det)
    return adapter


def load_adapter_for_recipe(model: Model, recipe: Recipe, arguments: Mapping[str, Any]) -> tuple[ModelAdapter, Recipe]:
    """Set `model` up as predict does for `recipe`, and return it and the recipe with `arguments` applied."""
    resolved_arguments = {**arguments, **resolve_arguments(recipe, arguments, "predict")}
    adapter = load_adapter(model, resolved_arguments, recipe.input_config.flip_idx)
    adapter.validate_precision(arguments.get("quantize"))
    adapter.warn_about_built_in_nms(recipe)
    return adapter, adapter.adapt_recipe(recipe, arguments, is_agnostic=bool(arguments.get("agnostic_nms")))


def validate_exportable(model: Model) -> None:
    """Raise `PostoptError` unless a recipe can be exported with `model`."""
    if not isinstance(model.model, torch.nn.Module):
        raise PostoptError(f"'{model.model_name}' is an export already; a recipe is exported with the .pt file")
    if has_quantized_layers(model.model):
        raise PostoptError(
            f"'{model.model_name}' is from a quantization-aware training, so its export would have 8 bits. Export it "
            "without postprocess=, tune on that file, and run the recipe beside it"
        )
    if "RTDETR" in type(model.model.model[-1]).__name__:
        raise PostoptError("an RT-DETR model cannot be exported with a recipe: its clients expect another output")


def load_data(data: object, split: str) -> dict[str, Any]:
    """Return the content of a data YAML, with absolute paths."""
    location = str(data)
    try:
        if not location.endswith((".yaml", ".yml")):
            convert_ndjson = upstream.import_name(
                "data.utils:convert_ndjson_to_yolo_if_needed", "a file other than YAML"
            )
            location = str(convert_ndjson(location))
        with upstream.disable_font_download():
            return check_det_dataset(location, split=split)
    except (OSError, SyntaxError, TypeError, ValueError, AssertionError) as error:
        raise PostoptError(f"data={data}: {str(error).strip()}") from None


def compute_model_fingerprint(model: Model, members: Sequence[Path]) -> str:
    """Return a digest of all weights. Those in memory take precedence over their file, as they may have changed."""
    module = model.model
    if isinstance(module, torch.nn.Module):
        prompts: list[Any] = [getattr(module, name, None) for name in ("txt_feats", "pe")]
        tensors = [*module.state_dict().values(), *(prompt for prompt in prompts if torch.is_tensor(prompt))]
        chunks = [tensor.float().numpy(force=True).tobytes() for tensor in tensors]
    else:
        path = Path(model.model_name)
        files = sorted(path.rglob("*")) if path.is_dir() else [path]
        chunks = [hash_file(file) for file in files if file.is_file()]
    return compute_fingerprint([*chunks, *map(hash_file, members)])
