"""Constraints on recall and precision, and the significance at which Learn then Test certifies them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from yolo_postopt.evaluation.matching import Matches
from yolo_postopt.evaluation.metrics.image_counts import ImageCounts
from yolo_postopt.evaluation.metrics.proportions import Proportion, get_batch_significance
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.objectives.config import ObjectiveConfig
from yolo_postopt.objectives.outcome import Outcome
from yolo_postopt.objectives.results import ConstraintResult
from yolo_postopt.recipe.origin import Level
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.utils.errors import PostoptError

CONSTRAINT_OPTIONS = ("min_recall", "min_precision")
_IMAGE_FACTORS = np.geomspace(1.02, 1_000, 350)


@dataclass(frozen=True)
class Constraint:
    """`metric`, which is `recall` or `precision`, must be at least `target`: for one class, or for all together."""

    metric: str
    target: float
    class_id: int | None = None

    def count_labels(self, resamples: ResamplingWeights) -> float:
        counts = resamples.ground_truth_counts[0]
        return float(counts.sum() if self.class_id is None else counts[self.class_id])


@dataclass(frozen=True)
class ConstraintSet:
    """Constraints that must hold together. An empty set is falsy.

    Attributes:
        hypothesis_count: The recipe gets the error budget divided by this, to account for the search.
    """

    items: tuple[Constraint, ...] = ()
    level: Level = "box"
    hypothesis_count: int = 1

    def __len__(self) -> int:
        return len(self.items)

    @classmethod
    def from_config(cls, config: ObjectiveConfig, names: Sequence[str], labeled_ids: Sequence[int]) -> Self:
        """Return the constraints of `config`. The key `default` stands for each other class of `labeled_ids`."""
        constraints = []
        class_map = ClassMap(names)
        for metric, value in (("recall", config.min_recall), ("precision", config.min_precision)):
            if isinstance(value, Mapping):
                explicit_targets = {class_map.get_id(key): target for key, target in value.items() if key != "default"}
                if len(explicit_targets) < len(value.keys() - {"default"}):
                    raise PostoptError(f"min_{metric}= has a class twice, by name and by id")
                default_targets = dict.fromkeys(labeled_ids, value["default"]) if "default" in value else {}
                targets = default_targets | explicit_targets
                constraints += [Constraint(metric, target, class_id) for class_id, target in sorted(targets.items())]
            elif value is not None:
                constraints.append(Constraint(metric, value))
        return cls(tuple(constraints), config.level or "box")

    @property
    def significance(self) -> float:
        """The level of each test: Bonferroni's share of the error budget, or less if a finite batch needs that."""
        share = (1 - STATISTICS.confidence_level) / (self.hypothesis_count * len(self))
        return min(share, get_batch_significance(STATISTICS.batch_failure_rate / len(self)))

    def get_significance(self, metric: str) -> float:
        """Return `significance` for a recall, and less for a precision, whose design effect is harder to estimate."""
        return self.significance * (STATISTICS.precision_significance_ratio if metric == "precision" else 1)

    def replace_hypothesis_count(self, hypothesis_count: int) -> Self:
        return replace(self, hypothesis_count=hypothesis_count)

    def to_options(self, names: Sequence[str]) -> dict[str, Any]:
        """Return `min_recall` and `min_precision` where they are per class, with `default` resolved."""
        options: dict[str, Any] = {}
        class_map = ClassMap(names)
        for item in self.items:
            if item.class_id is not None:
                options.setdefault(f"min_{item.metric}", {})[class_map.get_key(item.class_id)] = item.target
        return options

    def certify_on_tuning_images(
        self, matches: Matches, resamples: ResamplingWeights, names: Sequence[str]
    ) -> list[ConstraintResult]:
        """Return the outcomes of thresholded `matches` whose thresholds were solved for these constraints.

        Such a value is optimistic, so one below its target is not met, whatever the noise.
        """
        results = []
        for constraint, proportion in self._measure_metrics(matches, resamples):
            significance = self.get_significance(constraint.metric)
            is_refuted = bool(proportion.sample_size and proportion.value < constraint.target)
            result = self._create_result(
                constraint,
                proportion,
                significance=significance,
                resamples=resamples,
                names=names,
                is_refuted=is_refuted,
            )
            results.append(result)
        return results

    def test_on_new_images(
        self, matches: Matches, resamples: ResamplingWeights, names: Sequence[str]
    ) -> list[ConstraintResult]:
        """Return the outcomes of a finished recipe's thresholded `matches`.

        A constraint is not met if its upper bound is below the target, or if labeled objects get no box at all.
        """
        significance = STATISTICS.check_constraint_rate / max(len(self), 1)
        results = []
        for constraint, proportion in self._measure_metrics(matches, resamples):
            has_box = len(matches) > 0 if constraint.class_id is None else constraint.class_id in matches.classes
            lacks_detections = constraint.metric == "precision" and not has_box and constraint.count_labels(resamples)
            upper_bound = 0.0 if lacks_detections else float(proportion.compute_upper_bound(significance))
            result = self._create_result(
                constraint,
                proportion,
                significance=significance,
                resamples=resamples,
                names=names,
                is_refuted=upper_bound < constraint.target,
                upper_bound=upper_bound,
            )
            results.append(result)
        return results

    def _measure_metrics(self, matches: Matches, resamples: ResamplingWeights) -> list[tuple[Constraint, Proportion]]:
        """Return each constraint with its measured metric."""
        class_counts = ImageCounts.from_matches(matches, resamples)
        proportions = {}
        for metric, is_pooled in {(item.metric, item.class_id is None) for item in self.items}:
            counts = class_counts.pool_classes() if is_pooled else class_counts
            proportions[metric, is_pooled] = self._measure_proportion(metric, counts, resamples)
        return [
            (item, proportions[item.metric, item.class_id is None].select_entry(item.class_id or 0))
            for item in self.items
        ]

    def _measure_proportion(self, metric: str, counts: ImageCounts, resamples: ResamplingWeights) -> Proportion:
        if self.level == "box":
            return counts.measure_proportion(metric, resamples.groups)
        decisions = counts.to_decisions()
        proportion = decisions.measure_proportion(metric, resamples.groups)
        if metric == "precision":  # it is 1 by construction if every image has the class, which is no evidence
            has_negative_image = decisions.ground_truth.sum(axis=0) < resamples.image_count
            return proportion.scale_sample_size(has_negative_image)
        return proportion

    def _create_result(
        self,
        constraint: Constraint,
        proportion: Proportion,
        *,
        significance: float,
        resamples: ResamplingWeights,
        names: Sequence[str],
        is_refuted: bool,
        upper_bound: float | None = None,
    ) -> ConstraintResult:
        bound = float(proportion.compute_lower_bound(significance))
        if is_refuted:
            outcome = Outcome.NOT_MET
        elif bound >= constraint.target:
            outcome = Outcome.MET
        else:
            outcome = Outcome.UNDECIDED
        can_be_certified = bound < constraint.target < proportion.value
        growth = _estimate_required_growth(proportion, constraint.target, significance) if can_be_certified else None
        return ConstraintResult(
            metric=constraint.metric,
            class_name=None if constraint.class_id is None else names[constraint.class_id],
            level=self.level,
            target=constraint.target,
            bound=bound,
            upper_bound=upper_bound,
            outcome=outcome,
            value=float(proportion.value) if proportion.sample_size else None,
            missing_image_count=None if growth is None else _round_up(growth * resamples.image_count),
            missing_label_count=None if growth is None else _round_up(growth * constraint.count_labels(resamples)),
        )


