"""Wrappers of `Model.predict` and `Model.val` that describe each call to the predictor or validator that runs it.

They also keep a recipe out of later calls that ask for none, and they check afterwards that the recipe has processed
every image. Both hold however Ultralytics decides to reuse a predictor.
"""

import copyreg
import threading
import weakref
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import torch
from ultralytics import YOLOE
from ultralytics.engine.model import Model

from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.integrations.ultralytics.model.loading import Role
from yolo_postopt.integrations.ultralytics.modes import calls
from yolo_postopt.integrations.ultralytics.modes.classes import RecipeClass, create_recipe_class
from yolo_postopt.integrations.ultralytics.modes.predictor import RecipePredictor
from yolo_postopt.integrations.ultralytics.plugin.wrapping import bind_arguments, wrap_method
from yolo_postopt.integrations.ultralytics.probes.features import require_feature
from yolo_postopt.integrations.ultralytics.versions import create_incompatibility_error

# The keyword with which an outer wrapper states the explicit arguments of a call. Ultralytics never receives it.
EXPLICIT_ARGUMENTS = "postopt_explicit_arguments"

_Method = Callable[..., Any]
_Stream = Generator[Any, None, None]


@dataclass
class _OpenStream:
    """A stream that has not ended, with the `id` of the predictor that runs it."""

    call: calls.Call
    predictor_id: int


_open_streams: weakref.WeakKeyDictionary[_Stream, _OpenStream] = weakref.WeakKeyDictionary()
_open_streams_lock = threading.Lock()


def install_wrappers() -> None:
    """Wrap the methods. Calling this again has no effect."""
    wrap_method(Model, "predict", _run_predict)
    wrap_method(Model, "val", _run_val)
    wrap_method(YOLOE, "predict", _run_yoloe_predict)
    wrap_method(YOLOE, "val", _run_yoloe_val)


def load_recipe_class(base: type, recipe: Recipe, role: Role) -> Any:
    """Return the class that the user passes as `predictor=` or `validator=`, with the wrappers installed."""
    install_wrappers()
    return create_recipe_class(base, recipe, role)


# No module has such a class as an attribute, so it is pickled by its arguments.
copyreg.pickle(RecipeClass, lambda cls: (load_recipe_class, (cls.base, cls.recipe, cls.role)))


def _has_recipe(runner_class: object) -> bool:
    return isinstance(runner_class, RecipeClass)


def _create_recipe_call(model: Model, arguments: dict[str, Any], role: Role) -> calls.Call:
    explicit_arguments = arguments.get(EXPLICIT_ARGUMENTS)
    if explicit_arguments is None:
        merged_arguments = calls.merge_model_overrides(model, arguments, is_val=role == "validator")
        explicit_arguments = calls.drop_track_conf(merged_arguments)
    # A predictor keeps its last call, which must not keep the images alive.
    explicit_arguments = {key: value for key, value in explicit_arguments.items() if key not in (role, "source")}
    return calls.Call(recipe_class=arguments[role], explicit_arguments=explicit_arguments)


