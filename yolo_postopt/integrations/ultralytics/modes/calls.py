"""One call of a model's `predict` or `val`, and the arguments that its caller passed explicitly.

Ultralytics merges its defaults into a call's arguments before a validator or predictor sees them, so an explicit
`imgsz=640` cannot be told from the default. The wrappers in `plugin/routing.py` therefore describe each call with a
`Call`, which the validator or predictor reads from a context variable.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from yolo_postopt.integrations.ultralytics.arguments import drop_defaults, drop_none
from yolo_postopt.integrations.ultralytics.upstream import list_injected_arguments

TRACK_CONF = 0.1  # the default of `Model.track`
# A flag among the explicit arguments: report no box below the recipe's thresholds, although a tracker could use it.
STRICT_THRESHOLDS = "postopt_strict_thresholds"
# Entries of `Model.overrides` that a checkpoint sets or that each call replaces, so that they are not the caller's.
_IMPLICIT_OVERRIDES = ("imgsz", "data", "task", "model", "rect", "embed")


@dataclass(kw_only=True, eq=False)
class Call:
    """A call of `Model.predict` or `Model.val`.

    Attributes:
        recipe_class: The predictor or validator class that the call asks for; None for a call without a recipe.
        explicit_arguments: What the caller has passed, without Ultralytics' defaults.
        uses_predictor: Returns whether a predictor is the one that the called model runs.
        image_count: The number of images that the recipe has processed so far.
    """

    recipe_class: type | None
    explicit_arguments: Mapping[str, Any] = field(default_factory=dict)
    uses_predictor: Callable[[object], bool] = lambda predictor: False
    image_count: int = 0


_current_call: ContextVar[Call | None] = ContextVar("current_call", default=None)


@contextmanager
def enter_call(call: Call) -> Iterator[None]:
    """Make `call` the current one within the block."""
    token = _current_call.set(call)
    try:
        yield
    finally:
        _current_call.reset(token)


def find_call(runner: object, *, is_new_in_model: bool = False) -> Call | None:
    """Return the current call if it runs this predictor or validator, and not another one whose callback does.

    `is_new_in_model` says that a model is constructing `runner`. It may do so for a call without a recipe, to replace
    a predictor of the same class that is busy.
    """
    call = _current_call.get()
    if call is None:
        return None
    if call.recipe_class is not None:
        return call if call.recipe_class is type(runner) else None
    return call if is_new_in_model or call.uses_predictor(runner) else None


def merge_model_overrides(model: Any, kwargs: Mapping[str, Any], *, is_val: bool) -> dict[str, Any]:
    """Return `kwargs` over what the caller has put in `model.overrides`. Predict ignores a `conf` there."""
    ignored_keys = _IMPLICIT_OVERRIDES if is_val else (*_IMPLICIT_OVERRIDES, "conf")
    overrides = {key: value for key, value in drop_defaults(model.overrides).items() if key not in ignored_keys}
    return drop_none(overrides | dict(kwargs))


def drop_track_conf(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return `arguments` without the `conf` that `Model.track` adds to them."""
    is_injected = arguments.get("mode") == "track" and arguments.get("conf") == TRACK_CONF
    return {key: value for key, value in arguments.items() if key != "conf" or not is_injected}


def infer_call(runner: object, overrides: Any, module: Any, *, is_from_model: bool) -> Call:
    """Return the call of a predictor or validator that no wrapper has described.

    Args:
        runner: The predictor or validator.
        overrides: The arguments of its constructor. If the user has constructed it, all of them are explicit.
        module: The network that it runs, or the path of an export.
        is_from_model: Whether a model has constructed it. In `model.predict(predictor=predictor(...))`, Python looks
            the method up before `predictor` installs the wrappers, so the first such call of a program has none.
            The arguments that differ from their defaults are then the explicit ones.
    """
    arguments = drop_none(overrides if isinstance(overrides, Mapping) else None)
    if is_from_model:
        defaults = list_injected_arguments() | {"imgsz": dict(getattr(module, "args", {})).get("imgsz")}
        changed_arguments = drop_defaults(arguments, defaults)
        arguments = drop_track_conf(changed_arguments)
    return Call(recipe_class=type(runner), explicit_arguments=arguments)
