"""A chart, and its one description in Vega-Lite, from which a page and a PNG are both drawn."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any, Literal, SupportsFloat

import vl_convert

from eftdist.units import printable

Kind = Literal["line", "dots", "joined", "diverged"]
Numbers = Iterable[SupportsFloat]
Spec = dict[str, Any]

DASHES = {"solid": [1, 0], "dash": [6, 4], "dot": [2, 3], "dashdot": [7, 3, 2, 3]}
_PALETTE = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#17becf", "#bcbd22")
_COORDINATES = ("x", "y", "spread")
_LINE_LENGTH = 150  # characters
_STYLE = {
    "view": {"stroke": None},
    "axis": {"gridColor": "#eeeeee", "labelFontSize": 11, "titleFontSize": 12, "titleFontWeight": "normal"},
    "title": {"anchor": "start", "fontSize": 14, "subtitleFontSize": 12, "subtitleColor": "#444444"},
    "legend": {"orient": "bottom", "symbolType": "stroke", "symbolSize": 700, "labelFontSize": 12, "labelLimit": 900},
}


@dataclass(frozen=True)
class Series:
    """An entry of the legend. It may have curves in every panel, which are shown and hidden together."""

    label: str
    colour: str | None = None  # by default, the palette's next
    dash: str = "solid"
    shown: bool = True  # if not, a PNG leaves it out and the page starts with it hidden


@dataclass(frozen=True)
class Curve:
    series: Series
    x: list[float]
    y: list[float]
    kind: Kind = "line"
    spread: list[float] | None = None  # ± at each point


def curve(series: Series | str, x: Numbers, y: Numbers, kind: Kind = "line") -> Curve:
    """Makes a curve of any numbers, such as a tensor's."""
    return Curve(Series(series) if isinstance(series, str) else series, [*map(float, x)], [*map(float, y)], kind)


def reference(label: str, x: Numbers, y: Numbers) -> Curve:
    """Makes a dashed curve, for what measurements are held against."""
    return curve(Series(label, dash="dash"), x, y)


@dataclass(frozen=True)
class Panel:
    x_label: str
    y_label: str
    curves: list[Curve]
    title: str = ""
    log: Literal["", "x", "y", "xy"] = ""  # the axes that are logarithmic
    x_range: tuple[float, float] | None = None
    y_range: tuple[float, float] | None = None
    x_ticks: list[float] | None = None


@dataclass(frozen=True)
class Chart:
    name: str  # of its file
    title: str
    panels: list[Panel]
    caption: str = ""
    one_legend: bool = True  # if not, each panel has its own

    @property
    def series(self) -> list[Series]:
        return _series_in(self.panels)


def _series_in(panels: list[Panel]) -> list[Series]:
    return list(dict.fromkeys(each.series for panel in panels for each in panel.curves))


def _points(each: Curve, log: str) -> list[Spec]:
    """Leaves out what the axes have no place for."""
    least_x, least_y = (0 if axis in log else -math.inf for axis in "xy")
    return [
        {"x": float(f"{x:.7g}"), "y": float(f"{y:.6g}")} | ({"spread": spread} if spread else {})
        for x, y, spread in zip(each.x, each.y, each.spread or [0] * len(each.x), strict=True)
        if least_x < x < math.inf and least_y < y < math.inf
    ]


def _axis(name: str, title: str, log: bool, limits: tuple[float, float] | None, ticks: list[float] | None) -> Spec:
    scale: Spec = {"type": "log" if log else "linear", "zero": False, "nice": False}
    scale |= {"domain": limits} if limits else {"padding": 8}
    number = "format(datum.value, datum.value >= 2000 ? '~s' : datum.value && abs(datum.value) < 1e-4 ? '~e' : '~g')"
    # Vega leaves the label empty where a logarithmic axis has no room for it.
    labels = {"values": ticks, "labelExpr": number} if ticks else {"labelExpr": f"datum.label && {number}"}
    axis = {"title": title, "tickCount": 6, "labelOverlap": "greedy", "labelSeparation": 6} | labels
    return {"field": name, "type": "quantitative", "scale": scale, "axis": axis}


