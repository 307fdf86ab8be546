"""Printing in which users' text stays text: no markup, and no control characters that a terminal would obey."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from eftdist.units import printable

out = Console(highlight=False, markup=False, emoji=False)
err = Console(highlight=False, markup=False, emoji=False, stderr=True)


def say(text: str) -> None:
    out.print(printable(text), soft_wrap=True)


def warn(text: str) -> None:
    err.print(Text.assemble(("warning: ", "yellow"), printable(text)), soft_wrap=True)


def error(text: str) -> None:
    err.print(Text.assemble(("error: ", "bold red"), printable(text)), soft_wrap=True)


def show(content: RenderableType) -> None:
    # A pipe or a log has no width to fit.
    (out if out.is_terminal else Console(width=400)).print(content)


def make_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Columns of figures are aligned right, and the others left."""
    cells = [[printable(cell) for cell in row] for row in rows]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, name in enumerate(header):
        figures = index and all(row[index][:1] in "0123456789-–" for row in cells if index < len(row))
        table.add_column(Text(printable(name)), justify="right" if figures else "left", overflow="fold")
    for row in cells:
        table.add_row(*map(Text, row))
    return table


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    if title:
        say(title)
    show(make_table(header, rows))
