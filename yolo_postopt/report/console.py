"""Results as text and as tables."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from yolo_postopt.checks.results import ComparedClass
from yolo_postopt.objectives.names import format_objective
from yolo_postopt.objectives.results import ConstraintResult
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.report.guarantee import format_constraint_name
from yolo_postopt.study.results import (
    ClassResult,
    HoldoutResult,
    Metrics,
    PassResult,
    StudyResults,
    SweepResult,
)

METRIC_TITLES = {"map": "mAP50-95", "map50": "mAP50", "f1": "F1", "precision": "precision", "recall": "recall"}
COUNT_ERROR_TITLES = {"count_error": "count error", "count_bias": "count bias"}
_COUNT_TITLES = {"duplicates": "duplicates", "double_labels": "double labels"}
_MAX_LISTED_CLASSES = 30
_MAX_CLASS_ROWS = 12
_Class = TypeVar("_Class", ClassResult, ComparedClass)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Align the first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
        lines.append(("  " + "   ".join(cells)).rstrip())
    return "\n".join(lines)


def _format_parameter(value: Any) -> str:
    if isinstance(value, Mapping):  # by class
        exceptions = ", ".join(f"{name} {number}" for name, number in value.items() if name != "default")
        return f"{value.get('default', 'default')} ({exceptions})"
    return str(value)


def describe_recipe(recipe: RecipeConfig) -> str:
    """Return one line, without the values that a study has fitted."""
    phrases = [f"{len(recipe.views)} views"] if recipe.views else []
    if recipe.input_config.pad:
        phrases.append(f"pad {recipe.input_config.pad}")
    for step in recipe.steps:
        parameters = step.model_dump(exclude_unset=True, exclude=set(step.fitted_fields))
        if parameters.get("iou") == "auto" and recipe.input_config.predict_iou is not None:
            parameters["iou"] = recipe.input_config.predict_iou  # the reported thresholds are those of predict
        assignments = [f"{key}={_format_parameter(value)}" for key, value in parameters.items()]
        phrases.append(" ".join([step.name, *assignments]))
    thresholds = [value for value in (recipe.conf, *recipe.class_conf.values()) if value is not None]
    if thresholds:
        phrases.append(f"conf {format_threshold_range(thresholds)}")
    if recipe.image_conf:
        phrases.append(f"image_conf {recipe.image_conf:g}")
    return ", ".join(phrases)


def format_threshold_range(thresholds: Sequence[float]) -> str:
    low = f"{min(thresholds):.2f}"
    high = f"{max(thresholds):.2f}"
    return low if low == high else f"{low} to {high}"


def _count_alarms(metrics: Metrics, positive_count: int) -> int:
    """Return the number of background images with a box. `metrics.image_precision` must be above 0."""
    found_count = round(metrics.image_recall * positive_count)
    return round(found_count / metrics.image_precision) - found_count


def _describe_decisions(results: StudyResults) -> str:
    background_count = results.background_image_count
    positive_count = results.image_count - background_count
    found_count = round(results.tuned.image_recall * positive_count)
    text = (
        f"With the recipe, {positive_count - found_count:,} of the {positive_count:,} images with an object get no box"
    )
    if not background_count:
        return f"{text}. The split has no background image, so false rejects cannot be measured."
    if not (results.tuned.image_recall and results.baseline.image_recall):
        return f"{text}."
    false_count = _count_alarms(results.tuned, positive_count)
    baseline_count = _count_alarms(results.baseline, positive_count)
    return (
        f"{text}, and {false_count:,} of the {background_count:,} background images get one. With stock NMS, "
        f"{baseline_count:,} background images do."
    )


def _describe_sweep(results: StudyResults, sweep: SweepResult) -> str:
    thresholds = format_threshold_range([sweep.conf, *sweep.class_conf.values()])
    text = f"The column 'sweep' is stock NMS with only its thresholds tuned, to conf {thresholds}."
    if not results.conclusion.shows_gain:
        return text
    gains = (f"{100 * sweep.expected_gain[key].value:+.1f} {METRIC_TITLES[key]}" for key in ("map", "f1"))
    return f"{text} Against it, expect {' and '.join(gains)}."


def describe_data(results: StudyResults) -> list[str]:
    """Return sentences on the sweep, the decisions per image, untuned classes, related images and an early stop."""
    notes = [_describe_sweep(results, results.sweep)] if results.sweep else []
    notes.append(_describe_decisions(results))
    untuned = results.untuned_classes
    if untuned:
        names = ", ".join(untuned[:_MAX_LISTED_CLASSES])
        if len(untuned) > _MAX_LISTED_CLASSES:
            names += f" and {len(untuned) - _MAX_LISTED_CLASSES} more"
        notes.append(f"Classes with no or too few labels in the study are left untuned: {names}.")
    if results.group_count < results.image_count:
        notes.append(
            f"The {results.image_count} images form {results.group_count} groups of related images; "
            "folds and intervals go by group."
        )
    holdout = results.holdout
    if holdout and holdout.seen_image_count:
        notes.append(
            f"{holdout.seen_image_count} of the {holdout.seen_image_count + holdout.image_count} images of the holdout "
            "are left out, as copies or near-duplicates of tuning or training images."
        )
    if results.is_stopped_early:
        notes.append(
            f"The search stopped after {results.trial_count} trials, as no searched recipe came close to being "
            "selected; trials= runs a fixed number."
        )
    return notes


def list_metric_titles(objective_name: str, level: str, background_image_count: int | None = None) -> dict[str, str]:
    """Return the rows of a table of `Metrics` by key. The objective is first, unless it is one of the others."""
    titles = {}
    if objective_name == "f1" and level == "image":
        titles["objective"] = "image F1"
    elif objective_name not in METRIC_TITLES:
        titles["objective"] = objective_name
    titles |= METRIC_TITLES
    titles["image_precision"] = "image precision (no background)" if background_image_count == 0 else "image precision"
    titles["image_recall"] = "image recall"
    return titles | _COUNT_TITLES


def select_listed_classes(classes: Sequence[_Class], required_names: Sequence[str] = ()) -> list[_Class]:
    """Return the classes with the most labels, and any of `required_names`, in order of id."""
    ranked = sorted((row for row in classes if row.ground_truth_count), key=lambda row: -row.ground_truth_count)
    listed = (row for rank, row in enumerate(ranked) if rank < _MAX_CLASS_ROWS or row.name in required_names)
    return sorted(listed, key=lambda row: row.id)


def create_constraint_table(constraints: Sequence[ConstraintResult]) -> list[list[str]]:
    """Return the header and a row per constraint; nothing if there is none."""
    if not constraints:
        return []
    bound_titles = ["lower bound"] if constraints[0].upper_bound is None else ["lower bound", "upper bound"]
    rows = [["constraint", "target", "measured", *bound_titles, ""]]
    for item in constraints:
        value = "" if item.value is None else f"{100 * item.value:.1f}"
        bounds = (f"{100 * bound:.1f}" for bound in (item.bound, item.upper_bound) if bound is not None)
        rows.append([format_constraint_name(item), f"{100 * item.target:g}", value, *bounds, item.outcome.display_name])
    return rows


def _create_count_table(results: StudyResults) -> list[list[str]]:
    rows = [["per image", "labels", "stock: error", "bias", "expected: error (90%)", "bias"]]
    for row in select_listed_classes(results.classes):
        if row.expected:
            error = row.expected["count_error"]
            bias = row.expected["count_bias"]
            baseline_cells = [f"{row.baseline.count_error:.2f}", f"{row.baseline.count_bias:+.2f}"]
            expected_cells = [f"{error.value:.2f} ({error.low:.2f} to {error.high:.2f})", f"{bias.value:+.2f}"]
            rows.append([row.name, str(row.ground_truth_count), *baseline_cells, *expected_cells])
    return rows


def _create_class_table(results: StudyResults) -> list[list[str]]:
    """Return the header and a row per listed class, with the baseline's metrics and the recipe's expected ones."""
    keys = ("precision", "recall", "f1", "map")
    rows = [["class: stock -> expected", "labels", "conf", *(METRIC_TITLES[key] for key in keys)]]
    listed_classes = select_listed_classes(results.classes)
    for row in listed_classes:
        assert row.expected is not None  # a listed class has labels
        cells = (f"{100 * getattr(row.baseline, key):.1f} -> {100 * row.expected[key].value:5.1f}" for key in keys)
        rows.append([row.name, str(row.ground_truth_count), f"{row.conf:.2f}", *cells])
    unlisted_count = sum(row.ground_truth_count > 0 for row in results.classes) - len(listed_classes)
    if unlisted_count:
        rows.append([f"{unlisted_count} more in results.json", *[""] * (len(rows[0]) - 1)])
    return rows


def _select_baseline_columns(results: StudyResults) -> dict[str, Metrics]:
    """Return by title the baseline at its default threshold and, with constraints, at thresholds solved for them."""
    columns = {"stock": results.baseline.model_copy(update={"objective": results.stock_objective})}
    if results.floor:
        has_class_constraint = any(item.class_name for item in results.constraints)
        has_shared_threshold = results.objective in ("precision", "recall") and not has_class_constraint
        title = f"stock at conf={results.floor.baseline_conf:.3g}" if has_shared_threshold else "stock, constrained"
        columns[title] = results.floor.baseline
    return columns


def _select_holdout_columns(holdout: HoldoutResult, baseline_title: str) -> dict[str, Metrics]:
    columns = {f"{holdout.split}: {baseline_title}": holdout.constrained_baseline or holdout.baseline}
    if holdout.sweep:
        columns["sweep"] = holdout.sweep
    return columns | {"tuned": holdout.tuned}


def create_results_table(results: StudyResults) -> list[list[str]]:
    """Return the header, then one row per metric. Fractions are in percentage points.

    A gain is `expected` minus `stock`. With a constraint, it is relative to the baseline at thresholds that are solved
    for it, which replaces the column `sweep`.
    """
    stock_columns = _select_baseline_columns(results)
    baseline_title = list(stock_columns)[-1]
    if results.sweep:
        stock_columns["sweep"] = results.sweep.metrics
    tuning_columns = stock_columns | {"tuned": results.tuned}
    holdout_columns = _select_holdout_columns(results.holdout, baseline_title) if results.holdout else {}

    def format_cells(columns: Mapping[str, Metrics], key: str) -> list[str]:
        return [format_metric(results.objective, key, getattr(metrics, key)) for metrics in columns.values()]

    header = ["", *tuning_columns, "expected", "gain (90%)", *holdout_columns]
    titles = list_metric_titles(results.objective, results.level, results.background_image_count)
    rows = [
        [
            title,
            *format_cells(tuning_columns, key),
            *_format_expectation(results, key),
            *format_cells(holdout_columns, key),
        ]
        for key, title in titles.items()
    ]
    time_row = ["ms per image"]
    time_row += [f"{results.milliseconds.baseline:.2f}"] * len(stock_columns)
    time_row.append(f"{results.milliseconds.tuned:.2f}")
    time_row += [""] * (len(header) - len(time_row))
    return [header, *rows, time_row]


def format_metric(objective_name: str, key: str, value: float, sign: str = "") -> str:
    """Format the metric `key` in its unit: a count, boxes per image, the objective's unit, or percentage points."""
    if key in _COUNT_TITLES:
        return f"{value:.0f}"
    if key == "count_bias":
        return f"{value:+.2f}"
    if key in COUNT_ERROR_TITLES:
        return f"{value:{sign}.2f}"
    if key == "objective":
        return format_objective(objective_name, value, sign)
    return f"{value * 100:{sign}.1f}"


