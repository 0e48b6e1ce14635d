"""The logged model, its server, and recipes from `runs:/` and `models:/` URIs."""

import base64
import os
import pickle
import shutil
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import mlflow
import numpy as np
import pandas as pd
import pytest
import requests
import torch
from helpers.agreement import assert_same_results, list_images
from helpers.inputs import write_coco_files
from helpers.mlflow_stores import list_runs, write_empty_database
from helpers.servers import find_free_port, run_process
from helpers.task_models import write_model_and_data
from mlflow.models.utils import _enforce_schema
from PIL import ExifTags, Image
from ultralytics import YOLO
from ultralytics.utils.events import Events

import yolo_postopt
from yolo_postopt import PostoptError, Recipe
from yolo_postopt.uploading import upload

FAST_OPTIONS = {"trials": 3, "plots": False}


@pytest.fixture
def _empty_store():
    write_empty_database()


def encode_file(path):
    return base64.b64encode(Path(path).read_bytes()).decode()


def list_expected_rows(model, files, recipe, **arguments):
    """Return predict's detections, in the form of a response."""
    results = [model.predict(file, postprocess=recipe, verbose=False, **arguments)[0] for file in files]
    assert sum(map(len, results))
    return [{"detections": result.summary(decimals=12)} for result in results]


def copy_logged_model():
    """Return a copy of the only logged model, outside the store."""
    (path,) = Path("mlruns").rglob("MLmodel")
    return Path(shutil.copytree(path.parent, "deployed/model")).resolve()


def assert_model_returns(expected_rows, directory, files):
    model = mlflow.pyfunc.load_model(str(directory))
    output = model.predict(pd.DataFrame({"image": [Path(file).read_bytes() for file in files]}))
    assert output.to_dict("records") == expected_rows
    _enforce_schema(output, model.metadata.get_output_schema())
    assert model.predict({"image": list(map(encode_file, files))}).equals(output)


@pytest.mark.usefixtures("_empty_store")
def test_logged_model_accepts_python_inputs_and_sends_no_analytics(weights, data, monkeypatch):
    study = yolo_postopt.tune(weights, data, log_model=True, **FAST_OPTIONS)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(list_images(data)[0]).crop((0, 0, 192, 120)).save("rotated.avif", exif=exif)
    files = ["rotated.avif", list_images(data)[1]]
    expected = list_expected_rows(YOLO(weights), files, study.recipe)
    events = []
    monkeypatch.setattr(Events, "__call__", lambda *arguments: events.append(arguments))
    model = mlflow.pyfunc.load_model(str(copy_logged_model()))
    for images in (list(map(encode_file, files)), [Path(file).read_bytes() for file in files]):
        for model_input in list_python_inputs(images):
            assert model.predict(model_input).to_dict("records") == expected, type(model_input)
        assert model.predict({"image": images[0]}).to_dict("records") == expected[:1]
    assert model.predict({"image": []}).empty
    frame = pd.DataFrame({"image": images}, index=[7, 3])
    assert frame.join(model.predict(frame, params={})).detections.tolist() == [row["detections"] for row in expected]
    assert pickle.loads(pickle.dumps(model)).predict(frame).to_dict("records") == expected
    assert not events
    YOLO(weights).predict(files[1])
    assert events


def list_python_inputs(images):
    return [
        pd.Series(images, name="image"),
        {"image": images},
        {"image": np.array(images, object)},
        [{"image": image} for image in images],
        pd.DataFrame({"id": [1, 2], "image": images}),
    ]


