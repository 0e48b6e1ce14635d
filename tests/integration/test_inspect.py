"""`inspect`, and the tracing of false negatives."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers.inputs import SPECIAL_FILE_PREFIX, SPECIAL_NAMES, copy_with_special_names, create_detections
from PIL import Image
from ultralytics import YOLO

from yolo_postopt import PostoptError, Recipe
from yolo_postopt.evaluation.tracing import Trace
from yolo_postopt.inference.plan import Mode, compile_recipe
from yolo_postopt.inspecting import inspect
from yolo_postopt.report.overlays import compute_corners
from yolo_postopt.sources.label_files import read_label_file
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.model_spec import ModelSpec

LEFT, RIGHT, DISTANT = [0, 0, 100, 100], [25, 0, 125, 100], [300, 0, 400, 100]  # the first two overlap by 0.6


def trace_false_negatives(recipe, detections, labels):
    candidates = Candidates.from_detections(create_detections(*detections), np.array([[500, 500]], np.float32))
    plan = compile_recipe(Recipe(**recipe), ModelSpec(("a", "b")), Mode.INSPECT)
    return Trace(plan, candidates, ("a", "b")).analyze_errors(create_detections(*labels))[1]


def read_misses_csv(directory):
    with (directory / "misses.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("steps", "right_class", "cause", "verb"),
    [
        ([{"nms": {"iou": 0.5}}], 0, "nms", "removed"),
        ([{"diou_nms": {"iou": 0.5}}, "vote"], 0, "diou_nms", "removed"),
        ([{"wbf": {"iou": 0.5}}], 0, "wbf", "removed"),
        ([{"soft_nms": {"sigma": 0.2}}, "nms"], 0, "soft_nms", "lowered"),
        (["nms", {"inter_class_nms": {"iou": 0.5}}], 1, "inter_class_nms", "removed"),
    ],
)
def test_trace_names_step_and_suppressor(steps, right_class, cause, verb):
    unrelated_box = [90, 60, 190, 160]  # has the highest score and overlaps RIGHT, but suppresses nothing
    detections = [unrelated_box, LEFT, RIGHT], [0.95, 0.9, 0.8], [0, 0, right_class]
    (false_negative,) = trace_false_negatives({"steps": steps}, detections, ([LEFT, RIGHT], [1, 1], [0, right_class]))
    assert (
        false_negative.cause,
        false_negative.candidate.boxes.tolist(),
        false_negative.suppressor.boxes.tolist(),
    ) == (cause, [RIGHT], [LEFT])
    assert false_negative.explanation.startswith(f"{cause} {verb}")
    assert "suppressed by a 0.900 at [0, 0, 100, 100] (IoU 0.60)" in false_negative.explanation


@pytest.mark.parametrize(
    ("recipe", "distant_detection", "cause", "expected_text"),
    [
        ({"class_conf": {"a": 0.6}}, (DISTANT, 0.5, 0), "threshold", "not above the threshold 0.600"),
        ({"max_det": 1}, (DISTANT, 0.5, 0), "max_det", "max_det removed"),
        ({}, (DISTANT, 0.5, 1), "never proposed", "except as b 0.500"),
        ({}, ([350, 0, 450, 100], 0.5, 0), "never proposed", "has IoU 0.33"),
    ],
)
def test_trace_names_cause_without_suppressor(recipe, distant_detection, cause, expected_text):
    detections = zip((LEFT, 0.9, 0), distant_detection, strict=True)
    (false_negative,) = trace_false_negatives(
        {"steps": ["nms"], **recipe}, detections, ([LEFT, DISTANT], [1, 1], [0, 0])
    )
    assert (false_negative.cause, false_negative.suppressor) == (cause, None)
    assert expected_text in false_negative.explanation


def test_trace_reports_matching_when_one_box_overlaps_two_labels():
    (false_negative,) = trace_false_negatives({"steps": ["nms"]}, ([LEFT], [0.9], [0]), ([LEFT, RIGHT], [1, 1], [0, 0]))
    assert false_negative.cause == "matching"


@pytest.mark.parametrize(
    ("task", "line"),
    [
        ("detect", "1 0.3 0.4 0.4 0.4"),
        ("pose", "1 0.3 0.4 0.4 0.4 0.2 0.2 2"),
        ("segment", "1 0.1 0.2 0.5 0.2 0.3 0.6"),
        ("obb", "1 0.1 0.2 0.5 0.2 0.5 0.6 0.1 0.6"),
    ],
)
def test_read_label_file_parses_each_task(task, line):
    Path("a.txt").write_text(line + "\n\n")
    labels = read_label_file(Path("a.txt"), np.array([200, 100]), task, 2)
    corners = compute_corners(labels.boxes[0])
    assert [*corners.min(axis=0), *corners.max(axis=0)] == pytest.approx([20, 20, 100, 60], abs=1e-3)
    assert (labels.classes.tolist(), labels.is_rotated) == ([1], task == "obb")


def test_inspect_false_negatives_match_val_recall(weights, data):
    recipe = Recipe(input={"imgsz": 192, "pad": 16}, steps=[{"nms": {"iou": 0.3}}, "vote"], conf=0.4)
    recipe = recipe.replace(input=recipe.input_config.model_copy(update={"multi_label": True}))
    directory = inspect(weights, Path(data).parent / "images/test", recipe)
    label_count = sum(len(file.read_text().splitlines()) for file in Path(data).parent.glob("labels/test/*.txt"))
    recall = YOLO(weights).val(data=data, split="test", postprocess=recipe, plots=False).at_thresholds["recall"]
    rows = read_misses_csv(directory)
    assert len(rows) == pytest.approx(label_count * (1 - recall), abs=1)
    assert {"nms", "threshold"} <= {row["cause"] for row in rows}
    assert all(row["suppressor"] for row in rows if row["cause"] == "nms")
    assert len(list(directory.glob("*-steps.jpg"))) == 24


def test_inspect_command_without_labels_matches_predict(weights, data, command):
    image = shutil.copy(Path(data).parent / "images/val/0000.png", "tray.png")
    process = command(
        "yolo-postopt", "inspect", f"model={weights}", f"source={image}", "postprocess=soft-nms", "conf=0.3"
    )
    (predicted,) = YOLO(weights).predict(image, postprocess="soft-nms", conf=0.3)
    assert process.returncode == 0, process.stdout
    assert f"threshold {len(predicted)}\n" in process.stdout
    (image_path,) = Path("runs/postopt/inspect").iterdir()
    width, height = Image.open(image_path).size
    assert width > 2.5 * height  # candidates, the step and the threshold


def test_inspect_handles_image_without_candidates(weights):
    Image.new("L", (300, 40)).save("black.png")
    Path("black.txt").write_text("0 0.5 0.5 0.1 0.5\n")
    recipe = Recipe(input={"floor": 0.9}, views=[{}, {"flip": "lr"}], steps=["wbf"])
    assert [row["cause"] for row in read_misses_csv(inspect(weights, "black.png", recipe, "black.txt"))] == [
        "never proposed"
    ]


def test_inspect_escapes_special_names(weights, data, tmp_path):
    model, special_data = copy_with_special_names(weights, data, tmp_path)
    directory = inspect(model, special_data.parent / f"images/val/{SPECIAL_FILE_PREFIX}0000.png", conf=0.99)
    rows = read_misses_csv(directory)
    assert {row["class"] for row in rows} == {SPECIAL_NAMES[0], "'=1+1", SPECIAL_NAMES[2]}
    assert {row["image"] for row in rows} == {f"'{SPECIAL_FILE_PREFIX}0000.png"}
    assert (directory / f"{SPECIAL_FILE_PREFIX}0000-steps.jpg").is_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": "missing.png"}, "does not exist"),
        ({"source": "bad.txt"}, "neither an image nor"),
        ({"source": "empty.png"}, "cannot be read as an image"),
        ({"postprocess": "softnm"}, "Did you mean 'soft-nms'"),
        ({"labels": "missing"}, "must be a directory"),
        ({"labels": "bad.txt"}, "line 1: expected a class id"),
        ({"conf": 25}, "percentage"),
        ({"imgz": 64}, "Did you mean 'imgsz'"),
        ({"imgsz": 64, "postprocess": Recipe(input={"imgsz": 192}, steps=["nms"])}, "requires imgsz=192"),
    ],
)
def test_inspect_rejects_invalid_input(weights, data, arguments, message):
    Path("bad.txt").write_text("melon 1 2\n")
    Path("empty.png").touch()
    with pytest.raises(PostoptError, match=message):
        inspect(**{"model": weights, "source": Path(data).parent / "images/val/0000.png", **arguments})
    assert not list(Path().glob("runs/postopt/*"))