def _format_expectation(results: StudyResults, key: str) -> list[str]:
    """Return the cells `expected` and `gain` of the metric `key`, which are empty if it has no estimate."""
    gain = results.expected_gain.get(key)
    if gain is None or not results.conclusion.shows_gain:
        return ["", ""]
    value, low, high = (format_metric(results.objective, key, item, "+") for item in (gain.value, gain.low, gain.high))
    return [format_metric(results.objective, key, results.expected[key].value), f"{value} ({low} to {high})"]


def _create_pass_table(passes: Sequence[PassResult]) -> list[list[str]]:
    rows = [
        [", ".join(row.views), str(row.passes), f"{row.forward_ms:.1f}", f"{row.map:.1%}", f"{row.f1:.1%}"]
        for row in passes
    ]
    return [["views", "passes", "forward ms", "mAP50-95", "F1"], *rows]


def _list_notes(results: StudyResults, recipe: RecipeConfig) -> list[str]:
    notes = [results.conclusion.text, f"Recipe: {describe_recipe(recipe)}", *describe_data(results)]
    if padding_gain := results.padding_gain["map"]:
        notes.append(f"Of the gain in mAP50-95, {padding_gain * 100:+.1f} is due to padding.")
    if results.is_interrupted:
        notes.append(f"Interrupted: this is the best of {results.trial_count} trials.")
    if (results.grid_size or 0) > results.trial_count:
        notes.append(f"{results.trial_count} trials cover only a part of the grid's {results.grid_size} points.")
    return notes


def format_study(results: StudyResults, recipe: RecipeConfig) -> str:
    """Return the tables and notes that `tune` prints."""
    tables = [create_results_table(results)]
    if results.constraints:
        tables.append(create_constraint_table(results.constraints))
    tables.append(_create_class_table(results))
    if results.objective == "class_count":
        tables.append(_create_count_table(results))
    if results.passes:
        tables.append(_create_pass_table(results.passes))
    notes = "\n".join(_list_notes(results, recipe))
    return "\n" + "\n\n".join([*map(format_table, tables), notes])
