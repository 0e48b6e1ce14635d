"""The torch back end against the Numba one, on whole plans. test_functional.py has the contract of single steps."""

import io
from typing import get_args

import numpy as np
import pytest
import torch
from helpers.padding import from_padded, to_padded
from helpers.plans import compile_plan
from helpers.scenes import create_clustered_boxes

from yolo_postopt import Recipe
from yolo_postopt.inference.postprocessor import run_plan
from yolo_postopt.ops.boxes import FusedScore
from yolo_postopt.ops.network import WEIGHT_COUNT
from yolo_postopt.ops.rescoring import FEATURES
from yolo_postopt.ops.torch import PaddedCandidates, PaddedDetections
from yolo_postopt.ops.torch.suppression import STATIC_ROUND_COUNT
from yolo_postopt.ops.validation import validate_detections
from yolo_postopt.steps.base import STEP_TYPES
from yolo_postopt.steps.refine import encode_weights, load_prior
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections

NAMES = ("a", "b", "c")
RESCORE = {
    "coefficients": dict(zip(FEATURES, np.random.default_rng(0).uniform(0.1, 0.5, len(FEATURES)), strict=True)),
    "class_coefficients": {"b": {"bias": -1}},
    "size_ranges": {"a": {"width": [-0.5, -0.3], "scale": [-0.4, 0]}, "default": {"aspect": [0, 0.2]}},
    "max_lift": 10,
}
REFINE = {
    "weights": encode_weights(load_prior(1).weights + np.random.default_rng(0).normal(0, 0.02, WEIGHT_COUNT)),
    "class_terms": {"b": [0.2] * 10, "default": [-0.1] * 10},
    "scale_range": [-0.5, -0.3],
}
TRUST = {
    "box_size": {"start": -2.5, "values": [0.1, 0.5, 1, 1, 0.7, 0.3]},
    "mean_size": {"start": -2.25, "values": [0.6, 1, 0.8, 0.2]},
    "crowding": {"start": 0, "values": np.linspace(0.2, 1, 16).tolist()},
    "classes": {"b": 0.6},
    "thresholds": {"default": 0.15, "a": 0.5},
}
RECIPES = {
    "trust": {
        "steps": [{"nms": {"iou": 0.8}}, {"refine": REFINE | {"prior": 2}}, "inter_class_nms"],
        "trust": TRUST,
        "conf": 0.15,
        "class_conf": {"a": 0.5},
        "untuned_classes": ["c"],
    },
    "image-conf": {"steps": ["nms"], "image_conf": 0.9},
    "prior": {"steps": ["soft_nms", "refine"], "conf": 0.0015},
    "refine": {"steps": [{"nms": {"iou": 0.8}}, {"refine": REFINE}], "untuned_classes": ["c"]},
    "per-class": {"steps": [{"nms": {"iou": {"default": 0.6, "b": 0.3}}}], "class_conf": {"c": 0.5}, "max_det": 20},
    "ios": {"steps": [{"nms": {"overlap": "ios", "agnostic": True}}]},
    "stock": {"steps": [{"nms": {"iou": 0.5, "stock": True}}]},
    "diou": {"steps": [{"diou_nms": {"iou": 0.5, "norm": "kept", "power": 1}}]},
    "gaussian": {"steps": [{"soft_nms": {"floor": 0.02}}], "conf": 0.01},
    "linear": {"steps": [{"soft_nms": {"decay": "linear", "iou": {"default": 0.4, "a": 0.6}}}]},
    "vote": {"steps": ["nms", {"vote": {"iou": 0.6, "score": "source_mean", "floor": 0.2}}]},
    "rescore": {"steps": [{"nms": {"iou": 0.8}}, "vote", {"rescore": RESCORE}]},
    "inter-class": {"steps": ["nms", {"inter_class_nms": {"demote": 0.5, "priority": ["c"], "groups": [["a", "c"]]}}]},
    "untuned": {"steps": [{"nms": {"iou": 0.3}}], "untuned_classes": ["b"]},
    "single-class": {"steps": ["nms"], "input": {"single_cls": True, "max_candidates": 50}},
    "chain": {
        "steps": [{"wbf": {"iou": 0.7}}, "soft_nms", "diou_nms", "vote", {"rescore": RESCORE}, "inter_class_nms"]
    },
} | {score: {"steps": [{"wbf": {"score": score, "floor": 0.02}}]} for score in get_args(FusedScore)}


def create_plan(name):
    input_config = {"imgsz": 640, "size_reference": 640} | RECIPES[name].get("input", {})
    views = [{}, {"weight": 2}, {"weight": 0}]
    return compile_plan(Recipe(**{"conf": 0.05, "views": views} | RECIPES[name] | {"input": input_config}), NAMES)


