"""Moving an objective's thresholds until the constraints are certified.

A class's constraints restrict its threshold to a range. Those on all classes then shift all thresholds together on
the logit scale, each within its range.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import logit

from yolo_postopt.evaluation.matching import Matches
from yolo_postopt.evaluation.metrics.proportions import Proportion
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.objectives.certification import certify_precision, certify_recall
from yolo_postopt.objectives.constraints import Constraint, ConstraintSet
from yolo_postopt.objectives.support import THRESHOLD_DECIMALS
from yolo_postopt.objectives.thresholds import accumulate_by_key, select_image_rows

# The thresholds that a recipe can store. Solving on them makes the tested boxes exactly those that it reports.
_THRESHOLDS = np.arange(10**THRESHOLD_DECIMALS + 1) / 10**THRESHOLD_DECIMALS
_FLOAT32_THRESHOLDS = _THRESHOLDS.astype(np.float32)
_LOGITS = logit(_THRESHOLDS).clip(-20, 20)
_MIN_INDEX = int(_THRESHOLDS.searchsorted(STATISTICS.min_threshold))
_MAX_SHIFT, _SHIFT_DECIMALS = 50.0, 8
_TOLERANCE = 10.0**-_SHIFT_DECIMALS


def _find_indices(logits: np.ndarray) -> np.ndarray:
    """Return the index of the highest threshold whose logit is at most `logits`."""
    return (_LOGITS.searchsorted(logits, "right") - 1).clip(_MIN_INDEX)


def _find_longest_run(mask: np.ndarray) -> np.ndarray:
    """Return the longest range of consecutive indices at which `mask` is true."""
    starts, stops = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).T
    longest = (stops - starts).argmax()
    return np.arange(starts[longest], stops[longest])


class _Sweep:
    """Recall and precision as rows are reported in descending order of `keys`. A shift reports the keys above it.

    Attributes:
        shifts: The descending shifts that give different outputs. The first reports as little as possible.
    """

    def __init__(
        self,
        keys: np.ndarray,
        images: np.ndarray,
        is_positive: np.ndarray,
        object_counts: np.ndarray,
        groups: np.ndarray,
        is_image_level: bool,
    ) -> None:
        rows = np.argsort(-keys, kind="stable")
        if is_image_level:
            rows, object_counts = rows[select_image_rows(images[rows])], object_counts.clip(max=1)
            is_positive = object_counts[images] > 0
        keys, self._is_positive, self._groups = keys[rows], is_positive[rows].astype(np.float64), groups[images[rows]]
        self._group_sizes = np.bincount(groups, object_counts)
        self.shifts = np.append(_MAX_SHIFT, np.unique(keys[keys < np.inf])[::-1] - 2 * _TOLERANCE)
        self._row_counts = (-keys).searchsorted(-self.shifts)
        self.measure_metric = cache(self._measure_metric)

    def _measure_metric(self, metric: str) -> Proportion:
        """Each row adds to the sums of products of its group's true positives `x` and units `n`."""
        is_positive, groups, sizes = self._is_positive, self._groups, self._group_sizes
        x, n = accumulate_by_key(np.stack([is_positive, np.ones(len(groups))]), groups, len(sizes))

        def accumulate_rows(increments: np.ndarray) -> np.ndarray:
            return np.append(0, increments.cumsum())[self._row_counts]

        positives, xx = accumulate_rows(is_positive), accumulate_rows(is_positive * (2 * x - 1))
        if metric == "recall":
            return Proportion.from_sums(
                positives,
                np.full(len(xx), sizes.sum()),
                xx,
                accumulate_rows(is_positive * sizes[groups]),
                sizes @ sizes,
            )
        xn = accumulate_rows(x + is_positive * (n - 1))
        return Proportion.from_sums(positives, self._row_counts, xx, xn, accumulate_rows(2 * n - 1))

    def find_certified_range(
        self, constraints: Sequence[Constraint], get_significance: Callable[[str], float]
    ) -> np.ndarray:
        """Return the consecutive indices of `shifts` that pass every test; if there are none, the closest ones."""
        passes_by_constraint = {}
        for constraint in constraints:
            certify = certify_recall if constraint.metric == "recall" else certify_precision
            proportion = self.measure_metric(constraint.metric)
            passes_by_constraint[constraint] = certify(
                proportion, constraint.target, get_significance(constraint.metric)
            )
        is_certified = np.all(list(passes_by_constraint.values()), axis=0)
        if is_certified.any():
            return _find_longest_run(is_certified)
        margins = [
            self._compute_margins(constraint, passes, get_significance(constraint.metric))
            for constraint, passes in passes_by_constraint.items()
        ]
        margin = np.min(margins, axis=0)
        return _find_longest_run(margin == margin.max())

    def _compute_margins(self, constraint: Constraint, passes: np.ndarray, significance: float) -> np.ndarray:
        """Return per shift how far the bound is above the target, or minus infinity if it must not be selected."""
        proportion = self.measure_metric(constraint.metric)
        bounds = proportion.approximate_lower_bound(significance)
        if constraint.metric == "recall":  # a lower threshold is never further from the target
            bounds = np.maximum.accumulate(bounds) + _TOLERANCE * proportion.value
        # The bound of the selected shift is reported, so it must not reach a target that is not certified.
        is_selectable = passes | ~proportion.exceeds_target(constraint.target, significance)
        return np.where(is_selectable, bounds - constraint.target, -np.inf)

    def select_shifts(self, indices: np.ndarray, maximized_metric: str | None) -> np.ndarray:
        """Return the lowest shift of `indices`, the selected one and the highest.

        The selected one is best for the metric or, without a metric, nearest to 0.
        """
        low = -_MAX_SHIFT if indices[-1] == len(self.shifts) - 1 else self.shifts[indices[-1]]
        high = self.shifts[indices[0]]
        if maximized_metric and (values := self.measure_metric(maximized_metric).value[indices]).any():
            best = self.shifts[indices[values == values.max()]]
            # Boxes that add no recall are false positives, but boxes that cost no precision are worth keeping.
            selected = best[0] if maximized_metric == "recall" else best[np.abs(best).argmin()]
            return np.array([low, selected, high])
        return np.array([low, np.clip(_TOLERANCE, low, high), high])

    def measure_metric_at(self, metric: str, shift: float) -> Proportion:
        return self.measure_metric(metric).select_entry((-self.shifts - 2 * _TOLERANCE).searchsorted(-shift) - 1)


