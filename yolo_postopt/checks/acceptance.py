"""`check` with labels: testing a recipe against its constraints, its recorded metrics and Ultralytics' NMS."""

from collections.abc import Iterator, Sequence

from yolo_postopt.checks import findings
from yolo_postopt.checks.captured_recipe import CapturedRecipe
from yolo_postopt.checks.regression import RegressionTests
from yolo_postopt.checks.results import AcceptanceResult
from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.groups import ensure_group_count
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.objectives.config import ObjectiveConfig
from yolo_postopt.objectives.constraints import CONSTRAINT_OPTIONS
from yolo_postopt.objectives.definitions import Objective, create_objective
from yolo_postopt.objectives.names import get_builtin_name
from yolo_postopt.objectives.outcome import Outcome
from yolo_postopt.objectives.results import ConstraintResult
from yolo_postopt.recipe.counting import DEFAULT_MATCH_IOU
from yolo_postopt.recipe.origin import Origin
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.study.summary import summarize_classes, summarize_evaluation


def check_acceptance(
    tuned: CapturedRecipe, baseline: CapturedRecipe, config: ObjectiveConfig, seed: int
) -> AcceptanceResult:
    """Test the recipe `tuned` on its capture. `baseline` is Ultralytics' NMS on the same capture."""
    origin = tuned.recipe.origin
    capture = ensure_group_count(tuned.capture.replace_match_iou(config.match_iou))
    names = capture.names
    classes = origin.classes if origin and tuned.recipe.input_config.single_cls else capture.classes
    record = _select_record(origin, config, classes)
    objective = create_objective(config, names, capture.counted_ground_truth.classes)
    resamples = ResamplingWeights.from_bootstrap(capture, seed, includes_original=True)

    stock_thresholds = origin.stock_conf if origin else None
    baseline_recipe = baseline.recipe
    if stock_thresholds:
        baseline_recipe = _replace_thresholds(baseline_recipe, stock_thresholds, names)
    evaluation = Replay(capture, tuned.view_indices).evaluate(tuned.recipe)
    baseline_evaluation = Replay(capture, baseline.view_indices).evaluate(baseline_recipe)

    constraints = objective.constraints.test_on_new_images(evaluation.thresholded_matches, resamples, names)
    if origin and origin.verdict == "infeasible":  # such a recipe has no margin
        constraints = list(map(_remove_noise_allowance, constraints))
    broken_constraints = [constraint for constraint in constraints if constraint.outcome is Outcome.NOT_MET]
    baseline_constraints = objective.constraints.test_on_new_images(
        baseline_evaluation.thresholded_matches, resamples, names
    )
    is_baseline_feasible = all(constraint.is_reached for constraint in baseline_constraints)

    tests = RegressionTests.from_evaluations(
        tuned=evaluation, baseline=baseline_evaluation, resamples=resamples, record=record, names=names
    )
    class_failures = list(tests.find_class_failures())
    failures = [
        *map(findings.BrokenConstraint, broken_constraints),
        *tests.find_objective_failures(objective, includes_baseline=is_baseline_feasible),
        *tests.find_precision_failures(),
        *class_failures,
    ]
    failed_classes = [constraint.class_name for constraint in broken_constraints if constraint.class_name is not None]
    failed_classes += [failure.class_name for failure in class_failures]

    return AcceptanceResult(
        failures=failures,
        undecided=list(_find_missing_evidence(tuned.capture, objective, constraints)),
        notes=list(_find_skipped_tests(record, resamples, names)),
        failed_classes=list(dict.fromkeys(failed_classes)),
        image_count=len(capture),
        background_image_count=capture.count_background_images(),
        objective=objective.name,
        level=objective.constraints.level,
        constraints=constraints,
        recorded={name: value for name, (value, _) in record.expected.items()},
        is_baseline_constrained=bool(stock_thresholds),
        baseline=summarize_evaluation(baseline_evaluation, capture, objective),
        tuned=summarize_evaluation(evaluation, capture, objective),
        classes=summarize_classes(capture, baseline_evaluation, evaluation, tuned.recipe),
    )


def _select_record(origin: Origin | None, config: ObjectiveConfig, classes: tuple[int, ...] | None) -> Origin:
    """Return `origin` without the expected metrics that were measured with another `config` or on other `classes`."""
    if origin is None or (origin.match_iou or DEFAULT_MATCH_IOU) != (config.match_iou or DEFAULT_MATCH_IOU):
        return Origin()
    expected = dict(origin.expected) if classes == origin.classes else {}
    settings = config.to_objective_settings() | {"objective": get_builtin_name(config.objective)}
    option_names = ObjectiveConfig.list_options().keys() - {*CONSTRAINT_OPTIONS, "match_iou"}
    if any(getattr(origin, name) != settings.get(name) for name in option_names):
        expected.pop("objective", None)
    return origin.model_copy(update={"expected": expected})


def _replace_thresholds(recipe: Recipe, table: Sequence[float], names: Sequence[str]) -> Recipe:
    """Return `recipe` with the thresholds of a class table, whose last entry is for all other classes."""
    class_keys = map(ClassMap(names).get_key, range(len(names)))
    return recipe.replace(conf=table[-1], class_conf=dict(zip(class_keys, table, strict=False)))


def _remove_noise_allowance(constraint: ConstraintResult) -> ConstraintResult:
    """Return `constraint` as not met if its measured value is below the target, even within noise."""
    if constraint.is_reached or constraint.value is None:
        return constraint
    return constraint.model_copy(update={"outcome": Outcome.NOT_MET})


def _find_missing_evidence(
    capture: Capture, objective: Objective, constraints: Sequence[ConstraintResult]
) -> Iterator[findings.Finding]:
    """Yield the reasons why the check cannot pass. `capture` has its groups as they were detected or given."""
    group_count = capture.count_groups()
    if group_count < STATISTICS.check_min_groups:
        yield findings.TooFewGroups(image_count=len(capture), group_count=group_count)
    for constraint in constraints:
        if constraint.outcome is Outcome.UNDECIDED:
            yield findings.UndecidedConstraint(constraint)
    if cause := objective.find_missing_negatives(capture):
        yield findings.UntestedObjective(cause)


def _find_skipped_tests(
    record: Origin, resamples: ResamplingWeights, names: Sequence[str]
) -> Iterator[findings.Finding]:
    if "objective" not in record.expected:
        yield findings.UnrecordedObjective()
    class_map = ClassMap(names)
    label_counts = resamples.ground_truth_counts[0]
    unlabeled_keys = [key for key in record.expected_classes if not label_counts[class_map.get_id(key)]]
    if unlabeled_keys:
        yield findings.UnlabeledClasses(unlabeled_keys)
