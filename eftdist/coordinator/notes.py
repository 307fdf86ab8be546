"""What a stage keeps only to inform people: its losses, samples, pace and count of tokens. None of it may fail."""

import contextlib
import math
import statistics
import time
from collections import deque

import msgspec

from eftdist.coordinator.history import StageHistory
from eftdist.coordinator.records import Turn
from eftdist.rounds.net import protocol as p

_POINTS = 400  # of the training loss, in a stage


class Notes:
    def __init__(self, history: StageHistory) -> None:
        self._history, self._run, self.latest = history, history.record.run, history.record.notes
        self._times: deque[tuple[float, int]] = deque(maxlen=256)  # and the step, at recent turns
        self._losses: list[float] = []  # since the last point
        self._point_step = history.step

    def save(self) -> None:
        with contextlib.suppress(OSError):
            self._history.save_record()

    def tell(self, news: str) -> None:
        self.latest["news"] = news
        self.save()

    def tokens_at(self, step: int) -> int:
        """Estimates the tokens that the run has trained on after a step, from the last count that a node gave."""
        first_step, first_tokens = self._run.first_step, self._history.record.first_tokens
        known_step, known_tokens = self.latest.get("count") or (first_step, first_tokens)
        a_step: float = self._run.batch_size * self._run.seq_len
        if known_step > first_step and (first_tokens or not first_step):
            a_step = (known_tokens - first_tokens) / (known_step - first_step)
        return max(0, round((known_tokens or a_step * known_step) + (step - known_step) * a_step))

    def note_report(self, report: p.Report) -> None:
        if report.tokens and report.step >= (self.latest.get("count") or [0])[0]:
            self.latest["count"] = [report.step, report.tokens]

    def note_data_place(self, place: p.DataPlace) -> None:
        """Nodes run ahead of the shared weights, so this keeps the last place that is not ahead, and all later ones."""
        history = self._history
        places = history.record.data_places
        if places and place.step <= places[-1].step:
            return
        places.append(place)
        while len(places) > 1 and places[1].step <= history.step:
            del places[0]
        if len(places) == 1:
            self.save()

    def note_validation(self, validated: p.Validated) -> None:
        if validated.step > (self.latest.get("validation") or [-1])[0]:
            self.latest |= {"validation": [validated.step, validated.loss]}
            self.latest |= {"samples": msgspec.to_builtins(validated.samples)}
            self._add_point(validated.step, val_loss=validated.loss)

    def note_turn(self, turn: Turn) -> None:
        self._times.append((time.monotonic(), turn.step))
        losses = [turn.decision.statuses[node].loss for node in turn.decision.counted]
        if losses := [loss for loss in losses if math.isfinite(loss)]:
            self.latest["loss"] = statistics.fmean(losses)
            self._losses.append(self.latest["loss"])
        assert turn.decision.schedule
        steps = turn.decision.schedule.final_step(self._run.steps)
        stride = max(8, (steps - self._run.first_step) // _POINTS)
        self.latest["steps_per_s"] = self.steps_per_s() or self.latest.get("steps_per_s")
        if self._losses and turn.step >= min(self._point_step + stride, steps):
            self._add_point(turn.step, loss=statistics.fmean(self._losses))
            self._losses, self._point_step = [], turn.step

    def _add_point(self, step: int, **losses: float) -> None:
        ledger, key = self._history.ledger, (self._history.number, step)
        point = {"stage": key[0], "step": step, "tokens": self.tokens_at(step), "loss": None, "val_loss": None}
        with contextlib.suppress(OSError), ledger.transaction():
            [point] = ledger.read("losses", dict, "stage = ? AND step = ?", *key) or [point]
            ledger.write("losses", key, point | losses)
            self._history.save_record()

    def forget_pace(self) -> None:
        self._times.clear()

    def steps_per_s(self) -> float | None:
        if len(self._times) < 2:
            return None
        (then, first), (now, last) = self._times[0], self._times[-1]
        return (last - first) / (now - then) or None
