"""Damaged recipe files, edited ones, and the guarantee that an edit or an argument voids."""

import re
from pathlib import Path

import pytest
import yaml

from yolo_postopt import PostoptError, Recipe
from yolo_postopt.recipe.counting import CountingRules

RELEASED_PATH = Path(__file__).parents[2] / "helpers/prior_1/recipe.yaml"
ONE_BOX = {"output": [[10, 10, 40, 40]], "scores": [0.9], "image_shape": (192, 192)}


@pytest.fixture(scope="module")
def recipe():
    return Recipe.load(RELEASED_PATH)


def load_text(text):
    Path("recipe.yaml").write_text(text)
    return Recipe.load("recipe.yaml")


def replace_origin(recipe, **fields):
    return recipe.replace(origin=recipe.origin.model_copy(update=fields))


def test_load_rejects_file_that_is_truncated_at_any_line(recipe):
    lines = recipe.to_yaml().splitlines(keepends=True)
    assert load_text("".join(lines)) == recipe
    for count in range(len(lines)):
        with pytest.raises(PostoptError):
            load_text("".join(lines[:count]))


def test_load_rejects_file_without_checksum_that_is_truncated_before_its_last_keys():
    lines = RELEASED_PATH.read_text().partition("\nnames:")[0].splitlines(keepends=True)
    for count in range(len(lines) + 1):
        with pytest.raises(PostoptError):
            load_text("".join(lines[:count]))


def test_load_rejects_changed_weights_unless_the_checksum_is_deleted(recipe):
    weights = recipe.to_dict()["steps"][1]["refine"]["weights"]
    text = recipe.to_yaml().replace(weights[400:440], weights[440:480])
    with pytest.raises(PostoptError, match="damaged"):
        load_text(text)
    assert load_text(re.sub("checksum: .*", "", text)) != recipe


def test_checksum_is_a_stored_format(recipe):
    assert yaml.safe_load(recipe.to_yaml())["checksum"] == "sha256-85cb1324a66cc358"


def test_thresholds_and_steps_can_be_edited(recipe):
    assert load_text(re.sub(r"(?m)^conf: .*", "conf: 0.6", recipe.to_yaml()) + "max_det: 5\n").conf == 0.6
    values = yaml.safe_load(recipe.to_yaml())
    assert Recipe(**values) == recipe
    values["steps"].append("inter_class_nms")
    assert load_text(yaml.safe_dump(values)).steps[-1].name == "inter_class_nms"


def test_infeasible_recipe_runs_only_if_it_allows_that(recipe):
    text = replace_origin(recipe, verdict="infeasible").to_yaml()
    assert "Do not deploy" in text and "yolo predict" not in text
    with pytest.raises(PostoptError, match="allow_infeasible: true"):
        load_text(text).apply(**ONE_BOX)
    assert len(load_text(text + "allow_infeasible: true\n").apply(**ONE_BOX)) == 1


def test_override_or_edit_voids_guarantee_once(recipe, log_lines):
    text = replace_origin(recipe, min_recall=0.9, certified=recipe.compute_behavior_digest()).to_yaml()
    load_text(text).apply(**ONE_BOX)
    recipe.apply(**ONE_BOX, conf=0.5)
    assert not log_lines
    for _ in range(2):
        load_text(text).apply(**ONE_BOX, conf=0.5)
        load_text(re.sub(r"(?m)^conf: .*", "conf: 0.6", text)).apply(**ONE_BOX)
    assert [re.search("void with (.*),", line)[1] for line in log_lines] == ["conf=", "the edit of the recipe"]


def test_recipes_that_counted_differently_need_an_explicit_rule(recipe):
    recipes = [Recipe.load("nms"), replace_origin(recipe, match_iou=0.3)]
    assert CountingRules.from_recipes(recipes).match_iou == 0.3
    with pytest.raises(PostoptError, match="pass match_iou="):
        CountingRules.from_recipes([*recipes, recipe])
    assert CountingRules.from_recipes([*recipes, recipe], match_iou=0.4).match_iou == 0.4
