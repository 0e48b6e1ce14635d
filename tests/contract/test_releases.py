"""Which releases of Ultralytics are accepted, and what `doctor` and the probes do on the installed one."""

import random
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
import ultralytics
from helpers.agreement import assert_same_results, get_task_map, list_images
from ultralytics import YOLO
from ultralytics.engine.validator import BaseValidator
from ultralytics.utils import metrics

import yolo_postopt
from yolo_postopt import PostoptError
from yolo_postopt.integrations.ultralytics import versions
from yolo_postopt.integrations.ultralytics.probes import features
from yolo_postopt.integrations.ultralytics.probes.network import create_probe_input
from yolo_postopt.structures.model_spec import TASKS

ROOT = Path(__file__).parents[2]


@pytest.fixture
def untested_release(monkeypatch, tmp_path):
    """Give the installed release a version that no test has seen, and record which probes then run."""
    monkeypatch.setattr(ultralytics, "__version__", "8.4.9999")
    monkeypatch.setattr(features, "_get_success_directory", lambda: tmp_path / "probes")
    monkeypatch.setattr(features, "_causes", {})
    probe_names = []
    run_probe = features._run_probe

    def record_probe(feature, task):
        probe_names.append(feature.probe.__name__)
        return run_probe(feature, task)

    monkeypatch.setattr(features, "_run_probe", record_probe)
    return probe_names


def test_requirement_has_no_gap_and_admits_later_patch_releases():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (requirement,) = (line for line in project["dependencies"] if line.startswith("ultralytics"))
    assert requirement == f"ultralytics>={versions.MIN_VERSION},<8.5"


@pytest.mark.parametrize("version", ["8.4.99", "8.4.175"])
def test_register_rejects_old_version(monkeypatch, version):
    monkeypatch.setattr(ultralytics, "__version__", version)
    monkeypatch.delitem(sys.modules, "yolo_postopt.plugin", raising=False)  # its import checks the version
    with pytest.raises(PostoptError, match=f"Ultralytics {version}: it is older than 8.4.176"):
        yolo_postopt.register()


@pytest.mark.parametrize("version", ["8.4.176", "8.4.190", "8.4.191", "8.4.254", "8.4.255", "8.4.277", "8.4.1000"])
def test_require_ultralytics_accepts_supported_version(monkeypatch, version):
    monkeypatch.setattr(ultralytics, "__version__", version)
    with versions.require_ultralytics():
        assert versions.get_version() == version


def test_require_ultralytics_names_missing_import():
    with pytest.raises(PostoptError, match="cannot import name 'removed_function'"), versions.require_ultralytics():
        from ultralytics.cfg import removed_function  # noqa: F401


def test_doctor_finds_that_every_feature_works(run_cli, log_lines, monkeypatch):
    monkeypatch.setattr(features, "_causes", {})
    assert run_cli("doctor")[0] == 0, log_lines
    assert [line.split()[0] for line in log_lines if " works: " in line] == list(features.FEATURES)
    assert not list(Path.cwd().iterdir())


def test_doctor_names_the_task_and_the_cause_of_a_failure(run_cli, log_lines, monkeypatch):
    causes = {(name, task): None for name in features.FEATURES for task in ("detect", "segment", "pose", "obb")}
    monkeypatch.setattr(features, "_causes", causes | {("val", "pose"): "its val differs"})
    assert run_cli("doctor")[0] == 1
    assert "val        REFUSED for some tasks\n           pose: its val differs" in log_lines
    assert yolo_postopt.doctor().failures == {"val": {"pose": "its val differs"}}


def test_probe_runs_once_and_leaves_no_trace(weights, data, untested_release):
    files = list_images(data, count=1)
    model = YOLO(weights)
    expected = model.predict(files)

    def get_state():
        numpy_state = np.random.get_state()[1].tolist()
        return torch.get_rng_state().tolist(), numpy_state, random.getstate(), torch.get_num_threads()

    state = get_state()
    features.require_feature("val")
    assert get_state() == state
    for _ in range(2):
        assert_same_results(model.predict(files, postprocess="nms"), expected)
        features._causes.clear()  # as in a new process
    assert untested_release == ["probe_val", "probe_predict"]
    assert [path.name for path in Path.cwd().iterdir()] == ["probes"]


@pytest.mark.skipif(
    ultralytics.__version__ != versions.TESTED_VERSIONS[-1], reason="later releases resemble the newest"
)
@pytest.mark.parametrize("task", TASKS)
def test_probe_input_has_both_matches_and_errors(registered, task):
    with create_probe_input(task) as probe_input:
        task_map = get_task_map(probe_input.validate())
    assert 0.02 < task_map < 0.95


def test_failed_probe_is_not_stored(registered, untested_release, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("cv2.imencode", lambda *_: open("missing/file"))  # noqa: PTH123, SIM115
        with pytest.raises(PostoptError, match=r"val with a recipe cannot be used.*FileNotFoundError"):
            features.require_feature("val")
    features._causes.clear()
    features.require_feature("val")
    assert untested_release == ["probe_val"] * 2


def test_tune_rejects_unknown_matching(weights, data, monkeypatch):
    match_predictions = BaseValidator.match_predictions

    def match_best_ground_truth_only(self, predicted_classes, true_classes, ious):
        return match_predictions(self, predicted_classes, true_classes, ious * (ious == ious.amax(0)))

    features.require_feature("tune")  # a probe would remember the failure for all later tests
    monkeypatch.setattr(BaseValidator, "match_predictions", match_best_ground_truth_only)
    with pytest.raises(PostoptError, match="matches boxes to labels in another way"):
        yolo_postopt.tune(weights, data)


def test_tune_rejects_unknown_ap_integration(weights, data, monkeypatch):
    features.require_feature("tune")
    monkeypatch.setattr(metrics, "compute_ap", lambda recall, precision: (0.75, None, None))
    with pytest.raises(PostoptError, match="computes AP in another way"):
        yolo_postopt.tune(weights, data)


@pytest.mark.parametrize(
    ("statement", "expected_name"),
    [
        ("from ultralytics.cfg import _handle_deprecation", "_handle_deprecation"),
        ("def read(self):\n    return self._pool", "_pool"),
        ("def read(predictor):\n    return getattr(predictor, '_hook')", "_hook"),
        ("def _inputs(self):\n    return super()._inputs()", "_inputs"),
        ("def reset(self):\n    self._feats = None", "_feats"),
        ("def reset(self):\n    self._own = None\n    return self._own", None),
    ],
)
def test_lint_finds_private_name(statement, expected_name):
    Path("module.py").write_text(statement)
    command = [sys.executable, ROOT / "scripts/check_private_names.py", "module.py"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == bool(expected_name)
    assert f" {expected_name} " in run.stdout if expected_name else not run.stdout
