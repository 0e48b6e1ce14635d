"""A study from its capture to its recipe and results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import optuna

from yolo_postopt.checks.drift.detection import create_reference_statistics
from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES, Capture
from yolo_postopt.evaluation.copies import find_distinct_images
from yolo_postopt.evaluation.groups import ensure_group_count
from yolo_postopt.evaluation.replay import Evaluation, Replay
from yolo_postopt.evaluation.resampling import Estimate
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.plan import Mode
from yolo_postopt.objectives.definitions import Objective, create_objective
from yolo_postopt.objectives.outcome import Outcome
from yolo_postopt.objectives.support import THRESHOLD_DECIMALS, ClassSupport
from yolo_postopt.report import trade_offs
from yolo_postopt.report.guarantee import describe_scope
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.structures.model_spec import DEFAULT_CONF
from yolo_postopt.study import summary
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.cross_validation import CrossValidator, TrialConfig
from yolo_postopt.study.expectation import Expectation
from yolo_postopt.study.finalization import FinalRecipe, RecipeFinalizer
from yolo_postopt.study.holdout import HoldoutEvidence, compare_on_holdout
from yolo_postopt.study.results import ConclusionResult, FloorResult, HoldoutResult, StudyResults, SweepResult, Timings
from yolo_postopt.study.search.optimizer import Search, Trial
from yolo_postopt.study.search.storage import open_optuna_study
from yolo_postopt.study.search.view_space import ViewSearchSpace
from yolo_postopt.study.selection import TrialSelector
from yolo_postopt.study.trust import estimate_trust
from yolo_postopt.study.verdict import (
    Conclusion,
    ConstraintEvidence,
    Evidence,
    create_conclusion,
    explain_missing_estimate,
)
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.selection import select_randomly

# Returns the holdout, with these of the study's views as its sources.
HoldoutLoader = Callable[[Sequence[int]], Capture]


@dataclass(frozen=True)
class StudyOutcome:
    """The recipe to save, whose views are these `sources` of the capture, with everything that led to it."""

    recipe: Recipe
    view_indices: tuple[int, ...]
    results: StudyResults
    trials: Sequence[Trial]
    objective: Objective
    capture: Capture
    view_space: ViewSearchSpace


@dataclass(frozen=True)
class _Alternatives:
    """`sweep` is `baseline` with solved thresholds. With a constraint it is `reference`, which gains are against."""

    baseline: FinalRecipe
    sweep: FinalRecipe
    reference: FinalRecipe
    tuned: FinalRecipe


@dataclass(frozen=True)
class _Holdout:
    capture: Capture
    evidence: HoldoutEvidence
    baseline: Evaluation
    sweep: Evaluation
    reference: Evaluation
    tuned: Evaluation


def run_study(
    capture: Capture,
    view_space: ViewSearchSpace,
    config: TuningConfig,
    optuna_study: optuna.Study | None = None,
    on_trial: Callable[[Trial], None] = lambda trial: None,
    *,
    load_holdout: HoldoutLoader | None = None,
    training_image_count: int = 0,
) -> StudyOutcome:
    """Search, select a trial, finalize it, and decide between it and the baseline."""
    objective = create_objective(config, capture.names, capture.counted_ground_truth.classes)
    if cause := objective.find_missing_negatives(capture):
        raise PostoptError(cause)
    group_count, capture = capture.count_groups(), ensure_group_count(capture).replace_match_iou(config.match_iou)
    # The search reads a subset of a large capture; thresholds and metrics come from all of it.
    distinct_images = find_distinct_images(capture)
    searched_images = distinct_images[select_randomly(len(distinct_images), STATISTICS.max_search_images, config.seed)]
    searched = capture if len(searched_images) == len(capture) else capture.select_images(searched_images)
    support = ClassSupport.from_capture(searched)
    view_space, untuned_names = _mark_untuned_classes(view_space, support, capture.names)
    image_conf = _select_image_conf(config, objective)
    trust = (
        estimate_trust(searched, support, view_space.template.input_config)
        if objective.interpolates_thresholds
        else None
    )
    view_space = replace(view_space, template=view_space.template.replace(trust=trust, image_conf=image_conf or None))
    baseline = view_space.create_baseline()

    validator = CrossValidator(searched, objective, baseline, support, config.seed)
    search = Search(validator, view_space, config, optuna_study or open_optuna_study(config, {}), on_trial)
    trials = search.run()
    _validate_any_allowed(trials, config, search)
    selector = TrialSelector(validator, trials, config.seed)
    best = selector.best_trial.config
    if not (config.space or config.max_ms or objective.constraints):  # the bounds do not account for this choice
        best = selector.tune_class_ious(best)

    finalizer = RecipeFinalizer(capture, objective, support, baseline, distinct_images)
    alternatives = _finalize_alternatives(finalizer, validator, selector, best, searched_images)
    reference, tuned, holdout, is_holdout_interrupted = alternatives.reference, alternatives.tuned, None, False
    try:
        holdout = _evaluate_holdout(load_holdout, alternatives, objective, config) if load_holdout else None
    except KeyboardInterrupt:  # as in the search, Ctrl-C keeps what is finished
        is_holdout_interrupted = True
    match_iou, background_count = capture.protocol.match_iou, capture.count_background_images()
    scope = describe_scope(capture, is_single_class=baseline.input_config.single_cls)
    constraint_evidence = ConstraintEvidence(reference.constraints, tuned.constraints, match_iou, scope)
    expectation = Expectation(capture, tuned.out_of_fold, reference.out_of_fold, objective, config.seed)
    # Thresholds that are certified on four folds have wider margins than the saved ones, so they predict nothing.
    gain = expectation.measure_gain() if objective.constraints else selector.estimate_gain(validator.baseline)
    expected = expectation.estimate_metrics(reference.metrics, gain)
    evidence = Evidence(
        objective=objective.name,
        sign=objective.sign,
        baseline_value=reference.metrics.objective,
        gain=gain["objective"],
        expected=expected["objective"],
        image_count=len(capture),
        group_count=group_count,
        training_image_count=training_image_count,
        constraints=constraint_evidence if objective.constraints else None,
        holdout=holdout.evidence if holdout else None,
        is_holdout_interrupted=is_holdout_interrupted,
        background_image_count=background_count,
        is_image_level=objective.is_image_level,
        pretrained_credit=selector.pretrained_credit * best.recipe.has_pretrained_step,
    )
    conclusion = create_conclusion(evidence)

    saved = reference if conclusion.keeps_baseline else tuned
    if conclusion.keeps_baseline:
        expectation = Expectation(capture, reference.out_of_fold, reference.out_of_fold, objective, config.seed)
        expected = expectation.estimate_metrics(reference.metrics, None)
    estimates = expectation.list_class_estimates()
    classes = summary.summarize_classes(
        capture, finalizer.baseline.evaluation, saved.evaluation, saved.recipe, estimates
    )
    constraints = list(saved.constraints)
    if explain_missing_estimate(evidence):  # their bounds hold for unseen, independent images only
        constraints = [
            item.model_copy(update={"outcome": Outcome.combine([item.outcome, Outcome.UNDECIDED])})
            for item in constraints
        ]
    sweep = None
    if not objective.constraints:
        sweep = _summarize_sweep(alternatives.sweep, selector.estimate_gain(_cross_validate_sweep(validator, baseline)))
    remarks = []
    if saved is not finalizer.baseline and not explain_missing_estimate(evidence):
        remarks += trade_offs.describe_losses(finalizer.baseline.metrics, saved.metrics, expected, classes)
    if sweep and not explain_missing_estimate(evidence):
        remarks.append(trade_offs.describe_withheld_gain(sweep, image_conf))
    if saved is not finalizer.baseline and image_conf < DEFAULT_CONF:
        remarks.append(trade_offs.describe_alarm_cost(finalizer.baseline.metrics, saved.metrics, len(capture)))

    results = StudyResults(
        objective=objective.name,
        level=config.level or "box",
        is_image_objective=objective.is_image_level,
        match_iou=match_iou,
        lower_is_better=objective.sign < 0,
        verdict=conclusion.verdict,
        conclusion=_summarize_conclusion(conclusion, evidence, " ".join(filter(None, remarks))),
        formula=capture.protocol.formula,
        image_count=len(capture),
        group_count=group_count,
        background_image_count=background_count,
        training_image_count=training_image_count,
        searched_image_count=len(searched),
        ground_truth_count=len(capture.counted_ground_truth),
        untuned_classes=untuned_names,
        trial_count=len(trials),
        best_trial=selector.best_trial.number if saved is tuned else 0,
        is_interrupted=search.is_interrupted or is_holdout_interrupted,
        is_stopped_early=search.is_stopped_early,
        baseline=finalizer.baseline.metrics.model_copy(update={"objective": reference.metrics.objective}),
        stock_objective=finalizer.baseline.metrics.objective,
        tuned=saved.metrics,
        expected=expected,
        expected_gain=gain,
        padding_gain={"map": summary.compute_padding_gain(selector, best, view_space) if saved is tuned else 0.0},
        milliseconds=Timings(baseline=_time_recipe(reference, capture), tuned=_time_recipe(saved, capture)),
        grid_size=search.grid_size,
        constraints=constraints,
        floor=_summarize_floor(evidence, conclusion, reference, saved) if objective.constraints else None,
        holdout=_summarize_holdout(holdout, config, objective, conclusion, saved, estimates) if holdout else None,
        passes=summary.summarize_passes(trials, view_space) if view_space.max_passes > 1 else None,
        sweep=sweep,
        classes=classes,
    )
    stock_thresholds = capture.compile(reference.recipe, Mode.PREDICT).score_thresholds
    origin = expectation.create_origin(
        config,
        expected,
        images=len(capture),
        verdict=conclusion.verdict,
        certified=saved.recipe.compute_behavior_digest() if conclusion.guarantee else None,
        stock_conf=stock_thresholds.astype(float).round(THRESHOLD_DECIMALS).tolist() if objective.constraints else None,
        output=create_reference_statistics(saved.recipe, capture, saved.view_indices),
    )
    recipe = saved.recipe.replace(origin=origin)
    return StudyOutcome(recipe, saved.view_indices, results, trials, objective, capture, view_space)


def _select_image_conf(config: TuningConfig, objective: Objective) -> float:
    """Return the recipe's `image_conf`. By default, it reports boxes only in images where the baseline does."""
    if config.image_conf is not None:
        return config.image_conf
    return 0.0 if objective.asks_for_recall or objective.needs_background else DEFAULT_CONF


