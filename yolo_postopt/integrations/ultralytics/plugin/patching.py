"""The wrappers through which Ultralytics' models and solutions accept `postprocess=`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from ultralytics import YOLOE
from ultralytics.cfg import DEFAULT_CFG_DICT, get_save_dir
from ultralytics.engine.model import Model

from yolo_postopt.integrations.ultralytics import upstream
from yolo_postopt.integrations.ultralytics.arguments import rename_deprecated
from yolo_postopt.integrations.ultralytics.model.origin import load_recipe
from yolo_postopt.integrations.ultralytics.modes import calls
from yolo_postopt.integrations.ultralytics.plugin.command_line import take_command_line_arguments
from yolo_postopt.integrations.ultralytics.plugin.routing import install_wrappers
from yolo_postopt.integrations.ultralytics.plugin.wrapping import bind_arguments, wrap_method
from yolo_postopt.integrations.ultralytics.probes.features import require_feature
from yolo_postopt.integrations.ultralytics.versions import IncompatibilityError
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.validation import normalize_name

# Receives the model, its original method, the value of `postprocess=`, and all other arguments by keyword.
Handler = Callable[[Any, Callable[..., Any], Any, dict[str, Any]], Any]


def is_study_request(postprocess: object) -> bool:
    return isinstance(postprocess, str) and normalize_name(postprocess) == "tune"


def patch_methods(handlers: Mapping[str, Handler]) -> None:
    """Route the calls with `postprocess=` to `handlers`, by method name, and let solutions accept it too."""
    install_wrappers()  # first, because they must see the `predictor=` or `validator=` that a handler passes
    for owner in (Model, YOLOE):  # YOLOE's methods bypass or precede Model's
        for name, handler in handlers.items():
            wrap_method(owner, name, _PostprocessWrapper(handler, is_train=name == "train"))
    try:
        solution_class = upstream.import_name("solutions.solutions:BaseSolution", "solutions")
    except IncompatibilityError:  # the solutions then reject `postprocess=` as an unknown argument
        return
    wrap_method(solution_class, "__init__", _initialize_solution)


@dataclass(frozen=True)
class _PostprocessWrapper:
    """Passes a call to `handler` if it has `postprocess=`, or if it resumes a training, which may have had that."""

    handler: Handler
    is_train: bool

    def __call__(self, model: Model, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kwargs = take_command_line_arguments() | kwargs
        postprocess = kwargs.pop("postprocess", None)
        is_resume = self.is_train and kwargs.get("resume")
        if postprocess is None and not is_resume:
            return method(model, *args, **kwargs)
        arguments = rename_deprecated(bind_arguments(method, args, kwargs))
        if _has_class_names(arguments.get("classes")):
            if self.is_train:
                raise PostoptError("classes= takes ids in train, as the model does not have the data's names yet")
            arguments["classes"] = ClassMap(list(model.names.values())).resolve_selection(arguments["classes"])
        return self.handler(model, method, postprocess, arguments)


def _has_class_names(classes: object) -> bool:
    return any(isinstance(entry, str) for entry in np.atleast_1d(np.array(classes, object)))


def _initialize_solution(
    solution: Any, initialize: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    kwargs = take_command_line_arguments() | kwargs
    postprocess = kwargs.pop("postprocess", None)
    if postprocess is None:
        initialize(solution, *args, **kwargs)
        return
    if is_study_request(postprocess):
        raise PostoptError("postprocess=tune needs labels, so it works with val and train; give a solution its recipe")
    recipe = load_recipe(postprocess)
    require_feature("solutions")
    initialize(solution, *args, **kwargs)

    # A solution passes its defaults to the model with every frame, where they would count as explicit.
    recipe_keys = {"iou", "max_det"}
    if recipe.has_thresholds:
        recipe_keys.add("conf")
    if recipe.input_config.imgsz:
        recipe_keys.add("imgsz")
    for key in recipe_keys - kwargs.keys():
        solution.track_add_args.pop(key, None)
    solution.track_add_args |= {"postprocess": recipe, calls.STRICT_THRESHOLDS: True}


def get_validation_directory(model: Model, arguments: Mapping[str, Any]) -> str:
    """Return the directory that `model.val(**arguments)` would write to."""
    settings = DEFAULT_CFG_DICT | dict(arguments) | {"task": model.task, "mode": "val"}
    return str(get_save_dir(SimpleNamespace(**settings)))
