"""Printing in which users' text stays text: no markup, and no control characters that a terminal would obey."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

out = Console(highlight=False, markup=False, emoji=False)
err = Console(highlight=False, markup=False, emoji=False, stderr=True)


def plain(text: object, keep: str = "") -> str:
    """`text` with every unprintable character, except those in `keep`, written as its escape."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in str(text))


def say(text: str) -> None:
    out.print(plain(text), soft_wrap=True)


def warn(text: str) -> None:
    err.print(Text.assemble(("warning: ", "yellow"), plain(text)), soft_wrap=True)


def error(text: str) -> None:
    err.print(Text.assemble(("error: ", "bold red"), plain(text)), soft_wrap=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """The first column is a label; the others are figures, aligned right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(Text(plain(name)), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    if title:
        say(title)
    # A pipe or a log has no width to fit.
    (out if out.is_terminal else Console(width=400)).print(table)
