"""Numba decorators: how kernels are compiled and cached.

Numba compiles a function anew for each integer literal that it is called with, so kernels pass `np.int64(0)` for `0`.
"""

import operator
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.core import event
from numba.extending import intrinsic, overload

from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.kernel_cache import KernelCache
from yolo_postopt.utils.threads import CPU_COUNT

if numba.config.DISABLE_JIT:
    raise PostoptError("NUMBA_DISABLE_JIT is set, but the kernels of yolo-postopt run only when compiled; unset it")

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compile a function that Python calls, on first use, and cache the result on disk."""
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    dispatcher = numba.njit(**options)(function)
    with suppress(RuntimeError):  # no source file, or neither the install directory nor the home directory is writable
        dispatcher._cache = KernelCache(function, options)
    return cast(_Function, dispatcher)


def helper(function: _Function, **options: Any) -> _Function:
    """Compile a function that only kernels call. It must not allocate, because it has no reference counting."""
    options |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(_Function, numba.njit(error_model="numpy", **options)(function))


def inline_helper(function: _Function) -> _Function:
    """Compile a helper for inner loops, where passing its arrays would cost more than its work."""
    return helper(function, forceinline=True)


def reduction_helper(function: _Function) -> _Function:
    """Compile an inline helper whose sums may be reassociated, which vectorization requires."""
    return helper(function, forceinline=True, fastmath={"reassoc"})


def compiled_as(implementation: Callable[..., Any], **options: Any) -> Callable[[_Function], _Function]:
    """Make kernels call `implementation` in place of the decorated function, which stays plain Python."""

    def register(function: _Function) -> _Function:
        overload(function, jit_options=options, strict=False)(lambda *arguments: implementation)
        vars(function)["compiled_as"] = implementation, options  # the cache key includes a function's attributes
        return function

    return register


def formula(function: _Function) -> _Function:
    """Declare a function that a kernel calls on numbers, and that stays plain Python for tensors."""
    register = compiled_as(function, error_model="numpy", no_cfunc_wrapper=True, _nrt=False, forceinline=True)
    return register(function)


def _create_selection(comparison: Callable[[Any, Any], bool]) -> Callable[[Any, Any], Any]:
    @intrinsic
    def select(typing_context: Any, first: Any, second: Any) -> Any:
        result_type = typing_context.unify_types(types.unliteral(first), types.unliteral(second))

        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            left, right = arguments
            compare = context.get_function(comparison, types.boolean(result_type, result_type))
            return builder.select(compare(builder, (right, left)), right, left)

        return result_type(result_type, result_type), generate_code

    return select


# `max` and `min` of two numbers in a kernel. Numba compiles a function for the built-ins, once per pair of types.
max2 = _create_selection(operator.gt)
min2 = _create_selection(operator.lt)


class _FirstCompilationListener(event.Listener):
    """Calls `callback` once, when the first kernel that is not in the cache is about to be compiled."""

    def __init__(self, callback: Callable[[Any], object]) -> None:
        self._callback = callback
        self._has_called = False

    def on_start(self, compilation: event.Event) -> None:
        dispatcher = compilation.data["dispatcher"]
        if not self._has_called and dispatcher.py_func.__module__.startswith("yolo_postopt"):
            self._has_called = True
            self._callback(dispatcher)

    def on_end(self, compilation: event.Event) -> None:
        pass


@contextmanager
def share_compilation(module_name: str, *arguments: str) -> Iterator[None]:
    """If the block compiles a kernel, run `module_name` in a second process, which adds other kernels to the cache."""

    def start_process(dispatcher: Any) -> None:
        is_python = Path(sys.executable or "").name.lower().startswith("python")
        if not (CPU_COUNT > 1 and dispatcher.stats.cache_path and is_python):
            return
        command = [sys.executable, "-P", "-m", module_name, *arguments]
        with suppress(OSError):  # the block compiles whatever is missing
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)

    with ExitStack() as stack, event.install_listener("numba:compile", _FirstCompilationListener(start_process)):
        yield


_NOTICE = "yolo-postopt: compiling kernels, once per install (a few seconds)"
event.register("numba:compile", _FirstCompilationListener(lambda _: print(_NOTICE, file=sys.stderr)))
