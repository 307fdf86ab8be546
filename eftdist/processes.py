"""Child processes that end with their parent, the signals that ask a run to pause, and output that cannot end it."""

import ctypes
import io
import multiprocessing
import os
import select
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from typing import Any

PAUSE_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1
_READER_SECONDS = 2  # how long output waits for a reader that has stopped


class _LossyOutput(io.FileIO):
    """Drops what cannot be written: to a closed pipe, a terminal that has hung up, a full disk or a stalled reader."""

    _stalled = False

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        with suppress(OSError):
            while rest:
                self._stalled = not select.select([], [self], [], 0 if self._stalled else _READER_SECONDS)[1]
                if self._stalled:
                    break
                rest = rest[os.write(self.fileno(), rest[: select.PIPE_BUF]) :]  # a pipe with room takes that at once
        return len(data)


def make_output_lossy() -> None:
    """For a process whose work matters more than what it prints. Streams that a caller has replaced stay theirs."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:  # or the next file to be opened would get the output
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        stream = getattr(sys, name)
        if stream and stream is getattr(sys, f"__{name}__"):
            lossy = io.BufferedWriter(_LossyOutput(descriptor, "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(lossy, stream.encoding, "backslashreplace", line_buffering=True))


def _heeded_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in PAUSE_SIGNALS if not (number == signal.SIGHUP and under_nohup)]


def die_with_parent(parent: int) -> None:
    """The kernel does it, so it works after SIGKILL, and on a child that is frozen."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _child(parent: int, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    die_with_parent(parent)
    for number in _heeded_signals():
        signal.signal(number, signal.SIG_DFL)
    make_output_lossy()
    function(*arguments)


def start(function: Callable[..., Any], *arguments: Any, cuda: bool) -> BaseProcess:
    """A fork skips ten seconds of imports and shares their memory, but CUDA doesn't survive one."""
    context: Any = multiprocessing.get_context("spawn" if cuda else "fork")
    process = context.Process(target=_child, args=(os.getpid(), function, arguments))
    process.start()
    return process


@contextmanager
def on_pause_signals(handler: Callable[[int], None]) -> Iterator[None]:
    before = {number: signal.signal(number, lambda number, _: handler(number)) for number in _heeded_signals()}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
