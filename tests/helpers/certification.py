"""Simulated studies of independent boxes, whose true precision and recall are known at every threshold."""

import numpy as np

from yolo_postopt.evaluation.matching import Matches
from yolo_postopt.evaluation.protocols.tasks import MATCH_LEVEL
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.objectives.constrained_thresholds import ConstrainedSolver
from yolo_postopt.objectives.constraints import Constraint, ConstraintSet

TARGET = 0.8
MIN_SCORE = 0.02
# By name: the metric, and its true value at the lowest and at the highest threshold. It is linear in between.
CURVES = {
    "flat precision": ("precision", 0.799, 0.799),
    "sloped precision": ("precision", 0.6, 0.98),
    "gently sloped precision": ("precision", 0.78, 0.82),
    "reversed precision": ("precision", 0.799, 0.7),
    "flat recall": ("recall", 0.799, 0.799),
    "sloped recall": ("recall", 0.98, 0.0),
}


def get_significance(metric):
    return ConstraintSet((Constraint(metric, TARGET),)).get_significance(metric)


def certify_draw(rng, metric, low, high, box_count):
    """Solve the threshold for one image per box. Return the true value there, or None if it is not certified."""
    quantiles = np.sort(rng.random(box_count))[::-1]
    images = np.arange(box_count)
    if metric == "precision":  # the mean of this probability above a quantile is the curve's value there
        is_positive = rng.random(box_count) < low + (high - low) * (2 * quantiles - 1)
        object_images = images[is_positive]
    else:
        object_images = images
        if low == high:  # each object is found either at every threshold or at none
            is_positive = images < rng.binomial(box_count, high)
            quantiles = np.where(is_positive, 1.0, 0.0)
        else:
            is_positive = rng.random(box_count) < low
    scores = (MIN_SCORE + (0.99 - MIN_SCORE) * quantiles).astype(np.float32)
    zeros = np.zeros(box_count, np.int64)
    flags = zeros.astype(bool)
    matches = Matches(
        scores=scores,
        classes=zeros,
        images=images,
        true_positive_bits=is_positive << MATCH_LEVEL,
        ignored_bits=zeros,
        is_duplicate=flags,
        is_double_label=flags,
        decision_scores=scores,
    )
    weights = np.ones((1, box_count), np.uint8)
    resamples = ResamplingWeights(
        weights=weights,
        ground_truth_images=object_images,
        ground_truth_classes=zeros[object_images],
        class_count=1,
        ap_integration="mean",
        groups=images,
    )
    constraints = ConstraintSet((Constraint(metric, TARGET),))
    solver = ConstrainedSolver(constraints, np.zeros(1, bool), "recall" if metric == "precision" else "precision")
    (table,), (shortfall,) = solver.solve_thresholds(np.full((1, 2), 0.25), matches, resamples)
    (result,) = constraints.certify_on_tuning_images(matches.apply_thresholds(table), resamples, ["a"])
    assert result.is_met == (shortfall == 0)
    quantile = np.clip((table[0] - MIN_SCORE) / (0.99 - MIN_SCORE), 0, 1)
    return low + (high - low) * quantile if result.is_met else None


def simulate_certification(metric, low, high, draw_count, box_count=1_000):
    """Return the number of draws that are certified, and the number of those whose true value is below `TARGET`."""
    rng = np.random.default_rng(0)
    draws = (certify_draw(rng, metric, low, high, box_count) for _ in range(draw_count))
    values = [value for value in draws if value is not None]
    return len(values), int(np.sum(np.less(values, TARGET)))
