"""Objectives. Each computes its value from the metrics, and solves the thresholds that optimize it."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.matching import Matches
from yolo_postopt.evaluation.metrics.counts import ClassCounts, ConfusionCounts, MetricArrays, compute_fbeta
from yolo_postopt.evaluation.metrics.resampled import ResampledMetrics
from yolo_postopt.evaluation.replay import Evaluation
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.objectives.config import ObjectiveConfig
from yolo_postopt.objectives.constrained_thresholds import ConstrainedSolver
from yolo_postopt.objectives.constraints import ConstraintSet
from yolo_postopt.objectives.names import COUNT_OBJECTIVES, get_objective_name
from yolo_postopt.objectives.redundancy import limit_redundancy
from yolo_postopt.objectives.support import DefaultThresholds
from yolo_postopt.objectives.thresholds import (
    ThresholdProblem,
    compute_row_gains,
    rank_in_image_and_class,
    solve_class_thresholds,
    solve_counting_threshold,
    solve_image_threshold,
)
from yolo_postopt.structures.class_map import ClassMap, look_up_classes
from yolo_postopt.structures.model_spec import DEFAULT_CONF
from yolo_postopt.utils.errors import PostoptError

# These prefer neither recall nor precision, so the default threshold suits them where labels are scarce.
_NEUTRAL_OBJECTIVES = ("balanced", "map", "map50", "f1", *COUNT_OBJECTIVES)
_CUSTOM_THRESHOLD_GRID = np.arange(0.02, 0.99, 0.02).round(2)


@dataclass(frozen=True)
class ThresholdSolution:
    """The solved thresholds. Each array has one entry per resample.

    Attributes:
        thresholds: A class table of `class_count + 1` thresholds.
        initial_thresholds: The thresholds of the objective alone, before the limit on redundancy and the constraints.
        shortfalls: How far the bound of a constraint is below its target, at most; 0 if all are met.
    """

    thresholds: np.ndarray
    initial_thresholds: np.ndarray
    shortfalls: np.ndarray


class Objective:
    """The mean of `metric_names`, or F-beta if there are none. Thresholds are solved for F-beta.

    Attributes:
        sign: 1 if higher is better, else -1.
        limits_redundancy: Whether thresholds rise until duplicates and double labels do not exceed the baseline's.
        is_image_level: Whether it counts the decisions per image, and not boxes.
        needs_background: Whether its only false positives are images without any object.
        interpolates_thresholds: Whether its recipe has `trust`, so that thresholds apply only as far as
            labels cover a box.
        asks_for_recall: Whether it or a constraint may need boxes in images where the baseline reports none.
    """

    sign = 1
    is_image_level = False
    needs_background = False
    interpolates_thresholds = False
    asks_for_recall = False
    constraints = ConstraintSet()
    _maximized_metric: str | None = None

    def __init__(self, name: str, *metric_names: str, beta: float = 1.0, limits_redundancy: bool = False) -> None:
        self.name = name
        self.limits_redundancy = limits_redundancy
        self._metric_names = metric_names
        self._beta = beta

    @property
    def ranks_views_by_map(self) -> bool:
        """Whether views are compared by mAP alone. They differ by less than the noise that thresholds add to F1."""
        return "map" in self._metric_names and not self.constraints

    def get_sign(self, metric: str) -> int:
        """Return the factor that turns a rise of `metric`, which may be `objective`, into a gain."""
        return self.sign if metric == "objective" else 1

    def find_missing_negatives(self, capture: Capture) -> str | None:
        """Return why `capture` cannot show this objective's false positives; None if it can."""
        count = capture.count_background_images()
        if not self.needs_background or count >= STATISTICS.min_background_images:
            return None
        return (
            f"objective={self.name} with level=image counts a false positive only on an image without labels, and the "
            f"split has {count} such images, so a box on every image would score best. Add at least "
            f"{STATISTICS.min_background_images}, in the proportion that production has them, or use level=box"
        )

    def compute_value(self, metrics: MetricArrays, counts: ConfusionCounts) -> np.ndarray:
        """Return the objective per resample."""
        if not self._metric_names:
            return counts.compute_mean_fbeta(self._beta)
        return np.mean([metrics[name] for name in self._metric_names], axis=0)

    def to_sweep_objective(self) -> "Objective":
        """Return the objective of a plain sweep of thresholds, which does not limit redundancy."""
        if self.constraints:  # that sweep can be the saved recipe
            return self
        objective = copy(self)
        objective.limits_redundancy = False
        return objective

    def solve_thresholds(
        self,
        matches: Matches,
        resamples: ResamplingWeights,
        map_metrics: MetricArrays,
        defaults: DefaultThresholds,
        hypothesis_count: int,
    ) -> ThresholdSolution:
        """Return each resample's thresholds, solved on that resample alone. The constraints take precedence."""
        problem = ThresholdProblem(matches=matches, resamples=resamples, map_metrics=map_metrics, defaults=defaults)
        initial_thresholds = self._solve_unconstrained(problem)
        thresholds = initial_thresholds
        shortfalls = np.zeros(len(resamples))
        if self.limits_redundancy:
            thresholds = limit_redundancy(thresholds, matches, resamples, defaults)
        if self.constraints:
            constraints = self.constraints.replace_hypothesis_count(hypothesis_count)
            solver = ConstrainedSolver(constraints, defaults.support.is_untuned, self._maximized_metric)
            thresholds, shortfalls = solver.solve_thresholds(thresholds, matches, resamples)
        return ThresholdSolution(thresholds=thresholds, initial_thresholds=initial_thresholds, shortfalls=shortfalls)

    def _solve_unconstrained(self, problem: ThresholdProblem) -> np.ndarray:
        """Return per resample the class table of thresholds that optimizes the objective alone."""

        def compute_weighted_fbeta(
            true_positives: np.ndarray, detections: np.ndarray, ground_truth: np.ndarray, classes: np.ndarray
        ) -> np.ndarray:
            class_weights = problem.resamples.selection_class_weights.take(classes, 1)
            return compute_fbeta(true_positives, detections, ground_truth, self._beta) * class_weights

        def compute_gains(rows: Matches, weights: np.ndarray) -> np.ndarray:
            return compute_row_gains(
                weights=weights,
                is_positive=rows.is_true_positive,
                classes=rows.classes,
                ground_truth_counts=problem.resamples.ground_truth_counts,
                compute_value=compute_weighted_fbeta,
            )

        return solve_class_thresholds(problem, compute_gains)

    def compute_metrics(self, evaluation: Evaluation, resamples: ResamplingWeights) -> MetricArrays:
        """Return all metrics of `evaluation`, including `objective`."""
        return self.summarize_scores(ResampledMetrics(evaluation, resamples))

    def summarize_scores(self, resampled_metrics: ResampledMetrics) -> MetricArrays:
        """Return the metrics of all classes together, including `objective`, per resample."""
        metrics = resampled_metrics.compute_metrics()
        return metrics | {"objective": self.compute_value(metrics, resampled_metrics.counts)}


