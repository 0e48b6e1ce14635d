"""`check` with labels: testing a recipe against its constraints, its recorded metrics and Ultralytics' NMS.

Each test fails only beyond noise, and the tests of a family share its false-alarm rate by Bonferroni's correction.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy.special import ndtr, stdtrit

from yolo_postopt.checks.captured_recipe import CapturedRecipe
from yolo_postopt.evaluation.groups import ensure_group_count
from yolo_postopt.evaluation.metrics.image_counts import ImageCounts
from yolo_postopt.evaluation.metrics.resampled import ResampledMetrics
from yolo_postopt.evaluation.replay import Evaluation, Replay
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.objectives.config import ObjectiveConfig
from yolo_postopt.objectives.constraints import CONSTRAINT_OPTIONS
from yolo_postopt.objectives.definitions import Objective, create_objective
from yolo_postopt.objectives.names import describe_objective, format_objective, get_builtin_name
from yolo_postopt.objectives.outcome import Outcome
from yolo_postopt.recipe.counting import DEFAULT_MATCH_IOU
from yolo_postopt.recipe.origin import ClassExpectation, Origin
from yolo_postopt.report.guarantee import describe_measurements, explain_undecided, format_constraint_name
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.study.results import AcceptanceResult, ConstraintResult
from yolo_postopt.study.summary import summarize_classes, summarize_evaluation

_OVERALL_TEST_RATE = STATISTICS.check_objective_rate / 3  # two tests of the objective, and one of precision
_TESTS_PER_CLASS = 3
_CRITICAL_VALUES = np.arange(1.8, 5, 0.01)
_ROUNDING = 1e-3  # the relative error of a recorded value


def _replace_thresholds(baseline: Recipe, table: Sequence[float], names: Sequence[str]) -> Recipe:
    get_key = ClassMap(names).get_key
    return baseline.replace(conf=table[-1], class_conf=dict(zip(map(get_key, range(len(names))), table, strict=False)))


def _select_record(origin: Origin | None, options: ObjectiveConfig, classes: tuple[int, ...] | None) -> Origin:
    """Return the part of the record that was measured as these options measure."""
    if origin is None or (origin.match_iou or DEFAULT_MATCH_IOU) != (options.match_iou or DEFAULT_MATCH_IOU):
        return Origin()
    settings = options.to_objective_settings() | {"objective": get_builtin_name(options.objective)}
    names = ObjectiveConfig.list_options().keys() - {*CONSTRAINT_OPTIONS, "match_iou"}
    has_same_objective = all(getattr(origin, name) == settings.get(name) for name in names)
    expected = {name: value for name, value in origin.expected.items() if has_same_objective or name != "objective"}
    return origin.model_copy(update={"expected": expected if classes == origin.classes else {}})


class _RegressionTests:
    """`tuned` and `reference` are the recipe and Ultralytics' NMS on the same images."""

    def __init__(self, tuned: Evaluation, reference: Evaluation, resamples: ResamplingWeights, record: Origin) -> None:
        self._tuned, self._reference = ResampledMetrics(tuned, resamples), ResampledMetrics(reference, resamples)
        self._image_counts = ImageCounts.from_matches(tuned.thresholded_matches, resamples)
        self._resamples, self._record = resamples, record

    def _get_critical_value(self, false_alarm_rate: float) -> float:
        return float(stdtrit(max(self._resamples.groups.max(), 1), 1 - false_alarm_rate))

    def find_objective_failures(self, objective: Objective, *, includes_reference: bool) -> Iterator[str]:
        values, reference = (objective.summarize_scores(item)["objective"] for item in (self._tuned, self._reference))
        comparisons = {}
        if recorded := self._record.expected.get("objective"):
            comparisons["recorded"] = recorded[0], np.hypot(recorded[1], values[1:].std())
        if includes_reference:
            comparisons["with stock NMS"] = reference[0], (values - reference)[1:].std()
        critical_value = self._get_critical_value(_OVERALL_TEST_RATE)
        for description, (expected, error) in comparisons.items():
            if objective.sign * (expected - values[0]) > critical_value * error + _ROUNDING * abs(expected):
                subject = describe_objective(objective.name, objective.is_image_level)
                value_text, expected_text = (format_objective(objective.name, item) for item in (values[0], expected))
                yield f"Here {subject} is {value_text}, worse than the {expected_text} {description}."

    def find_precision_failures(self, names: Sequence[str]) -> Iterator[str]:
        """No other test sees the false positives of a class that has no ground truth here."""
        counts, critical_value = self._tuned.counts, self._get_critical_value(_OVERALL_TEST_RATE)
        values = counts.compute_metrics()["precision"]
        expected, error = self._record.expected.get("precision", (0.0, 0.0))
        if expected - values[0] > max(critical_value * np.hypot(error, values[1:].std()), STATISTICS.harmful_f1_loss):
            false_positives = (counts.detections - counts.true_positives)[0]
            cause = f" Most false positives are '{names[false_positives.argmax()]}'." if false_positives.any() else ""
            yield f"Precision is {values[0]:.1%}, below the {expected:.1%} recorded.{cause}"

    def find_class_failures(self, names: Sequence[str]) -> Iterator[tuple[int, str]]:
        resamples, class_map = self._resamples, ClassMap(names)
        class_ids, label_counts = resamples.ground_truth_counts[0].nonzero()[0].tolist(), resamples.effective_counts[0]
        records = {class_map.get_id(key): record for key, record in self._record.expected_classes.items()}
        # A collapsed recall cannot show its own design effect. If nothing has changed, a group with the class is worth
        # as much evidence as it was in the study.
        group_counts = self._image_counts.measure_proportion("recall", resamples.groups).min_sample_size
        recall_sizes = {
            class_id: min(record.recall[1] * group_counts[class_id] / record.groups, label_counts[class_id])
            for class_id, record in records.items()
        }
        precision_sizes = self._image_counts.measure_proportion("precision", resamples.groups).sample_size
        critical_value = self._get_critical_value(STATISTICS.check_class_rate / (_TESTS_PER_CLASS * len(class_ids)))
        collapse_value = _get_collapse_critical_value(records, recall_sizes)
        tuned, reference = self._tuned.compute_class_metrics(), self._reference.compute_class_metrics()
        for class_id in class_ids:
            record, name = records.get(class_id), names[class_id]
            for metric, sizes in (("recall", recall_sizes), ("precision", precision_sizes)) if record else ():
                value, expected = tuned[metric][0, class_id], getattr(record, metric)
                is_collapse = metric == "recall" and value < STATISTICS.collapse_ratio * expected[0]
                if _compute_drop(value, sizes[class_id], *expected) > (
                    collapse_value if is_collapse else critical_value
                ):
                    yield class_id, f"The {metric} of '{name}' is {value:.1%}, below the {expected[0]:.1%} recorded."
            # A study may give up a class's F1 for its objective, so only a loss beyond the recorded one counts.
            gains = (tuned["f1"] - reference["f1"])[:, class_id]
            allowed_gain, error = record.f1_gain if record and record.f1_gain[0] < 0 else (0.0, 0.0)
            margin = max(critical_value * np.hypot(gains[1:].std(), error), STATISTICS.harmful_f1_loss)
            if label_counts[class_id] >= STATISTICS.harm_min_count and gains[0] < allowed_gain - margin:
                changes = (
                    f"{title} {tuned[metric][0, class_id]:.1%} against {reference[metric][0, class_id]:.1%}"
                    for metric, title in (("f1", "F1"), ("recall", "recall"), ("precision", "precision"))
                )
                yield class_id, f"The class '{name}' is worse than with stock NMS: {', '.join(changes)}."


