"""Notices a rank that is dead or frozen, and names it. The others would otherwise wait in a collective.

Each rank forks a monitor, which launches no kernels. Threads would not do: Inductor's launcher holds the GIL while it
waits for room in the GPU's queue, so a stalled peer would silence them, and the wrong rank would be blamed.
"""

import contextlib
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from multiprocessing.connection import Connection
from typing import NamedTuple

import psutil
import torch.distributed as dist

from eftdist import processes
from eftdist.launcher.rendezvous import Rendezvous, StoreAddress
from eftdist.launcher.world import World

_TICK = 1.0  # seconds
_SURELY_SILENT = 3  # ticks, once a connection has broken
_SURELY_DEAD = _SURELY_SILENT + 1  # later, since NCCL aborts a rank for the loss of another node
_TO_LEAVE = 3  # ticks that a rank gets to act on a verdict
VERDICT_SECONDS = (_SURELY_DEAD + 3) * _TICK  # the longest that a broken connection goes unexplained


@dataclass(frozen=True)
class _Watch:
    store: StoreAddress
    rank: int
    names: list[str]  # of all ranks
    leaders: list[int]  # each node's first rank
    pids: dict[int, int]  # of this node's ranks
    timeout: float


class _Suspect(NamedTuple):
    overdue: float  # ticks past the limit that applies to it
    ticks: int
    rank: int


def _in_background(task: Callable[[], object]) -> threading.Thread:
    """Runs `task` in a thread, since a call to the store blocks while its host is frozen and raises once it is gone."""

    def run() -> None:
        with contextlib.suppress(RuntimeError, EOFError, OSError):
            task()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


def _process_status(pid: int) -> str:
    try:
        return psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_ZOMBIE


class _Monitor:
    """Watches this node's ranks through the kernel, and other nodes through heartbeats: in each tick a node's first
    rank adds 1 to its count in the store, and rank 0 takes it away, so a growing count means that rank 0 is silent.

    Silence is measured in the monitor's own ticks, so that suspending the whole run (Ctrl-Z) accuses nobody."""

    def __init__(self, watch: _Watch, rank: Connection) -> None:
        self._watch, self._rank = watch, rank
        self._silence: Counter[int] = Counter()  # ticks, by rank
        self._beat_silence: dict[int, int] = {}  # the same, as the last beat found it
        self._since_beat = 0
        self._alarm = threading.Event()  # a connection has broken somewhere
        self._decided = threading.Event()
        self._verdict = ""

    @cached_property
    def _store(self) -> dist.Store:
        """Connects early, because looking up a host's name can take longer than an announcement may."""
        return self._watch.store.connect()

    def verdict(self) -> str:
        """Waits until a rank is lost, or another has announced why the run ends."""
        watch = self._watch
        beats = len(watch.leaders) > 1 and watch.rank in watch.leaders
        for task in (lambda: self._store, self._await_verdict, self._await_alarm, *[self._beat] * beats):
            _in_background(task)
        while not self._decided.wait(_TICK):
            self._since_beat += beats
            if accusation := self._accusation():
                _in_background(lambda: self._decide(_announce(self._store, accusation))).join(_TICK)
                self._decide(accusation)
        return self._verdict

    def _decide(self, verdict: str) -> None:
        self._verdict = self._verdict or verdict
        self._decided.set()

    def _await_verdict(self) -> None:
        store = self._watch.store.connect(timedelta(days=1))
        while not self._decided.is_set():
            with contextlib.suppress(dist.DistStoreError):  # the day is over
                self._decide(store.get("verdict").decode())

    def _await_alarm(self) -> None:
        self._rank.recv()
        self._raise_alarm()

    def _raise_alarm(self) -> None:
        if not self._alarm.is_set():
            self._alarm.set()
            _in_background(lambda: self._store.set("alarm", ""))

    def _beat(self) -> None:
        try:
            store = self._watch.store.connect()
            while True:
                self._beat_silence = self._send_beat(store) if self._watch.rank else self._take_beats(store)
                self._since_beat = 0
                time.sleep(_TICK)
        finally:
            self._alarm.set()  # the store is gone

    def _send_beat(self, store: dist.Store) -> dict[int, int]:
        return {0: store.add(f"beat/{self._watch.rank}", 1) - 1}

    def _take_beats(self, store: dist.Store) -> dict[int, int]:
        if store.check(["alarm"]):
            self._alarm.set()
        silence = {}
        for leader in self._watch.leaders[1:]:
            beats = store.add(f"beat/{leader}", 0)
            store.add(f"beat/{leader}", -beats)
            silence[leader] = 0 if beats else self._beat_silence.get(leader, 0) + 1
        return silence

    def _accusation(self) -> str | None:
        limit = _SURELY_SILENT if self._alarm.is_set() else max(self._watch.timeout / _TICK, _SURELY_SILENT)
        # Where the store does not answer, rank 0 is out of reach.
        silences = [*self._beat_silence.items(), (0, self._since_beat)]
        suspects = [_Suspect(ticks - limit, ticks, rank) for rank, ticks in silences if ticks >= limit]
        for rank, pid in self._watch.pids.items():
            status = _process_status(pid)
            dead = status in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
            frozen = status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            self._silence[rank] = (self._silence[rank] + 1) * (dead or frozen)
            if dead:
                self._raise_alarm()
            if (overdue := self._silence[rank] - (_SURELY_DEAD if dead else limit)) >= 0:
                suspects.append(_Suspect(overdue, self._silence[rank], rank))
        if not suspects:
            return None
        # A tie goes to the other nodes, which come first: their silence is seen up to a beat late.
        _, ticks, rank = max(suspects, key=lambda suspect: suspect.overdue)
        return f"lost {self._watch.names[rank]}: it is dead, frozen or cut off, and was silent for {ticks} s"


