"""The verdict of a study, and the evidence that decides it. `report/verdict.py` puts both into sentences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from yolo_postopt.evaluation.resampling import Estimate
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.objectives.outcome import Outcome
from yolo_postopt.objectives.results import ConstraintResult
from yolo_postopt.study.results import Verdict


class Limitation(Enum):
    """Why cross-validation says nothing about unseen images."""

    TRAINING_IMAGES = auto()
    TOO_FEW_GROUPS = auto()


@dataclass(frozen=True, kw_only=True)
class SampleEvidence:
    """The composition of the tuning split.

    Attributes:
        group_count: The number of groups of related images.
        training_image_count: How many of the images the model was trained on, as far as that is known.
        background_image_count: How many of the images have no label.
    """

    image_count: int
    group_count: int
    training_image_count: int = 0
    background_image_count: int = 0

    @property
    def background_fraction(self) -> float:
        return self.background_image_count / self.image_count

    @property
    def limitation(self) -> Limitation | None:
        """Why the split permits no estimate for unseen images; None if it permits one."""
        if self.training_image_count > STATISTICS.max_training_fraction * self.image_count:
            return Limitation.TRAINING_IMAGES
        if self.group_count < STATISTICS.fold_count:
            return Limitation.TOO_FEW_GROUPS
        return None


@dataclass(frozen=True, kw_only=True)
class ObjectiveEvidence:
    """The objective, and what cross-validation estimates for it.

    Attributes:
        sign: 1 if a higher value is better, else -1.
        is_image_level: Whether it counts the decisions per image, and not boxes.
        baseline_value: The value that `gain` is relative to.
        gain: The tuned recipe's gain on new images. A positive gain is better, whatever `sign`.
        expected: The tuned recipe's value on new images.
        pretrained_credit: By how much the tuned recipe may measure worse than the baseline, and still be expected to
            gain. It is 0 for a recipe without a pretrained step.
    """

    name: str
    sign: int
    is_image_level: bool = False
    baseline_value: float
    gain: Estimate
    expected: Estimate
    pretrained_credit: float = 0.0


@dataclass(frozen=True, kw_only=True)
class ConstraintEvidence:
    """The constraints on the tuning images, with thresholds that are solved for them, and what they count.

    Attributes:
        match_iou: The overlap with a label that makes a box correct.
        is_single_class: Whether all classes are merged.
        counted_class_names: The classes that are counted; None for all.
    """

    baseline: Sequence[ConstraintResult]
    tuned: Sequence[ConstraintResult]
    match_iou: float
    is_single_class: bool = False
    counted_class_names: Sequence[str] | None = None

    def get_saved_results(self, keeps_baseline: bool) -> Sequence[ConstraintResult]:
        return self.baseline if keeps_baseline else self.tuned


@dataclass(frozen=True, kw_only=True)
class HoldoutEvidence:
    """A paired comparison of the tuned recipe with the baseline on the holdout.

    Attributes:
        gain: By metric, the recipe's gain over the baseline; positive is better.
        baseline_value: The baseline's objective.
        harmed_classes: By class name, the loss of F1 where it is both large and significant.
    """

    gain: Mapping[str, Estimate]
    baseline_value: float
    harmed_classes: Mapping[str, float]
    baseline_constraints: Sequence[ConstraintResult] = ()
    tuned_constraints: Sequence[ConstraintResult] = ()

    def get_saved_constraints(self, keeps_baseline: bool) -> Sequence[ConstraintResult]:
        return self.baseline_constraints if keeps_baseline else self.tuned_constraints

    def list_violations(self, keeps_baseline: bool) -> list[ConstraintResult]:
        """Return the constraints that the saved recipe misses beyond noise."""
        return [item for item in self.get_saved_constraints(keeps_baseline) if item.outcome is Outcome.NOT_MET]


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """All that the verdict depends on. `constraints` and `holdout` are None for a study that has none."""

    objective: ObjectiveEvidence
    sample: SampleEvidence
    constraints: ConstraintEvidence | None = None
    holdout: HoldoutEvidence | None = None
    is_holdout_interrupted: bool = False


class Reason(Enum):
    """The finding that decides the verdict."""

    SIGNIFICANT_GAIN = auto()
    PROBABLE_GAIN = auto()  # the estimate is positive, but its interval includes 0
    PRETRAINED_GAIN = auto()  # the estimate is positive only with `pretrained_credit`
    NO_GAIN = auto()
    NO_ESTIMATE = auto()  # the sample has a `Limitation`
    HOLDOUT_INTERRUPTED = auto()
    HOLDOUT_LOSS = auto()
    HOLDOUT_HARMED_CLASSES = auto()
    HOLDOUT_BELOW_ESTIMATE = auto()
    HOLDOUT_VIOLATION = auto()  # the saved recipe misses a constraint on the holdout
    NONE_FEASIBLE = auto()  # neither recipe meets the constraints on the tuning images
    ONLY_BASELINE_FEASIBLE = auto()
    ONLY_TUNED_FEASIBLE = auto()


@dataclass(frozen=True, kw_only=True)
class Decision:
    """What a study concludes from its evidence.

    Attributes:
        keeps_baseline: Whether the baseline is saved instead of the tuned recipe.
        outcome: Whether the saved recipe meets the constraints, which determines the exit status.
        has_guarantee: Whether there are constraints, and they are certified for new images.
    """

    verdict: Verdict
    reason: Reason
    keeps_baseline: bool = False
    outcome: Outcome = Outcome.MET
    has_guarantee: bool = False


def decide_verdict(evidence: Evidence) -> Decision:
    """Compare the tuned recipe with the baseline. Constraints take precedence over that comparison."""
    decision = _compare_with_baseline(evidence)
    if evidence.constraints is None:
        return decision
    decision = _apply_constraints(decision, evidence.constraints)
    if decision.verdict == "infeasible":
        return decision
    if evidence.holdout and evidence.holdout.list_violations(decision.keeps_baseline):
        return replace(decision, verdict="infeasible", reason=Reason.HOLDOUT_VIOLATION, outcome=Outcome.NOT_MET)
    if evidence.sample.limitation:
        return replace(decision, outcome=Outcome.UNDECIDED)
    return replace(decision, has_guarantee=True)


def _compare_with_baseline(evidence: Evidence) -> Decision:
    gain = evidence.objective.gain
    holdout = evidence.holdout
    if gain.value + evidence.objective.pretrained_credit <= 0 or gain.high <= 0:
        return Decision(verdict="none", reason=Reason.NO_GAIN, keeps_baseline=True)
    if holdout and holdout.gain["objective"].high < 0:
        return Decision(verdict="none", reason=Reason.HOLDOUT_LOSS, keeps_baseline=True)
    if evidence.sample.limitation:
        return Decision(verdict="uncertain", reason=Reason.NO_ESTIMATE)
    if evidence.is_holdout_interrupted:
        return Decision(verdict="uncertain", reason=Reason.HOLDOUT_INTERRUPTED)
    if holdout and holdout.harmed_classes:
        return Decision(verdict="uncertain", reason=Reason.HOLDOUT_HARMED_CLASSES)
    if holdout and holdout.gain["objective"].high < gain.low:
        return Decision(verdict="uncertain", reason=Reason.HOLDOUT_BELOW_ESTIMATE)
    if gain.low > 0:
        return Decision(verdict="gain", reason=Reason.SIGNIFICANT_GAIN)
    if gain.value <= 0:
        return Decision(verdict="uncertain", reason=Reason.PRETRAINED_GAIN)
    return Decision(verdict="uncertain", reason=Reason.PROBABLE_GAIN)


def _apply_constraints(decision: Decision, constraints: ConstraintEvidence) -> Decision:
    """Return `decision`, unless the constraints on the tuning images rule out the tuned recipe or the saved one."""
    baseline_shortfall = _compute_shortfall(constraints.baseline)
    tuned_shortfall = _compute_shortfall(constraints.tuned)
    if baseline_shortfall > 0 and tuned_shortfall > 0:
        keeps_baseline = baseline_shortfall <= tuned_shortfall
        return Decision(
            verdict="infeasible",
            reason=Reason.NONE_FEASIBLE,
            keeps_baseline=keeps_baseline,
            outcome=Outcome.combine(item.outcome for item in constraints.get_saved_results(keeps_baseline)),
        )
    if tuned_shortfall > 0:
        return Decision(verdict="none", reason=Reason.ONLY_BASELINE_FEASIBLE, keeps_baseline=True)
    if baseline_shortfall > 0 and decision.keeps_baseline:
        return Decision(verdict="uncertain", reason=Reason.ONLY_TUNED_FEASIBLE)
    return decision


def _compute_shortfall(results: Sequence[ConstraintResult]) -> float:
    """Return the largest distance of a lower bound below its target; 0 or less if all constraints are met."""
    return max(item.target - item.bound for item in results)
