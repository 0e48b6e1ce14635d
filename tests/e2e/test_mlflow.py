"""MLflow: a local store, a real server, and a server that is unreachable."""

import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlflow
import pytest
from helpers.agreement import QUIET
from helpers.mlflow_stores import list_runs, write_empty_database
from helpers.servers import NO_NETWORK, find_free_port, is_listening, kill, run_process, wait_until
from ultralytics import YOLO

import yolo_postopt
from yolo_postopt import PostoptError, Recipe
from yolo_postopt.demo.scenes import write_dataset
from yolo_postopt.integrations.mlflow.experiments import get_experiment_name, open_experiment
from yolo_postopt.integrations.mlflow.parameters import format_recipe_parameters
from yolo_postopt.study.spaces.step_space import SearchSpace
from yolo_postopt.uploading import upload
from yolo_postopt.utils.logging import LOGGER

FAST_OPTIONS = {"trials": 14, "plots": False, "mlflow": True}


def test_study_logs_one_run_with_ten_child_runs(weights, data):
    write_empty_database()
    model = YOLO(weights)
    model.model.names = {0: "P@R (a)", 1: "P#R (a)", 2: "../划痕"}
    study = yolo_postopt.tune(model, data, holdout="test", **FAST_OPTIONS)
    client, (run,), children = list_runs()
    assert (run.info.status, run.data.params["trials"], len(children)) == ("FINISHED", "14", 10)
    assert {"versions/ultralytics", "fingerprints/model", "fingerprints/data"} <= run.data.params.keys()
    assert run.data.metrics["tuned/map"] == study.tuned["map"]
    assert [point.step for point in client.get_metric_history(run.info.run_id, "trial/map")] == list(range(14))
    assert {file.path for file in client.list_artifacts(run.info.run_id)} == {
        "recipe.yaml",
        "results.json",
        "search_space.yaml",
        "trials.csv",
    }
    params = run.data.params
    class_keys = ("class/0_P_R _a_", "class/1_P_R _a_", "class/2____划痕")
    for key, row in zip(class_keys, study.results["classes"], strict=True):
        assert float(params[f"recipe/{key}/conf"]) == row["conf"]
        for name in ("f1", "precision", "recall"):
            assert run.data.metrics[f"{key}/{name}"] == row["tuned"][name]
    assert params["recipe/steps"].split(" + ") == [step.name for step in study.recipe.steps]
    assert (params["recipe/conf"], params["recipe/input/imgsz"]) == (str(study.recipe.conf), "192")
    assert "methods" not in params
    assert (
        SearchSpace.load(path=next(Path("mlruns").rglob("search_space.yaml"))).to_dict() == SearchSpace.load().to_dict()
    )
    (dataset,) = (item.dataset for item in run.inputs.dataset_inputs)
    assert dataset.name == f"{Path(data).parent.name}/data.yaml (val)"
    assert dataset.digest == study.results["fingerprints"]["data"]
    assert mlflow.active_run() is None
    assert "MLFLOW_TRACKING_URI" not in os.environ


def test_val_logs_when_ultralytics_setting_is_enabled(weights, data, monkeypatch, _ultralytics_settings):
    YOLO(weights).val(data=data, postprocess="soft-nms", **QUIET)
    assert not Path("mlflow.db").exists()
    monkeypatch.setitem(_ultralytics_settings, "mlflow", True)
    write_empty_database()
    metrics = YOLO(weights).val(data=data, postprocess="tune", trials=3, log_model=True, **QUIET)
    validation, study = list_runs()[1]
    assert validation.data.params["recipe/steps"] == study.data.params["recipe/steps"]
    assert Recipe.load(f"models:/{study.outputs.model_outputs[0].model_id}") == metrics.study.recipe
    assert validation.data.metrics["metrics/mAP50-95B"] == metrics.box.map
    assert study.data.metrics["tuned/map"] == pytest.approx(metrics.box.map, abs=1e-3)


def test_val_logs_class_thresholds_of_untuned_recipe_with_single_cls(weights, data, monkeypatch, _ultralytics_settings):
    monkeypatch.setitem(_ultralytics_settings, "mlflow", True)
    write_empty_database()
    YOLO(weights).val(data=data, postprocess=Recipe(steps=["nms"], class_conf={"apple": 0.3}), single_cls=True, **QUIET)
    assert list_runs()[1][0].data.params["recipe/class_conf"] == '{"apple": 0.3}'


