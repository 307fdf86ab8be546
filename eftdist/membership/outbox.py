"""Frames on their way to one other node, sent by a thread of their own."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable

from eftdist.membership.channel import Address, Channel, Frame, Note, in_background

_LEAST_CHUNK, _MOST_CHUNK = 2**12, 2**24  # bytes
_CHUNK_SECONDS = 0.02


class Outbox:
    def __init__(self, address: Address, secret: bytes, hello: Note, timeout: float) -> None:
        self._connect = lambda: Channel.call(address, secret, timeout)
        self._hello, self._timeout = hello, timeout
        self._jobs: queue.SimpleQueue[Callable[[Channel], None] | None] = queue.SimpleQueue()
        self._channel: Channel | None = None
        self._abandoned = threading.Event()
        self._thread = in_background(self._work)

    @property
    def bytes_sent(self) -> int:
        return self._channel.bytes_sent if self._channel else 0

    def put(self, frame: Frame) -> None:
        if self._thread.is_alive():
            self._jobs.put(lambda channel: channel.send(*frame))

    def put_bulk(self, content: memoryview) -> None:
        """In chunks, each confirmed before the next, and sized to cross the link in a moment. So no queue builds up
        on the link for the turns' messages to wait in."""

        def stream(channel: Channel) -> None:
            rest, size, quickest = content, _LEAST_CHUNK, float("inf")
            while rest:
                began = time.monotonic()
                channel.send({"bulk": True}, bytes(rest[:size]))
                channel.receive()
                rest, seconds = rest[size:], time.monotonic() - began
                quickest = min(quickest, seconds)
                growth = min(2.0, (2 * quickest + _CHUNK_SECONDS) / seconds)
                size = min(max(int(size * growth), _LEAST_CHUNK), _MOST_CHUNK)

        self._jobs.put(stream)

    def _work(self) -> None:
        """A failure ends it quietly: the receiver lacks the frame, and the coordinator decides what that means."""
        deadline = time.monotonic() + self._timeout
        while not self._channel and not self._abandoned.is_set() and time.monotonic() < deadline:
            try:
                self._channel = self._connect()
            except OSError:
                self._abandoned.wait(0.5)
        if channel := self._channel:
            with contextlib.suppress(OSError), contextlib.closing(channel):
                channel.send(self._hello)
                while job := self._jobs.get():
                    job(channel)
                channel.socket.shutdown(socket.SHUT_WR)
                channel.socket.recv(1)  # the other end closes once it has read everything

    def end(self) -> None:
        """After what it holds."""
        self._jobs.put(None)

    def wait(self) -> None:
        self._thread.join()

    def abandon(self) -> None:
        self._abandoned.set()
        self.end()
        if self._channel:
            self._channel.close()