@pytest.mark.usefixtures("_empty_store")
def test_served_model_returns_detections_of_predict(weights, data, run_cli):
    assert run_cli("tune", f"model={weights}", f"data={data}", "trials=6", "plots=False", "register_model=a")[0] == 0
    port = find_free_port()
    recipe = "runs/postopt/tune/recipe.yaml"
    model = YOLO(weights)
    files = [*list_images(data, "test", 6), "wide.jpg", "deep.tiff", "blank.png"]
    cv2.imwrite("wide.jpg", cv2.resize(cv2.imread(files[0]), (333, 150)))
    cv2.imwrite("deep.tiff", cv2.imread(files[1], cv2.IMREAD_GRAYSCALE).astype(np.uint16) * 257)
    cv2.imwrite("blank.png", np.zeros((40, 50, 3), np.uint8))
    images = list(map(encode_file, files))
    expected = list_expected_rows(model, files, recipe)
    assert expected[-1] == {"detections": []}

    def post_request(**body):
        return requests.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=120)

    command = ["mlflow", "models", "serve", "--env-manager", "local", "--host", "127.0.0.1", "--port", port]
    with (
        Path("server.log").open("w") as log,
        run_process(*command, "-m", "models:/a/1", port=port, stdout=log) as server,
    ):
        assert server.poll() is None, Path("server.log").read_text()
        assert post_request(inputs=images, params={"conf": 0.05}).json()["predictions"] == list_expected_rows(
            model, files, recipe, conf=0.05
        )
        assert post_request(dataframe_records=[{"image": image} for image in images]).json()["predictions"] == expected
        with ThreadPoolExecutor(4) as threads:
            responses = threads.map(lambda image: post_request(instances=[{"image": image}]).json(), images)
            assert [response["predictions"][0] for response in responses] == expected
        for body, message in [
            ({"inputs": [images[0], files[0]]}, "image 1: it is not base64"),
            ({"inputs": [f"http://127.0.0.1:{port}/ping"]}, "not a path or a URL"),
            ({"inputs": [images[0][:40]]}, "image 0: its 30 bytes cannot be decoded"),
            ({"inputs": [""]}, "image 0: its 0 bytes cannot be decoded"),
            ({"dataframe_records": [{"image": None}]}, "expected an image file as base64"),
            ({"inputs": images[:1], "params": {"conf": 25}}, "conf must be between 0 and 1"),
        ]:
            response = post_request(**body)
            assert response.status_code == 400
            assert message in response.json()["message"]


@pytest.mark.usefixtures("_empty_store", "registered")
@pytest.mark.parametrize("kind", ["segment", "pose", "obb"])
def test_logged_model_returns_detections_of_predict(kind, tmp_path):
    weights, data = write_model_and_data(kind, tmp_path, scenes=6)
    study = yolo_postopt.tune(weights, data, log_model=True, trials=1, plots=False)
    files = list_images(data, count=2)
    assert_model_returns(list_expected_rows(YOLO(weights), files, study.recipe), copy_logged_model(), files)


@pytest.mark.usefixtures("_empty_store")
def test_logged_model_holds_export_and_requires_its_runtime(weights, data):
    export = YOLO(shutil.copy(weights, "best.pt")).export(format="onnx", simplify=False)
    files = list_images(data, count=2)
    study = yolo_postopt.tune(export, data, log_model=True, fraction=0.25, **FAST_OPTIONS)
    expected = list_expected_rows(YOLO(export), files, study.recipe)
    directory = copy_logged_model()
    Path(export).unlink()
    assert_model_returns(expected, directory, files)
    assert "\nonnxruntime==" in (directory / "requirements.txt").read_text()


