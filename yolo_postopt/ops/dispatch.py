"""One name for an operation of both back ends. The type of its first argument selects the implementation."""

from collections.abc import Callable
from functools import lru_cache, singledispatch
from typing import Any, TypeVar, cast

import numpy as np

from yolo_postopt.structures.class_map import build_class_table, look_up_classes

_Function = TypeVar("_Function", bound=Callable[..., Any])
_MAX_MEMBER = 1 << 20  # no model has such a class id, and `classes=` may hold any number


def operation(function: _Function) -> _Function:
    """Declare an operation, with its implementation for `Detections` and NumPy arrays."""
    return cast(_Function, singledispatch(function))


def implements(declared_operation: Any) -> Callable[[_Function], _Function]:
    """Register a function as the implementation of an operation for the annotated type of its first argument."""
    return declared_operation.register


@operation
def look_up(indices: Any, table: np.ndarray) -> Any:
    """Return the row of `table` for each index. As in a class table, the last row applies to all further indices."""
    return look_up_classes(table, indices)


@operation
def may_be_any(mask: Any) -> bool:
    """Return whether any entry is true. A graph cannot branch on its input, so for it the answer is always yes."""
    return bool(np.count_nonzero(mask))


@lru_cache(maxsize=64)
def _build_membership_table(members: tuple[int, ...]) -> np.ndarray:
    return build_class_table(dict.fromkeys((member for member in members if 0 <= member < _MAX_MEMBER), 1), 0)


def is_member(indices: Any, members: tuple[int, ...]) -> Any:
    """Return whether each index is one of `members`."""
    return look_up(indices, _build_membership_table(members)) > 0
