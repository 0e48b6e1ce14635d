"""The validator and the predictor, in real Ultralytics."""

import json
import pickle
import sys
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers import naive
from helpers.agreement import QUIET, assert_same_results, compute_predict_map, list_images
from helpers.releases import IS_LEGACY
from ultralytics import YOLO
from ultralytics.engine.model import Model
from ultralytics.utils import YAML
from ultralytics.utils.checks import check_yaml
from ultralytics.utils.nms import non_max_suppression
from ultralytics.utils.ops import xywh2xyxy, xyxy2ltwh

import yolo_postopt
from yolo_postopt import PostoptError, Recipe
from yolo_postopt.integrations.ultralytics.model.adapter import ModelAdapter
from yolo_postopt.integrations.ultralytics.model.raw_output import drop_low_confidence_anchors
from yolo_postopt.integrations.ultralytics.model.runner import wrap_raw_output
from yolo_postopt.recipe.presets import list_presets

FIXED_INPUT = Recipe(
    input={"imgsz": 224, "pad": 16, "multi_label": True},
    steps=["nms", "vote", {"rescore": {"coefficients": {"score": 1, "crowding_50": -9, "width": 0.2}}}],
    conf=0.8,
    class_conf={"apple": 0.1},
)


@pytest.fixture
def model(weights):
    return YOLO(weights)


@pytest.fixture
def files(data):
    return list_images(data, count=3)


@pytest.mark.parametrize(
    "arguments",
    [{}, {"iou": 0.4, "conf": 0.3}, {"agnostic_nms": True, "classes": [0, 2]}, {"max_det": 5}, {"augment": True}],
    ids=str,
)
def test_nms_preset_matches_ultralytics_with_arguments(model, data, files, arguments):
    assert_same_results(model.predict(files, postprocess="nms", **arguments), model.predict(files, **arguments))
    expected, actual = (model.val(data=data, postprocess=p, **arguments, **QUIET).box.map for p in (None, "nms"))
    assert actual == expected


REFERENCE_IMPLEMENTATIONS = {
    "soft-nms": naive.soft_nms,
    "soft-nms-linear": partial(naive.soft_nms, decay="linear"),
    "diou-nms": naive.diou_nms,
}


@pytest.mark.parametrize("preset", REFERENCE_IMPLEMENTATIONS)
def test_preset_matches_reference_implementation(model, files, preset):
    recipe = Recipe.load(preset)
    (step,) = recipe.steps
    with torch.inference_mode():
        output = model.model.eval()(torch.from_numpy(recipe.prepare(cv2.imread(files[0]), input_size=192)[0]))[0][0].T
    output = output[output[:, 4:].amax(1) > 0.001]
    parameters = {key: getattr(step, key) for key in ("iou", "sigma") if hasattr(step, key)}
    columns = xywh2xyxy(output[:, :4]), *output[:, 4:].max(1)
    _, scores, boxes = REFERENCE_IMPLEMENTATIONS[preset](*(column.numpy() for column in columns), **parameters)
    actual = model.predict(files[0], postprocess=preset)[0].boxes
    np.testing.assert_allclose(actual.conf, scores[scores > 0.25], atol=1e-4)
    np.testing.assert_allclose(actual.xyxy, boxes[scores > 0.25].clip(0, 192), atol=0.01)


@pytest.mark.parametrize("preset", sorted(set(list_presets()) - {"nms"}))
def test_preset_val_map_matches_predict(model, data, preset):
    recipe = Recipe.load(preset).replace(input={"multi_label": True})
    validated = model.val(data=data, split="train", postprocess=recipe, **QUIET).box.map
    assert validated > 0.45
    predicted = compute_predict_map(model, list_images(data, "train"), 4, postprocess=recipe)
    assert validated == pytest.approx(predicted, abs=1e-4)


