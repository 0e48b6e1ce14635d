"""What predict does with a recipe, at the input shape of its export."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from yolo_postopt.graph.spec import GraphSpec, needs_fixed_shape
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.export_limits import STATIC_FORMAT
from yolo_postopt.integrations.ultralytics import upstream
from yolo_postopt.integrations.ultralytics.arguments import accepts_agnostic_nms, drop_none
from yolo_postopt.integrations.ultralytics.model.loading import get_default_class, validate_exportable
from yolo_postopt.integrations.ultralytics.modes import calls
from yolo_postopt.integrations.ultralytics.modes.classes import create_recipe_class
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.structures.model_spec import DEFAULT_CONF
from yolo_postopt.utils.errors import PostoptError

# These apply to the export alone. The baseline always runs in 32 bits.
_EXPORT_ARGUMENTS = ("format", "quantize", "dynamic", "batch", "opset", "simplify", "workspace", "optimize", "name")


@dataclass(frozen=True, kw_only=True)
class BaselinePredictor:
    """A predictor with a recipe, on a copy of `model`, with which an export must agree.

    Attributes:
        settings: The arguments that this predictor shares with the one that runs the export.
        spec: The graph that has the same plan and input as this predictor.
    """

    model: Any
    predictor: Any
    settings: Mapping[str, Any]
    spec: GraphSpec

    @classmethod
    def from_model(cls, model: Any, recipe: Recipe, explicit: Mapping[str, Any], *, is_static: bool) -> Self:
        """Set up the predictor for an export with the caller's `explicit` arguments."""
        validate_exportable(model)
        is_dynamic = bool(explicit.get("dynamic"))
        arguments = _select_predict_arguments(model, recipe, explicit)
        device = _select_device(explicit)
        settings = {"task": model.task, "mode": "predict", "save": False, "verbose": False, "device": device}

        rect = is_dynamic and not needs_fixed_shape(recipe, is_static, False)
        predictor = _set_up_predictor(model, recipe, arguments | {"rect": rect}, settings)
        adapter, adapted_recipe, plan = predictor.get_setup()
        # Only a loaded model shows which head it runs.
        if rect and adapter.output_spec.is_nms_free and needs_fixed_shape(recipe, is_static, True):
            predictor = _set_up_predictor(model, recipe, arguments | {"rect": False}, settings)
            adapter, adapted_recipe, plan = predictor.get_setup()
        spec = GraphSpec(
            recipe=adapted_recipe,
            predict_plan=plan,
            input_spec=adapter.input_spec,
            output_spec=adapter.output_spec,
            is_static=is_static,
            is_dynamic=is_dynamic,
            passes_default_filter="conf" not in explicit,
        )
        return cls(model=model, predictor=predictor, settings=settings, spec=spec)

    @property
    def channels(self) -> int:
        return self.predictor.model.channels

    @property
    def head_max_det(self) -> int:
        """The number of rows that an NMS-free head outputs."""
        return self.predictor.model.model.model[-1].max_det

    def list_client_arguments(self) -> dict[str, Any]:
        """Return the arguments without which Ultralytics' predict would not report all that the export outputs."""
        spec = self.spec
        arguments: dict[str, Any] = {}
        if not spec.passes_default_filter and spec.plan.score_thresholds.min() < DEFAULT_CONF:
            arguments["conf"] = 0.0
        if spec.plan.max_det > upstream.get_predict_max_det(self.predictor.base):
            arguments["max_det"] = spec.plan.max_det
        if spec.is_dynamic:
            arguments["imgsz"] = list(spec.input_spec.imgsz)
        return arguments

    def predict(self, image: np.ndarray) -> Any:
        """Return the `Results` for one BGR image."""
        return self.predictor(source=image)[0]


def _select_predict_arguments(model: Any, recipe: Recipe, explicit: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {key: value for key, value in explicit.items() if key not in _EXPORT_ARGUMENTS}
    arguments["quantize"] = 32
    if arguments.get("nms"):
        del arguments["nms"]
    if arguments.get("classes") is not None:
        arguments["classes"] = ClassMap(list(model.names.values())).resolve_selection(arguments["classes"])
    if type(model).__name__ == "YOLOE" and accepts_agnostic_nms(recipe):
        arguments.setdefault("agnostic_nms", True)  # the default of its predict
    return drop_none(arguments)


def _select_device(explicit: Mapping[str, Any]) -> str:
    needs_gpu = explicit["format"] == STATIC_FORMAT
    if needs_gpu and not torch.cuda.is_available():
        raise PostoptError(
            f"format={STATIC_FORMAT} needs a CUDA GPU; format=onnx static=True writes the graph that TensorRT reads"
        )
    device = str(explicit.get("device", 0 if needs_gpu else "cpu"))
    return "0" if "dla" in device else device


def _set_up_predictor(model: Any, recipe: Recipe, arguments: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
    """Return a predictor that has run once, and so has its plan."""
    predictor_class = create_recipe_class(get_default_class(model, "predictor"), recipe, "predictor")
    overrides = drop_none(model.overrides | arguments) | dict(settings)
    with calls.enter_call(calls.Call(recipe_class=predictor_class, explicit_arguments=arguments)):
        predictor = predictor_class(overrides=overrides)
    try:
        predictor.setup_model(deepcopy(model.model), verbose=False)
    except PostoptError:
        raise
    except ValueError as error:  # how Ultralytics rejects a device
        raise PostoptError(str(error).strip().splitlines()[0]) from None
    predictor(source=np.zeros((32, 32, predictor.model.channels), np.uint8))
    return predictor
