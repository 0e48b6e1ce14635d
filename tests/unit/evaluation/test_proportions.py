"""Bounds on a proportion."""

import numpy as np
import pytest
from scipy.stats import binomtest

from yolo_postopt.evaluation.metrics.proportions import Proportion


def measure_groups(successes, sizes):
    terms = successes, sizes, successes**2, successes * sizes, sizes**2
    return Proportion.from_sums(*(np.asarray(term, float).sum(axis=-1) for term in terms))


@pytest.mark.parametrize(("success_count", "count"), [(0, 10), (3, 10), (10, 10), (297, 300)])
def test_bounds_of_independent_units_are_clopper_pearson(success_count, count):
    proportion = measure_groups((np.arange(count) < success_count).astype(int), np.ones(count))
    expected = binomtest(success_count, count).proportion_ci(0.98)
    assert (proportion.compute_lower_bound(0.01), proportion.compute_upper_bound(0.01)) == pytest.approx(expected)


@pytest.mark.parametrize("success_count", [6, 11, 12])
def test_copies_add_no_evidence(success_count):
    successes = (np.arange(12) < success_count).astype(int)
    scenes = measure_groups(successes, np.full(12, 1))
    copies = measure_groups(successes * 5, np.full(12, 5))
    assert copies.compute_lower_bound(0.01) == pytest.approx(scenes.compute_lower_bound(0.01))


@pytest.mark.parametrize(("group_count", "concentration"), [(12, 1), (100, 1), (100, 30)])
def test_lower_bound_covers_correlated_groups(group_count, concentration):
    rng = np.random.default_rng(0)
    shape = (4_000, group_count)
    sizes = rng.geometric(0.2, shape)
    successes = rng.binomial(sizes, rng.beta(0.9 * concentration, 0.1 * concentration, shape))
    bounds = measure_groups(successes, sizes).compute_lower_bound(0.05)
    assert np.mean(bounds <= 0.9) >= 0.94
    assert bounds.mean() > 0.9 - 1.3 / np.sqrt(group_count)


@pytest.mark.parametrize("target", [0.15, 0.7, 0.95, 1])
def test_exceeds_target_agrees_with_lower_bound(target):
    rng = np.random.default_rng(0)
    shape = (2_000, 200)
    sizes = rng.integers(0, 4, shape)
    is_empty = rng.random(shape) >= rng.random((2_000, 1)) ** 2
    sizes[is_empty] = 0
    proportion = measure_groups(rng.binomial(sizes, rng.random((2_000, 1)) ** 0.3), sizes)
    assert (proportion.exceeds_target(target, 0.01) == (proportion.compute_lower_bound(0.01) >= target)).all()
