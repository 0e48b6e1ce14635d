"""Studies on synthetic captures."""

from helpers.scenes import create_noisy_capture
from yolo_postopt import Recipe
from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.report.verdict import add_conclusion_text
from yolo_postopt.study.capture_provider import SplitRole
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.runner import run_study
from yolo_postopt.study.spaces.view_space import ViewSearchSpace
from yolo_postopt.study.summary import summarize_evaluation

TUNING_CAPTURE = create_noisy_capture(0, 120)
TEST_CAPTURE = create_noisy_capture(1, 200)


class HoldoutProvider:
    """The part of a `CaptureProvider` that `run_study` uses, for a holdout that is already captured."""

    def __init__(self, holdout):
        self._holdout = holdout

    def count_training_images(self):
        return 0

    def load_capture(self, config):
        assert config.split is SplitRole.HOLDOUT
        return self._holdout


def create_view_space(capture):
    """Return the search space with only the plain view."""
    return ViewSearchSpace(Recipe(steps=[], input={}, names=capture.names))


def run_synthetic_study(capture=TUNING_CAPTURE, holdout=None, *, on_trial=None, trials=12, **options):
    """Return the `StudyOutcome` with its sentences. `holdout` is a capture, and `options` go to `TuningConfig`."""
    config = TuningConfig.parse({"trials": trials, "holdout": "test" if holdout else None, **options})
    provider = HoldoutProvider(holdout) if holdout else None
    outcome = run_study(capture, create_view_space(capture), config, provider=provider, on_trial=on_trial)
    return add_conclusion_text(outcome)


def compute_metrics(recipe, capture, objective):
    """Return the metrics of `recipe` on `capture`, under their keys in `results.json`."""
    evaluation = Replay(capture, BASELINE_VIEW_INDICES).evaluate(recipe)
    return summarize_evaluation(evaluation, capture, objective).to_dict()