def _mark_untuned_classes(
    view_space: ViewSearchSpace, support: ClassSupport, names: Sequence[str]
) -> tuple[ViewSearchSpace, list[str]]:
    class_ids = [] if view_space.template.input_config.single_cls else support.is_untuned.nonzero()[0].tolist()
    template = view_space.template.replace(untuned_classes=list(map(ClassMap(names).get_key, class_ids)))
    return replace(view_space, template=template), [names[class_id] for class_id in class_ids]


def _validate_any_allowed(trials: Sequence[Trial], config: TuningConfig, search: Search) -> None:
    if any(trial.is_allowed for trial in trials):
        return
    if np.isfinite(search.min_milliseconds):
        raise PostoptError(
            f"no trial satisfies max_ms={config.max_ms:g}; the fastest of {len(trials)} took "
            f"{search.min_milliseconds:.2g} ms per image"
        )
    raise PostoptError(f"none of the {len(trials)} trials satisfies pad= and max_ms= and uses all files; raise trials=")


def _cross_validate_sweep(validator: CrossValidator, baseline: Recipe) -> Evaluation:
    """Return the baseline with each image at the thresholds that are solved without its fold."""
    matches = Replay(validator.capture, BASELINE_VIEW_INDICES).match(baseline, Mode.PREDICT_CURVE)
    result = validator.evaluate_matches(baseline, matches, {}, 1, validator.objective.to_sweep_objective())
    out_of_fold = validator.get_out_of_fold_evaluation(result)
    return Evaluation(validator.baseline.all_matches, out_of_fold.thresholded_matches)


