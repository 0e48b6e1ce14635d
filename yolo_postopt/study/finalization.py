"""Turning a trial or the baseline into a finished recipe, with thresholds that are solved on all images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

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
from yolo_postopt.objectives.results import ConstraintResult
from yolo_postopt.objectives.support import ClassSupport, DefaultThresholds
from yolo_postopt.recipe.trust import Trust
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.study.results import Metrics
from yolo_postopt.study.summary import summarize_evaluation


class FoldRecipe(NamedTuple):
    """The indices of one fold's images, and the recipe that is fitted without them."""

    images: np.ndarray
    recipe: Recipe


@dataclass(frozen=True, kw_only=True)
class FinalRecipe:
    """A recipe that could be saved, evaluated on the whole capture.

    Attributes:
        view_indices: The indices of the recipe's views in the capture.
        evaluation: The output of `recipe`, which `metrics` summarizes.
        out_of_fold: Each image's output with the learned steps fitted without it.
        constraints: The study's constraints, certified on `out_of_fold`.
    """

    recipe: Recipe
    view_indices: tuple[int, ...]
    evaluation: Evaluation
    out_of_fold: Evaluation
    metrics: Metrics
    constraints: Sequence[ConstraintResult] = ()


@dataclass(frozen=True, kw_only=True)
class Alternatives:
    """The finished recipes that a study compares.

    Attributes:
        baseline: Ultralytics' post-processing at its default threshold.
        sweep: The baseline with solved thresholds.
        constrained_baseline: What gains are measured against: `sweep` if the study has constraints, else `baseline`.
        tuned: The selected trial.
    """

    baseline: FinalRecipe
    sweep: FinalRecipe
    constrained_baseline: FinalRecipe
    tuned: FinalRecipe


