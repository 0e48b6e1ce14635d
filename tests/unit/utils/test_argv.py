"""Parsing of `key=value` arguments."""

import pytest

from yolo_postopt import PostoptError
from yolo_postopt.utils.argv import join_arguments, parse_argument


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        ([], []),
        (["tune", "trials=5", "save_txt"], ["tune", "trials=5", "save_txt"]),
        (["trials", "=", "5", "seed=1"], ["trials=5", "seed=1"]),
        (["trials=", "5"], ["trials=5"]),
        (["trials", "=5"], ["trials=5"]),
        (["name=", "trials=5"], ["name=", "trials=5"]),
        (["storage", "=", "sqlite:///a.db?timeout=5", "seed=1"], ["storage=sqlite:///a.db?timeout=5", "seed=1"]),
        (["source=a?key=", "save_txt"], ["source=a?key=", "save_txt"]),
        (["imgsz=[320,", "640]", "seed=1"], ["imgsz=[320,640]", "seed=1"]),
        (["region", "=", "[[0,", "1],", "[2,", "3]]", "show"], ["region=[[0,1],[2,3]]", "show"]),
        (["source=a[1.png", "seed=1"], ["source=a[1.png", "seed=1"]),
    ],
)
def test_join_arguments_merges_arguments_that_shell_has_split(argv, expected):
    assert join_arguments(argv) == expected


@pytest.mark.parametrize(
    ("argument", "key", "value"),
    [
        ("trials=5", "trials", 5),
        ("trials=5,", "trials", 5),
        (" trials = 5 ", "trials", 5),
        ("--min-precision=0.9", "min_precision", 0.9),
        ("conf=1e-3", "conf", 0.001),
        ("plots=FALSE", "plots", False),
        ("mlflow=true", "mlflow", True),
        ("holdout=none", "holdout", None),
        ("imgsz=[320,640]", "imgsz", [320, 640]),
        ("device=0,1", "device", (0, 1)),
        ("device=cuda:0", "device", "cuda:0"),
        ("methods=nms,soft-nms", "methods", "nms,soft-nms"),
        ("objective='f1'", "objective", "f1"),
        ("space={[1]:2}", "space", "{[1]:2}"),
        ("storage=sqlite:///a.db?timeout=5", "storage", "sqlite:///a.db?timeout=5"),
        ("source=0", "source", "0"),
        ("study=2024", "study", "2024"),
        ("name=1.10", "name", "1.10"),
        ("name=True", "name", "True"),
        ("name=None", "name", None),
        ("project=none", "project", None),
        ("groups=[12]", "groups", "[12]"),
        ("groups=False", "groups", False),
    ],
)
def test_parse_argument_returns_key_and_typed_value(argument, key, value):
    actual_key, actual_value = parse_argument(argument)
    assert (actual_key, actual_value, type(actual_value)) == (key, value, type(value))


@pytest.mark.parametrize("argument", ["best.pt", "trials=", "trials= "])
def test_parse_argument_rejects_argument_without_value(argument):
    with pytest.raises(PostoptError, match="has no value; arguments are key=value"):
        parse_argument(argument)
