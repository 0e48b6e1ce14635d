"""The same result however a recipe and its arguments reach Ultralytics."""

import json
import pickle
import shutil
import sys
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers.agreement import QUIET, assert_same_results, list_images
from helpers.releases import IS_LEGACY, find_yolo_script
from helpers.servers import find_free_port, run_process
from helpers.task_models import write_model_and_data
from ultralytics import YOLO, __version__, solutions
from ultralytics.cfg import DEFAULT_CFG_DICT
from ultralytics.utils import YAML

import yolo_postopt
from yolo_postopt import PostoptError, Recipe
from yolo_postopt.inference.plan import Mode, compile_recipe
from yolo_postopt.inference.postprocessor import run_plan
from yolo_postopt.integrations.ultralytics import arguments as argument_rules
from yolo_postopt.integrations.ultralytics.checkpoints import STATE_ATTRIBUTE, may_resume_with_recipe
from yolo_postopt.integrations.ultralytics.modes.classes import create_recipe_class
from yolo_postopt.integrations.ultralytics.versions import TESTED_VERSIONS
from yolo_postopt.ops.validation import validate_detections
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.model_spec import ModelSpec

STUDY_OPTIONS = {"trials": 3, "plots": False, "pad": 0}
TRAINING_ARGUMENTS = {
    "imgsz": 96,
    "batch": 8,
    "plots": False,
    "lr0": 1e-5,
    "optimizer": "SGD",
    "warmup_epochs": 0,
    "amp": False,
}


def read_frames(video):
    stream = cv2.VideoCapture(video)
    return [stream.read()[1] for _ in range(6)]


@pytest.mark.skipif(__version__ not in TESTED_VERSIONS, reason="a new argument is refused by name until it is listed")
def test_argument_rules_cover_every_ultralytics_argument():
    assert not argument_rules.HANDLED_ARGUMENTS & argument_rules.INHERITED_ARGUMENTS
    assert not DEFAULT_CFG_DICT.keys() - argument_rules.HANDLED_ARGUMENTS - argument_rules.INHERITED_ARGUMENTS


def test_unclassified_argument_is_rejected_by_name(weights, data, monkeypatch, tuned):
    monkeypatch.setitem(DEFAULT_CFG_DICT, "min_area", 0)
    with pytest.raises(PostoptError, match="min_area= is newer"):
        argument_rules.resolve_arguments(tuned, {"min_area": 5}, "predict")
    monkeypatch.setattr(argument_rules, "INHERITED_ARGUMENTS", argument_rules.INHERITED_ARGUMENTS - {"vid_stride"})
    with pytest.raises(PostoptError, match="vid_stride= is newer"):
        YOLO(weights).predict(list_images(data, count=1), postprocess="nms", vid_stride=2)


# A value other than the default for each argument that is handled. Trackers, tiles and masks have separate tests.
HANDLED_VALUES = {
    "agnostic_nms": True, "augment": True, "classes": [1], "compile": "default", "conf": 0.5, "embed": [3],
    "imgsz": 128, "iou": 0.3, "max_det": 4, "nms": False, "rect": False, "single_cls": True, "visualize": True,
}  # fmt: skip
REJECTED_WHEN_TUNED = {"agnostic_nms", "augment", "compile", "embed", "imgsz", "iou", "visualize"}


@pytest.mark.parametrize(
    "key", sorted(argument_rules.HANDLED_ARGUMENTS - {"retina_masks", "tile", "tile_overlap", "tracker"})
)
def test_handled_argument_matches_ultralytics_or_is_rejected(weights, data, key, tuned):
    arguments, files = {key: HANDLED_VALUES[key]}, list_images(data, count=2)
    if key in REJECTED_WHEN_TUNED:
        with pytest.raises(PostoptError, match=f"{key}="):
            YOLO(weights).predict(files, postprocess=tuned, **arguments)
    if key == "single_cls":
        with pytest.raises(PostoptError, match="single_cls="):
            YOLO(weights).val(data=data, postprocess=tuned, **arguments)
    if key in ("compile", "embed", "visualize"):  # they change no box, and the first and last take long
        return
    assert_same_results(*(YOLO(weights).predict(files, postprocess=p, **arguments) for p in ("nms", None)))
    actual, expected = (
        YOLO(weights).val(data=data, split="train", postprocess=p, **arguments, **QUIET) for p in ("nms", None)
    )
    assert actual.results_dict == expected.results_dict


