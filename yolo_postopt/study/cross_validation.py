"""The evaluator for images: it scores a trial with every fitted part cross-validated over groups of images."""

from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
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
from yolo_postopt.steps.base import Step
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.study.estimators.base import ESTIMATOR_TYPES, Estimator, FitContext, get_step_tags
from yolo_postopt.study.evaluator import INFEASIBLE_SCORE, Evaluator, TrialConfig, TrialScores
from yolo_postopt.utils.threads import map_in_threads

_MAX_CACHED_CANDIDATES = 8_000_000  # the cached outputs for this many take about half a gigabyte
_MAX_CACHED_REPLAYS = 3
_SHORTFALL_DECIMALS = 2


@dataclass(frozen=True, kw_only=True)
class CrossValidationResult(TrialScores):
    """A trial's scores on images, with what was fitted for them. The scores use `selection_class_weights`.

    Attributes:
        all_matches: The unthresholded matches, with each image's learned steps fitted without its fold.
        thresholds: Each resample's class table, solved on that resample alone.
        models: By step index, each learned step's model per resample.
    """

    all_matches: Matches
    thresholds: np.ndarray
    models: dict[int, Any]


class _ChunkState(NamedTuple):
    """One chunk's selected candidates, and its detections after some of the steps."""

    chunk: Chunk
    candidates: Candidates
    detections: Detections

    def run_steps(self, plan: Plan, step_range: slice) -> "_ChunkState":
        return self._replace(detections=run_steps(plan, self.candidates, step_range, self.detections))


class _Prefix(NamedTuple):
    """The output of a recipe's first `step_count` steps, and by step index the models of the learned ones."""

    step_count: int
    states: list[_ChunkState]
    models: dict[int, Any]


class _PreparedChunk(NamedTuple):
    """The input of a learned step for one chunk, with its estimator's features and training examples."""

    state: _ChunkState
    features: Any
    training_set: Any


def _cross_fit(estimator: Estimator, plan: Plan, prefix: _Prefix, *, folds: np.ndarray, exact: bool) -> _Prefix:
    """Run the steps of `plan` after `prefix`. The last is learned, and is applied as fitted without each image's fold.

    The first model of that step is fitted on all images, and each further one without one fold.
    """
    step = plan.steps[-1].step

    def prepare_chunk(state: _ChunkState) -> _PreparedChunk:
        state = state.run_steps(plan, slice(prefix.step_count, -1))
        features = estimator.compute_features(state.detections, state.candidates, plan.view_weights)
        training_set = estimator.create_training_set(state.detections, features, state.chunk)
        return _PreparedChunk(state, features, training_set)

    def predict_chunk(prepared: _PreparedChunk) -> _ChunkState:
        state = prepared.state
        model_indices = folds[state.chunk.first_image :] + 1
        detections = estimator.predict(step, state.detections, prepared.features, models, model_indices)
        return state._replace(detections=detections)

    prepared_chunks = map_in_threads(prepare_chunk, prefix.states)
    training_sets = [prepared.training_set for prepared in prepared_chunks]
    fold_ids = np.arange(folds.max() + 1)
    subsets = np.append(-1, fold_ids)[:, None] != fold_ids
    models = estimator.fit(step, training_sets, folds, subsets, exact=exact)
    states = map_in_threads(predict_chunk, prepared_chunks)
    return _Prefix(len(plan.steps), states, prefix.models | {len(plan.steps) - 1: models})