def _run_val(model: Model, method: _Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    arguments = bind_arguments(method, args, kwargs)
    if not _has_recipe(arguments.get("validator")):
        return method(model, *args, **kwargs)
    require_feature("val", model.task)
    call = _create_recipe_call(model, arguments, "validator")
    kwargs.pop(EXPLICIT_ARGUMENTS, None)
    with calls.enter_call(call):
        metrics = method(model, *args, **kwargs)
    if not call.image_count:
        raise create_incompatibility_error("val", "it has not run the recipe's validator")
    return metrics


def _run_yoloe_val(model: Model, method: _Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wrap `YOLOE.val`, which bypasses `Model.val` unless the model is an export."""
    if isinstance(model.model, torch.nn.Module):
        return _run_val(model, method, args, kwargs)
    return method(model, *args, **kwargs)


def _run_yoloe_predict(model: Model, method: _Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Bypass `YOLOE.predict`, which drops its `predictor` unless there are visual prompts."""
    if not _has_recipe(kwargs.get("predictor")):
        return method(model, *args, **kwargs)
    kwargs[EXPLICIT_ARGUMENTS] = _create_recipe_call(model, kwargs, "predictor").explicit_arguments
    kwargs.setdefault("agnostic_nms", True)  # YOLOE's own default
    return Model.predict(model, *args, **kwargs)


def _run_predict(model: Model, method: _Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    arguments = bind_arguments(method, args, kwargs)
    mode = "track" if arguments.get("mode") == "track" else "predict"
    if _has_recipe(arguments.get("predictor")):
        require_feature(mode, model.task)
        call = _create_recipe_call(model, arguments, "predictor")
        kwargs.pop(EXPLICIT_ARGUMENTS, None)
    else:
        call = _create_plain_call(model)
    _prepare_cached_predictor(model, call, arguments)

    with calls.enter_call(call):
        results = method(model, *args, **kwargs)
    if isinstance(results, Generator):
        return _open_stream(results, model, call, mode)
    if call.recipe_class is not None:
        _validate_processed(call, 1 if results is None else len(results), mode)  # the `yolo` command returns none
    return results


def _create_plain_call(model: Model) -> calls.Call:
    """Return a call without a recipe. A predictor keeps its last call, which therefore holds no strong reference."""
    get_model = weakref.ref(model)
    cached_id = id(model.predictor)

    def uses_predictor(predictor: object) -> bool:
        return id(predictor) == cached_id or predictor is getattr(get_model(), "predictor", None)

    return calls.Call(recipe_class=None, uses_predictor=uses_predictor)


def _prepare_cached_predictor(model: Model, call: calls.Call, arguments: dict[str, Any]) -> None:
    """Convert the predictor that `model` has kept, or discard it so that Ultralytics creates another."""
    cached = model.predictor
    recipe_class: Any = call.recipe_class
    if cached is None or not (recipe_class or isinstance(cached, RecipePredictor)):
        return
    if _is_reserved(cached, recipe_class):
        model.predictor = None
    elif recipe_class:
        recipe_class.adopt_trackers(cached)
    else:
        has_wrong_head = cached.has_selected_head and arguments.get("nms") is not False
        if has_wrong_head or not hasattr(cached, "trackers"):  # with trackers it stays, and acts as its base class
            model.predictor = None


def _is_reserved(predictor: Any, recipe_class: type | None) -> bool:
    """Return whether an open stream needs `predictor`, so that a call for `recipe_class` must not use it."""
    with _open_streams_lock:
        stream_calls = [stream.call for stream in _open_streams.values() if stream.predictor_id == id(predictor)]
    # A loop that takes one result from a new stream per frame continues its tracks, as it does without a recipe.
    may_continue_tracks = type(predictor) is recipe_class and hasattr(predictor, "trackers")
    if may_continue_tracks:
        return any(not call.image_count for call in stream_calls)
    return bool(stream_calls)


def _open_stream(results: _Stream, model: Model, call: calls.Call, mode: str) -> _Stream:
    """Return `results` as a stream that runs within `call`. Ultralytics starts its work on the first `next`."""
    open_stream = _OpenStream(call, id(model.predictor))

    def read_result() -> Any:
        cached = model.predictor
        with calls.enter_call(call):
            result = next(results, None)
        if model.predictor is not cached:  # Ultralytics has replaced a predictor that was busy
            open_stream.predictor_id = id(model.predictor)
        return result

    def generate_results() -> _Stream:
        try:
            result_count = 0
            while (result := read_result()) is not None:
                result_count += 1
                _validate_processed(call, result_count, mode)
                yield result
        finally:
            results.close()
            if ended_stream := get_stream():
                with _open_streams_lock:
                    del _open_streams[ended_stream]

    stream = generate_results()
    get_stream = weakref.ref(stream)
    with _open_streams_lock:
        _open_streams[stream] = open_stream
    return stream


def _validate_processed(call: calls.Call, result_count: int, mode: str) -> None:
    if call.recipe_class is not None and call.image_count < result_count:
        raise create_incompatibility_error(mode, "its predictor has not passed each image to the recipe")
