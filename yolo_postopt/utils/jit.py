"""Numba decorators: how kernels are compiled and cached."""

import hashlib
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
from numba.extending import intrinsic, register_jitable

from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.kernel_cache import KernelCache
from yolo_postopt.utils.threads import CPU_COUNT

if numba.config.DISABLE_JIT:
    raise PostoptError("NUMBA_DISABLE_JIT is set, but the kernels of yolo-postopt run only when compiled; unset it")

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Numba's cache does not detect an edit to a helper in another file, so each kernel's name includes their digest.
_SHARED_HELPERS = ("utils/jit.py", "ops/numba/*.py", "ops/elementwise.py", "ops/refinement_features.py")
# A frozen application has no source files, and Numba then caches nothing.
_SOURCES = [path.read_bytes() for name in _SHARED_HELPERS for path in sorted(Path(__file__).parents[1].glob(name))]
_DIGEST = hashlib.sha256(b"".join(_SOURCES)).hexdigest()[:8]


def kernel(function: _Function) -> _Function:
    """Compile a function that Python calls, on first use, and cache the result on disk."""
    function.__qualname__ += f"_{_DIGEST}"
    dispatcher = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    with suppress(RuntimeError):  # no source file, or neither the install directory nor the home directory is writable
        dispatcher._cache = KernelCache(function)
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


def formula(function: _Function) -> _Function:
    """Declare a function that a kernel calls on numbers, and that stays plain Python for tensors."""
    options = {"no_cfunc_wrapper": True, "_nrt": False, "forceinline": True}
    return cast(_Function, register_jitable(error_model="numpy", **options)(function))


def _create_selection(comparison: Callable[[Any, Any], bool]) -> Callable[[Any, Any], Any]:
    @intrinsic
    def select(typing_context: Any, first: Any, second: Any) -> Any:
        result_type = typing_context.unify_types(types.unliteral(first), types.unliteral(second))

        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            compare = context.get_function(comparison, types.boolean(result_type, result_type))
            return builder.select(compare(builder, arguments[::-1]), *arguments[::-1])

        return result_type(result_type, result_type), generate_code

    return select


# `max` and `min` of two numbers in a kernel. Numba compiles a function for the built-ins, once per pair of types.
max2, min2 = _create_selection(operator.gt), _create_selection(operator.lt)


class _CompilationListener(event.Listener):
    """Calls `callback` when the first kernel is about to be compiled, because it is not in the cache."""

    def __init__(self, callback: Callable[[Any], object]) -> None:
        self._callbacks = [callback]

    def on_start(self, compilation: event.Event) -> None:
        dispatcher = compilation.data["dispatcher"]
        if self._callbacks and dispatcher.py_func.__module__.startswith("yolo_postopt"):
            self._callbacks.pop()(dispatcher)

    def on_end(self, compilation: event.Event) -> None:
        pass


@contextmanager
def share_compilation(module_name: str, *arguments: str) -> Iterator[None]:
    """If the block compiles, run that module in a second process meanwhile, which adds other kernels to the cache."""

    def start_process(dispatcher: Any) -> None:
        if CPU_COUNT > 1 and dispatcher.stats.cache_path and Path(sys.executable).name.lower().startswith("python"):
            with suppress(OSError):  # the block compiles whatever is missing
                command = [sys.executable, "-P", "-m", module_name, *arguments]
                process = stack.enter_context(
                    subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
                )
                stack.callback(process.kill)

    with ExitStack() as stack, event.install_listener("numba:compile", _CompilationListener(start_process)):
        yield


_NOTICE = "yolo-postopt: compiling kernels, once per install (a few seconds)"
event.register("numba:compile", _CompilationListener(lambda _: print(_NOTICE, file=sys.stderr)))
