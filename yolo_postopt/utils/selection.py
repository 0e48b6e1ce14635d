"""Selecting a limited number of indices."""

import numpy as np


def select_evenly(count: int, max_count: int) -> np.ndarray:
    """Return up to `max_count` evenly spaced indices below `count`, in ascending order."""
    return np.unique(np.linspace(0, count - 1, max_count).astype(np.int64))


def select_randomly(count: int, max_count: int, seed: int | np.random.Generator) -> np.ndarray:
    """Return up to `max_count` random indices below `count`, in ascending order."""
    return np.sort(np.random.default_rng(seed).permutation(count)[:max_count])


def select_largest(values: np.ndarray, max_count: int) -> np.ndarray:
    """Return the indices of the `max_count` largest values, in ascending order. Ties go to the lower index."""
    return np.sort(np.argsort(-values, kind="stable")[:max_count])
