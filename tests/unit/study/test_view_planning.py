"""The views that a study derives from its options and from the description of its detector."""

from dataclasses import replace
from pathlib import Path

import pytest

from yolo_postopt import PostoptError, Recipe
from yolo_postopt.recipe.views import CanvasView, View
from yolo_postopt.structures.model_spec import InputSpec
from yolo_postopt.study.capture_provider import ModelDescription, SplitRole
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.search.view_planning import plan_views

MODEL = ModelDescription(
    template=Recipe(steps=[], input={"imgsz": 64}, names=("a",)),
    input_spec=InputSpec((64, 64)),
    member_paths=(),
    has_masks=False,
    can_flip=True,
    baseline_has_max_det=True,
    max_object_count=10,
)


@pytest.mark.parametrize(
    ("stored_settings", "expected_views"),
    [(None, (View(),)), ({"pad": 0}, (View(),)), ({"seed": 0}, (View(), View(pad=16)))],
)
def test_plan_views_searches_padding_only_for_a_study_stored_without_pad(stored_settings, expected_views):
    assert [vars(view) for view in plan_views(MODEL, TuningConfig(), stored_settings).views] == [
        vars(view) for view in expected_views
    ]


def test_plan_views_omits_flips_that_the_model_cannot_undo():
    views = plan_views(replace(MODEL, can_flip=False), TuningConfig(passes=2)).views
    assert len(views) > 1
    assert not any(view.flip for view in views)


def test_inference_config_of_an_export_has_canvas_views():
    view_space = plan_views(MODEL, TuningConfig(format="onnx", pad=8))
    config = view_space.create_inference_config([1], SplitRole.HOLDOUT)
    assert [(type(view), view.pad) for view in config.views] == [(CanvasView, 8)]
    assert config.split is SplitRole.HOLDOUT


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"member_paths": [Path("other.pt")]}, {"passes": 1}, "too few for an ensemble of 2 models"),
        ({"member_paths": [Path("other.pt")]}, {"format": "onnx"}, "cannot tune an ensemble"),
        ({"has_masks": True}, {"format": "onnx", "passes": 2}, "needs passes=1"),
    ],
)
def test_plan_views_rejects_options_that_do_not_fit_the_model(changes, options, message):
    with pytest.raises(PostoptError, match=message):
        plan_views(replace(MODEL, **changes), TuningConfig(**options))
