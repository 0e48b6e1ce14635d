"""Recall by object size."""

from helpers.scenes import create_capture

from yolo_postopt import Recipe
from yolo_postopt.evaluation.error_analysis import ErrorAnalysis
from yolo_postopt.study.diagnostics.sizes import compute_size_recalls


def test_compute_size_recalls_counts_each_label_in_its_range():
    boxes = [[0, 0, 10, 10], [20, 0, 30, 10], [100, 100, 500, 500]]
    capture = create_capture([(boxes, [0.9, 0.3, 0.3], [0, 0, 0], boxes, [0, 0, 0])])
    baseline = ErrorAnalysis.from_recipe(Recipe(steps=[], conf=0.25), capture, (0,))
    tuned = ErrorAnalysis.from_recipe(Recipe(steps=[], conf=0.5), capture, (0,))
    rows = compute_size_recalls(baseline, tuned, capture.candidates.image_sizes)
    assert [row[2:] for row in rows] == [(2, 1, 0.5), (0, 0, 0), (0, 0, 0), (0, 0, 0), (1, 1, 0)]