def test_nms_preset_matches_ultralytics_rounding_near_threshold():
    from ultralytics.utils.nms import non_max_suppression

    rng, count = np.random.default_rng(0), 140
    corners = np.column_stack([np.arange(count) * 40 + rng.random(count), rng.random(count)])
    shifts = np.column_stack([10 * 0.3 / 1.7 + rng.normal(0, 0.003, count), np.zeros(count)])  # IoU close to 0.7
    output = torch.zeros(1, 4 + 80, 2 * count)
    output[0, :2], output[0, 2:4] = torch.tensor(np.vstack([corners, corners + shifts]).T), 10
    output[0, -1] = torch.linspace(0.9, 0.5, 2 * count)
    (expected,) = non_max_suppression(output.clone(), iou_thres=0.7, return_idxs=True)[1]
    boxes = torch.cat([output[0, :2] - 5, output[0, :2] + 5]).T
    detections = validate_detections(boxes, output[0, -1], [79] * 2 * count)
    plan = compile_recipe(Recipe.load("nms"), ModelSpec(), Mode.PREDICT)

    def get_kept_indices(detections):
        return run_plan(plan, Candidates.from_detections(detections, np.ones((1, 2), np.float32))).index.tolist()

    assert get_kept_indices(detections) != expected.tolist()
    assert get_kept_indices(detections.replace(input_boxes=detections.boxes)) == expected.tolist()


@pytest.mark.parametrize("overrides", [{"iou": 0.3, "conf": 0.6}, {"max_det": 5}], ids=str)
def test_model_overrides_apply_as_in_ultralytics(weights, data, overrides):
    model, files = YOLO(weights), list_images(data, count=3)
    model.overrides |= overrides
    expected = model.predict(files)
    assert_same_results(model.predict(files, postprocess="nms"), expected)
    assert_same_results(model.predict(files, predictor=yolo_postopt.predictor("nms")), expected)
    actual, expected = (model.val(data=data, split="train", postprocess=p, **QUIET) for p in ("nms", None))
    assert actual.results_dict == expected.results_dict


def test_cfg_file_defaults_are_not_explicit_arguments(weights, data, run_cli, tuned):
    tuned.replace(max_det=2).save("recipe.yaml")
    YAML.save("cfg.yaml", DEFAULT_CFG_DICT | {"save_txt": True})
    argv = ["predict", "cfg=cfg.yaml", f"model={weights}", f"source={list_images(data)[0]}", "postprocess=recipe.yaml"]
    assert run_cli(*argv, f"project={Path.cwd()}")[0] == 0
    assert len(Path("predict/labels/0000.txt").read_text().splitlines()) == 2
    assert "requires imgsz=192" in run_cli(*argv, "imgsz=640")[1]
    YAML.save("cfg.yaml", DEFAULT_CFG_DICT | {"iou": 0.5})
    assert "iou= adjusts" in run_cli(*argv)[1]


def test_training_passes_cfg_file_to_recipe(weights, data):
    YAML.save("cfg.yaml", DEFAULT_CFG_DICT | TRAINING_ARGUMENTS | {"iou": 0.2, "epochs": 1, "data": data, "imgsz": 192})
    model = YOLO(weights)
    trained = model.train(cfg="cfg.yaml", postprocess="nms", project=Path.cwd())
    assert trained.box.map == pytest.approx(model.val(data=data, iou=0.2, **QUIET).box.map, abs=1e-4)


class Interruption(Exception):
    pass


def train_until_interrupted(weights, data, **arguments):
    def interrupt(trainer):
        raise Interruption

    model = YOLO(weights)
    model.add_callback("on_model_save", interrupt)
    with pytest.raises(Interruption):
        model.train(data=data, epochs=2, project=Path.cwd(), **TRAINING_ARGUMENTS, **arguments)
    return Path("train/weights/last.pt")


def test_resume_on_command_line_keeps_recipe(weights, data, command):
    recipe = Recipe(steps=["nms"], conf=0.4, max_det=1, origin={"miss_cost": 123.456})
    last = train_until_interrupted(weights, data, postprocess=recipe)
    assert b"123.456" not in last.read_bytes()
    program = [find_yolo_script()] if IS_LEGACY else [sys.executable, "-m", "ultralytics"]
    run = command(*program, "train", f"resume=~/{last}", f"model={weights}", env={"HOME": str(Path.cwd())})
    assert "At the recipe's thresholds" in run.stdout, run.stdout
    assert not list(last.parent.glob("best-before*"))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"resume": "", "model": "last.pt"}, True),
        ({"cfg": "cfg.yaml"}, True),
        ({"resume": "missing.pt"}, True),
        ({"resume": "cfg.yaml"}, False),
        ({"cfg": "cfg.yaml", "resume": "False"}, False),
        ({"resume": "", "model": "cfg.yaml"}, False),
    ],
)
def test_hook_recognizes_checkpoint_with_recipe(arguments, expected):
    torch.save({STATE_ATTRIBUTE: "{}"}, "last.pt")
    YAML.save("cfg.yaml", {"resume": "last.pt"})
    assert may_resume_with_recipe(arguments) == expected