def test_study_after_training_logs_as_child_of_training_run(weights, command, tmp_path):
    """In a subprocess: under pytest, Ultralytics starts no run."""
    script = (
        "import sys, ultralytics, yolo_postopt; yolo_postopt.register(); from ultralytics.utils import SETTINGS\n"
        "dict.__setitem__(SETTINGS, 'mlflow', True)\n"
        "from mlflow.telemetry.utils import is_telemetry_disabled as is_off\n"
        "model = ultralytics.YOLO(sys.argv[1])\n"
        "model.add_callback('on_pretrain_routine_start', lambda _: print('telemetry off:', is_off()))\n"
        "model.train(data=sys.argv[2], epochs=1, plots=False, postprocess='tune', trials=3, register_model='m')"
    )
    data = write_dataset(tmp_path / "data", {"train": 4, "val": 8})
    write_empty_database()
    environment = {"MLFLOW_EXPERIMENT_NAME": "e", "MLFLOW_DISABLE_TELEMETRY": None, "CI": None}
    process = command("python", "-c", NO_NETWORK + script, weights, data, env=environment)
    assert "telemetry off: True" in process.stdout
    assert "WENT ONLINE" not in process.stdout
    client, (training,), children = list_runs(experiment="e")
    (study,) = [child for child in children if child.data.tags["mlflow.parentRunId"] == training.info.run_id]
    assert (training.info.status, study.info.run_name) == ("FINISHED", "train/postopt"), process.stdout
    assert client.get_model_version("m", 1).run_id == study.info.run_id
    (study_directory,) = Path().glob("runs/**/postopt")
    assert (study_directory / "recipe.yaml").is_file()
    assert (study_directory.parent / "weights/best.pt").is_file()


def test_study_is_saved_when_server_is_unreachable_or_killed(weights, data, monkeypatch):
    port = find_free_port()
    uri = f"http://me:secret@127.0.0.1:{port}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "line 3")
    monkeypatch.setenv("MLFLOW_RUN", "night")
    warnings = []
    monkeypatch.setattr(LOGGER, "warning", warnings.append)
    study = yolo_postopt.tune(weights, data, register_model="line 3", **FAST_OPTIONS | {"trials": 2})
    study_directory = study.save_dir
    assert json.loads((study_directory / "results.json").read_text())["verdict"]
    assert warnings[-1].endswith("yolo-postopt upload study=runs/postopt/tune register_model='line 3'")
    assert "secret" not in warnings[-1]
    with pytest.raises(PostoptError, match=r"could not load models:/line 3/1 from MLflow at http://\*\*\*@"):
        Recipe.load("models:/line 3/1")

    write_empty_database("server.db")
    store = ["--backend-store-uri", "sqlite:///server.db", "--workers", 1]
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    with run_process("mlflow", "server", "--host", "127.0.0.1", "--port", port, *store, port=port) as server:
        wait_until(lambda: is_listening(port))
        upload(study_directory, register_model="line 3")
        (run,) = list_runs(uri, "line 3")[1]
        assert run.info.run_name == "night"
        assert Recipe.load("models:/line 3/1") == Recipe.load(f"runs:/{run.info.run_id}") == study.recipe
        log_batch = mlflow.MlflowClient.log_batch

        def log_batch_and_kill_server(*arguments):
            log_batch(*arguments)
            kill(server)

        monkeypatch.setattr(mlflow.MlflowClient, "log_batch", log_batch_and_kill_server)
        with pytest.raises(PostoptError, match="could not log to MLflow"):
            upload(study_directory)
    assert Recipe.load("models:/line 3/1") == study.recipe  # only the first call contacts the store


@pytest.fixture
def study_directory(registered):
    return Path(shutil.copytree(Path(__file__).parents[1] / "helpers/format_1", "study"))


def read_artifact(name):
    return next(Path("mlruns").rglob(name)).read_text(encoding="utf-8")


