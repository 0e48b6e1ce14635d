"""A study from its capture to its recipe and results: set up, search, select, finalize, decide and summarize."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import optuna

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.copies import find_distinct_images
from yolo_postopt.evaluation.groups import ensure_group_count
from yolo_postopt.evaluation.reference_statistics import create_reference_statistics
from yolo_postopt.evaluation.replay import Evaluation, Replay
from yolo_postopt.evaluation.resampling import Estimate
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.plan import Mode
from yolo_postopt.objectives.definitions import Objective, create_objective
from yolo_postopt.objectives.outcome import Outcome
from yolo_postopt.objectives.results import ConstraintResult
from yolo_postopt.objectives.support import THRESHOLD_DECIMALS, ClassSupport
from yolo_postopt.recipe.origin import Origin
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.structures.model_spec import DEFAULT_CONF
from yolo_postopt.study.capture_provider import CaptureProvider
from yolo_postopt.study.class_ious import tune_class_ious
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.cross_validation import CrossValidationResult, CrossValidator
from yolo_postopt.study.evaluator import TrialConfig
from yolo_postopt.study.expectation import Expectation
from yolo_postopt.study.finalization import Alternatives, FinalRecipe, FoldRecipe, RecipeFinalizer
from yolo_postopt.study.holdout import Holdout, evaluate_holdout
from yolo_postopt.study.results import (
    ConclusionResult,
    FloorResult,
    StudyResults,
    SweepResult,
    Timings,
)
from yolo_postopt.study.search.optimizer import Search, SearchResult, TrialCallback
from yolo_postopt.study.search.storage import open_optuna_study
from yolo_postopt.study.search.trials import Trial
from yolo_postopt.study.selection import ESTIMATED_METRICS, Selection, TrialSelector
from yolo_postopt.study.spaces.view_space import ViewSearchSpace
from yolo_postopt.study.summary import compute_padding_gain, summarize_classes, summarize_passes
from yolo_postopt.study.trust import estimate_trust
from yolo_postopt.study.verdict import (
    ConstraintEvidence,
    Decision,
    Evidence,
    ObjectiveEvidence,
    SampleEvidence,
    decide_verdict,
)
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.selection import select_randomly


@dataclass(frozen=True, kw_only=True)
class StudyOutcome:
    """The recipe to save, with everything that led to it.

    Attributes:
        view_indices: The indices of the recipe's views in `capture`.
        results: The content of `results.json`, except for the sentences of its conclusion and the provenance.
        view_space: The search space, whose template has what the study derived from the labels.
    """

    recipe: Recipe
    view_indices: tuple[int, ...]
    results: StudyResults
    evidence: Evidence
    decision: Decision
    trials: Sequence[Trial]
    objective: Objective
    capture: Capture
    view_space: ViewSearchSpace


@dataclass(frozen=True, kw_only=True)
class _Setup:
    """What is fixed before the search.

    Attributes:
        distinct_images: The indices of the images of `capture` that are not copies of another.
        searched_images: The subset of those that the search reads. Thresholds and metrics come from all images.
        searched_capture: The capture of `searched_images`, whose labels `support` counts.
    """

    config: TuningConfig
    objective: Objective
    view_space: ViewSearchSpace
    capture: Capture
    sample: SampleEvidence
    distinct_images: np.ndarray
    searched_images: np.ndarray
    searched_capture: Capture
    support: ClassSupport
    untuned_class_names: list[str]


@dataclass(frozen=True, kw_only=True)
class _Tuning:
    """The result of the search and the selection. `best_config` is the best trial, with any `iou` per class."""

    validator: CrossValidator
    search: SearchResult
    selector: TrialSelector[CrossValidationResult, Evaluation]
    selection: Selection
    best_config: TrialConfig

    def estimate_gain(self, baseline: Evaluation) -> dict[str, Estimate]:
        return self.selector.estimate_gain(self.selection, baseline, ESTIMATED_METRICS)


@dataclass(frozen=True, kw_only=True)
class _Assessment:
    """The verdict, and what to expect on new images.

    Attributes:
        gain: By metric, the tuned recipe's expected gain, even if that recipe is rejected.
        saved: The recipe that the decision saves, which `expectation` and `expected` describe.
    """

    evidence: Evidence
    decision: Decision
    holdout: Holdout | None
    gain: dict[str, Estimate]
    saved: FinalRecipe
    expectation: Expectation
    expected: dict[str, Estimate]


def run_study(
    capture: Capture,
    view_space: ViewSearchSpace,
    config: TuningConfig,
    *,
    provider: CaptureProvider | None = None,
    optuna_study: optuna.Study | None = None,
    on_trial: TrialCallback | None = None,
) -> StudyOutcome:
    """Search, select a trial, finalize it, and decide between it and the baseline.

    Args:
        capture: The tuning split, with all views of `view_space`.
        view_space: The views to search.
        config: The options of the study.
        provider: The provider of `capture`. Without it, there is no holdout, and no image is a training image.
        optuna_study: The study to add trials to. By default, the one that `config` names is opened.
        on_trial: Is called with each trial that this process finishes.
    """
    setup = _set_up_study(capture, view_space, config, provider=provider)
    tuning = _tune_recipe(setup, optuna_study or open_optuna_study(config, {}), on_trial)
    alternatives = _finalize_alternatives(setup, tuning)
    assessment = _assess_alternatives(setup, tuning, alternatives, provider=provider)
    results = _summarize_study(setup=setup, tuning=tuning, alternatives=alternatives, assessment=assessment)
    origin = _create_origin(setup, alternatives, assessment)
    return StudyOutcome(
        recipe=assessment.saved.recipe.replace(origin=origin),
        view_indices=assessment.saved.view_indices,
        results=results,
        evidence=assessment.evidence,
        decision=assessment.decision,
        trials=tuning.search.trials,
        objective=setup.objective,
        capture=setup.capture,
        view_space=setup.view_space,
    )


def _set_up_study(
    capture: Capture, view_space: ViewSearchSpace, config: TuningConfig, *, provider: CaptureProvider | None
) -> _Setup:
    objective = create_objective(config, capture.names, capture.counted_ground_truth.classes)
    if cause := objective.find_missing_negatives(capture):
        raise PostoptError(cause)
    sample = SampleEvidence(
        image_count=len(capture),
        group_count=capture.count_groups(),
        training_image_count=provider.count_training_images() if provider else 0,
        background_image_count=capture.count_background_images(),
    )
    capture = ensure_group_count(capture).replace_match_iou(config.match_iou)
    distinct_images = find_distinct_images(capture)
    searched_images = distinct_images[select_randomly(len(distinct_images), STATISTICS.max_search_images, config.seed)]
    searched_capture = capture if len(searched_images) == len(capture) else capture.select_images(searched_images)
    support = ClassSupport.from_capture(searched_capture)

    input_config = view_space.template.input_config
    untuned_class_ids = [] if input_config.single_cls else support.is_untuned.nonzero()[0].tolist()
    template = view_space.template.replace(
        untuned_classes=list(map(ClassMap(capture.names).get_key, untuned_class_ids)),
        trust=estimate_trust(searched_capture, support, input_config) if objective.interpolates_thresholds else None,
        image_conf=_select_image_conf(config, objective) or None,
    )
    return _Setup(
        config=config,
        objective=objective,
        view_space=replace(view_space, template=template),
        capture=capture,
        sample=sample,
        distinct_images=distinct_images,
        searched_images=searched_images,
        searched_capture=searched_capture,
        support=support,
        untuned_class_names=[capture.names[class_id] for class_id in untuned_class_ids],
    )


def _select_image_conf(config: TuningConfig, objective: Objective) -> float:
    """Return the recipe's `image_conf`. By default, it reports boxes only in images where the baseline does."""
    if config.image_conf is not None:
        return config.image_conf
    return 0.0 if objective.asks_for_recall or objective.needs_background else DEFAULT_CONF


