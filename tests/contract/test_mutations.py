"""Releases of Ultralytics that do not exist yet: copies of the newest tested one, with an edit and a higher version.

Each feature must give the right result or be refused, and an edit must refuse only the features that it affects.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import ultralytics

from yolo_postopt.demo.scenes import write_dataset
from yolo_postopt.integrations.ultralytics.versions import TESTED_VERSIONS

VERSION = "8.4.9999"
# The features that are used in full for every edit. The others take seconds, and by default only their probes run.
QUICK_FEATURES = ("predict", "track", "val", "tune")
NEEDS_PREDICT = {"predict", "track", "export", "solutions", "tune"}
NEEDS_VAL = {"val", "train", "tune"}


@dataclass
class Mutation:
    """`edits` are triples of a glob pattern of files, a text and its replacement."""

    edits: list[tuple[str, str, str]]
    refused_features: set[str] = field(default_factory=set)
    slow_features: tuple[str, ...] = ()


def rename(name, pattern="**/*.py"):
    return pattern, name, f"{name}_v2"


MUTATIONS = {
    "new arguments": Mutation(
        [
            ("cfg/default.yaml", "\nvid_stride:", "\nmin_area: 0\nvid_stride:"),
            (
                "engine/predictor.py",
                "self.postprocess(preds, im, self.batch[1])",
                "self.postprocess(preds, im, self.batch[1], step=0)",
            ),
            ("models/yolo/detect/predict.py", "img, orig_imgs, **kwargs):", "img, orig_imgs, step=0, **kwargs):"),
            ("engine/model.py", 'custom = {"rect": True}', 'custom = {"rect": True, "min_area": 0}'),
        ],
        slow_features=("export", "train", "solutions"),
    ),
    "renamed private names that are not used": Mutation(
        [
            rename("_handle_deprecation"),
            rename("_model_type"),
            rename("_prepare_pred"),
            rename("self._lock"),
            rename("current._lock"),
        ]
    ),
    "changed defaults of iou and max_det in predict": Mutation(
        [
            ("utils/__init__.py", "PREDICT_IOU = 0.5", "PREDICT_IOU = 0.6"),
            ("utils/__init__.py", "PREDICT_MAX_DET = 1000", "PREDICT_MAX_DET = 500"),
        ]
    ),
    "changed defaults of iou and conf in val": Mutation(
        [
            ("engine/validator.py", "self.args.iou = 0.7", "self.args.iou = 0.6"),
            ("engine/validator.py", '"obb" else 0.001', '"obb" else 0.005'),
        ]
    ),
    "predictor is tested with is not None": Mutation(
        [
            ("engine/model.py", "reuse = current and", "reuse = current is not None and"),
            ("engine/model.py", "(current and current.model", "(current is not None and current.model"),
        ]
    ),
    "renamed public names that other inputs need": Mutation(
        [
            rename("torch_safe_load"),
            rename("convert_ndjson_to_yolo_if_needed"),
            ("utils/events.py", "\nevents = ", "\nanalytics = "),
            ("utils/events.py", " events(", " analytics("),
        ]
    ),
    # The baseline of a study would no longer be Ultralytics' predict.
    "changed default of conf in predict": Mutation(
        [("engine/predictor.py", "default_conf = 0.25", "default_conf = 0.4")], {"tune"}
    ),
    "exporter dispatches by a table": Mutation(
        [("engine/exporter.py", 'getattr(self, f"export_{fmt}")()', 'vars(Exporter)[f"export_{fmt}"](self)')],
        {"export"},
        ("export",),
    ),
    "exporter dispatches ONNX by itself": Mutation(
        [
            (
                "engine/exporter.py",
                'getattr(self, f"export_{fmt}")()',
                'Exporter.export_onnx(self) if fmt == "onnx" else getattr(self, f"export_{fmt}")()',
            )
        ],
        {"export"},
        ("export",),
    ),
    "renamed sampling of tracker features": Mutation([rename("_track_features")], {"track", "solutions"}),
    "renamed feature maps": Mutation([("**/*.py", "._feats", "._maps"), ("**/*.py", '"_feats"', '"_maps"')], {"track"}),
    "renamed matching of a validator": Mutation([rename("_process_batch")], NEEDS_VAL),
    "changed integration of AP": Mutation([("utils/metrics.py", "_AP_X)].mean()", "_AP_X)][1:].mean()")], {"tune"}),
    "renamed postprocess of predictors": Mutation(
        [("**/predict*.py", "def postprocess(", "def decode("), ("**/predict*.py", ".postprocess(", ".decode(")],
        NEEDS_PREDICT,
    ),
    "letterbox pads at the bottom right": Mutation(
        [
            ("engine/predictor.py", "scaleup=self.scaleup,", "scaleup=self.scaleup,\n            center=False,"),
            (
                "models/yolo/detect/predict.py",
                "pred[:, :4], orig_img.shape)",
                "pred[:, :4], orig_img.shape, padding=False)",
            ),
        ],
        NEEDS_PREDICT,
    ),
    "trainer creates a validator per epoch": Mutation(
        [("engine/trainer.py", "metrics = self.validator(self)", "metrics = self.get_validator()(self)")],
        {"train"},
        ("train",),
    ),
    "renamed arguments of solutions": Mutation([rename("track_add_args")], {"solutions"}, ("solutions",)),
}


@pytest.fixture(scope="module")
def run_mutant(weights, tmp_path_factory):
    """A function that uses the features with the copy of Ultralytics in a directory, and returns their outcomes."""
    data = str(write_dataset(tmp_path_factory.mktemp("scenes"), {"train": 6, "val": 4}))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), environment.get("PYTHONPATH", "")])
    command = [sys.executable, "-P", "-m", "helpers.mutant_runner"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as runner:

        def run(directory, features):
            request = {"directory": str(directory), "version": VERSION, "features": features}
            print(json.dumps(request | {"weights": weights, "data": data}), file=runner.stdin, flush=True)
            return json.loads(runner.stdout.readline())

        yield run


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """The directory of the newest tested release. The edits are written for it, whichever release is installed."""
    if ultralytics.__version__ == TESTED_VERSIONS[-1]:
        return Path(ultralytics.__file__).parent
    directory = tmp_path_factory.mktemp("release")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", directory]
    subprocess.run([*install, f"ultralytics=={TESTED_VERSIONS[-1]}"], check=True)
    return directory / "ultralytics"


def write_mutant(original, directory, edits):
    """Copy Ultralytics with its bytecode, and apply `edits`."""
    package = shutil.copytree(original, directory / "ultralytics")
    for pattern, text, replacement in [("__init__.py", TESTED_VERSIONS[-1], VERSION), *edits]:
        paths = [path for path in package.glob(pattern) if text.encode() in path.read_bytes()]
        assert paths, text
        for path in paths:
            path.write_bytes(path.read_bytes().replace(text.encode(), replacement.encode()))


@pytest.mark.parametrize("name", MUTATIONS, ids=lambda name: re.sub(r"\W", "_", name))
def test_mutant_gives_right_result_or_refuses_affected_features(run_mutant, original, tmp_path, name):
    mutation = MUTATIONS[name]
    write_mutant(original, tmp_path, mutation.edits)
    outcomes = run_mutant(tmp_path, [*QUICK_FEATURES, *mutation.slow_features])
    failures = {feature: outcome for feature, outcome in outcomes.items() if outcome != "right"}
    for outcome in failures.values():
        assert outcome.startswith("refused"), outcome
        assert f"cannot be used with Ultralytics {VERSION}" in outcome
    assert failures.keys() == mutation.refused_features, failures
