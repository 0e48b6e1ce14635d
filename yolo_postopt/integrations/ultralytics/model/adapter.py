"""A loaded model, described by `InputSpec` and `OutputSpec`, with its input and output as NumPy arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from ultralytics.nn.autobackend import AutoBackend
from ultralytics.utils.checks import check_imgsz

from yolo_postopt.inference.decoding import ForwardOutput
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.preprocessing import stack_inputs
from yolo_postopt.integrations.ultralytics import upstream
from yolo_postopt.integrations.ultralytics.arguments import normalize_precision, override_input, override_steps
from yolo_postopt.integrations.ultralytics.model.raw_output import (
    drop_low_confidence_anchors,
    round_corners_to_half,
    unwrap_predictions,
    unwrap_prototypes,
)
from yolo_postopt.recipe.views import MAX_INPUT_SIDE
from yolo_postopt.structures.model_spec import DEFAULT_MAX_DET, TASKS, InputSpec, ModelSpec, OutputSpec
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.logging import LOGGER

BUILT_IN_NMS_WARNING = (
    "this export has NMS built in, so the boxes that it suppressed are gone: soft_nms, diou_nms, wbf, vote, rescore "
    "and a looser nms can no longer help, and refine much less. A stricter nms, inter_class_nms and higher "
    "thresholds still can. Export without nms=True to use every step."
)
RECIPE_METADATA_KEY = "recipe"
_COCO_FLIP_IDX = (0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15)


def validate_task(task: str) -> None:
    if task not in TASKS:
        raise PostoptError(f"post-processing works on boxes, and task '{task}' has none. Supported: {', '.join(TASKS)}")


@dataclass(kw_only=True, eq=False)
class ModelAdapter:
    """A network that is ready to run.

    Attributes:
        model: An `AutoBackend`, or the bare module that a trainer validates.
        forward: Its method as it was on loading, because a validator may replace it.
        head: The last layer of a module; None for an export.
        has_names: Whether `names` are the model's own, which an export without metadata lacks.
        precision: The value of `quantize` that describes how it runs.
        max_batch_size: The batch size of an export that takes no larger one.
        max_det: The number of boxes that `reserve_detections` has made an NMS-free head output.
    """

    model: Any
    forward: Callable[[torch.Tensor], Any]
    head: Any
    names: tuple[str, ...]
    has_names: bool
    is_export: bool
    is_detr: bool
    has_built_in_nms: bool
    device: torch.device
    is_half: bool
    precision: int | str
    channels: int
    input_spec: InputSpec
    output_spec: OutputSpec
    max_batch_size: int | None
    max_det: int | None = None

    @classmethod
    def from_model(
        cls, model: Any, *, task: str, imgsz: int | Sequence[int], flip_idx: Sequence[int] | None = None
    ) -> Self:
        """Describe an `AutoBackend` or a bare module, or raise `PostoptError` if it cannot take a recipe."""
        model_format = getattr(model, "format", None)
        is_export = model_format not in (None, "pt")
        module = model.model if model_format == "pt" else model
        metadata = model.metadata if is_export else {}
        if RECIPE_METADATA_KEY in metadata:
            raise PostoptError("this export has a recipe built in, and takes no other; use its .pt file for that")
        head = module.model[-1] if not is_export and hasattr(module, "model") else None
        is_detr = "RTDETR" in metadata.get("head", type(head).__name__)
        export_arguments = metadata.get("args", {})
        has_built_in_nms = bool(export_arguments.get("nms"))
        is_half = bool(getattr(model, "fp16", False))
        input_spec = _create_input_spec(model, imgsz, is_export=is_export, is_detr=is_detr)
        # `AutoBackend` would split a larger batch by calling its `forward`, which a validator may have replaced.
        has_fixed_batch = is_export and (input_spec.is_fixed or has_built_in_nms or model_format == "engine")
        adapter = cls(
            model=model,
            forward=model.forward,
            head=head,
            names=tuple(str(name) for _, name in sorted(model.names.items())),
            has_names=not is_export or bool(metadata.get("names")),
            is_export=is_export,
            is_detr=is_detr,
            has_built_in_nms=has_built_in_nms,
            device=model.device if model_format else next(model.parameters()).device,
            is_half=is_half,
            precision=_get_precision(None if is_export else module, export_arguments.get("quantize"), is_half=is_half),
            channels=int(getattr(model, "channels", None) or getattr(module, "yaml", {}).get("channels", 3)),
            input_spec=input_spec,
            output_spec=_create_output_spec(model, head, task, flip_idx, is_detr=is_detr),
            max_batch_size=model.batch if has_fixed_batch else None,
        )
        if is_export and not adapter.output_spec.is_nms_free:
            adapter._infer_layout()
        return adapter

    def _infer_layout(self) -> None:
        """Correct `output_spec` by the shape of an export's output, as Ultralytics does. Metadata may be incomplete."""
        output = self.forward(self.to_tensor([np.zeros((*self.input_spec.imgsz, self.channels), np.uint8)]))
        spec = self.output_spec.infer_layout(unwrap_predictions(output).shape[1:])
        if spec.is_nms_free or not self.has_names:
            self.output_spec = spec
        if not (spec.is_nms_free or self.has_names):
            self.names = self.names[: spec.class_count]

    def create_model_spec(self, recipe: Recipe | None = None, **defaults: Any) -> ModelSpec:
        """Return the model's classes with these `defaults`. An export without names takes those of a tuned `recipe`."""
        names = recipe.names if recipe and recipe.is_tuned and not self.has_names else self.names
        return ModelSpec(names, predict_iou=upstream.get_predict_iou(), **defaults)

    def adapt_recipe(self, recipe: Recipe, explicit: Mapping[str, Any], *, is_agnostic: bool = False) -> Recipe:
        """Return `recipe` with the caller's `explicit` arguments, or raise `PostoptError` if it does not fit."""
        is_nms_free = self.output_spec.is_nms_free
        recipe = override_input(recipe, explicit)
        recipe.input_config.validate_output_type(is_nms_free)
        if self.input_spec.is_fixed:
            recipe.input_config.validate_fixed_size(self.input_spec.imgsz)
        return override_steps(recipe, explicit, is_agnostic=is_agnostic, is_nms_free=is_nms_free)

    def validate_precision(self, quantize: int | str | None) -> None:
        """Raise `PostoptError` unless the network runs at the precision `quantize`, which Ultralytics may ignore."""
        if quantize is None:
            return
        requested = normalize_precision(quantize)
        if requested == self.precision:
            return
        advice = f"Export the model with quantize={requested}, and pass that file as model="
        if requested == 16:
            advice = f"A .pt file runs in 16 bits on a GPU only. {advice}"
        raise PostoptError(
            f"quantize={quantize} cannot be used: on the device {self.device}, this model runs at "
            f"quantize={self.precision}. {advice}, or leave the argument out"
        )

    def warn_about_built_in_nms(self, recipe: Recipe | None = None) -> None:
        if self.has_built_in_nms and not (recipe and recipe.is_ultralytics_nms):
            LOGGER.warning(BUILT_IN_NMS_WARNING)

    def reserve_detections(self, max_det: int | None) -> None:
        """Make an NMS-free head output at least `max_det` boxes per image."""
        if getattr(self.model, "format", None) == "pt" and self.model.end2end:
            self.max_det = max(max_det or 0, self.max_det or DEFAULT_MAX_DET)
            self.model.model.set_head_attr(max_det=self.max_det)

    def reset_anchors(self) -> None:
        """Make an RT-DETR head recompute its anchors, which its checkpoint stores in half precision."""
        if hasattr(self.head, "shapes"):
            self.head.shapes = []

    def to_tensor(self, inputs: Sequence[np.ndarray]) -> torch.Tensor:
        """Return BGR arrays of one size as the network's input."""
        batch = torch.from_numpy(stack_inputs(inputs)).to(self.device)
        return (batch.half() if self.is_half else batch.float()).div_(255)

    def store_outputs(self, raw_output: Any, outputs: Sequence[ForwardOutput], min_score: float) -> None:
        """Fill `outputs` from what the network returned for their batch, with one transfer to the host."""
        spec = self.output_spec
        tensor = unwrap_predictions(raw_output)
        prototypes = unwrap_prototypes(raw_output) if spec.task == "segment" else None
        if self.is_export:  # TensorRT and ONNX Runtime on CUDA write every output to the same memory
            tensor = tensor.clone()
            prototypes = None if prototypes is None else prototypes.clone()
        has_half_corners = tensor.dtype == torch.float16 and not spec.is_nms_free and spec.task != "obb"
        kept_anchors = None
        if tensor.device.type != "cpu" and not spec.is_nms_free:
            tensor, kept_anchors = drop_low_confidence_anchors(tensor, spec.class_count, min_score)
        values = np.ascontiguousarray(tensor.float().numpy(force=True))
        if has_half_corners and upstream.rounds_corners_to_half():
            round_corners_to_half(values)
        for index, output in enumerate(outputs):
            output.values = values[index]
            output.prototypes = None if prototypes is None else prototypes[index]
            output.kept_anchors = None if kept_anchors is None else kept_anchors[index]

    def load_member(self, path: Path, imgsz: Sequence[int] | None) -> "ModelAdapter":
        """Load another model of an ensemble onto the same device. It is never downloaded, and its pickle is not run."""
        if not path.is_file():
            raise PostoptError(f"ensemble member '{path}' does not exist")
        if path.suffix != ".pt":
            raise PostoptError(f"ensemble member '{path}' must be a .pt file")
        try:
            checkpoint = read_member_checkpoint(path)
        except TypeError as error:
            raise PostoptError(f"ensemble member '{path}' cannot be loaded as weights only: {error}") from None
        module = (checkpoint.get("ema") or checkpoint["model"]).float().eval()
        task = upstream.import_name("nn.tasks:guess_model_task", "an ensemble")(module)
        if task != self.output_spec.task:
            raise PostoptError(f"ensemble member '{path}' is a {task} model, not a {self.output_spec.task} model")
        backend = AutoBackend(module, device=self.device, fp16=self.is_half, verbose=False, end2end=False).eval()
        size = imgsz or checkpoint.get("train_args", {}).get("imgsz") or self.input_spec.imgsz
        return ModelAdapter.from_model(backend, task=task, imgsz=size, flip_idx=self.output_spec.flip_idx)


