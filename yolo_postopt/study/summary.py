"""The metrics that `StudyResults` holds."""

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
from yolo_postopt.study.cross_validation import TrialConfig
from yolo_postopt.study.results import ClassMetrics, ClassResult, Metrics, PassResult, TrialResult
from yolo_postopt.study.search.optimizer import Trial, list_view_trials
from yolo_postopt.study.search.view_space import ViewSearchSpace
from yolo_postopt.study.selection import TrialSelector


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
    resamples, class_ids = ResamplingWeights.from_capture(capture), range(len(capture.names))
    thresholds = look_up_classes(capture.compile(recipe, Mode.PREDICT).score_thresholds, class_ids)

    def list_class_metrics(evaluation: Evaluation) -> list[ClassMetrics]:
        columns = ResampledMetrics(evaluation, resamples).compute_class_metrics()
        return [
            ClassMetrics(**{name: column[0, class_id] for name, column in columns.items()}) for class_id in class_ids
        ]

    before, after = list_class_metrics(baseline), list_class_metrics(tuned)
    return [
        ClassResult(
            id=class_id,
            name=capture.names[class_id],
            ground_truth_count=int(resamples.ground_truth_counts[0, class_id]),
            conf=round(float(thresholds[class_id]), 4),
            baseline=before[class_id],
            tuned=after[class_id],
            expected=estimates[class_id] if estimates else None,
        )
        for class_id in class_ids
    ]


def summarize_trial(trial: Trial, view_space: ViewSearchSpace) -> TrialResult:
    views, score = list(map(view_space.get_display_name, trial.config.view_indices)), float(trial.selection_scores[0])
    return TrialResult(
        trial.number, trial.method, views, score, trial.metrics, trial.is_allowed, trial.seconds, trial.parameters
    )


def summarize_passes(trials: Sequence[Trial], view_space: ViewSearchSpace) -> list[PassResult]:
    """Return for each number of passes the best views, all under the same steps and before any adaptation."""
    comparable = list_view_trials(trials)
    results = []
    for pass_count in range(1, view_space.max_passes + 1):
        matching = (trial for trial in comparable if len(trial.config.view_indices) == pass_count)
        if best := max(matching, key=lambda trial: trial.view_scores[0], default=None):
            views = list(map(view_space.get_display_name, best.config.view_indices))
            milliseconds = sum(
                view_space.forward_milliseconds.get(view_index, 0.0) for view_index in best.config.view_indices
            )
            metrics = {name: best.metrics[name] for name in ("objective", "map", "f1")}
            results.append(PassResult(passes=pass_count, views=views, forward_ms=milliseconds, **metrics))
    return results


def compute_padding_gain(selector: TrialSelector, config: TrialConfig, view_space: ViewSearchSpace) -> float | None:
    """Return the mAP that the trial loses without its padding, or None if those views were not captured."""
    if (view_indices := view_space.find_unpadded_views(config.view_indices)) is None:
        return None
    unpadded = config
    if (view_indices := tuple(dict.fromkeys(view_indices))) != config.view_indices:
        weights = view_space.get_weights(config.recipe, config.view_indices)
        unpadded = TrialConfig(view_space.create_recipe(config.recipe.steps, view_indices, weights), view_indices)
    padded_map, unpadded_map = (selector.get_search_result(item).metrics["map"][0] for item in (config, unpadded))
    return float(padded_map - unpadded_map)
