"""Weightings of a capture's images: all of them, all but one fold, or a bootstrap resample."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import stdtrit

from yolo_postopt.evaluation.capture import ApIntegration, Capture
from yolo_postopt.evaluation.statistics import STATISTICS


@dataclass(frozen=True, kw_only=True)
class ResamplingWeights:
    """Resamples of a capture, and the labels that metrics are computed against. Metrics have one row per resample.

    Attributes:
        weights: `weights[r, i]` is how often resample `r` contains image `i`.
        ground_truth_images: The image index of each ground-truth box.
        ground_truth_classes: The class id of each ground-truth box.
        groups: The group id of each image.
    """

    weights: np.ndarray
    ground_truth_images: np.ndarray
    ground_truth_classes: np.ndarray
    class_count: int
    ap_integration: ApIntegration
    groups: np.ndarray

    @classmethod
    def from_capture(cls, capture: Capture, weights: np.ndarray | None = None) -> "ResamplingWeights":
        """Create the resamples with these `weights`. By default, there is one resample with every image once."""
        if weights is None:
            weights = np.ones((1, len(capture)))
        ground_truth = capture.counted_ground_truth
        return cls(
            weights=np.ascontiguousarray(weights, np.uint8),
            ground_truth_images=ground_truth.get_image_indices(),
            ground_truth_classes=ground_truth.classes,
            class_count=len(capture.names),
            ap_integration=capture.ap_integration,
            groups=capture.get_group_ids(),
        )

    @classmethod
    def from_bootstrap(cls, capture: Capture, seed: int, *, includes_original: bool = False) -> "ResamplingWeights":
        """Resample whole groups of related images. With `includes_original`, resample 0 is the capture itself."""
        group_count = capture.count_groups()
        # The intervals of a large capture are narrow, and its resamples slow, so it gets fewer.
        fraction = min(STATISTICS.max_search_images / len(capture), 1)
        resample_count = max(int(fraction * STATISTICS.bootstrap_count), STATISTICS.min_bootstrap_count)
        probabilities = np.full(group_count, 1 / group_count)
        group_weights = np.random.default_rng(seed).multinomial(group_count, probabilities, resample_count)
        if includes_original:
            group_weights = np.vstack([np.ones(group_count, group_weights.dtype), group_weights])
        return cls.from_capture(capture, group_weights[:, capture.get_group_ids()])

    def select_images(self, images: np.ndarray) -> "ResamplingWeights":
        """Return the resamples restricted to `images`. The other images get weight 0 and form one separate group."""
        is_selected = np.isin(np.arange(self.image_count), images)
        groups = np.where(is_selected, self.groups, self.groups.max() + 1)
        return replace(self, weights=np.where(is_selected, self.weights, np.uint8(0)), groups=groups)

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def image_count(self) -> int:
        return self.weights.shape[1]

    def _count_by_class(self, image_weights: np.ndarray) -> np.ndarray:
        counts = [
            np.bincount(self.ground_truth_classes, weights[self.ground_truth_images], self.class_count)
            for weights in image_weights
        ]
        return np.array(counts, np.float64)

    @cached_property
    def ground_truth_counts(self) -> np.ndarray:
        """`(resample_count, class_count)` numbers of ground-truth boxes."""
        return self._count_by_class(self.weights)

    @cached_property
    def independence_weights(self) -> np.ndarray:
        """Each image's weight as evidence: 1 over the size of its group, which is capped at `max_group_discount`."""
        group_sizes = np.bincount(self.groups).clip(max=STATISTICS.max_group_discount)
        return 1 / group_sizes[self.groups]

    @cached_property
    def effective_counts(self) -> np.ndarray:
        """`(resample_count, class_count)` numbers of ground-truth boxes, each times its `independence_weights`."""
        return self._count_by_class(self.weights * self.independence_weights).round(6)

    @cached_property
    def counts_per_image(self) -> np.ndarray:
        """The number of ground-truth boxes of each image."""
        return np.bincount(self.ground_truth_images, minlength=self.image_count)

    @cached_property
    def class_weights(self) -> np.ndarray:
        """`(resample_count, class_count)` weights of a mean over the classes that have ground truth."""
        has_ground_truth = self.ground_truth_counts > 0
        return has_ground_truth / has_ground_truth.sum(axis=1, keepdims=True).clip(1)

    @cached_property
    def selection_class_weights(self) -> np.ndarray:
        """Class weights for trial selection: `n / (n + 20)` for `n` in `effective_counts`, normalized to sum to 1."""
        weights = compute_shrinkage(self.effective_counts, STATISTICS.class_weight_prior_count)
        return weights / weights.sum(axis=1, keepdims=True).clip(1e-9)


def compute_shrinkage(count: np.ndarray, prior_count: float) -> np.ndarray:
    """Return the weight, from 0 to 1, of an estimate from `count` observations against a prior."""
    return count / (count + prior_count)


def assign_folds(groups: np.ndarray, seed: int) -> np.ndarray:
    """Return each image's fold. A group stays in one fold; the largest groups go first, each to the smallest fold."""
    group_sizes = np.bincount(groups)
    tie_breakers = np.random.default_rng(seed).permutation(len(group_sizes))
    group_folds = np.empty(len(group_sizes), np.int64)
    fold_sizes = np.zeros(min(STATISTICS.fold_count, len(group_sizes)), np.int64)
    for group in np.lexsort((tie_breakers, -group_sizes)):
        fold = fold_sizes.argmin()
        group_folds[group] = fold
        fold_sizes[fold] += group_sizes[group]
    return group_folds[groups]


def compute_margin(variance: Any, group_count: int) -> Any:
    """Return half the width of Student's interval, from a bootstrap `variance` over `group_count` units."""
    degrees_of_freedom = max(group_count - 1, 1)
    quantile = stdtrit(degrees_of_freedom, (1 + STATISTICS.confidence_level) / 2)
    return quantile * np.sqrt(variance * group_count / degrees_of_freedom)


@dataclass(frozen=True)
class Estimate:
    """A value with its two-sided confidence interval."""

    value: float
    low: float
    high: float

    @classmethod
    def from_variance(cls, value: float, variance: float, group_count: int) -> "Estimate":
        margin = compute_margin(variance, group_count)
        return cls(float(value), float(value - margin), float(value + margin))

    @classmethod
    def from_bootstrap(cls, values: np.ndarray, group_count: int) -> "Estimate":
        """Create the estimate from `values`: the value on the original sample, then one per bootstrap resample."""
        return cls.from_variance(values[0], values[1:].var(), group_count)
