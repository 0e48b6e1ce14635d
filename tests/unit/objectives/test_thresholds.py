"""Solving confidence thresholds."""

import numpy as np
import pytest
from helpers.scenes import create_noisy_capture
from hypothesis import given
from hypothesis import strategies as st

from yolo_postopt import Recipe
from yolo_postopt.evaluation.metrics.counts import ConfusionCounts
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.objectives.config import ObjectiveConfig
from yolo_postopt.objectives.definitions import create_objective
from yolo_postopt.objectives.support import ClassSupport, DefaultThresholds
from yolo_postopt.objectives.thresholds import sweep_shared_threshold


def solve_thresholds(capture, **options):
    resamples = ResamplingWeights.from_capture(capture)
    matches = Replay(capture).match(Recipe.load("nms")).select_thresholdable()
    objective = create_objective(ObjectiveConfig(**options), capture.names)
    baseline = ConfusionCounts.from_matches(matches.apply_thresholds(np.array([0.25])), resamples)
    defaults = DefaultThresholds(ClassSupport.from_capture(capture), baseline)
    return objective.solve_thresholds(matches, resamples, {}, defaults, 1).thresholds[0], objective, matches


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "f1"},
        {"objective": "cost", "miss_cost": 4},
        {"objective": "count"},
        {"objective": "class_count"},
        {"objective": "fbeta", "beta": 0.5, "level": "image"},
        {"objective": "cost", "miss_cost": 0.3, "level": "image"},
        {"objective": "cost", "miss_cost": {"a": 0.3}, "level": "image"},
    ],
    ids=str,
)
def test_solve_thresholds_is_near_grid_search_optimum(options):
    capture = create_noisy_capture(3, 400, classes=(0,), names=("a",))
    thresholds, objective, matches = solve_thresholds(capture, **options)
    resamples = ResamplingWeights.from_capture(capture)

    def compute_value(threshold):
        counts = ConfusionCounts.from_matches(matches.apply_thresholds(np.array([threshold])), resamples)
        return objective.sign * objective.compute_value(counts.compute_metrics(), counts)[0]

    expected = max(map(compute_value, np.linspace(0.01, 0.99, 400)))
    assert compute_value(thresholds[0]) == pytest.approx(expected, rel=0.02, abs=0.002)


@given(st.lists(st.tuples(st.integers(2, 20), st.sampled_from([-1.0, 0.5, 2.0])), min_size=1, max_size=30))
def test_sweep_shared_threshold_matches_softmax_over_grid(rows):
    scores, gains = np.array(sorted(rows, reverse=True)).T.copy()
    scores = (scores / 20).astype(np.float32)
    totals = np.append(0, gains.cumsum())
    temperature = 0.15 * np.sqrt(np.square(gains[: totals.argmax()]).sum()) + 1e-12
    grid = np.linspace(0.01, 1, 19_801)[:-1] + 2.5e-5
    values = (gains * (scores > grid[:, None])).sum(axis=1)
    expected = np.average(grid, weights=np.exp((values - values.max()) / temperature))
    assert sweep_shared_threshold(gains[None], scores)[0, 0] == pytest.approx(expected, abs=1e-3)


def test_solve_thresholds_lowers_threshold_for_higher_miss_cost():
    a, b, c, _ = solve_thresholds(create_noisy_capture(4), objective="cost", miss_cost={"b": 20.0})[0]
    assert b < min(a, c) / 2
