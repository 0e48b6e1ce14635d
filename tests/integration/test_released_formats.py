"""A recipe, a study directory and an Optuna study that the first release (85fe150) wrote."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import mlflow
import pytest
import yaml
from helpers.agreement import QUIET
from helpers.scenes import create_noisy_capture
from ultralytics import YOLO

from yolo_postopt import PostoptError, Recipe
from yolo_postopt.study import runner
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.storage import open_optuna_study
from yolo_postopt.study.view_space import ViewSearchSpace
from yolo_postopt.uploading import upload

HELPERS_DIRECTORY = Path(__file__).parents[1] / "helpers"
STUDY_DIRECTORY = HELPERS_DIRECTORY / "format_1"
STORED_RESULTS = json.loads((STUDY_DIRECTORY / "results.json").read_text(encoding="utf-8"))


def test_format_1_recipe_loads_and_reproduces_its_map(weights, data):
    recipe = Recipe.load(STUDY_DIRECTORY / "recipe.yaml")
    assert recipe.to_dict() == yaml.safe_load((STUDY_DIRECTORY / "recipe.yaml").read_bytes())
    metrics = YOLO(weights).val(data=data, postprocess=STUDY_DIRECTORY / "recipe.yaml", **QUIET)
    assert metrics.box.map == pytest.approx(STORED_RESULTS["tuned"]["map"], abs=3e-3)


def test_format_1_study_directory_uploads(monkeypatch):
    tracking_uri = f"sqlite:///{Path('mlflow.db').resolve()}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
    upload(shutil.copytree(STUDY_DIRECTORY, "study"))
    client = mlflow.MlflowClient(tracking_uri)
    runs = client.search_runs([client.get_experiment_by_name("yolo-postopt").experiment_id])
    (study_run,) = (run for run in runs if "mlflow.parentRunId" not in run.data.tags)
    assert (study_run.info.status, study_run.data.metrics["tuned/map"]) == ("FINISHED", STORED_RESULTS["tuned"]["map"])
    assert len(runs) == 1 + 10  # one child run for each of the ten best trials
    assert next(Path("mlruns").rglob("recipe.yaml")).read_bytes() == (STUDY_DIRECTORY / "recipe.yaml").read_bytes()


def test_default_study_of_first_release_resumes_with_its_own_methods():
    Path("space.yaml").write_text(
        "{nms: {iou: {low: 0.3, high: 0.9, step: 0.025}}, soft-nms: {}, soft-nms-linear: {}, diou-nms: {}, wbf: {}, "
        "vote: {}, rescore: {}, inter-class: {}}"
    )
    config, capture = TuningConfig(storage="sqlite:///optuna.db", trials=3), create_noisy_capture(0, 30)
    open_optuna_study(replace(config, space="space.yaml"), {})
    view_space = ViewSearchSpace(Recipe(steps=[], input={}, names=capture.names))
    assert runner.run_study(capture, view_space, config).trials[1].method == "nms + vote + rescore + inter-class"

    open_optuna_study(replace(config, study_name="narrow", methods=["nms"]), {})
    with pytest.raises(PostoptError, match="has other settings: methods"):
        open_optuna_study(replace(config, study_name="narrow"), {})


def test_format_1_optuna_study_resumes_without_rerunning_stored_trials():
    with closing(sqlite3.connect("optuna.db")) as connection:
        connection.executescript((HELPERS_DIRECTORY / "format_1_optuna.sql").read_text(encoding="utf-8"))
    config, capture = (
        TuningConfig(storage="sqlite:///optuna.db", trials=6, methods="nms,rescore"),
        create_noisy_capture(0, 30),
    )
    study, new_trials = open_optuna_study(config, {}), []
    stored_trials = study.trials
    view_space = ViewSearchSpace(Recipe(steps=[], input={}, names=capture.names))
    outcome = runner.run_study(capture, view_space, config, study, new_trials.append)
    assert study.trials[:3] == stored_trials
    assert (len(new_trials), len(outcome.trials)) == (3, 6)
    assert [trial.user_attrs["usual"] for trial in study.trials] == [True] * 3 + [False] * 3