@pytest.fixture
def _fluent_state(monkeypatch):
    """Reset the global state that `set_experiment` changes."""
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    yield
    os.environ.pop("MLFLOW_EXPERIMENT_ID", None)


@pytest.mark.usefixtures("_fluent_state")
def test_study_follows_setting_and_active_experiment_and_omits_images(weights, data):
    yolo_postopt.tune(weights, data, trials=1, plots=False)
    assert not Path("mlflow.db").exists()
    write_empty_database()
    mlflow.set_experiment("private")
    study = yolo_postopt.tune(weights, data, trials=3, mlflow=True)
    assert len(list_runs(experiment="private")[1]) == 1
    assert mlflow.get_experiment_by_name("yolo-postopt") is None
    assert "data:image" in (study.save_dir / "report.html").read_text(encoding="utf-8")
    assert "data:image" not in read_artifact("report.html")
    assert "The search" in read_artifact("report.html")
    shutil.rmtree("mlruns")
    upload(study.save_dir, log_images=True)
    assert "data:image" in read_artifact("report.html")


KILLED_WHILE_MIGRATING = """
import os, sys
def kill_process(event, arguments):
    if event == "open" and "db_migrations/versions" in str(arguments[0]):
        os.kill(os.getpid(), 9)
sys.addaudithook(kill_process)
from yolo_postopt.uploading import upload
upload("study")
"""


def test_store_is_created_atomically(study_directory, command):
    assert command(sys.executable, "-c", KILLED_WHILE_MIGRATING).returncode == -signal.SIGKILL
    assert os.listdir() == ["study"]  # noqa: PTH208
    with ThreadPoolExecutor(2) as threads:
        uploads = list(threads.map(lambda _: command("yolo-postopt", "upload", "study=study"), range(2)))
    assert [process.returncode for process in uploads] == [0, 0], uploads
    assert len({run.info.run_name for run in list_runs()[1]}) == len(list_runs()[1]) == 2


def test_store_survives_deleted_experiment_and_moved_project(study_directory, monkeypatch, tmp_path, log_lines):
    study_directory = study_directory.resolve()
    original_project = tmp_path / "what? 5%"
    original_project.mkdir()
    monkeypatch.chdir(original_project)
    upload(study_directory)
    assert "steps" in read_artifact("recipe.yaml")

    monkeypatch.chdir(tmp_path)
    moved_project = original_project.rename(tmp_path / "moved")
    monkeypatch.chdir(moved_project)
    upload(study_directory)
    assert any(line.endswith("moved or copied, so this run goes to 'yolo-postopt-2'") for line in log_lines)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["moved", "study"]

    original_project.symlink_to(moved_project)  # MLflow itself needs the link to find the first run's artifacts
    client, (first_run,), _ = list_runs()
    (second_run,) = list_runs(experiment="yolo-postopt-2")[1]
    assert [len(client.list_artifacts(run.info.run_id)) for run in (first_run, second_run)] == [4, 4]
    assert open_experiment(client, "yolo-postopt", moved_project) == (first_run.info.experiment_id, None)

    client.delete_experiment(first_run.info.experiment_id)
    upload(study_directory)
    assert len(list_runs(experiment="yolo-postopt-2")[1]) == 2


def test_open_experiment_replaces_experiment_of_copied_project_but_not_custom_location(tmp_path):
    write_empty_database()
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    original_directory = tmp_path / "original/mlruns/1"
    original_directory.mkdir(parents=True)
    experiment_id = client.create_experiment("a", original_directory.as_uri())
    assert open_experiment(client, "a", tmp_path) == (experiment_id, None)

    shutil.copytree(original_directory.parent, "mlruns")
    replacement_id, warning = open_experiment(client, "a", tmp_path)
    assert client.get_experiment(replacement_id).artifact_location.startswith((tmp_path / "mlruns").as_uri())
    assert str(original_directory.parent) in warning
    assert open_experiment(client, "a", None) == (experiment_id, None)


def test_run_names_are_distinct(study_directory):
    write_empty_database()
    name = 'it\'s "5%"'
    for project in ("runs/postopt", "runs/postopt", "line 3"):
        upload(shutil.copytree(study_directory, Path(project, name), dirs_exist_ok=True))
    _, runs, children = list_runs()
    assert [run.info.run_name for run in runs] == [f"line 3/{name}", f"{name} {runs[1].info.run_id[:8]}", name]
    assert len({run.info.run_name for run in children}) == 30


