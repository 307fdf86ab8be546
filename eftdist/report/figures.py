"""Figures, drawn without a display and without reading users' labels as mathematics."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

_STYLE: Any = {
    "text.parse_math": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


@contextmanager
def figure(path: Path, rows: int, columns: int, size: tuple[float, float]) -> Iterator[tuple[Figure, Any]]:
    """Gives the figure and its axes, in a flat list, and saves it."""
    with matplotlib.rc_context(_STYLE):
        page = Figure(size, layout="constrained")
        yield page, list(page.subplots(rows, columns, squeeze=False).flat)
        page.savefig(path, dpi=110)


def line_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": ("-", "--", ":")[index // 10 % 3]}
