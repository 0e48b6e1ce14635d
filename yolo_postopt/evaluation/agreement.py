"""How closely two runs over the same images agree."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from yolo_postopt.structures.detections import Detections


class Tolerance(NamedTuple):
    """Two boxes of one class are the same within `score`, and within `pixels` or `size_fraction` of the longer side.

    `unequal_fraction` of the boxes may differ, because rounding moves some across a threshold.
    """

    score: float
    pixels: float
    size_fraction: float
    unequal_fraction: float


FULL_PRECISION = Tolerance(score=0.005, pixels=0.5, size_fraction=0.002, unequal_fraction=0.01)
REDUCED_PRECISION = Tolerance(score=0.05, pixels=2.0, size_fraction=0.03, unequal_fraction=0.1)


@dataclass(frozen=True)
class Agreement:
    """A box that only one of the runs has counts as a box, and not as an equal one."""

    tolerance: Tolerance
    image_count: int = 0
    equal_image_count: int = 0
    box_count: int = 0
    equal_box_count: int = 0

    def add_image(self, expected: Detections, actual: Detections, scale: float = 1.0) -> "Agreement":
        """Return the counts with one more image, which has `scale` pixels per pixel of the tolerance."""
        tolerance = self.tolerance._replace(pixels=self.tolerance.pixels * scale)
        equal_count, count = count_equal_boxes(expected, actual, tolerance), max(len(expected), len(actual))
        return Agreement(
            self.tolerance,
            self.image_count + 1,
            self.equal_image_count + (equal_count == count),
            self.box_count + count,
            self.equal_box_count + equal_count,
        )

    @property
    def is_sufficient(self) -> bool:
        """Whether few enough boxes differ, allowing for two standard deviations of chance."""
        expected_count = self.tolerance.unequal_fraction * self.box_count
        return self.box_count - self.equal_box_count <= expected_count + 2 * expected_count**0.5


def _list_coordinates(detections: Detections) -> tuple[np.ndarray, np.ndarray]:
    """Return `(N, values)` coordinates, and each box's longer side. An oriented box has its bounding box and sides."""
    boxes = detections.boxes
    sides = boxes[:, 2:4] if detections.is_rotated else boxes[:, 2:] - boxes[:, :2]
    if detections.is_rotated:  # the same box has several forms
        cos, sin = np.abs(np.cos(boxes[:, 4:])), np.abs(np.sin(boxes[:, 4:]))
        boxes = np.hstack([boxes[:, :2], sides * cos + sides[:, ::-1] * sin, np.sort(sides, axis=1)])
    if detections.keypoints is not None:
        boxes = np.hstack([boxes, detections.keypoints[..., 0], detections.keypoints[..., 1]])
    return boxes, sides.max(axis=1, initial=0)


def count_equal_boxes(expected: Detections, actual: Detections, tolerance: Tolerance) -> int:
    """Return the number of one-to-one pairs between the boxes of one image."""
    if not (len(expected) and len(actual)):
        return 0
    (coordinates, sides), (other_coordinates, _) = _list_coordinates(expected), _list_coordinates(actual)
    is_paired = np.zeros(len(actual), np.bool_)
    for row, max_distance in enumerate(np.maximum(sides * tolerance.size_fraction, tolerance.pixels)):
        distances = np.abs(other_coordinates - coordinates[row]).max(axis=1)
        is_equal = (actual.classes == expected.classes[row]) & (distances <= max_distance) & ~is_paired
        is_equal &= np.abs(actual.scores - expected.scores[row]) <= tolerance.score
        if is_equal.any():
            is_paired[np.where(is_equal, distances, np.inf).argmin()] = True
    return int(is_paired.sum())