def test_resume_keeps_study_options_without_password(weights, data):
    last = train_until_interrupted(
        weights, data, postprocess="tune", trials=2, objective="f1", storage="x://a:s3cret@b"
    )
    assert b"s3cret" not in last.read_bytes()
    YOLO(last).train(resume=True)
    results = json.loads(Path("train/postopt/results.json").read_text())
    assert (results["trials"], results["objective"]) == (2, "f1")


def test_resume_with_different_recipe_resets_best_fitness(weights, data):
    model = YOLO(train_until_interrupted(weights, data))
    model.train(resume=True, postprocess=Recipe(input={"floor": 1}, steps=["nms"]))
    assert model.trainer.best_fitness == 0
    assert Path("train/weights/best-before-epoch2.pt").is_file()


@pytest.mark.parametrize("name", ["ObjectCounter", "ObjectCropper", "Heatmap"])
def test_solution_applies_recipe_thresholds_to_every_frame(weights, video, name, tuned):
    # ByteTrack reports every box of the first frame; `ultralytics-tracker` first confirms a track over several frames.
    solution = getattr(solutions, name)(model=weights, postprocess=tuned, tracker="bytetrack.yaml", verbose=False)
    scores = []
    solution.model.add_callback("on_predict_batch_end", lambda p: scores.append(p.results[0].boxes.conf.tolist()))
    for frame in read_frames(video):
        solution(frame)
    expected = YOLO(weights).predict(read_frames(video)[0], postprocess=tuned)[0].boxes.conf.tolist()
    assert scores[0] == pytest.approx(expected, abs=1e-5)
    assert len(scores) == 6
    assert min(map(min, scores)) > min([tuned.conf, *tuned.class_conf.values()])


def test_solution_with_nms_preset_matches_ultralytics(weights, video):
    counters = [solutions.ObjectCounter(model=weights, imgsz=192, iou=0.5, **p) for p in ({"postprocess": "nms"}, {})]
    for counter in counters:
        for frame in read_frames(video):
            counter(frame)
    assert_same_results([counters[0].tracks[:]], [counters[1].tracks[:]])


def test_solution_accepts_recipe_on_command_line(weights, video, run_cli, log_lines, tuned):
    tuned.replace(max_det=1).save("recipe.yaml")
    assert run_cli("solutions", "count", f"model={weights}", f"source={video}", "postprocess=recipe.yaml")[0] == 0
    frames = [line.split("\n")[0].split("ms, ")[1] for line in log_lines if ": 192x192 " in line]
    assert len(frames) == 6
    assert all(frame == "" or (frame.startswith("1 ") and "," not in frame) for frame in frames)
    assert any(frames)


def test_track_reports_no_box_below_explicit_conf(weights, video, tuned):
    model, counts = YOLO(weights), []
    model.add_callback("on_predict_postprocess_end", lambda predictor: counts.append(len(predictor.results[0])))
    results = model.track(video, postprocess=tuned, conf=0.75)
    assert counts == list(map(len, YOLO(weights).predict(video, postprocess=tuned, conf=0.75)))
    assert torch.cat([result.boxes.conf for result in results]).min() > 0.75


@pytest.mark.parametrize(
    ("tracking_recipe", "intervening"),
    [("tuned", None), (None, "tuned"), ("tuned", "wbf")],
)
def test_predict_between_track_calls_keeps_tracker(weights, video, tracking_recipe, intervening, tuned):
    tracking_recipe, intervening = (tuned if name == "tuned" else name for name in (tracking_recipe, intervening))
    frames, runs = read_frames(video), []
    for is_interrupted in (False, True):
        model = YOLO(weights)
        runs.append([])
        for frame in frames[:4]:
            runs[-1] += model.track(frame, persist=True, postprocess=tracking_recipe)
            if is_interrupted:
                assert_same_results(*(m.predict(frames[5], postprocess=intervening) for m in (model, YOLO(weights))))
        tracker = model.predictor.trackers[0]
        assert (tracker.frame_id if IS_LEGACY else round(tracker.time * 30)) == 4  # single images count as 30 fps
    assert_same_results(*runs)


