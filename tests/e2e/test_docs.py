"""The `bash`, `python` and `yaml` blocks of the manual run. `sh` blocks install packages or need other files."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import cv2
import pytest

import yolo_postopt
from yolo_postopt import Recipe
from yolo_postopt.inference.plan import Mode, compile_recipe
from yolo_postopt.structures.model_spec import ModelSpec
from yolo_postopt.study.spaces.step_space import SearchSpace

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "docs" / "tutorial.md"]
PAGES += sorted(set(ROOT.glob("docs/**/*.md")) - set(PAGES))


def list_blocks(language):
    return [text for page in PAGES for text in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def _example_files(weights, data, video):
    shutil.copytree(Path(data).parent, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.cache"))
    shutil.copy(weights, "best.pt")
    shutil.copy(video, "line.avi")
    cv2.imwrite("img.jpg", cv2.imread("images/val/0000.png"))
    Recipe.load("wbf").save("recipe.yaml")


@pytest.mark.usefixtures("_example_files")
def test_command_blocks_succeed(run_cli):
    lines = [line for block in list_blocks("bash") for line in block.splitlines() if line.startswith("yolo")]
    assert len(lines) > 6
    for line in dict.fromkeys(lines):
        argv = shlex.split(line, comments=True)[1:]
        exit_status, error = run_cli(*argv, *(["trials=5"] if {"tune", "postprocess=tune"} & set(argv) else []))
        assert exit_status == 0, (line, error)


@pytest.mark.usefixtures("_example_files")
def test_python_blocks_run():
    assert list_blocks("python")
    for block in list_blocks("python"):
        exec(block, {})


@pytest.mark.parametrize("block", list_blocks("yaml"), ids=lambda block: block[:12])
def test_yaml_block_is_valid(block):
    Path("file.yaml").write_text(block)
    if "steps:" in block:
        recipe = Recipe.load("file.yaml")
        assert compile_recipe(recipe, ModelSpec(recipe.names or ("car", "truck", "bus")), Mode.PREDICT).steps
    else:
        assert SearchSpace.load(path=Path("file.yaml")).to_dict()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in list_anchors(path), f"{target}#{anchor}"


def test_api_reference_is_current_and_complete():
    script = runpy.run_path(str(ROOT / "scripts" / "write_api_reference.py"))
    text = script["OUTPUT_PATH"].read_text(encoding="utf-8")
    assert text == script["format_reference"](), "run `make docs`"
    assert all(f"## `{name}" in text for name in yolo_postopt.__all__)
