"""The conclusion of a study. The verdict, its wording and the exit status are all derived here, from all evidence."""

from collections.abc import Sequence
from dataclasses import dataclass

from yolo_postopt.evaluation.resampling import Estimate
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.objectives.names import describe_objective, format_objective
from yolo_postopt.objectives.outcome import Outcome
from yolo_postopt.report.guarantee import describe_measurements, explain_unmet, format_constraint_name, format_guarantee
from yolo_postopt.study.holdout import HoldoutEvidence
from yolo_postopt.study.results import ConstraintResult, Verdict

_KEEP_BASELINE, _CHECK_FIRST = "Keep stock NMS", "Check the recipe on other images before you use it"


@dataclass(frozen=True)
class ConstraintEvidence:
    """The constraints on the tuning images, with thresholds that are solved for them."""

    baseline: Sequence[ConstraintResult]
    tuned: Sequence[ConstraintResult]
    match_iou: float
    scope: str = ""


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """All that the verdict depends on.

    Attributes:
        baseline_value: The objective that `gain` is relative to. A positive `gain` is better, whatever `sign`.
        expected: The tuned recipe's objective on new images.
        pretrained_credit: As in `TrialSelector`; 0 for a recipe without a pretrained step.
    """

    objective: str
    sign: int
    baseline_value: float
    gain: Estimate
    expected: Estimate
    image_count: int
    group_count: int
    training_image_count: int
    constraints: ConstraintEvidence | None = None
    holdout: HoldoutEvidence | None = None
    is_holdout_interrupted: bool = False
    background_image_count: int = 0
    is_image_level: bool = False
    pretrained_credit: float = 0.0

    @property
    def is_training_set(self) -> bool:
        return self.training_image_count > STATISTICS.max_training_fraction * self.image_count


@dataclass(frozen=True)
class Conclusion:
    """`keeps_baseline` is whether the baseline is saved in place of the tuned recipe. `guarantee` is part of `text`."""

    verdict: Verdict
    heading: str
    text: str
    keeps_baseline: bool = False
    guarantee: str | None = None
    outcome: Outcome = Outcome.MET


def create_conclusion(evidence: Evidence) -> Conclusion:
    conclusion, constraints = _compare_with_baseline(evidence), evidence.constraints
    if constraints is None:
        return conclusion
    baseline_shortfall, tuned_shortfall = (
        max(item.target - item.bound for item in results) for results in (constraints.baseline, constraints.tuned)
    )
    noun = "constraint" if len(constraints.tuned) == 1 else "constraints"
    if min(baseline_shortfall, tuned_shortfall) > 0:
        keeps_baseline = baseline_shortfall <= tuned_shortfall
        closest = constraints.baseline if keeps_baseline else constraints.tuned
        text = (
            f"No recipe meets the {noun} with 90% confidence. The saved recipe comes closest, and runs in val, "
            f"check and compare only. {explain_unmet(closest)}"
        )
        outcome = Outcome.combine(item.outcome for item in closest)
        return Conclusion("infeasible", _name_unmet(closest), text, keeps_baseline, outcome=outcome)
    if tuned_shortfall > 0:
        text = f"No tuned recipe meets the {noun}, so the recipe is stock NMS with thresholds that do."
        conclusion = Conclusion("none", _KEEP_BASELINE, text, True)
    elif baseline_shortfall > 0 and conclusion.keeps_baseline:
        text = (
            f"Only the recipe meets the {noun}; stock NMS does not at any threshold. The cost: on new images, "
            f"{_describe_expectation(evidence)}.{_describe_holdout(evidence)}"
        )
        conclusion = Conclusion("uncertain", f"Only the tuned recipe meets the {noun}", text)
    remark = ""
    if holdout := evidence.holdout:
        measured = holdout.baseline_constraints if conclusion.keeps_baseline else holdout.tuned_constraints
        if broken := [item for item in measured if item.outcome is Outcome.NOT_MET]:
            text = (
                f"On the holdout, {describe_measurements(broken)}. Do not deploy the recipe: the tuning split does "
                "not represent those images."
            )
            return Conclusion(
                "infeasible", _name_unmet(broken), text, conclusion.keeps_baseline, outcome=Outcome.NOT_MET
            )
        remark = f" On the holdout, {describe_measurements(measured)}."
    outcome = Outcome.MET
    if limitation := explain_missing_estimate(evidence):
        outcome = Outcome.UNDECIDED
        guarantee = f"It meets the {noun} on these images only, which guarantees nothing."
        guarantee += "" if limitation in conclusion.text else f" {limitation}"
    else:
        background_fraction = evidence.background_image_count / evidence.image_count
        guarantee = format_guarantee(
            constraints.tuned, evidence.image_count, background_fraction, constraints.match_iou, constraints.scope
        )
    text = f"{conclusion.text} {guarantee}{remark}"
    heading = "Use stock NMS with the saved thresholds" if conclusion.keeps_baseline else conclusion.heading
    return Conclusion(
        conclusion.verdict, heading, text, conclusion.keeps_baseline, None if limitation else guarantee, outcome
    )