def test_pending_stream_keeps_recipe_after_call_without_recipe(weights, video, tuned):
    model = YOLO(weights)
    recipe_stream = model.predict(video, stream=True, postprocess=tuned.replace(max_det=1))
    default_stream = model.predict(video, stream=True)
    assert len(next(recipe_stream)) == 1
    assert len(next(default_stream)) > 1


@pytest.mark.parametrize("model_format", ["pt", "torchscript"])
def test_deferred_streams_keep_separate_arguments(weights, video, model_format, tuned):
    path = weights if model_format == "pt" else YOLO(shutil.copy(weights, "copy.pt")).export(format=model_format)
    model, thresholds = YOLO(path), (0.05, 0.85)
    expected = [model.predict(video, postprocess=tuned, conf=conf) for conf in thresholds]
    assert len(expected[0][0]) > len(expected[1][0])
    streams = [model.predict(video, stream=True, postprocess=tuned, conf=conf) for conf in thresholds]
    default_stream = model.predict(video, stream=True)
    frames = list(zip(*streams, default_stream, strict=True))
    for actual, results in zip(zip(*frames, strict=True), [*expected, YOLO(path).predict(video)], strict=True):
        assert_same_results(actual, results)


@pytest.mark.skipif(IS_LEGACY, reason="this release of Ultralytics blocks until the stream ends")
def test_predict_during_tracking_stream_uses_no_recipe(weights, video, tuned):
    model, frame = YOLO(weights), read_frames(video)[0]
    stream = model.track(video, stream=True, postprocess=tuned.replace(max_det=1))
    next(stream)
    assert_same_results(model.predict(frame), YOLO(weights).predict(frame))
    assert max(map(len, stream)) == 1


def test_recipe_classes_survive_pickling(weights, data, tuned):
    for create_class in (yolo_postopt.predictor, yolo_postopt.validator):
        assert pickle.loads(pickle.dumps(create_class(tuned))) is create_class(tuned)
    content, files = pickle.dumps(yolo_postopt.predictor(tuned)), list_images(data, count=2)
    create_recipe_class.cache_clear()
    actual = YOLO(weights).predict(files, predictor=pickle.loads(content))
    assert_same_results(actual, YOLO(weights).predict(files, postprocess=tuned))


def test_infeasible_recipe_runs_in_val_only(weights, data, video, tuned):
    recipe = tuned.replace(origin=tuned.origin.model_copy(update={"verdict": "infeasible"}))
    model = YOLO(shutil.copy(weights, "best.pt"))
    model.track(video)
    for call in (partial(model.predict, video), partial(model.track, video), partial(model.export, format="onnx")):
        with pytest.raises(PostoptError, match="allow_infeasible"):
            call(postprocess=recipe)
    assert model.val(data=data, split="train", postprocess=recipe, mlflow=False, **QUIET).at_thresholds["f1"] > 0.5
    assert len(model.predict(video, postprocess=recipe.replace(allow_infeasible=True))[0])


def test_conf_voids_guarantee_in_predict(weights, video, log_lines, tuned):
    recipe = tuned.replace(origin=tuned.origin.model_copy(update={"min_recall": 0.51}))
    for conf, expected_count in ((None, 0), (0.5, 1), (0.6, 1)):
        YOLO(weights).track(video, postprocess=recipe, conf=conf, verbose=False)
        assert sum("is void with conf=" in line for line in log_lines) == expected_count


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("tune quantize=8", "runs at quantize=32"),
        ("tune half=True", "16 bits on a GPU only"),
        ("compare postprocess=nms,auto quantize=int8", "runs at quantize=32"),
        ("check postprocess=auto quantize=8", "runs at quantize=32"),
        ("val postprocess=auto quantize=8", "runs at quantize=32"),
        ("tune imgsz=192,256,320", "two for height and width"),
        ("val postprocess=auto imgsz=0", "two for height and width"),
    ],
)
def test_precision_or_size_that_cannot_run_is_rejected(weights, data, run_cli, argv, message):
    exit_status, error = run_cli(*argv.split(), f"model={weights}", f"data={data}", "device=cpu")
    assert (exit_status, message in error) == (2, True), error


def test_recipe_precision_is_the_default_of_a_call(weights, data, run_cli, tuned):
    recipe = tuned.replace_input(quantize=16)
    assert argument_rules.resolve_arguments(recipe, {}, "val")["quantize"] == 16
    assert "quantize" not in argument_rules.resolve_arguments(recipe, {"quantize": 32}, "val")
    assert yolo_postopt.check(weights, recipe, data=data, device="cpu").results["settings"]["quantize"] == 32
    model, predictors = YOLO(weights), set()
    for file in list_images(data, count=2):
        model.track(file, postprocess=recipe, persist=True)
        predictors.add(model.predictor)
    assert len(predictors) == 1
    recipe.save("recipe.yaml")
    argv = f"model={weights}", f"data={data}", "postprocess=recipe.yaml", "mlflow=False", "plots=False"
    assert run_cli("val", *argv) == (0, "")