class ImageObjective(Objective):
    """The mean of `metric_names` and of the F-beta of the decision whether an image has any box."""

    is_image_level = True
    needs_background = True

    def compute_value(self, metrics: MetricArrays, counts: ConfusionCounts) -> np.ndarray:
        fbeta = counts.decisions.compute_mean_fbeta(self._beta)
        return np.mean([fbeta, *(metrics[name] for name in self._metric_names)], axis=0)

    def _solve_unconstrained(self, problem: ThresholdProblem) -> np.ndarray:
        def compute_value(
            true_positives: np.ndarray, detections: np.ndarray, ground_truth: np.ndarray, _: np.ndarray
        ) -> np.ndarray:
            return compute_fbeta(true_positives, detections, ground_truth, self._beta)

        return solve_image_threshold(problem, compute_value)


class TradeOffObjective(Objective):
    """Precision subject to a minimum recall, or the reverse.

    With `is_shared`, one constraint covers all classes. Else a class without a constraint gets the threshold for F1,
    because the best precision would be to report nothing.
    """

    def __init__(self, name: str, *, is_image_level: bool, is_shared: bool) -> None:
        super().__init__(name, f"image_{name}" if is_image_level else name)
        self.is_image_level = is_image_level
        self.needs_background = is_image_level
        self._maximized_metric = name
        self._is_shared = is_shared

    def _solve_unconstrained(self, problem: ThresholdProblem) -> np.ndarray:
        if self._is_shared:
            return problem.defaults.build_tables(np.full((len(problem.resamples), 1), DEFAULT_CONF))
        return super()._solve_unconstrained(problem)