@pytest.mark.usefixtures("_empty_store")
def test_logged_model_has_weights_from_memory_and_nothing_local(weights, data, tmp_path, command):
    for name in ("pyproject.toml", "uv.lock"):
        Path(name).write_text(f"# {tmp_path}")
    model = YOLO(shutil.copy(weights, tmp_path))
    files = list_images(data, count=2)
    model.ckpt["train_args"] |= {"data": data, "project": str(tmp_path)}
    model.model.args["data"] = data
    model.model.yaml["yaml_file"] = str(tmp_path / "model.yaml")
    with torch.no_grad():
        next(model.model.parameters()).mul_(1.0001)  # half precision would round this away
    study = yolo_postopt.tune(model, data, log_model=True, fraction=0.25, **FAST_OPTIONS)
    expected = list_expected_rows(model, files, study.recipe)
    directory = copy_logged_model()
    assert expected != list_expected_rows(YOLO(weights), files, study.recipe)
    assert_model_returns(expected, directory, files)
    for file in filter(Path.is_file, directory.rglob("*")):
        assert str(tmp_path.parent).encode() not in file.read_bytes(), file
    assert (directory / "data/yolo/weights/seeds.pt").read_bytes().count(b"train_args") == 1  # it is not compressed

    wheel = (directory / "requirements.txt").read_text().split()[-1]
    pip_options = ["--no-deps", "--no-index", "--no-compile", "--target", "site"]
    process = command(sys.executable, "-m", "pip", "install", *pip_options, directory / wheel)
    assert process.returncode == 0, process.stdout
    assert Path("site/yolo_postopt/integrations/mlflow/pyfunc.py").is_file()
    data_files = {"yolo_postopt_presets/nms.yaml", "yolo_postopt/steps/priors/1.npz"}
    assert data_files <= set(zipfile.ZipFile(directory / wheel).namelist())

    with pytest.raises(PostoptError, match="does not have the weights that were tuned"):
        upload(study.save_dir, log_model=True)
    model.model.names = dict(enumerate("abc"))
    with pytest.raises(PostoptError, match="class names differ"):
        upload(study.save_dir, log_model=True, model=model)
    assert len(list_runs()[1]) == 1


@pytest.mark.usefixtures("_empty_store")
def test_ensemble_members_travel_with_model_and_uri(weights, data):
    members = []
    for index in range(3):
        model = YOLO(weights)
        next(model.model.parameters()).data.mul_(1 + index / 20)
        Path(str(index)).mkdir()
        members.append(f"{index}/best.pt")
        model.save(members[-1])
    study = yolo_postopt.tune(members, data, mlflow=False, pad=0, fraction=0.25, trials=1, plots=False)
    recipe = study.recipe.replace(views=[{}, {"model": str(Path(members[2]).resolve())}], steps=["wbf"])
    recipe.save(study.save_dir / "recipe.yaml")
    files = list_images(data, count=2)
    expected = list_expected_rows(YOLO(members[0]), files, recipe)
    upload(study.save_dir)
    upload(study.save_dir, log_model=True)
    shutil.rmtree("2")
    with pytest.raises(PostoptError, match=r"'2/best\.pt' does not exist; pass the tuned model as model="):
        upload(study.save_dir, log_model=True)

    directory = copy_logged_model()
    with_model, without_model = list_runs()[1]
    assert len(list(directory.rglob("*.pt"))) == 2
    assert "model: members/3/best.pt" in (directory / "data/yolo/recipe.yaml").read_text()
    assert_model_returns(expected, directory, files)
    assert list_expected_rows(YOLO(members[0]), files, f"runs:/{with_model.info.run_id}") == expected
    with pytest.raises(PostoptError, match="lacks the members of this ensemble"):
        Recipe.load(f"runs:/{without_model.info.run_id}")


