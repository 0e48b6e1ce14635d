"""Loading and saving recipe files."""

import ntpath
import os
from pathlib import Path

import pytest
import yaml
from helpers.plans import compile_plan
from hypothesis import example, given
from hypothesis import strategies as st

from yolo_postopt import PostoptError, Recipe
from yolo_postopt.cli import HELP
from yolo_postopt.recipe.integrity import split_integrity_keys
from yolo_postopt.recipe.presets import list_presets
from yolo_postopt.steps.base import STEP_TYPES

CANONICAL_YAML = "version: 1\nsteps:\n  - soft_nms: {decay: linear, floor: 0.001}\nconf: 0.25\n"


def load_from_content(content):
    Path("my recipé.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return Recipe.load("my recipé.yaml")


@pytest.mark.parametrize(
    "content",
    [
        CANONICAL_YAML.encode("utf-8-sig"),
        CANONICAL_YAML.encode("utf-16"),
        CANONICAL_YAML.replace("\n", "\r\n"),
        CANONICAL_YAML.replace("0.001", "1e-3").replace("0.25", "'.25'"),
        CANONICAL_YAML.replace("soft_nms", "Soft-NMS").replace("linear", "Linear").replace("conf", "Conf"),
        f"---\n# a note\n{CANONICAL_YAML}input:\nviews: null\nclass_conf: ~\n",
    ],
)
def test_load_accepts_equivalent_encodings_and_spellings(content):
    assert load_from_content(content) == load_from_content(CANONICAL_YAML)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CANONICAL_YAML.replace("0.25", "0,25"), "conf: .*not a comma"),
        (CANONICAL_YAML.replace("0.001", "0,001"), "steps.0: .*not a comma"),
        (CANONICAL_YAML + "class_conf: {a: 0,5}", "class_conf.*not a comma"),
        (CANONICAL_YAML.replace("0.25", "25"), "conf: .*write 0.25"),
        (CANONICAL_YAML.replace("  - ", "\t- "), "line 3.*tab"),
        (CANONICAL_YAML + "conf: 0.3", 'line 5.*duplicate key "conf"'),
        (CANONICAL_YAML.replace("floor", "flor"), "unknown key 'flor'. Did you mean 'floor'"),
        (CANONICAL_YAML.replace("soft_nms", "sofnms"), "unknown step 'sofnms'. Did you mean 'soft_nms'"),
        (CANONICAL_YAML.replace("linear", "cubic"), "decay: .*'gaussian' or 'linear'"),
        (CANONICAL_YAML.replace("0.25", "nan"), "conf: .*finite"),
        (CANONICAL_YAML.replace("version: 1", "version: 2"), "format 1, not 2"),
        ("conf: 0.2", "steps: Field required"),
        ("", "key: value"),
        (b"steps: [nms]\n# \xe9", "not UTF-8"),
        ("steps: " + "[" * 5000, "nested beyond the limit on depth, 12 levels"),
        ("steps: [" + "nms," * 17 + "]", "steps: at most 16 entries are allowed$"),
        ("steps: []\nviews: [" + "{}," * 65 + "]", "at most 64"),
        ("#" * 2_000_001, "limit of 2,000,000 bytes"),
        ("version: 2\nlanes: 3\nsteps: [refine]", "format 1, not 2; upgrade"),
        ("steps: !!python/object/apply:os.mkdir [made]", "unknown step 'made'"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_load_error_names_file_and_cause(content, message):
    with pytest.raises(PostoptError, match=f"my recipé.yaml.*{message}"):
        load_from_content(content)


@pytest.mark.parametrize(
    ("source", "message"),
    [("softnms", "Did you mean 'soft-nms'"), ("gone.yaml", "does not exist"), (".", "is a directory"), (5, "must be")],
)
def test_load_rejects_unknown_source(source, message):
    with pytest.raises(PostoptError, match=message):
        Recipe.load(source)


def test_class_keys_are_strings_and_match_names_before_ids():
    names = ["no", "2", "划痕", "null", "010", "plain"]
    recipe = load_from_content(
        "steps: []\nconf: 0.9\nclass_conf: {no: 0.1, 2: 0.2, 划痕: 0.3, null: 0.4, 010: 0.5, 5: 0.6}"
    )
    assert compile_plan(recipe, names).score_thresholds == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.9])
    recipe = recipe.replace(names=names)
    recipe.save("again.yaml")
    assert Recipe.load("again.yaml") == recipe
    with pytest.raises(PostoptError, match="tuned for other classes: its class 0 is 'no'"):
        compile_plan(recipe, names[::-1])


