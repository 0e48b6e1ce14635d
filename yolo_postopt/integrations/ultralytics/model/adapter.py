"""A loaded model, described by `InputSpec` and `OutputSpec`, with its input and output as NumPy arrays."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ultralytics.nn.autobackend import AutoBackend
from ultralytics.nn.tasks import guess_model_task, torch_safe_load
from ultralytics.utils.checks import check_imgsz

from yolo_postopt.inference.decoding import ForwardOutput
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.preprocessing import stack_inputs
from yolo_postopt.integrations.ultralytics.arguments import normalize_precision, override_input, override_steps
from yolo_postopt.integrations.ultralytics.compatibility import IS_LEGACY, PREDICT_IOU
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


class ModelAdapter:
    """Wraps an `AutoBackend`, or the bare module that a trainer validates."""

    def __init__(
        self, model: Any, task: str, imgsz: int | Sequence[int], flip_idx: Sequence[int] | None = None
    ) -> None:
        self.model = model
        self.forward = model.forward  # bound now, because a validator may replace it
        self.names = tuple(str(name) for _, name in sorted(model.names.items()))
        model_format = getattr(model, "format", None)
        module, is_export = model.model if model_format == "pt" else model, model_format not in (None, "pt")
        metadata = model.metadata if is_export else {}
        head: Any = module.model[-1] if not is_export and hasattr(module, "model") else None
        self._head = head
        self.is_detr = "RTDETR" in (metadata.get("head", "") if is_export else type(self._head).__name__)
        self.has_built_in_nms = bool(metadata.get("args", {}).get("nms"))
        if RECIPE_METADATA_KEY in metadata:
            raise PostoptError("this export has a recipe built in, and takes no other; use its .pt file for that")
        self.device = model.device if model_format else next(model.parameters()).device
        self.is_half = bool(getattr(model, "fp16", False))
        exported_precision = metadata.get("args", {}).get("quantize")
        self.precision: int | str = 16 if self.is_half else 32  # the value of `quantize` that describes it
        if exported_precision not in (None, 32) or (not is_export and has_quantized_layers(module)):
            self.precision = exported_precision or 8
        self.channels = int(getattr(model, "channels", None) or getattr(module, "yaml", {}).get("channels", 3))
        self.max_det: int | None = None
        self._reuses_buffers = is_export  # TensorRT and ONNX Runtime on CUDA write every output to the same memory
        self._has_names = not is_export or bool(metadata.get("names"))

        stride = model.stride if model_format else max(int(model.stride.max()), 32)
        is_fixed = is_export and not getattr(model, "dynamic", False)
        # `AutoBackend` would split a larger batch by calling its `forward`, which a validator may have replaced.
        has_fixed_batch = is_export and (is_fixed or self.has_built_in_nms or model_format == "engine")
        self.max_batch_size = model.batch if has_fixed_batch else None
        height, width = check_imgsz(getattr(model, "imgsz", imgsz) if is_fixed else imgsz, stride=stride, min_dim=2)
        if max(height, width) > MAX_INPUT_SIDE:
            raise PostoptError(f"imgsz={imgsz} is above the limit of {MAX_INPUT_SIDE:,} pixels per side")
        self.input_spec = InputSpec((height, width), stride, is_fixed, "stretch" if self.is_detr else "letterbox")

        keypoint_shape = tuple(getattr(model, "kpt_shape", None) or head.kpt_shape) if task == "pose" else None
        if flip_idx is None and keypoint_shape and keypoint_shape[0] == len(_COCO_FLIP_IDX):
            flip_idx = _COCO_FLIP_IDX
        is_nms_free = self.is_detr or bool(getattr(model, "end2end", False))
        self.output_spec = OutputSpec(
            len(self.names), task, is_nms_free, self.is_detr, keypoint_shape, tuple(flip_idx) if flip_idx else None
        )
        if is_export and not is_nms_free:
            self._infer_layout()

    def _infer_layout(self) -> None:
        """An export's metadata may be incomplete, so use the shape of its output, as Ultralytics does."""
        output = self.forward(self.to_tensor([np.zeros((*self.input_spec.imgsz, self.channels), np.uint8)]))
        spec = self.output_spec.infer_layout(unwrap_predictions(output).shape[1:])
        if spec.is_nms_free or not self._has_names:
            self.output_spec = spec
        if not (spec.is_nms_free or self._has_names):
            self.names = self.names[: spec.class_count]

    def create_model_spec(self, recipe: Recipe | None = None, **defaults: Any) -> ModelSpec:
        """An export without names takes those of a tuned `recipe`."""
        names = recipe.names if recipe and recipe.is_tuned and not self._has_names else self.names
        return ModelSpec(names, predict_iou=PREDICT_IOU, **defaults)

    def adapt_recipe(self, recipe: Recipe, explicit: Mapping[str, Any], *, is_agnostic: bool = False) -> Recipe:
        """Return `recipe` with the caller's `explicit` arguments, or raise `PostoptError` if it does not fit."""
        is_nms_free, recipe = self.output_spec.is_nms_free, override_input(recipe, explicit)
        recipe.input_config.validate_output_type(is_nms_free)
        if self.input_spec.is_fixed:
            recipe.input_config.validate_fixed_size(self.input_spec.imgsz)
        return override_steps(recipe, explicit, is_agnostic=is_agnostic, is_nms_free=is_nms_free)

    def validate_precision(self, quantize: int | str | None) -> None:
        """Raise `PostoptError` unless the network runs at the precision `quantize`, which Ultralytics may ignore."""
        if quantize is None or (requested := normalize_precision(quantize)) == self.precision:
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
        """An RT-DETR checkpoint stores its last anchors in half precision, and only some modes recompute them."""
        if hasattr(self._head, "shapes"):
            self._head.shapes = []

    def to_tensor(self, inputs: Sequence[np.ndarray]) -> torch.Tensor:
        """Return BGR arrays of one size as the network's input."""
        batch = torch.from_numpy(stack_inputs(inputs)).to(self.device)
        return (batch.half() if self.is_half else batch.float()).div_(255)

    def store_outputs(self, raw_output: Any, outputs: Sequence[ForwardOutput], min_score: float) -> None:
        """Fill `outputs` from what the network returned for their batch, with one transfer to the host."""
        spec, prototypes, kept_anchors = self.output_spec, None, None
        if spec.task == "segment":
            prototypes = raw_output[0][1] if isinstance(raw_output[0], tuple) else raw_output[1]
        tensor = unwrap_predictions(raw_output)
        if self._reuses_buffers:
            tensor, prototypes = tensor.clone(), None if prototypes is None else prototypes.clone()
        is_half = tensor.dtype == torch.float16
        if tensor.device.type != "cpu" and not spec.is_nms_free:
            tensor, kept_anchors = drop_low_confidence_anchors(tensor, spec.class_count, min_score)
        values = np.ascontiguousarray(
            tensor.numpy(force=True) if tensor.dtype == torch.float32 else tensor.float().cpu()
        )
        if IS_LEGACY and is_half and not spec.is_nms_free and spec.task != "obb":
            _round_corners_to_half(values)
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
            checkpoint, _ = torch_safe_load(str(path.resolve()), safe_only=True)
        except TypeError as error:
            raise PostoptError(f"ensemble member '{path}' cannot be loaded as weights only: {error}") from None
        module = (checkpoint.get("ema") or checkpoint["model"]).float().eval()
        if (task := guess_model_task(module)) != self.output_spec.task:
            raise PostoptError(f"ensemble member '{path}' is a {task} model, not a {self.output_spec.task} model")
        backend = AutoBackend(module, device=self.device, fp16=self.is_half, verbose=False, end2end=False).eval()
        size = imgsz or checkpoint.get("train_args", {}).get("imgsz") or self.input_spec.imgsz
        return ModelAdapter(backend, task, size, self.output_spec.flip_idx)


