"""Recognizing a camera that repeats one frame."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from yolo_postopt.checks.drift.config import DRIFT

_SAMPLE_SIZE = (32, 32)


def sample_pixels(image: Image.Image) -> np.ndarray:
    """Return a grid of single pixels of a grayscale `image`. Unlike a thumbnail, it keeps the sensor's noise."""
    return np.asarray(image.resize(_SAMPLE_SIZE, Image.Resampling.NEAREST)).ravel()


def count_frozen_frames(samples: Sequence[np.ndarray]) -> int:
    """Return how many of `samples` equal their median, which is the repeated frame if that is in the majority."""
    pixels = np.array(samples, np.float32)
    differences = np.abs(pixels - np.median(pixels, axis=0)).mean(axis=1)
    return int(np.count_nonzero(differences <= DRIFT.max_frozen_difference))
