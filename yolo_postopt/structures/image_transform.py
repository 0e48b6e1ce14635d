"""The invertible transform from an image to a network's input."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from yolo_postopt.structures.model_spec import InputSpec
from yolo_postopt.utils.jit import kernel

PADDING_VALUE = 114  # as in Ultralytics


@kernel
def _transform_sides(boxes: np.ndarray, side_transforms: np.ndarray) -> np.ndarray:
    result = np.empty(boxes.shape, np.float32)
    for row in range(len(boxes)):
        for side in range(4):
            source_side = int(side_transforms[side, 0])
            result[row, side] = boxes[row, source_side] * side_transforms[side, 1] + side_transforms[side, 2]
    return result


@dataclass(frozen=True)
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
        (width, height), (left, top) = self.resized_size, self.padding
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

    def _list_axis_transforms(self) -> list[tuple[int, float, float]]:
        """Return for the image's x and y the axis of the input that it is computed from, a gain and an offset."""
        transforms = []
        for axis, flip, reversing_turns in ((0, "lr", (1, 2)), (1, "ud", (2, 3))):
            input_axis, low, high = (axis + self.quarter_turns) % 2, self.crop[axis], self.crop[axis + 2]
            sign = (-1) ** ((self.flip == flip) + (self.quarter_turns in reversing_turns))
            gain = (high - low) / self.resized_size[input_axis] * sign
            input_center = self.padding[input_axis] + self.resized_size[input_axis] / 2
            transforms.append((input_axis, gain, (low + high) / 2 - gain * input_center))
        return transforms

    @cached_property
    def _side_transforms(self) -> np.ndarray:
        """`_list_axis_transforms` for the four sides of an `xyxy` box."""
        return np.array([
            (input_axis + 2 * ((gain > 0) == is_far_side), gain, offset)
            for is_far_side in (False, True)
            for input_axis, gain, offset in self._list_axis_transforms()
        ])  # fmt: skip

    @cached_property
    def _inverse_side_transforms(self) -> np.ndarray:
        return np.array([(side, 1 / gain, -offset / gain) for side, gain, offset in self._side_transforms.tolist()])

    @cached_property
    def to_image_matrix(self) -> np.ndarray:
        """The 3x3 affine matrix from input coordinates to image coordinates."""
        rows = ((gain * (1 - axis), gain * axis, offset) for axis, gain, offset in self._list_axis_transforms())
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
    """`to_canvas`, followed by the flip, rotation, resizing and padding of its whole result, as an export does them."""

    to_canvas: ImageTransform

    def apply(self, image: np.ndarray) -> np.ndarray:
        return super().apply(self.to_canvas.apply(image))

    def _resize(self, pixels: np.ndarray) -> np.ndarray:
        """OpenCV interpolates 8-bit pixels in fixed point and rounds them, which no graph reproduces."""
        return super()._resize(pixels.astype(np.float32))

    @property
    def image_region(self) -> tuple[int, int, int, int]:
        return self.to_canvas.crop

    def _list_axis_transforms(self) -> list[tuple[int, float, float]]:
        pairs = zip(self.to_canvas._list_axis_transforms(), super()._list_axis_transforms(), strict=True)
        return [
            (axis, gain * inner_gain, gain * inner + offset) for (_, gain, offset), (axis, inner_gain, inner) in pairs
        ]


def _round_up(size: float, stride: int) -> int:
    return math.ceil(size / stride) * stride


@lru_cache(maxsize=1_024)
def create_letterbox(
    crop: tuple[int, int, int, int], spec: InputSpec, pad: int = 0, flip: str | None = None, quarter_turns: int = 0
) -> ImageTransform:
    """Fit `crop` to the input as Ultralytics' predictor fits a single image, then add `pad` pixels on every side."""
    width, height = crop[2] - crop[0], crop[3] - crop[1]
    if quarter_turns % 2:
        width, height = height, width
    if spec.resize_mode == "stretch":
        height, width = spec.imgsz
    else:
        gain = min(spec.imgsz[0] / height, spec.imgsz[1] / width)
        width, height = max(round(width * gain), 1), max(round(height * gain), 1)
    shape = spec.imgsz if spec.is_fixed else (_round_up(height, spec.stride), _round_up(width, spec.stride))
    border = _round_up(2 * pad, spec.stride)
    input_shape = shape[0] + border, shape[1] + border
    padding = (input_shape[1] - width) // 2, (input_shape[0] - height) // 2
    return ImageTransform(crop, (width, height), padding, input_shape, flip, quarter_turns)