class CostObjective(Objective):
    """The cost per image, from each class's cost of a false negative and of a false positive.

    With `is_image_level`, an error is a wrong decision whether an image has the class.
    """

    sign = -1

    def __init__(self, *, miss_costs: np.ndarray, false_alarm_costs: np.ndarray, is_image_level: bool) -> None:
        super().__init__("cost")
        self.is_image_level = is_image_level
        self._miss_costs = miss_costs
        self._false_alarm_costs = false_alarm_costs

    @property
    def favors_recall(self) -> bool:
        """Whether a false negative of any class costs more than a false positive."""
        return bool((self._miss_costs > self._false_alarm_costs).any())

    def find_missing_negatives(self, capture: Capture) -> str | None:
        if self.needs_background or not self.is_image_level:
            return super().find_missing_negatives(capture)
        ground_truth = capture.counted_ground_truth
        _, classes = np.unique([ground_truth.get_image_indices(), ground_truth.classes], axis=1)
        image_counts = np.bincount(classes, minlength=1)
        count = len(capture) - image_counts.max()
        if count >= STATISTICS.min_background_images:
            return None
        return (
            f"objective=cost with level=image counts a false '{capture.names[image_counts.argmax()]}' only on an image "
            f"without that class, and the split has {count} such images, so a box on every image would score best. Add "
            f"at least {STATISTICS.min_background_images}, or use level=box"
        )

    def compute_value(self, metrics: MetricArrays, counts: ConfusionCounts) -> np.ndarray:
        selected = self._select_counts(counts)
        false_negatives = selected.ground_truth - selected.true_positives
        false_positives = selected.detections - selected.true_positives
        return (false_negatives @ self._miss_costs + false_positives @ self._false_alarm_costs) / counts.images

    def _select_counts(self, counts: ConfusionCounts) -> ClassCounts:
        return counts.class_decisions if self.is_image_level else counts

    def _solve_unconstrained(self, problem: ThresholdProblem) -> np.ndarray:
        # A box is worth reporting once its odds exceed the ratio of the two costs. Classes therefore share a threshold
        # on scores shifted by that ratio, which also suits a class with little ground truth.
        log_ratios = np.log(self._false_alarm_costs / self._miss_costs)
        logit_offsets = np.append(log_ratios - np.median(log_ratios), 0)

        def compute_savings(rows: Matches, weights: np.ndarray) -> np.ndarray:
            is_positive = rows.is_true_positive
            if self.is_image_level:
                ranks, object_counts = rank_in_image_and_class(rows, problem.resamples)
                is_positive = object_counts > 0
                weights = np.where(ranks == 1, weights, 0)
            savings = np.where(is_positive, self._miss_costs[rows.classes], -self._false_alarm_costs[rows.classes])
            return weights * savings

        return solve_class_thresholds(problem, compute_savings, logit_offsets)


class ImageCostObjective(CostObjective):
    """The cost per image of the decision whether it has any box. Each array of costs has one entry, for all classes."""

    needs_background = True

    def _select_counts(self, counts: ConfusionCounts) -> ClassCounts:
        return counts.decisions

    def _solve_unconstrained(self, problem: ThresholdProblem) -> np.ndarray:
        def compute_savings(true_positives: np.ndarray, detections: np.ndarray, *_: np.ndarray) -> np.ndarray:
            return true_positives * self._miss_costs - (detections - true_positives) * self._false_alarm_costs

        return solve_image_threshold(problem, compute_savings)


class CountObjective(Objective):
    """The mean absolute error of the number of boxes per image."""

    sign = -1

    def _solve_unconstrained(self, problem: ThresholdProblem) -> np.ndarray:
        return solve_counting_threshold(problem)


class ClassCountObjective(Objective):
    """The sum over classes of the mean absolute error of the class's number of boxes per image."""

    sign = -1

    def compute_value(self, metrics: MetricArrays, counts: ConfusionCounts) -> np.ndarray:
        return counts.compute_class_count_errors().sum(axis=1)

    def _solve_unconstrained(self, problem: ThresholdProblem) -> np.ndarray:
        def compute_gains(rows: Matches, weights: np.ndarray) -> np.ndarray:
            ranks, object_counts = rank_in_image_and_class(rows, problem.resamples)
            return weights * np.where(ranks <= object_counts, 1, -1)

        return solve_class_thresholds(problem, compute_gains)


