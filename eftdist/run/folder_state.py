"""The one reader of a run folder's state and health, for `load_run`, `eftdist status` and `eftdist report`.

summary.json says what the run last wrote. Only the folder's lock says whether a process is still there.
"""

import contextlib
import fcntl
import math
import statistics
import time
from collections import deque
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import psutil

from eftdist import health
from eftdist.errors import BadInput
from eftdist.health import Loss, Reason
from eftdist.run.checkpoint.metrics_log import MetricsTail, Record
from eftdist.run.checkpoint.run_folder import RunFolder

FolderState = Literal["running", "paused", "killed", "diverged", "done"]

_WAIT_FILE = "waiting.txt"
_PACE_LINES = 20  # the last lines of metrics, over which the speed is taken
_DATA_SETTINGS = ("data", "mix", "tokenizer", "seq_len", "pack", "chat_template")
_GO_ON = "Run the same command again to go on; `pretrain` without an invite needs --resume."


def _is_locked(folder: RunFolder) -> bool:
    try:
        with (folder.path / ".lock").open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:  # a copy of a folder may lack the file
        return False
    return False


def read_state(folder: RunFolder) -> FolderState:
    """A paused run that has been started again is `running` at once, though it may still be loading."""
    was_locked = _is_locked(folder)
    written = folder.summary().get("status")
    if written in ("done", "diverged"):
        return written
    # The lock is looked at before and after the summary, so that a run that starts or ends meanwhile is not `killed`.
    if was_locked or _is_locked(folder):
        return "running"
    if written == "running":
        return "killed"
    return "done" if not written and folder.model.is_dir() else "paused"


def note_wait(folder: RunFolder, reason: str | None) -> None:
    """Records what the run waits for, in words that follow "waiting for". None means that the wait is over."""
    with contextlib.suppress(OSError):  # the file only informs
        if reason:
            (folder.path / _WAIT_FILE).write_text(reason, encoding="utf-8")
        else:
            (folder.path / _WAIT_FILE).unlink(missing_ok=True)


def _modified_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0.0


def _training_process(folder: RunFolder) -> tuple[float, bool]:
    """Returns when the process that holds the folder's lock began, and whether that process is suspended. Returns 0
    and False for a process on another machine."""
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        inode = (folder.path / ".lock").stat().st_ino
        for line in Path("/proc/locks").read_text().splitlines():  # "1: FLOCK ADVISORY WRITE PID MAJOR:MINOR:INODE ..."
            _, kind, _, access, pid, file, *_ = line.split()
            if (kind, access) == ("FLOCK", "WRITE") and file.endswith(f":{inode}"):
                process = psutil.Process(int(pid))
                return process.create_time(), process.status() == psutil.STATUS_STOPPED
    return 0.0, False


def _as_loss(step: int, value: float | None) -> Loss:
    return Loss(step, math.nan if value is None else value)  # metrics.jsonl has null for a value that is not finite


def _data_of(folder: RunFolder) -> list[Any] | None:
    with contextlib.suppress(BadInput, OSError):
        settings = folder.stored_settings() or {}
        return [settings.get(name) for name in _DATA_SETTINGS]
    return None


