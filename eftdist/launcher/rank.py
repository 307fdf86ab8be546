"""The life of one rank's process: it meets the others, trains, and says how that ended."""

import errno
import os
import re
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from eftdist import processes
from eftdist.errors import Exit, Failure, gist
from eftdist.launcher.hardware import Machine
from eftdist.launcher.lending import Lending
from eftdist.launcher.placement import Placement
from eftdist.launcher.rendezvous import meet
from eftdist.launcher.watchdog import Watchdog
from eftdist.launcher.world import World
from eftdist.optim.fusion import CompileWarning
from eftdist.reporter import Reporter

_LINGER = 2.5  # seconds that rank 0 keeps the store up after a failure, for the other nodes to read the cause
# As the host's allocator, the driver, cuBLAS and cuDNN, and NCCL word it. Only torch's own allocator has a type for it.
_NO_MEMORY = re.compile(r"can't allocate memory|out of memory|_ALLOC_FAILED|Failed to CUDA (\w+ )?[cm]?alloc", re.I)


class Evidence(IntEnum):
    """How much a failure tells of its cause. A node reports its most telling one."""

    CAUSE = 0
    VERDICT = 1  # names a rank that was lost
    KNOCK_ON = 2  # only follows from another rank's trouble


@dataclass(frozen=True)
class ExitStatus:
    code: Exit
    message: str | None = None
    evidence: Evidence = Evidence.CAUSE


@dataclass(frozen=True)
class Rank:
    """What a rank's work is given, once all ranks have met."""

    world: World
    reporter: Reporter  # silent on all but each node's first rank
    wants_pause: Callable[[], bool]  # a signal has come, or the time is up
    restarted: bool  # by --max-restarts, or after a pause for --hours or --when-idle
    machine: Machine  # with the memory that was free as the ranks started

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Within it, a request to pause ends this process at once. It is for long work with nothing to save."""
        with processes.ended_by_pause_signals():
            if self.wants_pause():
                signal.raise_signal(signal.SIGTERM)
            yield


@dataclass(frozen=True)
class Launch:
    """The work for each of this node's ranks, and the limits that it runs under. It must pickle."""

    work: Callable[[Rank], Exit]
    placement: Placement
    machine: Machine
    join_timeout: float
    rank_timeout: float
    out_of_memory_hint: str = "out of memory."
    deadline: float = float("inf")  # by time.monotonic()
    max_restarts: int = 0
    restarted: bool = False
    lending: Lending = field(default_factory=Lending)


def _out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(_NO_MEMORY.search(str(error)))


def _lost_link(error: Exception) -> bool:
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "/gloo/" in str(error))


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        what = error.filename or "to the disk"
        return f"cannot write {what}: {error.strerror}. Once there is room, --resume goes on from the last checkpoint."
    return f"{type(error).__name__}: {gist(error)}"


def _report_compile_warnings(reporter: Reporter) -> None:
    """Shows a compiler's failure as one of the run's own warnings. Python would print it over the live view."""
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any) -> None:
        if category is CompileWarning:
            reporter.warn(str(message))
        else:
            show_others(message, category, *where)

    warnings.showwarning = show  # type: ignore[assignment]


def run_rank(
    launch: Launch,
    local_rank: int,
    listener: socket.socket | None,
    reporter: Reporter,
    tell: Callable[[ExitStatus], None],
) -> NoReturn:
    """Runs one rank's work and ends the process, without waiting on collectives that a lost rank left hanging."""
    placement, reporter = launch.placement, Reporter() if local_rank else reporter
    leaving = threading.Lock()
    _report_compile_warnings(reporter)

    def lost(verdict: str) -> ExitStatus:
        return ExitStatus(Exit.FAILED, verdict, Evidence.VERDICT)

    watchdog = Watchdog(listener, lambda verdict: tell(lost(verdict))) if placement.ranks > 1 else None

    def leave(status: ExitStatus, announcement: str | None = None) -> NoReturn:
        leaving.acquire()  # the watchdog and the loop may both get here
        if watchdog:
            watchdog.stop()
        if watchdog and announcement:
            watchdog.announce(announcement)
        reporter.close()
        tell(status)
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        time.sleep(_LINGER if status.message and placement.nodes > 1 and not placement.node + local_rank else 0)
        os._exit(status.code)

    try:
        rendezvous = meet(placement, local_rank, listener, launch.join_timeout, reporter)
        world = World(rendezvous, placement, local_rank, launch.machine)
        if world.shares_gpus and placement.local_ranks <= launch.machine.gpus:
            reporter.warn("some ranks share a GPU, so all talk over gloo. CUDA_VISIBLE_DEVICES gives a node its own.")
        threads = os.environ.setdefault("OMP_NUM_THREADS", str(max(1, launch.machine.cores // world.sharing_cores)))
        torch.set_num_threads(int(threads.split(",")[0]))
        if watchdog:
            watchdog.watch(rendezvous, world, launch.rank_timeout, lambda verdict: leave(lost(verdict)))
        signals: list[int] = []

        def wants_pause() -> bool:
            return bool(signals) or time.monotonic() > launch.deadline

        with processes.on_pause_signals(signals.append):
            code = launch.work(Rank(world, reporter, wants_pause, launch.restarted, launch.machine))
            world.gather(None)
            if watchdog:
                watchdog.stop()
            world.sum(0)  # rank 0 holds the store, so it leaves only when nobody needs that
            leave(ExitStatus(code))
    except Failure as error:  # every rank raises these alike
        leave(ExitStatus(error.code, str(error)))
    except Exception as error:
        if _lost_link(error) and not _out_of_memory(error):
            if watchdog:
                watchdog.await_verdict()
            message = f"the connection between ranks failed: {gist(error)}"
            leave(ExitStatus(Exit.FAILED, message, Evidence.KNOCK_ON), message)
        if not _out_of_memory(error) and not isinstance(error, OSError):
            traceback.print_exc()  # a fault of ours
        message = launch.out_of_memory_hint if _out_of_memory(error) else _describe(error)
        leave(ExitStatus(Exit.FAILED, message), f"node {placement.node} failed: {message}")
