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


@dataclass(frozen=True)
class ClassSupport:
    """Arrays indexed by class id.

    Attributes:
        effective_counts: The number of ground-truth boxes, with those of related images discounted.
        is_untuned: Whether the class gets the recipe's `fallback`, because it is absent or rare.
        raising_weights: From 0 to 1, how far its threshold may rise above the one that has the baseline's recall.
        lowering_weights: The same for falling below it, which the ground truth of other classes can also justify.
    """

    effective_counts: np.ndarray
    is_untuned: np.ndarray
    raising_weights: np.ndarray
    lowering_weights: np.ndarray

    @classmethod
    def from_capture(cls, capture: Capture) -> Self:
        counts = ResamplingWeights.from_capture(capture).effective_counts[0]
        is_untuned, total = counts == 0, counts.sum()
        is_small = ~is_untuned & (counts < STATISTICS.rare_class_count)
        if is_small.sum() < STATISTICS.min_small_classes:
            is_untuned |= is_small & (counts < STATISTICS.rare_class_ratio * total / max((counts > 0).sum(), 1))
        raising_weights = compute_shrinkage(counts**2, STATISTICS.raising_prior_count**2)
        lowering_weights = np.maximum(raising_weights, compute_shrinkage(total, STATISTICS.lowering_prior_count))
        return cls(counts, is_untuned, raising_weights, lowering_weights)


@dataclass(frozen=True)
class DefaultThresholds:
    """What thresholds fall back on where ground truth is scarce. `baseline` is on the same resamples as they are.

    `untuned_conf` is the threshold of the untuned classes under the recipe whose thresholds are solved.
    """

    support: ClassSupport
    baseline: ConfusionCounts
    untuned_conf: float = DEFAULT_CONF

    def select_tuned(self, matches: Matches) -> Matches:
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
