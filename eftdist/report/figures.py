"""Figures, drawn without a display and without reading users' labels as mathematics."""

import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogFormatter, NullFormatter

from eftdist.report.charts import Chart, Panel, Series
from eftdist.units import printable

_STYLE: Any = {
    "text.parse_math": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_DASHES = {"solid": "-", "dash": "--", "dot": ":", "dashdot": "-."}
_SYMBOLS = {"circle": "o", "square": "s", "diamond": "D", "triangle-up": "^", "triangle-down": "v"}
_WIDTH, _LINE_HEIGHT = 12.0, 0.19  # inches
_LINE_LENGTH, _LONGEST_LABEL = 150, 140  # characters
_MOST_POINTS, _MOST_WARNINGS = 60, 24


@contextmanager
def figure(path: Path, rows: int, columns: int, size: tuple[float, float]) -> Iterator[tuple[Figure, Any]]:
    """Gives the figure and its axes, in a flat list, and saves it."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script that the font lacks
        page = Figure(size, layout="constrained")
        yield page, list(page.subplots(rows, columns, squeeze=False).flat)
        page.savefig(path, dpi=110)


def line_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": ("-", "--", ":")[index // 10 % 3]}


def _look(series: Series, marked: bool = True) -> dict[str, Any]:
    look = {"color": series.colour, "alpha": series.opacity, "linestyle": _DASHES[series.dash], "linewidth": 1.3}
    return look | {"marker": _SYMBOLS[series.symbol] if marked else "", "markersize": 4.5}


def _draw_panel(axis: Axes, panel: Panel) -> None:
    for curve in reversed([curve for curve in panel.curves if curve.series.shown]):  # the best on top
        changes: dict[str, dict[str, Any]] = {
            "line": {"marker": ""},
            "dots": {"linestyle": ""},
            "joined": {"yerr": curve.spread, "capsize": 3},
            "diverged": {"linestyle": "", "marker": "x", "markersize": 8},
        }
        axis.errorbar(*curve.points(_MOST_POINTS), **_look(curve.series) | changes[curve.kind])
    axis.set(xlabel=panel.x_label, ylabel=panel.y_label)
    axis.set(xscale="log" if panel.log_x else "linear", yscale="log" if panel.log_y else "linear")
    if panel.y_range:
        axis.set_ylim(panel.y_range)
    if panel.log_y:  # the default's labels are mathematics
        axis.yaxis.set_major_formatter(_PlainLog())
        axis.yaxis.set_minor_formatter(_PlainLog(minor_thresholds=(1, 0.7)))
    if axis.get_xlim()[1] > 2000 and panel.counts:
        axis.xaxis.set_major_formatter(EngFormatter(sep=""))
    elif panel.log_x:
        axis.xaxis.set_major_formatter(_PlainLog())
    if panel.log_x:
        axis.xaxis.set_minor_formatter(NullFormatter())
    if panel.x_ticks:
        axis.set_xticks(panel.x_ticks, [f"{tick:g}" for tick in panel.x_ticks])
        axis.set_xticks([], minor=True)


class _PlainLog(LogFormatter):
    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) and f"{x:g}"


def _wrapped(texts: list[str]) -> list[str]:
    return [line for text in texts for line in textwrap.wrap(printable(text), _LINE_LENGTH)]


def draw(chart: Chart, cautions: list[str], path: Path) -> None:
    """The picture may travel alone, so it carries its caption and the report's warnings."""
    series = [each for each in chart.series if each.shown]
    labels = [printable(each.label)[:_LONGEST_LABEL] for each in series]
    columns = max(1, min(len(labels), 8, _LINE_LENGTH // (max(map(len, labels)) + 10)))
    more = [f"And {len(cautions) - _MOST_WARNINGS} more, in report.md."] * (len(cautions) > _MOST_WARNINGS)
    caption = _wrapped([chart.caption])
    lines = caption + _wrapped([f"Warning: {caution}." for caution in cautions[:_MOST_WARNINGS]] + more)
    head = 0.45 + _LINE_HEIGHT * len(lines)
    height = head + (4.4 if chart.grid[0] == 1 else 7.6) + 0.22 * -(-len(labels) // columns)
    with figure(path, *chart.grid, (_WIDTH, height)) as (page, axes):
        page.set_layout_engine("constrained", rect=(0, 0, 1, 1 - head / height))
        page.text(0.01, 1 - 0.1 / height, printable(chart.title)[:_LONGEST_LABEL], va="top", size=12, weight="bold")
        for index, line in enumerate(lines):
            colour = "#444444" if index < len(caption) else "#aa4400"
            page.text(0.01, 1 - (0.4 + _LINE_HEIGHT * index) / height, line, va="top", size=9.5, color=colour)
        for axis, panel in zip(axes, chart.panels, strict=True):
            _draw_panel(axis, panel)
        dotted = {curve.series for panel in chart.panels for curve in panel.curves if curve.kind != "line"}
        handles = [Line2D([], [], **_look(each, each in dotted)) for each in series]
        page.legend(handles, labels, loc="outside lower center", ncols=columns, handlelength=3.5)
