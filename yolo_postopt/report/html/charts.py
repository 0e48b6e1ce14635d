"""The geometry of the report's charts. The template draws them as SVG, so that text stays text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from matplotlib.ticker import MaxNLocator

from yolo_postopt.study.diagnostics.sweeps import Sweep, Sweeps
from yolo_postopt.study.diagnostics.trials import MethodResult
from yolo_postopt.study.results import StudyResults, TrialResult

WIDTH, HEIGHT = 440, 300
LEFT, RIGHT = 60, WIDTH - 16
TOP, BOTTOM = 14, HEIGHT - 44
_MAX_TICK_INTERVALS = 6
_MAX_TRIAL_POINTS = 1_000
_CURVE_IOUS = (0.3, 0.5, 0.7, 0.9)

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: list[float]

    @classmethod
    def from_values(cls, title: str, values: Iterable[float], *, is_integer: bool = False) -> "Axis":
        """Return an axis whose round ticks enclose `values`."""
        values = list(values)
        low = min(values)
        high = max(values)
        min_range = max(1 if is_integer else 1e-6, abs(high) * 5e-3)
        high = max(high, low + min_range)
        locator = MaxNLocator(_MAX_TICK_INTERVALS, steps=[1, 2, 5, 10], integer=is_integer)
        return cls(title, np.round(locator.tick_values(low, high), 10).tolist())

    def to_pixels(self, value: float, start: float, stop: float) -> float:
        return round(float(np.interp(value, (self.ticks[0], self.ticks[-1]), (start, stop))), 1)


@dataclass(frozen=True, kw_only=True)
class Series:
    """One line, or one set of markers.

    Attributes:
        name: The text in the legend. A series without one is not listed there.
        style: A CSS class.
        tags: The text inside each marker.
    """

    name: str = ""
    style: str
    points: Sequence[Point]
    is_line: bool = False
    tags: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    series: list[Series]
    size = WIDTH, HEIGHT
    frame = LEFT, TOP, RIGHT, BOTTOM

    def map_x(self, value: float) -> float:
        return self.x.to_pixels(value, LEFT, RIGHT)

    def map_y(self, value: float) -> float:
        return self.y.to_pixels(value, BOTTOM, TOP)

    def format_points(self, series: Series) -> str:
        return " ".join(f"{self.map_x(x)},{self.map_y(y)}" for x, y in series.points)


def _create_curve(name: str, style: str, sweep: Sweep) -> Series:
    points = [(100 * recall, 100 * precision) for recall, precision in sweep.curve]
    return Series(name=name, style=style, points=points, is_line=True)


def create_curve_chart(sweeps: Sweeps, results: StudyResults) -> Chart:
    """Return precision against recall, for NMS at several IoU thresholds and for the recipe."""
    series = []
    for index, iou in enumerate(_CURVE_IOUS):
        style = "baseline" if iou == sweeps.baseline_iou else f"iou{index}"
        series.append(_create_curve(f"NMS {iou}", style, sweeps.nms[iou]))
    series.append(_create_curve("recipe", "tuned", sweeps.tuned))
    for name, style, metrics in (
        ("stock threshold", "baseline", results.baseline),
        ("recipe's thresholds", "tuned", results.tuned),
    ):
        series.append(Series(name=name, style=style, points=[(100 * metrics.recall, 100 * metrics.precision)]))
    recalls, precisions = zip(*(point for item in series for point in item.points), strict=True)
    return Chart(
        Axis.from_values("Recall, %", [0, *recalls], is_integer=True),
        Axis.from_values("Precision, %", precisions, is_integer=True),
        series,
    )


def create_latency_chart(methods: Sequence[MethodResult], title: str, scale: float) -> Chart:
    """Return each method's objective, multiplied by `scale`, against its time. The first method is the baseline."""
    points = [(method.milliseconds, method.metrics["objective"] * scale) for method in methods]
    tags = [str(index) for index in range(len(methods))]
    series = [
        # In reverse order, so that a marker with a lower number is drawn on top.
        Series(style="tuned", points=points[:0:-1], tags=tags[:0:-1]),
        Series(style="baseline", points=points[:1], tags=tags[:1]),
    ]
    times, values = zip(*points, strict=True)
    return Chart(Axis.from_values("Milliseconds per image", [0, *times]), Axis.from_values(title, values), series)


def _compute_running_best(points: Sequence[Point], last_x: float, *, lower_is_better: bool) -> list[Point]:
    """Return the corners of the step function of the best y so far, from the first point to `last_x`."""
    xs, ys = zip(*points, strict=True)
    best_values = np.minimum.accumulate(ys) if lower_is_better else np.maximum.accumulate(ys)
    corners = [(xs[0], best_values[0])]
    for index in np.diff(best_values).nonzero()[0] + 1:
        corners += [(xs[index], best_values[index - 1]), (xs[index], best_values[index])]
    return [*corners, (last_x, best_values[-1])]


def create_history_chart(trials: Sequence[TrialResult], results: StudyResults, title: str, scale: float) -> Chart:
    """Return each trial's objective, multiplied by `scale`, against its number."""
    points = [(trial.number, trial.metrics["objective"] * scale) for trial in trials]
    allowed_points = [point for point, trial in zip(points, trials, strict=True) if trial.is_allowed]
    selected_points = [point for point in points if point[0] == results.best_trial]
    numbers, values = zip(*points, strict=True)
    running_best = _compute_running_best(allowed_points, numbers[-1], lower_is_better=results.lower_is_better)
    stride = len(points) // _MAX_TRIAL_POINTS + 1
    series = [
        Series(name="trial", style="trial", points=points[::stride]),
        Series(name="best so far", style="tuned", points=running_best, is_line=True),
        Series(name="stock NMS", style="baseline", points=points[:1]),
        Series(name="selected", style="tuned", points=selected_points),
    ]
    return Chart(Axis.from_values("Trial", numbers, is_integer=True), Axis.from_values(title, values), series)
