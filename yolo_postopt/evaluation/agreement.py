"""How closely two runs over the same images agree."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple

import numpy as np

from yolo_postopt.structures.detections import Detections


class Tolerance(NamedTuple):
    """The differences within which two runs count as equal.

    Attributes:
        score: The maximum difference between the scores of two equal boxes of one class.
        pixels: The maximum difference between their coordinates.
        size_fraction: That maximum as a fraction of the box's longer side. The larger of the two maximums applies.
        unequal_fraction: The fraction of the boxes that may differ, because rounding moves some across a threshold.
    """

    score: float
    pixels: float
    size_fraction: float
    unequal_fraction: float


FULL_PRECISION = Tolerance(score=0.005, pixels=0.5, size_fraction=0.002, unequal_fraction=0.01)
REDUCED_PRECISION = Tolerance(score=0.05, pixels=2.0, size_fraction=0.03, unequal_fraction=0.1)


@dataclass(frozen=True)
class Agreement:
    """Running counts of the images and boxes on which two runs agree. A box of only one run counts as unequal."""

    tolerance: Tolerance
    _: KW_ONLY
    image_count: int = 0
    equal_image_count: int = 0
    box_count: int = 0
    equal_box_count: int = 0

    def add_image(self, expected: Detections, actual: Detections, scale: float = 1.0) -> "Agreement":
        """Return the counts with one more image, which has `scale` pixels per pixel of the tolerance."""
        tolerance = self.tolerance._replace(pixels=self.tolerance.pixels * scale)
        equal_box_count = count_equal_boxes(expected, actual, tolerance)
        box_count = max(len(expected), len(actual))
        return replace(
            self,
            image_count=self.image_count + 1,
            equal_image_count=self.equal_image_count + int(equal_box_count == box_count),
            box_count=self.box_count + box_count,
            equal_box_count=self.equal_box_count + equal_box_count,
        )

    @property
    def is_sufficient(self) -> bool:
        """Whether few enough boxes differ, allowing for two standard deviations of chance."""
        expected_count = self.tolerance.unequal_fraction * self.box_count
        return self.box_count - self.equal_box_count <= expected_count + 2 * expected_count**0.5


def _get_sides(detections: Detections) -> np.ndarray:
    boxes = detections.boxes
    return boxes[:, 2:4] if detections.is_rotated else boxes[:, 2:] - boxes[:, :2]


def _list_coordinates(detections: Detections) -> np.ndarray:
    """Return one row per box with the coordinates to compare, including those of its keypoints."""
    coordinates = detections.boxes
    if detections.is_rotated:
        # One oriented box has several `xywhr` forms, so compare its center, its bounding box and its sorted sides.
        sides = _get_sides(detections)
        angles = detections.boxes[:, 4:]
        bounding_sides = sides * np.abs(np.cos(angles)) + sides[:, ::-1] * np.abs(np.sin(angles))
        coordinates = np.hstack([detections.boxes[:, :2], bounding_sides, np.sort(sides, axis=1)])
    if detections.keypoints is not None:
        coordinates = np.hstack([coordinates, detections.keypoints[..., 0], detections.keypoints[..., 1]])
    return coordinates


def count_equal_boxes(expected: Detections, actual: Detections, tolerance: Tolerance) -> int:
    """Return the number of one-to-one pairs between the boxes of one image."""
    if not (len(expected) and len(actual)):
        return 0
    expected_coordinates = _list_coordinates(expected)
    actual_coordinates = _list_coordinates(actual)
    longer_sides = _get_sides(expected).max(axis=1, initial=0)
    max_distances = np.maximum(longer_sides * tolerance.size_fraction, tolerance.pixels)
    is_paired = np.zeros(len(actual), np.bool_)
    for row, max_distance in enumerate(max_distances):
        distances = np.abs(actual_coordinates - expected_coordinates[row]).max(axis=1)
        is_equal = (actual.classes == expected.classes[row]) & (distances <= max_distance) & ~is_paired
        is_equal &= np.abs(actual.scores - expected.scores[row]) <= tolerance.score
        if is_equal.any():
            is_paired[np.where(is_equal, distances, np.inf).argmin()] = True
    return int(is_paired.sum())
