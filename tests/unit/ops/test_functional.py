"""The contract of the array functions, and each against its reference implementation."""

from typing import get_args

import numpy as np
import pytest
from helpers.op_variants import IMPLEMENTATIONS, parametrize_ops
from helpers.scenes import create_clustered_boxes
from hypothesis import given
from hypothesis import strategies as st

from yolo_postopt import PostoptError, Recipe, ops
from yolo_postopt.ops.boxes import FusedScore

BOX = [0, 0, 100, 100]
DISTANT_BOX = [300, 300, 400, 400]


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
@pytest.mark.parametrize(("seed", "count"), [(0, 1), (1, 30), (2, 120), (3, 300)])
def test_op_matches_reference_implementation(name, seed, count):
    op, naive_op = IMPLEMENTATIONS[name]
    inputs = create_clustered_boxes(seed, count)
    result = op(*inputs)
    index, scores, boxes = naive_op(*inputs)
    assert result.index.tolist() == index
    np.testing.assert_allclose(result.scores, scores, rtol=1e-4)
    np.testing.assert_allclose(result.boxes, boxes, atol=1e-3)
    assert (result.classes == inputs[2][index]).all()


@parametrize_ops
@pytest.mark.parametrize("convert", [np.ndarray.tolist, np.asfortranarray, lambda a: a.astype("d")])
def test_op_accepts_any_container_without_modifying_it(op, convert):
    inputs = create_clustered_boxes(0, is_integer=True)
    converted_inputs = [convert(array) for array in inputs]
    assert op(*converted_inputs).index.tolist() == op(*inputs).index.tolist()
    for before, after in zip(create_clustered_boxes(0, is_integer=True), converted_inputs, strict=True):
        np.testing.assert_array_equal(before, np.asarray(after))


@parametrize_ops
@pytest.mark.parametrize("dtype", [np.float16, np.int16, np.uint16])
def test_op_does_not_overflow_small_dtypes(op, dtype):
    boxes, scores, classes = create_clustered_boxes(1, is_integer=True)
    expected = op(boxes * 2, scores, classes)
    actual = op((boxes * 2).astype(dtype), scores, classes)
    assert actual.index.tolist() == expected.index.tolist()


@parametrize_ops
def test_op_returns_empty_arrays_for_empty_input(op):
    result = op([], [], [])
    assert result.boxes.shape == (0, 4)
    assert result.scores.shape == result.classes.shape == result.index.shape == (0,)


@parametrize_ops
@pytest.mark.parametrize("count", [3, 200])
def test_op_keeps_input_order_for_tied_scores(op, count):
    boxes = np.array(BOX) + 200 * np.arange(count)[::-1, None]
    assert op(boxes, np.full(count, 0.5), np.arange(count) % 3).index.tolist() == list(range(count))


@parametrize_ops
def test_op_passes_empty_and_inverted_boxes_through(op):
    boxes = [BOX, [50, 50, 50, 50], [50, 50, 50, 50], [100, 100, 0, 0], [100, 100, 0, 0]]
    result = op(boxes, [0.9, 0.8, 0.7, 0.6, 0.5], [0, 0, 1, 0, 0])
    assert result.boxes.tolist() == boxes
    np.testing.assert_allclose(result.scores, [0.9, 0.8, 0.7, 0.6, 0.5], rtol=1e-6)


@parametrize_ops
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (([[0, 0, np.nan, 1]], [0.5], [0]), r"boxes\[0\] is not finite"),
        (([BOX, [0, 0, np.inf, 1]], [0.5, 0.5], [0, 0]), r"boxes\[1\] is not finite"),
        (([BOX], [np.nan], [0]), r"scores\[0\]"),
        (([BOX], [25], [0]), "between 0 and 1"),
        (([BOX], [0.5], [-1]), r"classes\[0\]"),
        (([BOX], [0.5], [0.5]), "must be integers"),
        (([BOX], [0.5], ["cat"]), "real numbers"),
        (([[0, 0, 1]], [0.5], [0]), r"shape \(N, 4\)"),
        (([BOX], [0.5, 0.4], [0]), "must have shape"),
    ],
)
def test_op_rejects_invalid_arrays(op, inputs, message):
    with pytest.raises(PostoptError, match=message):
        op(*inputs)


@parametrize_ops
def test_op_rejects_iou_out_of_range(op):
    with pytest.raises(PostoptError, match="iou must be between 0 and 1"):
        op([BOX], [0.5], [0], iou=70)


FINITE_FLOATS = st.one_of(st.floats(-50, 150, width=32), st.floats(allow_nan=False, allow_infinity=False, width=32))