@pytest.mark.parametrize("recipe", ["soft-nms", FIXED_INPUT], ids=["preset", "fixed_input"])
def test_val_writes_all_ultralytics_output_files(model, data, recipe):
    arguments = {"data": data, "split": "train", "save_json": True, "save_txt": True}
    expected, actual = model.val(**arguments), model.val(postprocess=recipe, **arguments)
    assert {p.name for p in actual.save_dir.rglob("*")} == {p.name for p in expected.save_dir.rglob("*")}
    assert np.trace(actual.confusion_matrix.matrix) > 100
    saved = [row for row in json.loads((actual.save_dir / "predictions.json").read_text()) if row["image_id"] == 0]
    # A preset keeps val's padding of half a stride.
    val_recipe = (
        recipe if recipe is FIXED_INPUT else Recipe.load(recipe).replace(input={"pad": 16, "multi_label": True})
    )
    predicted = model.predict(list_images(data, "train", 1), postprocess=val_recipe, conf=0.001)[0].boxes
    np.testing.assert_allclose([row["bbox"] for row in saved[:5]], xyxy2ltwh(predicted.xyxy[:5]), atol=0.01)


def test_fixed_input_recipe_is_independent_of_batch(model, files):
    images = [cv2.imread(files[0]), cv2.imread(files[1])[:101], cv2.imread(files[2])[:, 30:]]
    expected = [model.predict(image, postprocess=FIXED_INPUT)[0] for image in images]
    assert_same_results(model.predict(images, postprocess=FIXED_INPUT), expected)


def test_val_matches_predict_with_views_and_tiles(model, data):
    views = [{"tile": {"size": 128, "overlap": 0.3}, "scale": 0.67}, {"flip": "ud", "rotate": 90, "scale": 1.2}]
    recipe = Recipe(input={"multi_label": True}, views=views, steps=["wbf", "nms"])
    validated = model.val(data=data, split="train", postprocess=recipe, **QUIET).box.map
    assert validated > 0.4
    assert compute_predict_map(model, list_images(data, "train"), 3, postprocess=recipe) == pytest.approx(
        validated, abs=1e-3
    )


@pytest.mark.parametrize(("rescoring", "max_lift"), [({"score": 1, "bias": -9}, 10), ({"score": 1}, 1)])
def test_val_matches_predict_when_steps_lower_scores(model, data, rescoring, max_lift):
    steps = ["nms", {"rescore": {"coefficients": rescoring, "max_lift": max_lift}}]
    steps += [{"inter_class_nms": {"iou": 0.1, "demote": 0.001}}]
    recipe = Recipe(input={"multi_label": True}, steps=steps)
    validated = model.val(data=data, postprocess=recipe, **QUIET).box.map
    assert validated > 0.3
    assert compute_predict_map(model, list_images(data), 3, postprocess=recipe) == pytest.approx(validated, abs=1e-5)


@pytest.mark.parametrize("route", ["postprocess", "predictor"])
def test_predict_applies_arguments_per_call(model, weights, files, route):
    options = (
        {"postprocess": FIXED_INPUT} if route == "postprocess" else {"predictor": yolo_postopt.predictor(FIXED_INPUT)}
    )
    first, cached = model.predict(files, **options), model.predictor
    scores, classes = torch.cat([result.boxes.data for result in first])[:, 4:].T
    assert 0.1 < scores[classes == 2].min() < 0.8 < scores[classes != 2].min()
    explicit = torch.cat([result.boxes.conf for result in model.predict(files, conf=0.25, **options)])
    assert 0.25 < explicit.min() < 0.7
    assert {int(c) for r in model.predict(files, classes=[1], **options) for c in r.boxes.cls} == {1}
    assert [len(result) for result in model.predict(files, max_det=2, **options)] == [2, 2, 2]
    assert_same_results(list(model(files, stream=True, **options)), first)
    assert model.predictor is cached
    assert_same_results(model.predict(files), YOLO(weights).predict(files))