@dataclass(frozen=True, kw_only=True)
class RecipeFinalizer:
    """Solves the thresholds of recipes on the whole capture, and evaluates them there.

    Attributes:
        resamples: One resample, with the images that thresholds are solved on.
        baseline: Ultralytics' post-processing at its default threshold.
    """

    capture: Capture
    objective: Objective
    resamples: ResamplingWeights
    default_thresholds: DefaultThresholds
    baseline: FinalRecipe

    @classmethod
    def from_baseline(
        cls,
        baseline: Recipe,
        *,
        capture: Capture,
        objective: Objective,
        support: ClassSupport,
        distinct_images: np.ndarray,
    ) -> "RecipeFinalizer":
        """Thresholds are solved on `distinct_images`, except under constraints, whose bounds are for all images."""
        resamples = ResamplingWeights.from_capture(capture)
        if not objective.constraints:
            resamples = resamples.select_images(distinct_images)
        evaluation = Replay(capture, BASELINE_VIEW_INDICES).evaluate(baseline)
        final_baseline = FinalRecipe(
            recipe=baseline,
            view_indices=BASELINE_VIEW_INDICES,
            evaluation=evaluation,
            out_of_fold=evaluation,
            metrics=summarize_evaluation(evaluation, capture, objective),
        )
        baseline_counts = ConfusionCounts.from_matches(evaluation.thresholded_matches, resamples)
        return cls(
            capture=capture,
            objective=objective,
            resamples=resamples,
            default_thresholds=DefaultThresholds(support, baseline_counts),
            baseline=final_baseline,
        )

    def sweep_baseline(self, hypothesis_count: int) -> FinalRecipe:
        """Solve the thresholds of the baseline."""
        finalizer = replace(self, objective=self.objective.to_sweep_objective())
        return finalizer.finalize(self.baseline.recipe, BASELINE_VIEW_INDICES, hypothesis_count=hypothesis_count)

    def finalize(
        self,
        recipe: Recipe,
        view_indices: tuple[int, ...],
        *,
        hypothesis_count: int,
        fold_recipes: Sequence[FoldRecipe] = (),
    ) -> FinalRecipe:
        """Solve the thresholds of `recipe`, and certify the constraints.

        Args:
            recipe: The recipe, with its learned steps fitted on all images.
            view_indices: The indices of its views in the capture.
            hypothesis_count: The divisor of the error budget of the constraints.
            fold_recipes: One per fold if the recipe has learned steps, else none.
        """
        replay = Replay(self.capture, view_indices)
        val_matches, predict_matches = replay.match_both_modes(recipe)
        fold_matches = self._replace_folds(predict_matches, view_indices, fold_recipes)
        solved_matches = fold_matches if self.objective.constraints else predict_matches
        recipe = self._solve_thresholds(recipe, solved_matches, hypothesis_count)
        thresholds = self.capture.compile(recipe, Mode.PREDICT).score_thresholds
        out_of_fold = Evaluation(
            fold_matches if fold_recipes else val_matches, fold_matches.apply_thresholds(thresholds)
        )
        if recipe.trust:
            recipe = _record_thresholds(recipe, recipe.trust)
            val_matches, predict_matches = replay.match_both_modes(recipe)
        evaluation = Evaluation(val_matches, predict_matches.apply_thresholds(thresholds))
        constraints = self.objective.constraints.replace_hypothesis_count(hypothesis_count)
        return FinalRecipe(
            recipe=recipe,
            view_indices=view_indices,
            evaluation=evaluation,
            out_of_fold=out_of_fold,
            constraints=constraints.certify_on_tuning_images(
                out_of_fold.thresholded_matches, self.resamples, self.capture.names
            ),
            metrics=summarize_evaluation(evaluation, self.capture, self.objective),
        )

    def _replace_folds(
        self, matches: Matches, view_indices: tuple[int, ...], fold_recipes: Sequence[FoldRecipe]
    ) -> Matches:
        """Return `matches` with those of each fold's images replaced by the output of that fold's recipe.

        Images that are in no fold keep their matches: the search did not read them.
        """
        if not fold_recipes:
            return matches
        fold_images = np.concatenate([fold.images for fold in fold_recipes])
        parts = [matches.take(~np.isin(matches.images, fold_images))]
        for images, recipe in fold_recipes:
            part = Replay(self.capture.select_images(images), view_indices).match(recipe, Mode.PREDICT_CURVE)
            parts.append(replace(part, images=images[part.images].astype(part.images.dtype)))
        return Matches.merge(parts)

    def _solve_thresholds(self, recipe: Recipe, all_matches: Matches, hypothesis_count: int) -> Recipe:
        """Return `recipe` with `conf`, and with `class_conf` for the classes whose threshold is not their default."""
        untuned_conf = recipe.fallback.conf
        default_thresholds = replace(self.default_thresholds, untuned_conf=untuned_conf)
        map_metrics = compute_map(all_matches, self.resamples)
        solution = self.objective.solve_thresholds(
            all_matches.select_thresholdable(), self.resamples, map_metrics, default_thresholds, hypothesis_count
        )
        *class_thresholds, shared_threshold = solution.thresholds[0].tolist()
        if len(class_thresholds) == 1 or recipe.input_config.single_cls:
            return recipe.replace(conf=class_thresholds[0], class_conf={})
        has_fallback = default_thresholds.support.is_untuned & bool(recipe.untuned_classes)
        defaults = np.where(has_fallback, untuned_conf, shared_threshold)
        class_map = ClassMap(self.capture.names)
        class_conf = {
            class_map.get_key(class_id): conf
            for class_id, conf in enumerate(class_thresholds)
            if conf != defaults[class_id]
        }
        return recipe.replace(conf=shared_threshold, class_conf=class_conf)


def _record_thresholds(recipe: Recipe, trust: Trust) -> Recipe:
    """Return `recipe` with a copy of its thresholds in `trust`, so that an edit of `conf` moves no score."""
    thresholds = {"default": recipe.conf} | dict.fromkeys(recipe.untuned_classes, recipe.fallback.conf)
    return recipe.replace(trust=trust.model_copy(update={"thresholds": thresholds | recipe.class_conf}))