class CustomObjective(Objective):
    """The user's function of the metrics, to maximize. Its form is unknown, so one threshold is searched on a grid."""

    def __init__(self, function: Callable[[dict[str, float]], float]) -> None:
        super().__init__(get_objective_name(function))
        self._function = function

    def compute_value(self, metrics: MetricArrays, counts: ConfusionCounts) -> np.ndarray:
        rows = zip(*(column.tolist() for column in metrics.values()), strict=True)
        values = np.array([self._function(dict(zip(metrics, row, strict=True))) for row in rows], np.float64)
        if not np.isfinite(values).all():
            raise PostoptError(f"the objective '{self.name}' must return a finite number")
        return values

    def _solve_unconstrained(self, problem: ThresholdProblem) -> np.ndarray:
        tables = problem.defaults.build_tables(_CUSTOM_THRESHOLD_GRID[:, None])
        values = []
        for table in tables:
            counts = ConfusionCounts.from_matches(problem.matches.apply_thresholds(table), problem.resamples)
            values.append(self.compute_value(problem.map_metrics | counts.compute_metrics(), counts))
        return tables[np.argmax(values, axis=0)]


def _create_cost_objective(config: ObjectiveConfig, names: Sequence[str]) -> Objective:
    is_image_level = config.level == "image"
    is_per_class = isinstance(config.miss_cost, Mapping) or isinstance(config.false_alarm_cost, Mapping)
    if is_image_level and not is_per_class:
        return ImageCostObjective(
            miss_costs=np.array([config.miss_cost or 1.0]),
            false_alarm_costs=np.array([config.false_alarm_cost or 1.0]),
            is_image_level=True,
        )
    return CostObjective(
        miss_costs=_list_class_costs(config.miss_cost, names),
        false_alarm_costs=_list_class_costs(config.false_alarm_cost, names),
        is_image_level=is_image_level,
    )


def _list_class_costs(cost: float | Mapping[str, float] | None, names: Sequence[str]) -> np.ndarray:
    """Return the cost by class id, from the value of `miss_cost=` or `false_alarm_cost=`."""
    costs_by_key = cost if isinstance(cost, Mapping) else {"default": cost or 1.0}
    table = ClassMap(names).build_table(costs_by_key, 1.0, np.float64)
    return look_up_classes(table, range(len(names)))


def _create_unconstrained(config: ObjectiveConfig, names: Sequence[str]) -> Objective:
    is_image_level = config.level == "image"
    match config.objective:
        case "balanced" if is_image_level:
            return ImageObjective("balanced", "map")
        case "balanced":
            return Objective("balanced", "map", "f1", limits_redundancy=True)
        case "f1" | "fbeta" as name if is_image_level:
            return ImageObjective(name, beta=config.beta or 1.0)
        case "fbeta" if config.beta:
            return Objective("fbeta", beta=config.beta)
        case "precision" | "recall" as name:
            target = config.min_recall if name == "precision" else config.min_precision
            return TradeOffObjective(name, is_image_level=is_image_level, is_shared=not isinstance(target, Mapping))
        case "cost":
            return _create_cost_objective(config, names)
        case "count":
            return CountObjective("count", "count_error")
        case "class_count":
            return ClassCountObjective("class_count")
        case str(metric_name):
            return Objective(metric_name, metric_name, limits_redundancy=True)
        case function:
            return CustomObjective(function)


def _asks_for_recall(config: ObjectiveConfig, objective: Objective) -> bool:
    if isinstance(objective, CostObjective) and objective.favors_recall:
        return True
    if callable(config.objective):  # its preference is unknown
        return True
    return config.objective == "recall" or bool(config.min_recall) or (config.beta or 1) > 1


def create_objective(config: ObjectiveConfig, names: Sequence[str], labeled_classes: ArrayLike = ()) -> Objective:
    """Return the objective that `config` selects, for these class names and the classes of the ground-truth boxes."""
    objective = _create_unconstrained(config, names)
    objective.constraints = ConstraintSet.from_config(config, names, np.unique(labeled_classes).tolist())
    objective.asks_for_recall = _asks_for_recall(config, objective)
    is_neutral = config.objective in _NEUTRAL_OBJECTIVES
    objective.interpolates_thresholds = is_neutral and not objective.constraints and not objective.is_image_level
    return objective
