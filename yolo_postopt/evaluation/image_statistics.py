"""Label-free values per image, of a recipe's output and of the pixels. NaN marks a value that an image lacks."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.structures.detections import Detections

PIXEL_METRICS = ("brightness", "contrast", "sharpness")
NO_PIXEL_VALUES = np.full(len(PIXEL_METRICS), np.nan)
_EIGHT_BIT_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK")  # Pillow and OpenCV scale the others differently
_COARSE_LAG = 4  # pixels
_MIN_SIDE = 4 * _COARSE_LAG
_MIN_CURVATURE = 0.01  # gray levels; keeps the ratio finite for a blank image


class StatisticKey(NamedTuple):
    """The identifier of a statistic. `class_id` is None for all classes together."""

    metric: str
    class_id: int | None = None

    def get_class_name(self, names: Sequence[str]) -> str | None:
        return None if self.class_id is None else names[self.class_id]


ImageValues = dict[StatisticKey, np.ndarray]
BOX_COUNT_KEY = StatisticKey("boxes_per_image")  # every image has this value


def get_pixel_side(recipe: RecipeConfig) -> int | None:
    """Return the longer side at which pixels are measured; None if they cannot be.

    It is half that of the network's input: finer detail is mostly sensor noise, which any compression changes.
    """
    config = recipe.input_config
    return max(config.imgsz) // 2 if config.imgsz and config.channels in (None, 1, 3) else None


def measure_pixels(image: Image.Image, side: int) -> np.ndarray:
    """Return the logarithms of `PIXEL_METRICS`, with the longer side of `image` resized to `side`.

    They are the mean and the standard deviation of the gray levels, and the ratio of their second differences over 1
    and over 4 pixels, which does not depend on the exposure.
    """
    width, height = (max(round(length * side / max(image.size)), _MIN_SIDE) for length in image.size)
    gray = np.asarray(image.convert("L").resize((width, height), Image.Resampling.BILINEAR), np.int16)
    fine_curvature = _measure_curvature(gray, 1) + _measure_curvature(gray.T, 1)
    coarse_curvature = _measure_curvature(gray, _COARSE_LAG) + _measure_curvature(gray.T, _COARSE_LAG)
    return np.log([gray.mean() + 1, gray.std(dtype=np.float32) + 1, fine_curvature / coarse_curvature])


def _measure_curvature(gray: np.ndarray, lag: int) -> float:
    """Return the mean absolute second difference along the first axis, between pixels that are `lag` apart."""
    second_differences = gray[: -2 * lag] - 2 * gray[lag:-lag] + gray[2 * lag :]
    return float(np.abs(second_differences).mean()) + _MIN_CURVATURE


def measure_image_file(file: str, side: int) -> np.ndarray:
    """Return the logarithms of `PIXEL_METRICS` for a file, or NaNs if it is missing or is not an 8-bit image."""
    try:
        if Path(file).is_file():
            with Image.open(file) as image:
                if image.mode in _EIGHT_BIT_MODES:
                    image.draft("L", (4 * side, 4 * side))  # decodes a large JPEG at a lower resolution
                    return measure_pixels(image, side)
    except (OSError, ValueError, Image.DecompressionBombError):
        pass
    return NO_PIXEL_VALUES


def convert_to_xywh(detections: Detections) -> np.ndarray:
    """Return `(N, 4)` centers and sizes in pixels, without the angle of oriented boxes."""
    if detections.is_rotated:
        return detections.boxes[:, :4].copy()
    top_left = detections.boxes[:, :2]
    bottom_right = detections.boxes[:, 2:4]
    return np.hstack([(top_left + bottom_right) / 2, bottom_right - top_left])


def list_normalized_boxes(detections: Detections, image_sizes: np.ndarray) -> list[np.ndarray]:
    """Return each image's `xywh` boxes as fractions of its sides."""
    boxes = convert_to_xywh(detections) / np.tile(image_sizes, 2)[detections.get_image_indices()]
    return np.split(boxes, detections.offsets[1:-1])


def compute_image_values(
    detections: Detections, *, image_sizes: np.ndarray, pixel_values: np.ndarray, class_ids: Iterable[int]
) -> ImageValues:
    """Return each statistic's `(image_count,)` values.

    Args:
        detections: The output at the recipe's thresholds.
        image_sizes: `(image_count, 2)` widths and heights.
        pixel_values: `(image_count, 3)`, from `measure_pixels`.
        class_ids: The classes that get statistics of their own.
    """
    counts = np.diff(detections.offsets).astype(np.float64)
    sides = np.sqrt(convert_to_xywh(detections)[:, 2:].clip(1).prod(axis=1))
    log_sizes = np.log(sides / image_sizes.max(axis=1)[detections.get_image_indices()])
    values = {
        BOX_COUNT_KEY: counts,
        StatisticKey("empty_fraction"): (counts == 0).astype(np.float64),
        StatisticKey("score"): _average_per_image(detections, detections.scores),
        StatisticKey("box_size"): _average_per_image(detections, log_sizes),
    }
    for metric, column in zip(PIXEL_METRICS, pixel_values.T, strict=True):
        values[StatisticKey(metric)] = column
    for class_id in class_ids:
        boxes = detections.filter(detections.classes == class_id)
        values[StatisticKey("boxes_per_image", class_id)] = np.diff(boxes.offsets).astype(np.float64)
        values[StatisticKey("score", class_id)] = _average_per_image(boxes, boxes.scores)
    return values


def _average_per_image(detections: Detections, box_values: np.ndarray) -> np.ndarray:
    counts = np.diff(detections.offsets)
    sums = np.bincount(detections.get_image_indices(), box_values, len(counts))
    return sums / np.where(counts, counts, np.nan)