def _compute_drop(value: float, size: float, expected_value: float, expected_size: float) -> float:
    """Return by how many standard errors a proportion is below the expected one. Sizes are effective sample sizes.

    Half of the usual continuity correction balances the false-alarm rate against the power for few labels.
    """
    if (
        min(size, expected_size) < STATISTICS.check_min_sample_size
        or expected_value - value <= STATISTICS.harmful_f1_loss
    ):
        return 0.0
    pooled = (value * size + expected_value * expected_size) / (size + expected_size)
    weight = 1 / size + 1 / expected_size
    return float((expected_value - value - weight / 4) / np.sqrt(pooled * (1 - pooled) * weight))


def _get_collapse_critical_value(records: Mapping[int, ClassExpectation], sizes: Mapping[int, float]) -> float:
    """A class needs a share of the false-alarm rate only as far as its recall can collapse by chance."""
    ratio = STATISTICS.collapse_ratio
    drops = np.array(
        [
            [_compute_drop(value, sizes[class_id], *record.recall) for value in (ratio * record.recall[0], 0.0)]
            for class_id, record in records.items()
        ]
    ).reshape(-1, 2)
    thresholds = np.maximum(_CRITICAL_VALUES[:, None], drops[:, 0])
    rates = (ndtr(-thresholds) * (drops[:, 1] > thresholds)).sum(axis=1)
    return float(_CRITICAL_VALUES[(rates <= STATISTICS.check_collapse_rate).argmax()])


