import gc
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib
import pytest
from hypothesis import settings

# Set before Ultralytics is imported: no test touches the network, or the user's settings and caches.
_HOME = Path(tempfile.mkdtemp(prefix="yolo-postopt-tests-"))
(_HOME / "Ultralytics").mkdir()
for font in ("Arial.ttf", "Arial.Unicode.ttf"):
    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), _HOME / "Ultralytics" / font)
for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
    del os.environ[name]
os.environ.update(
    YOLO_OFFLINE="true",
    YOLO_AUTOINSTALL="false",
    YOLO_CONFIG_DIR=str(_HOME),
    YOLO_POSTOPT_CACHE=str(_HOME / "cache"),
    MLFLOW_DISABLE_TELEMETRY="true",
    OPENVINO_TELEMETRY_OPTOUT="1",
    ORT_DISABLE_TELEMETRY="1",
    PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
)

# The xdist workers and all subprocesses inherit these variables. They reduce CPU time.
_STARTUP_DIRECTORY = Path(__file__).parent / "helpers" / "startup"
_MALLOC_TUNABLES = {"mmap_threshold": 2**25, "trim_threshold": 2**29, "top_pad": 2**24, "hugetlb": 1}
os.environ.update(
    # Idle threads spin, which slows down the other test processes.
    OMP_WAIT_POLICY="PASSIVE",
    OMP_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
    ORT_INTRA_OP_NUM_THREADS="1",
    # By default, glibc returns each large tensor to the kernel, and the next one causes page faults again.
    GLIBC_TUNABLES=":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC_TUNABLES.items()),
    PYTHONPATH=os.pathsep.join(filter(None, [str(_STARTUP_DIRECTORY), os.environ.get("PYTHONPATH")])),
)
runpy.run_path(str(_STARTUP_DIRECTORY / "sitecustomize.py"))

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# By real dataset: `real` keeps every n-th image. With 43 images of NEU-DET, a study keeps stock NMS and tests less.
_VALIDATION_STRIDES = {"neu-det": 5, "bccd": 3, "coco256": 6}


def pytest_collection_finish():
    """Exclude the imported modules from garbage collection."""
    gc.freeze()


def pytest_unconfigure():
    shutil.rmtree(_HOME, ignore_errors=True)


@pytest.fixture(scope="session")
def _ultralytics_settings():
    """The temporary settings file: runs go to the working directory, and MLflow logs only where a test asks."""
    from ultralytics.utils import SETTINGS

    assert _HOME in Path(SETTINGS.file).parents
    SETTINGS.update(runs_dir="runs", mlflow=False, sync=False)
    return SETTINGS


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def registered(_ultralytics_settings):
    import yolo_postopt

    yolo_postopt.register()


@pytest.fixture(scope="session")
def weights(registered):
    from yolo_postopt.demo.run import WEIGHTS

    return str(WEIGHTS)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    from yolo_postopt.demo.scenes import write_dataset

    return str(write_dataset(tmp_path_factory.mktemp("scenes"), {"train": 16, "val": 40, "test": 24}))


@pytest.fixture(scope="session")
def tuned(weights, data, tmp_path_factory):
    """The recipe that a study with the default methods saves."""
    import yolo_postopt

    recipe = yolo_postopt.tune(weights, data, trials=6, plots=False, project=tmp_path_factory.mktemp("default")).recipe
    assert "refine" in [step.name for step in recipe.steps]
    assert recipe.trust and recipe.image_conf
    return recipe


@pytest.fixture(scope="session")
def real(tmp_path_factory, registered):
    """A writable copy of the real models, and of evenly spaced images of their data sets."""
    source = os.environ.get("YOLO_POSTOPT_FIXTURES")
    if not source:
        pytest.skip("YOLO_POSTOPT_FIXTURES is not set")
    assert Path(source, "models").is_dir(), f"YOLO_POSTOPT_FIXTURES={source} has no models directory"
    copy = tmp_path_factory.mktemp("real") / "fixtures"
    for name in ("models", *_VALIDATION_STRIDES):
        ignore = shutil.ignore_patterns("*.cache", "train")
        shutil.copytree(Path(source, name), copy / name, copy_function=shutil.copyfile, ignore=ignore)
    for directory in (copy, *copy.rglob("*/")):
        directory.chmod(0o755)
    for name, stride in _VALIDATION_STRIDES.items():
        files = sorted((copy / name / "images" / "val").iterdir())
        for file in set(files) - set(files[::stride]):
            file.unlink()
    return copy


@pytest.fixture(scope="session")
def command(registered):
    """Run a program in a subprocess, and return the completed process, with both streams in `.stdout`."""

    def run(*argv, env=None, timeout=400):
        outside_pytest = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        env = {name: value for name, value in (outside_pytest | (env or {})).items() if value is not None}
        return subprocess.run(
            list(map(str, argv)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=timeout,
            env=env, check=False, errors="replace",
        )  # fmt: skip

    return run


@pytest.fixture
def run_cli(registered, capsys):
    """Run `yolo-postopt` in this process, and return its exit status and its standard error."""
    from yolo_postopt import cli

    def run(*argv):
        original = sys.argv[:]
        sys.argv[:] = ["yolo-postopt", *map(str, argv)]
        try:
            return cli.main(), capsys.readouterr().err
        finally:
            sys.argv[:] = original

    return run


@pytest.fixture
def log_lines(monkeypatch):
    """The messages of this package's logger and of Ultralytics'."""
    from yolo_postopt.utils.logging import LOGGER

    lines = []
    for logger in (LOGGER, LOGGER.parent):
        for level in ("info", "warning"):
            monkeypatch.setattr(logger, level, lambda message: lines.append(str(message)))
    return lines


@pytest.fixture
def data_copy(data):
    """A copy of `data` to change."""
    return Path(shutil.copytree(Path(data).parent, "my data é", ignore=shutil.ignore_patterns("*.cache")), "data.yaml")


@pytest.fixture(scope="session")
def video(data):
    """Six frames of a scene that drifts to the right."""
    import cv2
    import numpy as np

    path, image = Path(data).with_name("drift.avi"), cv2.imread(str(Path(data).parent / "images/val/0000.png"))
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 10, image.shape[1::-1])
    for frame in range(6):
        writer.write(np.roll(image, frame, axis=1))
    writer.release()
    return str(path)
