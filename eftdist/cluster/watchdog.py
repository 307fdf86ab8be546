"""Notices a rank that is dead or frozen, and names it. The others would otherwise wait in a collective."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

from eftdist.cluster.world import World

_TICK = 1.0  # seconds
_SURELY_SILENT = 3  # ticks, once a connection has broken


class Watchdog:
    """Every rank counts up in the store, and watches the others' counts. Silence is measured in this process's own
    ticks, so that suspending the whole run (Ctrl-Z) accuses nobody."""

    def __init__(self, store: Any, world: World, seconds: float, give_up: Callable[[str], None]) -> None:
        self._world, self._give_up, self._limit = world, give_up, max(seconds / _TICK, _SURELY_SILENT)
        self._store = store.clone()
        self._keys = [f"beat/{rank}" for rank in range(world.size)]
        self._store.add(self._keys[world.rank], 1)
        self._beats: list[bytes] = [b""] * world.size
        self._silence = [0] * world.size
        self._verdict: str | None = None
        self._stopped = threading.Event()
        for task in (self._beat, self._watch) if world.size > 1 else ():
            threading.Thread(target=task, daemon=True).start()

    def _beat(self) -> None:
        """Apart from `_watch`, because any of these calls blocks while the store's host is frozen."""
        with contextlib.suppress(RuntimeError):  # the store is gone, which `_watch` sees as silence
            while not self._stopped.wait(_TICK / 3):
                self._store.add(self._keys[self._world.rank], 1)
                if self._store.check(["verdict"]):
                    self._verdict = self._store.get("verdict").decode()
                if self._store.check(self._keys):
                    self._beats = self._store.multi_get(self._keys)

    def _watch(self) -> None:
        before = self._beats
        while not self._stopped.wait(_TICK):
            now = self._beats
            self._silence = [(ticks + 1) * (a == b) for ticks, a, b in zip(self._silence, before, now, strict=True)]
            before = now
            if verdict := self._verdict or self._accuse(self._limit):
                self._give_up(verdict)

    def _accuse(self, ticks: float) -> str | None:
        longest = max(self._silence)
        if longest < ticks:
            return None
        # Where even this rank's own count stands still, it is the store that is out of reach, and rank 0 with it.
        silent = [0] if self._silence[self._world.rank] == longest else [self._silence.index(longest)]
        return f"lost {self._world.name(silent[0])}: it is dead, frozen or cut off, and was silent for {longest} s"

    def announce(self, verdict: str) -> None:
        """Tells the other nodes why the run ends, unless somebody has. It doesn't wait on a store that is frozen."""

        def tell() -> None:
            with contextlib.suppress(RuntimeError):
                self._store.compare_set("verdict", "", verdict)

        messenger = threading.Thread(target=tell, daemon=True)
        messenger.start()
        messenger.join(_TICK)

    def explain(self) -> str | None:
        """After a broken connection: who went away, once that shows."""
        deadline = time.monotonic() + (_SURELY_SILENT + 2) * _TICK
        while time.monotonic() < deadline and not (self._verdict or self._accuse(_SURELY_SILENT)):
            time.sleep(_TICK / 10)
        return self._verdict or self._accuse(_SURELY_SILENT)

    def stop(self) -> None:
        self._stopped.set()
