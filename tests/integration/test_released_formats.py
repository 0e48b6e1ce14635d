"""Recipes, study directories and Optuna studies that releases wrote: `format_1` by 85fe150, `prior_1` by 8516cbe."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import mlflow
import optuna
import pytest
import yaml
from helpers.agreement import QUIET
from helpers.scenes import create_noisy_capture
from helpers.synthetic_study import create_view_space
from ultralytics import YOLO

from yolo_postopt import PostoptError, Recipe, tune
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.runner import run_study
from yolo_postopt.study.search.storage import open_optuna_study
from yolo_postopt.uploading import upload

HELPERS_DIRECTORY = Path(__file__).parents[1] / "helpers"


def read_results(directory):
    return json.loads((directory / "results.json").read_text(encoding="utf-8"))


def restore_optuna_database(name):
    with closing(sqlite3.connect("optuna.db")) as connection:
        connection.executescript((HELPERS_DIRECTORY / f"{name}_optuna.sql").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", ["format_1", "prior_1"])
def test_stored_recipe_loads_and_reproduces_its_metrics(name, weights, data):
    path = HELPERS_DIRECTORY / name / "recipe.yaml"
    assert Recipe.load(path).to_dict() == yaml.safe_load(path.read_bytes())
    metrics = YOLO(weights).val(data=data, postprocess=path, **QUIET)
    expected = read_results(path.parent)["tuned"]
    assert metrics.box.map == pytest.approx(expected["map"], abs=3e-3)
    assert metrics.at_thresholds["f1"] == pytest.approx(expected["f1"], abs=3e-3)


@pytest.mark.parametrize(("name", "child_count"), [("format_1", 10), ("prior_1", 6)])
def test_stored_study_directory_uploads(name, child_count, monkeypatch):
    directory = HELPERS_DIRECTORY / name
    tracking_uri = f"sqlite:///{Path('mlflow.db').resolve()}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
    upload(shutil.copytree(directory, "study"))
    client = mlflow.MlflowClient(tracking_uri)
    runs = client.search_runs([client.get_experiment_by_name("yolo-postopt").experiment_id])
    (study_run,) = (run for run in runs if "mlflow.parentRunId" not in run.data.tags)
    assert study_run.info.status == "FINISHED"
    assert study_run.data.metrics["tuned/map"] == read_results(directory)["tuned"]["map"]
    assert len(runs) == 1 + child_count
    assert next(Path("mlruns").rglob("recipe.yaml")).read_bytes() == (directory / "recipe.yaml").read_bytes()


def test_prior_1_optuna_study_resumes_with_its_prior_and_its_padded_view(weights, data):
    restore_optuna_database("prior_1")
    storage = {"storage": "sqlite:///optuna.db", "study_name": "released"}
    stored_study = optuna.load_study(**storage)
    stored_trials = stored_study.trials
    # The fingerprint of the generated images depends on the libraries that draw and encode them.
    fingerprint = tune(weights, data, trials=1, plots=False).results["fingerprints"]["data"]
    stored_study.set_user_attr("settings", stored_study.user_attrs["settings"] | {"data": fingerprint})
    study = tune(weights, data, trials=8, plots=False, **storage)
    assert optuna.load_study(**storage).trials[:6] == stored_trials
    assert (study.results["trials"], study.recipe.steps[1].prior) == (8, 1)
    assert "pad=16" in (study.save_dir / "trials.csv").read_text()


def test_default_study_of_first_release_resumes_with_its_own_methods():
    Path("space.yaml").write_text(
        "{nms: {iou: {low: 0.3, high: 0.9, step: 0.025}}, soft-nms: {}, soft-nms-linear: {}, diou-nms: {}, wbf: {}, "
        "vote: {}, rescore: {}, inter-class: {}}"
    )
    config = TuningConfig(storage="sqlite:///optuna.db", trials=3)
    capture = create_noisy_capture(0, 30)
    open_optuna_study(replace(config, space="space.yaml"), {})
    outcome = run_study(capture, create_view_space(capture), config)
    assert outcome.trials[1].method == "nms + vote + rescore + inter-class"

    open_optuna_study(replace(config, study_name="narrow", methods=["nms"]), {})
    with pytest.raises(PostoptError, match="has other settings: methods"):
        open_optuna_study(replace(config, study_name="narrow"), {})


def test_format_1_optuna_study_resumes_without_rerunning_stored_trials():
    restore_optuna_database("format_1")
    config = TuningConfig(storage="sqlite:///optuna.db", trials=6, methods="nms,rescore")
    capture = create_noisy_capture(0, 30)
    study = open_optuna_study(config, {})
    stored_trials = study.trials
    new_trials = []
    outcome = run_study(capture, create_view_space(capture), config, optuna_study=study, on_trial=new_trials.append)
    assert study.trials[:3] == stored_trials
    assert (len(new_trials), len(outcome.trials)) == (3, 6)
    assert [trial.user_attrs["usual"] for trial in study.trials] == [True] * 3 + [False] * 3
