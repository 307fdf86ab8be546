"""Serves the roll on a socket: for `eftdist coordinate`, and beside node 0's ranks."""

import contextlib
import secrets
import socket
import threading
import time
from collections.abc import Callable

from eftdist.membership.channel import Channel, Note, in_background, serve
from eftdist.membership.roll import Roll

_TICK = 0.2  # seconds


class Coordinator:
    def __init__(self, listener: socket.socket, secret: bytes, log: Callable[[str], None]) -> None:
        self._roll = Roll(bool(secret), lambda: secrets.token_hex(8), log)
        self._lock = threading.Lock()
        self._clock = 0.0  # counted in ticks, so that a coordinator that was suspended accuses nobody
        in_background(serve, listener, secret, self._attend)

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        while not until():
            began = time.monotonic()
            time.sleep(_TICK)
            with self._lock:
                self._clock += min(time.monotonic() - began, 5 * _TICK)
                self._roll.tick(self._clock)

    def is_idle(self) -> bool:
        return not self._roll.members

    def _attend(self, channel: Channel, hello: Note) -> None:
        def tell(note: Note) -> None:
            with contextlib.suppress(OSError):  # its silence will show
                channel.send(note)

        channel.socket.settimeout(3 * hello["timeout"])  # only to end this thread: the roll has dropped it by then
        with self._lock:
            member = self._roll.enrol(hello, tell, self._clock)
        try:
            while member:
                note = channel.receive().note
                with self._lock:
                    if self._roll.members.get(hello["node"]) is member:
                        self._roll.hear(member, note, self._clock)
        finally:
            with self._lock:
                if member:
                    self._roll.drop(member, "lost")
                    self._roll.tick(self._clock)
