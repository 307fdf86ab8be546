"""Starts child processes that die with their parent, handles pause signals, and makes printing safe from errors."""

import ctypes
import io
import multiprocessing
import os
import select
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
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
                rest = rest[os.write(self.fileno(), rest[: select.PIPE_BUF]) :]  # a write this small cannot block
        return len(data)


def make_output_lossy() -> None:
    """Makes stdout and stderr drop output instead of raising or blocking, unless the caller has replaced them."""
    # Fill any closed standard descriptor, or the next file to be opened would take it and receive the output.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        stream = getattr(sys, name)
        if stream and stream is getattr(sys, f"__{name}__"):
            lossy = io.BufferedWriter(_LossyOutput(descriptor, "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(lossy, stream.encoding, "backslashreplace", line_buffering=True))


def _handled_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in PAUSE_SIGNALS if not (number == signal.SIGHUP and under_nohup)]


def die_with_parent(parent: int) -> None:
    """Has the kernel kill this process when its parent dies. That works after SIGKILL, and on a frozen child."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _child(parent: int, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    die_with_parent(parent)
    for number in _handled_signals():
        signal.signal(number, signal.SIG_DFL)
    make_output_lossy()
    function(*arguments)


def start(function: Callable[..., Any], *arguments: Any, cuda: bool) -> BaseProcess:
    """Forks, which skips ten seconds of imports and shares their memory. CUDA cannot be forked, so it spawns."""
    context: Any = multiprocessing.get_context("spawn" if cuda else "fork")
    process = context.Process(target=_child, args=(os.getpid(), function, arguments))
    process.start()
    return process


@contextmanager
def _handling_pause_signals(handler: Any) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in _handled_signals()}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def on_pause_signals(handler: Callable[[int], None]) -> AbstractContextManager[None]:
    return _handling_pause_signals(lambda number, _: handler(number))


def ended_by_pause_signals() -> AbstractContextManager[None]:
    return _handling_pause_signals(signal.SIG_DFL)


def keep_freed_memory(largest: int) -> None:
    """glibc gives each large temporary back to the kernel, and faulting it in again can take longer than computing it.
    This keeps those of up to `largest` bytes, which may be 32 MiB at most."""
    trim_threshold, mmap_threshold = -1, -3  # from malloc.h
    ctypes.CDLL(None).mallopt(trim_threshold, 8 * largest)
    ctypes.CDLL(None).mallopt(mmap_threshold, largest)
