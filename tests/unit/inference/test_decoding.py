"""From a raw output to candidates."""

import numpy as np
import pytest
from helpers.plans import run_recipe

from yolo_postopt import Recipe
from yolo_postopt.inference.decoding import ForwardOutput, decode_outputs
from yolo_postopt.inference.plan import CandidateFilter
from yolo_postopt.structures.image_transform import create_letterbox
from yolo_postopt.structures.model_spec import InputSpec, OutputSpec


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("class_count", [1, 3, 4, 7, 133])
def test_decode_outputs_matches_numpy(class_count, multi_label):
    rng = np.random.default_rng(class_count)
    scores = (rng.random((class_count, 201)) ** class_count).round(1).astype("f")  # with ties
    scores[0, :5] = np.nan
    values = np.vstack([rng.uniform(8, 56, (4, 201)).astype("f"), scores])
    output = ForwardOutput(0, 0, OutputSpec(class_count), create_letterbox((0, 0, 64, 64), InputSpec((64, 64))), values)
    actual = decode_outputs([output], CandidateFilter(0.25, multi_label)).detections

    is_top_class = np.arange(class_count)[:, None] == np.nan_to_num(scores).argmax(axis=0)
    anchors, classes = ((scores > 0.25) & (multi_label | is_top_class)).T.nonzero()
    order = np.argsort(-scores[classes, anchors], kind="stable")
    assert (actual.anchor.tolist(), actual.classes.tolist()) == (anchors[order].tolist(), classes[order].tolist())
    np.testing.assert_array_equal(actual.is_top_class, is_top_class[actual.classes, actual.anchor])
    np.testing.assert_array_equal(actual.scores, scores[actual.classes, actual.anchor])


def test_stock_nms_skips_only_a_single_nms_free_source():
    rows = np.array([[8, 8, 40, 40, 0.9, 0], [8, 8, 40, 41, 0.8, 0]], "f")
    raw = np.array([[24, 24, 32, 32, 0.9], [24, 24, 32, 33, 0.8]], "f").T.copy()
    transform, nms_free = create_letterbox((0, 0, 64, 64), InputSpec((64, 64))), OutputSpec(1, is_nms_free=True)
    passes = (0, nms_free, rows), (1, nms_free, rows), (2, OutputSpec(1), raw), (3, nms_free, rows), (3, nms_free, rows)
    outputs = [ForwardOutput(0, view_index, spec, transform, values) for view_index, spec, values in passes]
    candidates = decode_outputs(outputs, CandidateFilter(0.25, multi_label=False))
    selections = [0], [1], [2], [3], [0, 1]
    counts = [len(run_recipe(Recipe.load("nms"), candidates.select_views(view_indices))) for view_indices in selections]
    assert counts == [2, 2, 1, 1, 1]
