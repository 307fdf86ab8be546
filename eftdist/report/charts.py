"""What is drawn, apart from how: `figures` makes a chart a PNG, and `page` makes it interactive."""

import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Literal

# An optimizer has one colour in every report. Users' own optimizers take the spare ones.
_COLOURS = {
    "eftom": "#1f77b4", "adamw": "#d62728", "muon": "#2ca02c", "eft": "#17becf", "peftom": "#9467bd",
    "signum": "#ff7f0e", "signsgd": "#bcbd22", "lion": "#8c564b", "adabelief": "#e377c2", "fxts": "#0b5d4e",
    "sgd": "#7f7f7f", "sgdm": "#222222",
}  # fmt: skip
_SPARE_COLOURS = ("#c51b7d", "#393b79", "#b8860b", "#637939", "#7b4173", "#f08080")
DASHES = ("solid", "dash", "dot", "dashdot")
SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down")


@dataclass(frozen=True)
class Series:
    """An entry of the legend. It may have curves in every panel, which are shown and hidden together."""

    label: str
    colour: str
    dash: str = "solid"
    symbol: str = "circle"
    opacity: float = 1.0
    shown: bool = True  # if not, a PNG leaves it out and the page starts with it hidden


@dataclass(frozen=True)
class Curve:
    series: Series
    x: list[float]
    y: list[float]
    kind: Literal["line", "dots", "joined", "diverged"] = "line"
    spread: list[float] | None = None  # ± at each point

    def points(self, most: int) -> tuple[list[float], list[float]]:
        """Shortens a long curve to the means of at most `most` windows."""
        width = -(-len(self.x) // most)
        if width == 1 or self.kind in ("joined", "diverged"):
            return self.x, self.y
        x, y = ([statistics.fmean(v[i : i + width]) for i in range(0, len(v), width)] for v in (self.x, self.y))
        return x, y


@dataclass(frozen=True)
class Panel:
    x_label: str
    y_label: str
    curves: list[Curve]
    log_x: bool = False
    log_y: bool = False
    x_ticks: list[float] | None = None
    y_range: tuple[float, float] | None = None

    @property
    def counts(self) -> bool:
        """Whether x reads well as 20k or 3M. Half a second would be 500m."""
        return not any(0 < x < 1 for curve in self.curves for x in curve.x)


@dataclass(frozen=True)
class Chart:
    name: str  # of its file
    title: str
    caption: str
    panels: list[Panel]

    @property
    def series(self) -> list[Series]:
        return list(dict.fromkeys(curve.series for panel in self.panels for curve in panel.curves))

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns in which the panels are laid out, with no cell left over."""
        return (2, 2) if len(self.panels) == 4 else (1, len(self.panels))


def series_by_rule(labels: list[str], rules: list[str], most_shown: int) -> list[Series]:
    """Styles runs that come best first. Each optimizer's best is solid; its others are dashed, or hidden if many."""
    own = sorted(set(rules) - _COLOURS.keys())
    colours = _COLOURS | {rule: _SPARE_COLOURS[index % len(_SPARE_COLOURS)] for index, rule in enumerate(own)}
    seen: Counter[str] = Counter()
    series = []
    for label, rule in zip(labels, rules, strict=True):
        place = seen[rule]
        seen[rule] += 1
        dash, symbol = DASHES[place % len(DASHES)], SYMBOLS[place % len(SYMBOLS)]
        shown = not place or len(labels) <= most_shown
        series.append(Series(label, colours[rule], dash, symbol, max(0.4, 1 - 0.12 * place), shown))
    return series