class CrossValidator(Evaluator[CrossValidationResult, Evaluation]):
    """Scores trials on one capture with fixed folds. Trials that begin with the same steps share their outputs."""

    recorded_metrics = ("objective", "map", "map50", "f1", "precision", "recall", "duplicates", "double_labels")

    def __init__(
        self, *, capture: Capture, objective: Objective, baseline: Recipe, support: ClassSupport, seed: int
    ) -> None:
        self.capture = capture
        self.objective = objective
        self._baseline = baseline
        self._support = support
        self._seed = seed
        self._get_estimator = cache(self._create_estimator)
        self._get_replay = lru_cache(_MAX_CACHED_REPLAYS)(self._create_replay)
        cache_size = max(_MAX_CACHED_CANDIDATES // (len(capture.candidates.detections) + 1), 1)
        self._get_first_prefix = lru_cache(cache_size)(self._run_first_step)
        self._get_fitted_prefix = lru_cache(cache_size)(self._fit_last_step)

    @cached_property
    def folds(self) -> np.ndarray:
        """The fold of each image."""
        return assign_folds(self.capture.get_group_ids(), self._seed)

    @cached_property
    def resamples(self) -> ResamplingWeights:
        """All images, and then all images without each fold."""
        omitted_folds = np.arange(-1, self.folds.max() + 1)
        return ResamplingWeights.from_capture(self.capture, self.folds != omitted_folds[:, None])

    @cached_property
    def bootstrap_resamples(self) -> ResamplingWeights:
        return ResamplingWeights.from_bootstrap(self.capture, self._seed)

    @cached_property
    def baseline_output(self) -> Evaluation:
        return Replay(self.capture, BASELINE_VIEW_INDICES).evaluate(self._baseline)

    @cached_property
    def _default_thresholds(self) -> DefaultThresholds:
        baseline_counts = ConfusionCounts.from_matches(self.baseline_output.thresholded_matches, self.resamples)
        return DefaultThresholds(self._support, baseline_counts)

    @cached_property
    def _fit_context(self) -> FitContext:
        plan = replace(self.capture.compile(self._baseline, Mode.PREDICT), clips_boxes=False, classes=None)
        candidates = self.capture.candidates
        detections = candidates.detections
        is_reportable = (detections.view_index == 0) & (detections.scores > plan.score_thresholds.min())
        return FitContext(
            capture=self.capture,
            support=self._support,
            baseline_detections=run_plan(plan, candidates.filter(is_reportable)),
            image_weights=self.resamples.independence_weights,
            size_frame=self._baseline.input_config.get_size_frame(),
        )

    def count_classes(self) -> int:
        return len(self.capture.names)

    def count_groups(self) -> int:
        return self.capture.count_groups()

    def get_scoring_method(self) -> tuple[str, ...]:
        return self.capture.ap_integration, type(self.capture.protocol).__name__

    def evaluate_trial(
        self, config: TrialConfig, *, exact: bool = False, hypothesis_count: int = 1
    ) -> CrossValidationResult:
        plan = self.capture.compile(config.recipe, Mode.VAL)
        prefix = self._get_cached_prefix(config, len(plan.steps), exact)

        def finish_chunk(state: _ChunkState) -> Matches:
            chunk, candidates, detections = state.run_steps(plan, slice(prefix.step_count, None))
            return chunk.match(finalize_detections(plan, detections, candidates))

        return self._score_matches(
            Matches.merge(map_in_threads(finish_chunk, prefix.states)),
            recipe=config.recipe,
            objective=self.objective,
            models=prefix.models,
            hypothesis_count=hypothesis_count,
        )

    def measure_milliseconds(self, config: TrialConfig) -> float:
        fitted_recipe = config.recipe.replace(steps=[step.simulate_fit() for step in config.recipe.steps])
        return self._get_replay(config.view_indices).measure_milliseconds(fitted_recipe)

    def get_out_of_fold_output(self, result: CrossValidationResult) -> Evaluation:
        matches = result.all_matches.apply_thresholds(result.thresholds.min(axis=0))
        thresholds = result.thresholds.astype(np.float32)[self.folds[matches.images] + 1, matches.classes]
        return Evaluation(result.all_matches, matches.take(matches.decision_scores > thresholds))

    def compute_fold_metrics(self, output: Evaluation) -> MetricArrays:
        return self.objective.compute_metrics(output, self.resamples)

    def compute_bootstrap_metrics(self, output: Evaluation) -> MetricArrays:
        halves = [
            ResamplingWeights.from_capture(self.capture, weights)
            for weights in np.array_split(self.bootstrap_resamples.weights, 2)
        ]
        first, second = map_in_threads(lambda half: self.objective.compute_metrics(output, half), halves)
        return {name: np.concatenate([first[name], second[name]]) for name in first}

    def cross_validate_sweep(self) -> Evaluation:
        """Return the baseline's output with each image at the thresholds that are solved without its fold."""
        result = self._score_matches(
            Replay(self.capture, BASELINE_VIEW_INDICES).match(self._baseline, Mode.PREDICT_CURVE),
            recipe=self._baseline,
            objective=self.objective.to_sweep_objective(),
            models={},
            hypothesis_count=1,
        )
        out_of_fold = self.get_out_of_fold_output(result)
        return Evaluation(self.baseline_output.all_matches, out_of_fold.thresholded_matches)

    def export_recipe(self, config: TrialConfig, result: CrossValidationResult, resample: int = 0) -> Recipe:
        """Return the trial's recipe with its learned steps fitted on this resample."""
        steps = list(config.recipe.steps)
        for index, models in result.models.items():
            fields = self._get_estimator(type(steps[index])).export_fields(models[resample], result.all_matches)
            steps[index] = steps[index].model_copy(update=fields)
        return config.recipe.replace(steps=steps)

    def _score_matches(
        self,
        all_matches: Matches,
        *,
        recipe: Recipe,
        objective: Objective,
        models: dict[int, Any],
        hypothesis_count: int,
    ) -> CrossValidationResult:
        """Solve the thresholds of each resample, and compute its metrics and selection score."""
        resamples = self.resamples
        default_thresholds = replace(self._default_thresholds, untuned_conf=recipe.fallback.conf)
        average_precision = compute_average_precision(all_matches, resamples)
        metrics = average_over_classes(average_precision, resamples.class_weights)
        matches = all_matches.select_thresholdable()
        solution = objective.solve_thresholds(matches, resamples, metrics, default_thresholds, hypothesis_count)

        # Raising thresholds removes the redundant detections of these images only, so a trial is also penalized for
        # those slightly below its thresholds.
        penalty_thresholds = solution.initial_thresholds * STATISTICS.redundancy_threshold_ratio
        matches = all_matches.apply_thresholds(np.minimum(penalty_thresholds, solution.thresholds).min(axis=0))
        penalties = np.zeros((2, len(resamples)))  # for duplicates, and for double labels
        if objective.limits_redundancy:
            excess_counts = count_excess_redundancy(penalty_thresholds, matches, resamples, default_thresholds)
            ground_truth_counts = resamples.ground_truth_counts.sum(axis=1).clip(1)
            penalties = STATISTICS.redundancy_penalty * excess_counts / ground_truth_counts

        counts = ConfusionCounts.from_matches(matches, resamples, compute_threshold_mask(matches, solution.thresholds))
        metrics |= counts.compute_metrics()
        metrics["objective"] = objective.compute_value(metrics, counts)

        class_weights = resamples.selection_class_weights
        weighted_f1 = (counts.compute_class_fbeta() * class_weights).sum(axis=1)
        weighted_metrics = metrics | average_over_classes(average_precision, class_weights) | {"f1": weighted_f1}
        signed_values = objective.sign * objective.compute_value(weighted_metrics, counts)
        # Among trials that miss a constraint by about as much, the objective decides.
        infeasibility = (solution.shortfalls > 0) + solution.shortfalls.round(_SHORTFALL_DECIMALS)
        return CrossValidationResult(
            all_matches=all_matches,
            thresholds=solution.thresholds,
            metrics=metrics,
            selection_scores=signed_values - penalties.sum(axis=0) + INFEASIBLE_SCORE * infeasibility,
            double_label_penalties=penalties[1],
            weighted_map=weighted_metrics["map"],
            models=models,
        )

    def _create_estimator(self, step_type: type[Step]) -> Estimator:
        return ESTIMATOR_TYPES[step_type](self._fit_context)

    def _create_replay(self, view_indices: tuple[int, ...]) -> Replay:
        return Replay(self.capture, view_indices, keeps_chunks=True)

    def _get_cached_prefix(self, config: TrialConfig, max_step_count: int, exact: bool) -> _Prefix:
        """Return the output up to the last learned step among the first `max_step_count` steps.

        Without a learned step, the prefix is the first step.
        """
        for step_count in range(max_step_count, 0, -1):
            if config.recipe.steps[step_count - 1].fitted_fields:
                return self._get_fitted_prefix(config.truncate(step_count), exact)
        return self._get_first_prefix(config.truncate(min(max_step_count, 1)))

    def _run_first_step(self, config: TrialConfig) -> _Prefix:
        plan = self.capture.compile(config.recipe, Mode.VAL)

        def start_chunk(chunk: Chunk) -> _ChunkState:
            candidates = select_candidates(plan, chunk.capture.candidates)
            return _ChunkState(chunk, candidates, run_steps(plan, candidates))

        states = self._get_replay(config.view_indices).map_chunks(start_chunk)
        return _Prefix(len(config.recipe.steps), states, {})

    def _fit_last_step(self, config: TrialConfig, exact: bool) -> _Prefix:
        plan = self.capture.compile(config.recipe, Mode.VAL)
        steps = config.recipe.steps
        step_type = type(steps[-1])
        prefix = self._get_cached_prefix(config, len(steps) - 1, exact)
        if exact or not get_step_tags(step_type).defers_fit:
            return _cross_fit(self._get_estimator(step_type), plan, prefix, folds=self.folds, exact=exact)
        remaining_steps = slice(prefix.step_count, None)
        states = map_in_threads(lambda state: state.run_steps(plan, remaining_steps), prefix.states)
        return _Prefix(len(steps), states, prefix.models)
