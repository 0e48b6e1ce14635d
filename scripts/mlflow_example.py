"""Open the example study in MLflow's UI, or with --regenerate run it again.

An MLflow store holds absolute paths and is tied to one schema, so the repository keeps the study's files, and this
script logs them to a fresh store under runs/.
"""

import argparse
import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

STUDY = Path(__file__).resolve().parents[1] / "mlruns_example" / "demo"
FILES = ("recipe.yaml", "results.json", "trials.csv", "report.html")
STORE = Path("runs", "mlflow-example")


def regenerate_study() -> None:
    from yolo_postopt.demo.run import demo

    STUDY.mkdir(parents=True, exist_ok=True)
    # In a temporary working directory, so that the study's paths are relative.
    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.chdir(temporary_directory):
        directory = demo(mlflow=False).save_dir
        for name in FILES:
            shutil.copyfile(directory / name, STUDY / name)
    print(f"Wrote {STUDY}")


def serve_ui(port: int) -> None:
    for name in [name for name in os.environ if name.startswith("MLFLOW_")]:  # they would point at the user's store
        del os.environ[name]
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    from yolo_postopt.uploading import upload

    shutil.rmtree(STORE, ignore_errors=True)
    STORE.mkdir(parents=True)
    os.chdir(STORE)
    upload(STUDY, log_images=True)
    print(f"Open http://127.0.0.1:{port}/#/experiments/1/runs and stop the server with Ctrl-C.", flush=True)
    options = ["--backend-store-uri", "sqlite:///mlflow.db", "--host", "127.0.0.1", "--port", str(port)]
    os.execv(sys.executable, [sys.executable, "-m", "mlflow", "ui", "--workers", "1", *options])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--regenerate", action="store_true", help="run the demo's study and keep its files")
    parser.add_argument("--port", type=int, default=5000)
    arguments = parser.parse_args()
    if arguments.regenerate:
        regenerate_study()
    else:
        serve_ui(arguments.port)
