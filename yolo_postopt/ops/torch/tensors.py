"""Selecting and gathering rows of `(batch, rows, ...)` tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.jit._trace import _script_if_tracing

from yolo_postopt.ops.dispatch import implements, look_up, may_be_any

# A trace would unroll a loop for its example input, so a function with one is compiled to TorchScript instead.
script_if_tracing = _script_if_tracing


def to_tensor(values: Any, like: Tensor) -> Tensor:
    """Return constants with the type and device of `like`. A trace of `type_as` is not tied to one device."""
    return torch.from_numpy(np.array(values, np.float32)).type_as(like)


def count_rows(mask: Tensor) -> Tensor:
    """Return the largest number of true entries in any image, and at least 1: runtimes mishandle empty tensors."""
    return mask.float().sum(1).max().clamp(min=1.0).long()


def rank_rows(values: Tensor) -> Tensor:
    """Return 1, 2, ... along each image's rows. Unlike a range, this is not folded into huge constants."""
    return (values.float() * 0 + 1).cumsum(1)


def find_top_rows(keys: Tensor, count: int, is_onnx: bool) -> tuple[Tensor, Tensor]:
    """Return each image's `count` largest keys and their rows; of equal keys, the earlier row first."""
    if is_onnx:  # ONNX defines that order for TopK, and torch does not
        top_keys, rows = keys.topk(count, 1)
        return top_keys, rows
    top_keys, rows = keys.sort(dim=1, descending=True, stable=True)
    return top_keys[:, :count], rows[:, :count]


def gather_vectors(values: Tensor, rows: Tensor) -> Tensor:
    """Return `(batch, count, size)`: these `(batch, count)` rows of `(batch, rows, size)` values.

    OpenVINO miscompiles a `gather` of sliced columns, and indexing whole rows is also faster.
    """
    offsets = ((rows[:, :1] * 0 + 1).cumsum(0) - 1) * values.shape[1]
    return torch.embedding(values.reshape(-1, values.shape[2]), rows + offsets)


def sum_rows(weights: Tensor, matrix: Tensor) -> Tensor:
    """Return `(batch, columns)`: the sum of the rows of each image's matrix, with `(batch, rows)` weights."""
    return (weights.unsqueeze(1) @ matrix).flatten(1)


@implements(look_up)
def _look_up(indices: Tensor, table: np.ndarray) -> Tensor:
    return to_tensor(table, indices.float())[indices.long().clamp(max=len(table) - 1)]


@implements(may_be_any)
def _may_be_any(mask: Tensor) -> bool:
    return True
