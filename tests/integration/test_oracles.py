"""The kernels and metrics against other libraries, and tensors as input."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
import torchvision
from helpers.op_variants import parametrize_ops
from helpers.plans import compile_plan, create_candidates
from helpers.scenes import create_clustered_boxes, create_noisy_capture
from hypothesis import given
from hypothesis import strategies as st
from ultralytics.data.augment import LetterBox
from ultralytics.models.yolo.detect import DetectionValidator
from ultralytics.utils.metrics import ap_per_class, batch_probiou, box_iou

from yolo_postopt import Recipe, ops
from yolo_postopt.evaluation.metrics.average_precision import compute_average_precision
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.inference.plan import Mode
from yolo_postopt.inference.postprocessor import run_plan, run_steps
from yolo_postopt.integrations.ultralytics.upstream import detect_ap_integration
from yolo_postopt.ops.numba.rescoring import compute_features
from yolo_postopt.ops.rescoring import FEATURES
from yolo_postopt.structures.image_transform import create_letterbox
from yolo_postopt.structures.model_spec import InputSpec


@pytest.mark.parametrize(("count", "objects"), [(800, 20), (6000, 900), (12_000, 3_000)])
def test_nms_matches_torchvision(count, objects):
    boxes, scores, classes = map(torch.tensor, create_clustered_boxes(4, count, objects))
    per_class = [(classes == c).nonzero()[:, 0] for c in range(3)]
    expected = torch.cat([rows[torchvision.ops.nms(boxes[rows], scores[rows], 0.6)] for rows in per_class])
    assert set(ops.nms(boxes, scores, classes, iou=0.6).index) == set(expected.tolist())


def test_diou_nms_matches_torchvision():
    boxes, scores, _ = create_clustered_boxes(5, 400)
    suppresses, kept = torchvision.ops.distance_box_iou(torch.tensor(boxes), torch.tensor(boxes)) > 0.5, []
    for row in np.argsort(-scores):
        kept += [] if suppresses[kept, row].any() else [row]
    assert ops.diou_nms(boxes, scores, iou=0.5).index.tolist() == kept


@pytest.mark.parametrize(("decay", "method"), [("linear", 1), ("gaussian", 2)])
def test_soft_nms_matches_opencv(decay, method):
    boxes, scores, _ = create_clustered_boxes(6, 500, is_integer=True)
    xywh = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).astype(int)
    expected, index = cv2.dnn.softNMSBoxes(xywh.tolist(), scores.tolist(), 0.001, 0.3, 0, 0.5, method)
    result = ops.soft_nms(boxes, scores, decay=decay)
    assert result.index.tolist() == list(index)
    np.testing.assert_allclose(result.scores, expected, rtol=1e-4)


def test_nms_with_ios_matches_sahi():
    from sahi.postprocess.combine import batched_nms

    boxes, scores, classes = create_clustered_boxes(7, 400)
    expected = batched_nms(np.column_stack([boxes, scores, classes]).astype("f"), "IOS", 0.6)
    assert set(ops.nms(boxes, scores, classes, iou=0.6, overlap="ios").index) == set(expected)


@pytest.mark.parametrize("score", ["avg", "max", "box_and_model_avg", "absent_model_aware_avg"])
def test_wbf_matches_ensemble_boxes(score):
    from ensemble_boxes import weighted_boxes_fusion

    boxes, scores, classes = (np.array_split(array, 3) for array in create_clustered_boxes(8, 300))
    weights = [2, 1, 0.5]
    expected = weighted_boxes_fusion([b / 1000 for b in boxes], scores, classes, weights, 0.55, 0.01, score)
    result = ops.wbf(boxes, scores, classes, weights=weights, floor=0.01, score=score)
    actual_order, expected_order = np.argsort(result.boxes[:, 0]), np.argsort(expected[0][:, 0])
    np.testing.assert_allclose(result.boxes[actual_order], expected[0][expected_order] * 1000, atol=0.01)
    np.testing.assert_allclose(result.scores[actual_order], expected[1][expected_order].clip(max=1), atol=1e-5)
    assert (result.classes[actual_order] == expected[2][expected_order]).all()


def create_rotated_boxes(seed):
    boxes, scores, classes = create_clustered_boxes(seed, 300)
    angles = np.random.default_rng(seed).uniform(-0.7, 2.3, (300, 1))
    return np.hstack([boxes[:, :2], (boxes[:, 2:] - boxes[:, :2]) * [1, 0.5], angles]).astype("f"), scores, classes


def test_rotated_nms_matches_ultralytics_probiou():
    boxes, scores, _ = create_rotated_boxes(11)
    suppresses, kept = batch_probiou(boxes, boxes).numpy() > 0.5, []
    for row in np.argsort(-scores):
        kept += [] if suppresses[kept, row].any() else [row]
    assert ops.nms(boxes, scores, iou=0.5).index.tolist() == kept


@given(st.integers(1, 900), st.integers(1, 900))
def test_letterbox_matches_ultralytics_pixels(height, width):
    image = np.random.default_rng(0).integers(0, 255, (height, width, 3), np.uint8)
    actual = create_letterbox((0, 0, width, height), InputSpec((320, 256))).apply(image)
    np.testing.assert_array_equal(actual, LetterBox((320, 256), auto=True)(image=image))


@pytest.mark.parametrize("preset", ["nms", "soft-nms", "wbf"])
def test_average_precision_matches_ultralytics(preset, tmp_path):
    capture = replace(create_noisy_capture(1), ap_integration=detect_ap_integration())
    recipe, validator = Recipe.load(preset), DetectionValidator(save_dir=tmp_path)
    detections, true_positives = run_plan(capture.compile(recipe, Mode.VAL), capture.candidates), []
    for image in range(len(capture)):
        predicted, ground_truth = detections.select_image(image), capture.ground_truth.select_image(image)
        iou = box_iou(torch.tensor(ground_truth.boxes), torch.tensor(predicted.boxes))
        classes = torch.tensor(predicted.classes), torch.tensor(ground_truth.classes)
        true_positives.append(validator.match_predictions(*classes, iou))
    columns = torch.cat(true_positives).numpy(), detections.scores, detections.classes
    actual = compute_average_precision(Replay(capture).match(recipe), ResamplingWeights.from_capture(capture))
    np.testing.assert_allclose(actual[0], ap_per_class(*columns, capture.ground_truth.classes)[5])


@pytest.mark.parametrize("seed", range(3))
def test_rescoring_features_after_vote_match_torchvision_ious(seed):
    candidates = create_candidates(seed)
    raw, weights = candidates.detections, np.ones(1)
    compute_features(
        run_steps(compile_plan(Recipe(steps=["nms"]), mode=Mode.VAL), candidates), candidates, weights
    )  # fills the cache
    kept = run_steps(compile_plan(Recipe(steps=["nms", {"vote": {"iou": 0.55}}]), mode=Mode.VAL), candidates)
    actual = dict(zip(FEATURES, compute_features(kept, candidates, weights).T, strict=True))

    to_raw, to_kept = (
        torchvision.ops.box_iou(torch.tensor(kept.boxes), torch.tensor(other.boxes)).numpy() for other in (raw, kept)
    )
    to_neighbors, prior = to_raw * (kept.classes[:, None] == raw.classes), kept.scores / 10
    support = {level: prior + (to_neighbors > level / 100) @ raw.scores for level in (50, 70, 85)}
    to_higher_ranked, same_class = np.tril(to_kept, -1), kept.classes[:, None] == kept.classes
    expected = {
        **{f"support_{level}": np.log(value / kept.scores) for level, value in support.items()},
        "agreement": (prior / 2 + (to_neighbors * (to_neighbors > 0.5)) @ raw.scores) / support[50],
        "steadiness": to_raw[np.arange(len(kept)), kept.index],
        "crowding": ((to_higher_ranked * same_class).max(axis=1) - 0.2).clip(0),
        "shadow": (to_higher_ranked * same_class * (to_higher_ranked > 0.2) * kept.scores).max(axis=1),
        "rival": np.log(
            (((to_higher_ranked > 0.5) & ~same_class) * kept.scores).max(axis=1).clip(kept.scores) / kept.scores
        ),
        "height": np.log((kept.boxes[:, 3] - kept.boxes[:, 1]) / 480 / 0.2),
    }
    assert np.mean(expected["steadiness"] < 0.99) > 0.5
    for name, column in expected.items():
        np.testing.assert_allclose(actual[name], column, atol=1e-4, err_msg=name)


@parametrize_ops
def test_op_accepts_tensors_without_modifying_them(op):
    arrays = create_clustered_boxes(0, is_integer=True)
    tensors = list(map(torch.tensor, arrays))
    assert op(*tensors).index.tolist() == op(*arrays).index.tolist()
    for tensor, expected in zip(tensors, create_clustered_boxes(0, is_integer=True), strict=True):
        np.testing.assert_array_equal(tensor.numpy(), expected)
