"""The invertible transform from an image to a network's input."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from yolo_postopt.structures.model_spec import InputSpec
from yolo_postopt.utils.jit import kernel

PADDING_VALUE = 114  # as in Ultralytics


class _AxisTransform(NamedTuple):
    """One coordinate in the image, as `gain` times the coordinate on `input_axis` of the input, plus `offset`."""

    input_axis: int
    gain: float
    offset: float


@kernel
def _transform_sides(boxes: np.ndarray, side_transforms: np.ndarray) -> np.ndarray:
    """Map `xyxy` boxes. `side_transforms` has a row per side of the result: the column to read, a gain, an offset."""
    result = np.empty(boxes.shape, np.float32)
    for row in range(len(boxes)):
        for side in range(4):
            column = int(side_transforms[side, 0])
            result[row, side] = boxes[row, column] * side_transforms[side, 1] + side_transforms[side, 2]
    return result


@dataclass(frozen=True, kw_only=True)
class ImageTransform:
    """Crop, flip, rotate counterclockwise, resize and pad, in that order.

    Attributes:
        crop: The `xyxy` region of the image.
        resized_size: Width and height after resizing.
        padding: Left and top padding.
        input_shape: Height and width of the result.
        flip: `lr`, `ud` or None.
        quarter_turns: 0 to 3.
    """

    crop: tuple[int, int, int, int]
    resized_size: tuple[int, int]
    padding: tuple[int, int]
    input_shape: tuple[int, int]
    flip: str | None = None
    quarter_turns: int = 0

    def apply(self, image: np.ndarray) -> np.ndarray:
        """Return the `(*input_shape, channels)` array for a `(height, width, channels)` image."""
        import cv2

        x1, y1, x2, y2 = self.crop
        pixels = image[y1:y2, x1:x2]
        if self.flip:
            pixels = cv2.flip(pixels, int(self.flip == "lr"))
        pixels = np.rot90(pixels, self.quarter_turns)
        if pixels.shape[1::-1] != self.resized_size:
            pixels = self._resize(pixels)
        width, height = self.resized_size
        left, top = self.padding
        result = np.full((*self.input_shape, image.shape[2]), PADDING_VALUE, pixels.dtype)
        result[top : top + height, left : left + width] = pixels.reshape(height, width, -1)
        return result

    def _resize(self, pixels: np.ndarray) -> np.ndarray:
        import cv2

        return cv2.resize(pixels, self.resized_size, interpolation=cv2.INTER_LINEAR)

    @property
    def preserves_orientation(self) -> bool:
        """Whether the transform neither flips nor rotates."""
        return not (self.flip or self.quarter_turns)

    @property
    def image_region(self) -> tuple[int, int, int, int]:
        """The `xyxy` region of the original image that the input shows."""
        return self.crop

    def _list_axis_transforms(self) -> list[_AxisTransform]:
        """Return the transforms from the input to the image's x and y."""
        transforms = []
        for axis, reversing_flip, reversing_turns in ((0, "lr", (1, 2)), (1, "ud", (2, 3))):
            input_axis = (axis + self.quarter_turns) % 2
            low = self.crop[axis]
            high = self.crop[axis + 2]
            gain = (high - low) / self.resized_size[input_axis]
            if self.flip == reversing_flip:
                gain = -gain
            if self.quarter_turns in reversing_turns:
                gain = -gain
            input_center = self.padding[input_axis] + self.resized_size[input_axis] / 2
            offset = (low + high) / 2 - gain * input_center
            transforms.append(_AxisTransform(input_axis, gain, offset))
        return transforms

    @cached_property
    def _side_transforms(self) -> np.ndarray:
        """For each side of an `xyxy` box in the image: the side of the box in the input, a gain and an offset."""
        rows = []
        for is_far_side in (False, True):
            for input_axis, gain, offset in self._list_axis_transforms():
                reads_far_side = (gain > 0) == is_far_side  # a negative gain swaps the two sides of an axis
                input_side = input_axis + 2 if reads_far_side else input_axis
                rows.append((input_side, gain, offset))
        return np.array(rows)

    @cached_property
    def _inverse_side_transforms(self) -> np.ndarray:
        return np.array([(side, 1 / gain, -offset / gain) for side, gain, offset in self._side_transforms.tolist()])

    @cached_property
    def to_image_matrix(self) -> np.ndarray:
        """The 3x3 affine matrix from input coordinates to image coordinates."""
        rows = [(gain * (1 - axis), gain * axis, offset) for axis, gain, offset in self._list_axis_transforms()]
        return np.array([*rows, (0, 0, 1)])

    @cached_property
    def pixel_size(self) -> np.ndarray:
        """The width and height of an input pixel, in pixels of the image."""
        return np.abs(self.to_image_matrix[:2, :2]).sum(axis=0)

    def map_points_to_image(self, points: np.ndarray) -> np.ndarray:
        """Map `(..., 2)` points from the input to the image."""
        return (points @ self.to_image_matrix[:2, :2].T + self.to_image_matrix[:2, 2]).astype(np.float32)

    def map_points_to_input(self, points: np.ndarray) -> np.ndarray:
        """Map `(..., 2)` points from the image to the input."""
        inverse = np.linalg.inv(self.to_image_matrix)
        return (points @ inverse[:2, :2].T + inverse[:2, 2]).astype(np.float32)

    def map_boxes_to_input(self, boxes: np.ndarray) -> np.ndarray:
        """Map `xyxy` or `xywhr` boxes from the image to the input. The transform must preserve orientation."""
        if boxes.shape[1] == 4:
            return _transform_sides(np.ascontiguousarray(boxes, np.float32), self._inverse_side_transforms)
        sizes = (boxes[:, 2:4] / self.pixel_size).astype(np.float32)
        return np.column_stack([self.map_points_to_input(boxes[:, :2]), sizes, boxes[:, 4]])

    def map_boxes_to_image(self, boxes: np.ndarray) -> np.ndarray:
        """Map `xyxy` or `xywhr` boxes from the input to the image."""
        if boxes.shape[1] == 4:
            return _transform_sides(np.ascontiguousarray(boxes, np.float32), self._side_transforms)
        angles = boxes[:, 4]
        if not self.preserves_orientation:
            x, y = np.sign(self.to_image_matrix[:2, :2]) @ np.stack([np.cos(angles), np.sin(angles)])
            angles = (np.arctan2(y, x) + np.pi / 4) % np.pi - np.pi / 4  # the range of Ultralytics' heads
        centers = self.map_points_to_image(boxes[:, :2])
        return np.column_stack([centers, boxes[:, 2:4] * self.pixel_size, angles]).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class CanvasTransform(ImageTransform):
    """A transform in two stages, which gives the same pixels as an exported graph.

    `to_canvas` fits the image to the canvas. The inherited attributes then flip, rotate, resize and pad the canvas.
    """

    to_canvas: ImageTransform

    def apply(self, image: np.ndarray) -> np.ndarray:
        return super().apply(self.to_canvas.apply(image))

    def _resize(self, pixels: np.ndarray) -> np.ndarray:
        # OpenCV interpolates 8-bit pixels in fixed point and rounds them, which no graph reproduces.
        return super()._resize(pixels.astype(np.float32))

    @property
    def image_region(self) -> tuple[int, int, int, int]:
        return self.to_canvas.crop

    def _list_axis_transforms(self) -> list[_AxisTransform]:
        canvas_to_image = self.to_canvas._list_axis_transforms()
        input_to_canvas = super()._list_axis_transforms()
        return [
            _AxisTransform(inner.input_axis, outer.gain * inner.gain, outer.gain * inner.offset + outer.offset)
            for outer, inner in zip(canvas_to_image, input_to_canvas, strict=True)
        ]


