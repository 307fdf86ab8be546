"""What a stage keeps beside its weights: its losses, samples, pace and count of tokens. Writing them may fail."""

import contextlib
import math
import statistics
import time
from collections import deque
from itertools import pairwise

import msgspec

from eftdist.coordinator.history import StageHistory
from eftdist.coordinator.records import Turn
from eftdist.health import Loss
from eftdist.rounds.messages import Decision
from eftdist.rounds.net import protocol as p

_POINTS = 400  # of the training loss, in a stage
_MOST_LOSSES = 4000  # of single turns, in memory
_STALL_FACTOR, _SHORTEST_STALL = 10, 3.0  # times the usual seconds between turns; and seconds


def _mean_loss(decision: Decision) -> float | None:
    """Returns NaN where the nodes' losses are not finite, and None where no node has trained."""
    statuses = [decision.statuses[node] for node in decision.counted] or list(decision.statuses.values())
    finite = [status.loss for status in statuses if math.isfinite(status.loss)]
    if finite:
        return statistics.fmean(finite)
    has_failed = bool(decision.rejected) and not decision.counted
    return math.nan if has_failed or any(status.skipped_in_a_row for status in statuses) else None


class Notes:
    def __init__(self, history: StageHistory) -> None:
        self._history, self._run, self.latest = history, history.record.run, history.record.notes
        self._times: deque[tuple[float, int]] = deque(maxlen=256)  # and the step, at recent turns
        self._losses: list[float] = []  # since the last point
        self._point_step = history.step
        points = history.ledger.read("losses", dict, "stage = ? AND step <= ?", history.number, history.step)
        self.losses = [Loss(point["step"], point["loss"]) for point in points if point["loss"] is not None]
        self.validations = [Loss(point["step"], point["val_loss"]) for point in points if point["val_loss"] is not None]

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
            self.validations.append(Loss(validated.step, validated.loss))
            self._add_point(validated.step, val_loss=validated.loss)

    def note_turn(self, turn: Turn) -> None:
        self._times.append((time.monotonic(), turn.step))
        self.latest["stepped_at"] = time.time()
        if self._run.own_pace and turn.step:
            self.latest["count"] = [turn.step, round(sum(turn.by_member.values()))]
        loss = _mean_loss(turn.decision)
        if loss is not None and not (self.losses and self.losses[-1].step == self._run.steps):
            self._note_loss(Loss(turn.step, loss))
        assert turn.decision.schedule
        steps = turn.decision.schedule.final_step(self._run.steps)
        first_step = self._run.first_step
        stride = max(8, min((steps - first_step) // _POINTS, (turn.step - first_step) // 40))  # denser at the start
        if self._losses and turn.step >= min(self._point_step + stride, steps):
            self.latest["steps_per_s"] = self.steps_per_s()
            self._add_point(turn.step, loss=statistics.fmean(self._losses))
            self._losses, self._point_step = [], turn.step

    def _note_loss(self, loss: Loss) -> None:
        if not self.losses or loss.step > self.losses[-1].step:
            self.losses.append(loss)
        if len(self.losses) > _MOST_LOSSES:
            self.losses = self.losses[: _MOST_LOSSES // 2 : 2] + self.losses[_MOST_LOSSES // 2 :]
        self.latest["loss"] = loss.value if math.isfinite(loss.value) else None
        if math.isfinite(loss.value):
            self._losses.append(loss.value)

    def _add_point(self, step: int, **losses: float) -> None:
        ledger, key = self._history.ledger, (self._history.number, step)
        point = {"stage": key[0], "step": step, "tokens": self.tokens_at(step), "loss": None, "val_loss": None}
        with contextlib.suppress(OSError), ledger.transaction():
            [point] = ledger.read("losses", dict, "stage = ? AND step = ?", *key) or [point]
            ledger.write("losses", key, point | losses)
            self._history.save_record()

    def forget_pace(self) -> None:
        self._times.clear()

    def idle_seconds(self) -> float:
        """Returns the time since the last turn, or else since the stage began."""
        if self._times:
            return time.monotonic() - self._times[-1][0]
        return max(0.0, time.time() - self.latest.setdefault("stepped_at", time.time()))

    def usual_turn_seconds(self) -> float:
        gaps = [after - before for (before, _), (after, _) in pairwise(self._times)]
        return statistics.median(gaps) if gaps else 0.0

    def steps_per_s(self) -> float | None:
        """Returns the pace of the last turns without any stall among them, or else the last pace that was known."""
        longest = max(_STALL_FACTOR * self.usual_turn_seconds(), _SHORTEST_STALL)
        seconds, steps = 0.0, 0
        for (then, first), (now, last) in pairwise(self._times):
            if now - then <= longest:
                seconds, steps = seconds + now - then, steps + last - first
        return steps / seconds if steps else self.latest.get("steps_per_s")
