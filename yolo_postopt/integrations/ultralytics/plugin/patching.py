"""Wrapping Ultralytics' methods so that they accept `postprocess=`; it has no plugin mechanism."""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from ultralytics import YOLOE
from ultralytics.cfg import DEFAULT_CFG_DICT, get_save_dir
from ultralytics.engine.model import Model
from ultralytics.solutions.solutions import BaseSolution

from yolo_postopt.integrations.ultralytics.arguments import rename_deprecated
from yolo_postopt.integrations.ultralytics.model.origin import load_recipe
from yolo_postopt.integrations.ultralytics.modes import calls
from yolo_postopt.integrations.ultralytics.plugin.command_line import take_command_line_arguments
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.validation import normalize_name

# Receives the model, its original method, the value of `postprocess=`, and all other arguments by keyword.
Handler = Callable[[Any, Callable[..., Any], Any, dict[str, Any]], Any]
_MARKER = "accepts_postprocess"


def is_study_request(postprocess: object) -> bool:
    return isinstance(postprocess, str) and normalize_name(postprocess) == "tune"


def patch_methods(handlers: Mapping[str, Handler]) -> None:
    """Route the calls with `postprocess=` to `handlers`, by method name, and let solutions accept it too."""
    for owner in (Model, YOLOE):  # YOLOE's methods bypass or precede Model's
        for name, handler in handlers.items():
            method = vars(owner).get(name)
            if method is not None and not hasattr(method, _MARKER):
                method = _wrap_yoloe_predict(method) if (owner, name) == (YOLOE, "predict") else method
                setattr(owner, name, _wrap_method(method, handler))
    if not hasattr(BaseSolution.__init__, _MARKER):
        BaseSolution.__init__ = _wrap_solution(BaseSolution.__init__)


def _wrap_method(method: Callable[..., Any], handler: Handler) -> Callable[..., Any]:
    positional_names, is_train = list(inspect.signature(method).parameters)[1:], method.__name__ == "train"

    @functools.wraps(method)
    def call_with_postprocess(self: Model, *args: Any, **kwargs: Any) -> Any:
        kwargs = take_command_line_arguments() | kwargs
        postprocess = kwargs.pop("postprocess", None)
        if postprocess is None and not (is_train and kwargs.get("resume")):
            return method(self, *args, **kwargs)
        kwargs = rename_deprecated(kwargs | dict(zip(positional_names, args, strict=False)))
        if any(isinstance(entry, str) for entry in np.atleast_1d(np.array(kwargs.get("classes"), object))):
            if is_train:
                raise PostoptError("classes= takes ids in train, as the model does not have the data's names yet")
            kwargs["classes"] = ClassMap(list(self.names.values())).resolve_selection(kwargs["classes"])
        return handler(self, method, postprocess, kwargs)

    setattr(call_with_postprocess, _MARKER, True)
    return call_with_postprocess


def _wrap_yoloe_predict(predict: Callable[..., Any]) -> Callable[..., Any]:
    """`YOLOE.predict` drops its `predictor` unless there are visual prompts, and would run Ultralytics' NMS."""

    @functools.wraps(predict)
    def predict_with_recipe(self: Model, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(kwargs.get("predictor"), "recipe"):
            return predict(self, *args, **kwargs)
        return Model.predict(self, *args, **{"agnostic_nms": True, **kwargs})  # YOLOE's own default

    return predict_with_recipe


def _wrap_solution(initialize: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialize)
    def initialize_with_postprocess(self: BaseSolution, *args: Any, **kwargs: Any) -> None:
        kwargs = take_command_line_arguments() | kwargs
        postprocess = kwargs.pop("postprocess", None)
        if is_study_request(postprocess):
            raise PostoptError(
                "postprocess=tune needs labels, so it works with val and train; give a solution its recipe"
            )
        recipe = None if postprocess is None else load_recipe(postprocess)
        initialize(self, *args, **kwargs)
        if recipe is None:
            return
        # A solution passes its defaults to the model with every frame, where they would count as explicit.
        is_set_by_recipe = {
            "iou": True,
            "max_det": True,
            "conf": recipe.has_thresholds,
            "imgsz": recipe.input_config.imgsz,
        }
        for key in (key for key, is_set in is_set_by_recipe.items() if is_set and key not in kwargs):
            self.track_add_args.pop(key, None)
        self.track_add_args |= {"postprocess": recipe, calls.STRICT_THRESHOLDS: True}

    setattr(initialize_with_postprocess, _MARKER, True)
    return initialize_with_postprocess


def get_validation_directory(model: Model, arguments: Mapping[str, Any]) -> str:
    """Return the directory that `model.val(**arguments)` would write to."""
    return str(
        get_save_dir(SimpleNamespace(**DEFAULT_CFG_DICT | dict(arguments) | {"task": model.task, "mode": "val"}))
    )
