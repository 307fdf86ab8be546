"""A report's charts: loss over the run, loss against the learning rate, and `--diagnostics` by layer."""

import colorsys
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import cycle, pairwise
from typing import Any

from eftdist.tools.report.charts import DASHES, Chart, Curve, Panel, Series
from eftdist.tools.report.comparison import Group
from eftdist.tools.report.grids import by_rate
from eftdist.tools.report.runs import is_exact

MOST_SHOWN, MOST_SERIES, MOST_LAYER_CHARTS, MOST_POINTS = 12, 100, 6, 120
# An optimizer has one colour in every report. Users' own optimizers take the spare ones.
_COLOURS = {
    "eftom": "#1f77b4", "adamw": "#d62728", "muon": "#2ca02c", "eft": "#17becf", "peftom": "#9467bd",
    "signum": "#ff7f0e", "signsgd": "#bcbd22", "lion": "#8c564b", "adabelief": "#e377c2", "fxts": "#0b5d4e",
    "sgd": "#7f7f7f", "sgdm": "#222222",
}  # fmt: skip
_SPARE_COLOURS = ("#c51b7d", "#393b79", "#b8860b", "#637939", "#7b4173", "#f08080")
_AXES = {
    "step": "steps",
    "tokens": "tokens",
    "seconds": "seconds of training",
    "wire_bytes_total": "bytes sent by a rank",
}
_MEASURES = {
    "angular_update": "angular update (radians)",
    "weight_norm": "norm of the weights",
    "update_norm": "norm of the update",
    "residual": "norm of what is yet to be sent",
}

Record = dict[str, Any]


def averaged(values: list[float], most: int = MOST_POINTS) -> list[float]:
    """Shortens a long curve's coordinates to the means of at most `most` windows."""
    width = max(1, math.ceil(len(values) / most))
    return [statistics.fmean(values[start : start + width]) for start in range(0, len(values), width)]


def _mean_curve(group: Group, x: str, read: Callable[[Record], float | None]) -> tuple[list[float], list[float]]:
    """Averages each step over the seeds that have it."""
    by_step = defaultdict(list)
    for record in (record for run in group.runs for record in run.metrics):
        if record.get(x) is not None and (y := read(record)) is not None:
            by_step[record["step"]].append((record[x], y))
    points = [by_step[step] for step in sorted(by_step)]
    xs, ys = ([statistics.fmean(point[axis] for point in seeds) for seeds in points] for axis in (0, 1))
    return averaged(xs), averaged(ys)


def _series(labels: list[str], rules: list[str]) -> tuple[list[Series | None], str]:
    """Styles rows that come best first. Each optimizer's best is solid, and its others are dashed and fainter, or
    hidden if there are many. Gives None for those past the limit, and also a note for the caption."""
    colours = _COLOURS | dict(zip(sorted(set(rules) - _COLOURS.keys()), cycle(_SPARE_COLOURS)))
    seen: Counter[str] = Counter()
    series = []
    for label, rule in zip(labels, rules, strict=True):
        place = seen[rule]
        seen[rule] += 1
        opacity, dash = max(100, 255 - 30 * place), list(DASHES)[place % len(DASHES)]
        series.append(Series(label, f"{colours[rule]}{opacity:02x}", dash, not place or len(labels) <= MOST_SHOWN))
    note = "" if all(each.shown for each in series) else " Only each optimizer's best is shown."
    return [each if each.shown or index < MOST_SERIES else None for index, each in enumerate(series)], note


def _ceiling(groups: list[Group]) -> float:
    """Gives the top of the loss axis, so that a run that blew up does not flatten the others."""
    firsts = [next((r["loss"] for r in run.metrics if r["loss"]), 0) for group in groups for run in group.runs]
    return 1.1 * max(firsts) or math.inf


def _loss_range(curves: list[Curve], ceiling: float) -> tuple[float, float] | None:
    losses = [y for curve in curves for y in curve.y]
    return (min(losses) - 0.03 * (ceiling - min(losses)), ceiling) if min(losses) < ceiling < max(losses) else None


def loss_curves(groups: list[Group]) -> Chart:
    series, note = _series([group.label for group in groups], [group.rule for group in groups])
    panels = []
    for x, label in _AXES.items():
        curves = []
        for group, own in zip(groups, series, strict=True):
            if own:
                curves.append(Curve(own, *_mean_curve(group, x, lambda record: record.get("loss"))))
                curves.append(Curve(own, *_mean_curve(group, x, lambda record: record.get("val_loss")), "dots"))
        curves = [curve for curve in curves if any(curve.x)]  # one rank sends nothing
        if any(curve.series.shown for curve in curves):
            ends = [curve.x[-1] for curve in curves if curve.kind == "line"] or [0]
            wide = x == "wire_bytes_total" and max(ends) > 10 * min(ends)
            y_range = _loss_range(curves, _ceiling(groups))
            panels.append(Panel(label, "loss", curves, log="x" if wide else "", y_range=y_range))
    caption = f"Lines: training loss. Dots: validation loss. Both are means over seeds.{note}"
    return Chart("curves", "Loss over the run", panels, caption)


