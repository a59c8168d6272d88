"""The geometry of the page's line charts, which its template draws as SVG."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from .runs import read_losses
from .series import Series

__all__ = ["Chart", "accuracy_charts", "loss_charts"]

_MAX_POINTS = 80  # Of a loss curve; more are averaged.
_MAX_DECADES = 5  # Of a loss axis; what is smaller lies on its floor.


class Axis(NamedTuple):
    """Maps `low` to the pixel `start`, and `high` to `end`."""

    low: float
    high: float
    start: float
    end: float
    ticks: dict[float, str]

    def at(self, value: float) -> float:
        return round(float(np.interp(value, (self.low, self.high), (self.start, self.end))), 1)


class Point(NamedTuple):
    x: float
    y: float
    spread: float = 0
    note: str = ""  # A point with a note is marked, and shows the note under the pointer.


class Line(NamedTuple):
    name: str
    style: int
    points: list[Point]


@dataclass
class Chart:
    title: str
    x_title: str
    x: Axis
    y: Axis
    lines: list[Line]

    WIDTH, HEIGHT = 360, 240  # A phone's width, so that text is never shrunk much.
    LEFT, RIGHT, TOP, BOTTOM = 46, 332, 10, 200


def accuracy_charts(series: Sequence[Series]) -> list[Chart]:
    """Mean AP50 of all, old and new classes by the number of classes, on one scale."""
    parts = {"All classes": "AP50", "Old classes": "AP50_old", "New classes": "AP50_new"}
    charts = {
        title: [_accuracy(one, style, key) for style, one in enumerate(series)]
        for title, key in parts.items()
    }
    points = [point for lines in charts.values() for line in lines for point in line.points]
    if len({point.x for point in points}) < 2:  # The summary says as much.
        return []
    counts = sorted({len(step.per_class) for one in series for step in one.steps})
    x = _axis(counts[0] - 0.2, counts[-1] + 0.2, Chart.LEFT, Chart.RIGHT)
    if len(counts) <= 11 and min(np.diff(counts), default=1) * 16 >= counts[-1] - counts[0]:
        x = x._replace(ticks={count: str(count) for count in counts})
    low = max(min(point.y - point.spread for point in points) - 1, 0) // 10 * 10
    high = min(max(point.y + point.spread for point in points) // 10 * 10 + 10, 100)
    y = _axis(low, high, Chart.BOTTOM, Chart.TOP)
    return [
        Chart(title, "number of classes", x, y, lines)
        for title, lines in charts.items()
        if any(line.points for line in lines)
    ]


def _accuracy(series: Series, style: int, key: str) -> Line:
    points = [
        Point(len(step.per_class), ap.mean, ap.spread or 0, f"step {step.step}: {ap}")
        for index, step in enumerate(series.steps)
        if (ap := series.metric(index, key))
    ]
    return Line(series.name, style, points)


def loss_charts(series: Series) -> list[Chart]:
    """A chart on a logarithmic scale for each step that logged losses, averaged over the seeds."""
    styles: dict[str, int] = {}
    charts = []
    for index, step in enumerate(series.steps):
        logged: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for run, steps in series.trials:
            for name, values in read_losses(run, steps[index]).items():
                logged[name] += values.items()
        lines = [
            Line(name, styles.setdefault(name, len(styles)), points)
            for name in sorted(logged, key=lambda name: name != "total_loss")
            if (points := _log_curve(logged[name]))
        ]
        if points := [point for line in lines for point in line.points]:
            high = math.floor(max(point.y for point in points)) + 1
            low = max(math.floor(min(point.y for point in points)), high - _MAX_DECADES)
            ticks: dict[float, str] = {power: f"{10.0**power:g}" for power in range(low, high + 1)}
            last = max(iteration for values in logged.values() for iteration, _ in values)
            x = _axis(0, last, Chart.LEFT, Chart.RIGHT)
            y = Axis(low, high, Chart.BOTTOM, Chart.TOP, ticks)
            charts.append(Chart(f"Step {step.step}", "iteration", x, y, lines))
    return charts


def _log_curve(values: list[tuple[int, float]]) -> list[Point]:
    last = max(1, *(iteration for iteration, _ in values))
    bins = defaultdict(list)
    for iteration, value in sorted(values):
        bins[math.ceil(iteration / last * _MAX_POINTS)].append((iteration, value))
    means = [list(map(fmean, zip(*pairs, strict=True))) for pairs in bins.values()]
    points = [Point(iteration, math.log10(value)) for iteration, value in means if value > 0]
    return [points[0]._replace(note=f"{10 ** points[0].y:.3g}")] if len(points) == 1 else points


def _axis(low: float, high: float, start: float, end: float) -> Axis:
    values = MaxNLocator(5, steps=[1, 2, 5, 10], integer=True).tick_values(low, high)
    ticks = {value: f"{round(value):,}" for value in values if low <= value <= high}
    return Axis(low, high, start, end, ticks)
