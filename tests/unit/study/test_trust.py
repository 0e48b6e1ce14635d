"""What keeps a study's recipe near stock NMS on images unlike its own: `trust` and `image_conf`."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.scenes import create_capture, create_noisy_capture
from helpers.synthetic_study import TUNING_CAPTURE, run_synthetic_study

from yolo_postopt import Recipe
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.inference.plan import Mode
from yolo_postopt.objectives.support import ClassSupport
from yolo_postopt.ops.trust import compute_trust
from yolo_postopt.recipe.trust import KNOTS
from yolo_postopt.recipe.views import InputConfig
from yolo_postopt.study.estimators.base import FitContext, get_recipe_tags
from yolo_postopt.study.estimators.refine import RefineEstimator
from yolo_postopt.study.trust import estimate_trust


def create_scenes(side, counts, weak_boxes_are_objects, stray_side=None):
    """Each image has one of `counts` confident boxes, and as many that score 0.4."""
    rng = np.random.default_rng(0)
    images = []
    for count in counts:
        corners = np.array([divmod(index, 6) for index in range(2 * count)]) * 100.0
        boxes = np.hstack([corners, corners + side * rng.uniform(0.8, 1.2, (2 * count, 1))])
        scores = np.repeat([0.85, 0.4], count) + rng.uniform(-0.05, 0.05, 2 * count)
        labels = boxes if weak_boxes_are_objects else boxes[:count]
        if stray_side and not images:
            labels = np.vstack([labels, [600, 600, 600 + stray_side, 600 + stray_side]])
        images.append((boxes, scores, np.zeros(len(boxes), int), labels, np.zeros(len(labels), int)))
    return create_capture(images, ("a",))


def compute_recall(recipe, capture):
    return Replay(capture).evaluate(recipe).thresholded_matches.is_true_positive.sum() / len(capture.ground_truth)


def estimate_capture_trust(capture):
    return estimate_trust(capture, ClassSupport.from_capture(capture), InputConfig())


@pytest.mark.parametrize("methods", [None, "nms"])
@pytest.mark.parametrize("stray_side", [None, 15])
def test_study_drops_weak_boxes_only_in_images_like_its_own(methods, stray_side):
    tuning = create_scenes(70, [1, 2, 3] * 60, False, stray_side)
    outcome = run_synthetic_study(tuning, trials=3, methods=methods)
    assert outcome.results.tuned.precision > outcome.results.baseline.precision + 0.25
    for unlike in (create_scenes(15, [2] * 10, True), create_scenes(70, [15] * 10, True)):
        assert compute_recall(outcome.recipe, unlike) == 1
    if methods:  # the threshold alone would lose them
        assert compute_recall(outcome.recipe.replace(trust=None), unlike) == 0.5


def test_estimate_trust_grows_with_the_labels_and_ignores_a_stray_one():
    few, many, stray = (
        estimate_capture_trust(create_scenes(70, [2] * count, False, side)).box_size.sample()
        for count, side in ((10, None), (100, None), (100, 15))
    )
    assert 0 < few.max() < 0.3 and many.max() == 1
    np.testing.assert_array_equal(stray, many)


def test_images_that_are_all_alike_have_full_trust():
    boxes = [[0, 0, 50, 50], [100, 0, 150, 50]]
    capture = create_capture([(boxes, [0.9, 0.8], [0, 0], boxes, [0, 0])] * 80, ("a",))
    tables = capture.compile(Recipe(steps=[], trust=estimate_capture_trust(capture)), Mode.VAL).trust
    assert (compute_trust(capture.candidates.detections, capture.candidates, np.ones(1), tables) == 1).all()


def compute_scale_range(capture):
    context = FitContext(
        capture=capture,
        support=ClassSupport.from_capture(capture),
        baseline_detections=None,
        image_weights=np.ones(len(capture)),
    )
    return RefineEstimator(context)._scale_range


def test_scale_range_ignores_isolated_labels():
    capture = create_scenes(30, [1, 2, 3] * 20, False)
    boxes = capture.ground_truth.boxes.copy()
    boxes[:3, 2:] = boxes[:3, :2] + [[90], [110], [200]]
    with_outliers = replace(capture, ground_truth=capture.ground_truth.replace(boxes=boxes))
    assert compute_scale_range(with_outliers) == pytest.approx(compute_scale_range(capture), abs=0.02)


def test_compute_trust_matches_reference_implementation():
    capture = create_noisy_capture(3, 60)
    trust = estimate_capture_trust(capture)
    raw = capture.candidates.detections
    tables = capture.compile(Recipe(steps=[], trust=trust), Mode.VAL).trust
    sizes = np.log(np.sqrt((raw.boxes[:, 2:] - raw.boxes[:, :2]).prod(axis=1)) / 640)
    images = raw.get_image_indices()
    mass = np.bincount(images, raw.scores**2)[images]
    coordinates = sizes, np.bincount(images, raw.scores**2 * sizes)[images] / mass, np.log(mass + 0.01) / 2
    curves = trust.box_size, trust.mean_size, trust.crowding
    values = [np.interp(axis, KNOTS, curve.sample()) for axis, curve in zip(coordinates, curves, strict=True)]
    expected = np.min([*values, [trust.classes.get(capture.names[item], 1) for item in raw.classes]], axis=0)
    assert expected.std() > 0.1
    np.testing.assert_allclose(compute_trust(raw, capture.candidates, np.ones(1), tables), expected, atol=1e-4)


def test_saved_recipe_reports_the_boxes_that_the_study_counted():
    recipe = run_synthetic_study(create_noisy_capture(0, 50), trials=3).recipe
    unsolved = recipe.replace(trust=recipe.trust.model_copy(update={"thresholds": {}}))
    replay = Replay(TUNING_CAPTURE)
    expected = np.bincount(replay.evaluate(unsolved).thresholded_matches.images, minlength=len(TUNING_CAPTURE))
    assert np.diff(replay.run(TUNING_CAPTURE.compile(recipe, Mode.PREDICT)).offsets).tolist() == expected.tolist()
    assert len(replay.evaluate(recipe.replace(trust=None)).thresholded_matches) != expected.sum()


def test_edited_threshold_applies_to_boxes_without_trust():
    recipe = run_synthetic_study(create_scenes(70, [1, 2, 3] * 30, False), trials=3, methods="nms").recipe
    assert compute_recall(recipe.replace(conf=0.99), create_scenes(15, [2] * 10, True)) == 0


@pytest.mark.parametrize(
    ("options", "image_conf", "has_trust"),
    [
        ({}, 0.25, True),
        ({"objective": "count"}, 0.25, True),
        ({"image_conf": 0}, None, True),
        ({"objective": "cost", "false_alarm_cost": 3}, 0.25, False),
        ({"objective": "cost", "miss_cost": 3}, None, False),
        ({"objective": "fbeta", "beta": 2}, None, False),
        ({"objective": "precision", "min_recall": 0.6}, None, False),
    ],
)
def test_study_sets_image_conf_unless_asked_for_recall_and_then_warns_of_alarms(options, image_conf, has_trust):
    outcome = run_synthetic_study(trials=3, **options)
    assert (outcome.recipe.image_conf, outcome.recipe.trust is not None) == (image_conf, has_trust)
    assert ("can raise an alarm on empty images" in outcome.results.conclusion.text) == (image_conf is None)


def test_study_of_underconfident_model_suggests_image_conf_zero():
    detections = TUNING_CAPTURE.candidates.detections
    candidates = TUNING_CAPTURE.candidates.replace_detections(detections.replace(scores=detections.scores / 5))
    default, unlimited = (
        run_synthetic_study(replace(TUNING_CAPTURE, candidates=candidates), trials=3, image_conf=value).results
        for value in (None, 0)
    )
    assert default.tuned.recall == default.baseline.recall == 0
    assert default.sweep.metrics.f1 > 0.4
    assert "image_conf=0" in default.conclusion.trade_offs
    assert unlimited.tuned.f1 > 0.5


def test_copies_change_neither_the_recipe_nor_the_interval():
    original = create_noisy_capture(0, 30)
    images = np.arange(30).repeat(6)
    first, second = (
        run_synthetic_study(capture, trials=3)
        for capture in (original, replace(original.select_images(images), groups=images))
    )
    assert get_recipe_tags(first.recipe).defers_fit
    assert second.recipe.replace(origin=None) == first.recipe.replace(origin=None)
    assert second.results.expected_gain == first.results.expected_gain
