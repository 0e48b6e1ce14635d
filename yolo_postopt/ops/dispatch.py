"""How an operation is declared and implemented, and the basic operations on arrays and tensors.

An *operation* is a function that is declared once in `ops/`, without a body. Each back end registers an implementation
with the same parameters, and the type of the first argument selects one: `ops/numba/` for `Detections` and NumPy
arrays, `ops/torch/` for `PaddedDetections` and tensors.
"""

from collections.abc import Callable
from functools import lru_cache, singledispatch
from typing import Any, TypeVar, cast

import numpy as np

from yolo_postopt.structures.class_map import build_class_table

_Function = TypeVar("_Function", bound=Callable[..., Any])
_MAX_MEMBER = 1 << 20  # no model has such a class id, and `classes=` may hold any number


def operation(declaration: _Function) -> _Function:
    """Declare an operation. Its body runs only for a type that no back end has registered."""
    return cast(_Function, singledispatch(declaration))


def implements(declared_operation: Any) -> Callable[[_Function], _Function]:
    """Register a function as the implementation of an operation for the annotated type of its first argument."""
    return declared_operation.register


@operation
def look_up(indices: Any, table: np.ndarray) -> Any:
    """Return the row of `table` for each index. The last row applies to all further indices."""
    raise NotImplementedError


@operation
def may_be_any(mask: Any) -> bool:
    """Return whether any entry is true. A graph cannot branch on its input, so for tensors this is always true."""
    raise NotImplementedError


@lru_cache(maxsize=64)
def _build_membership_table(members: tuple[int, ...]) -> np.ndarray:
    return build_class_table({member: 1 for member in members if 0 <= member < _MAX_MEMBER}, 0)


def is_member(indices: Any, members: tuple[int, ...]) -> Any:
    """Return whether each index is one of `members`."""
    return look_up(indices, _build_membership_table(members)) > 0
