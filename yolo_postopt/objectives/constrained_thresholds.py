"""Moving an objective's thresholds until the constraints are certified.

A class's constraints restrict its threshold to a range. Those on all classes then shift all thresholds together on
the logit scale, each within its range.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logit

from yolo_postopt.evaluation.matching import Matches
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.objectives.constraint_sweep import SHIFT_TOLERANCE, ConstraintSweep, ShiftRange
from yolo_postopt.objectives.constraints import Constraint, ConstraintSet
from yolo_postopt.objectives.support import THRESHOLD_DECIMALS

# The thresholds that a recipe can store. Solving on them makes the tested boxes exactly those that it reports.
_THRESHOLDS = np.arange(10**THRESHOLD_DECIMALS + 1) / 10**THRESHOLD_DECIMALS
_FLOAT32_THRESHOLDS = _THRESHOLDS.astype(np.float32)
_LOGITS = logit(_THRESHOLDS).clip(-20, 20)
_MIN_INDEX = int(_THRESHOLDS.searchsorted(STATISTICS.min_threshold))
_MAX_INDEX = len(_THRESHOLDS) - 1


def _find_indices(logits: np.ndarray) -> np.ndarray:
    """Return the index of the highest threshold whose logit is at most `logits`."""
    return (_LOGITS.searchsorted(logits, "right") - 1).clip(_MIN_INDEX)


@dataclass(frozen=True, kw_only=True)
class _Resample:
    """The matches on the images of one resample.

    Attributes:
        score_indices: By row, the lowest index of `_THRESHOLDS` at which it is not reported.
        weights: By image, 1 if it is in this resample, else 0.
        resamples: All resamples, which have the ground truth and the groups.
    """

    matches: Matches
    score_indices: np.ndarray
    weights: np.ndarray
    resamples: ResamplingWeights
    is_image_level: bool

    def create_sweep(self, rows: np.ndarray, keys: np.ndarray, object_images: np.ndarray) -> ConstraintSweep:
        """Return the sweep of these `rows` of the matches. `object_images` has the image of each object to find."""
        return ConstraintSweep.from_rows(
            keys=keys,
            images=self.matches.images[rows],
            is_positive=self.matches.is_true_positive[rows],
            object_counts=np.bincount(object_images, minlength=len(self.weights)) * self.weights,
            groups=self.resamples.groups,
            is_image_level=self.is_image_level,
        )


@dataclass(kw_only=True)
class _ThresholdRanges:
    """Class tables of indices of `_THRESHOLDS`: the current thresholds, and the limits of their further moves."""

    lowest: np.ndarray
    current: np.ndarray
    highest: np.ndarray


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
        tables = []
        shortfalls = []
        for initial_table, weights in zip(thresholds, resamples.weights, strict=True):
            resample_matches = matches.take(weights[matches.images] > 0)
            resample = _Resample(
                matches=resample_matches,
                score_indices=_FLOAT32_THRESHOLDS.searchsorted(resample_matches.scores.clip(max=1)),
                weights=weights,
                resamples=resamples,
                is_image_level=self.constraints.level == "image",
            )
            table, shortfall = self._solve_resample(resample, initial_table, self.is_untuned)
            if shortfall and self.is_untuned.any():
                # Moving the untuned classes too is justified only if that meets the constraints.
                free_table, free_shortfall = self._solve_resample(
                    resample, initial_table, np.zeros_like(self.is_untuned)
                )
                if not free_shortfall:
                    table = free_table
                    shortfall = free_shortfall
            tables.append(table)
            shortfalls.append(shortfall)
        return np.array(tables), np.array(shortfalls)

    def _solve_resample(self, resample: _Resample, table: np.ndarray, is_fixed: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the class table that is solved from `table`, and its largest shortfall.

        `is_fixed` is by class id whether the constraints on all classes must not move its threshold.
        """
        initial_indices = np.rint(table * 10**THRESHOLD_DECIMALS).astype(np.int64)
        initial_logits = _LOGITS[initial_indices]
        is_entry_fixed = np.append(is_fixed, False)
        ranges = _ThresholdRanges(
            lowest=np.where(is_entry_fixed, initial_indices, _MIN_INDEX),
            current=initial_indices.copy(),
            highest=np.where(is_entry_fixed, initial_indices, _MAX_INDEX),
        )

        constrained_ids = {constraint.class_id for constraint in self.constraints.items}
        class_sweeps = {
            class_id: self._restrict_class(resample, ranges, class_id)
            for class_id in constrained_ids
            if class_id is not None
        }
        shortfall = self._shift_all_classes(resample, ranges) if None in constrained_ids else 0.0
        class_shifts = _LOGITS[ranges.current] - initial_logits + SHIFT_TOLERANCE
        for class_id, sweep in class_sweeps.items():
            class_shortfall = self._compute_shortfall(sweep, self._select_constraints(class_id), class_shifts[class_id])
            shortfall = max(shortfall, class_shortfall)
        return _THRESHOLDS[ranges.current], shortfall

    def _restrict_class(self, resample: _Resample, ranges: _ThresholdRanges, class_id: int) -> ConstraintSweep:
        """Set the class's entries of `ranges` to the thresholds that meet its own constraints. Return its sweep."""
        resamples = resample.resamples
        initial_logit = _LOGITS[ranges.current[class_id]]
        rows = np.flatnonzero(resample.matches.classes == class_id)
        object_images = resamples.ground_truth_images[resamples.ground_truth_classes == class_id]
        sweep = resample.create_sweep(rows, _LOGITS[resample.score_indices[rows]] - initial_logit, object_images)
        if len(object_images):  # else nothing is known of the class, and its threshold stays
            shifts = self._select_shifts(sweep, self._select_constraints(class_id))
            lowest, selected, highest = _find_indices(initial_logit + np.array(shifts))
            ranges.lowest[class_id] = lowest
            ranges.current[class_id] = selected
            ranges.highest[class_id] = highest
        return sweep

    def _shift_all_classes(self, resample: _Resample, ranges: _ThresholdRanges) -> float:
        """Shift `ranges.current` to meet the constraints on all classes together. Return their largest shortfall."""
        classes = resample.matches.classes
        score_indices = resample.score_indices
        logits = _LOGITS[ranges.current]
        is_always_reported = score_indices > ranges.highest[classes]
        keys = np.where(is_always_reported, np.inf, _LOGITS[score_indices] - logits[classes])
        reportable_rows = np.flatnonzero(score_indices > ranges.lowest[classes])
        sweep = resample.create_sweep(reportable_rows, keys[reportable_rows], resample.resamples.ground_truth_images)
        constraints = self._select_constraints(None)
        shift = self._select_shifts(sweep, constraints).selected
        ranges.current = _find_indices(logits + shift).clip(ranges.lowest, ranges.highest)
        return self._compute_shortfall(sweep, constraints, shift)

    def _select_constraints(self, class_id: int | None) -> list[Constraint]:
        return [constraint for constraint in self.constraints.items if constraint.class_id == class_id]

    def _select_shifts(self, sweep: ConstraintSweep, constraints: Sequence[Constraint]) -> ShiftRange:
        certified_indices = sweep.find_certified_range(constraints, self.constraints.get_significance)
        is_trade_off = any(constraint.metric != self.maximized_metric for constraint in constraints)
        return sweep.select_shifts(certified_indices, self.maximized_metric if is_trade_off else None)

    def _compute_shortfall(self, sweep: ConstraintSweep, constraints: Sequence[Constraint], shift: float) -> float:
        """Return how far the lower bound of any of `constraints` is below its target at `shift`; 0 if none is."""
        shortfall = 0.0
        for constraint in constraints:
            significance = self.constraints.get_significance(constraint.metric)
            bound = sweep.measure_metric_at(constraint.metric, shift).compute_lower_bound(significance)
            shortfall = max(shortfall, constraint.target - float(bound))
        return shortfall