def has_quantized_layers(module: torch.nn.Module) -> bool:
    """Return whether `module` comes from a quantization-aware training, so that it rounds to 8 bits."""
    return any(type(layer).__name__ == "QuantConv2d" for layer in module.modules())


def unwrap_predictions(output: Any) -> torch.Tensor:
    """Return the tensor with the boxes, of all that a network returns."""
    while isinstance(output, list | tuple):
        output = output[0]
    return output


def _round_corners_to_half(values: np.ndarray) -> None:
    """Round `xywh` boxes in place as Ultralytics does, which computes the corners in the output's precision."""
    centers, half_sizes = values[:, :2], values[:, 2:4] / 2
    # torch converts to half precision many times faster than NumPy.
    low, high = torch.from_numpy(np.stack([centers - half_sizes, centers + half_sizes])).half().float().numpy()
    values[:, :2], values[:, 2:4] = (low + high) / 2, high - low


def drop_low_confidence_anchors(
    output: torch.Tensor, class_count: int, min_score: float
) -> tuple[torch.Tensor, np.ndarray]:
    """Keep as many top anchors as any image has above `min_score`. Returns them on the host, and their indices."""
    top_scores = output[:, 4 : 4 + class_count].amax(1).float().nan_to_num(0)
    count = int((top_scores > min_score).sum(1).max())
    anchors = top_scores.topk(count, dim=1, sorted=False).indices.sort(dim=1).values
    kept = output.gather(2, anchors[:, None].expand(-1, output.shape[1], -1)).float()
    packed = torch.cat([kept, anchors[:, None].float()], dim=1).cpu()
    return packed[:, :-1], packed[:, -1].long().numpy()
