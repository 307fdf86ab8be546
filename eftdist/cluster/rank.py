"""The life of one rank's process: it meets the others, trains, and says how that ended."""

import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import torch
import torch.distributed as dist

from eftdist import processes
from eftdist.cluster.placement import Placement
from eftdist.cluster.rendezvous import meet
from eftdist.cluster.watchdog import Watchdog
from eftdist.cluster.world import Team
from eftdist.engines.plan import Plan
from eftdist.errors import Exit, Failure, gist
from eftdist.reporter import Reporter
from eftdist.train.job import Job
from eftdist.train.loop import train
from eftdist.train.startup import start_run

_LINGER = 2.5  # seconds that rank 0 keeps the store up after a failure, for the other nodes to read the cause


@dataclass(frozen=True)
class Outcome:
    code: Exit
    message: str | None = None
    knock_on: bool = False  # it only follows from another rank's trouble


def _memory_hint(job: Job, placement: Placement) -> str:
    plan = Plan(job.settings, job.machine, job.llama.vocab_size, placement.ranks, placement.local_ranks)
    if (rows := plan.micro_batch()) > 1:
        return f"out of memory at {rows} rows a pass. Try --micro-batch-size {rows // 2}, with --resume."
    more = "more ranks, " if job.settings.activation_checkpointing else "--activation-checkpointing, more ranks, "
    return f"out of memory at --micro-batch-size 1. Try {more}or a shorter --seq-len."


def _out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def run_rank(
    job: Job,
    placement: Placement,
    local_rank: int,
    listener: socket.socket | None,
    began: float,
    reporter: Reporter,
    tell: Callable[[Outcome], None],
) -> NoReturn:
    """Ends the process, without waiting on collectives that a lost rank has left hanging."""
    reporter = Reporter() if local_rank else reporter
    watchdog: Watchdog | None = None
    leaving = threading.Lock()

    def leave(outcome: Outcome, announcement: str | None = None) -> NoReturn:
        leaving.acquire()  # the watchdog and the loop may both get here
        if watchdog and announcement:
            watchdog.announce(announcement)
        reporter.close()
        tell(outcome)
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(_LINGER if outcome.message and placement.nodes > 1 and not placement.node + local_rank else 0)
        os._exit(outcome.code)

    def lost(verdict: str) -> NoReturn:
        leave(Outcome(Exit.FAILED, verdict, knock_on=True), verdict)

    try:
        met = meet(placement, local_rank, listener, job.settings.join_timeout, reporter)
        team = Team(met, placement, local_rank, job.machine.gpus)
        threads = os.environ.setdefault("OMP_NUM_THREADS", str(max(1, job.machine.cores // team.sharing_cores)))
        torch.set_num_threads(int(threads.split(",")[0]))
        watchdog = Watchdog(met.store, team, job.settings.rank_timeout, lost)
        signals: list[int] = []
        deadline = began + (job.settings.time_limit or float("inf"))
        with processes.on_pause_signals(signals.append):
            run = start_run(job, team, reporter)
            code = train(run, lambda: bool(signals) or time.monotonic() > deadline)
            team.gather(None)
            watchdog.stop()
            team.sum(0)  # rank 0 holds the store, so it leaves only when nobody needs that
            leave(Outcome(code))
    except Failure as error:  # every rank raises these alike
        leave(Outcome(error.code, str(error)))
    except Exception as error:
        if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "/gloo/" in str(error)):
            lost((watchdog and watchdog.explain()) or f"the connection between ranks failed: {gist(error)}")
        if not _out_of_memory(error) and not isinstance(error, OSError):
            traceback.print_exc()  # a fault of ours
        message = _memory_hint(job, placement) if _out_of_memory(error) else f"{type(error).__name__}: {gist(error)}"
        leave(Outcome(Exit.FAILED, message), f"node {placement.node} failed: {message}")