def _name_unmet(constraints: Sequence[ConstraintResult]) -> str:
    first = next(item for item in constraints if not item.is_met)
    return f"Do not deploy: {first.target:g} is not guaranteed for {format_constraint_name(first)}"


def _compare_with_baseline(evidence: Evidence) -> Conclusion:
    gain, holdout, limitation = evidence.gain, evidence.holdout, explain_missing_estimate(evidence)
    expectation = _describe_expectation(evidence)
    on_holdout = _describe_holdout(evidence)
    if gain.value + evidence.pretrained_credit <= 0 or gain.high <= 0:
        reason = limitation or f"With the best tuned recipe, on new images {expectation}."
        start = "Other steps do not help here." if evidence.constraints else "Tuning does not help here."
        end = "stock NMS with solved thresholds" if evidence.constraints else "stock NMS"
        return Conclusion("none", _KEEP_BASELINE, f"{start} {reason} The recipe is {end}.", True)
    if holdout and holdout.gain["objective"].high < 0:
        text = (
            f"The holdout contradicts the tuning split, and the tuned recipe is rejected.{on_holdout} The recipe is "
            "stock NMS. Tune on images that represent both splits."
        )
        return Conclusion("none", _KEEP_BASELINE, text, True)
    if limitation:
        return Conclusion("uncertain", _CHECK_FIRST, limitation + on_holdout)
    if evidence.is_holdout_interrupted:
        return Conclusion("uncertain", _CHECK_FIRST, f"The holdout was interrupted. On new images, {expectation}.")
    if holdout and holdout.harmed_classes:
        losses = ", ".join(f"{name} ({-100 * loss:+.1f})" for name, loss in holdout.harmed_classes.items())
        text = (
            f"On the holdout the recipe lowers the F1 of {losses} beyond noise. Before you use it, add images like "
            f"the holdout's to the tuning split and tune again.{on_holdout}"
        )
        return Conclusion("uncertain", _CHECK_FIRST, text)
    if holdout and holdout.gain["objective"].high < gain.low:
        text = (
            f"The holdout contradicts the estimate from the tuning split, which is that {expectation}.{on_holdout} "
            "Expect no more than that, and tune on images that represent both splits."
        )
        return Conclusion("uncertain", _CHECK_FIRST, text)
    if gain.low > 0:
        text = f"The recipe beats stock NMS. On new images, {expectation}.{on_holdout}"
        return Conclusion("gain", "Use the tuned recipe", text)
    if gain.value <= 0:
        text = (
            f"{evidence.group_count} independent images are too few to tell the recipe from stock NMS. It is saved "
            f"because its pretrained refiner gains on most data. By these images alone, {expectation}.{on_holdout}"
        )
        return Conclusion("uncertain", _CHECK_FIRST, text)
    text = (
        f"The recipe is probably better than stock NMS, but {evidence.group_count} independent images are too few to "
        f"be sure. On new images, {expectation}.{on_holdout}"
    )
    return Conclusion("uncertain", "The recipe is probably better", text)


def explain_missing_estimate(evidence: Evidence) -> str:
    """Return why cross-validation says nothing about unseen images; empty if it does."""
    if evidence.is_training_set:
        return (
            f"No gain on unseen images can be estimated: {evidence.training_image_count} of the {evidence.image_count} "
            "images are in the training set. Tune on images that the model was not trained on."
        )
    if evidence.group_count < STATISTICS.fold_count:
        return (
            f"No gain on unseen images can be estimated: the {evidence.image_count} images form {evidence.group_count} "
            f"group(s) of related images, and cross-validation needs {STATISTICS.fold_count}. Add other scenes, or "
            "pass groups=False if the images are independent."
        )
    return ""


def _describe_change(evidence: Evidence, start: float, end: float, qualifier: str = "") -> str:
    """Such as `cost per image falls from 1.96 to 1.5`."""
    quantity = describe_objective(evidence.objective, evidence.is_image_level)
    start_text, end_text = (format_objective(evidence.objective, value) for value in (start, end))
    if end_text == start_text:
        return f"{quantity} stays at {qualifier}{end_text}"
    return f"{quantity} {'rises' if end > start else 'falls'} from {start_text} to {qualifier}{end_text}"


def _describe_gain(evidence: Evidence, gain: Estimate) -> str:
    value, low, high = (format_objective(evidence.objective, item, "+") for item in (gain.value, gain.low, gain.high))
    return f"a gain of {value} ({low} to {high})"


def _describe_expectation(evidence: Evidence) -> str:
    expected = evidence.expected
    change = _describe_change(evidence, evidence.baseline_value, expected.value, "about ")
    low, high = (format_objective(evidence.objective, value) for value in (expected.low, expected.high))
    return f"{change} (90% interval {low} to {high}), {_describe_gain(evidence, evidence.gain)}"


def _describe_holdout(evidence: Evidence) -> str:
    if (holdout := evidence.holdout) is None:
        return ""
    gain = holdout.gain["objective"]
    change = _describe_change(evidence, holdout.baseline_value, holdout.baseline_value + evidence.sign * gain.value)
    return f" On the holdout, {change}, {_describe_gain(evidence, gain)}."
