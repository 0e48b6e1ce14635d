"""What predict does with a recipe, at the input shape of its export."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch

from yolo_postopt.graph.spec import GraphSpec, needs_fixed_shape
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.export_limits import STATIC_FORMAT
from yolo_postopt.inference.plan import Plan
from yolo_postopt.integrations.ultralytics.arguments import drop_none
from yolo_postopt.integrations.ultralytics.model.adapter import ModelAdapter
from yolo_postopt.integrations.ultralytics.model.loading import validate_exportable
from yolo_postopt.integrations.ultralytics.modes import calls
from yolo_postopt.integrations.ultralytics.modes.factories import create_recipe_class, get_default_class
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.structures.model_spec import DEFAULT_CONF, DEFAULT_MAX_DET
from yolo_postopt.utils.errors import PostoptError

# These apply to the export alone. The reference always runs in 32 bits.
_EXPORT_ARGUMENTS = ("format", "quantize", "dynamic", "batch", "opset", "simplify", "workspace", "optimize", "name")


class BaselinePredictor:
    """Runs a copy of `model`. `spec` describes the graph that has the same plan and input as this predictor."""

    def __init__(self, model: Any, recipe: Recipe, explicit: Mapping[str, Any], *, is_static: bool) -> None:
        validate_exportable(model)
        self.model, is_dynamic = model, bool(explicit.get("dynamic"))
        arguments = {key: value for key, value in explicit.items() if key not in _EXPORT_ARGUMENTS}
        arguments["quantize"] = 32
        arguments = {key: value for key, value in arguments.items() if (key, value) != ("nms", True)}
        if arguments.get("classes") is not None:
            arguments["classes"] = ClassMap(list(model.names.values())).resolve_selection(arguments["classes"])
        is_adjustable = len(recipe.steps) == 1 or recipe.has_pretrained_step
        if type(model).__name__ == "YOLOE" and is_adjustable and not recipe.is_tuned:
            arguments.setdefault("agnostic_nms", True)  # the default of its predict
        if explicit["format"] == STATIC_FORMAT and not torch.cuda.is_available():
            raise PostoptError(
                f"format={STATIC_FORMAT} needs a CUDA GPU; format=onnx static=True writes the graph that TensorRT reads"
            )
        self.base = get_default_class(model, "predictor")
        device = str(arguments.get("device", 0 if explicit["format"] == STATIC_FORMAT else "cpu"))
        self.settings = {
            "task": model.task, "mode": "predict", "save": False, "verbose": False,
            "device": "0" if "dla" in device else device,
        }  # fmt: skip
        for is_nms_free in (False, True):  # only a loaded model shows which head it runs
            rect = is_dynamic and not needs_fixed_shape(recipe, is_static, is_nms_free)
            adapter, adapted_recipe, plan = self._set_up_predictor(recipe, arguments | {"rect": rect})
            if not (rect and adapter.output_spec.is_nms_free):
                break
        self.head_max_det = self._predictor.model.model.model[-1].max_det  # the rows of an NMS-free head
        self.spec = GraphSpec(
            recipe=adapted_recipe,
            predict_plan=plan,
            input_spec=adapter.input_spec,
            output_spec=adapter.output_spec,
            is_static=is_static,
            is_dynamic=is_dynamic,
            passes_default_filter="conf" not in explicit,
        )

    def list_client_arguments(self) -> dict[str, Any]:
        """Return the arguments without which Ultralytics' predict would not report all that the export outputs."""
        spec, arguments = self.spec, dict[str, Any]()
        if not spec.passes_default_filter and spec.plan.score_thresholds.min() < DEFAULT_CONF:
            arguments["conf"] = 0.0
        if spec.plan.max_det > getattr(self.base, "default_max_det", DEFAULT_MAX_DET):
            arguments["max_det"] = spec.plan.max_det
        if spec.is_dynamic:
            arguments["imgsz"] = list(spec.input_spec.imgsz)
        return arguments

    def _set_up_predictor(self, recipe: Recipe, arguments: Mapping[str, Any]) -> tuple[ModelAdapter, Recipe, Plan]:
        overrides = drop_none(self.model.overrides | arguments) | self.settings
        with calls.declare_arguments(arguments):
            self._predictor = create_recipe_class(self.base, recipe, "predictor")(overrides=overrides)
        try:
            self._predictor.setup_model(deepcopy(self.model.model), verbose=False)
        except ValueError as error:  # how Ultralytics rejects a device
            raise PostoptError(str(error).strip().splitlines()[0]) from None
        self.device, self.channels = self._predictor.device, self._predictor.model.channels
        self.predict(np.zeros((32, 32, self.channels), np.uint8))
        return self._predictor.get_setup()

    def predict(self, image: np.ndarray) -> Any:
        """Return the `Results` for one BGR image."""
        return self._predictor(source=image)[0]
