"""The result of `check` with labels, as text."""

from yolo_postopt.report.console import (
    create_constraint_table,
    format_metric,
    format_table,
    list_metric_titles,
    select_listed_classes,
)
from yolo_postopt.study.results import AcceptanceResult


def format_acceptance(result: AcceptanceResult) -> str:
    rows = [["", "stock, constrained" if result.is_baseline_constrained else "stock", "recorded", "recipe"]]
    for key, title in list_metric_titles(result.objective, result.level, result.background_image_count).items():
        values = getattr(result.baseline, key), result.recorded.get(key), getattr(result.tuned, key)
        rows.append([title, *("" if item is None else format_metric(result.objective, key, item) for item in values)])
    class_rows = [["stock -> recipe", "labels", "F1", "precision", "recall", ""]]
    for row in select_listed_classes(result.classes, result.failed_classes):
        pairs = ((getattr(row.baseline, key), getattr(row.tuned, key)) for key in ("f1", "precision", "recall"))
        cells = (f"{100 * before:.1f} -> {100 * after:5.1f}" for before, after in pairs)
        class_rows.append(
            [row.name, str(row.ground_truth_count), *cells, "FAILED" * (row.name in result.failed_classes)]
        )
    constraint_rows = create_constraint_table(result.constraints)
    return "\n\n".join([*map(format_table, filter(None, (rows, constraint_rows, class_rows))), *result.notes])
