"""Formatting constraints as sentences."""

from collections.abc import Sequence

from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.objectives.outcome import Outcome
from yolo_postopt.objectives.results import ConstraintResult
from yolo_postopt.study.verdict import ConstraintEvidence, SampleEvidence

_MAX_LISTED_CONSTRAINTS = 6
_MAX_NAMED_CLASSES = 20
# By metric and level: for all classes together, and for one class.
_CLAIMS = {
    ("recall", "box"): ("{} of the objects are found", "{} of the '{}' objects are found"),
    ("precision", "box"): ("{} of the reported boxes are correct", "{} of the reported '{}' boxes are correct"),
    ("recall", "image"): ("{} of the images with an object get a box", "{} of the images with '{}' get such a box"),
    ("precision", "image"): (
        "{} of the images that get a box have an object",
        "{} of the images that get a '{}' box have such an object",
    ),
}
# By metric and level: what the images lack if the metric cannot be measured.
_REQUIRED_UNITS = {
    ("recall", "box"): "label",
    ("recall", "image"): "label",
    ("precision", "box"): "box",
    ("precision", "image"): "box or no background image",
}


def _join_phrases(phrases: Sequence[str], separator: str) -> str:
    omitted_count = len(phrases) - _MAX_LISTED_CONSTRAINTS
    remainder = [f"{omitted_count} more under 'constraints' in the results"] if omitted_count > 0 else []
    return separator.join([*phrases[:_MAX_LISTED_CONSTRAINTS], *remainder])


def format_constraint_name(constraint: ConstraintResult) -> str:
    """Return a name such as `the image recall of 'dent'`."""
    metric = f"image {constraint.metric}" if constraint.level == "image" else constraint.metric
    return metric if constraint.class_name is None else f"the {metric} of '{constraint.class_name}'"


def format_guarantee(constraints: ConstraintEvidence, sample: SampleEvidence) -> str:
    """Return one sentence with all claims and their conditions."""
    claims = " and ".join(_list_claims(constraints.tuned))
    conditions = _describe_conditions(constraints, sample)
    return f"With {STATISTICS.confidence_level:.0%} confidence, {claims}, {conditions}."


def _list_claims(constraints: Sequence[ConstraintResult]) -> list[str]:
    """Return one clause per metric and target, with the classes that it applies to."""
    class_names_by_claim: dict[tuple[str, float], list[str | None]] = {}
    for item in constraints:
        class_names_by_claim.setdefault((item.metric, item.target), []).append(item.class_name)
    claims = []
    for (metric, target), class_names in class_names_by_claim.items():
        pooled_template, class_template = _CLAIMS[metric, constraints[0].level]
        percentage = f"{target * 100:g}%"
        if len(class_names) > 1:
            listed_names = _format_class_names(list(map(str, class_names)))
            claim = f"{pooled_template.format(percentage)} for each of {listed_names}"
        elif class_names[0] is None:
            claim = pooled_template.format(percentage)
        else:
            claim = class_template.format(percentage, class_names[0])
        claims.append(f"at least {claim}")
    return claims


def _describe_conditions(constraints: ConstraintEvidence, sample: SampleEvidence) -> str:
    text = f"in a new batch of {sample.image_count:,} or more images that are drawn like the tuning images"
    if any(item.metric == "precision" for item in constraints.tuned):
        text += f" (of which {sample.background_fraction:.0%} are background images; more of those lower precision)"
    text += ", with these weights and this recipe"
    if constraints.is_single_class:
        text += ", with all classes merged"
    if constraints.counted_class_names is not None:
        text += f", counting only {_format_class_names(constraints.counted_class_names)}"
    if constraints.tuned[0].level == "box":
        text += f", where a detection must overlap its object by {constraints.match_iou:g}"
    return text


def _format_class_names(names: Sequence[str]) -> str:
    if len(names) > _MAX_NAMED_CLASSES:
        return f"{len(names)} classes"
    return ", ".join(f"'{name}'" for name in names)


def explain_unmet(constraints: Sequence[ConstraintResult]) -> str:
    """Return a sentence per constraint that is not certified, with what would help."""
    sentences = []
    for item in constraints:
        if item.is_met:
            continue
        start = f"To guarantee {item.target:g} for {format_constraint_name(item)}"
        if item.value is None:
            sentences.append(f"{start}, there is no {_REQUIRED_UNITS[item.metric, item.level]} to measure it on.")
            continue
        measured = f"It measures {item.value:.3f}, with a bound of {item.bound:.3f}."
        if item.missing_image_count:
            advice = (
                f"the labels are too few; about {item.missing_label_count:,} more are needed, which is about "
                f"{item.missing_image_count:,} more images like these"
            )
        else:
            advice = f"more labels will hardly help: improve the model, or lower min_{item.metric}="
        sentences.append(f"{start}, {advice}. {measured}")
    return _join_phrases(sentences, " ")


def explain_undecided(constraint: ConstraintResult) -> str:
    """Return the sentences for a constraint that new images neither prove nor refute."""
    text = f"These images cannot decide a constraint: {describe_measurements([constraint])}."
    if constraint.missing_image_count:
        text += f" About {constraint.missing_image_count:,} more images like these would prove it."
    return text


def describe_measurements(constraints: Sequence[ConstraintResult]) -> str:
    """Return the values on images that test a finished recipe, each with its relation to the target."""
    phrases = []
    for item in constraints:
        if item.value is None:
            unit = _REQUIRED_UNITS[item.metric, item.level]
            phrases.append(f"{format_constraint_name(item)} cannot be measured, as there is no {unit}")
            continue
        phrase = f"{format_constraint_name(item)} is {item.value:.3f}"
        if item.outcome is Outcome.NOT_MET:
            phrase += f", below the required {item.target:g} beyond noise"
        elif item.outcome is Outcome.UNDECIDED:
            relation = "reaches" if item.is_reached else "is below"
            phrase += f", which {relation} the required {item.target:g}, but within noise"
        phrases.append(phrase)
    return _join_phrases(phrases, "; ")