def _legend(series: list[Series], width: int) -> Spec:
    labels, spare = [printable(each.label) for each in series], cycle(_PALETTE)
    columns = max(1, width // (50 + 6 * max(map(len, labels))))
    legend = {"title": None, "columns": columns, "symbolLimit": 0}
    ranges = {
        "stroke": [each.colour or next(spare) for each in series],
        "strokeDash": [DASHES[each.dash] for each in series],
    }
    return {
        channel: {"field": "series", "type": "nominal", "scale": {"domain": labels, "range": own}, "legend": legend}
        for channel, own in ranges.items()
    }


def _layer(mark: Spec, kinds: list[Kind], **encoding: Any) -> Spec:
    of_these_kinds = {"filter": {"field": "kind", "oneOf": kinds}}
    return {"mark": mark | {"clip": True}, "transform": [of_these_kinds], "encoding": encoding}


def _panel(panel: Panel, series: list[Series], legend: Spec) -> Spec:
    curves = [each for each in reversed(panel.curves) if each.series in series]  # the first is drawn on top
    rows = [
        {"curve": index, "series": printable(each.series.label), "kind": each.kind, "point": _points(each, panel.log)}
        for index, each in enumerate(curves)
    ]
    x = _axis("x", panel.x_label, "x" in panel.log, panel.x_range, panel.x_ticks)
    y = _axis("y", panel.y_label, "y" in panel.log, panel.y_range, None)
    line = {"type": "line", "strokeWidth": 1.5}
    dot = {"type": "point", "size": 10, "strokeWidth": 3, "opacity": 1}
    cross = {"type": "point", "shape": "M-1,-1L1,1M-1,1L1,-1", "size": 90, "opacity": 1}
    layers = [
        _layer(line, ["line", "joined"], detail={"field": "curve"}, order={"value": None}, **legend),
        _layer(dot, ["dots", "joined"]),
        _layer(cross, ["diverged"]),
    ]
    if any(each.spread for each in curves):
        layers.append(_layer({"type": "errorbar"}, ["joined"], yError={"field": "spread"}))
    return {
        "title": {"text": panel.title, "fontSize": 12, "anchor": "middle"},
        "data": {"values": rows},
        "transform": [{"flatten": ["point"]}, *({"calculate": f"datum.point.{a}", "as": a} for a in _COORDINATES)],
        "encoding": {"x": x, "y": y, "stroke": legend["stroke"]},
        "layer": layers,
    }


def _add_controls(panels: list[Spec], series: list[Series], zooms: bool) -> None:
    """Adds values under the pointer, zooming, and a legend that hides and shows."""
    for index, panel in enumerate(panels):
        axes = [panel["encoding"][axis] for axis in "xy"]
        tooltip = [{"field": "series", "title": "name"}]
        tooltip += [{"field": each["field"], "title": each["axis"]["title"], "format": ",.6~r"} for each in axes]
        target = _layer({"type": "point", "size": 150, "opacity": 0}, ["line", "dots", "joined"], tooltip=tooltip)
        zoom = {"type": "interval", "zoom": "wheel![event.ctrlKey]"}  # the wheel alone scrolls the page
        if zooms:
            target["params"] = [{"name": f"zoom{index}", "select": zoom, "bind": "scales"}]
        panel["layer"].append(target)
        panel["transform"].append({"filter": {"param": "shown"}})
    select = {"type": "point", "fields": ["series"], "toggle": "true"}
    shown = [{"series": printable(each.label)} for each in series if each.shown]
    panels[0]["layer"][0]["params"] = [{"name": "shown", "select": select, "bind": "legend", "value": shown}]


def vega_lite(chart: Chart, *, interactive: bool = True, zooms: bool = True, width: int = 1100) -> Spec:
    """Describes the chart with its data. The panels are stacked where `width`, in pixels, is too small for a row."""
    columns = min(2 if len(chart.panels) == 4 else 3, len(chart.panels), max(1, width // 350))
    size = {"width": min(width // columns, 800) - 70, "height": 280}
    panels = []
    for panel in chart.panels:
        series = chart.series if chart.one_legend else _series_in([panel])
        series = [each for each in series if interactive or each.shown]
        panels.append(size | _panel(panel, series, _legend(series, width if chart.one_legend else size["width"])))
    if interactive:
        _add_controls(panels, chart.series, zooms)
    scales = dict.fromkeys(("stroke", "strokeDash"), "shared" if chart.one_legend else "independent")
    return {"concat": panels, "columns": columns, "resolve": {"scale": scales}, "config": _STYLE}


def embedding_script() -> str:
    """Gives the script that defines `vegaEmbed` in a page. It has 0.9 MB, and takes seconds to build."""
    return vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;")


def draw(chart: Chart, path: Path, notes: Sequence[str] = ()) -> None:
    """Writes a PNG, which needs no browser. It may travel alone, so it carries its caption and `notes`."""
    lines = [line for text in (chart.caption, *notes) for line in textwrap.wrap(printable(text), _LINE_LENGTH)]
    title = {"text": printable(chart.title)[:_LINE_LENGTH], "subtitle": lines, "offset": 12}
    path.write_bytes(vl_convert.vegalite_to_png(vega_lite(chart, interactive=False) | {"title": title}, scale=1.5))
