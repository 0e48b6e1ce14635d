"""The features of `rescore`."""

import numpy as np
from helpers import naive
from helpers.plans import create_candidates, run_recipe

from yolo_postopt import Recipe
from yolo_postopt.ops.numba.rescoring import compute_features
from yolo_postopt.ops.rescoring import FEATURES


def test_compute_features_matches_reference_implementation():
    candidates = create_candidates(10)
    raw = candidates.detections
    kept = run_recipe(Recipe(steps=[{"nms": {"iou": 0.8}}]), candidates)
    expected = naive.compute_rescoring_features(
        kept.index, raw.boxes, raw.scores, raw.classes, candidates.image_sizes[0]
    )
    table = [[row[name] for name in FEATURES] for row in expected]
    for _ in range(2):  # the second call reads `candidates.cache`
        np.testing.assert_allclose(compute_features(kept, candidates, np.ones(1)), table, atol=1e-4)


def test_compute_features_cache_does_not_leak_between_recipes():
    shared = create_candidates(10)
    for steps in (["nms", "vote"], ["nms"], ["wbf"], [{"nms": {"iou": 0.4}}, {"vote": {"floor": 0.3}}]):
        kept = run_recipe(Recipe(steps=steps), shared)
        np.testing.assert_array_equal(
            compute_features(kept, shared, np.ones(1)), compute_features(kept, create_candidates(10), np.ones(1))
        )
