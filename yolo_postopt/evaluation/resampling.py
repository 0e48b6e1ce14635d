"""Weightings of a capture's images: all of them, all but one fold, or a bootstrap resample."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import stdtrit

from yolo_postopt.evaluation.capture import ApIntegration, Capture
from yolo_postopt.evaluation.statistics import STATISTICS


@dataclass(frozen=True)
class ResamplingWeights:
    """`weights[r, i]` is how often resample `r` contains image `i`. Metrics have one row per resample."""

    weights: np.ndarray
    ground_truth_images: np.ndarray
    ground_truth_classes: np.ndarray
    class_count: int
    ap_integration: ApIntegration
    groups: np.ndarray

    @classmethod
    def from_capture(cls, capture: Capture, weights: np.ndarray | None = None) -> "ResamplingWeights":
        """By default, there is one resample with every image once."""
        ground_truth = capture.counted_ground_truth
        weights = np.ascontiguousarray(np.ones((1, len(capture))) if weights is None else weights, np.uint8)
        return cls(
            weights, ground_truth.get_image_indices(), ground_truth.classes, len(capture.names), capture.ap_integration,
            capture.get_group_ids(),
        )  # fmt: skip

    @classmethod
    def from_bootstrap(cls, capture: Capture, seed: int, *, includes_original: bool = False) -> "ResamplingWeights":
        """Resample whole groups of related images. With `includes_original`, resample 0 is the capture itself."""
        count = capture.count_groups()
        # The intervals of a large capture are narrow, and its resamples slow, so it gets fewer.
        fraction = min(STATISTICS.max_search_images / len(capture), 1)
        resample_count = max(int(fraction * STATISTICS.bootstrap_count), STATISTICS.min_bootstrap_count)
        weights = np.random.default_rng(seed).multinomial(count, np.full(count, 1 / count), resample_count)
        weights = np.vstack([np.ones(count), weights]) if includes_original else weights
        return cls.from_capture(capture, weights[:, capture.get_group_ids()])

    def select_images(self, images: np.ndarray) -> "ResamplingWeights":
        """Return weights that are 0 for all other images, which also leave their groups."""
        is_selected = np.isin(np.arange(self.image_count), images)
        groups = np.where(is_selected, self.groups, self.groups.max() + 1)
        return replace(self, weights=self.weights * is_selected, groups=groups)

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def image_count(self) -> int:
        return self.weights.shape[1]

    def _count_by_class(self, image_weights: np.ndarray) -> np.ndarray:
        images, classes = self.ground_truth_images, self.ground_truth_classes
        counts = [np.bincount(classes, weights[images], self.class_count) for weights in image_weights]
        return np.array(counts, np.float64)

    @cached_property
    def ground_truth_counts(self) -> np.ndarray:
        """`(resample_count, class_count)` numbers of ground-truth boxes."""
        return self._count_by_class(self.weights)

    @cached_property
    def independence_weights(self) -> np.ndarray:
        """Each image's weight as evidence: 1 over the size of its group."""
        return 1 / np.bincount(self.groups).clip(max=STATISTICS.max_group_discount)[self.groups]

    @cached_property
    def effective_counts(self) -> np.ndarray:
        """`ground_truth_counts` with each box weighted by its image's `independence_weights`."""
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
    sizes, ranks = np.bincount(groups), np.random.default_rng(seed).permutation(groups.max() + 1)
    folds, fold_sizes = np.empty(len(sizes), np.int64), np.zeros(min(STATISTICS.fold_count, len(sizes)), np.int64)
    for group in np.lexsort((ranks, -sizes)):
        folds[group] = fold_sizes.argmin()
        fold_sizes[folds[group]] += sizes[group]
    return folds[groups]


def compute_margin(variance: Any, group_count: int) -> Any:
    """Return half the width of Student's interval, from a bootstrap `variance` over `group_count` units."""
    degrees = max(group_count - 1, 1)
    return stdtrit(degrees, (1 + STATISTICS.confidence_level) / 2) * np.sqrt(variance * group_count / degrees)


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
        """`values` holds the original's value, then one per resample."""
        return cls.from_variance(values[0], values[1:].var(), group_count)
