"""The part of a graph before the network: the recipe's views, computed from the input."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from yolo_postopt.graph.spec import GraphSpec
from yolo_postopt.structures.image_transform import PADDING_VALUE, ImageTransform
from yolo_postopt.structures.model_spec import PROTOTYPE_STRIDE

NetworkOutput: TypeAlias = Tensor | tuple[Tensor, Tensor]  # for a segment model, with the mask prototypes
_REVERSED_AXES = {1: [3], 2: [2, 3], 3: [2]}  # by quarter turns, the axes that a rotation flips before any transpose


def compute_margins(spec: GraphSpec, height: Any, width: Any) -> tuple[Any, Any]:
    """Return the columns to the left and the rows on top that center an input of this size on `imgsz`."""
    canvas_height, canvas_width = spec.input_spec.imgsz
    return (canvas_width - width) // 2, (canvas_height - height) // 2


def _pad_images(images: Tensor, *, left: Any, top: Any, right: Any, bottom: Any) -> Tensor:
    return functional.pad(images, (left, right, top, bottom), value=PADDING_VALUE / 255)


def _apply_transform(transform: ImageTransform, images: Tensor) -> Tensor:
    """Flip, rotate, resize and pad a `(batch, channels, height, width)` tensor of canvases."""
    if transform.flip:
        images = images.flip(3 if transform.flip == "lr" else 2)
    rotated_size = transform.crop[2:]
    if transform.quarter_turns:
        images = images.flip(_REVERSED_AXES[transform.quarter_turns])
    if transform.quarter_turns % 2:
        images = images.transpose(2, 3)
        rotated_size = rotated_size[::-1]
    width, height = transform.resized_size
    if rotated_size != (width, height):
        images = functional.interpolate(images, (height, width), mode="bilinear")
    left, top = transform.padding
    right = transform.input_shape[1] - width - left
    bottom = transform.input_shape[0] - height - top
    if right or bottom:
        images = _pad_images(images, left=left, top=top, right=right, bottom=bottom)
    return images


def run_views(spec: GraphSpec, network: Callable[[Tensor], NetworkOutput], images: Tensor) -> NetworkOutput:
    """Return the network's raw outputs for all views, concatenated along their anchors."""
    left = top = 0
    if spec.pads_input:
        left, top = compute_margins(spec, *images.shape[2:])
        images = _pad_images(images, left=left, top=top, right=left, bottom=top)
    outputs = [network(_apply_transform(transform, images)) for transform in spec.transforms.values()]
    if spec.output_spec.task != "segment":
        return torch.cat(outputs, spec.output_spec.anchor_axis) if len(outputs) > 1 else outputs[0]

    # A segment model has one view. Its mask prototypes are cropped to the graph's input.
    (output,) = outputs
    (transform,) = spec.transforms.values()
    values, prototypes = output
    if spec.pads_input or any(transform.padding):
        left = (left + transform.padding[0]) // PROTOTYPE_STRIDE
        top = (top + transform.padding[1]) // PROTOTYPE_STRIDE
        prototypes = prototypes[:, :, top : prototypes.shape[2] - top, left : prototypes.shape[3] - left].contiguous()
    return values, prototypes
