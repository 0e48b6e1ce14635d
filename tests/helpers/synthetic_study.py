"""Studies on synthetic captures."""

from helpers.scenes import create_noisy_capture
from yolo_postopt import Recipe
from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.runner import run_study
from yolo_postopt.study.search.view_space import ViewSearchSpace
from yolo_postopt.study.summary import summarize_evaluation

TUNING_CAPTURE, TEST_CAPTURE = create_noisy_capture(0, 120), create_noisy_capture(1, 200)


def run_synthetic_study(capture=TUNING_CAPTURE, holdout=None, on_trial=lambda trial: None, trials=12, **options):
    """Return the `StudyOutcome`. `holdout` is a capture, and `options` are those of `TuningConfig`."""
    view_space = ViewSearchSpace(Recipe(steps=[], input={}, names=capture.names))
    config = TuningConfig.parse({"trials": trials, "holdout": holdout and "test", **options})
    return run_study(capture, view_space, config, on_trial=on_trial, load_holdout=holdout and (lambda sources: holdout))


def compute_metrics(recipe, capture, objective):
    """Return the metrics of `recipe` on `capture`, under their keys in `results.json`."""
    return summarize_evaluation(Replay(capture, BASELINE_VIEW_INDICES).evaluate(recipe), capture, objective).to_dict()
