"""COCO-format files, against pycocotools."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers.agreement import QUIET, list_images
from helpers.scenes import create_noisy_capture
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from ultralytics import YOLO

from yolo_postopt import PostoptError, Recipe, apply, tune
from yolo_postopt.evaluation.metrics.average_precision import compute_map
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.sources.coco_files import CocoFiles
from yolo_postopt.structures.class_map import MAX_CLASS_NAMES

FAST_OPTIONS = {"trials": 3, "plots": False, "mlflow": False}
CATEGORY_IDS = (90, 1, 5)


def write_files(annotations, results, image_ids, category_ids=CATEGORY_IDS, side=640):
    annotations = [
        {"iscrowd": 0, **row, "id": index, "area": row["bbox"][2] * row["bbox"][3]}
        for index, row in enumerate(annotations, 1)
    ]
    images = [{"id": value, "width": side, "height": side} for value in image_ids]
    categories = [{"id": value, "name": f"class {value}"} for value in category_ids]
    Path("labels.json").write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    Path("a.json").write_text(json.dumps(results), encoding="utf-8-sig")


def test_results_whose_names_match_several_images_are_rejected():
    names = [f"camera{camera}/000{index}.jpg" for camera in range(2) for index in (1, 2, 3)]
    rows = [{"image_id": image_id, "category_id": 1, "bbox": [image_id, 9, 9, 9]} for image_id in range(1, 7)]

    def write_results(get_image_id):
        results = [
            row | {"score": 0.9, "file_name": Path(name).name, "image_id": get_image_id(row, Path(name))}
            for row, name in zip(rows, names, strict=True)
        ]
        write_files(rows, results, range(1, 7))
        labels = json.loads(Path("labels.json").read_text())
        labels["images"] = [image | {"file_name": name} for image, name in zip(labels["images"], names, strict=True)]
        Path("labels.json").write_text(json.dumps(labels))

    write_results(lambda row, path: int(path.stem))
    with pytest.raises(PostoptError, match=r"file_name '0001\.jpg' matches 2 images"):
        apply("a.json", "nms", "labels.json")
    write_results(lambda row, path: row["image_id"])
    assert (
        np.diff(CocoFiles.read([Path("a.json")], Path("labels.json")).capture.candidates.detections.offsets).tolist()
        == [1] * 6
    )


def test_labels_with_reversed_box_and_unsized_background_image_equal_clean_ones():
    row = {"image_id": 1, "category_id": 1, "bbox": [10, 20, 30, 40]}
    write_files([row], [row | {"score": 0.9}], [1, 2])
    expected = CocoFiles.read([Path("a.json")], Path("labels.json")).capture
    labels = json.loads(Path("labels.json").read_text())
    labels["annotations"][0]["bbox"] = [40, 60, -30, -40]
    labels["images"][1] |= {"width": None, "height": None}
    Path("labels.json").write_text(json.dumps(labels))
    actual = CocoFiles.read([Path("a.json")], Path("labels.json")).capture
    assert actual.ground_truth.boxes.tolist() == expected.ground_truth.boxes.tolist()
    assert actual.candidates.image_sizes.tolist() == expected.candidates.image_sizes.tolist()


def convert_to_rows(detections, image_id=int):
    xywh = np.hstack([detections.boxes[:, :2], detections.boxes[:, 2:] - detections.boxes[:, :2]])
    columns = (
        column.tolist() for column in (detections.get_image_indices(), detections.classes, xywh, detections.scores)
    )
    return [
        {"image_id": image_id(image), "category_id": CATEGORY_IDS[class_id], "bbox": box, "score": score}
        for image, class_id, box, score in zip(*columns, strict=True)
    ]


def write_noisy_files(convert_row=lambda row: row, image_id=int):
    capture = create_noisy_capture(6, 60)
    annotations = [
        row | {"iscrowd": int(index % 5 == 0)}
        for index, row in enumerate(convert_to_rows(capture.ground_truth, image_id))
    ]
    results = [convert_row(row) for row in convert_to_rows(capture.candidates.detections, image_id)]
    write_files(annotations, results, list(map(image_id, range(60))))
    return results


def compute_pycocotools_map(path):
    ground_truth = COCO("labels.json")
    ground_truth.dataset["info"] = {}
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(json.loads(Path(path).read_bytes())), "bbox")
    evaluation.params.areaRng, evaluation.params.areaRngLbl = evaluation.params.areaRng[:1], ["all"]
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return evaluation.stats[:2]


@settings(max_examples=80)
@given(
    seed=st.integers(0, 2**32),
    max_annotation_count=st.sampled_from([3, 12, 130]),
    unit=st.sampled_from([1, 0.1, 7.3]),
    score_levels=st.sampled_from([[0.5], [0, 0.0005, 0.3, 1], [0.7, 0.7 + 1e-10, 0.7 - 1e-10], np.linspace(0, 1, 999)]),
    image_id=st.sampled_from([int, str]),
)
def test_mean_average_precision_matches_pycocotools(seed, max_annotation_count, unit, score_levels, image_id):
    """Coordinates lie on a coarse grid, so that overlaps tie and fall on thresholds, and reach beyond the image."""
    rng, annotations, results = np.random.default_rng(seed), [], []
    image_ids = list(map(image_id, rng.permutation(200)[:5].tolist()))
    for image in image_ids:
        categories = CATEGORY_IDS[: rng.integers(1, 4)]
        for _ in range(rng.integers(not annotations, max_annotation_count + 1)):
            box = np.array([*rng.integers(-5, 40, 2), *rng.choice([4, 5, 10, 20], 2)])
            row = {"image_id": image, "category_id": int(rng.choice(categories))}
            annotations.append(
                row | {"bbox": (box * unit).tolist(), "iscrowd": int(bool(annotations) and rng.random() < 0.1)}
            )
            for _ in range(rng.integers(1, 4)):
                moved = (box + rng.choice([-1, 0, 0, 0, 1], 4)) * unit
                results.append(row | {"bbox": moved.tolist(), "score": float(rng.choice(score_levels))})
    write_files(rng.permutation(annotations).tolist(), rng.permutation(results).tolist(), image_ids, side=40 * unit)
    capture = CocoFiles.read([Path("a.json")], Path("labels.json")).capture
    actual = compute_map(Replay(capture).match(Recipe(steps=())), ResamplingWeights.from_capture(capture))
    assert [actual["map"][0], actual["map50"][0]] == pytest.approx(compute_pycocotools_map("a.json"), abs=1e-6)


@pytest.mark.parametrize("match_iou", [0.1, 0.3, 0.75])
def test_match_iou_matches_pycocotools(match_iou):
    results = write_noisy_files(
        lambda row: row | {"bbox": [*row["bbox"][:2], row["bbox"][2] * row["score"] ** 0.5, row["bbox"][3]]}
    )
    ground_truth = COCO("labels.json")
    ground_truth.dataset["info"] = {}
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    evaluation.params.areaRng, evaluation.params.iouThrs = evaluation.params.areaRng[:1], np.array([match_iou])
    evaluation.evaluate()
    is_matched, is_ignored = (
        np.concatenate([image[key][0] > 0 for image in evaluation.evalImgs if image])
        for key in ("dtMatches", "dtIgnore")
    )
    capture = CocoFiles.read([Path("a.json")], Path("labels.json")).capture.replace_match_iou(match_iou)
    matches = Replay(capture).match(Recipe(steps=()))
    assert matches.is_true_positive.sum() == (is_matched & ~is_ignored).sum()
    assert matches.is_ignored.sum() == is_ignored.sum() > 0


@pytest.mark.parametrize(("predictions", "image_id"), [("a.json", str), ("a.json,b.json", int)])
def test_tune_and_apply_match_pycocotools(predictions, image_id):
    rng, results = np.random.default_rng(0), write_noisy_files(image_id=image_id)
    Path("b.json").write_text(
        json.dumps([row | {"bbox": (row["bbox"] + rng.normal(0, 3, 4)).tolist()} for row in results])
    )
    study = tune(predictions=predictions, labels="labels.json", trials=15, mlflow=False)
    assert (study.results["formula"], study.verdict) == ("pycocotools", "gain")
    assert study.baseline["map"] == pytest.approx(compute_pycocotools_map("a.json")[0], abs=1e-6)
    output = apply(predictions, study.save_dir / "recipe.yaml", "labels.json", "new/out.json", conf=0)
    assert study.tuned["map"] == pytest.approx(compute_pycocotools_map(output)[0], abs=1e-4)
    with pytest.raises(PostoptError, match="exists already"):
        apply(predictions, study.recipe, "labels.json", "a.json")


def test_dense_results_are_limited_only_by_explicit_max_det():
    boxes = [[30 * (n % 20), 30 * (n // 20), 20, 20] for n in range(400)]
    rows = [{"image_id": image, "category_id": 1, "bbox": box, "score": 0.9} for image in range(5) for box in boxes]
    write_files(rows, rows, range(5))
    study = tune(predictions="a.json", labels="labels.json", **FAST_OPTIONS)
    assert study.baseline["recall"] == study.tuned["recall"] == 1
    assert study.baseline["map"] == pytest.approx(compute_pycocotools_map("a.json")[0], abs=1e-6)
    assert tune(predictions="a.json", labels="labels.json", max_det=200, **FAST_OPTIONS).tuned["recall"] == 0.5
    for recipe, max_det, count in ((study.recipe, None, 2_000), ("soft-nms", None, 2_000), ("nms", 10, 50)):
        assert len(json.loads(apply("a.json", recipe, "labels.json", max_det=max_det).read_text())) == count


def test_apply_preserves_unclipped_boxes_and_extra_keys():
    extras = {"segmentation": {"size": [100, 100], "counts": "0"}, "keypoints": [1, 2, 2], "score": 0.9}
    rows = [{"image_id": image, "category_id": 1, "bbox": [60.1, 10, 100, 50], **extras} for image in range(5)]
    write_files(rows, [*rows, rows[0] | {"score": 0.8, "keypoints": []}], range(5), side=100)
    assert tune(predictions="a.json", labels="labels.json", **FAST_OPTIONS).baseline["map"] == pytest.approx(1)
    assert json.loads(apply("a.json", "nms", "labels.json").read_text()) == rows


def create_box_converter(formula):
    return lambda row: row | {"bbox": formula(*row["bbox"])}


@pytest.mark.parametrize(
    ("convert_row", "message"),
    [
        (create_box_converter(lambda x, y, w, h: [x, y, x + w, y + h]), r"seems to be \[x1, y1, x2, y2\]"),
        (create_box_converter(lambda x, y, w, h: [x + w / 2, y + h / 2, w, h]), "seems to be .center x"),
        (create_box_converter(lambda *box: [value / 640 for value in box]), "normalized"),
        (create_box_converter(lambda *box: [value / 2 for value in box]), "pixels of the original images"),
        (lambda row: row | {"image_id": (row["image_id"] + 1) % 60}, "image_id values"),
        (lambda row: row | {"category_id": {90: 1, 1: 5, 5: 90}[row["category_id"]]}, "shifted or reordered"),
        (lambda row: row | {"category_id": 2}, "category_id '2' is not among"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tune_rejects_mismatched_results_with_cause(convert_row, message):
    write_noisy_files(convert_row)
    with pytest.raises(PostoptError, match=f"a.json: .*{message}"):
        tune(predictions="a.json", labels="labels.json")


def test_tune_rejects_empty_and_swapped_files():
    write_noisy_files()
    with pytest.raises(PostoptError, match="swapped"):
        tune(predictions="labels.json", labels="a.json")
    Path("a.json").write_text("[]")
    with pytest.raises(PostoptError, match="holds no results"):
        tune(predictions="a.json", labels="labels.json")
    assert apply("a.json", "nms", "labels.json").read_text() == "[]"


@pytest.mark.parametrize(
    ("name_format", "category_ids", "parent"),
    [("{}", [0, 1, 2, 3], "0"), ("batch/{}", [1, 2, 3], ""), ("images\\1\\0a1b2c3d-{}", [0, 1, 2], None)],
    ids=["Roboflow", "CVAT", "Label Studio"],
)
def test_val_results_are_matched_to_exported_labels_by_file_name(weights, data, name_format, category_ids, parent):
    validated = YOLO(weights).val(data=data, split="train", save_json=True, **QUIET)
    images, annotations = [], []
    for image_id, file in enumerate(reversed(list_images(data, "train"))):
        images.append({"id": image_id, "file_name": name_format.format(Path(file).name), "width": 192, "height": 192})
        for class_id, x, y, w, h in np.loadtxt(file.replace("images", "labels").replace("png", "txt")):
            box = [192 * value for value in (x - w / 2, y - h / 2, w, h)]
            annotations.append({"image_id": image_id, "category_id": category_ids[int(class_id) - 3], "bbox": box})
    categories = [{"id": value, "name": str(value), "supercategory": parent} for value in category_ids]
    Path("labels.json").write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    study = tune(predictions=validated.save_dir / "predictions.json", labels="labels.json", **FAST_OPTIONS)
    assert study.baseline["map"] == pytest.approx(validated.box.map, abs=0.01)
    first_class = [
        row for row in json.loads((validated.save_dir / "predictions.json").read_text()) if row["category_id"] == 1
    ]
    Path("first.json").write_text(json.dumps(first_class))
    Path("labels.json").write_text(json.dumps({"images": images, "categories": categories}))
    assert {row["category_id"] for row in json.loads(apply("first.json", "nms", "labels.json").read_text())} == {
        category_ids[-3]
    }


def test_recipe_round_trips_at_class_limit_and_tune_rejects_more_classes():
    names = [f"{'article with a long name ' * 3}{index}" for index in range(MAX_CLASS_NAMES)]
    recipe = Recipe(steps=["nms"], names=names, class_conf=dict.fromkeys(names, 0.1234), untuned_classes=names)
    recipe.save("large.yaml")
    assert Recipe.load("large.yaml") == recipe
    write_files([], [], [1], range(MAX_CLASS_NAMES + 1))
    with pytest.raises(PostoptError, match="5,001 classes are above the limit of 5,000"):
        tune(predictions="a.json", labels="labels.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_apply_reads_json_as_python_and_windows_write_it(encoding):
    row = {"image_id": "0", "category_id": 5.0, "bbox": [1, 2, 3, "4"], "score": 1, "note": "é", "area": np.nan}
    write_files([{"image_id": 0, "category_id": 5, "bbox": [1, 2, 3, 4], "iscrowd": 0.0}], [], [0])
    Path("a.json").write_text(json.dumps([row], ensure_ascii=False), encoding=encoding)
    output = apply(predictions="a.json", labels="labels.json", postprocess="nms")
    assert json.loads(output.read_bytes()) == [row | {"image_id": 0, "bbox": [1, 2, 3, 4], "area": None}]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"score": 87}, "result 1 must be between 0 and 1, got 87. If that is a percentage, write 0.87"),
        ({"score": np.nan}, r"\[1\].score"),
        ({"bbox": [1, 2, 3]}, r"length 4.*\[1\].bbox"),
        ({"bbox": [1, 2, 3, "inf"]}, r"\[1\].bbox\[3\]"),
    ],
)
def test_apply_names_the_invalid_result(changes, message):
    row = {"image_id": 0, "category_id": 5, "bbox": [1, 2, 3, 4], "score": 0.5}
    write_files([], [row, row | changes], [0])
    with pytest.raises(PostoptError, match=f"a.json: .*{message}"):
        apply(predictions="a.json", labels="labels.json", postprocess="nms")


def test_apply_accepts_files_without_images():
    write_files([], [], [])
    assert apply(predictions="a.json", labels="labels.json", postprocess="auto").read_text() == "[]"
