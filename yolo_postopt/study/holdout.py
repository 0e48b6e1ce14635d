"""Comparing the finished recipe with the baseline on images that the search never read."""

from collections.abc import Sequence
from dataclasses import dataclass

from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES, Capture
from yolo_postopt.evaluation.groups import ensure_group_count
from yolo_postopt.evaluation.metrics.counts import ConfusionCounts
from yolo_postopt.evaluation.replay import Evaluation, Replay
from yolo_postopt.evaluation.resampling import Estimate, ResamplingWeights
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.objectives.definitions import Objective
from yolo_postopt.study.capture_provider import CaptureProvider, SplitRole
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.finalization import Alternatives, FinalRecipe
from yolo_postopt.study.results import HoldoutResult
from yolo_postopt.study.selection import ESTIMATED_METRICS
from yolo_postopt.study.spaces.view_space import ViewSearchSpace
from yolo_postopt.study.summary import summarize_classes, summarize_evaluation
from yolo_postopt.study.verdict import HoldoutEvidence


@dataclass(frozen=True, kw_only=True)
class Holdout:
    """The output of each of a study's `Alternatives` on the holdout, and the `evidence` that follows from it."""

    split_name: str
    capture: Capture
    objective: Objective
    baseline: Evaluation
    sweep: Evaluation
    constrained_baseline: Evaluation
    tuned: Evaluation
    evidence: HoldoutEvidence

    def summarize(
        self, *, keeps_baseline: bool, saved_recipe: Recipe, class_estimates: Sequence[dict[str, Estimate] | None]
    ) -> HoldoutResult:
        """Return the entry of `results.json`, whose `tuned` describes the recipe that is saved."""
        saved = self.constrained_baseline if keeps_baseline else self.tuned
        baseline_metrics = summarize_evaluation(self.baseline, self.capture, self.objective)
        sweep_metrics = summarize_evaluation(self.sweep, self.capture, self.objective)
        has_constraints = bool(self.objective.constraints)
        if has_constraints:
            baseline_metrics = baseline_metrics.model_copy(update={"objective": sweep_metrics.objective})
        return HoldoutResult(
            split=self.split_name,
            image_count=len(self.capture),
            baseline=baseline_metrics,
            tuned=summarize_evaluation(saved, self.capture, self.objective),
            gain=dict(self.evidence.gain),
            constrained_baseline=sweep_metrics if has_constraints else None,
            sweep=None if has_constraints else sweep_metrics,
            constraints=list(self.evidence.get_saved_constraints(keeps_baseline)),
            classes=summarize_classes(
                capture=self.capture,
                baseline=self.baseline,
                tuned=saved,
                recipe=saved_recipe,
                estimates=class_estimates,
            ),
        )


def evaluate_holdout(
    alternatives: Alternatives,
    *,
    provider: CaptureProvider,
    view_space: ViewSearchSpace,
    objective: Objective,
    config: TuningConfig,
) -> Holdout:
    """Capture the holdout with only the views that `alternatives` use, and run each of them on it."""
    view_indices = list(dict.fromkeys([*BASELINE_VIEW_INDICES, *alternatives.tuned.view_indices]))
    capture = provider.load_capture(view_space.create_inference_config(view_indices, SplitRole.HOLDOUT))
    capture = ensure_group_count(capture).replace_match_iou(config.match_iou)

    def evaluate_recipe(final: FinalRecipe) -> Evaluation:
        return Replay(capture, tuple(map(view_indices.index, final.view_indices))).evaluate(final.recipe)

    baseline = evaluate_recipe(alternatives.baseline)
    tuned = evaluate_recipe(alternatives.tuned)
    sweep = evaluate_recipe(alternatives.sweep)
    constrained_baseline = sweep if objective.constraints else baseline
    return Holdout(
        split_name=str(config.holdout),
        capture=capture,
        objective=objective,
        baseline=baseline,
        sweep=sweep,
        constrained_baseline=constrained_baseline,
        tuned=tuned,
        evidence=_compare_outputs(constrained_baseline, tuned, capture=capture, objective=objective, seed=config.seed),
    )


def _compare_outputs(
    baseline: Evaluation, tuned: Evaluation, *, capture: Capture, objective: Objective, seed: int
) -> HoldoutEvidence:
    resamples = ResamplingWeights.from_bootstrap(capture, seed, includes_original=True)
    baseline_metrics = objective.compute_metrics(baseline, resamples)
    tuned_metrics = objective.compute_metrics(tuned, resamples)
    gains = {name: tuned_metrics[name] - baseline_metrics[name] for name in ESTIMATED_METRICS}
    gains["objective"] *= objective.sign
    f1_losses = {}
    if objective.limits_redundancy:  # the other objectives give up F1 on purpose
        f1_losses = _find_harmful_f1_losses(baseline, tuned, resamples)
    constraints = objective.constraints
    return HoldoutEvidence(
        gain={name: Estimate.from_bootstrap(values, capture.count_groups()) for name, values in gains.items()},
        baseline_value=float(baseline_metrics["objective"][0]),
        harmed_classes={capture.names[class_id]: loss for class_id, loss in f1_losses.items()},
        baseline_constraints=constraints.test_on_new_images(baseline.thresholded_matches, resamples, capture.names),
        tuned_constraints=constraints.test_on_new_images(tuned.thresholded_matches, resamples, capture.names),
    )


def _find_harmful_f1_losses(baseline: Evaluation, tuned: Evaluation, resamples: ResamplingWeights) -> dict[int, float]:
    """Return by class id the loss of F1, for the classes with enough labels whose loss is large and significant."""
    baseline_f1 = ConfusionCounts.from_matches(baseline.thresholded_matches, resamples).compute_class_fbeta()
    tuned_f1 = ConfusionCounts.from_matches(tuned.thresholded_matches, resamples).compute_class_fbeta()
    losses = baseline_f1 - tuned_f1
    lower_bounds = losses[0] - STATISTICS.harm_deviations * losses[1:].std(axis=0)
    is_frequent = resamples.effective_counts[0] >= STATISTICS.harm_min_count
    is_harmed = is_frequent & (lower_bounds > STATISTICS.harmful_f1_loss)
    return {class_id: float(losses[0, class_id]) for class_id in is_harmed.nonzero()[0].tolist()}
