"""Scoring one trial, with every fitted part cross-validated over groups of images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES, Capture
from yolo_postopt.evaluation.matching import Matches
from yolo_postopt.evaluation.metrics.average_precision import average_over_classes, compute_average_precision
from yolo_postopt.evaluation.metrics.counts import ConfusionCounts, MetricArrays
from yolo_postopt.evaluation.replay import Chunk, Evaluation, Replay
from yolo_postopt.evaluation.resampling import ResamplingWeights, assign_folds
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.plan import Mode, Plan
from yolo_postopt.inference.postprocessor import finalize_detections, run_plan, run_steps, select_candidates
from yolo_postopt.objectives.definitions import Objective
from yolo_postopt.objectives.redundancy import count_excess_redundancy
from yolo_postopt.objectives.support import ClassSupport, DefaultThresholds
from yolo_postopt.objectives.thresholds import compute_threshold_mask
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.study.estimators.base import ESTIMATOR_TYPES, Estimator, FitContext
from yolo_postopt.utils.threads import map_in_threads

_MAX_CACHED_CANDIDATES = 8_000_000  # the cached outputs for this many take about half a gigabyte
INFEASIBLE_SCORE = -1e10  # below the value of any objective
_SHORTFALL_DECIMALS = 2


@dataclass(frozen=True)
class TrialConfig:
    """A recipe without thresholds and fitted fields, and the capture's sources that are its views."""

    recipe: Recipe
    view_indices: tuple[int, ...] = BASELINE_VIEW_INDICES

    def truncate(self, step_count: int) -> "TrialConfig":
        return TrialConfig(self.recipe.model_copy(update={"steps": self.recipe.steps[:step_count]}), self.view_indices)


@dataclass(frozen=True)
class CrossValidationResult:
    """A trial's result. Resample 0 has all images, and resample `k + 1` all but fold `k`.

    Attributes:
        all_matches: With each image's learned steps fitted without its fold.
        thresholds: Each resample's class table, solved on that resample alone.
        selection_scores: What ranks trials: the signed objective under `selection_class_weights`, minus the penalty
            for redundant detections. If a constraint is not met, plus a multiple of `INFEASIBLE_SCORE`.
        double_label_penalties: The part of that penalty for double labels.
        weighted_map: The mAP under `selection_class_weights`.
        models: By step index, each learned step's model per resample.
    """

    all_matches: Matches
    thresholds: np.ndarray
    metrics: MetricArrays
    selection_scores: np.ndarray
    double_label_penalties: np.ndarray
    weighted_map: np.ndarray
    models: dict[int, Any]


class ChunkState(NamedTuple):
    """One chunk's selected candidates, and its detections after some of the steps."""

    chunk: Chunk
    candidates: Candidates
    detections: Detections

    def run_steps(self, plan: Plan, step_range: slice) -> "ChunkState":
        return self._replace(detections=run_steps(plan, self.candidates, step_range, self.detections))


def cross_fit(
    estimator: Estimator, plan: Plan, start: int, states: Sequence[ChunkState], folds: np.ndarray, *, exact: bool
) -> tuple[list[ChunkState], Any]:
    """Run the steps of `plan` from `start`. The last is learned, and is applied as fitted without each image's fold.

    Returns:
        The new states, and the models: the one that is fitted on all images, then one without each fold.
    """

    def prepare_chunk(state: ChunkState) -> tuple[ChunkState, Any, Any]:
        state = state.run_steps(plan, slice(start, -1))
        features = estimator.compute_features(state.detections, state.candidates, plan.view_weights)
        return state, features, estimator.create_training_set(state.detections, features, state.chunk)

    def predict_chunk(item: tuple[ChunkState, Any, Any]) -> ChunkState:
        state, features, _ = item
        model_indices = folds[state.chunk.first_image :] + 1
        detections = estimator.predict(plan.steps[-1].step, state.detections, features, models, model_indices)
        return state._replace(detections=detections)

    prepared, fold_ids = map_in_threads(prepare_chunk, states), np.arange(folds.max() + 1)
    subsets = np.append(-1, fold_ids)[:, None] != fold_ids
    models = estimator.fit(
        plan.steps[-1].step, [training_set for *_, training_set in prepared], folds, subsets, exact=exact
    )
    return map_in_threads(predict_chunk, prepared), models


