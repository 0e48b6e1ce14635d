"""A secret in any option or variable that takes a URL appears in no output, file or MLflow record."""

import contextlib
import io
import logging
import shutil
import sys
from pathlib import Path

import pytest
from helpers.mlflow_stores import write_empty_database
from helpers.servers import find_free_port, run_process
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

URL_FORMS = (
    "{scheme}://user:{secret}@{location}", "{scheme}://{secret}@{location}", "{scheme}://{location}?sig={secret}",
    "{scheme}://{location}?X-Amz-Signature={secret}&key={secret}",
)  # fmt: skip
SECRETS = st.text("aB3-_.~", max_size=3).map("PLANTED{}SECRET".format)
TUNE = "tune trials=1 mlflow=True"
# Each `{name}` is a URL: of that file on a server, of a missing file, or of a port on which nothing listens.
SUCCEEDING_COMMANDS = (
    TUNE + " model={model} data={data} storage={database}",
    "check model={model} data={data} postprocess=auto split=test mlflow=True",
    "compare model={model} data={data} postprocess=nms,auto mlflow=True",
    "val model={model} data={data} postprocess=auto plots=False mlflow=True",
    "export model={model} data={data} postprocess=nms",
    "predict model={model} source={image} postprocess=auto",
)
FAILING_COMMANDS = (
    TUNE + " model={closed_model} data={data}",
    TUNE + " model={model} data={missing}",
    TUNE + " model={model} data={data} storage={closed_database}",
    TUNE + " model={model} data={data} space={missing}",
    TUNE + " predictions={missing} labels={missing}",
    "apply predictions={missing} labels={missing} postprocess=nms",
    "predict model={model} source={missing} postprocess=auto",
    "predict model={model} source={image} postprocess={missing}",
    "check model={model} source={image} postprocess={missing}",
    "inspect model={model} source={image}",
    "upload study={missing}",
)


@pytest.fixture(scope="module")
def servers(tmp_path_factory, data):
    """The ports of a file server and of an MLflow server, and the directory of the latter's records."""
    files, store = tmp_path_factory.mktemp("files"), tmp_path_factory.mktemp("store")
    shutil.copy(Path(data).parent / "images/val/0000.png", files / "image.png")
    splits = Path(data).read_text().replace("images/val", "images/train")  # the smaller split
    (files / "data.yaml").write_text(f"{splits}\npath: {Path(data).parent}\n")
    write_empty_database(store / "mlflow.db")
    file_port, store_port = find_free_port(), find_free_port()
    store_options = "--backend-store-uri", "sqlite:///mlflow.db", "--workers", 1
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        run_process(sys.executable, "-m", "http.server", file_port, "--bind", "127.0.0.1", cwd=files, port=file_port),
    ):
        monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
        command = "mlflow", "server", "--host", "127.0.0.1", "--port", store_port, *store_options
        with run_process(*command, cwd=store, port=store_port):
            yield file_port, store_port, store


def list_leaking_files(*directories):
    files = (path for directory in directories for path in directory.rglob("*") if path.is_file())
    return [path for path in files if any(word in bytes(path) + path.read_bytes() for word in (b"PLANTED", b"SECRET"))]


@pytest.mark.parametrize("template", SUCCEEDING_COMMANDS + FAILING_COMMANDS)
@settings(max_examples=3, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(random=st.randoms(use_true_random=False), secret=SECRETS)
def test_planted_secret_is_never_shown_or_stored(template, servers, weights, run_cli, monkeypatch, random, secret):
    file_port, store_port, store = servers

    def create_url(location, scheme="http", forms=URL_FORMS):
        return random.choice(forms).format(scheme=scheme, secret=secret, location=location)

    for downloaded_file in filter(Path.is_file, Path().iterdir()):
        downloaded_file.unlink()
    names = {"data": "data.yaml", "image": "image.png", "missing": "missing.yaml"}
    urls = {key: create_url(f"127.0.0.1:{file_port}/{name}") for key, name in names.items()}
    urls["model"] = shutil.copyfile(weights, "best.pt")  # Ultralytics downloads a model over HTTPS only
    urls["closed_model"] = create_url(f"127.0.0.1:{find_free_port()}/other.pt", "https")
    urls["database"] = f"sqlite:///optuna.db?key={secret}"
    urls["closed_database"] = create_url(f"127.0.0.1:{find_free_port()}/db", "postgresql+psycopg2")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", create_url(f"127.0.0.1:{store_port}", forms=URL_FORMS[:2]))
    output = io.StringIO()
    monkeypatch.setattr(logging.getLogger("ultralytics"), "handlers", [logging.StreamHandler(output)])
    with contextlib.redirect_stdout(output):
        exit_status, error = run_cli(*template.format(**urls).split())
    text = output.getvalue() + error
    assert exit_status == (0 if template in SUCCEEDING_COMMANDS else 2), text
    assert "PLANTED" not in text and "SECRET" not in text, text
    assert ("Logged to MLflow at http://***@" in text) == ("mlflow=True" in template and not exit_status), text
    assert not list_leaking_files(Path(), store)


def test_run_is_logged_with_legacy_console_and_printing_site_module(servers, weights, data, command):
    Path("sitecustomize.py").write_text("print('started')")
    uri = f"http://user:PLANTED@127.0.0.1:{servers[1]}"
    environment = {"MLFLOW_TRACKING_URI": uri, "PYTHONIOENCODING": "cp1252", "PYTHONPATH": str(Path.cwd())}
    process = command("yolo-postopt", *TUNE.split(), f"model={weights}", f"data={data}", "plots=False", env=environment)
    assert process.returncode == 0, process.stdout
    assert "Logged to MLflow" in process.stdout and "PLANTED" not in process.stdout
