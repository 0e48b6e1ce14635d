"""What the two second processes save, and what the probes of an untested Ultralytics cost.

python benchmarks/overheads.py [processes] [probes]
"""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from common import locate_dataset, measure_command_seconds, measure_in_turn, print_table, select_arguments

DATASET_NAME = "BCCD"
ROUND_COUNT = 2
COMMAND = "import contextlib, sys\nfrom yolo_postopt import cli\n{}\nsys.exit(cli.main())"
DISABLE_LOGGING_PROCESS = "cli._prepare_logging = lambda arguments: contextlib.nullcontext()"
DISABLE_COMPILING_PROCESS = "from yolo_postopt.utils import jit; jit.CPU_COUNT = 1"
# Prints the seconds of each probe, in a process that has loaded what the features need in any case.
PROBES = """
import sys, time, ultralytics, yolo_postopt
weights, data, imgsz = sys.argv[1:]
yolo_postopt.register()
yolo_postopt.tune(weights, data, imgsz=int(imgsz), fraction=0.2, trials=2, plots=False, mlflow=False)
ultralytics.YOLO(weights).track(ultralytics.ASSETS / "bus.jpg", postprocess="auto")
from yolo_postopt.integrations.ultralytics.probes import features
for name in features.FEATURES:
    start = time.perf_counter()
    assert features.find_incompatibility(name, "detect", uses_disk_cache=False) is None
    print(name, f"{time.perf_counter() - start:.2f}", file=sys.stderr)
"""


def run_command(statement, argv, *, compiles):
    """Run `yolo-postopt` after `statement`, with no captures, a new MLflow store and, if it `compiles`, no kernels."""
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        environment = {"YOLO_POSTOPT_CACHE": directory} | ({"NUMBA_CACHE_DIR": directory} if compiles else {})
        measure_command_seconds("python", "-c", COMMAND.format(statement), *argv, **environment)


def measure_processes():
    weights, data, imgsz = locate_dataset(DATASET_NAME)
    image = min((data.parent / "images/test").iterdir())
    model_argv = [f"model={weights}", f"imgsz={imgsz}"]
    cases = {
        "MLflow, tune": (DISABLE_LOGGING_PROCESS, ["tune", f"data={data}"]),
        "MLflow, compare": (DISABLE_LOGGING_PROCESS, ["compare", f"data={data}", "postprocess=nms,auto"]),
        "Compiling, first predict": (DISABLE_COMPILING_PROCESS, ["predict", f"source={image}", "postprocess=auto"]),
    }
    rows = []
    for name, (statement, argv) in cases.items():
        run = partial(run_command, argv=[*argv, *model_argv], compiles=statement is DISABLE_COMPILING_PROCESS)
        seconds = measure_in_turn({"with": partial(run, ""), "without": partial(run, statement)}, ROUND_COUNT)
        saving = 1 - seconds["with"] / seconds["without"]
        rows.append([name, f"{seconds['with']:.1f}", f"{seconds['without']:.1f}", f"{saving:.0%}"])
    print_table("Seconds with and without the second process", ["", "with", "without", "saving"], *rows)


def measure_probes():
    weights, data, imgsz = locate_dataset(DATASET_NAME)
    command = [sys.executable, "-c", PROBES, shutil.copy(weights, Path.cwd()), data, str(imgsz)]
    run = subprocess.run(command, check=True, capture_output=True, text=True)
    print_table("Seconds per probe", *(line.split() for line in run.stderr.splitlines() if len(line.split()) == 2))


MODES = {"processes": measure_processes, "probes": measure_probes}


def main():
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        for mode in select_arguments(MODES) or MODES:
            MODES[mode]()


if __name__ == "__main__":
    main()
