"""Validation and conversion of the array functions' arguments."""

import math
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from yolo_postopt.ops.numba.overlap import MAX_CLASS_COUNT
from yolo_postopt.ops.numba.single_image import SortedArrays, validate_and_sort
from yolo_postopt.structures.class_map import build_class_table
from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.errors import PostoptError, create_unknown_name_error

ArrayLike = Any  # a NumPy array, a nested list or a tensor
PerClass = float | Mapping[int | str, float]
_FLOAT32, _INT64 = np.dtype(np.float32), np.dtype(np.int64)


def convert_array(values: ArrayLike, dtype: np.dtype, name: str) -> np.ndarray:
    """Return a contiguous, writable array, so that each kernel is compiled for one type only."""
    if type(values) is np.ndarray and values.dtype is dtype and values.flags.carray:
        return values
    if hasattr(values, "detach"):
        values = values.detach().cpu().double().numpy()
    try:
        array = np.asarray(values)
    except ValueError:
        raise PostoptError(f"{name} has rows of different lengths") from None
    if array.dtype.kind not in "biuf":
        raise PostoptError(f"{name} must hold real numbers, got {array.dtype}")
    with np.errstate(invalid="ignore", over="ignore"):
        converted: np.ndarray = np.array(array, dtype, order="C")
    if dtype is _INT64 and array.dtype.kind == "f" and (converted != array).any():
        raise PostoptError(f"{name} must be integers")
    return converted


def convert_arrays(
    boxes: ArrayLike, scores: ArrayLike, classes: ArrayLike
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return float32 boxes and scores and int64 classes, after checking their shapes."""
    boxes = convert_array(boxes, _FLOAT32, "boxes")
    scores = convert_array(scores, _FLOAT32, "scores")
    shape = boxes.shape
    if shape == (0,):
        boxes = boxes.reshape(0, 4)
    elif len(shape) != 2 or shape[1] not in (4, 5):
        raise PostoptError(f"boxes must have shape (N, 4) for xyxy or (N, 5) for xywhr, got {boxes.shape}")
    expected = shape[:1]
    classes = np.zeros(expected, np.int64) if classes is None else convert_array(classes, _INT64, "classes")
    if scores.shape != expected or classes.shape != expected:
        raise PostoptError(f"scores and classes must have shape {expected}, got {scores.shape} and {classes.shape}")
    return boxes, scores, classes


def wrap_arrays(arrays: SortedArrays) -> Detections:
    offsets, boxes, scores, classes, index = arrays
    return Detections(offsets, boxes=boxes, scores=scores, classes=classes, index=index)


def validate_detections(boxes: ArrayLike, scores: ArrayLike, classes: ArrayLike) -> Detections:
    """Return one image's arrays as sorted `Detections`, or raise a `PostoptError` that names the invalid value."""
    return wrap_arrays(validate_and_sort(*convert_arrays(boxes, scores, classes)))


def validate_fraction(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise PostoptError(f"{name} must be between 0 and 1, got {value}")
    return float(value)


def validate_positive(name: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise PostoptError(f"{name} must be above 0, got {value}")
    return float(value)


def validate_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise create_unknown_name_error(name, value, choices)


def validate_class_ids(name: str, values: ArrayLike) -> np.ndarray:
    class_ids = convert_array(values, _INT64, name)
    if class_ids.ndim != 1 or (class_ids < 0).any():
        raise PostoptError(f"{name} must be a list of class ids, got {values!r}")
    return class_ids


@lru_cache(maxsize=64)
def _build_shared_table(iou: float) -> np.ndarray:
    return np.array([validate_fraction("iou", iou)], np.float32)


def build_iou_table(iou: PerClass, default: float) -> np.ndarray:
    """Return the class table of IoU thresholds for the argument `iou`."""
    if isinstance(iou, float):
        return _build_shared_table(iou)
    if not isinstance(iou, Mapping):
        return _build_shared_table(float(iou))
    keys = [key for key in iou if key != "default"]
    if not all(isinstance(key, int | np.integer) and 0 <= key < MAX_CLASS_COUNT for key in keys):
        raise PostoptError(f"the keys of iou must be class ids or 'default', got {list(iou)}")
    by_id = {int(key): validate_fraction("iou", iou[key]) for key in keys}
    return build_class_table(by_id, validate_fraction("iou", iou.get("default", default)))