def validate_constrained_classes(
    config: ObjectiveConfig, names: Sequence[str], classes: Sequence[int] | None, *, is_single_class: bool
) -> None:
    """Raise `PostoptError` for a constraint on a class that is not evaluated."""
    for name in CONSTRAINT_OPTIONS:
        if is_single_class and isinstance(getattr(config, name), Mapping):
            raise PostoptError(f"single_cls=True merges the classes, so {name}= must be one number")
    for item in ConstraintSet.from_config(config, names, ()).items:
        if item.class_id is not None and classes is not None and item.class_id not in classes:
            raise PostoptError(f"min_{item.metric}= has the class '{names[item.class_id]}', which classes= leaves out")


def _estimate_required_growth(proportion: Proportion, target: float, significance: float) -> float | None:
    """Return the fraction by which the sample must grow for its lower bound to reach `target`; None if it cannot."""
    bounds = proportion.scale_sample_size(_IMAGE_FACTORS).compute_lower_bound(significance)
    sufficient_factors = _IMAGE_FACTORS[bounds >= target]
    return sufficient_factors[0] - 1 if len(sufficient_factors) else None


def _round_up(count: float) -> int:
    """Round up to two significant digits."""
    unit = 10 ** max(int(np.log10(max(count, 1))) - 1, 0)
    return int(np.ceil(count / unit) * unit)
