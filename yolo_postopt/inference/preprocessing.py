"""From an image and a recipe's views to the network's inputs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from yolo_postopt.inference.tiling import compute_tile_crops
from yolo_postopt.recipe.views import MAX_INPUT_SIDE, CanvasView, View
from yolo_postopt.structures.image_transform import CanvasTransform, ImageTransform, create_letterbox
from yolo_postopt.structures.model_spec import InputSpec
from yolo_postopt.utils.errors import PostoptError


def scale_input_spec(view: View, spec: InputSpec) -> InputSpec:
    """Return the input that `view` needs, or raise `PostoptError` if the network cannot accept it."""
    height, width = (max(round(side * view.scale / spec.stride), 1) * spec.stride for side in spec.imgsz)
    if spec.is_fixed and ((height, width) != spec.imgsz or view.pad):
        cause = f"pad={view.pad}" if view.pad else f"scale={view.scale:g}"
        raise PostoptError(
            f"{cause} needs another input size, but this export is fixed at {spec.imgsz[0]}x{spec.imgsz[1]}. "
            "Export with dynamic=True, or tune the recipe on the export itself."
        )
    if max(height, width) > MAX_INPUT_SIDE:
        raise PostoptError(f"scale={view.scale:g} makes an input larger than the limit of {MAX_INPUT_SIDE} pixels")
    canvas = spec.imgsz if isinstance(view, CanvasView) else None
    return replace(spec, imgsz=(height, width), canvas=canvas)


def create_view_transform(view: View, scaled_spec: InputSpec) -> ImageTransform:
    """Return the transform from the canvas to the input of `view`."""
    assert scaled_spec.canvas is not None
    height, width = scaled_spec.canvas
    imgsz = scaled_spec.imgsz
    if view.quarter_turns % 2 and not scaled_spec.is_fixed:
        imgsz = imgsz[::-1]
    spec = replace(scaled_spec, imgsz=imgsz, is_fixed=True)
    return create_letterbox((0, 0, width, height), spec, view.pad or 0, view.flip, view.quarter_turns)


def create_transforms(view: View, image_shape: Sequence[int], scaled_spec: InputSpec) -> list[ImageTransform]:
    """Return the transform of each forward pass of `view`: the whole image first, then any tiles."""
    height, width = image_shape[:2]
    crops = [(0, 0, width, height)]
    if view.tile:
        crops += compute_tile_crops(view.tile, width, height)
    if scaled_spec.canvas is None:
        return [create_letterbox(crop, scaled_spec, view.pad or 0, view.flip, view.quarter_turns) for crop in crops]
    return [_create_canvas_transform(crop, view, scaled_spec) for crop in crops]


@lru_cache(maxsize=1_024)
def _create_canvas_transform(crop: tuple[int, int, int, int], view: View, scaled_spec: InputSpec) -> ImageTransform:
    """Return the transform from a region of the image, through the canvas, to the input of `view`."""
    assert scaled_spec.canvas is not None
    canvas_spec = replace(scaled_spec, imgsz=scaled_spec.canvas, is_fixed=True)
    transform = create_view_transform(view, scaled_spec)
    if transform.preserves_orientation and scaled_spec.imgsz == scaled_spec.canvas:
        return create_letterbox(crop, canvas_spec, view.pad or 0)  # the same pixels, with one copy less
    return CanvasTransform(
        to_canvas=create_letterbox(crop, canvas_spec),
        crop=transform.crop,
        resized_size=transform.resized_size,
        padding=transform.padding,
        input_shape=transform.input_shape,
        flip=transform.flip,
        quarter_turns=transform.quarter_turns,
    )


def stack_inputs(inputs: Sequence[np.ndarray]) -> np.ndarray:
    """Return `(H, W, C)` arrays as one contiguous `(B, C, H, W)` array, with BGR as RGB. Values are not scaled."""
    height, width, channel_count = inputs[0].shape
    batch = np.empty((len(inputs), channel_count, height, width), np.result_type(*inputs))
    channel_step = -1 if channel_count == 3 else 1
    for planes, pixels in zip(batch, inputs, strict=True):
        planes[:] = pixels.transpose(2, 0, 1)[::channel_step]
    return batch


def convert_channels(image: Any, channel_count: int | None) -> np.ndarray:
    """Convert an array or a PIL image to `(height, width, channel_count)`, as Ultralytics' predictor does."""
    import cv2

    if hasattr(image, "getbands"):
        image = _convert_pil_image(image, is_grayscale=channel_count == 1)
    if not isinstance(image, np.ndarray) or image.ndim not in (2, 3) or not image.size:
        shape = getattr(image, "shape", type(image).__name__)
        raise PostoptError(f"image must be a PIL image or an array of shape (height, width[, channels]), got {shape}")
    if not channel_count:
        channel_count = image.shape[2] if image.ndim == 3 else 3
    if image.dtype == np.uint16:
        image = (image >> 8).astype(np.uint8)
    image = np.atleast_3d(image)
    if image.shape[2] == channel_count:
        return image
    if image.shape[2] <= 2:  # grayscale, with or without alpha
        return image[..., :1].repeat(channel_count, axis=2)
    if channel_count not in (1, 3):
        raise PostoptError(f"the model takes {channel_count} channels, but the image has {image.shape[2]}")
    bgr = image[..., :3].astype(np.uint8 if image.dtype == np.uint8 else np.float32)
    if channel_count == 3:
        return bgr
    return cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY)[..., None]


def _convert_pil_image(image: Any, *, is_grayscale: bool) -> np.ndarray:
    """Return a PIL image as an 8-bit BGR or grayscale array, oriented as its EXIF data specifies."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = image.convert("L" if is_grayscale else "RGB")
    return np.atleast_3d(image)[..., ::-1]
