"""Selecting a trial and refining its parameters."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.scenes import create_capture
from helpers.synthetic_study import TUNING_CAPTURE, run_synthetic_study

from yolo_postopt.objectives.support import ClassSupport
from yolo_postopt.study.cross_validation import CrossValidator
from yolo_postopt.study.selection import TrialSelector


@pytest.mark.parametrize(("score_margin", "is_selected"), [(0, False), (0.2, True)])
def test_selector_gives_searched_trial_no_credit_for_lower_double_label_penalty(score_margin, is_selected):
    outcome = run_synthetic_study(methods="nms,vote,rescore")
    validator = CrossValidator(
        capture=TUNING_CAPTURE,
        objective=outcome.objective,
        baseline=outcome.view_space.create_baseline(),
        support=ClassSupport.from_capture(TUNING_CAPTURE),
        seed=0,
    )
    predefined = replace(outcome.trials[1], selection_scores=np.full(6, 0.3), double_label_penalties=np.full(6, 0.3))
    searched = replace(
        outcome.trials[-1],
        selection_scores=np.full(6, 0.6 + score_margin),
        double_label_penalties=np.zeros(6),
        is_predefined=False,
    )
    selection = TrialSelector(validator, [predefined, searched]).select_trials()
    assert (selection.best_trial is searched) == is_selected


def test_tune_class_ious_sets_iou_per_class():
    """Class a comes in true pairs at IoU 0.74; class b's boxes at that IoU are duplicates."""
    rng = np.random.default_rng(0)
    images = []
    for _ in range(150):
        boxes = np.array([[0, 0, 100, 100], [15, 0, 115, 100]] * 2) + np.array([0, 0, 300, 300])[:, None]
        images.append((boxes, np.sort(rng.uniform(0.1, 0.3, 4))[[3, 1, 2, 0]], [0, 0, 1, 1], boxes[:3], [0, 0, 1]))
    outcome = run_synthetic_study(create_capture(images, ("a", "b")), methods="nms", trials=2)
    iou = outcome.recipe.steps[0].iou
    assert iou.get("b", iou["default"]) < 0.739 < iou.get("a", iou["default"])
