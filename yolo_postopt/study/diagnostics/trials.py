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

_MAX_PARAMETER_COUNT = 8
_MIN_IMPORTANCE = 0.005
_BIN_COUNT = 5
_SLOW_MILLISECONDS = 1.5
_PROBE_IMAGE_COUNT = 5


@dataclass(frozen=True, kw_only=True)
class MethodResult:
    """The best trial of a method, and its post-processing time per image."""

    name: str
    trial_number: int
    metrics: dict[str, float]
    milliseconds: float


def list_best_by_method(outcome: StudyOutcome, sample: Capture) -> list[MethodResult]:
    """Return the baseline, then each suppressor's best trial without and with further steps, best first."""
    baseline, *others = outcome.trials
    allowed_trials = [trial for trial in others if trial.is_allowed]
    best_trials: dict[tuple[str, bool], Trial] = {}
    for trial in sorted(allowed_trials, key=lambda trial: -trial.selection_scores[0]):
        has_further_steps = len(trial.config.recipe.steps) > 1
        best_trials.setdefault((trial.parameters["method"], has_further_steps), trial)
    baseline_result = MethodResult(
        name="stock",
        trial_number=baseline.number,
        metrics=baseline.metrics,
        milliseconds=outcome.results.milliseconds.baseline,
    )
    method_results = [
        MethodResult(
            name=trial.method,
            trial_number=trial.number,
            metrics=trial.metrics,
            milliseconds=_time_trial(trial.config, sample),
        )
        for trial in best_trials.values()
    ]
    return [baseline_result, *method_results]


def _time_trial(config: TrialConfig, sample: Capture) -> float:
    """Return the trial's post-processing time per image in milliseconds. A slow trial is timed on a few images only."""
    probe = sample.select_images(select_evenly(len(sample), _PROBE_IMAGE_COUNT))
    estimate = Replay(probe, config.view_indices).measure_milliseconds(config.recipe)
    if estimate > _SLOW_MILLISECONDS:
        return estimate
    return Replay(sample, config.view_indices).measure_milliseconds(config.recipe)


def _compute_explained_squares(settings: np.ndarray, values: np.ndarray) -> float | None:
    """Return the sum of squares of `values` that a parameter's `settings` explain, less what chance would explain.

    It is None if the settings form only one group, or one per value. Continuous settings are grouped into bins.
    """
    distinct_settings, groups = np.unique(settings, return_inverse=True)
    if distinct_settings.dtype.kind == "f" and len(distinct_settings) > _BIN_COUNT:
        groups = groups * _BIN_COUNT // len(distinct_settings)
    group_count = groups.max() + 1
    if not 1 < group_count < len(values):
        return None
    group_means = np.bincount(groups, values) / np.bincount(groups)
    total_squares = values.var() * len(values)
    within_squares = np.square(values - group_means[groups]).sum()
    chance_squares = (group_count - 1) * within_squares / (len(values) - group_count)
    return total_squares - within_squares - chance_squares


def compute_importances(trials: Sequence[Trial]) -> dict[str, float]:
    """Return the fraction of the objective's variance that each parameter explains alone, corrected for chance.

    This is a one-way analysis of variance. `optuna.importance` takes 2 s for 300 trials, and this 3 ms.
    """
    searched = [trial for trial in trials[1:] if trial.is_allowed]
    all_values = np.array([trial.metrics["objective"] for trial in searched])
    if len(all_values) < 3 or not all_values.var():
        return {}
    settings_by_name = defaultdict(list)
    values_by_name = defaultdict(list)
    for trial, value in zip(searched, all_values, strict=True):
        for name, setting in trial.parameters.items():
            settings_by_name[name].append(setting)
            values_by_name[name].append(value)
    total_squares = all_values.var() * len(all_values)
    importances = {}
    for name, settings in settings_by_name.items():
        explained_squares = _compute_explained_squares(np.array(settings), np.array(values_by_name[name]))
        if explained_squares is not None:
            importances[name] = float(explained_squares / total_squares)
    ranked = sorted(importances.items(), key=lambda item: -item[1])[:_MAX_PARAMETER_COUNT]
    return {name: importance for name, importance in ranked if importance >= _MIN_IMPORTANCE}
