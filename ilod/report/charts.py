"""The page's line charts, which matplotlib draws as SVG.

The legend is the page's own HTML, so no name of a user's is ever given to matplotlib.
"""

import io
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import style
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure

from .series import Series, estimate

__all__ = ["LINE_STYLES", "Chart", "accuracy_charts", "loss_charts", "render_svg"]

_COLOURS = TABLEAU_COLORS.values()
# Both matplotlib and CSS know these colours and dash patterns.
LINE_STYLES = [(colour, dash) for dash in ("solid", "dashed", "dotted") for colour in _COLOURS]
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "ilod", "axes.grid": True, "grid.color": "0.9"}
_GROUPS = {"All classes": "AP50", "Old classes": "AP50_old", "New classes": "AP50_new"}
_MAX_POINTS = 80  # A loss curve with more points is averaged down to this many.
_MAX_DECADES = 5  # A loss axis spans at most this many powers of ten.


class Chart(NamedTuple):
    """A chart's lines by name. Each is an (N, 3) array of x, y and the standard deviation of y."""

    title: str
    lines: dict[str, np.ndarray]
    ap_range: tuple[float, float] | None = None  # None for losses, whose axis is logarithmic.


def accuracy_charts(series: Sequence[Series]) -> list[Chart]:
    """Chart the mAP of all, the old and the new classes by the number of classes, on one scale."""
    charts: dict[str, dict[str, list]] = defaultdict(lambda: defaultdict(list))
    for (group, key), one in product(_GROUPS.items(), series):
        for index, step in enumerate(one.steps):
            if ap := estimate(getattr(seed, key) for seed in one.seeds(index)):
                charts[group][one.name].append((len(step.per_class), ap.mean, ap.spread or 0))
    points = [point for lines in charts.values() for line in lines.values() for point in line]
    if len({x for x, _, _ in points}) < 2:  # The summary says as much.
        return []
    ap_range = min(y - sd for _, y, sd in points) - 3, max(y + sd for _, y, sd in points) + 3
    return [
        Chart(group, {name: np.array(line) for name, line in lines.items()}, ap_range)
        for group, lines in charts.items()
    ]


def loss_charts(series: Series) -> list[Chart]:
    """Chart the losses of each step that logged any, averaged over the seeds."""
    charts = []
    for index, step in enumerate(series.steps):
        logged: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for run in series.runs:
            if (folder := run.steps[index].folder) is not None:
                for name, values in _read_losses(run.file.parent / folder / "metrics.json").items():
                    logged[name] += values.items()
        names = sorted(logged, key=lambda name: name != "total_loss")
        lines = {name: curve for name in names if len(curve := _loss_curve(logged[name]))}
        charts.append(Chart(f"Step {step.step}", lines))
    return [chart for chart in charts if chart.lines]


def _read_losses(file: Path) -> dict[str, dict[int, float]]:
    """Read each loss by iteration, counted from 1. A resumed training's values win."""
    losses: dict[str, dict[int, float]] = defaultdict(dict)
    for line in file.read_bytes().splitlines() if file.is_file() else ():
        try:
            record = json.loads(line)
            iteration = record["iteration"] + 1
            for name, value in record.items():
                if name.startswith(("loss", "total_loss")) and math.isfinite(value):
                    losses[name][iteration] = value
        except (ValueError, KeyError, TypeError):
            continue  # A training that is killed leaves half a line.
    return losses


def _loss_curve(values: list[tuple[int, float]]) -> np.ndarray:
    """Average neighbouring iterations, and keep the points that a logarithmic axis can show."""
    points = np.array([(iteration, loss, 0) for iteration, loss in values])
    bins = np.ceil(points[:, 0] / max(points[:, 0].max(), 1) * _MAX_POINTS)
    means = np.array([points[bins == index].mean(0) for index in np.unique(bins)])
    return means[means[:, 1] > 0]


@style.context(["default", _STYLE])  # A user's matplotlibrc plays no part.
def render_svg(chart: Chart, names: Sequence[str]) -> str:
    """Draw a chart as an <svg> element that is legible at a phone's width.

    Args:
        chart: what to draw.
        names: the names in the legend. The i-th is drawn in the i-th of `LINE_STYLES`.
    """
    figure = Figure(figsize=(4, 2.7))
    axes = figure.add_axes((0.16, 0.17, 0.79, 0.79))
    for name, points in chart.lines.items():
        colour, dash = LINE_STYLES[names.index(name) % len(LINE_STYLES)]
        x, y, spread = points.T
        marker = "" if chart.ap_range is None and len(points) > 1 else "o"
        errors = spread if spread.any() else None
        axes.errorbar(x, y, errors, color=colour, linestyle=dash, marker=marker, markersize=4)
    axes.locator_params("x", nbins=5, integer=True, min_n_ticks=1)
    if chart.ap_range is None:
        axes.set(xlabel="iteration", yscale="log")
        low, high = np.log10(axes.get_ylim())
        axes.set_ylim(10 ** np.floor(max(low, high - _MAX_DECADES)), 10 ** np.ceil(high))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    else:
        axes.set(xlabel="number of classes", ylabel="AP50, %", ylim=chart.ap_range)
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    return "<svg" + text.getvalue().partition("<svg")[2]