def loss_by_rate(groups: list[Group]) -> Chart:
    """The chart has no panel unless some optimizer has finished at two learning rates."""
    lines = by_rate(groups)
    series, note = _series(list(lines), [line[0].rule for line in lines.values()])
    caption = f"The last validation loss, as the mean over seeds ± their standard deviation.{note}"
    finals = [group.final for line in lines.values() for group in line if math.isfinite(group.final)]
    if not finals or all(len(line) == 1 for line in lines.values()):
        return Chart("rates", "", [])
    top = max(min(finals), min(max(finals), _ceiling(groups)))
    above = top + 0.1 * (top - min(finals) or top)
    curves = []
    for line, own in zip(lines.values(), series, strict=True):
        sound = [group for group in line if group.final <= top]
        if own and sound:
            spread = [statistics.stdev(group.finals) if len(group.finals) > 1 else 0 for group in sound]
            rates, losses = [group.settings["lr"] for group in sound], [group.final for group in sound]
            curves.append(Curve(own, rates, losses, "joined", spread))
        if own and (lost := [group.settings["lr"] for group in line if group.final > top]):
            curves.append(Curve(own, lost, [above] * len(lost), "diverged"))
    if any(curve.kind == "diverged" for curve in curves):
        caption += " A cross: a seed diverged, or the loss ended well above its start."
    rates = sorted({rate for curve in curves for rate in curve.x})
    apart = all(math.log(b / a) > math.log(rates[-1] / rates[0]) / 16 for a, b in pairwise(rates))
    panel = Panel("peak learning rate", "validation loss", curves, log="x", x_ticks=rates if apart else None)
    return Chart("rates", "Loss against learning rate", [panel], caption)


def _why_no_prediction(settings: dict[str, Any]) -> str | None:
    """√(2ηλ) balances decay against steps at right angles to the weights, which only the plain gradient gives. Under
    SGD, coupled and decoupled decay are the same step."""
    if settings["rule"] != "sgd":
        return "it holds only where the optimizer is plain SGD"
    if "rest_opt" in settings:
        return "it needs one optimizer and one rate for the whole of a layer"
    if not settings.get("weight_decay"):
        return "it needs weight decay"
    if not is_exact(settings["exchange"]):
        return f"the {settings['exchange']} exchange changes SGD's step"
    return None


def _prediction(group: Group) -> tuple[list[Curve], str]:
    if reason := _why_no_prediction(group.settings):
        return [], f"The prediction √(2ηλ) for the angular update does not apply: {reason}."
    steps, rates = _mean_curve(group, "step", lambda record: record.get("lr") or None)
    decay = group.settings["weight_decay"]
    # The norm forgets its start as exp(−Σ4ηλ).
    settling = sum(4 * lr * decay * (b - a) for lr, (a, b) in zip(rates, pairwise([0, *steps]), strict=True))
    caption = (
        "Dashed: √(2ηλ), with each step's rate η and the weight decay λ. Under SGD a decayed, scale-invariant layer "
        "settles there; a transformer's layers are not exactly scale-invariant. Settling needs Σ4ηλ ≫ 1, and "
        f"this run has {settling:.2g}{': too short to settle' * (settling < 1)}."
    )
    curve = Curve(Series("√(2ηλ)", "#000000", "dash"), steps, [math.sqrt(2 * lr * decay) for lr in rates])
    return [curve] if steps else [], caption


def _layers(group: Group) -> list[str]:
    return list(dict.fromkeys(name for run in group.runs for r in run.metrics for name in r.get("layers") or ()))


def _layer_series(layers: list[str]) -> list[Series]:
    """Blocks go from violet to green by depth. The embeddings, the head and the last norm are dotted."""
    blocks = [layer for layer in layers if layer[-1:].isdigit()]
    shades = (colorsys.hsv_to_rgb(0.75 - 0.5 * depth / len(blocks), 0.8, 200) for depth in range(len(blocks)))
    colours = {layer: f"#{bytes(map(round, shade)).hex()}" for layer, shade in zip(blocks, shades, strict=True)}
    return [Series(layer, colours.get(layer), "solid" if layer in colours else "dot") for layer in layers]


def _layer_curve(group: Group, layer: Series, measure: str) -> Curve:
    def read(record: Record) -> float | None:
        return (record.get("layers") or {}).get(layer.label, {}).get(measure) or None  # a log axis has no 0

    steps, values = _mean_curve(group, "step", read)
    return Curve(layer, steps, values, "line" if len(steps) > 1 else "dots")


def layer_charts(groups: list[Group]) -> list[Chart]:
    """Makes a chart for each group with diagnostics or, if there are many, for each optimizer's best."""
    measured = [group for group in groups if _layers(group)]
    chosen = measured
    if len(measured) > MOST_LAYER_CHARTS:
        best = {group.rule: group.label for group in reversed(measured)}
        chosen = [group for group in measured if best[group.rule] == group.label]
    charts = []
    for number, group in enumerate(chosen, 1):
        layers, (predicted, caption) = _layer_series(_layers(group)), _prediction(group)
        panels = []
        for measure, label in _MEASURES.items():
            if curves := [curve for layer in layers if (curve := _layer_curve(group, layer, measure)).x]:
                panels.append(Panel("steps", label, curves + predicted * (measure == "angular_update"), log="y"))
        caption += " Only each optimizer's best is drawn." * (len(chosen) < len(measured))
        charts.append(Chart(f"layers-{number}", f"By layer: {group.label}", panels, caption))
    return charts


def charts_of(groups: list[Group]) -> list[Chart]:
    return [chart for chart in (loss_by_rate(groups), loss_curves(groups), *layer_charts(groups)) if chart.panels]
