"""Numba's cache on disk, keyed by all that a kernel depends on. A damaged or unwritable file is a cache miss."""

import hashlib
import pickle
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core import caching, serialize
from numba.core.dispatcher import Dispatcher
from numba.core.extending import _Intrinsic

_LIBRARIES = sys.stdlib_module_names | {"llvmlite", "numba", "numpy"}
_CONSTANT_TYPES = (int, float, complex, str, bytes, slice, range, Enum, np.generic, np.dtype)


def _is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


def _list_names(code: CodeType) -> Iterator[str]:
    """Yield the names of the globals and attributes that `code` and its nested functions read."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_names(constant)


class _DependencyDescriber:
    """Describes a function and, recursively, the helpers and constants that it reads, as nested lists of literals.

    A description is the same in every process. It comes from the loaded objects and not from source files, so it also
    covers a constant that is derived from another module, and an edit to anything else does not change it.
    """

    def __init__(self) -> None:
        self._function_indices: dict[FunctionType, int] = {}

    def describe(self, value: Any) -> Any:
        if isinstance(value, _CONSTANT_TYPES):
            return repr(value)
        if isinstance(value, np.ndarray):
            return [repr(value.dtype), value.shape, value.tobytes()]
        if isinstance(value, tuple | list):
            return [getattr(value, "_fields", None), *map(self.describe, value)]
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if isinstance(value, dict):
            return self.describe(list(value.items()))
        if isinstance(value, CodeType):
            return [value.co_code, value.co_names, value.co_varnames, self.describe(value.co_consts)]
        if isinstance(value, Dispatcher):
            return self.describe([value.py_func, value.targetoptions])
        if isinstance(value, _Intrinsic):
            return self.describe(value._defn)
        if isinstance(value, FunctionType) and not _is_library(value.__module__):
            return self._describe_function(value)
        if isinstance(value, FunctionType | BuiltinFunctionType | ModuleType | np.ufunc | type):
            return [getattr(value, "__module__", None), value.__name__, getattr(value, "_fields", None)]
        return type(value).__name__  # None, or an object that a kernel cannot read

    def _describe_function(self, function: FunctionType) -> Any:
        if function in self._function_indices:
            return self._function_indices[function]
        self._function_indices[function] = len(self._function_indices)
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        definition = [function.__code__, function.__defaults__, closure, vars(function)]
        names = list(dict.fromkeys(_list_names(function.__code__)))
        return [self.describe(definition), self._describe_namespace(function.__globals__, names, ())]

    def _describe_namespace(self, namespace: dict[str, Any], names: list[str], parents: tuple[ModuleType, ...]) -> Any:
        """Describe the values of `names` in `namespace`, and in each module among them, which is read by attribute."""
        descriptions = {}
        for name in names:
            if name not in namespace:
                continue
            value = namespace[name]
            if isinstance(value, ModuleType) and not _is_library(value.__name__) and value not in parents:
                descriptions[name] = self._describe_namespace(vars(value), names, (*parents, value))
            else:
                descriptions[name] = self.describe(value)
        return descriptions


class _VerifiedCacheFile(caching.IndexDataCacheFile):
    """The index and data files of one function, in which an entry that fails verification is a miss.

    Each entry stores a checksum, since damaged machine code would run, and its key, since two writers can collide.
    """

    def _load_index(self) -> dict[Any, str]:
        try:
            return dict(super()._load_index())
        except Exception:  # a damaged pickle can raise any type
            return {}

    def save(self, key: Any, data: Any) -> None:
        content = serialize.dumps((key, data))
        super().save(key, (zlib.crc32(content), content))

    def load(self, key: Any) -> Any:
        with suppress(Exception):
            checksum, content = super().load(key)
            if checksum == zlib.crc32(content):
                stored_key, data = pickle.loads(content)
                return data if stored_key == key else None
        return None


class KernelCache(caching.FunctionCache):
    """The cache of one function. The constructor raises `RuntimeError` if Numba finds no directory for it."""

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        super().__init__(function)
        self._options = options
        source_stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _VerifiedCacheFile(self.cache_path, self._impl.filename_base, source_stamp)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        # Numba notices only edits to the function's own file, but also compiles in helpers and constants of others.
        description = _DependencyDescriber().describe([self._py_func, self._options])
        digest = hashlib.sha256(repr(description).encode()).hexdigest()
        return super()._index_key(signature, codegen), digest

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, result)
