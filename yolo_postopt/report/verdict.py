"""The sentences of a study's conclusion."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from yolo_postopt.evaluation.resampling import Estimate
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.objectives.names import describe_objective, format_objective
from yolo_postopt.objectives.results import ConstraintResult
from yolo_postopt.report.guarantee import describe_measurements, explain_unmet, format_constraint_name, format_guarantee
from yolo_postopt.report.trade_offs import describe_trade_offs
from yolo_postopt.study.runner import StudyOutcome
from yolo_postopt.study.verdict import (
    ConstraintEvidence,
    Decision,
    Evidence,
    Limitation,
    ObjectiveEvidence,
    Reason,
    SampleEvidence,
)


@dataclass(frozen=True)
class VerdictText:
    """A decision in words. `guarantee` is the sentence of `text` that certifies the constraints, if there is one."""

    heading: str
    text: str
    guarantee: str | None = None


def add_conclusion_text(outcome: StudyOutcome) -> StudyOutcome:
    """Return `outcome` with the sentences of its verdict, guarantee and trade-offs in `results.conclusion`."""
    verdict_text = describe_decision(outcome.decision, outcome.evidence)
    trade_offs = describe_trade_offs(outcome)
    sentences = {
        "heading": verdict_text.heading,
        "text": f"{verdict_text.text} {trade_offs}".rstrip(),
        "guarantee": verdict_text.guarantee,
        "trade_offs": trade_offs,
    }
    conclusion = outcome.results.conclusion.model_copy(update=sentences)
    return replace(outcome, results=outcome.results.model_copy(update={"conclusion": conclusion}))


def describe_decision(decision: Decision, evidence: Evidence) -> VerdictText:
    """Return the advice that follows from `decision`, its reason, and what the constraints guarantee."""
    constraints = evidence.constraints
    if constraints and decision.reason is Reason.NONE_FEASIBLE:
        return _describe_unmet_constraints(constraints.get_saved_results(decision.keeps_baseline))
    if evidence.holdout and decision.reason is Reason.HOLDOUT_VIOLATION:
        return _describe_violations(evidence.holdout.list_violations(decision.keeps_baseline))

    heading = _format_heading(decision, constraints)
    text = _explain_reason(decision.reason, evidence)
    if constraints is None:
        return VerdictText(heading, text)
    guarantee = None
    if decision.has_guarantee:
        guarantee = format_guarantee(constraints, evidence.sample)
        text += f" {guarantee}"
    else:
        text += f" It meets the {_get_noun(constraints.tuned)} on these images only, which guarantees nothing."
        limitation = _explain_limitation(evidence.sample)
        if limitation not in text:
            text += f" {limitation}"
    if evidence.holdout:
        measurements = describe_measurements(evidence.holdout.get_saved_constraints(decision.keeps_baseline))
        text += f" On the holdout, {measurements}."
    return VerdictText(heading, text, guarantee)


def _get_noun(constraints: Sequence[ConstraintResult]) -> str:
    return "constraint" if len(constraints) == 1 else "constraints"


def _format_heading(decision: Decision, constraints: ConstraintEvidence | None) -> str:
    if decision.keeps_baseline:
        return "Use stock NMS with the saved thresholds" if constraints else "Keep stock NMS"
    if constraints and decision.reason is Reason.ONLY_TUNED_FEASIBLE:
        return f"Only the tuned recipe meets the {_get_noun(constraints.tuned)}"
    if decision.reason is Reason.SIGNIFICANT_GAIN:
        return "Use the tuned recipe"
    if decision.reason is Reason.PROBABLE_GAIN:
        return "The recipe is probably better"
    return "Check the recipe on other images before you use it"


def _format_unmet_heading(constraints: Sequence[ConstraintResult]) -> str:
    first = next(item for item in constraints if not item.is_met)
    return f"Do not deploy: {first.target:g} is not guaranteed for {format_constraint_name(first)}"


def _describe_unmet_constraints(constraints: Sequence[ConstraintResult]) -> VerdictText:
    text = (
        f"No recipe meets the {_get_noun(constraints)} with 90% confidence. The saved recipe comes closest, and runs "
        f"in val, check and compare only. {explain_unmet(constraints)}"
    )
    return VerdictText(_format_unmet_heading(constraints), text)


def _describe_violations(violations: Sequence[ConstraintResult]) -> VerdictText:
    text = (
        f"On the holdout, {describe_measurements(violations)}. Do not deploy the recipe: the tuning split does "
        "not represent those images."
    )
    return VerdictText(_format_unmet_heading(violations), text)


def _explain_reason(reason: Reason, evidence: Evidence) -> str:
    """Return the sentences for a verdict other than `infeasible`."""
    expectation = _describe_expectation(evidence.objective)
    on_holdout = _describe_holdout(evidence)
    group_count = evidence.sample.group_count
    match reason:
        case Reason.SIGNIFICANT_GAIN:
            return f"The recipe beats stock NMS. On new images, {expectation}.{on_holdout}"
        case Reason.PROBABLE_GAIN:
            return (
                f"The recipe is probably better than stock NMS, but {group_count} independent images are too few to "
                f"be sure. On new images, {expectation}.{on_holdout}"
            )
        case Reason.PRETRAINED_GAIN:
            return (
                f"{group_count} independent images are too few to tell the recipe from stock NMS. It is saved "
                f"because its pretrained refiner gains on most data. By these images alone, {expectation}.{on_holdout}"
            )
        case Reason.NO_GAIN:
            cause = _explain_limitation(evidence.sample) or f"With the best tuned recipe, on new images {expectation}."
            if evidence.constraints:
                return f"Other steps do not help here. {cause} The recipe is stock NMS with solved thresholds."
            return f"Tuning does not help here. {cause} The recipe is stock NMS."
        case Reason.NO_ESTIMATE:
            return _explain_limitation(evidence.sample) + on_holdout
        case Reason.HOLDOUT_INTERRUPTED:
            return f"The holdout was interrupted. On new images, {expectation}."
        case Reason.HOLDOUT_LOSS:
            return (
                f"The holdout contradicts the tuning split, and the tuned recipe is rejected.{on_holdout} The recipe "
                "is stock NMS. Tune on images that represent both splits."
            )
        case Reason.HOLDOUT_HARMED_CLASSES if evidence.holdout:
            harmed_classes = evidence.holdout.harmed_classes
            losses = ", ".join(f"{name} ({-100 * loss:+.1f})" for name, loss in harmed_classes.items())
            return (
                f"On the holdout the recipe lowers the F1 of {losses} beyond noise. Before you use it, add images like "
                f"the holdout's to the tuning split and tune again.{on_holdout}"
            )
        case Reason.HOLDOUT_BELOW_ESTIMATE:
            return (
                f"The holdout contradicts the estimate from the tuning split, which is that {expectation}.{on_holdout} "
                "Expect no more than that, and tune on images that represent both splits."
            )
        case Reason.ONLY_BASELINE_FEASIBLE if evidence.constraints:
            noun = _get_noun(evidence.constraints.tuned)
            return f"No tuned recipe meets the {noun}, so the recipe is stock NMS with thresholds that do."
        case Reason.ONLY_TUNED_FEASIBLE if evidence.constraints:
            noun = _get_noun(evidence.constraints.tuned)
            return (
                f"Only the recipe meets the {noun}; stock NMS does not at any threshold. The cost: on new images, "
                f"{expectation}.{on_holdout}"
            )
    raise ValueError(f"reason={reason} does not follow from this evidence")


def _explain_limitation(sample: SampleEvidence) -> str:
    """Return why cross-validation says nothing about unseen images; empty if it does."""
    if sample.limitation is Limitation.TRAINING_IMAGES:
        return (
            f"No gain on unseen images can be estimated: {sample.training_image_count} of the {sample.image_count} "
            "images are in the training set. Tune on images that the model was not trained on."
        )
    if sample.limitation is Limitation.TOO_FEW_GROUPS:
        return (
            f"No gain on unseen images can be estimated: the {sample.image_count} images form {sample.group_count} "
            f"group(s) of related images, and cross-validation needs {STATISTICS.fold_count}. Add other scenes, or "
            "pass groups=False if the images are independent."
        )
    return ""


def _describe_change(objective: ObjectiveEvidence, start: float, end: float, *, qualifier: str = "") -> str:
    """Return a clause such as `cost per image falls from 1.96 to 1.5`. `qualifier` precedes the value `end`."""
    quantity = describe_objective(objective.name, objective.is_image_level)
    start_text = format_objective(objective.name, start)
    end_text = format_objective(objective.name, end)
    if end_text == start_text:
        return f"{quantity} stays at {qualifier}{end_text}"
    verb = "rises" if end > start else "falls"
    return f"{quantity} {verb} from {start_text} to {qualifier}{end_text}"


def _describe_gain(objective_name: str, gain: Estimate) -> str:
    value, low, high = (format_objective(objective_name, item, "+") for item in (gain.value, gain.low, gain.high))
    return f"a gain of {value} ({low} to {high})"


def _describe_expectation(objective: ObjectiveEvidence) -> str:
    expected = objective.expected
    change = _describe_change(objective, objective.baseline_value, expected.value, qualifier="about ")
    low = format_objective(objective.name, expected.low)
    high = format_objective(objective.name, expected.high)
    return f"{change} (90% interval {low} to {high}), {_describe_gain(objective.name, objective.gain)}"


def _describe_holdout(evidence: Evidence) -> str:
    """Return a sentence that starts with a space; empty without a holdout."""
    holdout = evidence.holdout
    if holdout is None:
        return ""
    objective = evidence.objective
    gain = holdout.gain["objective"]
    change = _describe_change(objective, holdout.baseline_value, holdout.baseline_value + objective.sign * gain.value)
    return f" On the holdout, {change}, {_describe_gain(objective.name, gain)}."