def _tune_recipe(setup: _Setup, optuna_study: optuna.Study, on_trial: TrialCallback | None) -> _Tuning:
    config = setup.config
    validator = CrossValidator(
        capture=setup.searched_capture,
        objective=setup.objective,
        baseline=setup.view_space.create_baseline(),
        support=setup.support,
        seed=config.seed,
    )
    search = Search(
        evaluator=validator, view_space=setup.view_space, config=config, optuna_study=optuna_study, on_trial=on_trial
    )
    search_result = search.run()
    selector = TrialSelector(validator, search_result.trials)
    selection = selector.select_trials()
    best_config = selection.best_trial.config
    if not (config.space or config.max_ms or setup.objective.constraints):  # the bounds do not account for this choice
        best_config = tune_class_ious(best_config, validator, selector)
    return _Tuning(
        validator=validator, search=search_result, selector=selector, selection=selection, best_config=best_config
    )


def _finalize_alternatives(setup: _Setup, tuning: _Tuning) -> Alternatives:
    finalizer = RecipeFinalizer.from_baseline(
        setup.view_space.create_baseline(),
        capture=setup.capture,
        objective=setup.objective,
        support=setup.support,
        distinct_images=setup.distinct_images,
    )
    sweep = finalizer.sweep_baseline(tuning.selector.count_hypotheses())

    validator = tuning.validator
    config = tuning.best_config
    result = tuning.selector.get_exact_result(config)
    fold_recipes = []
    if result.models:
        for fold in range(validator.folds.max() + 1):
            images = setup.searched_images[validator.folds == fold]
            fold_recipes.append(FoldRecipe(images, validator.export_recipe(config, result, fold + 1)))
    tuned = finalizer.finalize(
        validator.export_recipe(config, result),
        config.view_indices,
        hypothesis_count=tuning.selector.count_hypotheses(config),
        fold_recipes=fold_recipes,
    )
    return Alternatives(
        baseline=finalizer.baseline,
        sweep=sweep,
        constrained_baseline=sweep if setup.objective.constraints else finalizer.baseline,
        tuned=tuned,
    )


