"""Validation of the raw output that a caller passes to `Recipe.apply`."""

import numpy as np

from yolo_postopt.ops.validation import ArrayLike, convert_array
from yolo_postopt.structures.model_spec import OutputSpec
from yolo_postopt.utils.errors import PostoptError

_SAMPLED_ANCHOR_COUNT = 64
_LAYOUT_HINT = (
    "Expected (4 + classes + extras, anchors), or (boxes, 6 + extras) if NMS-free; "
    "pass task='segment', 'pose' or 'obb' for output with extras."
)


def convert_raw_outputs(output: ArrayLike, pass_count: int) -> list[np.ndarray]:
    """Return one output, or a list of them, as one 2-D float32 array per forward pass.

    Raises:
        PostoptError: If there are not `pass_count` outputs, or if one is not the output for a single image.
    """
    items = output if isinstance(output, list) else [output]
    arrays = []
    for item in items:
        array = convert_array(item, np.dtype(np.float32), "output")
        is_batch_of_one = array.ndim == 3 and len(array) == 1
        arrays.append(array[0] if is_batch_of_one else array)
    if len(arrays) != pass_count or any(array.ndim != 2 for array in arrays):
        shapes = [array.shape for array in arrays]
        raise PostoptError(f"expected {pass_count} outputs for one image each, got shapes {shapes}")
    return arrays


def infer_output_spec(output: np.ndarray, expected: OutputSpec) -> OutputSpec:
    """Return `expected` with the layout that the shape of `output` implies. Its `class_count` is 0 if it is unknown.

    Raises:
        PostoptError: If the shape or the values of `output` contradict `expected`.
    """
    spec = expected.infer_layout(output.shape)
    _validate_values(output, spec)
    if not spec.is_nms_free and (spec.class_count < 1 or expected.class_count not in (0, spec.class_count)):
        model = f"{spec.task} model"
        if expected.class_count:
            model += f" of {expected.class_count} classes"
        raise PostoptError(f"output of shape {output.shape} is not that of a {model}. {_LAYOUT_HINT}")
    return spec


def _validate_values(output: np.ndarray, spec: OutputSpec) -> None:
    """Raise `PostoptError` if the values of `output` show that it does not have the layout of `spec`."""
    if spec.is_nms_free:
        rows = output[output[:, 4] != 0]
        boxes = rows[:, :4]
        scores = rows[:, 4]
        has_fractional_classes = bool((rows[:, 5] % 1 > 0).any())
    else:
        anchor_step = max(output.shape[1] // _SAMPLED_ANCHOR_COUNT, 1)
        boxes = output[:4, ::anchor_step]
        scores = output[4 : 4 + spec.class_count, ::anchor_step]
        has_fractional_classes = False
    if boxes.size and np.abs(boxes).max() <= 2 and boxes.any():
        raise PostoptError(
            f"output of shape {output.shape} has coordinates from 0 to 1, but Recipe.apply takes input pixels. For "
            "LiteRT, multiply x and width by the input's width, and y and height by its height. RT-DETR runs through "
            "Ultralytics only."
        )
    has_invalid_scores = (np.abs(scores - 0.5) > 0.55).any()  # more than 0.05 outside [0, 1]
    if has_invalid_scores or has_fractional_classes:
        raise PostoptError(
            f"output of shape {output.shape} does not have the layout of task='{spec.task}': its scores range from "
            f"{scores.min():.3g} to {scores.max():.3g}. {_LAYOUT_HINT}"
        )
