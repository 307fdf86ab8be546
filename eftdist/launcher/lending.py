"""When a machine that is lent may train: within `--hours`, and under `--when-idle` while nothing else needs its GPU."""

import math
import re
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil

from eftdist.errors import BadInput, Paused
from eftdist.launcher.hardware import Machine, nvidia_smi, probe
from eftdist.launcher.placement import Placement
from eftdist.reporter import Reporter
from eftdist.units import parse_hours

BUSY_PERCENT = 25  # of a GPU's time. A desktop with a video takes less, and a game takes more
HELD_SHARE = 0.4  # of a GPU's memory. A game in the background holds it without being busy
READINGS = 5  # in a row, which must all be busy, since opening a window keeps a GPU busy for a moment
READING_SECONDS = 1.0
LOOK_SECONDS = 10.0
QUIET_SECONDS = 120.0  # before coming back, so that a loading screen does not count as the end of a game
_MOST_TIME_STOPPED = 0.03  # of the ranks' time


class _Use(NamedTuple):
    """One GPU's use by all programs together."""

    percent: int
    used_mib: int
    total_mib: int


def _minute_of_day() -> int:
    now = time.localtime()
    return 60 * now.tm_hour + now.tm_min


@contextmanager
def _stopped(pids: Sequence[int]) -> Iterator[None]:
    def send(number: signal.Signals) -> None:
        for pid in pids:
            with suppress(psutil.NoSuchProcess):
                psutil.Process(pid).send_signal(number)

    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)


def _stays_busy(read_percent: Callable[[], int]) -> bool:
    for _ in range(READINGS):
        if read_percent() < BUSY_PERCENT:
            return False
        time.sleep(READING_SECONDS)
    return True


@dataclass
class Lending:
    hours: str | None = None
    when_idle: bool = False
    uuids: tuple[str, ...] = ()  # of the GPUs to watch; all of them, for a node that trains on its CPU
    _next_look: float = 0.0  # by time.monotonic()

    def can_watch(self) -> bool:
        return bool(self._uses())

    def _ask(self, *arguments: str) -> str:
        which = ["-i", ",".join(f"GPU-{uuid}" for uuid in self.uuids)] if self.uuids else []
        answer = nvidia_smi(*arguments, *which)
        return answer.stdout if answer else ""

    def _uses(self) -> list[_Use]:
        table = self._ask("--query-gpu=utilization.gpu,memory.used,memory.total", "--format=csv,noheader,nounits")
        return [_Use(*map(int, row)) for row in re.findall(r"^(\d+), (\d+), (\d+)\s*$", table, re.MULTILINE)]

    def _whole_percent(self) -> int:
        return max((use.percent for use in self._uses()), default=0)

    def _others_percent(self, ranks: Sequence[int]) -> int | None:
        """Returns the share of a GPU's time that other processes take, or None if the driver does not list the ranks.

        Unlike --query-compute-apps, pmon also lists graphics processes, which games are."""
        table = self._ask("pmon", "-c", "1", "-s", "u")
        rows = re.findall(r"^ *(\d+) +(\d+) +\S+ +(\d+|-) ", table, re.MULTILINE)  # gpu, pid, type, sm
        if not any(int(pid) in ranks for _, pid, _ in rows):
            return None
        others = [(gpu, int(percent)) for gpu, pid, percent in rows if int(pid) not in ranks and percent != "-"]
        return max(sum(percent for gpu, percent in others if gpu == each) for each, _, _ in rows)

    def _outside_hours(self) -> str | None:
        if not self.hours:
            return None
        start, end = parse_hours(self.hours)
        is_within = (_minute_of_day() - start) % 1440 < (end - start) % 1440
        return None if is_within else f"this machine trains only during {self.hours}"

    def _is_busy_beside(self, ranks: Sequence[int]) -> bool:
        self._next_look = time.monotonic() + LOOK_SECONDS
        if self._others_percent(ranks) is not None:
            return _stays_busy(lambda: self._others_percent(ranks) or 0)
        if self._whole_percent() < BUSY_PERCENT:
            return False
        # Under WSL2, and in a container, only the whole GPU's load is known. It is others' while the ranks stand still.
        began = time.monotonic()
        with _stopped(ranks):
            is_busy = _stays_busy(self._whole_percent)
        self._next_look = max(self._next_look, began + (time.monotonic() - began) / _MOST_TIME_STOPPED)
        return is_busy

    def why_to_pause(self, ranks: Sequence[int]) -> str | None:
        """`ranks` are process ids. It may be called at any pace, and asks the driver only now and then."""
        if reason := self._outside_hours():
            return reason
        is_due = self.when_idle and time.monotonic() >= self._next_look
        return "another program is busy on the GPU" if is_due and self._is_busy_beside(ranks) else None

    def why_to_wait(self) -> str | None:
        """For a node whose ranks are not running."""
        if (reason := self._outside_hours()) or not self.when_idle:
            return reason
        if _stays_busy(self._whole_percent):
            return "another program is busy on the GPU"
        is_held = any(use.used_mib > HELD_SHARE * use.total_mib for use in self._uses())
        return f"other programs hold more than {HELD_SHARE:.0%} of the GPU's memory" if is_held else None

    def wait(self, reporter: Reporter, gives_up: Callable[[], bool], said: str | None = None) -> bool:
        """Returns whether the machine may train now. `said` is the reason for which its ranks have just paused."""
        free_at = time.monotonic() + QUIET_SECONDS if said and not self._outside_hours() else -math.inf
        next_look = -math.inf
        while not gives_up():
            if time.monotonic() >= next_look:
                reason, next_look = self.why_to_wait(), time.monotonic() + LOOK_SECONDS
                if not reason and time.monotonic() >= free_at:
                    return not gives_up()
                if reason and reason != said:
                    reporter.note(f"Waiting, since {reason}.")
                    said = reason
                if reason and not self._outside_hours():
                    free_at = time.monotonic() + QUIET_SECONDS
            time.sleep(min(0.2, LOOK_SECONDS))
        return False


def machine_when_idle(
    values: dict[str, Any], machine: Machine, placement: Placement, reporter: Reporter, began: float
) -> Machine:
    """Refuses terms of lending that cannot be kept. Then waits until the machine is free, since preparing the data
    takes its link and its cores, and a run that was planned beside a game might not fit."""
    stops_others = placement.local_rank is not None or (placement.nodes > 1 and "min_nodes" not in values)
    if stops_others and (values.get("hours") or values.get("when_idle")):
        raise BadInput(
            "--hours and --when-idle need eftdist's own launcher and, on several nodes, --invite or --min-nodes, "
            "so that the others train on"
        )
    lending = Lending(values.get("hours"), values.get("when_idle", False), machine.uuids)
    if not (lending.hours or lending.when_idle):
        return machine
    deadline = began + values.get("time_limit", math.inf)
    if lending.when_idle and not lending.can_watch():
        raise BadInput(
            "--when-idle needs nvidia-smi to report a GPU's load, and nvidia-smi reports none here. Use --hours."
        )
    if not lending.wait(reporter, lambda: time.monotonic() > deadline):
        raise Paused("the time limit came before this machine was free to train")
    return probe()
