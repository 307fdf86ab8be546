"""How the library speaks to whoever is watching. This one is silent; the command line's draws."""

from typing import Any, Self


class Reporter:
    def note(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        pass

    def error(self, text: str) -> None:
        pass

    def progress(self, task: str, done: int, total: int) -> None:
        """Work before or beside training. `done == total` ends the task."""

    def table(self, title: str, header: list[str], rows: list[list[str]]) -> None:
        pass

    def training(self, steps: int, dense_bytes: int) -> None:
        """The loop is about to start. `dense_bytes` is what a dense exchange would send in a step."""

    def logged(self, record: dict[str, Any]) -> None:
        """A line of metrics.jsonl."""

    def close(self) -> None:
        """Gives the terminal back."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
