"""Functions for a formula that both back ends run: torch on tensors, and a kernel on the numbers of one box."""

import math
from typing import Any

import numpy as np

from yolo_postopt.utils.jit import compiled_as


def _compute_scalar_log(value: float) -> float:
    return np.float64(math.log(np.float32(value)))  # twice as fast as in 64 bits


def _clip_scalar(value: float, low: float, high: float) -> float:
    if value < low:
        return low
    return high if value > high else value


@compiled_as(_compute_scalar_log)
def log(values: Any) -> Any:
    return values.log()


@compiled_as(_clip_scalar)
def clip(values: Any, low: float, high: float) -> Any:
    return values.clip(low, high)
