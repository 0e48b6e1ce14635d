"""A stored study that is resumed by another release."""

from dataclasses import replace

import pytest
from helpers.scenes import create_noisy_capture
from helpers.synthetic_study import create_view_space

from yolo_postopt.steps.rescore import Rescore
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.runner import run_study

CAPTURE = create_noisy_capture(0, 30)
STORAGE = "sqlite:///optuna.db"


def list_trials(capture, **options):
    return run_study(capture, create_view_space(capture), TuningConfig(**options)).trials


def test_resumed_study_ranks_all_trials_by_one_definition_of_ap():
    stored = list_trials(replace(CAPTURE, ap_integration="trapezoid"), trials=2, storage=STORAGE)
    resumed = list_trials(CAPTURE, trials=3, storage=STORAGE)
    assert [trial.metrics for trial in resumed] == [trial.metrics for trial in list_trials(CAPTURE, trials=3)]
    assert resumed[1].metrics["map"] != pytest.approx(stored[1].metrics["map"])


def test_resumed_study_ignores_a_new_default_step(monkeypatch):
    list_trials(CAPTURE, trials=1, storage=STORAGE)
    monkeypatch.setattr(Rescore, "is_default", True)
    assert "rescore" in list_trials(CAPTURE, trials=2)[1].method
    assert "rescore" not in list_trials(CAPTURE, trials=2, storage=STORAGE)[1].method
