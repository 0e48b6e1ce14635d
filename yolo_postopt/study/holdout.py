"""Comparing the finished recipe with the baseline on images that the search never read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.metrics.counts import ConfusionCounts
from yolo_postopt.evaluation.replay import Evaluation
from yolo_postopt.evaluation.resampling import Estimate, ResamplingWeights
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.objectives.definitions import Objective
from yolo_postopt.study.results import ConstraintResult
from yolo_postopt.study.selection import ESTIMATED_METRICS


@dataclass(frozen=True)
class HoldoutEvidence:
    """A paired comparison, by metric.

    Attributes:
        gain: The recipe's gain over the baseline; positive is better.
        baseline_value: The baseline's objective.
        harmed_classes: By class name, the loss of F1 where it is both large and significant.
    """

    gain: Mapping[str, Estimate]
    baseline_value: float
    harmed_classes: Mapping[str, float]
    baseline_constraints: Sequence[ConstraintResult] = ()
    tuned_constraints: Sequence[ConstraintResult] = ()


def compare_on_holdout(
    capture: Capture, baseline: Evaluation, tuned: Evaluation, objective: Objective, seed: int
) -> HoldoutEvidence:
    resamples = ResamplingWeights.from_bootstrap(capture, seed, includes_original=True)
    before, after = (objective.compute_metrics(evaluation, resamples) for evaluation in (baseline, tuned))
    gains = {name: after[name] - before[name] for name in ESTIMATED_METRICS}
    gains["objective"] *= objective.sign
    gain = {name: Estimate.from_bootstrap(values, capture.count_groups()) for name, values in gains.items()}
    f1_before, f1_after = (
        ConfusionCounts.from_matches(evaluation.thresholded_matches, resamples).compute_class_fbeta()
        for evaluation in (baseline, tuned)
    )
    losses = f1_before - f1_after
    is_harmed = losses[0] - STATISTICS.harm_deviations * losses[1:].std(axis=0) > STATISTICS.harmful_f1_loss
    # The objectives that do not limit redundancy give up F1 on purpose.
    is_harmed &= (resamples.effective_counts[0] >= STATISTICS.harm_min_count) & objective.limits_redundancy
    harmed_classes = {capture.names[class_id]: float(losses[0, class_id]) for class_id in is_harmed.nonzero()[0]}
    constraints = (
        objective.constraints.test_on_new_images(evaluation.thresholded_matches, resamples, capture.names)
        for evaluation in (baseline, tuned)
    )
    return HoldoutEvidence(gain, float(before["objective"][0]), harmed_classes, *constraints)
