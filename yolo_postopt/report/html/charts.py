"""The geometry of the report's charts. The template draws them as SVG, so that text stays text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from matplotlib.ticker import MaxNLocator

from yolo_postopt.study.diagnostics.sweeps import Sweep, Sweeps
from yolo_postopt.study.diagnostics.trials import MethodResult
from yolo_postopt.study.results import StudyResults, TrialResult

WIDTH, HEIGHT = 440, 300
LEFT, RIGHT, TOP, BOTTOM = 60, WIDTH - 16, 14, HEIGHT - 44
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
        low, high = min(values := list(values)), max(values)
        high = max(high, low + max(is_integer, abs(high) * 5e-3, 1e-6))
        locator = MaxNLocator(_MAX_TICK_INTERVALS, steps=[1, 2, 5, 10], integer=is_integer)
        return cls(title, np.round(locator.tick_values(low, high), 10).tolist())

    def to_pixels(self, value: float, start: float, stop: float) -> float:
        return round(float(np.interp(value, (self.ticks[0], self.ticks[-1]), (start, stop))), 1)


@dataclass(frozen=True)
class Series:
    """`style` is a CSS class. Unless `is_line`, each point is a marker, with its entry of `tags` inside."""

    name: str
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


def create_curve_chart(sweeps: Sweeps, results: StudyResults) -> Chart:
    def create_line(name: str, style: str, sweep: Sweep) -> Series:
        return Series(name, style, [(100 * recall, 100 * precision) for recall, precision in sweep.curve], is_line=True)

    series = [
        create_line(f"NMS {iou}", "baseline" if iou == sweeps.baseline_iou else f"iou{index}", sweeps.nms[iou])
        for index, iou in enumerate(_CURVE_IOUS)
    ]
    series.append(create_line("recipe", "tuned", sweeps.tuned))
    for name, style, metrics in (
        ("stock threshold", "baseline", results.baseline),
        ("recipe's thresholds", "tuned", results.tuned),
    ):
        series.append(Series(name, style, [(100 * metrics.recall, 100 * metrics.precision)]))
    recalls, precisions = zip(*(point for item in series for point in item.points), strict=True)
    return Chart(
        Axis.from_values("Recall, %", [0, *recalls], is_integer=True),
        Axis.from_values("Precision, %", precisions, is_integer=True),
        series,
    )


def create_latency_chart(methods: Sequence[MethodResult], title: str, scale: float) -> Chart:
    baseline, *others = points = [(method.milliseconds, method.metrics["objective"] * scale) for method in methods]
    tags = [str(index) for index in range(1, len(methods))]
    series = [Series("", "tuned", others[::-1], tags=tags[::-1]), Series("", "baseline", [baseline], tags=["0"])]
    times, values = zip(*points, strict=True)
    return Chart(Axis.from_values("Milliseconds per image", [0, *times]), Axis.from_values(title, values), series)


def create_history_chart(trials: Sequence[TrialResult], results: StudyResults, title: str, scale: float) -> Chart:
    sign = -1 if results.lower_is_better else 1
    points = [(trial.number, trial.metrics["objective"] * scale) for trial in trials]
    allowed = [point for point, trial in zip(points, trials, strict=True) if trial.is_allowed]
    best_values = sign * np.maximum.accumulate([sign * value for _, value in allowed])
    corners = [(allowed[0][0], best_values[0])]
    for row in np.diff(best_values).nonzero()[0]:
        corners += [(allowed[row + 1][0], best_values[row]), (allowed[row + 1][0], best_values[row + 1])]
    series = [
        Series("trial", "trial", points[:: len(points) // _MAX_TRIAL_POINTS + 1]),
        Series("best so far", "tuned", [*corners, (points[-1][0], best_values[-1])], is_line=True),
        Series("stock NMS", "baseline", points[:1]),
        Series("selected", "tuned", [point for point in points if point[0] == results.best_trial]),
    ]
    numbers, values = zip(*points, strict=True)
    return Chart(Axis.from_values("Trial", numbers, is_integer=True), Axis.from_values(title, values), series)