def _describe_shortfall(constraint: ConstraintResult) -> str:
    if constraint.value is None:
        return describe_measurements([constraint])
    return f"{format_constraint_name(constraint)} is {constraint.value:.3f}, below the required {constraint.target:g}"


def check_acceptance(
    tuned: CapturedRecipe, baseline: CapturedRecipe, options: ObjectiveConfig, seed: int, notes: Sequence[str] = ()
) -> AcceptanceResult:
    """`baseline` is Ultralytics' NMS on the same capture."""
    capture, origin, notes = tuned.capture.replace_match_iou(options.match_iou), tuned.recipe.origin, list(notes)
    undecided = []
    if capture.count_groups() < STATISTICS.check_min_groups:
        undecided.append(
            f"The {len(capture)} images count as {capture.count_groups()} independent ones, and a check needs "
            f"{STATISTICS.check_min_groups}. Add other scenes, or pass groups=False if the images are independent."
        )
    capture = ensure_group_count(capture)
    classes = origin.classes if origin and tuned.recipe.input_config.single_cls else capture.classes
    names, record = capture.names, _select_record(origin, options, classes)
    objective = create_objective(options, names, capture.counted_ground_truth.classes)
    resamples = ResamplingWeights.from_bootstrap(capture, seed, includes_original=True)
    stock = _replace_thresholds(baseline.recipe, origin.stock_conf, names) if origin and origin.stock_conf else None
    evaluation = Replay(capture, tuned.view_indices).evaluate(tuned.recipe)
    reference = Replay(capture, baseline.view_indices).evaluate(stock or baseline.recipe)
    constraints, reference_constraints = (
        objective.constraints.test_on_new_images(item.thresholded_matches, resamples, names)
        for item in (evaluation, reference)
    )
    if origin and origin.verdict == "infeasible":  # such a recipe has no margin, so it gets no allowance for noise
        constraints = [
            item if item.is_reached or item.value is None else item.model_copy(update={"outcome": Outcome.NOT_MET})
            for item in constraints
        ]
    broken = [item for item in constraints if item.outcome is Outcome.NOT_MET]
    failures = [f"A constraint is broken: {_describe_shortfall(item)}." for item in broken]
    failed_classes = [item.class_name for item in broken if item.class_name is not None]
    undecided += [explain_undecided(item) for item in constraints if item.outcome is Outcome.UNDECIDED]
    if cause := objective.find_missing_negatives(capture):
        undecided.append(f"The objective is not tested: {cause}.")
    if "objective" not in record.expected:
        notes.append("The recipe records no objective for these options, so it is compared with stock NMS only.")
    class_map, label_counts = ClassMap(names), resamples.ground_truth_counts[0]
    if untested := [key for key in record.expected_classes if not label_counts[class_map.get_id(key)]]:
        notes.append(f"These classes have no labels here, so their recall is not tested: {', '.join(untested)}.")

    tests = _RegressionTests(evaluation, reference, resamples, record)
    is_reference_feasible = all(item.is_reached for item in reference_constraints)
    failures += tests.find_objective_failures(objective, includes_reference=is_reference_feasible)
    failures += tests.find_precision_failures(names)
    for class_id, text in tests.find_class_failures(names):
        failures.append(text)
        failed_classes.append(names[class_id])
    return AcceptanceResult(
        failures=failures,
        undecided=undecided,
        failed_classes=list(dict.fromkeys(failed_classes)),
        notes=notes,
        image_count=len(capture),
        background_image_count=capture.count_background_images(),
        objective=objective.name,
        level=objective.constraints.level,
        constraints=constraints,
        recorded={name: value for name, (value, _) in record.expected.items()},
        is_baseline_constrained=stock is not None,
        baseline=summarize_evaluation(reference, capture, objective),
        tuned=summarize_evaluation(evaluation, capture, objective),
        classes=summarize_classes(capture, reference, evaluation, tuned.recipe),
    )