def test_validator_class_works_without_register(model, data, monkeypatch):
    expected = model.val(data=data, postprocess=FIXED_INPUT, conf=0.3, **QUIET).box.map
    monkeypatch.setattr(Model, "val", Model.val.__wrapped__)
    with pytest.raises(SyntaxError, match="postprocess"):
        model.val(data=data, postprocess=FIXED_INPUT)
    assert model.val(data=data, validator=yolo_postopt.validator(FIXED_INPUT), conf=0.3, **QUIET).box.map == expected
    with pytest.raises(PostoptError, match="task='detect'"):
        model.val(data=data, validator=yolo_postopt.validator("nms", task="pose"))


FIRST_CALL_SCRIPT = """
import json, sys, ultralytics, yolo_postopt
from yolo_postopt import PostoptError, Recipe
weights, image = sys.argv[1:]
recipe = Recipe(input={"imgsz": 224}, steps=["nms"], conf=0.9)
model = ultralytics.YOLO(weights)
unwrapped_predict = model.predict  # as in a program's first call, which looks the method up before its arguments
results = [unwrapped_predict(image, predictor=yolo_postopt.predictor(recipe), conf=0.3), model.predict(image)]
model.predictor = None
results.append(unwrapped_predict(image, predictor=yolo_postopt.predictor(recipe)))
try:
    model.predictor = None
    unwrapped_predict(image, predictor=yolo_postopt.predictor(recipe), imgsz=320)
except PostoptError as error:
    print(error)
print(json.dumps([result.boxes.conf.tolist() for (result,) in results]))
"""


def test_first_call_with_predictor_class_honors_its_arguments(model, weights, files, command):
    output = command(sys.executable, "-c", FIRST_CALL_SCRIPT, weights, files[0]).stdout
    assert "requires imgsz=224" in output
    recipe = Recipe(input={"imgsz": 224}, steps=["nms"], conf=0.9)
    calls = {"postprocess": recipe, "conf": 0.3}, {}, {"postprocess": recipe}
    for scores, arguments in zip(json.loads(output.splitlines()[-1]), calls, strict=True):
        assert scores == pytest.approx(model.predict(files[0], **arguments)[0].boxes.conf.tolist(), abs=1e-4)


def test_recipe_predictor_runs_in_callback_of_plain_call(model, weights, files):
    predictor = yolo_postopt.predictor(Recipe(steps=["nms"], max_det=1))(overrides={"model": weights, "save": False})
    counts = []
    model.add_callback("on_predict_batch_end", lambda _: counts.append(len(predictor(source=files[0])[0])))
    assert len(model.predict(files[0])[0]) > 1
    assert counts == [1]


def test_predict_reloads_modified_recipe_file(model, files):
    counts = []
    for conf in (0.1, 0.9):
        Path("r.yaml").write_text(f"steps: [nms]\nconf: {conf}")
        counts.append(len(model.predict(files[0], postprocess="r.yaml")[0]))
    assert counts[0] > counts[1]