@given(
    st.lists(
        st.sampled_from(["no", "On", "y", "1:30", "0o7", "1_000", "<<", "~", "a b " * 40]) | st.text(max_size=6),
        unique=True,
    )
)
@example(names=["a\x85b", "a\u2028b", "a\nb", "??", "a?", ":a"])
def test_save_writes_class_names_that_yaml_1_1_reads_unchanged(tmp_path_factory, names):
    recipe = Recipe(steps=[], names=names, class_conf=dict.fromkeys(names, 0.5))
    path = tmp_path_factory.getbasetemp() / "r.yaml"
    recipe.save(path)
    assert Recipe.load(path) == recipe
    assert split_integrity_keys(yaml.safe_load(path.read_bytes()))[0] == recipe.to_dict()


def test_save_keeps_absolute_path_of_member_on_another_drive(monkeypatch):
    with monkeypatch.context() as patches:  # Numba calls `relpath` too, when `load` compiles
        patches.setattr(os.path, "relpath", lambda path, start: ntpath.relpath("D:/b.pt", "C:/"))
        Recipe(steps=["wbf"], views=[{}, {"model": "/models/b.pt"}]).save("recipe.yaml")
    assert Recipe.load("recipe.yaml").views[1].model == "/models/b.pt"


def test_save_writes_member_paths_relative_to_file(tmp_path):
    Path("deep").mkdir()
    Recipe(steps=["wbf"], views=[{}, {"model": "b.pt"}]).save("deep/recipe.yaml")
    assert "../b.pt" in Path("deep/recipe.yaml").read_text()
    assert Path(Recipe.load("deep/recipe.yaml").views[1].model) == tmp_path.resolve() / "b.pt"


@pytest.mark.parametrize("name", list_presets())
def test_preset_round_trips_and_is_listed_in_help(name):
    Recipe.load(name.upper().replace("-", "_")).save("copy.yaml")
    assert Recipe.load("copy.yaml") == Recipe.load(name)
    assert f" {name}" in HELP


def test_save_comments_every_key_and_step_and_round_trips():
    recipe = Recipe(
        input={"imgsz": 320, "predict_iou": 0.5},
        views=[{}, {"flip": "lr"}],
        steps=[{"nms": {"iou": "auto"}}, *STEP_TYPES],
        trust={key: {"start": -2, "values": [0.5, 1]} for key in ("box_size", "mean_size", "crowding")},
        untuned_classes=["b"],
        conf=0.3,
        class_conf={"a": 0.4},
        image_conf=0.25,
        max_det=50,
        names=["a", "b"],
        origin={"objective": "cost", "miss_cost": {"a": 2}, "min_recall": 0.9, "expected": {"f1": [0.5, 0.01]}},
    )
    recipe = recipe.replace(allow_infeasible=True)
    recipe.save("recipe.yaml")
    lines = Path("recipe.yaml").read_text(encoding="utf-8").splitlines()
    key_indices = {line.partition(":")[0]: index for index, line in enumerate(lines) if line[:1].isalpha()}
    assert list(key_indices) == ["version", "checksum", *list(Recipe.model_fields)[1:], "end"]
    assert all(lines[index - 1].startswith("# ") for index in key_indices.values())
    step_indices = range(key_indices["steps"], key_indices["trust"])
    step_comments = [lines[index - 1] for index in step_indices if lines[index].startswith("  - ")]
    assert step_comments == [f"  # {step.summary}" for step in recipe.steps]
    assert Recipe.load("recipe.yaml") == recipe
