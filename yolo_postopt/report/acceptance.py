"""The result of `check` with labels, as text and as the content of `check.json`."""

from typing import Any

from yolo_postopt.checks import findings
from yolo_postopt.checks.results import AcceptanceResult
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.objectives.names import describe_objective, format_objective
from yolo_postopt.objectives.results import ConstraintResult
from yolo_postopt.report.console import (
    create_constraint_table,
    format_metric,
    format_table,
    list_metric_titles,
    select_listed_classes,
)
from yolo_postopt.report.guarantee import describe_measurements, explain_undecided, format_constraint_name


def serialize_acceptance(result: AcceptanceResult) -> dict[str, Any]:
    """Return `result` as JSON values, with each finding as text."""
    return result.to_dict_with_findings(_format_finding)


def format_acceptance(result: AcceptanceResult) -> str:
    """Return the tables of metrics, constraints and classes, and the notes. The command adds the outcome."""
    tables = [_create_metric_table(result), create_constraint_table(result.constraints), _create_class_table(result)]
    sections = [format_table(table) for table in tables if table]
    return "\n\n".join([*sections, *map(_format_finding, result.notes)])


def _create_metric_table(result: AcceptanceResult) -> list[list[str]]:
    baseline_title = "stock, constrained" if result.is_baseline_constrained else "stock"
    rows = [["", baseline_title, "recorded", "recipe"]]
    for key, title in list_metric_titles(result.objective, result.level, result.background_image_count).items():
        values = (getattr(result.baseline, key), result.recorded.get(key), getattr(result.tuned, key))
        cells = ["" if value is None else format_metric(result.objective, key, value) for value in values]
        rows.append([title, *cells])
    return rows


def _create_class_table(result: AcceptanceResult) -> list[list[str]]:
    rows = [["stock -> recipe", "labels", "F1", "precision", "recall", ""]]
    for row in select_listed_classes(result.classes, result.failed_classes):
        cells = [
            f"{100 * getattr(row.baseline, key):.1f} -> {100 * getattr(row.tuned, key):5.1f}"
            for key in ("f1", "precision", "recall")
        ]
        status = "FAILED" if row.name in result.failed_classes else ""
        rows.append([row.name, str(row.ground_truth_count), *cells, status])
    return rows


def _format_finding(finding: findings.Finding) -> str:
    match finding:
        case findings.BrokenConstraint(constraint=constraint):
            return f"A constraint is broken: {_describe_shortfall(constraint)}."
        case findings.UndecidedConstraint(constraint=constraint):
            return explain_undecided(constraint)
        case findings.WorseObjective():
            return _format_worse_objective(finding)
        case findings.LowerPrecision(value=value, recorded=recorded, worst_class=worst_class):
            cause = "" if worst_class is None else f" Most false positives are '{worst_class}'."
            return f"Precision is {value:.1%}, below the {recorded:.1%} recorded.{cause}"
        case findings.LowerClassMetric(class_name=class_name, metric=metric, value=value, recorded=recorded):
            return f"The {metric} of '{class_name}' is {value:.1%}, below the {recorded:.1%} recorded."
        case findings.HarmedClass():
            return _format_harmed_class(finding)
        case findings.TooFewGroups(image_count=image_count, group_count=group_count):
            return (
                f"The {image_count} images count as {group_count} independent ones, and a check needs "
                f"{STATISTICS.check_min_groups}. Add other scenes, or pass groups=False if the images are independent."
            )
        case findings.UntestedObjective(cause=cause):
            return f"The objective is not tested: {cause}."
        case findings.UnrecordedObjective():
            return "The recipe records no objective for these options, so it is compared with stock NMS only."
        case findings.UnlabeledClasses(class_keys=class_keys):
            return f"These classes have no labels here, so their recall is not tested: {', '.join(class_keys)}."
        case findings.TuningImages():
            return "These are the images that the recipe was tuned on; split= selects others."
        case findings.SplitRepeatedAsTrain():
            return "The data's train repeats this split. If the model was trained on it, the metrics are optimistic."
        case findings.TrainingImages(image_count=image_count):
            return f"{image_count} of the images are in the training set, so the metrics are optimistic."
    raise TypeError(f"{type(finding).__name__} is not a finding of the check with labels")


def _describe_shortfall(constraint: ConstraintResult) -> str:
    if constraint.value is None:
        return describe_measurements([constraint])
    return f"{format_constraint_name(constraint)} is {constraint.value:.3f}, below the required {constraint.target:g}"


def _format_worse_objective(finding: findings.WorseObjective) -> str:
    subject = describe_objective(finding.objective_name, finding.is_image_level)
    value = format_objective(finding.objective_name, finding.value)
    expected = format_objective(finding.objective_name, finding.expected)
    qualifier = "recorded" if finding.is_recorded else "with stock NMS"
    return f"Here {subject} is {value}, worse than the {expected} {qualifier}."


def _format_harmed_class(finding: findings.HarmedClass) -> str:
    changes = [
        f"{title} {finding.tuned[metric]:.1%} against {finding.baseline[metric]:.1%}"
        for metric, title in (("f1", "F1"), ("recall", "recall"), ("precision", "precision"))
    ]
    return f"The class '{finding.class_name}' is worse than with stock NMS: {', '.join(changes)}."
