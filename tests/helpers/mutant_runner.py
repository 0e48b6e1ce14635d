"""Uses each feature with edited copies of Ultralytics, and compares the results with that copy's own.

It reads one JSON request per line, and answers each from a forked process, so that torch is imported once. An answer
gives per feature `right`, `refused: MESSAGE`, or `wrong: TRACEBACK`.
"""

import gc
import json
import os
import shutil
import sys
import traceback
from importlib import import_module
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import yolo_postopt
from yolo_postopt import PostoptError, Recipe

PRELOADED_MODULES = ("torchvision", "matplotlib.pyplot", "scipy.optimize", "onnx", "yolo_postopt.study.runner")
QUIET = {"plots": False, "verbose": False}
ONE_BOX = Recipe(input={"imgsz": 192}, steps=["nms"], max_det=1)


def check_predict(load_model, data):
    from helpers.agreement import assert_same_results, list_images

    files = list_images(data, count=2)
    images = [cv2.imread(files[0])[:150], cv2.imread(files[1])[:150]]
    model = load_model()
    expected = model.predict(images)
    assert_same_results(model.predict(images, postprocess="nms"), expected)
    assert [len(results) for results in model.predict(images, postprocess=ONE_BOX)] == [1, 1]
    assert_same_results(model.predict(images), expected)
    assert [len(results) for results in model.predict(images, postprocess=ONE_BOX, stream=True)] == [1, 1]
    assert_same_results(list(model.predict(images, stream=True)), expected)


def check_track(load_model, data):
    from helpers.agreement import list_images

    image = cv2.imread(list_images(data)[0])
    model = load_model()
    # Every score is below the one at which the tracker starts a track.
    recipe = Recipe(steps=["nms", {"rescore": {"coefficients": {"score": 0.3, "bias": -2.6}}}], conf=0.07)
    for shift in range(6):
        (results,) = model.track(np.roll(image, shift, axis=1), persist=True, postprocess=recipe)
    assert results.boxes.is_track
    assert len(results) >= 5
    assert results.boxes.conf.max() < 0.25


def check_val(load_model, data):
    model = load_model()
    expected, actual = (model.val(data=data, split="train", postprocess=name, **QUIET) for name in (None, "nms"))
    assert actual.results_dict == pytest.approx(expected.results_dict)
    assert actual.at_thresholds["f1"] > 0.3


def check_tune(load_model, data):
    model = load_model()
    study = yolo_postopt.tune(model, data, split="train", trials=2, methods="nms", plots=False, mlflow=False)
    metrics = model.val(data=data, split="train", postprocess=study.recipe, **QUIET)
    assert (metrics.box.map, metrics.at_thresholds["f1"]) == pytest.approx(
        (study.tuned["map"], study.tuned["f1"]), abs=1e-3
    )


def check_export(load_model, data):
    from ultralytics import YOLO

    from helpers.agreement import list_images

    earlier_export = Path("model.onnx")
    earlier_export.write_text("an earlier export")
    try:
        path = load_model().export(format="onnx", postprocess=ONE_BOX, simplify=False)
    except PostoptError:
        assert earlier_export.read_text() == "an earlier export"
        raise
    assert len(YOLO(path).predict(list_images(data)[0])[0]) == 1


def check_train(load_model, data):
    arguments = {"epochs": 1, "imgsz": 96, "batch": 8, "lr0": 1e-5, "optimizer": "SGD", "amp": False, "plots": False}
    model = load_model()
    model.train(data=data, postprocess=Recipe(steps=["nms"], max_det=1), project=Path.cwd(), **arguments)
    assert model.trainer.read_results_csv()["metrics/recall(B)"][0] < 0.15


def check_solutions(load_model, data):
    from ultralytics.solutions import ObjectCounter

    from helpers.agreement import list_images

    counter = ObjectCounter(model="model.pt", postprocess=ONE_BOX, tracker="bytetrack.yaml", verbose=False)
    counter(cv2.imread(list_images(data)[0]))
    assert len(counter.tracks) == 1


def run_features(request):
    os.chdir(request["directory"])
    sys.path.insert(0, request["directory"])
    os.environ["YOLO_POSTOPT_CACHE"] = request["directory"]
    from ultralytics import YOLO, __version__

    from yolo_postopt.integrations.ultralytics.probes.features import FEATURES, require_feature

    assert __version__ == request["version"]
    shutil.copy(request["weights"], "model.pt")
    yolo_postopt.register()
    outcomes = {}
    for name in FEATURES:
        try:
            if name in request["features"]:
                globals()[f"check_{name}"](lambda: YOLO("model.pt"), request["data"])
            else:
                require_feature(name)
            outcomes[name] = "right"
        except PostoptError as error:
            outcomes[name] = f"refused: {error}"
        except Exception:
            outcomes[name] = f"wrong: {traceback.format_exc()}"
    return outcomes


def serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Ultralytics prints to standard output
    torch.set_num_threads(1)
    for name in PRELOADED_MODULES:
        import_module(name)
    Recipe.load("nms")
    Recipe.load("auto")
    assert "ultralytics" not in sys.modules
    gc.freeze()
    for line in sys.stdin:
        if os.fork():
            os.wait()
            continue
        try:
            outcomes = run_features(json.loads(line))
        except BaseException:
            outcomes = {"import": f"wrong: {traceback.format_exc()}"}
        print(json.dumps(outcomes), file=answers, flush=True)
        os._exit(0)


if __name__ == "__main__":
    serve()
