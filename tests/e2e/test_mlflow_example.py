"""The committed example study, and the command that opens it in MLflow."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from helpers.browser import assert_slider_shows, launch_browser, open_page
from helpers.servers import find_free_port, run_process, wait_until

from yolo_postopt import Recipe
from yolo_postopt.integrations.mlflow.studies import MAX_CHILD_RUNS

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "mlruns_example"


@pytest.fixture
def ui_url(tmp_path):
    """The URL of the UI, started from a copy in another directory, as from another clone."""
    shutil.copytree(EXAMPLE, "mlruns_example")
    Path("scripts").mkdir()
    script = shutil.copy(ROOT / "scripts/mlflow_example.py", "scripts")
    log = tmp_path / "server.log"
    with (
        log.open("w") as output,
        run_process(sys.executable, script, "--port", find_free_port(), stdout=output) as server,
    ):
        wait_until(lambda: "Application startup complete" in log.read_text() or server.poll() is not None)
        assert server.poll() is None, log.read_text()
        yield re.search(r"Open (\S+)", log.read_text())[1]


def test_example_is_small_and_has_no_absolute_path():
    files = [file for file in EXAMPLE.rglob("*") if file.is_file()]
    assert {"recipe.yaml", "results.json", "trials.csv", "report.html"} <= {file.name for file in files}
    assert sum(file.stat().st_size for file in files) < 2_000_000
    for file in files:
        text = re.sub(r"base64,[\w+/=]+", "", file.read_text(encoding="utf-8"))
        assert not re.findall(r"""(?:^|[\s="'])(?:/\w+/|[A-Z]:\\|file:)\S*""", text), file
    assert Recipe.load(EXAMPLE / "demo/recipe.yaml").names == ("melon", "pumpkin", "apple")


def test_mlflow_ui_shows_run_children_and_artifacts(ui_url):
    results = json.loads((EXAMPLE / "demo/results.json").read_text(encoding="utf-8"))
    base_url = ui_url.partition("#")[0]
    with launch_browser() as browser, open_page(browser, base_url, width=1500) as (page, _):
        page.set_default_timeout(60_000)
        page.goto(ui_url)
        run = page.get_by_role("link", name="mlruns_example/demo", exact=True)
        run.wait_for()
        page.goto(base_url + run.get_attribute("href"))
        children = page.get_by_role("link", name=re.compile(r"^trial \d+: "))
        children.first.wait_for()
        assert children.count() == MAX_CHILD_RUNS
        page.get_by_role("tab", name="Artifacts").click()
        for name in ("recipe.yaml", "results.json", "trials.csv", "report.html"):
            page.get_by_text(name, exact=True).first.wait_for()
        page.get_by_text("report.html", exact=True).first.click()
        report = page.frame_locator("iframe").locator("#tuned-f1:not(:empty)")
        report.wait_for()
        assert_slider_shows(page.frames[-1], "tuned", results["tuned"], results["images"])
