"""Metrics at fixed confidence thresholds."""

import numpy as np
import pytest
from helpers.scenes import create_capture, create_noisy_capture

from yolo_postopt import Recipe
from yolo_postopt.evaluation.metrics.counts import ConfusionCounts
from yolo_postopt.evaluation.metrics.resampled import ResampledMetrics
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.evaluation.resampling import ResamplingWeights


def test_precision_counts_false_positives_on_background_images():
    box = [0, 0, 100, 100]
    capture = create_capture([([box], [0.9], [0], [box], [0]), ([box], [0.8], [0], [], [])])
    matches = Replay(capture).match(Recipe.load("nms")).apply_thresholds(np.array([0.5]))
    counts = ConfusionCounts.from_matches(matches, ResamplingWeights.from_capture(capture))
    assert counts.compute_metrics()["precision"] == [0.5]


def test_image_decisions_and_class_counts_match_naive_loop():
    capture = create_noisy_capture(0)
    matches = Replay(capture).match(Recipe.load("nms")).apply_thresholds(np.array([0.4]))
    resamples = ResamplingWeights.from_bootstrap(capture, 0)
    boxes, objects = np.zeros((2, len(capture), 3))
    np.add.at(boxes, (matches.images, matches.classes), 1)
    np.add.at(objects, (resamples.ground_truth_images, resamples.ground_truth_classes), 1)
    boxes = boxes.repeat(resamples.weights[7], axis=0)
    objects = objects.repeat(resamples.weights[7], axis=0)
    for mask in (None, np.ones((len(resamples), len(matches)), bool)):
        counts = ConfusionCounts.from_matches(matches, resamples, mask)
        metrics = counts.compute_metrics()
        class_metrics = counts.compute_class_metrics()
        assert metrics["image_recall"][7] == pytest.approx(boxes.any(1)[objects.any(1)].mean())
        assert metrics["image_precision"][7] == pytest.approx(objects.any(1)[boxes.any(1)].mean())
        assert class_metrics["count_error"][7] == pytest.approx(abs(boxes - objects).mean(0))
        assert class_metrics["count_bias"][7] == pytest.approx((boxes - objects).mean(0))
        assert class_metrics["image_recall"][7, 1] == pytest.approx((boxes > 0)[objects[:, 1] > 0, 1].mean())
        assert class_metrics["image_precision"][7, 1] == pytest.approx((objects > 0)[boxes[:, 1] > 0, 1].mean())


def compute_nms_metrics(capture):
    evaluation = Replay(capture).evaluate(Recipe.load("nms"))
    return ResampledMetrics(evaluation, ResamplingWeights.from_capture(capture)).compute_metrics()


@pytest.mark.parametrize(("match_iou", "recall", "duplicates"), [(0.3, 1, 1), (0.5, 0.5, 0), (0.8, 0, 0)])
def test_match_iou_applies_to_counts_and_not_to_map(match_iou, recall, duplicates):
    labels = [[0, 0, 100, 100], [200, 0, 300, 100]]
    boxes = [[0, 0, 100, 62], [200, 0, 300, 40], [200, 65, 300, 100]]
    capture = create_capture([(boxes, [0.9, 0.8, 0.7], [0, 0, 0], labels, [0, 0])])
    actual = compute_nms_metrics(capture.replace_match_iou(match_iou))
    assert actual["recall"] == recall
    assert actual["duplicates"] == duplicates
    assert actual["map"] == compute_nms_metrics(capture)["map"]