@given(st.sampled_from([4, 5]), st.data())
def test_op_returns_valid_result_for_any_finite_input(width, data):
    row = st.tuples(
        st.tuples(*[FINITE_FLOATS] * width), st.floats(0, 1, width=32), st.sampled_from([0, 1, 2, 2**24 - 1])
    )
    rows = data.draw(st.lists(row, min_size=1, max_size=12)) * data.draw(st.sampled_from([1, 9]))
    boxes, scores, classes = (np.array(column) for column in zip(*rows, strict=True))
    results = [op(boxes, scores, classes) for op, _ in IMPLEMENTATIONS.values()]
    results.append(Recipe(steps=["nms", "vote", "rescore"]).apply(boxes, scores, classes, image_shape=(99, 99), conf=0))
    for result in results:
        assert len(set(result.index)) == len(result)
        assert (result.classes == classes[result.index]).all()
        assert ((result.scores >= 0) & (result.scores <= 1)).all()
        assert (np.diff(result.scores) <= 0).all()
        assert np.isfinite(result.boxes).all()


def test_nms_requires_overlap_strictly_above_iou():
    boxes = [BOX, [0, 0, 100, 60]]
    assert len(ops.nms(boxes, [0.9, 0.8], iou=0.6)) == 2
    assert len(ops.nms(boxes, [0.9, 0.8], iou=0.59)) == 1


def test_nms_accepts_iou_per_class():
    boxes = [BOX, [0, 0, 100, 60]] * 3
    result = ops.nms(boxes, [0.9, 0.8] * 3, [0, 0, 1, 1, 5, 5], iou={1: 0.9, "default": 0.5})
    assert result.index.tolist() == [0, 2, 4, 3]


@pytest.mark.parametrize("op", [ops.nms, ops.diou_nms])
def test_nms_keeps_top_box_of_each_cluster(op):
    boxes = [BOX, DISTANT_BOX, [301, 301, 401, 401], [500, 0, 600, 100], [501, 1, 601, 101]]
    assert op(boxes, [0.9, 0.8, 0.7, 0.6, 0.5], iou=0.2).index.tolist() == [0, 1, 3]


def test_inter_class_nms_demote_keeps_box_with_scaled_score():
    result = ops.inter_class_nms([BOX, BOX, [200, 0, 300, 100]], [0.9, 0.8, 0.5], [0, 1, 1], demote=0.5)
    assert result.index.tolist() == [0, 2, 1]
    assert result.scores.tolist() == pytest.approx([0.9, 0.5, 0.4])


def test_inter_class_nms_ignores_priority_below_priority_floor():
    results = [ops.inter_class_nms([BOX, BOX], [0.9, score], [0, 1], priority=[1]) for score in (0.3, 0.1)]
    assert [result.index.tolist() for result in results] == [[1], [0]]


def test_soft_nms_applies_gaussian_decay():
    assert ops.soft_nms([BOX, [10, 0, 110, 100]], [0.9, 0.8]).scores == pytest.approx([0.9, 0.2097], abs=1e-4)


@pytest.mark.parametrize("decay", ["gaussian", "linear"])
def test_soft_nms_drops_top_box_below_floor(decay):
    result = ops.soft_nms([BOX], [0.299], floor=0.3, decay=decay)
    assert (result.boxes.shape, result.scores.shape) == ((0, 4), (0,))


# Weights 2 and 1; the first view has scores 0.9 and 0.7, the second 0.8.
FUSED_SCORES = {
    "source_mean": (2 * 0.9 + 0.8) / 3,
    "weighted": (2 * 0.9**2 + 2 * 0.7**2 + 0.8**2) / (2 * 0.9 + 2 * 0.7 + 0.8),
    "avg": (2 * 0.9 + 2 * 0.7 + 0.8) / 3 * 2 / 3,
    "max": 0.9,
    "box_and_model_avg": (2 * 0.9 + 2 * 0.7 + 0.8) / 5,
    "absent_model_aware_avg": (2 * 0.9 + 2 * 0.7 + 0.8) / 5,
}


@pytest.mark.parametrize("score", get_args(FusedScore))
def test_wbf_score_counts_two_boxes_of_one_view(score):
    result = ops.wbf([[BOX, BOX], [BOX]], [[0.9, 0.7], [0.8]], [[0, 0], [0]], weights=[2, 1], score=score)
    assert len(result) == 1
    assert result.scores[0] == pytest.approx(FUSED_SCORES[score])


def test_wbf_source_mean_counts_view_without_box_as_zero():
    result = ops.wbf([[], [BOX], [BOX]], [[], [0.6], [0.9]], [[], [0], [0]], weights=[1, 2, 1])
    assert result.scores.tolist() == [pytest.approx((1.2 + 0.9) / 4)]
    assert result.index.tolist() == [0]


@pytest.mark.parametrize("equivalent_box", [[50, 50, 80, 20, 0.1 + np.pi], [50, 50, 20, 80, 0.1 + np.pi / 2]])
def test_wbf_averages_angles_across_wraparound(equivalent_box):
    result = ops.wbf([[[50, 50, 80, 20, -0.1]], [equivalent_box]], [[0.8], [0.8]], None)
    np.testing.assert_allclose(result.boxes, [[50, 50, 80, 20, 0]], atol=1e-5)