def test_format_recipe_parameters_separates_repeated_steps_and_omits_coefficients():
    steps = [{"nms": {"iou": {"P@R": 0.5}}}, {"rescore": {"coefficients": {"bias": 1}}}, {"nms": {"iou": 0.4}}]
    recipe = Recipe(steps=steps, views=[{}, {"model": "/home/me/b.pt"}], class_conf={"1": 0.3})
    parameters = format_recipe_parameters(recipe.replace(names=["P@R", "b"]))
    assert parameters.items() >= {
        ("recipe/steps", "nms + rescore + nms"),
        ("recipe/nms/iou", '{"P@R": 0.5}'),
        ("recipe/nms_2/iou", "0.4"),
        ("recipe/views", '[{}, {"model": "b.pt"}]'),
        ("recipe/class/1_b/conf", "0.3"),
    }
    assert not any("coefficients" in key for key in parameters)


@pytest.mark.usefixtures("_fluent_state")
def test_upload_nests_under_active_run_in_file_store(study_directory, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = mlflow.MlflowClient(Path("mlruns").resolve().as_uri())
    with mlflow.start_run(experiment_id=client.create_experiment("old")):
        upload(study_directory)
    assert f"{Path.cwd().name}/study" in [run.info.run_name for run in list_runs(client.tracking_uri, "old")[2]]
    assert not Path("mlflow.db").exists()


def test_get_experiment_name_is_absolute_on_databricks():
    assert get_experiment_name("databricks") == "/Shared/yolo-postopt"


def test_artifact_upload_extends_timeout_and_marks_run_failed_on_error(study_directory, monkeypatch):
    write_empty_database()
    upload(study_directory)
    log_text = mlflow.MlflowClient.log_text
    timeouts = []

    def log_text_and_fail(client, *arguments):
        timeouts.append(int(os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"]))
        log_text(client, *arguments)
        raise OSError("quota exceeded")

    monkeypatch.setattr(mlflow.MlflowClient, "log_text", log_text_and_fail)
    with pytest.raises(PostoptError, match="quota exceeded"):
        upload(study_directory)
    assert timeouts == [120]
    assert [run.info.status for run in list_runs()[1]] == ["FAILED", "FINISHED"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("results.json", lambda text: text[:99], "results.json cannot be read"),
        ("results.json", lambda text: text.replace('"version": 1', '"version": 2'), "format 1, not 2; upgrade"),
        ("results.json", lambda text: text.replace('"classes"', '"x"'), "results.json is not .* it has no 'classes'"),
        ("trials.csv", lambda text: "", "trials.csv cannot be read"),
    ],
)
def test_upload_names_invalid_file_before_logging(study_directory, name, change, message):
    (study_directory / name).write_text(change((study_directory / name).read_text()))
    with pytest.raises(PostoptError, match=message):
        upload(study_directory)
    assert not Path("mlflow.db").exists()


def test_command_logs_from_a_second_process(weights, data, command):
    script = "import sys; from yolo_postopt.cli import main; print(main(), 'mlflow' in sys.modules)"
    argv = [sys.executable, "-c", script, "compare", f"model={weights}", f"data={data}", "mlflow=True"]
    assert command(*argv, "postprocess=nms").stdout.endswith("2 False\n")
    assert not Path("mlflow.db").exists()

    write_empty_database()
    client = mlflow.MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")
    client.delete_experiment(client.create_experiment("line 2"))
    output = command(*argv, "postprocess=nms,auto", env={"MLFLOW_EXPERIMENT_NAME": "line 2"}).stdout
    assert "Logged to MLflow" in output
    assert "The MLflow experiment 'line 2' is deleted, so this run goes to 'line 2-2'" in output
    assert output.endswith("0 False\n")
    (run,) = list_runs(experiment="line 2-2")[1]
    assert (run.info.status, run.data.params["postprocess"]) == ("FINISHED", "nms,auto")
    assert "compare.json" in {file.path for file in client.list_artifacts(run.info.run_id)}
