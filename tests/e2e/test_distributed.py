"""Studies over several processes: a real PostgreSQL and a real Ray."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import optuna
import psutil
import pytest
import torch
from helpers.servers import find_free_port, kill, run_process, wait_until

import yolo_postopt
from yolo_postopt import PostoptError
from yolo_postopt.integrations.ultralytics.data.sharding import select_worker_device
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.search.storage import open_optuna_study

FAST_OPTIONS = {"plots": False, "mlflow": False}


@pytest.fixture
def storage():
    binary_directory = next(Path("/usr/lib/postgresql").glob("*/bin"), None)
    if binary_directory is None:
        pytest.skip("PostgreSQL is not installed")
    port, user = find_free_port(), "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "password").write_text("s3cret")
        if user:
            shutil.chown(directory, user)
        options = ["-U", "tuner", "-A", "scram-sha-256", "--pwfile", "password", "--no-sync"]
        subprocess.run(
            [binary_directory / "initdb", "db", *options], cwd=directory, user=user, check=True, capture_output=True
        )
        settings = ["-D", "db", "-p", port, "-h", "127.0.0.1", "-k", directory, "-F"]
        with run_process(binary_directory / "postgres", *settings, port=port, cwd=directory, user=user) as server:
            yield f"postgresql+psycopg2://tuner:s3cret@127.0.0.1:{port}/postgres"
            server.send_signal(signal.SIGQUIT)  # its children leave the process group, so it must end them itself
            server.wait()


def test_workers_share_study_and_survive_killed_worker(storage, weights, data):
    arguments = ["yolo-postopt", "tune", f"model={weights}", f"data={data}", f"storage={storage}", "study_name=shared"]
    yolo_postopt.tune(weights, data, storage=storage, study_name="shared", trials=5, project="first", **FAST_OPTIONS)
    shared_study = optuna.load_study(study_name="shared", storage=storage)

    def get_completed_trials():
        completed_trials = shared_study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.COMPLETE])
        return {trial.number: trial.value for trial in completed_trials}

    with run_process(*arguments, "trials=100000", "mlflow=False") as killed_worker:
        earlier_trials = wait_until(lambda: len(get_completed_trials()) >= 25 and get_completed_trials())
        kill(killed_worker)
    trials = len(get_completed_trials()) + 60
    with Path("log").open("w") as log, run_process(*arguments, f"trials={trials}", "project=a", stdout=log) as worker:
        wait_until(lambda: len(get_completed_trials()) > trials - 60)
        study = yolo_postopt.tune(weights, data, storage=storage, study_name="shared", trials=trials, **FAST_OPTIONS)
        assert worker.wait(300) == 0
    assert earlier_trials.items() <= get_completed_trials().items()
    assert yolo_postopt.Recipe.load("a/tune/recipe.yaml") == study.recipe
    assert json.loads(Path("a/tune/results.json").read_text())["trials"] == trials
    assert not [path for path in Path().rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]

    with pytest.raises(PostoptError, match="objective is balanced there and f1 here"):
        yolo_postopt.tune(weights, data, storage=storage, study_name="shared", objective="f1")
    with pytest.raises(PostoptError, match=r"cannot open storage=\S*://\*\*\*@"):
        yolo_postopt.tune(weights, data, storage=storage.replace("s3cret", "wrong"))


@pytest.mark.parametrize("attributes", [{}, {"settings": {"lr": 1}}], ids=str)
def test_open_optuna_study_rejects_foreign_study_without_modifying_it(attributes):
    foreign_study = optuna.create_study(storage="sqlite:///foreign.db", study_name="foreign", direction="maximize")
    foreign_study.optimize(lambda trial: trial.suggest_float("x", 0, 1), 2)
    for key, value in attributes.items():
        foreign_study.set_user_attr(key, value)
    with pytest.raises(PostoptError, match="'foreign' was not made by yolo-postopt"):
        open_optuna_study(TuningConfig(storage="sqlite:///foreign.db", study_name="foreign"), {})
    assert (len(foreign_study.trials), foreign_study.user_attrs) == (2, attributes)


@pytest.mark.parametrize(
    ("driver_device", "has_gpu", "expected"),
    [("cuda:1", True, "cuda:0"), ("cuda:0", False, "cpu"), ("mps", True, "cpu")],
)
def test_select_worker_device_returns_available_device(driver_device, has_gpu, expected):
    device = select_worker_device(torch.device(driver_device), is_half=False, has_gpu=has_gpu)
    assert device == torch.device(expected)


def test_ray_capture_matches_local_capture_after_worker_is_killed(weights, tmp_path, registered):
    from yolo_postopt.demo.scenes import write_dataset

    data, port = write_dataset(tmp_path / "scenes", {"val": 160}), find_free_port()
    # Without clusters enabled, Ray takes the loopback address as the node's.
    ray_environment = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    ray_environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    head_command = [
        "ray",
        "start",
        "--head",
        "--block",
        "--node-ip-address=127.0.0.1",
        f"--port={port}",
        "--num-cpus=1",
    ]
    head_command += ["--include-dashboard=false", "--disable-usage-stats", "--object-store-memory=200000000"]
    arguments = ["yolo-postopt", "tune", f"model={weights}", f"data={data}", "trials=6", "plots=False", "mlflow=False"]
    with (
        tempfile.TemporaryDirectory() as directory,
        run_process(*head_command, f"--temp-dir={directory}", port=port, env=ray_environment) as ray,
    ):
        environment = ray_environment | {"YOLO_POSTOPT_CACHE": str(tmp_path / "cache")}
        with run_process(*arguments, f"ray=127.0.0.1:{port}", "project=ray", env=environment) as driver:
            wait_until(lambda: list(tmp_path.glob("cache/captures/.shards-*/0")) or driver.poll() is not None)
            processes = psutil.Process(ray.pid).children(recursive=True)
            wait_until(lambda: [process for process in processes if "_capture_shard" in " ".join(process.cmdline())])[
                0
            ].kill()
            assert driver.wait(300) == 0
        ray.terminate()
        ray.wait(60)
    distributed_results = json.loads(Path("ray/tune/results.json").read_text())
    assert distributed_results["tuned"] == pytest.approx(
        yolo_postopt.tune(weights, data, trials=6, **FAST_OPTIONS).tuned, abs=1e-3
    )
