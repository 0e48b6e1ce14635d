"""Exact binomial tests and bounds for a recall or a precision, whose units are correlated within groups of images."""

from typing import NamedTuple

import numpy as np
from scipy.special import betainc, betaincinv, ndtr, ndtri, rel_entr

from yolo_postopt.evaluation.statistics import STATISTICS

_EPSILON = 1e-9


class Proportion(NamedTuple):
    """A measured proportion and the amount of evidence for it. The fields are arrays of one shape, or scalars.

    Attributes:
        value: The measured proportion.
        sample_size: The number of independent units that would give it the same variance (Korn and Graubard, 1998).
        min_sample_size: That number if the units of a group all had the same outcome (Kish, 1965).
    """

    value: np.ndarray
    sample_size: np.ndarray
    min_sample_size: np.ndarray

    @classmethod
    def from_sums(cls, x: np.ndarray, n: np.ndarray, xx: np.ndarray, xn: np.ndarray, nn: np.ndarray) -> "Proportion":
        """Estimate the proportion from groups, each of which has `x` successes among `n` units.

        The arguments are the sums over the groups of `x`, `n`, `x * x`, `x * n` and `n * n`.
        """
        total = np.maximum(n, 1)
        value = x / total
        group_size = np.maximum(nn / total, 1)
        min_sample_size = n / group_size
        # With few failures the data cannot show their correlation, so the estimate starts from the worst case.
        prior_count = STATISTICS.design_effect_prior_count
        variance = np.maximum(xx - 2 * value * xn + value**2 * nn, 0)
        design_effect = (variance + prior_count * group_size) / (x * (1 - value) + prior_count)
        design_effect *= (1 + STATISTICS.design_effect_degrees / np.maximum(min_sample_size - 1, 1)) ** 2
        return cls(value, n / np.clip(design_effect, 1, group_size), min_sample_size)

    def select_entry(self, index: object) -> "Proportion":
        return Proportion(*(column[index] for column in self))  # type: ignore[call-overload]

    def scale_sample_size(self, factor: np.ndarray | float) -> "Proportion":
        """Return the same measurement on `factor` times as many images."""
        return Proportion(self.value, self.sample_size * factor, self.min_sample_size * factor)

    def compute_lower_bound(self, significance: float) -> np.ndarray:
        """Return the one-sided Clopper-Pearson bound, at most the one that allows for groups that fail as a whole."""
        successes = self.value * self.sample_size
        bound = betaincinv(np.maximum(successes, _EPSILON), self.sample_size - successes + 1, significance)
        cap = significance ** (1 / np.maximum(self.min_sample_size, _EPSILON))
        return np.where(successes > 0, np.minimum(bound, cap), 0.0)

    def compute_upper_bound(self, significance: float) -> np.ndarray:
        complement = self._replace(value=1 - self.value)
        return 1 - complement.compute_lower_bound(significance)

    def exceeds_target(self, target: float, significance: float) -> np.ndarray:
        """Return whether `compute_lower_bound` reaches `target`, in a fraction of its time. It needs array fields."""
        value = self.value
        sample_size = self.sample_size
        is_above = (value > target) & (target**self.min_sample_size <= significance)
        # Where Chernoff's bound on the binomial tail suffices, the tail itself is not needed.
        divergence = rel_entr(value, target) + rel_entr(1 - value, 1 - target)
        is_close = is_above & (divergence * np.maximum(sample_size, _EPSILON) < -np.log(significance))
        successes = value[is_close] * sample_size[is_close]
        is_above[is_close] = betainc(successes, sample_size[is_close] - successes + 1, target) <= significance
        return is_above

    def approximate_lower_bound(self, significance: float) -> np.ndarray:
        """Return Wilson's bound, which is fast enough to rank thousands of thresholds."""
        z = -ndtri(significance)
        sample_size = np.maximum(self.sample_size, _EPSILON)
        margin = z * np.sqrt(self.value * (1 - self.value) * sample_size + z**2 / 4)
        return (self.value * sample_size + z**2 / 2 - margin) / (sample_size + z**2)


def get_batch_significance(failure_rate: float) -> float:
    """Return the significance of a bound below which a new batch of as many images falls with `failure_rate`.

    The batch's own noise doubles the variance.
    """
    return float(ndtr(np.sqrt(2) * ndtri(failure_rate)))