def _announce(store: dist.Store, verdict: str) -> str:
    """Publishes why the run ends, and returns the first reason that any rank published."""
    return store.compare_set("verdict", "", verdict).decode()


def _monitor(rank: Connection, listener: socket.socket | None, speak_for_rank: Callable[[str], None]) -> None:
    for number in processes.PAUSE_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # they come to the whole process group, and the rank has yet to save
    if listener:
        listener.close()
    parent = os.getppid()
    verdict = _Monitor(rank.recv(), rank).verdict()
    rank.send(verdict)
    time.sleep(_TO_LEAVE * _TICK)  # a rank that leaves ends this process
    speak_for_rank(verdict)
    os.kill(parent, signal.SIGKILL)


class Watchdog:
    """A rank's end of its monitor. Make it before the rank starts threads or grows, since it forks."""

    def __init__(self, listener: socket.socket | None, speak_for_rank: Callable[[str], None]) -> None:
        """The monitor calls `speak_for_rank` with the verdict, before it kills a rank that cannot leave by itself."""
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = processes.start(_monitor, theirs, listener, speak_for_rank, cuda=False)
        theirs.close()
        self._store: dist.Store | None = None

    def watch(self, rendezvous: Rendezvous, world: World, timeout: float, give_up: Callable[[str], None]) -> None:
        self._store = rendezvous.store.clone()
        names = [world.name(rank) for rank in range(world.size)]
        self._pipe.send(_Watch(rendezvous.store_address, world.rank, names, world.leaders, world.local_pids(), timeout))
        _in_background(lambda: give_up(self._pipe.recv()))

    def announce(self, verdict: str) -> None:
        """Tells the other nodes why the run ends, unless somebody has. It doesn't wait on a store that is frozen."""
        if store := self._store:
            _in_background(lambda: _announce(store, verdict)).join(_TICK)

    def await_verdict(self) -> None:
        """Call this after a broken connection. It returns only if no rank turns out to be lost."""
        if self._store:
            with contextlib.suppress(OSError):  # the monitor has been stopped
                self._pipe.send("alarm")
                time.sleep(VERDICT_SECONDS)

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
