"""What the search found: each method's best trial, and the importance of each parameter."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.study.cross_validation import TrialConfig
from yolo_postopt.study.runner import StudyOutcome
from yolo_postopt.study.search.optimizer import Trial
from yolo_postopt.utils.selection import select_evenly

_MAX_PARAMETER_COUNT, _MIN_IMPORTANCE = 8, 0.005
_BIN_COUNT = 5
_SLOW_MILLISECONDS, _PROBE_IMAGE_COUNT = 1.5, 5


@dataclass(frozen=True)
class MethodResult:
    name: str
    trial_number: int
    metrics: dict[str, float]
    milliseconds: float


def list_best_by_method(outcome: StudyOutcome, sample: Capture) -> list[MethodResult]:
    """Return the baseline, then each suppressor's best trial without and with further steps, best first."""
    baseline, *others = outcome.trials
    best: dict[tuple[str, bool], Trial] = {}
    for trial in sorted((trial for trial in others if trial.is_allowed), key=lambda trial: -trial.selection_scores[0]):
        best.setdefault((trial.parameters["method"], len(trial.config.recipe.steps) > 1), trial)
    return [
        MethodResult("stock", baseline.number, baseline.metrics, outcome.results.milliseconds.baseline),
        *(
            MethodResult(trial.method, trial.number, trial.metrics, _time_trial(trial.config, sample))
            for trial in best.values()
        ),
    ]


def _time_trial(config: TrialConfig, sample: Capture) -> float:
    """Time it as the study times its recipe, but a slow one on a few images only."""
    probe = sample.select_images(select_evenly(len(sample), _PROBE_IMAGE_COUNT))
    estimate = Replay(probe, config.view_indices).measure_milliseconds(config.recipe)
    return (
        estimate
        if estimate > _SLOW_MILLISECONDS
        else Replay(sample, config.view_indices).measure_milliseconds(config.recipe)
    )


def compute_importances(trials: Sequence[Trial]) -> dict[str, float]:
    """Return the fraction of the objective's variance that each parameter explains alone, corrected for chance.

    This is a one-way analysis of variance. `optuna.importance` takes 2 s for 300 trials, and this 3 ms.
    """
    searched = [trial for trial in trials[1:] if trial.is_allowed]
    all_values = np.array([trial.metrics["objective"] for trial in searched])
    if len(all_values) < 3 or not all_values.var():
        return {}
    observations = defaultdict(list)
    for trial, value in zip(searched, all_values, strict=True):
        for name, setting in trial.parameters.items():
            observations[name].append((setting, value))
    importances = {}
    for name, pairs in observations.items():
        settings, values = map(np.array, zip(*pairs, strict=True))
        distinct, groups = np.unique(settings, return_inverse=True)
        if distinct.dtype.kind == "f" and len(distinct) > _BIN_COUNT:
            groups = groups * _BIN_COUNT // len(distinct)
        if 1 < (count := groups.max() + 1) < len(values):
            within = np.square(values - (np.bincount(groups, values) / np.bincount(groups))[groups]).sum()
            explained = values.var() * len(values) - within - (count - 1) * within / (len(values) - count)
            importances[name] = float(explained / (all_values.var() * len(all_values)))
    ranked = sorted(importances.items(), key=lambda item: -item[1])[:_MAX_PARAMETER_COUNT]
    return {name: importance for name, importance in ranked if importance >= _MIN_IMPORTANCE}
