"""The torch back end: the operations of the Numba back end on padded tensors, for export.

Importing this package registers each function as the implementation of an operation for `PaddedDetections`, so the
steps and `run_plan` serve both. All of it can be traced, and uses only operators that every target runtime has.
"""

from yolo_postopt.ops.torch import (
    fusion,
    image_scores,
    inter_class,
    neighborhood,
    network,
    rescoring,
    soft_suppression,
    suppression,
    trust,
    voting,
)
from yolo_postopt.ops.torch.padded import PaddedCandidates, PaddedDetections

__all__ = [
    "PaddedCandidates", "PaddedDetections", "fusion", "image_scores", "inter_class", "neighborhood", "network",
    "rescoring", "soft_suppression", "suppression", "trust", "voting",
]  # fmt: skip
