"""Counts per image and class, from which come the errors of counts, the decisions per image, and their noise."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from yolo_postopt.evaluation.matching import Matches
from yolo_postopt.evaluation.metrics.proportions import Proportion
from yolo_postopt.evaluation.resampling import ResamplingWeights


def _count_pairs(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array:
    return csr_array((np.ones(len(rows)), (rows, columns)), shape)


class ImageCounts(NamedTuple):
    """Sparse `(image_count, class_count)` matrices."""

    true_positives: csr_array
    detections: csr_array
    ground_truth: csr_array

    @classmethod
    def from_matches(cls, matches: Matches, resamples: ResamplingWeights) -> "ImageCounts":
        """Count thresholded `matches`."""
        shape, is_positive = (resamples.image_count, resamples.class_count), matches.is_true_positive
        return cls(
            _count_pairs(matches.images[is_positive], matches.classes[is_positive], shape),
            _count_pairs(matches.images, matches.classes, shape),
            _count_pairs(resamples.ground_truth_images, resamples.ground_truth_classes, shape),
        )

    def pool_classes(self) -> "ImageCounts":
        """Return the counts of all classes together, as one column."""
        return ImageCounts(*(csr_array(counts.sum(axis=1).reshape(-1, 1)) for counts in self))

    def to_decisions(self) -> "ImageCounts":
        """Return 1 for any box and for any object. A decision is right wherever in the image the boxes are."""
        has_box, has_object = self.detections.sign(), self.ground_truth.sign()
        return ImageCounts(has_box.multiply(has_object), has_box, has_object)

    def measure_proportion(self, metric: str, groups: np.ndarray) -> Proportion:
        """Return each column's `recall` or `precision`. `groups` has each image's group."""
        membership = _count_pairs(groups, np.arange(len(groups)), (groups.max() + 1, len(groups)))
        x, n = (
            membership @ self.true_positives,
            membership @ (self.ground_truth if metric == "recall" else self.detections),
        )
        terms = x, n, x.multiply(x), x.multiply(n), n.multiply(n)
        return Proportion.from_sums(*(np.ravel(term.sum(axis=0)) for term in terms))
