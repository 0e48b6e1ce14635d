"""The commands and `tune`, end to end, on the dataset layouts that users have."""

import contextlib
import json
import os
import re
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

import cv2
import pytest
import torch
from helpers.agreement import QUIET, list_images
from helpers.servers import NO_NETWORK, copy_compiled_kernels
from ultralytics import YOLO

import yolo_postopt
from yolo_postopt import PostoptError, Recipe
from yolo_postopt.sources import model_split

ROOT = Path(__file__).parents[2]
FAST_OPTIONS = {"trials": 8, "plots": False, "mlflow": False}


def install_package(command, target, directory):
    """Install `target` into a new environment in `directory`, and return its `site-packages`.

    The new environment shares this one's dependencies, but not its copy of the package.
    """
    python = directory / "bin/python"
    assert command(sys.executable, "-m", "venv", "--without-pip", directory).returncode == 0
    process = command(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-compile", target)
    assert process.returncode == 0, process.stdout
    (site_packages,) = directory.glob("lib/*/site-packages")
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    yolo_script = Path(shutil.which("yolo")).read_text().split("\n", 1)[1]
    (directory / "bin/yolo").write_text(f"#!{python}\n{yolo_script}")
    (directory / "bin/yolo").chmod(0o755)
    assert str(site_packages) in command(python, "-c", "import yolo_postopt as p; print(p.__file__)").stdout
    return site_packages


@pytest.fixture(scope="module")
def wheel_demo(command, tmp_path_factory):
    """The working directory and the process of a demo, run from a wheel with default settings and no network."""
    directory = tmp_path_factory.mktemp("wheel")
    with contextlib.chdir(directory):
        assert command(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", ROOT).returncode == 0
        copy_compiled_kernels(install_package(command, next(Path("dist").glob("*.whl")), directory / "new"))
        program = Path("new/bin/yolo-postopt")
        shebang, script = program.read_text().split("\n", 1)
        program.write_text(shebang + NO_NETWORK + script)
        # Unset every variable that disables network access, so that the result depends on the package alone.
        environment = dict.fromkeys(
            ("MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK", "YOLO_OFFLINE", "YOLO_AUTOINSTALL", "CI")
        )
        Path("settings").mkdir()
        environment["YOLO_CONFIG_DIR"] = str(directory / "settings")
        return directory, command(program, "demo", "trials=20", env=environment)


def test_package_runs_when_installed_from_git(command, tmp_path):
    """This builds the same wheel as `wheel_demo`, unless a file is missing from the repository."""
    site_packages = install_package(command, f"git+{ROOT.as_uri()}", tmp_path / "new")
    assert (site_packages / "yolo_postopt/demo/seeds.pt").is_file()
    assert "Did you mean 'soft-nms'" in command("new/bin/yolo", "val", "postprocess=softnms").stdout


def test_demo_makes_no_network_request_with_default_settings(wheel_demo):
    _, demo = wheel_demo
    assert "Logged to MLflow" in demo.stdout
    assert "NETWORK HOOK IS ACTIVE" in demo.stdout
    assert "WENT ONLINE" not in demo.stdout


def test_package_runs_when_installed_from_wheel(wheel_demo, command, monkeypatch):
    working_directory, demo = wheel_demo
    monkeypatch.chdir(working_directory)
    assert "The recipe beats stock NMS" in demo.stdout
    assert "mlflow ui --backend-store-uri" in demo.stdout
    assert "120 of 120 images" in demo.stdout
    assert re.search(r"ONNX Runtime alone:\n.*\nclass \d, score 0\.\d+, box", demo.stdout)
    directory = Path("runs/postopt/demo")
    assert {"recipe.yaml", "results.json", "trials.csv", "report.html"} <= {path.name for path in directory.iterdir()}
    results = json.loads((directory / "results.json").read_text())
    arguments = shlex.split(results["command"])[1:]
    output = command("new/bin/yolo", *arguments).stdout
    printed_map = float(re.search(r"\sall\s.*\s(\S+)\n", output)[1])
    assert printed_map == pytest.approx(results["holdout"]["tuned"]["map"], abs=1e-3)
    assert "At the recipe's thresholds" in command("new/bin/yolo", *arguments[:-1], "postprocess=soft-nms").stdout


@pytest.mark.parametrize(
    ("program", "spelling"),
    [("yolo", ["postprocess", "=", "my récipe.yaml"]), ("yolo-postopt", ["--postprocess=my récipe.yaml"])],
)
def test_predict_command_applies_recipe(program, spelling, command, weights, data):
    Path("my récipe.yaml").write_text("steps: [nms]\nmax_det: 2")
    process = command(program, "predict", f"model={weights}", *spelling, f"source={list_images(data)[0]}", "save_txt")
    assert process.returncode == 0, process.stdout
    assert len(next(Path().glob("runs/**/0000.txt")).read_text().splitlines()) == 2
    assert next(Path().glob("runs/**/0000.jpg"))


def test_val_command_runs_study(command, weights, data):
    process = command(
        "yolo",
        "val",
        f"model={weights}",
        f"data={data}",
        "postprocess=tune",
        "trials=5",
        "objective=f1",
        "plots=False",
        "mlflow=False",
    )
    results = json.loads(Path("runs/postopt/tune/results.json").read_text())
    assert (results["trials"], results["objective"]) == (5, "f1")
    assert f"F1 {results['tuned']['f1']:.3f}" in process.stdout


def test_hook_prints_short_error_and_leaves_other_programs_unchanged(command):
    process = command("yolo", "val", "postprocess=softnms")
    assert (process.returncode, process.stdout) == (
        2,
        "yolo-postopt: error: unknown preset 'softnms'. Did you mean 'soft-nms'?\n",
    )
    print_modules = "print([m for m in __import__('sys').modules if m.startswith(('yolo_postopt', 'torch', 'numpy'))])"
    assert command("python", "-c", print_modules, "postprocess=nms").stdout == "[]\n"
    assert (
        "numpy"
        not in command("python", "-c", f"from yolo_postopt.cli import main; main(); {print_modules}", "-h").stdout
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tune model=missing.pt data={data}", "missing.pt"),
        ("tune model={weights} data=missing.yaml", "missing.yaml' does not exist"),
        ("tune model={weights}", "needs model= and data="),
        ("tune model={weights} data={data} trails=5", "Did you mean 'trials'"),
        ("tune model={weights} data={data} trials=-1", "trials"),
        ("tune model={weights} data={data} conf=0.3", "conf= does not apply"),
        ("tune model={weights} data={data} batch=many", "batch=many"),
        ("tune model={weights} data={data} split=test", "split 'test' has no labels"),
        ("tune model={weights} data={data} holdout=test", "split 'test' has no labels"),
        ("tune model={weights} data={data} split=tset", "tset"),
        ("tune model={weights},missing.pt data={data}", "missing.pt' does not exist"),
        ("tune {weights}", "key=value"),
        ("tune model={weights} data={data} imgsz=10000", "imgsz=10000 is above the limit of 8,192"),
        ("tune model={weights} data={data} groups=(", "not a regular expression"),
        ("tune model={weights} data={data} groups=^frame", "matches no image name"),
        ("tune model={weights} data={data} classes=aple", "Did you mean 'apple'"),
        ("tune model={weights} data={data} classes=3", "its ids are 0 to 2"),
        ("val model={weights} data={data} postprocess=tune rect=False", "rect=False cannot"),
        ("solutions inference postprocess=nms", "another process"),
        ("tuen", "Did you mean 'tune'"),
        ("upload", "study= is required"),
        ("val model={weights} data={data} postprocess=missing.yaml", "'missing.yaml' does not exist"),
        ("val model={weights} data={data} postprocess=nms iou=70", "iou=70"),
        ("val model={weights} data={data} postprocess=nms trials=5", "option of postprocess=tune"),
        ("val model={weights} data={data} postprocess=nms split=test", "split 'test' has no labels"),
        ("val model={weights} data=missing.yaml postprocess=nms", "missing.yaml"),
        ("predict model={weights} postprocess=tune", "needs labels"),
    ],
)
def test_cli_rejects_invalid_input_before_capture(arguments, message, weights, data_copy, monkeypatch, run_cli):
    shutil.rmtree(data_copy.parent / "labels/test")
    monkeypatch.delattr(model_split, "capture_split")
    status, error = run_cli(*(argument.format(weights=weights, data=data_copy) for argument in arguments.split()))
    assert status == 2
    assert message in error
    assert len(error) < 400
    assert not Path("runs/postopt").exists()


def test_capture_is_cached_until_its_content_changes(weights, data_copy, monkeypatch):
    captures, capture_split = [], model_split.capture_split
    monkeypatch.setattr(
        model_split, "capture_split", lambda *arguments: captures.append(1) or capture_split(*arguments)
    )
    shutil.copy(weights, "best.pt")

    def run_tune():
        return yolo_postopt.tune("best.pt", data_copy, **FAST_OPTIONS), len(captures)

    (first, _), (second, count) = run_tune(), run_tune()
    assert (count, second.recipe, second.save_dir.name) == (1, first.recipe, "tune-2")
    (data_copy.parent / "labels/val/0000.txt").write_text("")
    relabeled, count = run_tune()
    assert (count, relabeled.results["labels"] < first.results["labels"]) == (1, True)
    with monkeypatch.context() as context:
        context.setenv("YOLO_POSTOPT_CACHE", "empty")
        assert run_tune()[0].recipe == relabeled.recipe
    shutil.copy(data_copy.parent / "images/val/0001.png", data_copy.parent / "images/val/0002.png")
    assert run_tune()[1] == 3
    checkpoint = torch.load("best.pt", weights_only=False)
    checkpoint["model"].model[-1].cv3[0][-1].bias.data += 0.5
    torch.save(checkpoint, "best.pt")
    assert run_tune()[1] == 4


@pytest.mark.parametrize("arguments", [{}, {"single_cls": True}, {"classes": [0, 2]}], ids=str)
def test_tune_matches_val_on_irregular_dataset(weights, data_copy, arguments):
    root = data_copy.parent.resolve()
    (root / "images/val/0001.png").write_bytes(b"not an image")
    (root / "labels/val/0002.txt").unlink()
    (root / "labels/val/0003.txt").write_text("0 0.1 0.1 0.3 0.1 0.3 0.3 0.1 0.3\r\n")
    (root / "list.txt").write_text("\n".join(f"./images/test/{path.name}" for path in (root / "images/test").iterdir()))
    data_copy.write_text("train: images/train\nval: [images/val, list.txt]\nnames: [melon, pumpkin, apple]")
    study = yolo_postopt.tune(weights, data_copy, **FAST_OPTIONS, **arguments)
    assert study.results["images"] == 63
    metrics = YOLO(weights).val(data=data_copy, postprocess=study.recipe, **arguments, **QUIET)
    assert metrics.box.map == pytest.approx(study.tuned["map"], abs=1e-3)
    assert metrics.at_thresholds["f1"] == pytest.approx(study.tuned["f1"], abs=1e-3)


def test_tune_rejects_holdout_that_shares_images(weights, data_copy):
    data_copy.write_text("train: images/train\nval: images/val\ntest: images/val\nnames: [melon, pumpkin, apple]")
    with pytest.raises(PostoptError, match="shares 40 images"):
        yolo_postopt.tune(weights, data_copy, holdout="test")


def test_tune_leaves_seen_images_out_of_the_holdout(weights, data_copy, log_lines):
    expected = yolo_postopt.tune(weights, data_copy, holdout="test", **FAST_OPTIONS).results["holdout"]
    root = data_copy.parent
    for split, index in (("val", 0), ("val", 1), ("val", 2), ("train", 0)):
        shutil.copy(root / f"labels/{split}/000{index}.txt", root / f"labels/test/z{split}{index}.txt")
        shutil.copy(root / f"images/{split}/000{index}.png", root / f"images/test/z{split}{index}.png")
    near_duplicate = str(root / "images/test/zval0.png")
    cv2.imwrite(near_duplicate, cv2.add(cv2.imread(near_duplicate), 2))
    holdout = yolo_postopt.tune(weights, data_copy, holdout="test", **FAST_OPTIONS).results["holdout"]
    assert (holdout["images"], holdout["seen_images"]) == (24, 4)
    assert holdout["tuned"] == pytest.approx(expected["tuned"], abs=1e-4)
    assert any("4 of the 28 images of the holdout are left out" in line for line in log_lines)


def test_holdout_that_train_repeats_as_a_placeholder_is_used(weights, data_copy):
    data_copy.write_text("train: images/test\nval: images/val\ntest: images/test\nnames: [melon, pumpkin, apple]")
    study = yolo_postopt.tune(weights, data_copy, holdout="test", **FAST_OPTIONS)
    assert study.results["holdout"]["images"] == 24
    assert yolo_postopt.check(weights, study.recipe, data=data_copy, split="test").passed


def test_tune_selects_views_and_reports_each_pass_count(weights, data):
    study = yolo_postopt.tune(weights, data, passes=2, holdout="test", **FAST_OPTIONS | {"trials": 30})
    assert [len(row["views"]) for row in study.results["passes"]] == [1, 2]
    assert len(study.recipe.views) == 2
    metrics = YOLO(weights).val(data=data, split="test", postprocess=study.recipe, **QUIET)
    assert metrics.box.map == pytest.approx(study.results["holdout"]["tuned"]["map"], abs=1e-3)


def test_ensemble_recipe_is_relocatable_with_its_members(real):
    Path("job").mkdir()
    models = [shutil.copy(real / f"models/neu-{name}.pt", "job") for name in ("yolov8n", "yolo11n")]
    data, val_arguments = real / "neu-det/data.yaml", {"imgsz": 224}
    study = yolo_postopt.tune(
        ",".join(models), data, pad=0, project="job", **val_arguments, **FAST_OPTIONS | {"trials": 20}
    )
    assert len(study.recipe.views) == 2
    os.rename("job", "moved")  # noqa: PTH104
    metrics = YOLO("moved/neu-yolov8n.pt").val(
        data=data, postprocess="moved/tune/recipe.yaml", **val_arguments, **QUIET
    )
    assert metrics.box.map == pytest.approx(study.tuned["map"], abs=1e-3)


def test_recipe_save_keeps_previous_file_when_disk_is_full(monkeypatch):
    Recipe.load("nms").save("recipe.yaml")

    def raise_no_space(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_no_space)
    with pytest.raises(OSError, match=r"No space left on device: 'recipe\.yaml'"):
        Recipe.load("wbf").save("recipe.yaml")
    assert (Recipe.load("recipe.yaml"), os.listdir()) == (Recipe.load("nms"), ["recipe.yaml"])  # noqa: PTH208
