"""`eftdist report`: the comparison in the terminal, and as Markdown, CSV, PNG and one HTML page."""

import base64
import csv
import html
import re
import statistics
from pathlib import Path
from typing import Any

from matplotlib.ticker import EngFormatter

from eftdist.report.comparison import Group, find_runs, group_runs, loss_table, marks, mismatches
from eftdist.report.figures import figure, line_style
from eftdist.reporter import Reporter
from eftdist.units import printable

_TABLES = {"val_loss": "Validation loss", "loss": "Training loss, of that step's batch"}
_AXES = {
    "step": "steps",
    "tokens": "tokens",
    "seconds": "seconds of training",
    "wire_bytes_total": "bytes sent by a rank",
}
_MOST_CURVES, _MOST_POINTS = 12, 60
_PAGE_STYLE = (
    "body{font:15px system-ui,sans-serif;margin:2em auto;max-width:75em;padding:0 1em;color:#222}"
    "table{border-collapse:collapse;font-variant-numeric:tabular-nums}img{max-width:100%}"
    "td,th{padding:.25em .8em;border-bottom:1px solid #ddd;text-align:left}.warning{color:#a40}"
)


def _curve(group: Group, x: str, y: str) -> tuple[list[float], list[float]]:
    """The mean over the seeds that have each step, in at most 60 windows."""
    by_step: dict[int, list[dict[str, Any]]] = {}
    for record in (record for run in group.runs for record in run.metrics if record.get(y) is not None):
        by_step.setdefault(record["step"], []).append(record)
    steps = sorted(by_step)
    width = -(-len(steps) // _MOST_POINTS) or 1
    windows = [[r for step in steps[i : i + width] for r in by_step[step]] for i in range(0, len(steps), width)]
    return tuple([statistics.fmean(record[name] for record in window) for window in windows] for name in (x, y))  # type: ignore[return-value]


def _draw(groups: list[Group], path: Path) -> None:
    title = "Lines: training loss. Dots: validation loss. Both are means over seeds."
    if len(groups) > _MOST_CURVES:
        groups = sorted({group.rule: group for group in reversed(groups)}.values(), key=lambda group: group.final)
        title += " Only each rule's best is drawn."
    with figure(path, 2, 2, (12, 8.5)) as (page, axes):
        for axis, (x, label) in zip(axes, _AXES.items(), strict=True):
            lines = []
            for index, group in enumerate(groups):
                lines += axis.plot(*_curve(group, x, "loss"), linewidth=1.2, **line_style(index))
                axis.plot(*_curve(group, x, "val_loss"), "o", markersize=4, color=line_style(index)["color"])
            axis.set(xlabel=label, ylabel="loss")
            if x != "seconds":  # where half of one would read "500m"
                axis.xaxis.set_major_formatter(EngFormatter(sep=""))
            # A run that blew up must not flatten the others.
            starts = [run.metrics[0]["loss"] or 0 for group in groups for run in group.runs if run.metrics]
            losses = [y for line in axis.lines for y in line.get_ydata()]
            if losses and min(losses) < max(starts):
                axis.set_ylim(min(losses) - 0.03 * (max(starts) - min(losses)), max(starts) * 1.01)
        if not any(run.summary["wire_bytes_total"] for group in groups for run in group.runs):
            axes[-1].clear()
            axes[-1].set_axis_off()
            axes[-1].text(0.5, 0.5, "No run sent any bytes.", ha="center", color="gray")
        page.suptitle(title, fontsize=10)
        page.legend(lines, [printable(group.label)[:70] for group in groups], loc="outside lower center", ncols=3)


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|~$!])", r"\\\1", html.escape(printable(text), quote=False))


def _markdown(groups: list[Group], warnings: list[str]) -> str:
    parts = [f"Warning: {_markdown_text(warning)}." for warning in warnings]
    for name, title in _TABLES.items():
        header, rows = loss_table(groups, name)
        lines = (f"| {' | '.join(map(_markdown_text, row))} |" for row in (header, ["---"] * len(header), *rows))
        parts += [f"## {title}", "\n".join(lines)]
    return "\n\n".join([*parts, "![Loss curves](curves.png)\n"])


def _page(groups: list[Group], warnings: list[str], picture: bytes) -> str:
    def cells(tag: str, row: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(printable(cell))}</{tag}>" for cell in row) + "</tr>"

    parts = [f"<p class=warning>Warning: {html.escape(printable(warning))}.</p>" for warning in warnings]
    for name, title in _TABLES.items():
        header, rows = loss_table(groups, name)
        parts.append(f"<h2>{title}</h2><table>{cells('th', header)}{''.join(cells('td', row) for row in rows)}</table>")
    curves = f'<h2>Curves</h2><img alt="Loss curves" src="data:image/png;base64,{base64.b64encode(picture).decode()}">'
    head = f"<!doctype html><html lang=en><meta charset=utf-8><title>eftdist report</title><style>{_PAGE_STYLE}</style>"
    note = "<p>Each cell is the mean over seeds ± their standard deviation.</p>"
    return "\n".join([head, "<h1>eftdist report</h1>", note, *parts[:-1], curves, parts[-1], "</html>\n"])


def _spreadsheet_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from taking it for a formula."""
    return ("'" if text.lstrip().startswith(("=", "+", "-", "@")) else "") + printable(text)


def _write_csv(groups: list[Group], path: Path) -> None:
    """A row for each run and checkpoint."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(["group", "run", "seed", "status", "step", "loss", "val_loss", "published_val_loss"])
        for group in groups:
            for run, step in ((run, step) for run in group.runs for step in marks([group])):
                paper = run.summary["published"].get(str(step), {}).get("validation")
                about = [run.summary["identity"]["seed"], run.summary["status"], step]
                names = map(_spreadsheet_text, (group.label, run.name))
                writer.writerow([*names, *about, run.at(step, "loss"), run.at(step, "val_loss"), paper])


def report(paths: list[Path], out: Path | None, reporter: Reporter) -> None:
    runs = find_runs(paths)
    groups, warnings = group_runs(runs), mismatches(runs)
    reporter.table(_TABLES["val_loss"], *loss_table(groups, "val_loss"))
    for warning in warnings:
        reporter.warn(warning)
    if out:
        out.mkdir(parents=True, exist_ok=True)
        _draw(groups, out / "curves.png")
        _write_csv(groups, out / "report.csv")
        (out / "report.md").write_text(_markdown(groups, warnings), encoding="utf-8")
        (out / "report.html").write_text(_page(groups, warnings, (out / "curves.png").read_bytes()), encoding="utf-8")
        reporter.note(f"Wrote report.html, report.md, report.csv and curves.png to {out}.")
