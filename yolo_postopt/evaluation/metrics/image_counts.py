"""Counts per image and class, from which come the errors of counts, the decisions per image, and their noise."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from yolo_postopt.evaluation.matching import Matches
from yolo_postopt.evaluation.metrics.proportions import Proportion
from yolo_postopt.evaluation.resampling import ResamplingWeights


def _count_pairs(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array:
    return csr_array((np.ones(len(rows)), (rows, columns)), shape)


def _sum_columns(matrix: csr_array) -> np.ndarray:
    return np.ravel(matrix.sum(axis=0))


class ImageCounts(NamedTuple):
    """Numbers of boxes, as sparse `(image_count, class_count)` matrices."""

    true_positives: csr_array
    detections: csr_array
    ground_truth: csr_array

    @classmethod
    def from_matches(cls, matches: Matches, resamples: ResamplingWeights) -> "ImageCounts":
        """Count thresholded `matches`."""
        shape = (resamples.image_count, resamples.class_count)
        is_positive = matches.is_true_positive
        return cls(
            true_positives=_count_pairs(matches.images[is_positive], matches.classes[is_positive], shape),
            detections=_count_pairs(matches.images, matches.classes, shape),
            ground_truth=_count_pairs(resamples.ground_truth_images, resamples.ground_truth_classes, shape),
        )

    def pool_classes(self) -> "ImageCounts":
        """Return the counts of all classes together, as one column."""
        return ImageCounts(*(csr_array(counts.sum(axis=1).reshape(-1, 1)) for counts in self))

    def to_decisions(self) -> "ImageCounts":
        """Return the counts capped at 1. Any box in an image with an object is a true positive, wherever it is."""
        has_box = self.detections.sign()
        has_object = self.ground_truth.sign()
        return ImageCounts(has_box.multiply(has_object), has_box, has_object)

    def measure_proportion(self, metric: str, groups: np.ndarray) -> Proportion:
        """Return each column's `recall` or `precision`. `groups` has each image's group."""
        membership = _count_pairs(groups, np.arange(len(groups)), (groups.max() + 1, len(groups)))
        denominators = self.ground_truth if metric == "recall" else self.detections
        successes = membership @ self.true_positives
        sizes = membership @ denominators
        return Proportion.from_sums(
            x=_sum_columns(successes),
            n=_sum_columns(sizes),
            xx=_sum_columns(successes.multiply(successes)),
            xn=_sum_columns(successes.multiply(sizes)),
            nn=_sum_columns(sizes.multiply(sizes)),
        )