def _round_up(size: float, stride: int) -> int:
    return math.ceil(size / stride) * stride


@lru_cache(maxsize=1_024)
def create_letterbox(
    crop: tuple[int, int, int, int], spec: InputSpec, pad: int = 0, flip: str | None = None, quarter_turns: int = 0
) -> ImageTransform:
    """Fit `crop` to the input as Ultralytics' predictor fits a single image, then add `pad` pixels on every side."""
    width = crop[2] - crop[0]
    height = crop[3] - crop[1]
    if quarter_turns % 2:
        width, height = height, width
    if spec.resize_mode == "stretch":
        height, width = spec.imgsz
    else:
        gain = min(spec.imgsz[0] / height, spec.imgsz[1] / width)
        width = max(round(width * gain), 1)
        height = max(round(height * gain), 1)

    if spec.is_fixed:
        input_height, input_width = spec.imgsz
    else:
        input_height = _round_up(height, spec.stride)
        input_width = _round_up(width, spec.stride)
    border = _round_up(2 * pad, spec.stride)
    input_height += border
    input_width += border
    return ImageTransform(
        crop=crop,
        resized_size=(width, height),
        padding=((input_width - width) // 2, (input_height - height) // 2),
        input_shape=(input_height, input_width),
        flip=flip,
        quarter_turns=quarter_turns,
    )
