"""A process that makes windows ahead of the training loop. A thread would share the loop's interpreter lock."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe

from eftdist import processes
from eftdist.data.stream.streamed import StreamedSource
from eftdist.data.stream.windows import WindowStart
from eftdist.errors import Failure, gist

_WINDOWS_AHEAD = 4
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 60.0  # seconds between tries
_IDLE_SECONDS = 5.0  # between looks at the cache, from which windows may be deleted
_NICENESS = 10


@dataclass(frozen=True)
class Demand:
    """What a run will still take from one source."""

    source: StreamedSource
    start: WindowStart  # of the first window that the run has not loaded
    rows: int  # from that window's first row to the run's end


def _survey(demands: Sequence[Demand]) -> tuple[tuple[StreamedSource, WindowStart] | None, list[str]]:
    """Finds the missing window that is needed soonest, and the cache's keys of the windows that are ready."""
    missing, ready = [], []
    for demand in demands:
        start, rows = demand.start, demand.rows
        for distance in range(_WINDOWS_AHEAD):
            if rows <= 0:
                break
            info = demand.source.info(start)
            if info is None:
                missing.append((distance, demand.source, start))
                break
            ready.append(demand.source.key(start))
            start, rows = info.next or WindowStart(), rows - info.rows
    if not missing:
        return None, ready
    _, source, start = min(missing, key=lambda each: each[0])
    return (source, start), ready


class Producer:
    """The training loop's end of the process, which is started only once a window is missing."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection | None = None
        self._sources: list[StreamedSource] = []  # those that the process has been sent
        self._places: list[tuple[int, WindowStart, int]] = []
        self._trouble: str | None = None

    def want(self, demands: Sequence[Demand]) -> None:
        self._receive()
        if self._connection is None:
            missing, _ = _survey(demands)
            if missing is None:
                return
            self._start()
        assert self._connection
        new_sources = [demand.source for demand in demands if demand.source not in self._sources]
        self._sources += new_sources
        places = [(self._sources.index(demand.source), demand.start, demand.rows) for demand in demands]
        if places != self._places:
            self._places = places
            with suppress(OSError):  # the next `_receive` finds that the process has ended
                self._connection.send((new_sources, places))

    @property
    def trouble(self) -> str | None:
        """Why no window is being made just now, if none is."""
        self._receive()
        return self._trouble

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            arguments = ["-m", __name__, str(theirs.fileno()), str(os.getpid())]
            # Its own process group keeps Ctrl-C from it. -P keeps a user's own files from shadowing our imports.
            self._process = subprocess.Popen(
                [sys.executable, "-P", *arguments],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                process_group=0,
            )

    def _receive(self) -> None:
        try:
            while self._connection and self._connection.poll():
                self._trouble = self._connection.recv()
        except (EOFError, OSError):
            self.close()
            self._trouble = (
                "the process that makes the rows has ended, perhaps for lack of memory, and is started again"
            )

    def close(self) -> None:
        if self._process and self._connection:
            self._process.kill()
            self._process.wait()
            self._connection.close()
        self._process = self._connection = None
        self._sources, self._places = [], []


def _produce(connection: Connection) -> None:
    sources: list[StreamedSource] = []
    demands: list[Demand] = []
    pause, retry_pause = _IDLE_SECONDS, _FIRST_PAUSE
    while True:
        while connection.poll(pause):
            new_sources, places = connection.recv()
            sources += new_sources
            demands = [Demand(sources[index], start, rows) for index, start, rows in places]
            pause = 0
        missing, ready = _survey(demands)
        pause = _IDLE_SECONDS
        if missing is None:
            continue
        source, start = missing
        try:
            source.make(start, keep=ready)
        except Exception as error:  # whatever has failed, the run must be told, and can wait
            connection.send(str(error) if isinstance(error, Failure) else gist(error))
            pause, retry_pause = retry_pause, min(2 * retry_pause, _LONGEST_PAUSE)
        else:
            connection.send(None)
            pause, retry_pause = 0, _FIRST_PAUSE


if __name__ == "__main__":
    processes.die_with_parent(int(sys.argv[2]))
    os.nice(_NICENESS)
    os.environ["HF_HUB_VERBOSITY"] = "error"  # the run says why it waits, once
    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    with suppress(EOFError, ConnectionError):
        _produce(Connection(int(sys.argv[1])))
