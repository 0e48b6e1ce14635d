"""Fault injection: a read-only file system, a killed process and a memory limit."""

import compileall
import json
import multiprocessing
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from helpers.servers import FAST_COMPILATION

import yolo_postopt
from yolo_postopt import Recipe
from yolo_postopt.sources.model import ModelSource

FAST_OPTIONS = {"trials": 4, "plots": False, "mlflow": False}
MAIN = """
os.environ.update(environment)
sys.argv[1:] = arguments
from yolo_postopt.cli import main
sys.exit(main())
"""

# An audit hook, because file permissions do not apply to root, and CI may run as root.
READ_ONLY = """
import os, sys
def reject_write(event, arguments):
    writes = event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if writes and "read-only" in str(arguments[0]):
        raise OSError(30, "Read-only file system", arguments[0])
sys.addaudithook(reject_write)
access = os.access
os.access = lambda path, mode, **kwargs: (
    access(path, mode, **kwargs) and not (mode & os.W_OK and "read-only" in str(path))
)
"""

KILLED_AT = """
import os, sys
def kill_process(event, arguments):
    if event == "os.rename" and str(arguments[0]).split(os.sep)[-1].lstrip(".").startswith({name!r}):
        os.kill(os.getpid(), 9)
sys.addaudithook(kill_process)
"""


def run_forked_study(preamble, model, data):
    """Run `preamble` and `yolo-postopt tune` in a child process, and return its exit status.

    An audit hook cannot be removed, so it needs its own process. The fork server imports torch once for all of them.
    """
    options = {"model": model, "data": data, **FAST_OPTIONS}
    arguments = ["tune", *(f"{key}={value}" for key, value in options.items())]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ultralytics.models.yolo", "torchvision", "optuna", "numba", "scipy.stats"])
    variables = {"arguments": arguments, "environment": dict(os.environ)}
    process = context.Process(target=exec, args=(preamble + MAIN, variables))
    process.start()
    process.join(timeout=400)
    exit_status = process.exitcode
    process.kill()
    return exit_status


def test_tune_accepts_read_only_dataset(weights, data):
    directory = shutil.copytree(Path(data).parent, "read-only", ignore=shutil.ignore_patterns("*.cache"))
    assert run_forked_study(READ_ONLY, weights, f"{directory}/data.yaml") == 0
    assert not list(Path(directory).rglob("*.cache"))


@pytest.mark.parametrize("home", ["home", "read-only-home"])
def test_ops_compile_and_run_from_read_only_installation(command, home):
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(yolo_postopt.__file__).parent, "read-only/yolo_postopt", ignore=ignore)
    script = "from yolo_postopt import ops; print(ops.__file__, ops.nms([[0, 0, 9, 9]] * 2, [0.5, 0.6]).index)"
    environment = {"PYTHONPATH": "read-only", "XDG_CACHE_HOME": str(Path(home).resolve()), "NUMBA_CACHE_DIR": None}
    process = command(sys.executable, "-c", READ_ONLY + script, env=environment | FAST_COMPILATION)
    assert "compiling kernels" in process.stdout
    assert process.stdout.endswith("read-only/yolo_postopt/ops/__init__.py [1]\n"), process.stdout
    assert any(Path(home).rglob("*.nbi")) == (home == "home")


@pytest.mark.parametrize("name", ["capture", "recipe.yaml", "results.json"])
def test_killed_study_leaves_no_partial_file(name, weights, data, monkeypatch):
    previous_study = yolo_postopt.tune(weights, data, **FAST_OPTIONS)
    original_files = {path: path.read_bytes() for path in previous_study.save_dir.iterdir()}
    monkeypatch.setenv("YOLO_POSTOPT_CACHE", "cache")
    assert run_forked_study(KILLED_AT.format(name=name), weights, data) == -signal.SIGKILL
    assert not Path("runs/postopt/tune-2/results.json").exists()
    assert all(Recipe.load(path) == previous_study.recipe for path in Path().glob("runs/postopt/*/recipe.yaml"))
    assert yolo_postopt.tune(weights, data, **FAST_OPTIONS).recipe == previous_study.recipe
    assert original_files == {path: path.read_bytes() for path in previous_study.save_dir.iterdir()}


def test_results_are_written_after_holdout_and_record_its_interruption(weights, data, monkeypatch):
    def raise_interrupt(*arguments):
        assert not list(Path().glob("runs/postopt/*/*"))
        raise KeyboardInterrupt

    monkeypatch.setattr(ModelSource, "load_holdout", raise_interrupt)
    results = yolo_postopt.tune(weights, data, holdout="test", **FAST_OPTIONS).results
    assert (results["verdict"], results["interrupted"], "holdout" in results) == ("uncertain", True, False)


def test_ops_run_from_installation_without_source_files(command):
    shutil.copytree(Path(yolo_postopt.__file__).parent, "yolo_postopt", ignore=shutil.ignore_patterns("__pycache__"))
    compileall.compile_dir("yolo_postopt", legacy=True, quiet=1)
    for source in list(Path("yolo_postopt").rglob("*.py")):
        source.unlink()
    script = "from yolo_postopt import ops; print(ops.__file__, ops.nms([[0, 0, 9, 9]] * 2, [0.5, 0.6]).index)"
    assert command(sys.executable, "-c", script, env=FAST_COMPILATION).stdout.endswith("__init__.pyc [1]\n")


ALIASES = "".join(f"  - &a{n + 1} [{', '.join([f'*a{n}'] * 30)}]\n" for n in range(9))
RECIPES_OVER_LIMITS = {
    "size": ("steps: [nms]\n" + "# padding\n" * 300_000, "larger than the limit"),
    "nesting": ("steps: " + "[" * 50_000 + "]" * 50_000, "depth"),
    "aliases": (f"steps: [nms]\nnames:\n  - &a0 [x]\n{ALIASES}", "names"),
    "views": (json.dumps({"steps": ["nms"], "views": [{}] * 5_000}), "at most 64"),
    "steps": (json.dumps({"steps": ["nms"] * 5_000}), "at most 16"),
    "code": ("steps: !!python/object/apply:os.mkdir [created]", "unknown step"),
}


@pytest.mark.parametrize(("text", "message"), RECIPES_OVER_LIMITS.values(), ids=RECIPES_OVER_LIMITS)
def test_recipe_load_rejects_file_over_limit_within_memory_limit(text, message, command):
    Path("recipe.yaml").write_text(text)
    preamble = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2**30,) * 2); import yolo_postopt as p; "
    process = command(sys.executable, "-c", preamble + "p.Recipe.load('recipe.yaml')", timeout=30)
    assert message in process.stdout.split("PostoptError: ")[-1]
    assert os.listdir() == ["recipe.yaml"]  # noqa: PTH208
