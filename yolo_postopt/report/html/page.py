"""A study's `report.html`: one self-contained file."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from yolo_postopt.objectives.names import (
    COUNT_OBJECTIVES,
    describe_objective,
    format_objective,
    is_fraction,
)
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.report import console
from yolo_postopt.report.html import charts
from yolo_postopt.report.html.images import ImageReader, create_images
from yolo_postopt.structures.model_spec import DEFAULT_CONF
from yolo_postopt.study.diagnostics.collection import Diagnostics
from yolo_postopt.study.diagnostics.sizes import SizeRecall
from yolo_postopt.study.diagnostics.sweeps import OBJECTIVE_CONFS, OPERATING_CONFS, Sweeps
from yolo_postopt.study.results import StudyResults, TrialResult


class _HeatMapCell(NamedTuple):
    """The objective at one IoU and one confidence threshold.

    Attributes:
        intensity: The position on the color scale, from 0 to 1 for the best cell.
        style: A CSS class.
    """

    value: float
    intensity: float
    style: str


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["points"] = lambda fraction, sign="": f"{fraction * 100:{sign}.1f}"
    environment.filters["count"] = lambda number: f"{number:,.0f}"
    return environment.get_template("report.html")


def _create_slider(sweeps: Sweeps, results: StudyResults, median_conf: float) -> dict[str, Any]:
    """Return a stop per shared threshold and, at `initial`, one for the thresholds of the saved recipe."""
    points = zip(OPERATING_CONFS, sweeps.baseline.operating_points, sweeps.tuned.operating_points, strict=True)
    stops: list[dict[str, Any]] = [
        {"conf": conf, "baseline": baseline, "tuned": tuned} for conf, baseline, tuned in points
    ]
    saved = {
        key: [metrics.precision, metrics.recall, metrics.f1, metrics.false_alarms / results.image_count]
        for key, metrics in (("baseline", results.baseline), ("tuned", results.tuned))
    }
    initial = int(np.searchsorted(OPERATING_CONFS, median_conf))
    stops.insert(initial, {"conf": None, **saved})
    return {"stops": stops, "initial": initial}


def _create_heat_map(sweeps: Sweeps, results: StudyResults, median_conf: float) -> dict[str, list[_HeatMapCell]]:
    """Return the cells by row title: a row per IoU threshold and one for the recipe, a column per confidence."""
    baseline_row = "no NMS" if sweeps.baseline_iou is None else f"NMS {sweeps.baseline_iou}"
    rows = {f"NMS {iou}": sweep for iou, sweep in sweeps.nms.items()}
    rows[baseline_row] = sweeps.baseline
    rows["recipe"] = sweeps.tuned
    values = np.array([sweep.objective_values for sweep in rows.values()])
    signed = -values if results.lower_is_better else values
    low = np.quantile(signed, 0.25)  # or the worst cells would take up the whole color scale
    intensities = ((signed - low) / max(signed.max() - low, 1e-12)).clip(0) ** 2
    nearest_conf = min(OBJECTIVE_CONFS, key=lambda conf: abs(conf - median_conf))
    styles = {(baseline_row, DEFAULT_CONF): "baseline", ("recipe", nearest_conf): "tuned"}
    return {
        name: [
            _HeatMapCell(values[row, column], intensities[row, column], styles.get((name, conf), ""))
            for column, conf in enumerate(OBJECTIVE_CONFS)
        ]
        for row, name in enumerate(rows)
    }


def _create_objective_card(results: StudyResults) -> dict[str, str]:
    """Return the objective in its own unit: as expected on new images or, without an estimate, as measured."""
    name = results.objective
    title = describe_objective(name, results.is_image_objective).removeprefix("the ")
    title = title[0].upper() + title[1:]
    if is_fraction(name):
        title += ", %"
    baseline_name = "stock NMS under the constraints" if results.constraints else "stock NMS"
    stock = f"{baseline_name}: {format_objective(name, results.baseline.objective)}"
    if not results.conclusion.shows_gain:
        value = format_objective(name, results.tuned.objective)
        return {"title": title, "value": value, "note": f"on the tuning images; {stock}"}
    expected = results.expected["objective"]
    value, low, high = (format_objective(name, item) for item in (expected.value, expected.low, expected.high))
    return {"title": title, "value": value, "note": f"on new images; 90% interval {low} to {high}; {stock}"}


def _create_constraint_tables(results: StudyResults) -> dict[str, list[list[str]]]:
    tables = {"Constraints": console.create_constraint_table(results.constraints)}
    if holdout := results.holdout:
        tables[f"Constraints on '{holdout.split}'"] = console.create_constraint_table(holdout.constraints)
    return {title: table for title, table in tables.items() if table}


def _create_size_table(size_recalls: Sequence[SizeRecall]) -> list[list[str]]:
    rows = [["size", "labels", "stock", "recipe", "change"]]
    for row in size_recalls:
        title = f"{100 * row.low:g}% to {100 * row.high:g}%" if np.isfinite(row.high) else f"over {100 * row.low:g}%"
        cells = ["", "", ""]
        if row.ground_truth_count:
            cells = [f"{100 * row.baseline:.1f}", f"{100 * row.tuned:.1f}", f"{100 * (row.tuned - row.baseline):+.1f}"]
        rows.append([title, f"{row.ground_truth_count:,}", *cells])
    return rows


def _list_class_titles(results: StudyResults) -> dict[str, str]:
    """Return the columns of the table of classes, with those that the objective counts first."""
    titles: dict[str, str] = {}
    if results.objective in COUNT_OBJECTIVES:
        titles |= console.COUNT_ERROR_TITLES
    if results.level == "image":
        titles |= {"image_recall": "image recall", "image_precision": "image precision"}
    return titles | {key: console.METRIC_TITLES[key] for key in ("f1", "precision", "recall", "map")}


def render_report(
    results: StudyResults,
    recipe: RecipeConfig,
    baseline: RecipeConfig,
    trials: Sequence[TrialResult],
    diagnostics: Diagnostics,
    read_image: ImageReader | None,
) -> str:
    """Return the page. Without `read_image`, it has no images."""
    sample = diagnostics.sample
    sweeps = diagnostics.sweeps
    scale = 100 if is_fraction(results.objective) else 1
    axis_title = f"Objective '{results.objective}'"
    median_conf = float(np.median([row.conf for row in results.classes]))
    return _load_template().render(
        results=results,
        recipe=recipe,
        recipe_yaml=recipe.map_model_paths(lambda path: Path(path).name).to_yaml(),  # the page is meant to be shared
        notes=console.describe_data(results),
        recipe_text=console.describe_recipe(recipe),
        baseline_text=console.describe_recipe(baseline),
        table=console.create_results_table(results),
        constraint_tables=_create_constraint_tables(results),
        objective_card=_create_objective_card(results),
        format_objective=lambda value: format_objective(results.objective, value),
        format_metric=lambda key, value: console.format_metric(results.objective, key, value),
        class_titles=_list_class_titles(results),
        size_table=_create_size_table(diagnostics.size_recalls),
        names=sample.names,
        default_conf=DEFAULT_CONF,
        sample_size=len(sample) if len(sample) < results.image_count else None,
        baseline_errors=diagnostics.baseline_errors.count_by_type(),
        tuned_errors=diagnostics.tuned_errors.count_by_type(),
        improved=create_images(diagnostics, diagnostics.error_reductions, read_image),
        worsened=create_images(diagnostics, -diagnostics.error_reductions, read_image),
        error_reductions=diagnostics.error_reductions,
        slider=_create_slider(sweeps, results, median_conf),
        curves=charts.create_curve_chart(sweeps, results),
        heat_map=_create_heat_map(sweeps, results, median_conf),
        heat_map_confs=OBJECTIVE_CONFS,
        methods=diagnostics.methods,
        latency=charts.create_latency_chart(diagnostics.methods, axis_title, scale),
        history=charts.create_history_chart(trials, results, axis_title, scale),
        importances=diagnostics.importances,
    )
