"""Summaries of evaluations and trials, in the types of `results.py`."""

from collections.abc import Sequence

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.metrics.counts import compute_calibration_error
from yolo_postopt.evaluation.metrics.resampled import ResampledMetrics
from yolo_postopt.evaluation.replay import Evaluation
from yolo_postopt.evaluation.resampling import Estimate, ResamplingWeights
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.plan import Mode
from yolo_postopt.objectives.definitions import Objective
from yolo_postopt.structures.class_map import look_up_classes
from yolo_postopt.study.evaluator import TrialConfig
from yolo_postopt.study.results import ClassMetrics, ClassResult, Metrics, PassResult, TrialResult
from yolo_postopt.study.search.trials import Trial, list_view_trials
from yolo_postopt.study.selection import TrialSelector
from yolo_postopt.study.spaces.view_space import ViewSearchSpace


def summarize_evaluation(evaluation: Evaluation, capture: Capture, objective: Objective) -> Metrics:
    """Return the metrics on all images of `capture`."""
    metrics = objective.compute_metrics(evaluation, ResamplingWeights.from_capture(capture))
    values = {name: float(column[0]) for name, column in metrics.items()}
    return Metrics(**values, calibration_error=compute_calibration_error(evaluation.all_matches))


def summarize_classes(
    capture: Capture,
    baseline: Evaluation,
    tuned: Evaluation,
    recipe: Recipe,
    estimates: Sequence[dict[str, Estimate] | None] | None = None,
) -> list[ClassResult]:
    """Return each class's metrics for `baseline` and `tuned`, its threshold in `recipe`, and any `estimates`."""
    resamples = ResamplingWeights.from_capture(capture)
    class_ids = range(len(capture.names))
    thresholds = look_up_classes(capture.compile(recipe, Mode.PREDICT).score_thresholds, class_ids)

    def list_class_metrics(evaluation: Evaluation) -> list[ClassMetrics]:
        columns = ResampledMetrics(evaluation, resamples).compute_class_metrics()
        return [
            ClassMetrics(**{name: column[0, class_id] for name, column in columns.items()}) for class_id in class_ids
        ]

    baseline_metrics = list_class_metrics(baseline)
    tuned_metrics = list_class_metrics(tuned)
    return [
        ClassResult(
            id=class_id,
            name=capture.names[class_id],
            ground_truth_count=int(resamples.ground_truth_counts[0, class_id]),
            conf=round(float(thresholds[class_id]), 4),
            baseline=baseline_metrics[class_id],
            tuned=tuned_metrics[class_id],
            expected=estimates[class_id] if estimates else None,
        )
        for class_id in class_ids
    ]


def summarize_trial(trial: Trial, view_space: ViewSearchSpace) -> TrialResult:
    return TrialResult(
        number=trial.number,
        method=trial.method,
        views=list(map(view_space.get_display_name, trial.config.view_indices)),
        selection_score=float(trial.selection_scores[0]),
        metrics=trial.metrics,
        is_allowed=trial.is_allowed,
        seconds=trial.seconds,
        parameters=trial.parameters,
    )


def summarize_passes(trials: Sequence[Trial], view_space: ViewSearchSpace) -> list[PassResult]:
    """Return for each number of passes the best views, all under the same steps and before any adaptation."""
    view_trials = list_view_trials(trials)
    results = []
    for pass_count in range(1, view_space.max_passes + 1):
        matching_trials = [trial for trial in view_trials if len(trial.config.view_indices) == pass_count]
        if not matching_trials:
            continue
        best_trial = max(matching_trials, key=lambda trial: trial.view_scores[0])
        view_indices = best_trial.config.view_indices
        result = PassResult(
            passes=pass_count,
            views=list(map(view_space.get_display_name, view_indices)),
            forward_ms=sum(view_space.forward_milliseconds.get(view_index, 0.0) for view_index in view_indices),
            objective=best_trial.metrics["objective"],
            map=best_trial.metrics["map"],
            f1=best_trial.metrics["f1"],
        )
        results.append(result)
    return results


def compute_padding_gain(selector: TrialSelector, config: TrialConfig, view_space: ViewSearchSpace) -> float | None:
    """Return the mAP that the trial loses without its padding, or None if those views were not captured."""
    view_indices = view_space.find_unpadded_views(config.view_indices)
    if view_indices is None:
        return None
    view_indices = tuple(dict.fromkeys(view_indices))
    unpadded_config = config
    if view_indices != config.view_indices:
        weights = view_space.get_weights(config.recipe, config.view_indices)
        unpadded_recipe = view_space.create_recipe(config.recipe.steps, view_indices, weights)
        unpadded_config = TrialConfig(unpadded_recipe, view_indices)
    padded_map = selector.get_search_result(config).metrics["map"][0]
    unpadded_map = selector.get_search_result(unpadded_config).metrics["map"][0]
    return float(padded_map - unpadded_map)