class FolderReader:
    """Follows a run's folder. It reads each line of metrics once, since a month's lines take seconds."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self._tail = folder, MetricsTail(folder.metrics_file)
        self._forget()

    def _forget(self) -> None:
        self.losses: list[Loss] = []
        self.validations: list[Loss] = []
        self.latest: deque[Record] = deque(maxlen=_PACE_LINES)  # the last lines of training
        self.last_validation: Record = {}
        self._peak_rate, self._warmup_end = 0.0, 0
        self._start_loss: Loss | None = None

    def refresh(self) -> None:
        """Reads what the run has written since the last call."""
        if self._tail.was_cut():
            self._forget()
        for record in self._tail.new_records():
            self._add(record)
        self.state, self.summary = read_state(self.folder), self.folder.summary()

    def _add(self, record: Record) -> None:
        step = record["step"]
        if "val_loss" in record:
            self.validations.append(_as_loss(step, record["val_loss"]))
            self.last_validation = record
        if record["loss"] is None and "grad_norm" not in record:  # a validation alone, such as a fork's at step 0
            return
        if not self.losses:
            self._start_loss = self._loss_of_earlier_stage(step)
        self.losses.append(_as_loss(step, record["loss"]))
        self.latest.append(record)
        if record["lr"] > self._peak_rate:
            self._peak_rate, self._warmup_end = record["lr"], step

    def _loss_of_earlier_stage(self, step: int) -> Loss | None:
        """A node keeps its earlier stages. Returns the loss before `step` in the latest stage that trained up to
        there, if that stage had the same data."""
        stages = sorted(self.folder.path.glob("stages/*/metrics.jsonl"), key=_modified_at, reverse=True)
        for earlier in (RunFolder(file.parent) for file in stages):
            lines = [line for line in earlier.metrics() if line["step"] < step and line["loss"] is not None]
            if lines and _data_of(earlier) == _data_of(self.folder):
                return health.smoothed_loss([Loss(line["step"], line["loss"]) for line in lines])
            if lines:
                break
        return None

    @property
    def is_project(self) -> bool:
        return (self.folder.path / "project.json").exists()

    @property
    def step(self) -> int:
        """A run that is training, or was killed, is ahead of its summary."""
        return max(self.summary.get("step", 0), self.losses[-1].step if self.losses else 0)

    def typical(self, name: str) -> float | None:
        """Returns a metric's median over the last lines, which a stall or a restart among them does not move."""
        values = [record[name] for record in self.latest if record.get(name) is not None]
        return statistics.median(values) if values else None

    def _why_it_diverged(self) -> str | None:
        if self.state != "diverged":
            return None
        if self.validations and not math.isfinite(self.validations[-1].value):
            return "the validation loss was not a finite number"
        return "the gradients were no longer finite numbers"

    def _why_it_is_stuck(self, began_at: float, is_suspended: bool) -> Reason | None:
        if self.state == "killed":
            return Reason("The run's process is gone, and did not save as it ended.", _GO_ON)
        if self.state != "running":
            return None
        if is_suspended:
            return Reason("The run's process is suspended.", "`fg` in its terminal, or `kill -CONT`, lets it go on.")
        wait_file = self.folder.path / _WAIT_FILE
        with contextlib.suppress(OSError):
            # A process that was killed while it waited has left its file behind.
            if wait_file.stat().st_mtime >= began_at:
                return Reason(f"This node is waiting for {wait_file.read_text('utf-8', 'replace')}.")
        return None

    def is_sound(self) -> bool:
        """Whether the run's last losses show no trouble. Call `refresh` first."""
        facts = health.Facts(losses=self.losses, start_loss=self._start_loss, warmup_end=self._warmup_end)
        has_validated_well = (
            not self.validations or health.last_good_validation(self.validations) == self.validations[-1].step
        )
        is_finite = math.isfinite(self.losses[-1].value) if self.losses else True
        return has_validated_well and is_finite and health.assess(facts).state == "improving"

    def health(self) -> health.Health:
        """Call `refresh` first."""
        began_at, is_suspended = _training_process(self.folder)
        stepped_at = max(_modified_at(self.folder.metrics_file), began_at) or _modified_at(self.folder.path)
        has_stepped = self.summary.get("status") == "running" and bool(self.losses)
        line_steps = max((after["step"] - before["step"] for before, after in pairwise(self.latest)), default=1)
        facts = health.Facts(
            step=self.step,
            losses=self.losses,
            validations=self.validations,
            start_loss=self._start_loss,
            warmup_end=self._warmup_end,
            round_steps=(self.latest[-1].get("sync_every") or 1) if self.latest else 1,
            is_project=self.is_project,
            is_finished=self.state == "done",
            gave_up=self._why_it_diverged(),
            waiting=Reason("The run has saved and is paused.", _GO_ON) if self.state == "paused" else None,
            stuck=self._why_it_is_stuck(began_at, is_suspended),
            is_starting=not has_stepped,
            idle_seconds=max(0.0, time.time() - stepped_at),
            usual_idle_seconds=line_steps * (self.typical("step_seconds") or 0.0),
            slow=Reason(
                "The run's process is there, but has logged nothing.",
                "Validating, saving or compiling can take this long. If the silence lasts, look at the run's output.",
            ),
        )
        return health.assess(facts)
