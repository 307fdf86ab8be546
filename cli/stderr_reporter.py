"""A reporter for commands whose stdout holds their result alone."""

from eftdist.cli import terminal
from eftdist.reporter import Reporter
from eftdist.units import printable


class StderrReporter(Reporter):
    def note(self, text: str) -> None:
        terminal.err.print(printable(text), soft_wrap=True)

    def warn(self, text: str) -> None:
        terminal.warn(text)

    def error(self, text: str) -> None:
        terminal.error(text)
