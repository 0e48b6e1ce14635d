"""Replacing a method of one of Ultralytics' classes with a wrapper. Ultralytics has no plugin mechanism."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

# Receives the instance, the wrapped method, and the positional and keyword arguments of a call.
Wrapper = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
_WRAPPERS_ATTRIBUTE = "postopt_wrappers"  # on a method, all wrappers around it


def wrap_method(owner: type, name: str, wrapper: Wrapper) -> None:
    """Route the calls of a method through `wrapper`, unless they are already or `owner` only inherits the method."""
    method = vars(owner).get(name)
    installed_wrappers = getattr(method, _WRAPPERS_ATTRIBUTE, ())
    if method is None or wrapper in installed_wrappers:
        return

    @functools.wraps(method)
    def call_wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(self, method, args, kwargs)

    setattr(call_wrapper, _WRAPPERS_ATTRIBUTE, (*installed_wrappers, wrapper))
    setattr(owner, name, call_wrapper)


def bind_arguments(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all arguments of a call of `method` by name, apart from `self`."""
    return kwargs | dict(zip(_list_positional_names(method), args, strict=False))


@functools.cache
def _list_positional_names(method: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(method).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD][1:]
