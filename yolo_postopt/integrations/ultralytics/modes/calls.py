"""The arguments that a caller passed explicitly.

Ultralytics merges its defaults into a call's arguments before a validator or predictor sees them, so an explicit
`imgsz=640` cannot be told from the default. The wrappers of `register()` declare the explicit arguments. Without them,
only the frame of `Model.val` or `Model.predict` has them.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

from ultralytics.engine.model import Model

from yolo_postopt.integrations.ultralytics.arguments import drop_defaults, drop_none

TRACK_CONF = 0.1  # the default of `Model.track`
# A declared flag: report no box below the recipe's thresholds, although a tracker could use it.
STRICT_THRESHOLDS = "_strict_thresholds"
_MAX_FRAME_DEPTH = 8
# Entries of `Model.overrides` that a checkpoint sets or that each call replaces, so that they are not the caller's.
_IMPLICIT_OVERRIDES = ("imgsz", "data", "task", "model", "rect", "embed")
_declared_arguments: ContextVar[Mapping[str, Any] | None] = ContextVar("declared_arguments", default=None)


@contextmanager
def declare_arguments(arguments: Mapping[str, Any]) -> Iterator[None]:
    """Make `arguments` the explicit ones for a validator or predictor that is set up within the block."""
    token = _declared_arguments.set(arguments)
    try:
        yield
    finally:
        _declared_arguments.reset(token)


def get_model_call(frame: FrameType) -> Mapping[str, Any] | None:
    """Return the locals of `frame` if it is that of `Model.val` or `Model.predict`."""
    is_model_call = frame.f_code.co_name in ("val", "predict") and frame.f_globals.get("__name__") == Model.__module__
    return frame.f_locals if is_model_call else None


def find_model_call() -> Mapping[str, Any] | None:
    """Return the locals of the nearest such call on the stack."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_MAX_FRAME_DEPTH):
        if frame is None:
            break
        if (call := get_model_call(frame)) is not None:
            return call
        frame = frame.f_back
    return None


def get_explicit_arguments(call: Mapping[str, Any] | None, constructor_arguments: Any = None) -> dict[str, Any]:
    """`constructor_arguments` apply to a validator or predictor that is used without a model."""
    if (arguments := _declared_arguments.get()) is not None:
        return drop_none(arguments)
    if call is None:
        return drop_none(constructor_arguments)
    arguments = merge_model_overrides(call["self"], call["kwargs"], is_val="validator" in call)
    if arguments.get("mode") == "track" and arguments.get("conf") == TRACK_CONF:
        del arguments["conf"]
    return arguments


def merge_model_overrides(model: Model, kwargs: Mapping[str, Any], *, is_val: bool) -> dict[str, Any]:
    """Return `kwargs` over what the caller has put in `model.overrides`. Predict ignores a `conf` there."""
    ignored = _IMPLICIT_OVERRIDES if is_val else (*_IMPLICIT_OVERRIDES, "conf")
    overrides = {key: value for key, value in drop_defaults(model.overrides).items() if key not in ignored}
    return drop_none(overrides | dict(kwargs))
