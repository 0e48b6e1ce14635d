"""A tracker's rescaling of scores is invisible outside the tracker."""

import numpy as np
import pytest
from helpers.agreement import assert_same_results, list_images
from helpers.releases import IS_LEGACY, RUNS_STREAMS_IN_TURN
from ultralytics import YOLO
from ultralytics.engine.results import Boxes
from ultralytics.trackers.track import TRACKER_MAP
from ultralytics.utils import DEFAULT_CFG, YAML, IterableSimpleNamespace
from ultralytics.utils.checks import check_yaml

import yolo_postopt
from yolo_postopt import PostoptError
from yolo_postopt.integrations.ultralytics.modes.trackers import TrackerScoreScale

TRACKER_FILES = sorted({DEFAULT_CFG.tracker, "bytetrack.yaml", "tracktrack.yaml"})


@pytest.mark.parametrize("name", TRACKER_FILES)
def test_track_that_changes_class_reports_the_score_of_its_box(name):
    config = IterableSimpleNamespace(**YAML.load(check_yaml(name)))
    tracker = TRACKER_MAP[config.tracker_type](args=config)
    scale = TrackerScoreScale.from_config(np.array([0.8, 0.2], np.float32), config)
    image = np.random.default_rng(0).integers(0, 255, (200, 200, 3), np.uint8)
    with scale.wrap_trackers([tracker]):
        for score, class_id in [*[(0.95, 0)] * 5, (0.3, 1)]:
            boxes = Boxes(np.array([[50, 50, 120, 120, score, class_id]], np.float32), image.shape[:2])
            tracks = tracker.update(boxes, image)
    assert tracks[:, -3].tolist() == [np.float32(0.3)]
    assert "update" not in vars(tracker)


@pytest.mark.parametrize("name", TRACKER_FILES)
def test_callbacks_and_results_have_the_scores_of_the_recipe(weights, video, tuned, name):
    model, observed_scores = YOLO(weights), []
    model.add_callback("on_predict_postprocess_end", lambda p: observed_scores.append(p.results[0].boxes.conf.tolist()))
    results = model.track(video, postprocess=tuned, tracker=name)
    assert len(results[-1])
    predicted = YOLO(weights).predict(video, postprocess=tuned, conf=0.001)
    for scores, result, expected in zip(observed_scores, results, predicted, strict=True):
        assert {*scores, *result.boxes.conf.tolist()} <= set(expected.boxes.conf.tolist())


# TrackTrack starts no track on top of a better box, so it reports fewer boxes than predict with stock NMS too.
@pytest.mark.parametrize("name", [name for name in TRACKER_FILES if name != "tracktrack.yaml"])
@pytest.mark.parametrize("conf", [0.04, 0.8])
def test_track_on_image_files_reports_the_boxes_of_predict(weights, data, tuned, conf, name):
    files, recipe = list_images(data, count=5), tuned.replace(conf=conf, class_conf={})
    for file in files:
        (actual,), (expected,) = (
            YOLO(weights).track(file, postprocess=recipe, tracker=name),
            YOLO(weights)(file, postprocess=recipe),
        )
        assert sorted(actual.boxes.conf.tolist()) == sorted(expected.boxes.conf.tolist())


@pytest.mark.skipif(IS_LEGACY, reason="this release of Ultralytics blocks until the first stream ends")
@pytest.mark.parametrize("route", ["postprocess", "predictor"])
def test_tracking_streams_that_run_in_turn_are_equal(weights, video, tuned, route):
    recipe = tuned.replace(conf=0.85, class_conf={})
    model, arguments = YOLO(weights), {route: recipe if route == "postprocess" else yolo_postopt.predictor(recipe)}
    expected = model.track(video, **arguments)
    streams = [model.track(video, stream=True, **arguments) for _ in range(2)]
    for actual in zip(*zip(*streams, strict=True), strict=True):
        assert_same_results(actual, expected)


@pytest.mark.skipif(not RUNS_STREAMS_IN_TURN, reason="this release of Ultralytics blocks until the first stream ends")
def test_plain_call_beside_two_started_streams_uses_no_recipe(weights, video, tuned):
    model = YOLO(weights)
    recipe = tuned.replace_input(imgsz=(96, 96), export_imgsz=None).replace(max_det=1)
    streams = []
    for _ in range(2):
        streams.append(model.track(video, stream=True, postprocess=recipe))
        frame = next(streams[-1]).orig_img
    assert_same_results(model.predict(frame), YOLO(weights).predict(frame))
    assert [max(map(len, stream)) for stream in streams] == [1, 1]


@pytest.mark.skipif(not RUNS_STREAMS_IN_TURN, reason="this release of Ultralytics blocks until the first stream ends")
def test_loop_with_one_stream_per_frame_keeps_its_tracker(weights, data, tuned):
    model = YOLO(weights)
    trackers = set()
    for file in list_images(data, count=3):
        stream = model.track(file, stream=True, persist=True, postprocess=tuned)
        next(stream)
        trackers.add(model.predictor.trackers[0])
    assert len(trackers) == 1


def test_recipe_call_leaves_plain_tracking_stream_unchanged(weights, video, tuned):
    model = YOLO(weights)
    stream = model.track(video, stream=True)
    first_results = next(stream)
    assert len(model.predict(first_results.orig_img, postprocess=tuned.replace(max_det=1))[0]) == 1
    assert_same_results([first_results, *stream], YOLO(weights).track(video))


def test_advice_on_reidentification_with_several_passes_can_be_followed(weights, video):
    config = YAML.load(check_yaml("botsort.yaml"))
    YAML.save("tracker.yaml", config | {"with_reid": True})
    model = YOLO(weights)
    with pytest.raises(PostoptError, match="with_reid: False"):
        model.track(video, postprocess="tta-wbf", tracker="tracker.yaml")
    YAML.save("tracker.yaml", config | {"with_reid": False})
    assert model.track(video, postprocess="tta-wbf", tracker="tracker.yaml")[-1].boxes.is_track