def _assess_alternatives(
    setup: _Setup, tuning: _Tuning, alternatives: Alternatives, *, provider: CaptureProvider | None
) -> _Assessment:
    """Collect the evidence, including that of any holdout, and decide which recipe is saved."""
    objective = setup.objective
    holdout = None
    is_holdout_interrupted = False
    if provider and setup.config.holdout:
        try:
            holdout = evaluate_holdout(
                alternatives, provider=provider, view_space=setup.view_space, objective=objective, config=setup.config
            )
        except KeyboardInterrupt:  # as in the search, Ctrl-C keeps what is finished
            is_holdout_interrupted = True

    baseline = alternatives.constrained_baseline
    saved = alternatives.tuned
    expectation = _create_expectation(setup, saved, baseline)
    if objective.constraints:
        # Thresholds that are certified on four folds have wider margins than the saved ones, so they predict nothing.
        gain = expectation.measure_gain()
    else:
        gain = tuning.estimate_gain(tuning.validator.baseline_output)
    expected = expectation.estimate_metrics(baseline.metrics, gain)
    evidence = Evidence(
        objective=ObjectiveEvidence(
            name=objective.name,
            sign=objective.sign,
            is_image_level=objective.is_image_level,
            baseline_value=baseline.metrics.objective,
            gain=gain["objective"],
            expected=expected["objective"],
            pretrained_credit=tuning.selection.pretrained_credit,
        ),
        sample=setup.sample,
        constraints=_collect_constraint_evidence(setup, alternatives) if objective.constraints else None,
        holdout=holdout.evidence if holdout else None,
        is_holdout_interrupted=is_holdout_interrupted,
    )
    decision = decide_verdict(evidence)
    if decision.keeps_baseline:
        saved = baseline
        expectation = _create_expectation(setup, saved, baseline)
        expected = expectation.estimate_metrics(baseline.metrics, None)
    return _Assessment(
        evidence=evidence,
        decision=decision,
        holdout=holdout,
        gain=gain,
        saved=saved,
        expectation=expectation,
        expected=expected,
    )


def _create_expectation(setup: _Setup, final: FinalRecipe, baseline: FinalRecipe) -> Expectation:
    return Expectation.from_evaluation(
        final.out_of_fold,
        baseline=baseline.out_of_fold,
        capture=setup.capture,
        objective=setup.objective,
        seed=setup.config.seed,
    )


def _collect_constraint_evidence(setup: _Setup, alternatives: Alternatives) -> ConstraintEvidence:
    capture = setup.capture
    counted_class_names = None
    if capture.classes is not None and len(capture.classes) < len(capture.names):
        counted_class_names = [capture.names[class_id] for class_id in capture.classes]
    return ConstraintEvidence(
        baseline=alternatives.constrained_baseline.constraints,
        tuned=alternatives.tuned.constraints,
        match_iou=capture.protocol.match_iou,
        is_single_class=setup.view_space.template.input_config.single_cls,
        counted_class_names=counted_class_names,
    )


