"""Studies of a real model: class selection, constraints, and data that does not match."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers.agreement import QUIET, assert_same_results, list_images
from ultralytics import YOLO

import yolo_postopt
from yolo_postopt import PostoptError, Recipe, compare

FAST_OPTIONS = {"trials": 8, "plots": False, "pad": 0}


def test_classes_argument_matches_predict_and_leaves_other_classes_untuned(weights, data):
    study = yolo_postopt.tune(weights, data, classes="apple", **FAST_OPTIONS)
    model = YOLO(weights)
    files = list_images(data)
    assert study.recipe.untuned_classes == ("melon", "pumpkin")
    assert "classes='[2]'" in study.results["command"]
    for key, recipe in (("baseline", None), ("tuned", study.recipe)):
        metrics = study.results[key]
        box_count = sum(map(len, model.predict(files, classes=[2], postprocess=recipe, verbose=False)))
        assert box_count == metrics["false_alarms"] + study.results["labels"] - metrics["misses"]
    rows = compare(weights, data, ["nms", study.recipe], classes=2)
    validated = model.val(data=data, classes=["apple"], postprocess=study.recipe, **QUIET)
    assert rows[0]["precision"] == study.baseline["precision"]
    assert rows[1]["precision"] == study.tuned["precision"] == validated.at_thresholds["precision"]
    # As in a tuned recipe, an anchor's other classes are candidates, but they are not reported.
    untuned_recipe = Recipe.load("auto").replace(input=study.recipe.input, untuned_classes=[0, 1, 2])
    tuned_results = model.predict(files[:8], classes=[0, 1], postprocess=study.recipe)
    untuned_results = model.predict(files[:8], classes=[0, 1], postprocess=untuned_recipe)
    assert_same_results(tuned_results, untuned_results)


def test_unmet_constraint_is_infeasible_in_tune_and_val(weights, data, run_cli, log_lines):
    arguments = [f"model={weights}", f"data={data}", "objective=precision", "min_recall=0.9999", "trials=4"]
    assert run_cli("tune", *arguments)[0] == run_cli("val", "postprocess=tune", "plots=False", *arguments)[0] == 1
    results = json.loads(Path("runs/postopt/tune/results.json").read_text())
    assert (results["verdict"], results["floor"]["met"]) == ("infeasible", False)
    assert "<h1>Do not deploy" in Path("runs/postopt/tune/report.html").read_text()
    assert "beats" not in "".join(log_lines)
    assert "Next:" not in "".join(log_lines)


@pytest.mark.parametrize("suffix", [".png", ".jpg"], ids=["byte copies", "re-encoded"])
def test_tune_leaves_copies_out_of_holdout(weights, data_copy, suffix):
    for index, file in enumerate(list_images(data_copy, count=10)):
        target = data_copy.parent / "images/test" / f"other{index}{suffix}"
        if suffix == ".png":
            shutil.copy(file, target)
        else:
            cv2.imwrite(str(target), cv2.imdecode(np.fromfile(file, np.uint8), 1))
        label_file = file.replace("images", "labels").replace("png", "txt")
        shutil.copy(label_file, data_copy.parent / f"labels/test/other{index}.txt")
    holdout = yolo_postopt.tune(weights, data_copy, holdout="test", **FAST_OPTIONS).results["holdout"]
    assert (holdout["images"], holdout["seen_images"]) == (24, 10)


def test_tune_on_training_images_is_uncertain(weights, data_copy):
    for index, file in enumerate(list_images(data_copy)):
        shutil.copy(file, data_copy.parent / f"images/train/copy{index}.png")
    results = yolo_postopt.tune(weights, data_copy, **FAST_OPTIONS).results
    assert (results["verdict"], results["training_images"]) == ("uncertain", 40)
    assert "No gain on unseen images can be estimated" in results["conclusion"]["text"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["pumpkin", "Melon", "apple"], "'pumpkin' is class 0 in the data and class 1 in the model"),
        (list("uvwxyz"), r"it has 3 classes \(melon, pumpkin, apple\), and the data has 6"),
    ],
)
def test_mismatched_class_names_are_rejected_before_capture(weights, data_copy, names, message, monkeypatch):
    monkeypatch.delattr("yolo_postopt.sources.model_split.load_or_create_capture")
    data_copy.write_text(json.dumps({"train": "images/train", "val": "images/val", "names": names}))
    for command in (yolo_postopt.tune, lambda *arguments: compare(*arguments, "nms,wbf")):
        with pytest.raises(PostoptError, match=message):
            command(weights, data_copy)


@pytest.mark.parametrize(("name", "arguments"), [("melon", {}), ("seed", {"classes": 0})])
def test_tune_evaluates_only_first_class_for_single_class_data(weights, data, data_copy, name, arguments):
    data_copy.write_text(json.dumps({"train": "images/train", "val": "images/val", "names": [name]}))
    for file in data_copy.parent.glob("labels/val/*"):
        file.write_text("".join(line for line in file.read_text().splitlines(True) if line[0] == "0"))
    study = yolo_postopt.tune(weights, data_copy, **FAST_OPTIONS, **arguments)
    assert study.baseline == pytest.approx(yolo_postopt.tune(weights, data, classes=0, **FAST_OPTIONS).baseline)
    validated = YOLO(weights).val(data=data_copy, postprocess=study.recipe, **QUIET)
    assert validated.at_thresholds["precision"] == study.tuned["precision"]


def test_tune_rejects_permuted_class_ids_under_unknown_names(weights, data_copy):
    data_copy.write_text(json.dumps({"train": "images/train", "val": "images/val", "names": ["a", "b", "c"]}))
    assert yolo_postopt.tune(weights, data_copy, **FAST_OPTIONS).baseline["map"] > 0.5
    for file in data_copy.parent.glob("labels/val/*"):
        rows = (line.partition(" ") for line in file.read_text().splitlines())
        file.write_text("".join(f"{(int(class_id) + 1) % 3}  {box}\n" for class_id, _, box in rows))
    with pytest.raises(PostoptError, match="shifted or reordered"):
        yolo_postopt.tune(weights, data_copy, **FAST_OPTIONS)


def test_tune_raises_max_det_above_largest_ground_truth_count(weights, data_copy):
    rows = (f"0 {(n % 20 + 0.5) / 20} {(n // 20 + 0.5) / 20} 0.04 0.04\n" for n in range(320))
    (data_copy.parent / "labels/val/0000.txt").write_text("".join(rows))
    model = YOLO(weights)
    model.train(
        data=data_copy,
        epochs=1,
        imgsz=64,
        lr0=1e-9,
        optimizer="SGD",
        warmup_epochs=0,
        postprocess="tune",
        **FAST_OPTIONS,
    )
    assert Recipe.load(model.trainer.save_dir / "postopt/recipe.yaml").max_det == 640
