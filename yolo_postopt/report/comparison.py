"""The result of `compare`, as text."""

from collections.abc import Sequence

from yolo_postopt.evaluation.resampling import Estimate
from yolo_postopt.objectives.names import COUNT_OBJECTIVES
from yolo_postopt.report.console import (
    COUNT_ERROR_TITLES,
    METRIC_TITLES,
    format_metric,
    format_table,
    list_metric_titles,
    select_listed_classes,
)
from yolo_postopt.report.guarantee import format_constraint_name
from yolo_postopt.study.results import ComparisonRow

_METRICS_WITH_INTERVALS = ("objective", "map", "map50", "f1", "count_error")


def format_comparison(rows: Sequence[ComparisonRow], objective_name: str, level: str) -> str:
    has_several_models = len({row.model for row in rows}) > 1
    names = [f"{row.model} + {row.postprocess}" if has_several_models else row.postprocess for row in rows]

    def format_cell(key: str, value: float, gain: Estimate | None) -> str:
        text = format_metric(objective_name, key, value)
        if gain is None or key not in _METRICS_WITH_INTERVALS:
            return text
        texts = (format_metric(objective_name, key, item, "+") for item in (gain.value, gain.low, gain.high))
        return "{} ({}, {} to {})".format(text, *texts)

    omitted_keys = ("duplicates", "double_labels", *(("image_precision", "image_recall") if level == "box" else ()))
    titles = {key: title for key, title in list_metric_titles(objective_name, level).items() if key not in omitted_keys}
    lines = [["", *titles.values(), "ms", "passes", "forward ms"]]
    for name, row in zip(names, rows, strict=True):
        cells = (format_cell(key, getattr(row, key), None if row is rows[0] else row.gain[key]) for key in titles)
        lines.append([name, *cells, f"{row.milliseconds:.2f}", str(row.passes), f"{row.forward_ms:.1f}"])

    constraint_lines = [["constraint", "target", *names]] if rows[0].constraints else []
    for results in zip(*(row.constraints for row in rows), strict=True):
        values = (
            "" if item.value is None else f"{100 * item.value:.1f}" + " (below)" * (not item.is_reached)
            for item in results
        )
        constraint_lines.append([format_constraint_name(results[0]), f"{100 * results[0].target:g}", *values])

    class_titles = {key: METRIC_TITLES[key] for key in ("map", "f1", "precision", "recall")}
    class_titles |= COUNT_ERROR_TITLES if objective_name in COUNT_OBJECTIVES else {}
    class_lines = [["", *class_titles.values()]] if len(rows[0].classes) > 1 else []
    listed_classes = select_listed_classes(rows[0].classes) if class_lines else []
    for listed in listed_classes:
        class_lines.append([f"{listed.name} ({listed.ground_truth_count} labels)", *[""] * len(class_titles)])
        for name, row in zip(names, rows, strict=True):
            item = row.classes[rows[0].classes.index(listed)]
            gains = {} if row is rows[0] else item.gain
            class_lines.append(
                [f"  {name}", *(format_cell(key, getattr(item, key), gains.get(key)) for key in class_titles)]
            )
    legend = f"In brackets: the gain over {names[0]}, with its 90% interval, paired by image. Positive is better."
    if 0 < len(listed_classes) < len(rows[0].classes):
        legend += f" compare.json has all {len(rows[0].classes)} classes."
    return "\n\n".join([*map(format_table, filter(None, (lines, constraint_lines, class_lines))), legend])
