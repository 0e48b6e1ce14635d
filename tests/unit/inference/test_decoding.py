"""From a raw output to candidates."""

import numpy as np
import pytest
from helpers.plans import compile_plan, run_recipe

from yolo_postopt import Recipe
from yolo_postopt.inference.decoding import ForwardOutput, decode_outputs
from yolo_postopt.inference.postprocessor import select_candidates
from yolo_postopt.structures.candidates import CandidateFilter
from yolo_postopt.structures.image_transform import create_letterbox
from yolo_postopt.structures.model_spec import InputSpec, OutputSpec

RAW_VALUES = np.array([[24, 24, 32, 32, 0.9], [24, 24, 32, 33, 0.8]], "f").T.copy()
NMS_FREE_VALUES = np.array([[8, 8, 40, 40, 0.9, 0], [8, 8, 40, 41, 0.8, 0]], "f")


def create_output(values, spec, view_index=0):
    """Return a forward pass over a 64x64 image."""
    transform = create_letterbox((0, 0, 64, 64), InputSpec((64, 64)))
    return ForwardOutput(image=0, view_index=view_index, spec=spec, transform=transform, values=values)


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("class_count", [1, 3, 4, 7, 133])
def test_decode_outputs_matches_numpy(class_count, multi_label):
    rng = np.random.default_rng(class_count)
    scores = (rng.random((class_count, 201)) ** class_count).round(1).astype("f")  # with ties
    scores[0, :5] = np.nan
    values = np.vstack([rng.uniform(8, 56, (4, 201)).astype("f"), scores])
    output = create_output(values, OutputSpec(class_count))
    actual = decode_outputs([output], CandidateFilter(0.25, multi_label)).detections

    is_top_class = np.arange(class_count)[:, None] == np.nan_to_num(scores).argmax(axis=0)
    anchors, classes = ((scores > 0.25) & (multi_label | is_top_class)).T.nonzero()
    order = np.argsort(-scores[classes, anchors], kind="stable")
    assert actual.anchor.tolist() == anchors[order].tolist()
    assert actual.classes.tolist() == classes[order].tolist()
    np.testing.assert_array_equal(actual.is_top_class, is_top_class[actual.classes, actual.anchor])
    np.testing.assert_array_equal(actual.scores, scores[actual.classes, actual.anchor])


def test_select_candidates_skips_only_the_filter_that_decoding_has_applied():
    plan = compile_plan(Recipe(steps=["nms"]))
    candidates = decode_outputs([create_output(RAW_VALUES, OutputSpec(1))], plan.candidate_filter)
    assert candidates.applied_filter == plan.candidate_filter
    assert select_candidates(plan, candidates) is candidates
    assert not candidates.cache
    assert candidates.replace_detections(candidates.detections).applied_filter is None

    stricter_plan = compile_plan(Recipe(steps=["nms"], conf=0.85))
    assert len(select_candidates(stricter_plan, candidates).detections) == 1


def test_select_candidates_applies_the_conditions_that_decoding_does_not():
    plan = compile_plan(Recipe(steps=["nms"], input={"max_candidates": 1}))
    candidates = decode_outputs([create_output(RAW_VALUES, OutputSpec(1))], plan.candidate_filter)
    assert candidates.applied_filter is None
    assert len(select_candidates(plan, candidates).detections) == 1


def test_stock_nms_skips_only_a_single_nms_free_view():
    nms_free_spec = OutputSpec(1, is_nms_free=True)
    outputs = [
        create_output(NMS_FREE_VALUES, nms_free_spec, view_index=0),
        create_output(NMS_FREE_VALUES, nms_free_spec, view_index=1),
        create_output(RAW_VALUES, OutputSpec(1), view_index=2),
        create_output(NMS_FREE_VALUES, nms_free_spec, view_index=3),
        create_output(NMS_FREE_VALUES, nms_free_spec, view_index=3),  # a tile
    ]
    candidates = decode_outputs(outputs, CandidateFilter(0.25, multi_label=False))
    selections = [0], [1], [2], [3], [0, 1]
    counts = [len(run_recipe(Recipe.load("nms"), candidates.select_views(view_indices))) for view_indices in selections]
    assert counts == [2, 2, 1, 1, 1]
