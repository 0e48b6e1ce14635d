"""Recall and precision at every shift of the thresholds, and the shifts at which constraints are certified."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from yolo_postopt.evaluation.metrics.proportions import Proportion
from yolo_postopt.objectives.certification import certify_precision, certify_recall
from yolo_postopt.objectives.constraints import Constraint
from yolo_postopt.objectives.thresholds import accumulate_by_key, select_image_rows

_MAX_SHIFT = 50.0
_SHIFT_DECIMALS = 8
SHIFT_TOLERANCE = 10.0**-_SHIFT_DECIMALS


class ShiftRange(NamedTuple):
    """The lowest and the highest acceptable shift, and the one that is selected between them."""

    lowest: float
    selected: float
    highest: float


@dataclass(frozen=True, kw_only=True)
class ConstraintSweep:
    """Recall and precision as rows are reported in descending order of their keys.

    A row's key is the distance of its score from its threshold on the logit scale. A shift of the thresholds reports
    the rows whose keys are above it.

    Attributes:
        shifts: The descending shifts that give different outputs. The first reports as little as possible.
        row_counts: The number of rows that each shift reports.
        is_positive: By row, 1.0 for a true positive and 0.0 for a false one.
        row_groups: By row, the group of its image.
        group_object_counts: By group, the number of its objects.
    """

    shifts: np.ndarray
    row_counts: np.ndarray
    is_positive: np.ndarray
    row_groups: np.ndarray
    group_object_counts: np.ndarray

    @classmethod
    def from_rows(
        cls,
        *,
        keys: np.ndarray,
        images: np.ndarray,
        is_positive: np.ndarray,
        object_counts: np.ndarray,
        groups: np.ndarray,
        is_image_level: bool,
    ) -> Self:
        """Sort the rows of a sweep.

        Args:
            keys: By row, its key; infinity for a row that every shift reports.
            images: By row, the index of its image.
            is_positive: By row, whether it is a true positive.
            object_counts: By image, the number of its objects.
            groups: By image, its group.
            is_image_level: Whether only the top row of an image counts, as correct if the image has any object.
        """
        keys = keys.round(_SHIFT_DECIMALS)
        rows = np.argsort(-keys, kind="stable")
        if is_image_level:
            rows = rows[select_image_rows(images[rows])]
            object_counts = object_counts.clip(max=1)
            is_positive = object_counts[images] > 0
        sorted_keys = keys[rows]
        distinct_keys = np.unique(sorted_keys[sorted_keys < np.inf])[::-1]
        shifts = np.append(_MAX_SHIFT, distinct_keys - 2 * SHIFT_TOLERANCE)
        return cls(
            shifts=shifts,
            row_counts=(-sorted_keys).searchsorted(-shifts),
            is_positive=is_positive[rows].astype(np.float64),
            row_groups=groups[images[rows]],
            group_object_counts=np.bincount(groups, object_counts),
        )

    def measure_metric(self, metric: str) -> Proportion:
        """Return `recall` or `precision` at each of `shifts`."""
        return self._recall if metric == "recall" else self._precision

    def measure_metric_at(self, metric: str, shift: float) -> Proportion:
        """Return `recall` or `precision` at any `shift`."""
        index = (-self.shifts - 2 * SHIFT_TOLERANCE).searchsorted(-shift) - 1
        return self.measure_metric(metric).select_entry(index)

    def find_certified_range(
        self, constraints: Sequence[Constraint], get_significance: Callable[[str], float]
    ) -> np.ndarray:
        """Return the consecutive indices of `shifts` that pass every test; if there are none, the closest ones."""
        passes_by_constraint = {}
        for constraint in constraints:
            certify = certify_recall if constraint.metric == "recall" else certify_precision
            proportion = self.measure_metric(constraint.metric)
            significance = get_significance(constraint.metric)
            passes_by_constraint[constraint] = certify(proportion, constraint.target, significance)
        is_certified = np.all(list(passes_by_constraint.values()), axis=0)
        if is_certified.any():
            return _find_longest_run(is_certified)
        margins = [
            self._compute_margins(constraint, passes, get_significance(constraint.metric))
            for constraint, passes in passes_by_constraint.items()
        ]
        min_margins = np.min(margins, axis=0)
        return _find_longest_run(min_margins == min_margins.max())

    def select_shifts(self, indices: np.ndarray, maximized_metric: str | None) -> ShiftRange:
        """Return the range of the shifts at `indices`.

        The selected shift is the best for `maximized_metric` or, without a metric, the nearest to 0.
        """
        reports_all_rows = indices[-1] == len(self.shifts) - 1
        lowest = -_MAX_SHIFT if reports_all_rows else self.shifts[indices[-1]]
        highest = self.shifts[indices[0]]
        selected = np.clip(SHIFT_TOLERANCE, lowest, highest)
        if maximized_metric:
            values = self.measure_metric(maximized_metric).value[indices]
            if values.any():
                best = self.shifts[indices[values == values.max()]]
                # Boxes that add no recall are false positives, but boxes that cost no precision are worth keeping.
                selected = best[0] if maximized_metric == "recall" else best[np.abs(best).argmin()]
        return ShiftRange(lowest, selected, highest)

    def _compute_margins(self, constraint: Constraint, passes: np.ndarray, significance: float) -> np.ndarray:
        """Return per shift how far the bound is above the target, or minus infinity if it must not be selected."""
        proportion = self.measure_metric(constraint.metric)
        bounds = proportion.approximate_lower_bound(significance)
        if constraint.metric == "recall":  # a lower threshold is never further from the target
            bounds = np.maximum.accumulate(bounds) + SHIFT_TOLERANCE * proportion.value
        # The bound of the selected shift is reported, so it must not reach a target that is not certified.
        is_selectable = passes | ~proportion.exceeds_target(constraint.target, significance)
        return np.where(is_selectable, bounds - constraint.target, -np.inf)

    # A proportion needs sums over the groups of the products of their true positives `x` and their units `n`. Each row
    # adds an increment to those sums, such as 2x - 1 to the sum of x * x if it raises its group's count to x.

    @cached_property
    def _recall(self) -> Proportion:
        x = self._accumulate_in_group(self.is_positive)
        n = self.group_object_counts
        positives = self._accumulate_rows(self.is_positive)
        xx = self._accumulate_rows(self.is_positive * (2 * x - 1))
        xn = self._accumulate_rows(self.is_positive * n[self.row_groups])
        return Proportion.from_sums(positives, np.full(len(self.shifts), n.sum()), xx, xn, n @ n)

    @cached_property
    def _precision(self) -> Proportion:
        x = self._accumulate_in_group(self.is_positive)
        n = self._accumulate_in_group(np.ones(len(self.is_positive)))
        positives = self._accumulate_rows(self.is_positive)
        xx = self._accumulate_rows(self.is_positive * (2 * x - 1))
        xn = self._accumulate_rows(x + self.is_positive * (n - 1))
        nn = self._accumulate_rows(2 * n - 1)
        return Proportion.from_sums(positives, self.row_counts, xx, xn, nn)

    def _accumulate_in_group(self, values: np.ndarray) -> np.ndarray:
        """Return by row the sum of `values` over the rows of its group, up to and including itself."""
        return accumulate_by_key(np.stack([values]), self.row_groups, len(self.group_object_counts))[0]

    def _accumulate_rows(self, increments: np.ndarray) -> np.ndarray:
        """Return by shift the sum of `increments` over the rows that it reports."""
        return np.append(0, increments.cumsum())[self.row_counts]


def _find_longest_run(mask: np.ndarray) -> np.ndarray:
    """Return the longest range of consecutive indices at which `mask` is true."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    starts, stops = edges.reshape(-1, 2).T
    longest = (stops - starts).argmax()
    return np.arange(starts[longest], stops[longest])
