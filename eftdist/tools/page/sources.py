"""Where a run's status and history come from: its coordinator, or its folder. docs/watching.md lists the keys."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

from eftdist.errors import BadInput
from eftdist.health import Loss
from eftdist.rounds.net import visitor
from eftdist.rounds.net.invite import Invite
from eftdist.run.checkpoint.run_folder import RunFolder
from eftdist.run.folder_state import FolderReader

Status = dict[str, Any]
History = dict[str, list[dict[str, Any]]]  # losses and samples

_MOST_POINTS = 1000


class Source(Protocol):
    """Both methods raise `visitor.NotYet` where asking again may succeed, and `BadInput` where it will not."""

    identity: str  # the same for one invite or folder, however the user names it

    def status(self) -> Status: ...

    def history(self) -> History: ...


class CoordinatorSource:
    def __init__(self, invite: Invite) -> None:
        self._invite, self.identity = invite, invite.secret.hex()

    def status(self) -> Status:
        return visitor.status(self._invite)

    def history(self) -> History:
        return visitor.history(self._invite)


def _finite(loss: Loss) -> float | None:
    return loss.value if math.isfinite(loss.value) else None


class FolderSource:
    def __init__(self, path: Path) -> None:
        folder = RunFolder(path)
        if not (folder.summary() or folder.config.exists() or folder.checkpoints.exists()):
            invite = f" For a coordinator's folder, give {path / 'invite'}." if (path / "invite").exists() else ""
            raise BadInput(f"{path} is not the folder of a run that has started.{invite}")
        self._reader, self.identity = FolderReader(folder), str(path.resolve())
        # While a node moves to its project's next stage, its folder has no figures, and the last ones stand in.
        self._last_status: Status = {}
        self._last_history: History = {"losses": [], "samples": []}

    def _is_between_stages(self) -> bool:
        return not self._reader.losses and self._reader.is_project

    def status(self) -> Status:
        reader = self._reader
        reader.refresh()
        health = reader.health()
        state = "diverged" if health.state == "diverged" else reader.state.replace("running", "training")
        if self._is_between_stages() and self._last_status:
            return self._last_status | {"state": state, "health": asdict(health)}
        if not reader.summary:
            empty = {"state": "empty", "waiting_for": "the run to take its first step", "step": 0, "members": []}
            return empty | {"health": asdict(health)}
        self._last_status = {"state": state, "health": asdict(health)} | self._figures(state, health.idle_seconds)
        return self._last_status

    def _figures(self, state: str, idle_seconds: float | None) -> Status:
        reader, summary = self._reader, self._reader.summary
        last = reader.latest[-1] if reader.latest else {}
        steps = (last or summary).get("steps", summary["identity"]["steps"])
        tokens = max(summary["tokens"], last.get("tokens", 0))
        step_seconds = reader.typical("step_seconds") if state == "training" else None
        is_stalled = state == "training" and idle_seconds is not None
        speed = reader.typical("tokens_per_s") if state == "training" and not is_stalled else None
        own = {"name": summary["hardware"]["device"], "tokens": tokens, "tokens_per_s": speed}
        own["state"] = "stalled" if is_stalled else state
        return {
            "step": reader.step,
            "steps": steps,
            "tokens": tokens,
            "loss": last.get("loss"),
            "val_loss": reader.last_validation.get("val_loss"),
            "val_bits_per_byte": reader.last_validation.get("val_bits_per_byte"),
            "val_step": reader.last_validation.get("step"),
            "tokens_per_s": speed,
            "seconds_left": step_seconds and (steps - reader.step) * step_seconds,
            # One node's folder does not know the others' names or tokens.
            "members": [] if summary["hardware"]["nodes"] > 1 or "members" in last else [own],
        }

    def history(self) -> History:
        reader = self._reader
        reader.refresh()
        if self._is_between_stages():
            return self._last_history
        stride = len(reader.losses) // _MOST_POINTS + 1
        losses = {loss.step: _finite(loss) for loss in reader.losses[::-stride]}  # from the newest, which must be there
        validations = {loss.step: _finite(loss) for loss in reader.validations}
        points = [
            {"stage": 1, "step": step, "loss": losses.get(step), "val_loss": validations.get(step)}
            for step in sorted({*losses, *validations})
        ]
        self._last_history = {
            "losses": [point | {"is_discarded": False} for point in points],
            "samples": reader.last_validation.get("samples", []),
        }
        return self._last_history


def open_source(where: str) -> Source:
    is_folder = "://" not in where and Path(where).expanduser().is_dir()  # an invite's line is no path to look up
    return FolderSource(Path(where).expanduser()) if is_folder else CoordinatorSource(Invite.read(where))
