"""The report as one HTML page that needs no network, with charts to zoom, hover over and hide curves in."""

import base64
import html
import json
from pathlib import Path

from eftdist.tools.report.charts import Chart, embedding_script, vega_lite
from eftdist.tools.report.comparison import Table
from eftdist.units import printable

_HEAD = """<!doctype html><html lang=en><meta charset=utf-8><title>eftdist report</title>
<meta name=viewport content="width=device-width, initial-scale=1">
<meta http-equiv=Content-Security-Policy
 content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:">
<style>
body{font:15px/1.4 system-ui,sans-serif;margin:2em auto;max-width:78em;padding:0 1em;color:#222;overflow-wrap:anywhere}
@media screen{.table{overflow:auto;max-height:36em}}
table{border-collapse:collapse;font-variant-numeric:tabular-nums}
td,th{padding:.25em .8em;border-bottom:1px solid #ddd;text-align:left;overflow-wrap:normal}
.figure{white-space:nowrap}.label{overflow-wrap:anywhere;min-width:9em}
.chart{overflow-x:auto;max-width:100%}img{max-width:100%}.warning{color:#a40;margin:.3em 0}
</style>"""
_LONGEST_FIGURE = 20  # characters, as in "12.3456 ± 0.1234"
_USAGE = (
    "<p>In a chart, hold Ctrl and scroll to zoom, drag to move, and double-click to see all of it again. Click a name "
    "in the legend to hide or show it.</p>"
)
# With `ast`, Vega interprets its expressions, so the page can forbid eval. Its menu would link to an outside host.
_EMBEDDING = {"ast": True, "actions": False, "renderer": "svg", "mode": "vega-lite"}


def _text(text: str) -> str:
    return html.escape(printable(text), quote=False)


def _interactive(chart: Chart) -> str:
    arguments = json.dumps([f"#{chart.name}", vega_lite(chart), _EMBEDDING]).replace("<", "\\u003c")
    return f"<div class=chart id={chart.name}></div><script>vegaEmbed(...{arguments})</script>"


def _table(title: str, header: list[str], rows: list[list[str]]) -> str:
    def cell(tag: str, text: str) -> str:
        """A long label wraps anywhere, so that it pushes no column out of view. A figure stays on one line."""
        kind = "label" if len(text) > _LONGEST_FIGURE else "figure"
        return f"<{tag} class={kind}>{_text(text)}</{tag}>"

    def cells(tag: str, row: list[str]) -> str:
        return "<tr>" + "".join(cell(tag, text) for text in row) + "</tr>"

    body = cells("th", header) + "".join(cells("td", row) for row in rows)
    return f"<h2>{title}</h2><div class=table><table>{body}</table></div>"


def page(tables: dict[str, Table], charts: list[Chart], warnings: list[str], pictures: Path) -> str:
    """The charts' PNGs, from the folder `pictures`, stand in where scripts do not run, as in a preview of mail."""
    parts = [_HEAD, "<h1>eftdist report</h1>", "<p>Each cell is the mean over seeds ± their standard deviation.</p>"]
    parts += [f"<p class=warning>Warning: {_text(warning)}.</p>" for warning in warnings]
    *first_tables, last_table = (_table(title, *table) for title, table in tables.items())
    parts += first_tables
    if charts:
        parts += [f"<script>{embedding_script()}</script>", _USAGE]
    for chart in charts:
        picture = base64.b64encode((pictures / f"{chart.name}.png").read_bytes()).decode()
        parts.append(f"<h2>{_text(chart.title)}</h2><p>{_text(chart.caption)}</p>")
        parts.append(f'<noscript><img alt="The chart" src="data:image/png;base64,{picture}"></noscript>')
        parts.append(_interactive(chart))
    return "\n".join([*parts, last_table, "</html>\n"])
