"""The reference statistics of a recipe's output, and the test against them."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.scenes import create_capture, create_noisy_capture
from PIL import Image, ImageFilter

from yolo_postopt import Recipe
from yolo_postopt.checks.drift.label_selection import rank_uncertain_images, select_images_to_label
from yolo_postopt.checks.drift.significance import compare_summaries
from yolo_postopt.evaluation.image_statistics import (
    StatisticKey,
    compute_image_values,
    measure_image_file,
    measure_pixels,
)
from yolo_postopt.evaluation.reference_statistics import (
    create_reference_statistics,
    read_reference_statistics,
    summarize_values,
)
from yolo_postopt.structures.detections import Detections

RECIPE = Recipe(steps=["nms"], conf=0.3)
BOXES, SCORE, EMPTY = map(StatisticKey, ("boxes_per_image", "score", "empty_fraction"))
NO_LABELS = np.zeros((0, 4)), np.zeros(0, int)


def record_statistics(capture, recipe=RECIPE):
    return create_reference_statistics(recipe, capture, (0,))


def list_drifted(recorded, new):
    return [comparison.key for comparison in compare_summaries(recorded, new) if comparison.has_drifted]


def test_reference_statistics_have_the_moments_of_the_thresholded_output():
    boxes = [[0, 0, 64, 64], [200, 200, 264, 264], [400, 400, 410, 410]]
    capture = create_capture([(boxes, [0.9, 0.5, 0.1], [0, 1, 1], *NO_LABELS), (boxes[:1], [0.2], [0], *NO_LABELS)])
    recorded = record_statistics(capture)
    assert recorded.overall == {
        "boxes_per_image": (1, 1, 2),
        "empty_fraction": (0.5, 0.5, 2),
        "score": (0.7, 0, 1),
        "box_size": (round(np.log(0.1), 4), 0, 1),
    }
    assert recorded.classes["b"] == {"boxes_per_image": (0.5, 0.5, 2), "score": (0.5, 0, 1)}
    assert recorded.classes["c"] == {"boxes_per_image": (0, 0, 2)}


def test_reference_statistics_are_bounded_and_survive_saving():
    names = ["no", "default", "7", "7", *map("class {}".format, range(4996))]
    recorded = record_statistics(create_noisy_capture(0, classes=(0, 1, 2, 3, 4999), names=names))
    RECIPE.replace(origin={"output": recorded}).save("recipe.yaml")
    loaded = Recipe.load("recipe.yaml")
    assert loaded.origin.output == recorded
    assert len(loaded.to_yaml()) < 5000
    assert {key.class_id for key in read_reference_statistics(recorded, names)} >= {0, 1, 2, 3, 4999}


def test_reference_statistics_cover_selected_classes_only():
    capture = create_noisy_capture(0)
    assert list(record_statistics(replace(capture, classes=(0, 2))).classes) == ["a", "c"]
    assert not record_statistics(capture, RECIPE.replace_input(single_cls=True)).classes


def test_reference_statistics_without_any_box_have_counts_only():
    recorded = record_statistics(create_noisy_capture(0, 5), RECIPE.replace(conf=1))
    assert recorded.overall == {"boxes_per_image": (0, 0, 5), "empty_fraction": (1, 0, 5)}


def test_reference_statistics_of_a_large_capture_use_a_deterministic_sample():
    capture = create_noisy_capture(0).select_images(np.arange(2500) % 40)
    assert record_statistics(capture).images == 2000
    assert record_statistics(capture) == record_statistics(capture)


def test_related_images_count_once():
    groups = np.arange(12).repeat(20)
    assert summarize_values({BOXES: groups + 1.0}, groups)[BOXES][2] == 12
    assert summarize_values({BOXES: groups * 0.0}, groups)[BOXES][2] == 24


def test_autocorrelation_of_a_sequence_reduces_its_count():
    values = {BOXES: np.random.default_rng(0).poisson(5, 50).repeat(20) + 1.0}
    groups = np.arange(1000)
    assert summarize_values(values, groups)[BOXES][2] == 1000
    assert 25 <= summarize_values(values, groups, is_sequence=True)[BOXES][2] <= 75


def test_false_alarms_stay_within_the_budget_for_skewed_counts():
    rng = np.random.default_rng(0)

    def draw_summary(image_count):
        counts = rng.negative_binomial(0.3, 0.3 / (0.3 + np.geomspace(0.02, 3, 10)), (image_count, 10)).astype(float)
        values = {StatisticKey("boxes_per_image", class_id): column for class_id, column in enumerate(counts.T)}
        values |= {BOXES: counts.sum(1), EMPTY: 1.0 * ~counts.any(1), SCORE: rng.beta(5, 3, image_count)}
        return summarize_values(values, np.arange(image_count))

    assert np.mean([bool(list_drifted(draw_summary(count), draw_summary(100))) for count in (30, 400) * 150]) < 0.025


@pytest.mark.parametrize(
    ("recorded", "new", "has_drifted"),
    [
        ((4, 3, 300), (2.5, 3, 100), True),
        ((4, 3, 300), (2.5, 3, 15), False),  # the noise of the new images
        ((4, 3, 15), (2.5, 3, 10_000), False),  # the noise of the tuning images
        ((4, 1, 2000), (3.7, 1, 10_000), False),  # certain, but within the tolerance
        ((0, 0, 100), (0, 0, 100), False),
        ((6, 0, 100), (5, 0, 100), True),
    ],
)
def test_drift_needs_evidence_and_magnitude(recorded, new, has_drifted):
    assert list_drifted({BOXES: recorded}, {BOXES: new}) == ([BOXES] if has_drifted else [])


def test_missing_class_is_the_only_class_that_drifts():
    names = ("a", "b", "c")
    captures = create_noisy_capture(0, 100), create_noisy_capture(1, 100)
    candidates = captures[1].candidates
    reduced = replace(captures[1], candidates=candidates.filter(candidates.detections.classes != 1))
    recorded, unchanged, changed = (
        read_reference_statistics(record_statistics(item), names) for item in (*captures, reduced)
    )
    assert not list_drifted(recorded, unchanged)
    assert {key.class_id for key in list_drifted(recorded, changed)} - {None} == {1}


def test_box_size_of_oriented_boxes_ignores_the_center():
    boxes = np.array([[500, 500, 40, 10, 1]], np.float32)
    detections = Detections(np.array([0, 1]), boxes=boxes, scores=np.ones(1), classes=np.zeros(1, int))
    values = compute_image_values(
        detections, image_sizes=np.array([[1000, 600]]), pixel_values=np.zeros((1, 3)), class_ids=[]
    )
    assert np.exp(values[StatisticKey("box_size")]) == pytest.approx([0.02])


def test_pixel_metrics_separate_exposure_from_blur():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 128), np.uint8))
    original = measure_pixels(image, 128)
    dimmed = measure_pixels(image.point(lambda level: level // 2), 128)
    assert np.exp(dimmed - original) == pytest.approx([0.5, 0.5, 1], abs=0.02)
    brightness, _, sharpness = np.exp(measure_pixels(image.filter(ImageFilter.GaussianBlur(1)), 128) - original)
    assert brightness == pytest.approx(1, abs=0.01)
    assert sharpness < 0.5
    assert np.isfinite(measure_pixels(Image.new("L", (1, 900)), 128)).all()


def test_pixel_metrics_are_absent_for_missing_and_16_bit_files():
    Image.fromarray(np.full((32, 32), 1000, np.uint16)).save("deep.png")
    assert np.isnan([measure_image_file(file, 32) for file in ("deep.png", "missing.png")]).all()


def test_uncertain_images_are_ranked_by_each_class_threshold():
    scores = np.array([0.95, 0.25, 0.59, 0.25])
    classes = np.array([0, 0, 1, 1])
    detections = Detections(np.arange(5), boxes=np.zeros((4, 4)), scores=scores, classes=classes)
    assert [image for image, _ in rank_uncertain_images(detections, np.array([0.3, 0.6]))] == [2, 1]


def test_images_to_label_are_neither_related_nor_neighboring_frames():
    def select_images(groups, is_frame):
        ranking = ((image, "reason") for image in range(400))
        return list(select_images_to_label([ranking], groups, np.full(400, is_frame)))

    assert select_images(np.arange(400), False) == list(range(20))
    assert select_images(np.arange(400) // 100, False) == [0, 100, 200, 300]
    assert select_images(np.arange(400), True) == list(range(0, 120, 6))