def _summarize_study(
    *, setup: _Setup, tuning: _Tuning, alternatives: Alternatives, assessment: _Assessment
) -> StudyResults:
    capture = setup.capture
    objective = setup.objective
    search = tuning.search
    decision = assessment.decision
    saved = assessment.saved
    stock_metrics = alternatives.baseline.metrics
    constrained_baseline = alternatives.constrained_baseline

    class_estimates = assessment.expectation.list_class_estimates()
    classes = summarize_classes(
        capture=capture,
        baseline=alternatives.baseline.evaluation,
        tuned=saved.evaluation,
        recipe=saved.recipe,
        estimates=class_estimates,
    )
    holdout = None
    if assessment.holdout:
        holdout = assessment.holdout.summarize(
            keeps_baseline=decision.keeps_baseline, saved_recipe=saved.recipe, class_estimates=class_estimates
        )
    sweep = None if objective.constraints else _summarize_sweep(alternatives.sweep, tuning)
    padding_gain: float | None = 0.0
    if not decision.keeps_baseline:
        padding_gain = compute_padding_gain(tuning.selector, tuning.best_config, setup.view_space)
    shows_gain = decision.verdict in ("gain", "uncertain") and setup.sample.limitation is None

    return StudyResults(
        objective=objective.name,
        level=setup.config.level or "box",
        is_image_objective=objective.is_image_level,
        match_iou=capture.protocol.match_iou,
        lower_is_better=objective.sign < 0,
        verdict=decision.verdict,
        conclusion=ConclusionResult(outcome=decision.outcome, shows_gain=shows_gain),
        formula=capture.protocol.formula,
        image_count=setup.sample.image_count,
        group_count=setup.sample.group_count,
        background_image_count=setup.sample.background_image_count,
        training_image_count=setup.sample.training_image_count,
        searched_image_count=len(setup.searched_capture),
        ground_truth_count=len(capture.counted_ground_truth),
        untuned_classes=setup.untuned_class_names,
        trial_count=len(search.trials),
        best_trial=0 if decision.keeps_baseline else tuning.selection.best_trial.number,
        is_interrupted=search.is_interrupted or assessment.evidence.is_holdout_interrupted,
        is_stopped_early=search.is_stopped_early,
        baseline=stock_metrics.model_copy(update={"objective": constrained_baseline.metrics.objective}),
        stock_objective=stock_metrics.objective,
        tuned=saved.metrics,
        expected=assessment.expected,
        expected_gain=assessment.gain,
        padding_gain={"map": padding_gain},
        milliseconds=Timings(baseline=_time_recipe(constrained_baseline, capture), tuned=_time_recipe(saved, capture)),
        grid_size=search.grid_size,
        constraints=_summarize_constraints(saved.constraints, setup.sample),
        floor=_summarize_floor(constrained_baseline, assessment) if objective.constraints else None,
        holdout=holdout,
        passes=summarize_passes(search.trials, setup.view_space) if setup.view_space.max_passes > 1 else None,
        sweep=sweep,
        classes=classes,
    )


def _summarize_constraints(constraints: Sequence[ConstraintResult], sample: SampleEvidence) -> list[ConstraintResult]:
    """Return `constraints`, of which none counts as met unless the images are unseen and independent."""
    if sample.limitation is None:
        return list(constraints)
    return [
        item.model_copy(update={"outcome": Outcome.combine([item.outcome, Outcome.UNDECIDED])}) for item in constraints
    ]


def _summarize_sweep(sweep: FinalRecipe, tuning: _Tuning) -> SweepResult:
    recipe = sweep.recipe
    assert recipe.conf is not None
    gain = tuning.estimate_gain(tuning.validator.cross_validate_sweep())
    return SweepResult(conf=recipe.conf, class_conf=recipe.class_conf, metrics=sweep.metrics, expected_gain=gain)


def _summarize_floor(constrained_baseline: FinalRecipe, assessment: _Assessment) -> FloorResult:
    assert constrained_baseline.recipe.conf is not None
    first_constraint = assessment.saved.constraints[0]
    return FloorResult(
        metric=first_constraint.metric,
        target=first_constraint.target,
        bound=first_constraint.bound,
        is_met=assessment.decision.outcome is Outcome.MET,
        background_fraction=assessment.evidence.sample.background_fraction,
        baseline_conf=constrained_baseline.recipe.conf,
        baseline=constrained_baseline.metrics,
    )


def _time_recipe(final: FinalRecipe, capture: Capture) -> float:
    return Replay(capture, final.view_indices).measure_milliseconds(final.recipe)


def _create_origin(setup: _Setup, alternatives: Alternatives, assessment: _Assessment) -> Origin:
    """Return what the saved recipe records of its study, for `check` to test."""
    saved = assessment.saved
    stock_conf = None
    if setup.objective.constraints:
        plan = setup.capture.compile(alternatives.constrained_baseline.recipe, Mode.PREDICT)
        stock_conf = plan.score_thresholds.astype(float).round(THRESHOLD_DECIMALS).tolist()
    return assessment.expectation.create_origin(
        setup.config,
        assessment.expected,
        images=setup.sample.image_count,
        verdict=assessment.decision.verdict,
        certified=saved.recipe.compute_behavior_digest() if assessment.decision.has_guarantee else None,
        stock_conf=stock_conf,
        output=create_reference_statistics(saved.recipe, setup.capture, saved.view_indices),
    )
