"""The recipe's key `image_conf`."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers.scenes import create_capture
from ultralytics.engine.results import Boxes

from yolo_postopt import Recipe
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.evaluation.tracing import Trace
from yolo_postopt.inference.plan import Mode, compile_recipe
from yolo_postopt.inference.postprocessor import run_plan
from yolo_postopt.integrations.ultralytics.modes.trackers import TrackerScoreScale
from yolo_postopt.objectives.definitions import create_objective
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.diagnostics.sweeps import _sweep_recipe

BOXES = [[0, 0, 50, 50], [100, 100, 150, 150]]
RECIPE = Recipe(steps=["nms"], conf=0.1, image_conf=0.25)
CAPTURE = create_capture([(BOXES, scores, [0, 1], BOXES, [0, 1]) for scores in ([0.3, 0.2], [0.25, 0.2])])


def count_boxes(recipe, **arguments):
    plan = compile_recipe(recipe, CAPTURE.model_spec, Mode.PREDICT, **arguments)
    return np.diff(run_plan(plan, CAPTURE.candidates).offsets).tolist()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [({}, [2, 0]), ({"conf": 0.15}, [2, 2]), ({"conf": 0.28}, [1, 0]), ({"classes": (1,)}, [0, 0])],
)
def test_predict_reports_boxes_only_in_images_where_stock_does(arguments, expected):
    assert count_boxes(RECIPE, **arguments) == expected


def test_report_slider_shows_what_conf_reports():
    confs = (0.15, 0.22, 0.28)
    recipe = RECIPE.replace(steps=[{"rescore": {"coefficients": {"bias": 1}}}])
    sweep = _sweep_recipe(recipe, Replay(CAPTURE), create_objective(TuningConfig(), CAPTURE.names), confs)
    recalls = [recall for _, recall, *_ in sweep.operating_points]
    assert recalls == [sum(count_boxes(recipe, conf=conf)) / 4 for conf in confs] == [1, 1, 0.5]


def test_replace_conf_equals_the_argument():
    assert count_boxes(RECIPE.replace_conf(0.15)) == [2, 2]


def test_withheld_boxes_count_for_map_only():
    evaluation = Replay(CAPTURE).evaluate(RECIPE)
    assert len(evaluation.all_matches) == 4
    assert evaluation.thresholded_matches.images.tolist() == [0, 0]
    assert evaluation.all_matches.select_thresholdable().images.tolist() == [0, 0]


@pytest.mark.parametrize(("weight", "expected"), [(1, 0), (2, 2)])
def test_views_are_averaged_by_weight(weight, expected):
    candidates = CAPTURE.candidates.select_images(np.array([0]))
    candidates.detections.scores[:] = (0.3, 0.18)
    candidates.detections.view_index[:] = (0, 1)
    candidates.view_count = 2
    plan = CAPTURE.compile(RECIPE.replace(views=[{"weight": weight}, {}]), Mode.PREDICT)
    assert len(run_plan(plan, candidates)) == expected


def test_tracker_receives_withheld_boxes_under_their_threshold():
    scale = TrackerScoreScale.from_config(np.array([0.1], np.float32), SimpleNamespace(new_track_thresh=0.25))
    plan = compile_recipe(RECIPE, CAPTURE.model_spec, Mode.PREDICT, conf=tuple(scale.min_scores.tolist()))
    detections = run_plan(plan, CAPTURE.candidates)
    assert detections.is_withheld.tolist() == [False, False, True, True]
    image = np.zeros((1, 1, 3))
    received_scores = []
    tracker = SimpleNamespace(update=lambda boxes, image: received_scores.extend(boxes.conf) or [])
    scale.withheld_images = {id(image)}
    with scale.wrap_trackers([tracker]):
        tracker.update(Boxes(np.array([[0, 0, 9, 9, score, 0] for score in detections.scores[2:]]), (9, 9)), image)
    assert received_scores == pytest.approx([0.25, 0.25], abs=1e-4)
    assert max(received_scores) < 0.25


def test_trace_names_image_conf_as_the_cause_of_a_miss():
    capture = CAPTURE.select_images(np.array([1]))
    trace = Trace(capture.compile(RECIPE, Mode.INSPECT), capture.candidates, capture.names)
    miss = trace.analyze_errors(capture.ground_truth)[1][0]
    assert miss.cause == "image_conf"
    assert "no candidate of the image scores above 0.25" in miss.explanation
