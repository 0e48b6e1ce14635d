"""The search and the selection need only an `Evaluator`, and no capture."""

import numpy as np
import optuna
import pytest

from yolo_postopt import Recipe
from yolo_postopt.objectives.definitions import create_objective
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.evaluator import Evaluator, TrialScores
from yolo_postopt.study.search.optimizer import Search
from yolo_postopt.study.selection import TrialSelector
from yolo_postopt.study.spaces.view_space import ViewSearchSpace

CONFIG = TuningConfig(objective="f1", methods=["nms"], sampler="grid")
RESAMPLE_COUNT = 6
BEST_IOU = 0.5


class ParabolaEvaluator(Evaluator):
    """The objective is a noise-free function of the first step's `iou`. An output is just that value."""

    objective = create_objective(CONFIG, ("a",))
    recorded_metrics = ("objective",)
    baseline_output = 1 - (0.7 - BEST_IOU) ** 2

    def count_classes(self):
        return 1

    def count_groups(self):
        return 20

    def get_scoring_method(self):
        return ("parabola",)

    def evaluate_trial(self, config, *, exact=False, hypothesis_count=1):
        values = np.full(RESAMPLE_COUNT, 1 - (config.recipe.steps[0].iou - BEST_IOU) ** 2)
        zeros = np.zeros(RESAMPLE_COUNT)
        return TrialScores(
            metrics={"objective": values}, selection_scores=values, double_label_penalties=zeros, weighted_map=zeros
        )

    def measure_milliseconds(self, config):
        return 0.0

    def get_out_of_fold_output(self, result):
        return result.metrics["objective"][0]

    def compute_fold_metrics(self, output):
        return {"objective": np.full(RESAMPLE_COUNT, output)}

    def compute_bootstrap_metrics(self, output):
        return {"objective": np.full(50, output)}


def test_search_and_selection_find_the_optimum_of_any_evaluator():
    evaluator = ParabolaEvaluator()
    search = Search(
        evaluator=evaluator,
        view_space=ViewSearchSpace(Recipe(steps=[], input={}, names=("a",))),
        config=CONFIG,
        optuna_study=optuna.create_study(direction="maximize"),
    )
    selector = TrialSelector(evaluator, search.run().trials)
    selection = selector.select_trials()
    assert selection.best_trial.parameters["nms.iou"] == BEST_IOU
    gain = selector.estimate_gain(selection, evaluator.baseline_output, ["objective"])
    assert gain["objective"].value == pytest.approx(1 - evaluator.baseline_output)
