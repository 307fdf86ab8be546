"""Measures where a node's time goes: computing steps, encoding and applying turns, and waiting for answers."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SMOOTHING = 0.5  # the weight of the past, from one turn to the next


def _smoothed(before: float, now: float) -> float:
    return now + _SMOOTHING * (before - now) if before else now


class Stopwatch:
    def __init__(self, seconds_waited: Callable[[], float]) -> None:
        self._seconds_waited = seconds_waited
        self.rows_per_second = self.step_seconds = self.turn_seconds = self.waiting = 0.0
        self.restart()

    def _busy_clock(self) -> float:
        return time.perf_counter() - self._seconds_waited()

    def restart(self) -> None:
        self._busy_from, self._waited_before = self._busy_clock(), self._seconds_waited()
        self._in_turns, self._turns = 0.0, 0

    def count_turn(self) -> None:
        self._turns += 1

    @contextmanager
    def in_turns(self) -> Iterator[None]:
        began = self._busy_clock()
        yield
        self._in_turns += self._busy_clock() - max(began, self._busy_from)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For validation and saving, which say nothing about a node's speed."""
        began = self._busy_clock()
        yield
        self._busy_from += self._busy_clock() - began

    def lap(self, steps: int, rows_a_step: int) -> None:
        """Ends a period of `steps` steps. The device must have finished them."""
        busy, waited = self._busy_clock() - self._busy_from, self._seconds_waited() - self._waited_before
        if busy > self._in_turns:
            self.rows_per_second = _smoothed(self.rows_per_second, steps * rows_a_step / busy)
            self.step_seconds = _smoothed(self.step_seconds, (busy - self._in_turns) / steps)
            self.turn_seconds = _smoothed(self.turn_seconds, self._in_turns / max(1, self._turns))
            self.waiting = _smoothed(self.waiting, waited / (busy + waited))
        self.restart()
