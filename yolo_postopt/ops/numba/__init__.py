"""The Numba back end: kernels over flat batches. Arguments are trusted; there are no bounds checks.

Importing this package, which `ops/__init__.py` does, registers the implementations for `Detections` and NumPy arrays.
"""

from yolo_postopt.ops.numba import (  # noqa: F401
    arrays,
    fusion,
    neighborhood,
    network,
    rescoring,
    soft_suppression,
    sorting,
    suppression,
    tiling,
    trust,
    voting,
)
