"""Reading images as Ultralytics does."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cv2
import numpy as np
from ultralytics.data.base import BaseDataset
from ultralytics.data.utils import IMG_FORMATS, img2label_paths
from ultralytics.utils.patches import imread

from yolo_postopt.structures.image_transform import ImageTransform
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.files import PathLike
from yolo_postopt.utils.threads import map_in_threads

_create_transform = lru_cache(maxsize=1_024)(ImageTransform)  # a transform caches its matrices


def list_images(source: Path) -> list[Path]:
    """Return the image `source`, or the images in that directory."""
    if not source.exists():
        raise PostoptError(f"source '{source}' does not exist")
    paths = sorted(source.iterdir()) if source.is_dir() else [source]
    if files := [path for path in paths if path.suffix[1:].lower() in IMG_FORMATS and path.is_file()]:
        return files
    raise PostoptError(f"source '{source}' is neither an image nor a directory that contains images")


def list_split_files(sources: Any) -> list[str]:
    """Return the images of a split's entry in a data YAML, as Ultralytics' loader finds them."""
    return BaseDataset.get_img_files(SimpleNamespace(prefix="", fraction=1.0), sources)


def list_label_paths(files: Sequence[Path]) -> list[Path]:
    """Return where Ultralytics looks for each image's label file."""
    return list(map(Path, img2label_paths([str(file.absolute()) for file in files])))


def read_display_image(file: PathLike) -> np.ndarray | None:
    """Return three channels of BGR, or None for a file that is missing or is not an image."""
    try:
        image = imread(str(file))
    except (OSError, ValueError, cv2.error):
        return None
    if image is None or image.dtype != np.uint8:
        return None
    image = np.atleast_3d(image)
    return np.ascontiguousarray(image[..., :3] if image.shape[2] >= 3 else image[..., :1].repeat(3, axis=2))


def read_model_input(file: PathLike, channel_count: int) -> np.ndarray:
    """Return the `(height, width, channel_count)` array that predict reads."""
    flags = {1: cv2.IMREAD_GRAYSCALE, 3: cv2.IMREAD_COLOR}.get(channel_count, cv2.IMREAD_UNCHANGED)
    image = np.atleast_3d(imread(str(file), flags))
    if image.shape[2] != channel_count:
        raise PostoptError(f"the model takes {channel_count} channels, but '{file}' has {image.shape[2]}")
    return image


def try_read_model_input(file: PathLike, channel_count: int) -> np.ndarray | None:
    """Return the array that predict reads, or None for a file that is no image with `channel_count` channels."""
    try:
        image = read_model_input(file, channel_count)
    except (OSError, ValueError, IndexError, cv2.error):
        return None
    return None if image.dtype == object else image  # `read_model_input` wraps None in an array of one channel


def read_originals(files: Sequence[str], dataset: Any) -> list[np.ndarray]:
    """Return images of a validation dataset at full size; its loader has already resized its own copies."""
    return map_in_threads(lambda file: np.atleast_3d(imread(file, flags=dataset.cv2_flag)), files)


def get_batch_transforms(batch: dict[str, Any]) -> list[ImageTransform]:
    """Return the transform that the validation loader has applied to each image."""
    input_shape = tuple(batch["img"].shape[2:])
    transforms = []
    for (height, width), ((gain_y, gain_x), padding) in zip(batch["ori_shape"], batch["ratio_pad"], strict=True):
        transform = _create_transform(
            crop=(0, 0, width, height),
            resized_size=(round(width * gain_x), round(height * gain_y)),
            padding=tuple(padding),
            input_shape=input_shape,
        )
        transforms.append(transform)
    return transforms
