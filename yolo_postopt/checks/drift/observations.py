"""What the drift test keeps of each unlabeled image."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from yolo_postopt.checks.drift.config import DRIFT
from yolo_postopt.checks.drift.frozen_frames import sample_pixels
from yolo_postopt.checks.drift.unlabeled_groups import create_thumbnail
from yolo_postopt.evaluation.image_statistics import NO_PIXEL_VALUES, measure_pixels
from yolo_postopt.structures.detections import Detections

_KEPT_FIELDS = {"boxes", "scores", "classes", "is_withheld"}


def compute_min_scores(score_thresholds: np.ndarray) -> tuple[float, ...]:
    """Return the class table of scores from which an observation needs boxes, just below `score_thresholds`."""
    return tuple((score_thresholds / DRIFT.uncertain_score_ratio).tolist())


@dataclass(frozen=True, kw_only=True)
class Observation:
    """One image or video frame, with a recipe's output for it.

    Attributes:
        frame: The frame's number in its video, from 1; None for an image file.
        size: The width and the height.
        detections: The boxes above the scores of `compute_min_scores`.
        pixel_values: The result of `measure_pixels`, or NaNs.
        thumbnail: A reduced image, for finding related images.
        pixel_sample: Single pixels, for finding frozen frames.
    """

    file: str
    frame: int | None
    size: tuple[int, int]
    detections: Detections
    pixel_values: np.ndarray
    thumbnail: np.ndarray
    pixel_sample: np.ndarray

    @classmethod
    def from_pixels(
        cls, pixels: np.ndarray, *, file: str, frame: int | None, detections: Detections, pixel_side: int | None
    ) -> Self:
        """Reduce an image, whose `pixels` are as predict reads them. `pixel_side` is from `get_pixel_side`."""
        is_bgr = pixels.shape[2] == 3
        image = Image.fromarray(pixels[..., ::-1] if is_bgr else pixels[..., 0]).convert("L")
        unused_fields = detections.fields.keys() - _KEPT_FIELDS
        return cls(
            file=file,
            frame=frame,
            size=image.size,
            detections=detections.drop(*unused_fields),
            pixel_values=measure_pixels(image, pixel_side) if pixel_side else NO_PIXEL_VALUES,
            thumbnail=create_thumbnail(image),
            pixel_sample=sample_pixels(image),
        )

    @property
    def name(self) -> str:
        """A unique name, whose natural order is that of a video's frames."""
        return self.file if self.frame is None else f"{self.file}/{self.frame}"


@dataclass(frozen=True, kw_only=True)
class ObservedSource:
    """The observations of a directory or a video, and how they were sampled.

    Attributes:
        names: The model's class names.
        score_thresholds: The recipe's class table of thresholds.
        total_count: The number of images and frames, as the headers of the videos state it.
        stride: Only every `stride`-th of them was observed.
        unreadable_files: The files that were skipped.
    """

    observations: Sequence[Observation]
    names: Sequence[str]
    score_thresholds: np.ndarray
    total_count: int
    stride: int
    unreadable_files: Sequence[Path]