def _finalize_alternatives(
    finalizer: RecipeFinalizer,
    validator: CrossValidator,
    selector: TrialSelector,
    config: TrialConfig,
    searched_images: np.ndarray,
) -> _Alternatives:
    result = selector.get_result(config)
    sweep = finalizer.sweep_baseline(selector.count_hypotheses())
    reference = sweep if validator.objective.constraints else finalizer.baseline
    fold_recipes = [
        (searched_images[validator.folds == fold], validator.export_recipe(config, result, fold + 1))
        for fold in range(validator.folds.max() + 1 if result.models else 0)
    ]
    recipe = validator.export_recipe(config, result)
    tuned = finalizer.finalize(recipe, config.view_indices, selector.count_hypotheses(config), fold_recipes)
    return _Alternatives(baseline=finalizer.baseline, sweep=sweep, reference=reference, tuned=tuned)


def _evaluate_holdout(
    load_holdout: HoldoutLoader, alternatives: _Alternatives, objective: Objective, config: TuningConfig
) -> _Holdout:
    view_indices = list(dict.fromkeys([*BASELINE_VIEW_INDICES, *alternatives.tuned.view_indices]))
    capture = ensure_group_count(load_holdout(view_indices)).replace_match_iou(config.match_iou)

    def evaluate_recipe(final: FinalRecipe) -> Evaluation:
        return Replay(capture, tuple(map(view_indices.index, final.view_indices))).evaluate(final.recipe)

    baseline, tuned = evaluate_recipe(alternatives.baseline), evaluate_recipe(alternatives.tuned)
    sweep = evaluate_recipe(alternatives.sweep)
    reference = sweep if objective.constraints else baseline
    evidence = compare_on_holdout(capture, reference, tuned, objective, config.seed)
    return _Holdout(capture, evidence, baseline=baseline, sweep=sweep, reference=reference, tuned=tuned)