@dataclass(frozen=True)
class ConstrainedSolver:
    """Solves thresholds under `constraints`.

    Attributes:
        is_untuned: By class id, whether constraints on all classes move its threshold only if they must.
        maximized_metric: `precision` or `recall`, to take the best certified thresholds instead of the nearest.
    """

    constraints: ConstraintSet
    is_untuned: np.ndarray
    maximized_metric: str | None = None

    def solve_thresholds(
        self, thresholds: np.ndarray, matches: Matches, resamples: ResamplingWeights
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return for each resample, whose weights are 0 or 1, its class table and its largest shortfall of a bound."""
        tables, shortfalls = [], []
        for table, weights in zip(thresholds, resamples.weights, strict=True):
            arguments = table, matches.take(weights[matches.images] > 0), weights, resamples
            table, shortfall = self._solve_resample(*arguments, self.is_untuned)
            if shortfall and self.is_untuned.any():
                alternative = self._solve_resample(*arguments, np.zeros_like(self.is_untuned))
                table, shortfall = (table, shortfall) if alternative[1] else alternative
            tables.append(table)
            shortfalls.append(shortfall)
        return np.array(tables), np.array(shortfalls)

    def _solve_resample(
        self,
        table: np.ndarray,
        matches: Matches,
        weights: np.ndarray,
        resamples: ResamplingWeights,
        is_fixed: np.ndarray,
    ) -> tuple[np.ndarray, float]:
        by_class: dict[int | None, list[Constraint]] = {}
        for constraint in self.constraints.items:
            by_class.setdefault(constraint.class_id, []).append(constraint)
        # A row is reported if the index of its class's threshold is below its own.
        indices = np.rint(table * 10**THRESHOLD_DECIMALS).astype(np.int64)
        row_indices, classes = _FLOAT32_THRESHOLDS.searchsorted(matches.scores.clip(max=1)), matches.classes
        is_fixed = np.append(is_fixed, False)
        lowest, highest = np.where(is_fixed, indices, _MIN_INDEX), np.where(is_fixed, indices, len(_THRESHOLDS) - 1)
        is_positive = matches.is_true_positive

        def create_sweep(rows: np.ndarray, keys: np.ndarray, object_images: np.ndarray) -> _Sweep:
            object_counts = np.bincount(object_images, minlength=len(weights)) * weights
            return _Sweep(
                keys.round(_SHIFT_DECIMALS), matches.images[rows], is_positive[rows], object_counts, resamples.groups,
                self.constraints.level == "image",
            )  # fmt: skip

        def select_shifts(sweep: _Sweep, constraints: Sequence[Constraint]) -> np.ndarray:
            certified = sweep.find_certified_range(constraints, self.constraints.get_significance)
            is_trade_off = any(constraint.metric != self.maximized_metric for constraint in constraints)
            return sweep.select_shifts(certified, self.maximized_metric if is_trade_off else None)

        sweeps, offsets = {}, _LOGITS[indices]
        for class_id in by_class.keys() - {None}:
            rows = (classes == class_id).nonzero()[0]
            object_images = resamples.ground_truth_images[resamples.ground_truth_classes == class_id]
            sweeps[class_id] = sweep = create_sweep(rows, _LOGITS[row_indices[rows]] - offsets[class_id], object_images)
            if len(object_images):  # else nothing is known of the class, and its threshold stays
                shifts = select_shifts(sweep, by_class[class_id])
                lowest[class_id], indices[class_id], highest[class_id] = _find_indices(offsets[class_id] + shifts)

        shifts_by_class: dict[int | None, float] = {}
        if None in by_class:
            rows, logits = (row_indices > lowest[classes]).nonzero()[0], _LOGITS[indices]
            keys = np.where(row_indices > highest[classes], np.inf, _LOGITS[row_indices] - logits[classes])
            sweeps[None] = create_sweep(rows, keys[rows], resamples.ground_truth_images)
            shifts_by_class[None] = select_shifts(sweeps[None], by_class[None])[1]
            indices = _find_indices(logits + shifts_by_class[None]).clip(lowest, highest)
        shortfall = 0.0
        for class_id, constraints in by_class.items():
            shift = shifts_by_class.get(class_id, (_LOGITS[indices] - offsets)[class_id or 0] + _TOLERANCE)
            for constraint in constraints:
                significance = self.constraints.get_significance(constraint.metric)
                bound = sweeps[class_id].measure_metric_at(constraint.metric, shift).compute_lower_bound(significance)
                shortfall = max(shortfall, constraint.target - float(bound))
        return _THRESHOLDS[indices], shortfall
