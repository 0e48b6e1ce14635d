"""A shared thread pool. Kernels and file reads release the GIL, so threads use all cores."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

CPU_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_MAX_THREADS = 16


@cache
def _get_executor(process_id: int) -> ThreadPoolExecutor:
    """Return the executor of this process. Each process needs its own, because threads do not survive a fork."""
    return ThreadPoolExecutor(min(CPU_COUNT, _MAX_THREADS))


def map_in_threads(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Apply `function` to all `items` concurrently, and return the results in order."""
    return list(_get_executor(os.getpid()).map(function, items))