def _summarize_holdout(
    holdout: _Holdout,
    config: TuningConfig,
    objective: Objective,
    conclusion: Conclusion,
    saved: FinalRecipe,
    estimates: Sequence[dict[str, Estimate] | None],
) -> HoldoutResult:
    capture, evidence, keeps_baseline = holdout.capture, holdout.evidence, conclusion.keeps_baseline
    evaluation = holdout.reference if keeps_baseline else holdout.tuned
    baseline, sweep, tuned = (
        summary.summarize_evaluation(item, capture, objective) for item in (holdout.baseline, holdout.sweep, evaluation)
    )
    reference = sweep if objective.constraints else baseline
    return HoldoutResult(
        split=str(config.holdout),
        image_count=len(capture),
        baseline=baseline.model_copy(update={"objective": reference.objective}),
        tuned=tuned,
        gain=dict(evidence.gain),
        constrained_baseline=reference if objective.constraints else None,
        sweep=None if objective.constraints else sweep,
        constraints=list(evidence.baseline_constraints if keeps_baseline else evidence.tuned_constraints),
        classes=summary.summarize_classes(capture, holdout.baseline, evaluation, saved.recipe, estimates),
    )


def _summarize_sweep(sweep: FinalRecipe, gain: dict[str, Estimate]) -> SweepResult:
    recipe = sweep.recipe
    assert recipe.conf is not None
    return SweepResult(conf=recipe.conf, class_conf=recipe.class_conf, metrics=sweep.metrics, expected_gain=gain)


def _summarize_conclusion(conclusion: Conclusion, evidence: Evidence, remarks: str) -> ConclusionResult:
    shows_gain = conclusion.verdict in ("gain", "uncertain") and not explain_missing_estimate(evidence)
    return ConclusionResult(
        heading=conclusion.heading,
        text=f"{conclusion.text} {remarks}".rstrip(),
        outcome=conclusion.outcome,
        shows_gain=shows_gain,
        guarantee=conclusion.guarantee,
        trade_offs=remarks,
    )


def _summarize_floor(
    evidence: Evidence, conclusion: Conclusion, reference: FinalRecipe, saved: FinalRecipe
) -> FloorResult:
    assert reference.recipe.conf is not None
    return FloorResult(
        **saved.constraints[0].model_dump(include={"metric", "target", "bound"}),
        is_met=conclusion.outcome is Outcome.MET,
        background_fraction=evidence.background_image_count / evidence.image_count,
        baseline_conf=reference.recipe.conf,
        baseline=reference.metrics,
    )


def _time_recipe(final: FinalRecipe, capture: Capture) -> float:
    return Replay(capture, final.view_indices).measure_milliseconds(final.recipe)
