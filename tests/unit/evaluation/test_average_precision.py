"""Average precision under both integration rules."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import naive
from helpers.scenes import create_capture, create_noisy_capture

from yolo_postopt import Recipe
from yolo_postopt.evaluation.metrics.average_precision import compute_average_precision
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.evaluation.resampling import ResamplingWeights

BOX = [0, 0, 100, 100]
DISTANT_BOX = [300, 300, 400, 400]


def compute_nms_average_precision(capture, weights=None):
    matches = Replay(capture).match(Recipe.load("nms"))
    return compute_average_precision(matches, ResamplingWeights.from_capture(capture, weights))


@pytest.mark.parametrize("integration", ["mean", "trapezoid"])
@pytest.mark.parametrize("seed", range(3))
def test_average_precision_matches_naive_implementation(integration, seed):
    capture = replace(create_noisy_capture(seed), ap_integration=integration)
    matches = Replay(capture).match(Recipe.load("nms"))
    actual = compute_average_precision(matches, ResamplingWeights.from_capture(capture))[0]
    for class_id, level in np.ndindex(actual.shape):
        is_true_positive = (matches.true_positive_bits[matches.classes == class_id] >> level) & 1
        ground_truth_count = np.count_nonzero(capture.ground_truth.classes == class_id)
        expected = naive.compute_average_precision(is_true_positive, ground_truth_count, integration)
        assert actual[class_id, level] == pytest.approx(expected)


@pytest.mark.parametrize(("integration", "expected"), [("mean", 51 / 101), ("trapezoid", 0.495)])
def test_average_precision_is_zero_beyond_maximum_recall(integration, expected):
    capture = create_capture([([BOX], [0.9], [0], [BOX, DISTANT_BOX], [0, 0])])
    capture = replace(capture, ap_integration=integration)
    actual = compute_nms_average_precision(capture)
    assert actual[0, 0] == pytest.approx([expected] * 10)


@pytest.mark.parametrize("integration", ["mean", "trapezoid"])
def test_average_precision_counts_weighted_images_as_copies(integration):
    capture = replace(create_noisy_capture(2), ap_integration=integration)
    weights = np.random.default_rng(0).integers(0, 4, len(capture))
    copies = capture.select_images(np.arange(len(capture)).repeat(weights))
    actual = compute_nms_average_precision(capture, weights[None])
    np.testing.assert_allclose(actual, compute_nms_average_precision(copies))
