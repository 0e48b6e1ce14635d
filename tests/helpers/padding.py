"""Converting between the containers of the two back ends."""

import numpy as np
import torch

from yolo_postopt.ops.torch import PaddedDetections
from yolo_postopt.structures.detections import Detections, compute_offsets


def to_padded(detections, is_static=False):
    """Return `detections` as tensors. Every image gets at least one row of padding, which repeats a real box."""
    counts = np.diff(detections.offsets)
    columns = np.arange(counts.max() + 1)
    rows = np.minimum(detections.offsets[:-1, None] + columns, max(len(detections) - 1, 0))
    fields = {}
    for name, field in detections.fields.items():
        zero_row = np.zeros((1, *field.shape[1:]), field.dtype)  # the padding of a batch without any box
        fields[name] = torch.from_numpy(np.concatenate([field, zero_row])[rows])
    return PaddedDetections(is_static, **fields).mask(torch.from_numpy(columns < counts[:, None]))


def from_padded(padded):
    """Return the rows of `padded` that are not padding, as arrays."""
    is_valid = padded.is_valid
    fields = {name: field[is_valid].numpy() for name, field in padded.fields.items()}
    return Detections(compute_offsets(is_valid.sum(1).numpy()), **fields)
