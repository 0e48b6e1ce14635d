"""How far the ground truth supports fitting anything to each class, and what applies where it does not."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.matching import Matches
from yolo_postopt.evaluation.metrics.counts import ConfusionCounts
from yolo_postopt.evaluation.resampling import ResamplingWeights, compute_shrinkage
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.structures.model_spec import DEFAULT_CONF

THRESHOLD_DECIMALS = 4


@dataclass(frozen=True, kw_only=True)
class ClassSupport:
    """How much ground truth each class has, as arrays indexed by class id.

    Attributes:
        effective_counts: The number of ground-truth boxes, with those of related images discounted.
        is_untuned: Whether the class gets the recipe's `fallback`, because it is absent or rare.
        raising_weights: From 0 to 1, how far its threshold may rise above the one that has the baseline's recall.
        lowering_weights: From 0 to 1, how far it may fall below that one, which other classes' labels can justify too.
    """

    effective_counts: np.ndarray
    is_untuned: np.ndarray
    raising_weights: np.ndarray
    lowering_weights: np.ndarray

    @classmethod
    def from_capture(cls, capture: Capture) -> Self:
        counts = ResamplingWeights.from_capture(capture).effective_counts[0]
        total = counts.sum()
        is_untuned = counts == 0
        is_small = ~is_untuned & (counts < STATISTICS.rare_class_count)
        if is_small.sum() < STATISTICS.min_small_classes:
            labeled_class_count = max((counts > 0).sum(), 1)
            is_rare = counts < STATISTICS.rare_class_ratio * total / labeled_class_count
            is_untuned |= is_small & is_rare
        raising_weights = compute_shrinkage(counts**2, STATISTICS.raising_prior_count**2)
        lowering_weights = np.maximum(raising_weights, compute_shrinkage(total, STATISTICS.lowering_prior_count))
        return cls(
            effective_counts=counts,
            is_untuned=is_untuned,
            raising_weights=raising_weights,
            lowering_weights=lowering_weights,
        )


@dataclass(frozen=True)
class DefaultThresholds:
    """The defaults toward which solved thresholds are shrunk where ground truth is scarce.

    Attributes:
        baseline: The baseline's counts, on the resamples that the thresholds are solved on.
        untuned_conf: The threshold of the untuned classes under the recipe whose thresholds are solved.
    """

    support: ClassSupport
    baseline: ConfusionCounts
    untuned_conf: float = DEFAULT_CONF

    def select_tuned(self, matches: Matches) -> Matches:
        """Return the rows of `matches` whose classes are tuned."""
        is_untuned = self.support.is_untuned
        return matches.take(~is_untuned[matches.classes]) if is_untuned.any() else matches

    def fix_untuned_scores(self, matches: Matches) -> Matches:
        """Prepare a sweep of one shared threshold: a box of an untuned class gets the score 1, or is dropped."""
        is_untuned = self.support.is_untuned[matches.classes]
        if not is_untuned.any():
            return matches
        reported_rows = (is_untuned & (matches.scores > np.float32(self.untuned_conf))).nonzero()[0]
        matches = matches.take(np.concatenate([reported_rows, (~is_untuned).nonzero()[0]]))
        scores = np.where(np.arange(len(matches)) < len(reported_rows), np.float32(1), matches.scores)
        return replace(matches, scores=scores)

    def build_tables(self, shared_thresholds: np.ndarray) -> np.ndarray:
        """Return `(N, class_count + 1)` thresholds from `(N, 1)` shared ones."""
        is_untuned = np.append(self.support.is_untuned, False)
        return np.where(is_untuned, self.untuned_conf, shared_thresholds.round(THRESHOLD_DECIMALS))
