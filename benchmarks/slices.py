"""Slices of a capture: its images with the largest, the smallest, the fewest or the most objects."""

from dataclasses import replace

import numpy as np

from yolo_postopt.structures.detections import Detections

OPPOSITE_SLICES = {"large": "small", "small": "large", "sparse": "crowded", "crowded": "sparse"}
SLICE_FRACTION = 0.25
MIN_SLICE_IMAGE_COUNT = 30


def measure_sizes(capture):
    """Return the root of each label's area, as a fraction of its image's longer side."""
    ground_truth = capture.ground_truth
    sides = ground_truth.boxes[:, 2:] - ground_truth.boxes[:, :2]
    return np.sqrt(sides.prod(axis=1)) / capture.candidates.image_sizes.max(axis=1)[ground_truth.get_image_indices()]


def select_slice(capture, name, image_count=None):
    """Return the slice `name` of the images that have labels. Size is that of an image's median label."""
    offsets = capture.ground_truth.offsets
    counts = np.diff(offsets)
    images = np.random.default_rng(0).permutation(np.flatnonzero(counts))  # breaks ties
    sizes = np.split(measure_sizes(capture), offsets[1:-1])
    median_sizes = np.array([np.median(sizes[image]) for image in images])
    keys = {"large": -median_sizes, "small": median_sizes, "sparse": counts[images], "crowded": -counts[images]}
    image_count = image_count or max(int(SLICE_FRACTION * len(images)), MIN_SLICE_IMAGE_COUNT)
    return capture.select_images(np.sort(images[np.argsort(keys[name], kind="stable")[:image_count]]))


def add_stray_label(capture, other):
    """Return `capture` with one wrong label in a corner, of the most extreme size that `other` has."""
    other_sizes = measure_sizes(other)
    is_smaller = np.median(other_sizes) < np.median(measure_sizes(capture))
    size = other_sizes.min() if is_smaller else other_sizes.max()
    side = size * capture.candidates.image_sizes[0].max()
    ground_truth = capture.ground_truth
    stray = Detections(
        ground_truth.offsets + (np.arange(len(capture) + 1) > 0),
        boxes=np.vstack([np.array([0, 0, side, side], np.float32), ground_truth.boxes]),
        classes=np.append(np.bincount(ground_truth.classes).argmax(), ground_truth.classes),
    )
    return replace(capture, ground_truth=stray)
