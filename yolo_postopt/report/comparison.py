"""The result of `compare`, as text."""

from collections.abc import Sequence

from yolo_postopt.checks.results import ComparedClass, ComparisonRow
from yolo_postopt.objectives.names import COUNT_OBJECTIVES
from yolo_postopt.objectives.results import ConstraintResult
from yolo_postopt.report.console import (
    COUNT_ERROR_TITLES,
    METRIC_TITLES,
    format_metric,
    format_table,
    list_metric_titles,
    select_listed_classes,
)
from yolo_postopt.report.guarantee import format_constraint_name

_METRICS_WITH_INTERVALS = ("objective", "map", "map50", "f1", "count_error")


def format_comparison(rows: Sequence[ComparisonRow], objective_name: str, level: str) -> str:
    """Return the tables of metrics, constraints and classes, and their legend."""
    names = _list_row_names(rows)
    classes = rows[0].classes
    listed_classes = select_listed_classes(classes) if len(classes) > 1 else []
    tables = [
        _create_metric_table(rows, objective_name, level),
        _create_constraint_table(rows),
        _create_class_table(rows, objective_name, listed_classes),
    ]
    legend = f"In brackets: the gain over {names[0]}, with its 90% interval, paired by image. Positive is better."
    if 0 < len(listed_classes) < len(classes):
        legend += f" compare.json has all {len(classes)} classes."
    sections = [format_table(table) for table in tables if table]
    return "\n\n".join([*sections, legend])


def _list_row_names(rows: Sequence[ComparisonRow]) -> list[str]:
    has_several_models = len({row.model for row in rows}) > 1
    return [f"{row.model} + {row.postprocess}" if has_several_models else row.postprocess for row in rows]


def _create_metric_table(rows: Sequence[ComparisonRow], objective_name: str, level: str) -> list[list[str]]:
    omitted_keys = {"duplicates", "double_labels"}
    if level == "box":
        omitted_keys |= {"image_precision", "image_recall"}
    titles = {key: title for key, title in list_metric_titles(objective_name, level).items() if key not in omitted_keys}
    lines = [["", *titles.values(), "ms", "passes", "forward ms"]]
    for name, row in zip(_list_row_names(rows), rows, strict=True):
        cells = [_format_cell(row, key, objective_name, shows_gain=row is not rows[0]) for key in titles]
        lines.append([name, *cells, f"{row.milliseconds:.2f}", str(row.passes), f"{row.forward_ms:.1f}"])
    return lines


def _create_constraint_table(rows: Sequence[ComparisonRow]) -> list[list[str]]:
    if not rows[0].constraints:
        return []
    lines = [["constraint", "target", *_list_row_names(rows)]]
    for results in zip(*(row.constraints for row in rows), strict=True):
        target = f"{100 * results[0].target:g}"
        lines.append([format_constraint_name(results[0]), target, *map(_format_constraint_value, results)])
    return lines


def _create_class_table(
    rows: Sequence[ComparisonRow], objective_name: str, listed_classes: Sequence[ComparedClass]
) -> list[list[str]]:
    """Return a heading and a line per row for each of `listed_classes`, which are entries of the first row."""
    if not listed_classes:
        return []
    titles = {key: METRIC_TITLES[key] for key in ("map", "f1", "precision", "recall")}
    if objective_name in COUNT_OBJECTIVES:
        titles |= COUNT_ERROR_TITLES
    lines = [["", *titles.values()]]
    for listed_class in listed_classes:
        lines.append([f"{listed_class.name} ({listed_class.ground_truth_count} labels)", *[""] * len(titles)])
        index = rows[0].classes.index(listed_class)
        for name, row in zip(_list_row_names(rows), rows, strict=True):
            shows_gain = row is not rows[0]
            cells = [_format_cell(row.classes[index], key, objective_name, shows_gain=shows_gain) for key in titles]
            lines.append([f"  {name}", *cells])
    return lines


def _format_cell(metrics: ComparisonRow | ComparedClass, key: str, objective_name: str, *, shows_gain: bool) -> str:
    """Return the metric `key`, and with `shows_gain` its gain and interval if it is one of the main metrics."""
    text = format_metric(objective_name, key, getattr(metrics, key))
    if not shows_gain or key not in _METRICS_WITH_INTERVALS:
        return text
    gain = metrics.gain[key]
    value, low, high = (format_metric(objective_name, key, item, "+") for item in (gain.value, gain.low, gain.high))
    return f"{text} ({value}, {low} to {high})"


def _format_constraint_value(constraint: ConstraintResult) -> str:
    if constraint.value is None:
        return ""
    text = f"{100 * constraint.value:.1f}"
    return text if constraint.is_reached else f"{text} (below)"