def has_quantized_layers(module: torch.nn.Module) -> bool:
    """Return whether `module` comes from a quantization-aware training, so that it rounds to 8 bits."""
    return any(type(layer).__name__ == "QuantConv2d" for layer in module.modules())


def read_member_checkpoint(path: Path) -> dict[str, Any]:
    """Return the checkpoint of an ensemble member, without running its pickle."""
    load_safely = upstream.import_name("nn.tasks:torch_safe_load", "an ensemble")
    return load_safely(str(path.resolve()), safe_only=True)[0]


def _get_precision(module: torch.nn.Module | None, exported_precision: int | str | None, *, is_half: bool) -> int | str:
    if exported_precision not in (None, 32):
        return exported_precision
    if module is not None and has_quantized_layers(module):
        return 8
    return 16 if is_half else 32


def _create_input_spec(model: Any, imgsz: int | Sequence[int], *, is_export: bool, is_detr: bool) -> InputSpec:
    is_backend = hasattr(model, "format")
    stride = model.stride if is_backend else max(int(model.stride.max()), 32)
    is_fixed = is_export and not getattr(model, "dynamic", False)
    height, width = check_imgsz(getattr(model, "imgsz", imgsz) if is_fixed else imgsz, stride=stride, min_dim=2)
    if max(height, width) > MAX_INPUT_SIDE:
        raise PostoptError(f"imgsz={imgsz} is above the limit of {MAX_INPUT_SIDE:,} pixels per side")
    resize_mode: Any = "stretch" if is_detr else "letterbox"
    return InputSpec((height, width), stride=stride, is_fixed=is_fixed, resize_mode=resize_mode)


def _create_output_spec(
    model: Any, head: Any, task: str, flip_idx: Sequence[int] | None, *, is_detr: bool
) -> OutputSpec:
    keypoint_shape = None
    if task == "pose":
        keypoint_shape = tuple(getattr(model, "kpt_shape", None) or head.kpt_shape)
        if flip_idx is None and keypoint_shape[0] == len(_COCO_FLIP_IDX):
            flip_idx = _COCO_FLIP_IDX
    return OutputSpec(
        class_count=len(model.names),
        task=task,
        is_nms_free=is_detr or bool(getattr(model, "end2end", False)),
        is_normalized=is_detr,
        keypoint_shape=keypoint_shape,
        flip_idx=tuple(flip_idx) if flip_idx else None,
    )
