"""The images of the report: those whose errors the recipe changed most."""

import base64
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from yolo_postopt.report.overlays import Overlay, create_error_overlays, format_role_counts
from yolo_postopt.study.diagnostics.collection import Diagnostics

IMAGE_COUNT = 4
_MAX_SIDE = 640
_MAX_JPEG_BYTES = 250_000
_MAX_OVERLAYS = 600
ImageReader = Callable[[str], np.ndarray | None]  # returns BGR, or None if the file cannot be read


@dataclass(frozen=True, kw_only=True)
class ReportImage:
    """One image, shown once with stock's detections and once with the recipe's.

    Attributes:
        size: The original width and height, in pixels.
        jpeg: The downscaled image, as base64 text.
        panels: By title, the overlays and a summary of them.
    """

    index: int
    name: str
    size: list[float]
    jpeg: str
    panels: dict[str, tuple[list[Overlay], str]]


def _encode_jpeg(image: np.ndarray) -> str:
    scale = min(_MAX_SIDE / max(image.shape[:2]), 1)
    size = [max(round(side * scale), 1) for side in image.shape[1::-1]]
    image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    for quality in (85, 60, 30):
        encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
        if len(encoded) <= _MAX_JPEG_BYTES:
            break
    return base64.b64encode(encoded.tobytes()).decode()


def _create_image(diagnostics: Diagnostics, index: int, pixels: np.ndarray) -> ReportImage:
    panels = {}
    for title, errors in (("Stock", diagnostics.baseline_errors), ("Recipe", diagnostics.tuned_errors)):
        overlays = create_error_overlays(errors, index)
        panels[title] = (overlays[-_MAX_OVERLAYS:], format_role_counts(overlays))
    return ReportImage(
        index=index,
        name=Path(diagnostics.sample.files[index]).name,
        size=diagnostics.sample.candidates.image_sizes[index].tolist(),
        jpeg=_encode_jpeg(pixels),
        panels=panels,
    )


def create_images(diagnostics: Diagnostics, changes: np.ndarray, read_image: ImageReader | None) -> list[ReportImage]:
    """Return the images with the largest positive `changes`, or none without `read_image`."""
    if read_image is None:
        return []
    images = []
    for index in np.argsort(-changes, kind="stable")[:IMAGE_COUNT].tolist():
        if changes[index] <= 0:
            break
        pixels = read_image(diagnostics.sample.files[index])
        if pixels is not None:
            images.append(_create_image(diagnostics, index, pixels))
    return images
