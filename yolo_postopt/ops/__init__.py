"""Post-processing functions for the boxes of one image, all under one contract.

Input: `boxes` is `(N, 4)` `xyxy` in pixels, or `(N, 5)` `xywhr` for oriented boxes. `scores` is `(N,)` in [0, 1].
`classes` is `(N,)` class ids, or None for one class. NumPy arrays, lists and tensors of any real type are accepted,
may be empty, and are never modified. `iou` is a number, or a mapping from class ids, and optionally `"default"`, to
numbers.

Output: `Detections` in float32, by descending score, whose `index` points into the input. A box is suppressed if the
overlap is strictly greater than `iou`, and equal scores keep the order of the input. An empty or inverted box overlaps
nothing and passes through.
"""

import yolo_postopt.ops.numba  # noqa: F401 (registers the Numba back end)
from yolo_postopt.ops.functional import diou_nms, inter_class_nms, nms, soft_nms, wbf

__all__ = ["diou_nms", "inter_class_nms", "nms", "soft_nms", "wbf"]