def create_candidates(counts, task="detect"):
    """Images with these numbers of boxes, from three views."""
    rng = np.random.default_rng(0)
    images = []
    for seed, count in enumerate(counts):
        boxes, scores, classes = create_clustered_boxes(seed, count)
        if task == "obb":  # with some boxes in their other form, a quarter turn away
            sides = boxes[:, 2:] - boxes[:, :2]
            angles = rng.normal(0.4, 0.5, (count, 1))
            is_turned = rng.random((count, 1)) < 0.3
            sides = np.where(is_turned, sides[:, ::-1], sides)
            angles = np.where(is_turned, angles + np.pi / 2, angles)
            boxes = np.hstack([boxes[:, :2], sides, angles])
        images.append(validate_detections(boxes, scores, classes))
    candidates = Candidates.from_detections(Detections.concatenate(images), np.full((len(counts), 2), 640, np.float32))
    count = sum(counts)
    candidates.view_count = 3
    candidates.detections = candidates.detections.replace(
        view_index=rng.integers(0, 3, count), is_top_class=rng.random(count) < 0.8, row=np.arange(count)
    )
    if task == "pose":
        candidates.detections.keypoints = rng.uniform(0, 640, (count, 2, 3)).astype(np.float32)
    return candidates


def run_padded(plan, padded):
    return run_plan(plan, PaddedCandidates(padded, np.empty((0, 2)), view_count=3).replace_detections(padded))


def assert_same_detections(actual, expected):
    assert len(expected)
    assert actual.offsets.tolist() == expected.offsets.tolist()
    assert actual.row.tolist() == expected.row.tolist()
    assert actual.classes.tolist() == expected.classes.tolist()
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
    for field in expected.fields.keys() & {"boxes", "keypoints"}:
        np.testing.assert_allclose(actual.fields[field], expected.fields[field], atol=2e-3)


def test_recipes_cover_every_step():
    assert {item.step.name for name in RECIPES for item in create_plan(name).steps} == STEP_TYPES.keys()


@pytest.mark.parametrize("task", ["detect", "obb", "pose"])
@pytest.mark.parametrize("name", RECIPES)
def test_plan_matches_numba(name, task):
    plan = create_plan(name)
    candidates = create_candidates([400, 0, 1, 90], task)
    can_be_static = not any(item.step.is_sequential for item in plan.steps)
    for is_static in {False, can_be_static}:
        actual = from_padded(run_padded(plan, to_padded(candidates.detections, is_static)))
        assert_same_detections(actual, run_plan(plan, candidates))


class PlanModule(torch.nn.Module):
    def __init__(self, plan, input_names):
        super().__init__()
        self.plan = plan
        self.input_names = input_names

    def forward(self, *fields):
        result = run_padded(self.plan, PaddedDetections(False, **dict(zip(self.input_names, fields, strict=True))))
        return result.boxes, result.scores, result.classes, result.row


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["chain", "untuned", "inter-class", "refine", "trust", "image-conf"])
def test_onnx_graph_is_not_specialized_to_its_example(name):
    import onnxruntime

    plan = create_plan(name)
    example = to_padded(create_candidates([0]).detections).fields
    buffer = io.BytesIO()
    torch.onnx.export(
        PlanModule(plan, list(example)),
        tuple(example.values()),
        buffer,
        dynamo=False,
        opset_version=13,
        input_names=list(example),
        dynamic_axes={name: {0: "batch", 1: "rows"} for name in example},
    )
    session = onnxruntime.InferenceSession(buffer.getvalue())
    candidates = create_candidates([30, 400, 0])
    fields = to_padded(candidates.detections).fields
    outputs = session.run(None, {entry.name: fields[entry.name].numpy() for entry in session.get_inputs()})
    boxes, scores, classes, rows = map(torch.tensor, outputs)
    padded = PaddedDetections(is_static=False, boxes=boxes, scores=scores, classes=classes, row=rows)
    assert_same_detections(from_padded(padded), run_plan(plan, candidates))


@pytest.mark.parametrize("count", [STATIC_ROUND_COUNT, 300])
def test_nms_resolves_chain_of_overlaps(count):
    boxes = np.array([0, 0, 10, 10]) + np.outer(np.arange(count), [2, 0, 2, 0])  # only neighbors overlap by over 0.5
    detections = validate_detections(boxes, np.linspace(0.9, 0.1, count), None)
    step = Recipe.load("nms").steps[0]

    def list_kept(is_static):
        padded = to_padded(detections, is_static)
        return from_padded(step.apply(padded, PaddedCandidates(padded, np.empty(0)), np.array([0.5]))).index.tolist()

    assert list_kept(False) == list(range(0, count, 2))
    # Beyond its rounds, a static graph keeps boxes rather than lose them.
    assert list_kept(True) == [*range(0, STATIC_ROUND_COUNT, 2), *range(STATIC_ROUND_COUNT, count)]
