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


def compute_margins(spec: GraphSpec, height: Any, width: Any) -> tuple[Any, Any]:
    """Return the columns to the left and the rows on top that center an input of this size on `imgsz`."""
    return (spec.input_spec.imgsz[1] - width) // 2, (spec.input_spec.imgsz[0] - height) // 2


def _pad_images(images: Tensor, left: Any, top: Any, right: Any, bottom: Any) -> Tensor:
    return functional.pad(images, (left, right, top, bottom), value=PADDING_VALUE / 255)


def _apply_transform(transform: ImageTransform, images: Tensor) -> Tensor:
    """As `CanvasTransform.apply`, for a batch."""
    (width, height), (left, top), turns = transform.resized_size, transform.padding, transform.quarter_turns
    if transform.flip:
        images = images.flip(3 if transform.flip == "lr" else 2)
    if turns:
        images = images.flip({1: [3], 2: [2, 3], 3: [2]}[turns])
        images = images.transpose(2, 3) if turns % 2 else images
    if transform.crop[2:][:: -1 if turns % 2 else 1] != (width, height):
        images = functional.interpolate(images, (height, width), mode="bilinear")
    right, bottom = transform.input_shape[1] - width - left, transform.input_shape[0] - height - top
    return _pad_images(images, left, top, right, bottom) if right or bottom else images


def run_views(spec: GraphSpec, network: Callable[[Tensor], NetworkOutput], images: Tensor) -> NetworkOutput:
    """Return the network's raw outputs for all views, concatenated along their anchors."""
    left = top = 0
    if spec.pads_input:
        left, top = compute_margins(spec, *images.shape[2:])
        images = _pad_images(images, left, top, left, top)
    outputs = [network(_apply_transform(transform, images)) for transform in spec.transforms.values()]
    if spec.output_spec.task != "segment":
        return torch.cat(outputs, spec.output_spec.anchor_axis) if len(outputs) > 1 else outputs[0]
    ((values, prototypes),), (transform,) = outputs, spec.transforms.values()
    if spec.pads_input or any(transform.padding):
        left, top = (left + transform.padding[0]) // PROTOTYPE_STRIDE, (top + transform.padding[1]) // PROTOTYPE_STRIDE
        prototypes = prototypes[:, :, top : prototypes.shape[2] - top, left : prototypes.shape[3] - left].contiguous()
    return values, prototypes
