"""`check_source` with a real model, on images and videos."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers.task_models import write_model_and_data
from ultralytics import YOLO

import yolo_postopt
from yolo_postopt import PostoptError, Recipe
from yolo_postopt.checking import check_source
from yolo_postopt.checks.drift.config import DRIFT
from yolo_postopt.integrations.ultralytics.data.frames import FrameSource
from yolo_postopt.report.drift import format_drift, serialize_drift

STUDY_OPTIONS = {"trials": 2, "plots": False, "pad": 0, "methods": "nms"}


@pytest.fixture(scope="module")
def recipe(weights, data, tmp_path_factory):
    return yolo_postopt.tune(weights, data, project=tmp_path_factory.mktemp("study"), **STUDY_OPTIONS).recipe


@pytest.fixture(scope="module")
def directory(data):
    return Path(data).parent / "images/test"


@pytest.fixture(scope="module")
def images(directory):
    return [cv2.imread(str(file)) for file in sorted(directory.iterdir())]


def run_check(model, recipe, source, **arguments):
    return check_source(source, model=model, recipe=recipe, arguments=arguments)


def write_images(images):
    Path("new [1]").mkdir()
    for index, image in enumerate(images):
        cv2.imwrite(f"new [1]/{index}.png", image)
    return "new [1]"


def write_video(frames):
    writer = cv2.VideoWriter("line.avi", cv2.VideoWriter_fourcc(*"MJPG"), 10, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame)
    writer.release()
    return "line.avi"


def assert_equals_reference_statistics(result):
    assert result.passed
    assert {"boxes_per_image", "score", "box_size", "sharpness"} <= {row.metric for row in result.statistics}
    expected = [row.reference for row in result.statistics]
    assert [row.value for row in result.statistics] == pytest.approx(expected, rel=2e-3, abs=2e-4)


def test_tuning_images_reproduce_reference_statistics(weights, recipe, directory):
    assert_equals_reference_statistics(run_check(weights, recipe, directory.with_name("val")))


def test_tuning_images_reproduce_reference_statistics_for_oriented_boxes_and_views(registered, tmp_path):
    weights, data = write_model_and_data("obb", tmp_path, 10)
    recipe = yolo_postopt.tune(weights, data, passes=2, classes=[0, 2], **STUDY_OPTIONS).recipe
    assert_equals_reference_statistics(run_check(weights, recipe, "images/val", classes=[0, 2]))


def test_new_images_pass_with_the_boxes_of_predict(weights, recipe, directory):
    model = YOLO(weights)
    result = run_check(model, recipe, f"{directory}/*.png")
    assert not list(Path().iterdir())
    assert (result.passed, result.failures, result.to_dict()["images"]) == (True, [], 24)
    counts = [len(item.boxes) for item in model.predict(directory, postprocess=recipe, verbose=False)]
    assert result.statistics[0].value == pytest.approx(np.mean(counts), abs=1e-4)


@pytest.mark.parametrize(
    ("change", "failure"),
    [
        (lambda image: image // 3, "brightness fell from"),
        (lambda image: cv2.GaussianBlur(image, (0, 0), 2), "sharpness fell from"),
        (lambda image: cv2.resize(image[48:144, 48:144], image.shape[:2]), "box_size rose from"),
        (np.zeros_like, "empty_fraction rose from 0 on the tuning images to 1."),
    ],
)
def test_changed_images_fail(weights, recipe, images, change, failure):
    result = run_check(weights, recipe, write_images(map(change, images)))
    assert not result.passed
    failures = serialize_drift(result)["failures"]
    assert any(text.startswith(failure) for text in failures), failures
    assert "drift" in format_drift(result)
    assert result.images_to_label[0].file in format_drift(result)


def test_failure_names_the_missing_class(weights, recipe, directory):
    results = serialize_drift(run_check(weights, recipe, directory, classes=recipe.names[:2]))
    assert any(f"boxes_per_image of class '{recipe.names[2]}' fell" in text for text in results["failures"])
    drifted_classes = {row["class"] for row in results["statistics"] if "class" in row and not row["passed"]}
    assert drifted_classes == {recipe.names[2]}


def test_consecutive_frames_count_as_their_scenes(weights, recipe, images):
    video = write_video([np.roll(image, shift, axis=1) for image in images[:4] for shift in range(10)])
    result = run_check(weights, recipe, video)
    assert (result.outcome, result.image_count) == ("undecided", 40)
    assert "count as 4 independent" in serialize_drift(result)["notes"][0]
    scenes = [(image.frame - 1) // 10 for image in result.images_to_label]
    assert len(set(scenes)) == len(scenes) > 0


def test_frozen_camera_fails_and_static_scene_is_undecided(weights, recipe, images):
    frozen = run_check(weights, recipe, write_video([images[0]] * 30))
    assert "is the camera frozen?" in serialize_drift(frozen)["failures"][0]
    noise = np.random.default_rng(0).normal(0, 2, (30, *images[0].shape))
    directory = write_images((images[0] + noise).clip(0, 255).astype(np.uint8))
    assert run_check(weights, recipe, directory).outcome == "undecided"


def test_conveyor_video_counts_as_more_than_one_image(weights, recipe, images):
    belt = np.hstack(images[:6])
    side = len(images[0])
    video = write_video([belt[:, start : start + side] for start in range(0, 5 * side, side // 12)])
    note = serialize_drift(run_check(weights, recipe, video))["notes"][0]
    assert 3 <= int(note.split("count as ")[1].split()[0]) <= 15


def test_long_source_is_sampled_evenly(images):
    source = FrameSource.open(write_video(images), 8)
    assert [frame.number for frame in source.generate_frames(1)] == list(range(1, 24, 3))


def test_unreadable_file_among_others_is_noted(weights, recipe, images):
    directory = write_images(images[: DRIFT.min_images])
    Path(directory, "broken.jpg").write_text("text")
    result = run_check(weights, recipe, directory)
    assert result.image_count == DRIFT.min_images
    assert "broken.jpg' cannot be read" in serialize_drift(result)["notes"][0]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing", "does not exist"),
        ("*.tif", "matches no file"),
        ("empty", "has no image or video"),
        ("broken.jpg", "'broken.jpg' cannot be read"),
        ("broken.mp4", "'broken.mp4' cannot be read"),
        ("one.png", "at least 10 images"),
        (0, "is a camera"),
        ("rtsp://user:secret@127.0.0.1/line", "^(?!.*secret).*is a camera"),
    ],
)
def test_invalid_source_is_rejected(weights, recipe, directory, source, message):
    Path("empty").mkdir()
    Path("broken.jpg").touch()
    Path("broken.mp4").write_text("text")
    shutil.copy(directory / "0000.png", "one.png")
    with pytest.raises(PostoptError, match=message):
        run_check(weights, recipe, source)


def test_recipe_without_reference_statistics_is_rejected(weights, directory):
    with pytest.raises(PostoptError, match=r"no origin\.output"):
        run_check(weights, Recipe.load("nms"), directory)
