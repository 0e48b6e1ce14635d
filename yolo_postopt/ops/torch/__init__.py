"""The torch back end: the operations on padded tensors, for export.

Importing this package registers the implementations for `PaddedDetections` and tensors, so the steps and `run_plan`
serve both back ends. All of it can be traced, and uses only operators that every target runtime has.
"""

from yolo_postopt.ops.torch import (  # noqa: F401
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

__all__ = ["PaddedCandidates", "PaddedDetections"]
