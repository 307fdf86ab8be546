"""The page's chart: one run's losses, with a colour for each stage."""

import math
from typing import Any

from eftdist.tools.report.charts import Chart, Curve, Panel, Series
from eftdist.tools.report.plots import MOST_POINTS, averaged

Point = dict[str, Any]

_DISCARDED = Series("discarded", "#8b94a1", "dot")
_LATEST_POINTS = 4  # that a long curve averages by themselves, so that older points do not hide the present
_WIDEST_LINEAR = 5  # the largest loss over the smallest, beyond which the axis is logarithmic


def _shortened(values: list[float]) -> list[float]:
    if len(values) <= MOST_POINTS:
        return values
    return averaged(values[:-_LATEST_POINTS]) + averaged(values[-_LATEST_POINTS:], most=1)


def _curves(series: Series, points: list[Point]) -> list[Curve]:
    curves = []
    for name in ("loss", "val_loss"):
        own = [point for point in points if point[name] is not None and math.isfinite(point[name])]
        if own:
            steps, losses = (_shortened([point[key] for point in own]) for key in ("step", name))
            curves.append(Curve(series, steps, losses, "line" if name == "loss" and len(own) > 1 else "dots"))
    return curves


def _top(curves: list[Curve]) -> float:
    """The steep fall of the first steps would flatten a month's progress, and so would a spike that is long over. But
    the last tenth of the steps is always in view."""
    points = [(step, loss) for curve in curves for step, loss in zip(curve.x, curve.y, strict=True)]
    (first_step, first_loss), (last_step, _) = min(points), max(points)
    settled = max(loss for step, loss in points if step >= first_step + (last_step - first_step) / 20)
    present = max(loss for step, loss in points if step >= last_step - (last_step - first_step) / 10)
    return 1.1 * max(min(settled, first_loss), present)


def loss_over_stages(points: list[Point]) -> Chart:
    """The chart has no panel until there is a loss."""
    stages = dict.fromkeys(point["stage"] for point in points)
    kept, discarded = [], []
    for stage in stages:
        own = [point for point in points if point["stage"] == stage]
        series = Series(f"stage {stage}" if len(stages) > 1 else "this run")
        kept += _curves(series, [point for point in own if not point["is_discarded"]])
        discarded += _curves(_DISCARDED, [point for point in own if point["is_discarded"]])
    curves = kept + discarded  # the first are drawn on top
    if not curves:
        return Chart("stages", "", [])
    losses = [loss for curve in curves for loss in curve.y]
    least, top = min(losses), min(_top(kept or discarded), 1.02 * max(losses))
    caption = "The loss measures the model's errors, so lower is better. Lines: on training text. Dots: on unseen text."
    if discarded:
        caption += " Grey: steps that the run went back from, which are not in the model."
    if 0 < _WIDEST_LINEAR * least < top:
        panel = Panel("steps", "loss", curves, log="y", y_range=(0.9 * least, 1.1 * top))
    else:
        panel = Panel("steps", "loss", curves, y_range=(least - 0.03 * (top - least), top) if least < top else None)
    return Chart("stages", "Loss over the run", [panel], caption)
