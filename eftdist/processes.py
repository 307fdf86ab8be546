"""Child processes that end when their parent does, and the signals that ask a run to pause."""

import ctypes
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

PAUSE_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_PR_SET_PDEATHSIG = 1


def die_with_parent(parent: int) -> None:
    """The kernel does it, so it works after SIGKILL, and on a child that is frozen."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _child(parent: int, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    die_with_parent(parent)
    for number in PAUSE_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    function(*arguments)


def start(function: Callable[..., Any], *arguments: Any, cuda: bool) -> BaseProcess:
    """A fork skips ten seconds of imports and shares their memory, but CUDA doesn't survive one."""
    context: Any = multiprocessing.get_context("spawn" if cuda else "fork")
    process = context.Process(target=_child, args=(os.getpid(), function, arguments))
    process.start()
    return process


@contextmanager
def on_pause_signals(handler: Callable[[int], None]) -> Iterator[None]:
    before = {number: signal.signal(number, lambda number, _: handler(number)) for number in PAUSE_SIGNALS}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