def test_recipe_max_det_applies_to_nms_free_head(tmp_path, registered):
    weights, data = write_model_and_data("yolov10", tmp_path, scenes=5)
    recipe = Recipe(input={"nms_free": True}, steps=[], max_det=1_000)
    model, files = YOLO(weights), list_images(data, count=1)
    assert len(model.predict(files, postprocess=recipe, conf=0)[0]) == 756  # every anchor
    assert_same_results(model.predict(files), YOLO(weights).predict(files))
    assert (
        YOLO(weights)
        .val(data=data, postprocess="tune", end2end=True, **STUDY_OPTIONS)
        .study.recipe.input_config.nms_free
    )


def test_fraction_applies_to_tuning_split(weights, data):
    results = yolo_postopt.tune(weights, data, fraction=0.5, holdout="test", **STUDY_OPTIONS).results
    assert results["images"] == 20
    assert results["holdout"]["baseline"] == yolo_postopt.tune(weights, data, split="test", **STUDY_OPTIONS).baseline


def test_val_with_study_writes_to_one_directory(weights, data):
    metrics = YOLO(weights).val(data=data, postprocess="tune", project=Path("p").resolve(), name="n", **STUDY_OPTIONS)
    assert metrics.save_dir.parts[-2:] == ("p", "n")
    assert metrics.study.save_dir == metrics.save_dir / "postopt"
    for row in metrics.study.results["classes"]:
        expected = {name: row["tuned"][name] for name in ("precision", "recall", "f1")}
        assert metrics.classes_at_thresholds[row["id"]] == pytest.approx(expected)


# Two processes validate one split each, then gather as Ultralytics does on several GPUs.
RANK_SCRIPT = """
import json, sys, ultralytics, yolo_postopt
from torch import distributed
from yolo_postopt.integrations.ultralytics.modes import validator
rank = int(sys.argv[1])
distributed.init_process_group("gloo", init_method="file://" + sys.argv[2], rank=rank, world_size=2)
validator.RANK = rank
metrics = ultralytics.YOLO(sys.argv[3]).val(
    data=sys.argv[4], split=("train", "test")[rank], validator=yolo_postopt.validator("nms"), plots=False
)
open(f"rank{rank}.json", "w").write(json.dumps(metrics.at_thresholds))
"""


def test_metrics_at_thresholds_cover_all_ranks(weights, data_copy, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    argv = Path("rendezvous").resolve(), weights, data_copy
    with (
        run_process(sys.executable, "-c", RANK_SCRIPT, 0, *argv) as first,
        run_process(sys.executable, "-c", RANK_SCRIPT, 1, *argv) as second,
    ):
        assert (first.wait(120), second.wait(120)) == (0, 0)
    data_copy.write_text("train: x\nval: [images/train, images/test]\nnames: [melon, pumpkin, apple]")
    expected = YOLO(weights).val(data=data_copy, postprocess="nms", **QUIET).at_thresholds
    assert json.loads(Path("rank0.json").read_text()) == pytest.approx(expected)


def test_ndjson_data_is_converted_as_in_val(weights, data, monkeypatch, _ultralytics_settings, tuned):
    port, root = find_free_port(), Path(data).parent
    lines = [{"type": "dataset", "task": "detect", "name": "s", "class_names": dict(enumerate(tuned.names))}]
    for file in map(Path, list_images(data, "train", 6) + list_images(data, "val", 6)):
        split = file.parent.name
        boxes = [[int(row[0]), *row[1:]] for row in np.loadtxt(root / "labels" / split / f"{file.stem}.txt").tolist()]
        url = f"http://127.0.0.1:{port}/images/{split}/{file.name}"
        lines.append({"type": "image", "file": file.name, "url": url, "split": split, "annotations": {"boxes": boxes}})
    Path("data.ndjson").write_text("\n".join(map(json.dumps, lines)))
    if IS_LEGACY:
        monkeypatch.setattr("ultralytics.data.converter.DATASETS_DIR", Path("datasets").resolve())
    else:
        monkeypatch.setitem(_ultralytics_settings, "datasets_dir", str(Path("datasets").resolve()))
    with run_process(sys.executable, "-m", "http.server", port, "--bind", "127.0.0.1", "-d", root, port=port):
        assert yolo_postopt.tune(weights, "data.ndjson", **STUDY_OPTIONS).results["images"] == 6