class CrossValidator:
    """Scores trials on one capture with fixed folds. Trials that begin with the same steps share their outputs."""

    def __init__(
        self, capture: Capture, objective: Objective, baseline: Recipe, support: ClassSupport, seed: int
    ) -> None:
        self.capture, self.objective = capture, objective
        self.folds = assign_folds(capture.get_group_ids(), seed)
        is_included = self.folds != np.arange(-1, self.folds.max() + 1)[:, None]
        self.resamples = ResamplingWeights.from_capture(capture, is_included)
        self.baseline = Replay(capture, BASELINE_VIEW_INDICES).evaluate(baseline)
        self._prior = DefaultThresholds(
            support, ConfusionCounts.from_matches(self.baseline.thresholded_matches, self.resamples)
        )
        self.get_replay = lru_cache(maxsize=3)(lambda view_indices: Replay(capture, view_indices, keeps_chunks=True))

        plan = replace(capture.compile(baseline, Mode.PREDICT), clips_boxes=False, classes=None)
        detections = capture.candidates.detections
        is_reportable = (detections.view_index == 0) & (detections.scores > plan.score_thresholds.min())
        baseline_detections = run_plan(plan, capture.candidates.filter(is_reportable))
        size_frame = baseline.input_config.get_size_frame()
        context = FitContext(capture, support, baseline_detections, self.resamples.independence_weights, size_frame)
        self._get_estimator = cache(lambda step_type: ESTIMATOR_TYPES[step_type](context))
        cache_size = max(_MAX_CACHED_CANDIDATES // (len(detections) + 1), 1)
        self._get_first_states = lru_cache(cache_size)(self._run_first_step)
        self._get_fitted_states = lru_cache(cache_size)(self._fit_last_step)

    def evaluate_trial(
        self, config: TrialConfig, *, exact: bool = False, hypothesis_count: int = 1
    ) -> CrossValidationResult:
        """Score a trial. Unless `exact`, estimators may approximate their fits, and pretrained steps are not fitted.

        `hypothesis_count` is that of `ConstraintSet`.
        """
        plan = self.capture.compile(config.recipe, Mode.VAL)
        start, states, models = self._get_cached_prefix(config, len(plan.steps), exact)

        def finish_chunk(state: ChunkState) -> Matches:
            chunk, candidates, detections = state.run_steps(plan, slice(start, None))
            return chunk.match(finalize_detections(plan, detections, candidates))

        all_matches = Matches.merge(map_in_threads(finish_chunk, states))
        return self.evaluate_matches(config.recipe, all_matches, models, hypothesis_count, self.objective)

    def evaluate_matches(
        self, recipe: Recipe, all_matches: Matches, models: dict[int, Any], hypothesis_count: int, objective: Objective
    ) -> CrossValidationResult:
        """Solve the thresholds of each resample, and compute its metrics and selection score."""
        resamples = self.resamples
        prior = replace(self._prior, untuned_conf=recipe.fallback.conf)
        average_precision = compute_average_precision(all_matches, resamples)
        metrics = average_over_classes(average_precision, resamples.class_weights)
        matches = all_matches.select_thresholdable()
        solution = objective.solve_thresholds(matches, resamples, metrics, prior, hypothesis_count)
        # Raising thresholds removes the redundant detections of these images only, so a trial is also penalized for
        # those slightly below its thresholds.
        penalty_thresholds = solution.initial_thresholds * STATISTICS.redundancy_threshold_ratio
        matches = all_matches.apply_thresholds(np.minimum(penalty_thresholds, solution.thresholds).min(axis=0))
        penalties = np.zeros((2, len(resamples)))
        if objective.limits_redundancy:
            excess_counts = count_excess_redundancy(penalty_thresholds, matches, resamples, prior)
            penalties = (
                STATISTICS.redundancy_penalty * excess_counts / resamples.ground_truth_counts.sum(axis=1).clip(1)
            )
        counts = ConfusionCounts.from_matches(matches, resamples, compute_threshold_mask(matches, solution.thresholds))
        metrics |= counts.compute_metrics()
        metrics["objective"] = objective.compute_value(metrics, counts)

        class_weights = resamples.selection_class_weights
        weighted_f1 = (counts.compute_class_fbeta() * class_weights).sum(axis=1)
        weighted_metrics = metrics | average_over_classes(average_precision, class_weights) | {"f1": weighted_f1}
        scores = objective.sign * objective.compute_value(weighted_metrics, counts)
        # Among trials that miss a constraint by about as much, the objective decides.
        infeasibility = (solution.shortfalls > 0) + solution.shortfalls.round(_SHORTFALL_DECIMALS)
        scores = scores - penalties.sum(axis=0) + INFEASIBLE_SCORE * infeasibility
        return CrossValidationResult(
            all_matches=all_matches,
            thresholds=solution.thresholds,
            metrics=metrics,
            selection_scores=scores,
            double_label_penalties=penalties[1],
            weighted_map=weighted_metrics["map"],
            models=models,
        )

    def get_out_of_fold_evaluation(self, result: CrossValidationResult) -> Evaluation:
        """Return the trial with each box thresholded as solved without its fold."""
        matches = result.all_matches.apply_thresholds(result.thresholds.min(axis=0))
        thresholds = result.thresholds.astype(np.float32)[self.folds[matches.images] + 1, matches.classes]
        return Evaluation(result.all_matches, matches.take(matches.decision_scores > thresholds))

    def export_recipe(self, config: TrialConfig, result: CrossValidationResult, resample: int = 0) -> Recipe:
        """Return the trial's recipe with its learned steps fitted on this resample."""
        steps = list(config.recipe.steps)
        for index, models in result.models.items():
            fields = self._get_estimator(type(steps[index])).export_fields(models[resample], result.all_matches)
            steps[index] = steps[index].model_copy(update=fields)
        return config.recipe.replace(steps=steps)

    def _get_cached_prefix(
        self, config: TrialConfig, step_count: int, exact: bool
    ) -> tuple[int, list[ChunkState], dict[int, Any]]:
        """Return the length, output and models of the first `step_count` steps, up to the last learned one.

        Without a learned step, the prefix is the first step.
        """
        for count in range(step_count, 0, -1):
            if config.recipe.steps[count - 1].fitted_fields:
                return count, *self._get_fitted_states(config.truncate(count), exact)
        count = min(step_count, 1)
        return count, self._get_first_states(config.truncate(count)), {}

    def _run_first_step(self, config: TrialConfig) -> list[ChunkState]:
        plan = self.capture.compile(config.recipe, Mode.VAL)

        def start_chunk(chunk: Chunk) -> ChunkState:
            candidates = select_candidates(plan, chunk.capture.candidates)
            return ChunkState(chunk, candidates, run_steps(plan, candidates))

        return self.get_replay(config.view_indices).map_chunks(start_chunk)

    def _fit_last_step(self, config: TrialConfig, exact: bool) -> tuple[list[ChunkState], dict[int, Any]]:
        plan, index = self.capture.compile(config.recipe, Mode.VAL), len(config.recipe.steps) - 1
        start, states, models = self._get_cached_prefix(config, index, exact)
        if config.recipe.steps[index].is_pretrained and not exact:
            return map_in_threads(lambda state: state.run_steps(plan, slice(start, None)), states), models
        estimator = self._get_estimator(type(config.recipe.steps[index]))
        states, step_models = cross_fit(estimator, plan, start, states, self.folds, exact=exact)
        return states, models | {index: step_models}
