"""The interface for messages and progress. This base class is silent, and the command line's subclass prints."""

from typing import Any, Self


class Reporter:
    def note(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        pass

    def error(self, text: str) -> None:
        pass

    def progress(self, task: str, done: int, total: int) -> None:
        """Reports on work other than training, such as tokenizing. `done == total` ends the task."""

    def table(self, title: str, header: list[str], rows: list[list[str]]) -> None:
        pass

    def training(self, steps: int, dense_bytes: int) -> None:
        """Called before the first step. `dense_bytes` is what a dense exchange would send in a step."""

    def logged(self, record: dict[str, Any]) -> None:
        """Called with each record that goes into metrics.jsonl."""

    def close(self) -> None:
        """Ends any live display, so that others can print."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
