"""Validation of a study's options."""

from pathlib import Path

import pytest

from yolo_postopt import PostoptError
from yolo_postopt.objectives.definitions import create_objective
from yolo_postopt.study.config import TuningConfig


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "balnced"}, "Did you mean 'balanced'"),
        ({"objective": "precision"}, "needs min_recall="),
        ({"beta": 2}, "requires objective=fbeta"),
        ({"min_recall": "{a:95}"}, "write 0.95"),
        ({"min_recall": "{a:0,95}"}, "a point in decimals"),
        ({"min_recall": "{a:0.9,a:0.8}"}, "more than once"),
        ({"min_recall": "{a:0.9,0:0.8}"}, "twice, by name and by id"),
        ({"min_recall": (0, 95)}, "a point in decimals"),
        ({"min_recall": True}, "expected a number"),
        ({"min_recall": {}}, "at least one class"),
        ({"min_precision": {"d": 0.5}}, "unknown class 'd'"),
        ({"level": "frame"}, "'box' or 'image'"),
        ({"objective": "map", "level": "image"}, "level=image needs min_recall="),
        ({"match_iou": 0.01}, "greater than or equal to 0.1"),
        ({"objective": "precision", "min_recall": 90}, "write 0.9"),
        ({"objective": "cost", "miss_cost": {"d": 2}}, "unknown class 'd'"),
        ({"trials": 0}, "trials: .*greater than or equal to 1"),
        ({"methods": "nms,votes"}, "Did you mean 'vote'"),
        ({"holdout": "val"}, "another split"),
        ({"space": "gone.yaml"}, "does not exist"),
        ({"space": "bad.yaml"}, "bad.yaml: nms: iou: .*write 0.7"),
    ],
)
def test_config_rejects_invalid_option(options, message):
    Path("bad.yaml").write_text("nms: {iou: [0.5, 70]}")
    with pytest.raises(PostoptError, match=message):
        create_objective(TuningConfig.parse(options), ("a", "b", "c"))


def test_default_level_and_match_iou_do_not_change_stored_settings():
    assert TuningConfig(level="Box", match_iou=0.5).to_settings() == TuningConfig().to_settings()