def test_uris_select_recipe_in_moved_default_store(weights, data, monkeypatch, tmp_path, run_cli):
    shutil.copytree(Path(__file__).parents[1] / "helpers/format_1", "old 5%/study")
    monkeypatch.chdir("old 5%")
    write_empty_database()
    Path("mlruns/0").mkdir(parents=True)
    Path("mlruns/0/meta.yaml").touch()  # MLflow's own default then becomes this file store
    first = Recipe.load("study/recipe.yaml")
    upload("study", register_model="seeds", model=weights)
    second = first.replace_conf(0.6)
    second.save("study/recipe.yaml")
    upload("study", register_model="seeds", model=weights)
    monkeypatch.chdir(tmp_path)
    monkeypatch.chdir(Path("old 5%").rename("moved"))
    client, (_, run), (child, *_) = list_runs()
    client.set_registered_model_alias("seeds", "champion", "2")
    run_uri = f"runs:/{run.info.run_id}"
    model_uri = f"models:/{run.outputs.model_outputs[0].model_id}"
    assert list(map(Recipe.load, ["models:/seeds/1", model_uri, run_uri, f"{run_uri}/recipe.yaml"])) == [first] * 4
    assert Recipe.load("models:/seeds@champion") == Recipe.load("models:/seeds/latest") == second

    model = YOLO(weights)
    files = list_images(data, count=1)
    assert_same_results(*(model.predict(files, postprocess=recipe) for recipe in ("models:/seeds/2", second)))
    assert run_cli("predict", f"model={weights}", f"source={files[0]}", f"postprocess={run_uri}", "save=False")[0] == 0
    rows = yolo_postopt.compare(weights, data, f"{run_uri},models:/seeds@champion", mlflow=False, fraction=0.25)
    assert [row["postprocess"] for row in rows] == [run_uri, "models:/seeds@champion"]
    assert rows[0]["recall"] > rows[1]["recall"]

    for uri, message in {
        "runs:/0123": "Run with id=0123 not found",
        "runs:/": "Not a proper runs:/ URI",
        f"runs:/{child.info.run_id}": "has no file 'recipe.yaml'",
        f"{run_uri}/search_space.yaml": "search_space.yaml: unknown key 'nms'",
        "models:/seeds": "expected models:/NAME/VERSION",
        "models:/seeds/3": r"name=seeds, version=3\) not found",
        "models:/seeds@other": "alias other not found",
        "models:/m-0123": "m-0123.* not found",
    }.items():
        with pytest.raises(PostoptError, match=f"could not load {uri} from MLflow at sqlite:.*{message}"):
            Recipe.load(uri)


@pytest.mark.parametrize("tracking_uri", ["", "sqlite:///other.db"])
def test_uri_creates_no_store(tracking_uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
    with pytest.raises(PostoptError, match="that database does not exist"):
        Recipe.load("runs:/0123/recipe.yaml")
    assert not os.listdir()  # noqa: PTH208


@pytest.mark.usefixtures("_empty_store")
def test_infeasible_recipe_is_logged_without_a_model(weights, data, log_lines):
    options = {"objective": "precision", "min_recall": 1, "fraction": 0.25, "trials": 1, "plots": False}
    assert yolo_postopt.tune(weights, data, register_model="seeds", **options).verdict == "infeasible"
    client, (run,), _ = list_runs()
    assert not client.search_logged_models([run.info.experiment_id])
    assert not client.search_registered_models()
    assert any("no model is logged or registered" in line for line in log_lines)
    assert not any("mlflow models serve" in line or "yolo val" in line for line in log_lines)


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("tune predictions=a.json labels=b.json log_model=True", "log_model= needs a model"),
        ("tune predictions=a.json labels=b.json register_model=a", "register_model= needs a model"),
        ("tune log_model=True mlflow=False", "log_model= logs to MLflow"),
        ("train postprocess=tune register_model=a mlflow=False", "register_model= logs to MLflow"),
        ("val postprocess=tune register_model=a/b", "register_model: 'a/b' is not a valid name"),
        ("tune register_model=a,b", "'a,b' is not a valid name"),
        ("upload study=a register_model=True", "expected the name of a registered model"),
    ],
)
def test_model_options_reject_conflict_before_loading(run_cli, command_line, message):
    exit_status, error = run_cli(*command_line.split())
    assert exit_status == 2
    assert message in error


def test_tune_rejects_model_that_cannot_be_saved_before_study(weights, data):
    model = YOLO(weights)
    model.model.register_forward_hook(lambda *_: None)
    with pytest.raises(PostoptError, match="cannot save the model"):
        yolo_postopt.tune(model, data, log_model=True)
    assert not Path("runs/postopt").exists()


def test_upload_rejects_model_options_that_do_not_apply(weights):
    write_coco_files("predictions.json", "gt.json")
    study = yolo_postopt.tune(predictions="predictions.json", labels="gt.json", mlflow=False, **FAST_OPTIONS)
    with pytest.raises(PostoptError, match="log_model= needs a model, but this is a study of predictions="):
        upload(study.save_dir, log_model=True)
    with pytest.raises(PostoptError, match="model= needs log_model=True"):
        upload(study.save_dir, model=weights)
    assert not Path("mlflow.db").exists()