@pytest.mark.parametrize(
    ("recipe", "arguments", "message"),
    [
        (FIXED_INPUT, {"imgsz": 320}, "requires imgsz=224"),
        (FIXED_INPUT, {"iou": 0.5}, "iou= adjusts"),
        (FIXED_INPUT, {"agnostic_nms": True}, "agnostic_nms= adjusts"),
        (FIXED_INPUT, {"augment": True}, "augment=True cannot"),
        ("soft-nms", {"iou": 0.5}, "Gaussian"),
        (FIXED_INPUT.replace(names=["apple", "b", "c"]), {}, "other classes"),
        (Recipe(steps=["nms"], class_conf={"aple": 0.1}), {}, "Did you mean 'apple'"),
        (Recipe(steps=["wbf"], views=[{}, {"model": "yolo11n.pt"}]), {}, "member 'yolo11n.pt' does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_val_and_predict_reject_conflicting_arguments(model, data, files, recipe, arguments, message):
    with pytest.raises(PostoptError, match=message):
        model.predict(files, postprocess=recipe, **arguments)
    with pytest.raises(PostoptError, match=message):
        model.val(data=data, postprocess=recipe, **arguments)


@pytest.mark.skipif(IS_LEGACY, reason="this release of Ultralytics has no tile=")
@pytest.mark.parametrize("recipe", ["nms", FIXED_INPUT], ids=["preset", "fixed_input"])
def test_val_and_predict_reject_tile_argument(model, data, files, recipe):
    with pytest.raises(PostoptError, match="tile=96 cannot be used"):
        model.predict(files, postprocess=recipe, tile=96)
    with pytest.raises(PostoptError, match="tile=96 cannot be used"):
        model.val(data=data, postprocess=recipe, tile=96)


def test_predict_rejects_classify_task(registered, files):
    with pytest.raises(PostoptError, match="task 'classify'"):
        YOLO("yolov8n-cls.yaml").predict(files, postprocess="nms")


@pytest.mark.parametrize("recipe", ["soft-nms", FIXED_INPUT], ids=["preset", "fixed_input"])
def test_predict_accepts_blank_image_tensor_and_video(model, files, recipe, video):
    assert model.predict(np.zeros((64, 48, 3), np.uint8), postprocess=recipe)[0].boxes.data.shape == (0, 6)
    tensor = torch.from_numpy(cv2.imread(files[0])[..., ::-1].copy()).permute(2, 0, 1)[None] / 255
    assert len(model.predict(tensor, postprocess=recipe)[0]) == len(model.predict(files[0], postprocess=recipe)[0])
    results = list(model.predict(video, postprocess=recipe, stream=True, save=True, save_txt=True))
    assert len(results) == len(list(Path(results[0].save_dir).glob("labels/*.txt"))) == 6


REID_TRACKERS = ["botsort", "tracktrack", "deepocsort", *([] if IS_LEGACY else ["ultralytics-tracker"])]
TRACKERS = ["bytetrack", "fasttrack", "ocsort", *REID_TRACKERS]


@pytest.mark.parametrize(
    ("tracker", "reid"), [*((name, False) for name in TRACKERS), *((name, True) for name in REID_TRACKERS)]
)
def test_track_matches_ultralytics_and_rescales_scores(weights, video, tracker, reid):
    overrides = {"with_reid": reid} | ({"model": "auto"} if IS_LEGACY else {})
    YAML.save("tracker.yaml", YAML.load(check_yaml(f"{tracker}.yaml")) | overrides)

    def track(recipe):
        return YOLO(weights).track(video, tracker="tracker.yaml", postprocess=recipe, verbose=False)

    assert_same_results(track("nms"), track(None))
    # Every score is below the threshold at which any tracker starts a track.
    low_confidence_recipe = FIXED_INPUT.replace(
        steps=["nms", {"rescore": {"coefficients": {"score": 0.3, "bias": -2.6}}}], conf=0.07, class_conf={}
    )
    last = track(low_confidence_recipe)[-1]
    assert last.boxes.is_track
    assert len(last) >= 5
    assert last.boxes.conf.max() < 0.25


def test_tracker_receives_low_confidence_boxes(model, video):
    counts = []
    model.add_callback("on_predict_postprocess_end", lambda predictor: counts.append(len(predictor.results[0])))
    recipe = Recipe(steps=["nms"], conf=0.8)
    model.track(video, postprocess=recipe)
    model.predict(video, postprocess=recipe)
    assert counts[0] > counts[6]


def test_default_tracker_tracks_with_tuned_recipe(model, weights, data, video):
    recipe = yolo_postopt.tune(weights, data, trials=8, pad=16, plots=False, mlflow=False).recipe
    results, predicted = model.track(video, postprocess=recipe), YOLO(weights).predict(video, postprocess=recipe)
    track_ids = [set(result.boxes.id.tolist()) for result in results[-2:]]
    assert len(track_ids[0] & track_ids[1]) >= 0.7 * len(predicted[-1]) > 3
    assert results[-1].boxes.conf.max().item() == pytest.approx(predicted[-1].boxes.conf.max().item(), abs=1e-4)


def create_ensemble_recipe(weights, names, order):
    checkpoint = torch.load(weights, weights_only=False)
    for branch in checkpoint["model"].model[-1].cv3:
        branch[-1].weight.data, branch[-1].bias.data = branch[-1].weight.data[order], branch[-1].bias.data[order]
    checkpoint["model"].names = dict(enumerate(names))
    torch.save(checkpoint, "member.pt")
    return Recipe(views=[{}, {"model": "member.pt"}], steps=["wbf"])


def test_ensemble_matches_classes_by_name(model, weights, files):
    expected = model.predict(files, postprocess=Recipe(views=[{}], steps=["wbf"]))
    recipe = create_ensemble_recipe(weights, ["apple", "melon", "pumpkin"], [2, 0, 1])
    for actual, expected_result in zip(model.predict(files, postprocess=recipe), expected, strict=True):
        torch.testing.assert_close(actual.boxes.data[:5], expected_result.boxes.data[:5], atol=0.3, rtol=0)
    with pytest.raises(PostoptError, match="no class in common"):
        YOLO(weights).predict(files, postprocess=create_ensemble_recipe(weights, "xyz", [0, 1, 2]))


def test_ensemble_does_not_execute_member_pickle(model, files):
    class Touch:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    torch.save({"model": Touch()}, "member.pt")
    with pytest.raises(PostoptError, match="weights only"):
        model.predict(files, postprocess=Recipe(views=[{}, {"model": "member.pt"}], steps=["wbf"]))
    assert not Path("ran").exists()


def test_drop_low_confidence_anchors_keeps_every_candidate():
    raw = torch.rand(3, 7, 500, generator=torch.Generator().manual_seed(0)) ** 9
    kept, anchors = drop_low_confidence_anchors(raw, 3, 0.5)
    assert kept.shape[2] < 200
    for image in range(3):
        assert set((raw[image, 4:].amax(0) > 0.5).nonzero()[:, 0].tolist()) <= set(anchors[image])
        assert torch.equal(kept[image], raw[image][:, anchors[image]])


def test_adapter_half_precision_boxes_match_ultralytics(weights, data):
    module = YOLO(weights).model.eval()
    adapter, pixels = (
        ModelAdapter.from_model(module, task="detect", imgsz=192),
        cv2.resize(cv2.imread(list_images(data)[0]), (192, 192)),
    )
    with torch.inference_mode():
        raw = module(adapter.to_tensor([pixels]))[0].half()
    actual = xywh2xyxy(wrap_raw_output(adapter, raw, [None], 0.25)[0].values[:4].T)
    (expected,), (anchors,) = non_max_suppression(raw, return_idxs=True)
    assert len(expected)
    np.testing.assert_allclose(actual[anchors], expected[:, :4], atol=1e-4)


TRAINING_ARGUMENTS = {
    "epochs": 1,
    "imgsz": 192,
    "batch": 8,
    "plots": False,
    "lr0": 1e-5,
    "optimizer": "SGD",
    "warmup_epochs": 0,
}


def test_training_validates_with_recipe(model, data):
    recipe = Recipe(input={"pad": 16}, steps=["nms"], max_det=1)
    assert model.train(data=data, postprocess=recipe, **TRAINING_ARGUMENTS).box.mr < 0.15
    assert 0 < model.trainer.read_results_csv()["metrics/recall(B)"][0] < 0.15


def test_training_survives_failed_study(model, data):
    callback = pickle.loads(pickle.dumps(yolo_postopt.tune_callback(holdout="missing")))
    model.add_callback("on_train_end", callback)
    assert model.train(data=data, **TRAINING_ARGUMENTS).box.map > 0.3
    assert not (model.trainer.save_dir / "postopt").exists()
