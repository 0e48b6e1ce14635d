"""Turning a trial or the baseline into a finished recipe, with thresholds that are solved on all images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES, Capture
from yolo_postopt.evaluation.matching import Matches
from yolo_postopt.evaluation.metrics.average_precision import compute_map
from yolo_postopt.evaluation.metrics.counts import ConfusionCounts
from yolo_postopt.evaluation.replay import Evaluation, Replay
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.plan import Mode
from yolo_postopt.objectives.definitions import Objective
from yolo_postopt.objectives.support import ClassSupport, DefaultThresholds
from yolo_postopt.recipe.trust import Trust
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.study.results import ConstraintResult, Metrics
from yolo_postopt.study.summary import summarize_evaluation

FoldRecipes = Sequence[tuple[np.ndarray, Recipe]]  # the images of each fold, and the recipe that is fitted without them


@dataclass(frozen=True)
class FinalRecipe:
    """A recipe that could be saved, evaluated on the whole capture.

    `out_of_fold` has each image's output with the learned steps fitted without it. `constraints` are certified on that.
    """

    recipe: Recipe
    view_indices: tuple[int, ...]
    evaluation: Evaluation
    out_of_fold: Evaluation
    metrics: Metrics
    constraints: Sequence[ConstraintResult] = ()


def _record_thresholds(recipe: Recipe, trust: Trust) -> Recipe:
    """Return `recipe` with a copy of its thresholds in `trust`, so that an edit of `conf` moves no score."""
    thresholds = {"default": recipe.conf} | dict.fromkeys(recipe.untuned_classes, recipe.fallback.conf)
    return recipe.replace(trust=trust.model_copy(update={"thresholds": thresholds | recipe.class_conf}))


class RecipeFinalizer:
    """Evaluates recipes on the whole capture. `baseline` is Ultralytics' post-processing at its default threshold.

    Thresholds are solved on the `distinct_images`, except under constraints, whose bounds are those of all images.
    """

    def __init__(
        self,
        capture: Capture,
        objective: Objective,
        support: ClassSupport,
        baseline: Recipe,
        distinct_images: np.ndarray,
    ) -> None:
        self._capture = capture
        self._objective = objective
        self._resamples = ResamplingWeights.from_capture(capture)
        if not objective.constraints:
            self._resamples = self._resamples.select_images(distinct_images)
        evaluation = Replay(capture, BASELINE_VIEW_INDICES).evaluate(baseline)
        self.baseline = FinalRecipe(
            baseline,
            BASELINE_VIEW_INDICES,
            evaluation,
            evaluation,
            summarize_evaluation(evaluation, capture, objective),
        )
        self._prior = DefaultThresholds(
            support, ConfusionCounts.from_matches(evaluation.thresholded_matches, self._resamples)
        )

    def sweep_baseline(self, hypothesis_count: int) -> FinalRecipe:
        """Solve the thresholds of the baseline."""
        objective = self._objective.to_sweep_objective()
        return self.finalize(self.baseline.recipe, BASELINE_VIEW_INDICES, hypothesis_count, objective=objective)

    def finalize(
        self,
        recipe: Recipe,
        view_indices: tuple[int, ...],
        hypothesis_count: int,
        fold_recipes: FoldRecipes = (),
        objective: Objective | None = None,
    ) -> FinalRecipe:
        """Solve the thresholds of `recipe`, whose views are these `sources`, by default for the study's objective."""
        capture = self._capture
        objective = objective or self._objective
        in_val, in_predict = Replay(capture, view_indices).match_both_modes(recipe)
        scored = self._replace_folds(in_predict, view_indices, fold_recipes) if fold_recipes else in_predict
        recipe = self._solve_thresholds(
            recipe, scored if objective.constraints else in_predict, hypothesis_count, objective
        )
        thresholds = capture.compile(recipe, Mode.PREDICT).score_thresholds
        out_of_fold = Evaluation(scored if fold_recipes else in_val, scored.apply_thresholds(thresholds))
        if recipe.trust:
            recipe = _record_thresholds(recipe, recipe.trust)
            in_val, in_predict = Replay(capture, view_indices).match_both_modes(recipe)
        evaluation = Evaluation(in_val, in_predict.apply_thresholds(thresholds))
        constraints = objective.constraints.replace_hypothesis_count(hypothesis_count).certify_on_tuning_images(
            out_of_fold.thresholded_matches, self._resamples, capture.names
        )
        metrics = summarize_evaluation(evaluation, capture, objective)
        return FinalRecipe(recipe, view_indices, evaluation, out_of_fold, metrics, constraints)

    def _replace_folds(self, matches: Matches, view_indices: tuple[int, ...], fold_recipes: FoldRecipes) -> Matches:
        """Images that are in no fold keep their `matches`: the search did not read them."""
        chunks = [matches.take(~np.isin(matches.images, np.concatenate([images for images, _ in fold_recipes])))]
        for images, recipe in fold_recipes:
            chunk = Replay(self._capture.select_images(images), view_indices).match(recipe, Mode.PREDICT_CURVE)
            chunks.append(replace(chunk, images=images[chunk.images].astype(chunk.images.dtype)))
        return Matches.merge(chunks)

    def _solve_thresholds(
        self, recipe: Recipe, all_matches: Matches, hypothesis_count: int, objective: Objective
    ) -> Recipe:
        resamples, matches = self._resamples, all_matches.select_thresholdable()
        prior = replace(self._prior, untuned_conf=recipe.fallback.conf)
        map_metrics = compute_map(all_matches, resamples)
        solution = objective.solve_thresholds(matches, resamples, map_metrics, prior, hypothesis_count)
        *per_class, shared = solution.thresholds[0].tolist()
        defaults = np.where(prior.support.is_untuned & bool(recipe.untuned_classes), prior.untuned_conf, shared)
        get_key = ClassMap(self._capture.names).get_key
        class_conf = {get_key(class_id): conf for class_id, conf in enumerate(per_class) if conf != defaults[class_id]}
        if len(per_class) == 1 or recipe.input_config.single_cls:
            shared, class_conf = per_class[0], {}
        return recipe.replace(conf=shared, class_conf=class_conf)
