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
from yolo_postopt.recipe.origin import Level
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.study.results import ConstraintResult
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
    """Constraints that must hold together. It is false if there are none.

    Attributes:
        hypothesis_count: The recipe gets the error budget divided by this, to account for the search.
    """

    items: tuple[Constraint, ...] = ()
    level: Level = "box"
    hypothesis_count: int = 1

    def __len__(self) -> int:
        return len(self.items)

    @classmethod
    def from_options(cls, options: ObjectiveConfig, names: Sequence[str], labeled_ids: Sequence[int]) -> Self:
        """The key `default` stands for each other class of `labeled_ids`."""
        constraints, class_map = [], ClassMap(names)
        for metric, value in (("recall", options.min_recall), ("precision", options.min_precision)):
            if isinstance(value, Mapping):
                targets = dict.fromkeys(labeled_ids, value["default"]) if "default" in value else {}
                explicit = {class_map.get_id(key): target for key, target in value.items() if key != "default"}
                if len(explicit) < len(value.keys() - {"default"}):
                    raise PostoptError(f"min_{metric}= has a class twice, by name and by id")
                targets |= explicit
                constraints += [Constraint(metric, target, class_id) for class_id, target in sorted(targets.items())]
            elif value is not None:
                constraints.append(Constraint(metric, value))
        return cls(tuple(constraints), options.level or "box")

    @property
    def significance(self) -> float:
        """That of each test: Bonferroni's share of the error budget, or less if a finite batch needs that."""
        share = (1 - STATISTICS.confidence_level) / (self.hypothesis_count * len(self))
        return min(share, get_batch_significance(STATISTICS.batch_failure_rate / len(self)))

    def get_significance(self, metric: str) -> float:
        """Return `significance` for a recall, and less for a precision, whose design effect is harder to estimate."""
        return self.significance * (STATISTICS.precision_significance_ratio if metric == "precision" else 1)

    def replace_hypothesis_count(self, hypothesis_count: int) -> Self:
        return replace(self, hypothesis_count=hypothesis_count)

    def to_options(self, names: Sequence[str]) -> dict[str, Any]:
        """Return `min_recall` and `min_precision` where they are per class, with `default` resolved."""
        options, get_key = dict[str, Any](), ClassMap(names).get_key
        for item in self.items:
            if item.class_id is not None:
                options.setdefault(f"min_{item.metric}", {})[get_key(item.class_id)] = item.target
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
            bound = float(proportion.compute_lower_bound(significance))
            is_refuted = bool(proportion.sample_size and proportion.value < constraint.target)
            result = self._create_result(constraint, names, proportion, bound, is_refuted=is_refuted)
            missing_counts = _estimate_missing_counts(constraint, proportion, bound, significance, resamples)
            results.append(result.model_copy(update=missing_counts))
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
            has_box = len(matches) if constraint.class_id is None else constraint.class_id in matches.classes
            lacks_detections = constraint.metric == "precision" and not has_box and constraint.count_labels(resamples)
            bound = float(proportion.compute_lower_bound(significance))
            upper_bound = 0.0 if lacks_detections else float(proportion.compute_upper_bound(significance))
            result = self._create_result(
                constraint, names, proportion, bound, is_refuted=upper_bound < constraint.target
            )
            missing_counts = _estimate_missing_counts(constraint, proportion, bound, significance, resamples)
            results.append(result.model_copy(update={"upper_bound": upper_bound, **missing_counts}))
        return results

    def _measure_metrics(self, matches: Matches, resamples: ResamplingWeights) -> list[tuple[Constraint, Proportion]]:
        counts, proportions = ImageCounts.from_matches(matches, resamples), {}
        for metric, is_pooled in {(item.metric, item.class_id is None) for item in self.items}:
            selected = counts.pool_classes() if is_pooled else counts
            selected = selected.to_decisions() if self.level == "image" else selected
            proportion = selected.measure_proportion(metric, resamples.groups)
            if (self.level, metric) == ("image", "precision"):  # it is 1 by construction if every image has the class
                proportion = proportion.scale_sample_size(selected.ground_truth.sum(axis=0) < resamples.image_count)
            proportions[metric, is_pooled] = proportion
        return [
            (item, proportions[item.metric, item.class_id is None].select_entry(item.class_id or 0))
            for item in self.items
        ]

    def _create_result(
        self, constraint: Constraint, names: Sequence[str], proportion: Proportion, bound: float, *, is_refuted: bool
    ) -> ConstraintResult:
        outcome = Outcome.MET if bound >= constraint.target else Outcome.UNDECIDED
        return ConstraintResult(
            metric=constraint.metric,
            class_name=None if constraint.class_id is None else names[constraint.class_id],
            level=self.level,
            target=constraint.target,
            bound=bound,
            outcome=Outcome.NOT_MET if is_refuted else outcome,
            value=float(proportion.value) if proportion.sample_size else None,
        )


def validate_constrained_classes(
    options: ObjectiveConfig, names: Sequence[str], classes: Sequence[int] | None, *, is_single_class: bool
) -> None:
    """Raise `PostoptError` for a constraint on a class that is not evaluated."""
    for name in CONSTRAINT_OPTIONS:
        if is_single_class and isinstance(getattr(options, name), Mapping):
            raise PostoptError(f"single_cls=True merges the classes, so {name}= must be one number")
    for item in ConstraintSet.from_options(options, names, ()).items:
        if item.class_id is not None and classes is not None and item.class_id not in classes:
            raise PostoptError(f"min_{item.metric}= has the class '{names[item.class_id]}', which classes= leaves out")


def _estimate_missing_counts(
    constraint: Constraint, proportion: Proportion, bound: float, significance: float, resamples: ResamplingWeights
) -> dict[str, int]:
    """Return `ConstraintResult`'s `missing_*` fields; none unless more images would lift `bound` to the target."""
    if not bound < constraint.target < proportion.value:
        return {}
    bounds = proportion.scale_sample_size(_IMAGE_FACTORS).compute_lower_bound(significance)
    sufficient_factors = _IMAGE_FACTORS[bounds >= constraint.target]
    if not len(sufficient_factors):
        return {}
    growth = sufficient_factors[0] - 1
    return {
        "missing_image_count": _round_up(growth * resamples.image_count),
        "missing_label_count": _round_up(growth * constraint.count_labels(resamples)),
    }


def _round_up(count: float) -> int:
    """Round up to two significant digits."""
    unit = 10 ** max(int(np.log10(max(count, 1))) - 1, 0)
    return int(np.ceil(count / unit) * unit)
