"""The coordinator's slow work on its disk, in threads, so that the connections stay served."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any


class Worker:
    def __init__(self, on_done: Callable[[], None], on_disk_error: Callable[[OSError], None]) -> None:
        self._on_done, self._on_disk_error = on_done, on_disk_error
        # A decision need not wait for the turn before it to be applied, nor for a snapshot.
        self._threads = {name: ThreadPoolExecutor(1) for name in ("turns", "weights", "snapshots")}
        self._jobs: set[asyncio.Future[Any]] = set()

    def call(self, function: Callable[..., Any], *arguments: Any, thread: str = "turns") -> Awaitable[Any]:
        return asyncio.get_running_loop().run_in_executor(self._threads[thread], function, *arguments)

    def in_background(self, job: Awaitable[Any]) -> asyncio.Future[Any]:
        future = asyncio.ensure_future(job)
        self._jobs.add(future)
        future.add_done_callback(self._on_end)
        return future

    def _on_end(self, future: asyncio.Future[Any]) -> None:
        self._jobs.discard(future)
        error = None if future.cancelled() else future.exception()
        if isinstance(error, OSError):
            self._on_disk_error(error)
        elif error:
            raise error
        else:
            self._on_done()

    async def settle(self) -> None:
        """Waits for the work that is under way."""
        await asyncio.gather(*self._jobs, return_exceptions=True)
