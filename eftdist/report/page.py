"""The report as one HTML page that needs no network, with charts to zoom, hover over and hide curves in."""

import base64
import html
from pathlib import Path
from typing import Any

from eftdist.report.charts import Chart, Curve, Panel
from eftdist.report.comparison import Group, tables
from eftdist.units import printable

_MOST_POINTS = 300
_HEAD = """<!doctype html><html lang=en><meta charset=utf-8><title>eftdist report</title>
<meta name=viewport content="width=device-width, initial-scale=1">
<meta http-equiv=Content-Security-Policy
 content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:">
<style>
body{font:15px/1.4 system-ui,sans-serif;margin:2em auto;max-width:78em;padding:0 1em;color:#222;overflow-wrap:anywhere}
@media screen{.table{overflow:auto;max-height:36em}}
table{border-collapse:collapse;font-variant-numeric:tabular-nums}
td,th{padding:.25em .8em;border-bottom:1px solid #ddd;text-align:left;white-space:nowrap}
td:last-child{white-space:normal;min-width:16em}
img{max-width:100%}.warning{color:#a40;margin:.3em 0}
</style>"""
_USAGE = (
    "<p>In a chart, drag to zoom and double-click to zoom out. Click a name in the legend to hide or show it, and "
    "double-click one to see it alone.</p>"
)
# Listed, because the default bar may offer to send the chart to a server.
_BUTTONS = ["zoom2d", "pan2d", "autoScale2d", "resetScale2d", "toImage"]


def _text(text: str) -> str:
    """Escapes text for the page, and for plotly, which reads tags and these three entities in its labels."""
    return html.escape(printable(text), quote=False)


def _trace(curve: Curve, panel: Panel) -> dict[str, Any]:
    series, (x, y) = curve.series, curve.points(_MOST_POINTS)
    diverged = curve.kind == "diverged"
    measure = "validation loss" if curve.kind == "dots" and panel.y_label == "loss" else panel.y_label
    value = "diverged" if diverged else f"{measure}: %{{y:.4~g}}"
    return {
        "type": "scatter",
        "x": [float(f"{each:.7g}") for each in x],
        "y": [float(f"{each:.6g}") for each in y],
        "name": _text(series.label),
        "legendgroup": _text(series.label),
        "visible": series.shown or "legendonly",
        "mode": {"line": "lines", "joined": "lines+markers"}.get(curve.kind, "markers"),
        "opacity": series.opacity,
        "line": {"color": series.colour, "dash": series.dash, "width": 1.7},
        "marker": {"color": series.colour, "symbol": "x" if diverged else series.symbol, "size": 10 if diverged else 7},
        "error_y": {"array": curve.spread, "thickness": 1} if curve.spread else None,
        # The name is filled in by plotly, so that nothing in it is read as a part of the template.
        "hovertemplate": f"%{{fullData.name}}<br>{panel.x_label}: %{{x:,.6~r}}<br>{value}<extra></extra>",
    }


def _interactive(chart: Chart) -> str:
    from plotly.subplots import make_subplots

    rows, columns = chart.grid
    figure = make_subplots(rows, columns, horizontal_spacing=0.09, vertical_spacing=0.12)
    listed = set()
    for index, panel in enumerate(chart.panels):
        cell = {"row": index // columns + 1, "col": index % columns + 1}
        traces = []
        for curve in panel.curves:
            traces.append(_trace(curve, panel) | {"showlegend": curve.series not in listed})
            listed.add(curve.series)
        figure.add_traces(traces, rows=cell["row"], cols=cell["col"])
        x_axis: dict[str, Any] = {"type": "log" if panel.log_x else "linear", "title": panel.x_label}
        if panel.x_ticks:
            x_axis |= {"tickvals": panel.x_ticks, "ticktext": [f"{tick:g}" for tick in panel.x_ticks]}
        figure.update_xaxes(x_axis, exponentformat="SI" if panel.counts else "e", **cell)
        y_axis = {"type": "log", "exponentformat": "e"} if panel.log_y else {"range": panel.y_range}
        figure.update_yaxes(y_axis, title=panel.y_label, **cell)
    figure.update_layout(
        template="plotly_white",
        height=60 + 380 * rows,
        margin={"t": 30, "b": 50, "l": 60, "r": 10},
        showlegend=True,
        legend={"tracegroupgap": 0, "itemwidth": 45},
    )
    config = {"displaylogo": False, "modeBarButtons": [_BUTTONS]}
    return figure.to_html(config=config, include_plotlyjs=False, full_html=False, div_id=chart.name)


def _table(title: str, header: list[str], rows: list[list[str]]) -> str:
    def cells(tag: str, row: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in row) + "</tr>"

    body = cells("th", header) + "".join(cells("td", row) for row in rows)
    return f"<h2>{title}</h2><div class=table><table>{body}</table></div>"


def page(groups: list[Group], charts: list[Chart], warnings: list[str], pictures: Path) -> str:
    """The charts' PNGs, from the folder `pictures`, stand in where scripts do not run, as in a preview of mail."""
    from plotly.offline import get_plotlyjs

    parts = [_HEAD, "<h1>eftdist report</h1>", "<p>Each cell is the mean over seeds ± their standard deviation.</p>"]
    parts += [f"<p class=warning>Warning: {_text(warning)}.</p>" for warning in warnings]
    *first_tables, last_table = (_table(title, *table) for title, table in tables(groups).items())
    parts += first_tables
    if charts:
        parts += [f"<script>{get_plotlyjs()}</script>", _USAGE]
    for chart in charts:
        picture = base64.b64encode((pictures / f"{chart.name}.png").read_bytes()).decode()
        parts.append(f"<h2>{_text(chart.title)}</h2><p>{_text(chart.caption)}</p>")
        parts.append(f'<noscript><img alt="The chart" src="data:image/png;base64,{picture}"></noscript>')
        parts.append(_interactive(chart))
    return "\n".join([*parts, last_table, "</html>\n"])
