"""Where a run's status and history come from: its coordinator, or its folder. docs/coordinator.md lists the keys."""

import math
from pathlib import Path
from typing import Any, Protocol

from eftdist.errors import BadInput
from eftdist.rounds.net import visitor
from eftdist.rounds.net.invite import Invite
from eftdist.run.checkpoint.metrics_log import MetricsTail, Record
from eftdist.run.checkpoint.run_folder import RunFolder
from eftdist.run.folder_state import read_state

Status = dict[str, Any]
History = dict[str, list[dict[str, Any]]]  # losses and samples

_MOST_POINTS = 1000
_PACE_LINES = 10  # the last lines of metrics, over which the speed is taken


class Source(Protocol):
    """Both methods raise `visitor.NotYet` where asking again may succeed."""

    def status(self) -> Status: ...

    def history(self) -> History: ...


class CoordinatorSource:
    def __init__(self, invite: Invite) -> None:
        self._invite = invite

    def status(self) -> Status:
        return visitor.status(self._invite)

    def history(self) -> History:
        return visitor.history(self._invite)


class FolderSource:
    """Reads each line of metrics once, since a month's lines take seconds."""

    def __init__(self, path: Path) -> None:
        self._folder = RunFolder(path)
        if not (self._folder.summary() or self._folder.config.exists() or self._folder.checkpoints.exists()):
            invite = f" For a coordinator's folder, give {path / 'invite'}." if (path / "invite").exists() else ""
            raise BadInput(f"{path} is not the folder of a run that has started.{invite}")
        self._tail = MetricsTail(self._folder.metrics_file)
        self._forget()

    def _forget(self) -> None:
        self._points: list[tuple[int, int, float | None, float | None]] = []  # step, tokens, loss, validation loss
        self._latest: list[Record] = []
        self._validation: Record = {}

    def _read(self) -> None:
        if self._tail.was_cut():
            self._forget()
        for record in self._tail.new_records():
            self._points.append((record["step"], record["tokens"], record["loss"], record.get("val_loss")))
            self._latest = [*self._latest[1 - _PACE_LINES :], record]
            self._validation = record if record.get("val_loss") is not None else self._validation

    def _state(self, summary: dict[str, Any]) -> str:
        return read_state(self._folder).replace("running", "training")

    def _pace(self) -> tuple[float, float] | None:
        """Returns the tokens a second, and the seconds a step."""
        lines = [record for record in self._latest if "step_seconds" in record]
        if not lines:
            return None
        middle = sorted(lines, key=lambda record: record["step_seconds"])[len(lines) // 2]
        return middle["tokens_per_s"], middle["step_seconds"]

    def status(self) -> Status:
        self._read()
        if not (summary := self._folder.summary()):
            return {"state": "empty", "waiting_for": "the run to take its first step", "step": 0, "members": []}
        state, last, steps = (
            self._state(summary),
            self._latest[-1] if self._latest else {},
            (self._latest[-1] if self._latest else summary).get("steps", summary["identity"]["steps"]),
        )
        step = max(summary["step"], last.get("step", 0))
        speed, step_seconds = (state == "training" and self._pace()) or (None, None)
        own = {"name": summary["hardware"]["device"], "tokens": max(summary["tokens"], last.get("tokens", 0))}
        own |= {"state": state, "tokens_per_s": speed}
        return {
            "state": state,
            "step": step,
            "steps": steps,
            "loss": last.get("loss"),
            "val_loss": self._validation.get("val_loss"),
            "val_bits_per_byte": self._validation.get("val_bits_per_byte"),
            "val_step": self._validation.get("step"),
            "tokens_per_s": speed,
            "seconds_left": step_seconds and (steps - step) * step_seconds,
            # One node's folder does not know the others' names or tokens.
            "members": [] if summary["hardware"]["nodes"] > 1 or "members" in last else [own],
        }

    def history(self) -> History:
        self._read()
        stride, last = math.ceil(len(self._points) / _MOST_POINTS), len(self._points) - 1
        losses = [
            {"stage": 1, "step": step, "tokens": tokens, "loss": loss, "val_loss": val_loss}
            for index, (step, tokens, loss, val_loss) in enumerate(self._points)
            if val_loss is not None or (last - index) % stride == 0
        ]
        return {"losses": losses, "samples": self._validation.get("samples", [])}


def open_source(where: str) -> Source:
    is_folder = "://" not in where and Path(where).expanduser().is_dir()  # an invite's line is no path to look up
    return FolderSource(Path(where).expanduser()) if is_folder else CoordinatorSource(Invite.read(where))
