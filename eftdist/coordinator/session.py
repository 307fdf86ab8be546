"""One node's connection, as the coordinator sees it, and the stream of weights and turns that goes down to it."""

import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable, Coroutine
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import msgspec

from eftdist.coordinator.history import StageHistory
from eftdist.coordinator.roll import Member
from eftdist.coordinator.shared_weights import Version
from eftdist.coordinator.stage import Upload
from eftdist.coordinator.worker import Worker
from eftdist.rounds.net import protocol as p
from eftdist.rounds.net.connection import CONNECTION_ERRORS, Connection, chunk_spans

_GIVE_WAY_SECONDS = 0.1  # the longest that a download pauses, before each chunk, for the others' turns


class Hub(Protocol):
    """What a session needs of the coordinator."""

    worker: Worker

    def changed(self) -> Awaitable[Any]:
        """Waits until something may have changed."""

    def notify(self) -> None: ...

    def uploads_to_forward(self) -> dict[int, Upload]:
        """Returns the open turn's messages by node, unless their mean will go down in their place."""

    def is_delivering(self) -> bool:
        """Whether a node that trains has yet to get a decided turn."""


async def send_fragment(hub: Hub, connection: Connection, version: Version, file: BinaryIO, size: int) -> None:
    """Sends a file's first `size` bytes. Training comes first on the coordinator's link."""
    for span in chunk_spans(size):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GIVE_WAY_SECONDS):
                while hub.is_delivering():
                    await hub.changed()
        data = os.pread(file.fileno(), span.stop - span.start, span.start)
        await connection.send(p.FragmentChunk(version.fragment, version.turn, span.start, size, data, version.checksum))


class Session:
    def __init__(
        self, hub: Hub, history: StageHistory, connection: Connection, node: int, name: str, hello: p.Hello, now: float
    ) -> None:
        self._hub, self.history, self.connection = hub, history, connection
        self.member = Member(node, name, hello, self._tell, now)
        self.own_parts: set[str] = set()  # messages that came over this connection, and need not go back
        self.delivered = 0  # the node has every turn before this one
        self.oldest_needed: int | None = None  # no turn from this one on may be deleted
        self.download: p.Download | None = None
        self.downloaded = 0  # bytes
        self.wanted_fragment: int | None = None  # that it has been asked to upload
        self.upload_seconds: float | None = None  # of its last message
        self._start: p.TakeRows | None = None  # to be sent once the turns before it have been
        self._feed: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def _spawn(self, job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def on_end(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self.connection.abort()  # the node connects again, and says where it stands
                if not isinstance(error, CONNECTION_ERRORS):
                    raise error

        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(on_end)
        return task

    def post(self, message: msgspec.Struct) -> None:
        """Sends a small message, in order, between the feed's chunks."""
        self._spawn(self.connection.send(message))

    def stop_feed(self) -> None:
        if self._feed:
            self._feed.cancel()
        self._feed = self._start = self.oldest_needed = self.download = None

    def hang_up(self, why: p.Refused | None) -> None:
        """The node closes the connection once it has heard why. With no reason, it connects again."""
        self.stop_feed()
        self.post(why or p.Refused("the coordinator, which has taken another run", may_pass=True))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _tell(self, order: p.TakeRows | p.CatchUp | p.Refused) -> None:
        if isinstance(order, p.TakeRows):
            self._start = order
            if not self._feed:
                self.oldest_needed = self.delivered = order.turn
                self._feed = self._spawn(self._feed_turns(order.turn, {}))
            self._hub.notify()
        else:
            self.stop_feed()
            self.own_parts.clear()
            self.wanted_fragment = None
            self.post(order)

    def catch_up(self, holdings: p.Holdings) -> None:
        self.stop_feed()
        self.oldest_needed = self.history.oldest
        self._feed = self._spawn(self._download_and_feed(holdings))

    def _plan_download(self, holdings: p.Holdings) -> tuple[int, dict[int, int]]:
        """Returns the open turn, and the turn up to which each fragment is current that the node should keep."""
        history, usable = self.history, {}
        for index, held in enumerate(holdings.fragments[: len(history.geometry.fragments)]):
            if held and history.is_worth_replaying(index, held[0]) and history.can_bring_up_to_date(index, *held):
                usable[index] = held[0]
        return history.head, usable

    async def _download_and_feed(self, holdings: p.Holdings) -> None:
        geometry = self.history.geometry
        head, current_to = await self._hub.worker.call(self._plan_download, holdings)
        lacking = [index for index in range(len(geometry.fragments)) if index not in current_to]
        first_turn = self.oldest_needed = max(min([head, *current_to.values()]), self.history.oldest)
        size = sum(map(geometry.fragment_bytes, lacking))
        self.download = p.Download(first_turn, lacking, size, self.history.hash_before(first_turn) or "")
        self.downloaded = 0
        await self.connection.send(self.download)
        for index in lacking:
            while not (opened := await self._hub.worker.call(self.history.open_fragment, index)):
                await self._hub.changed()  # another node is uploading it
            version, file = opened
            with file:
                size = geometry.fragment_bytes(index)
                await send_fragment(self._hub, self.connection, version, file, size)
            current_to[index], self.downloaded = version.turn, self.downloaded + size
        await self._feed_turns(first_turn, current_to)

    async def _feed_turns(self, turn: int, current_to: dict[int, int]) -> None:
        """Sends every turn from `turn` on. `current_to` says which of them the node's fragments already contain."""
        sent: dict[str, int] = {}  # bytes, by the name of each of this turn's parts
        window = 2 * len(self.history.geometry.fragments)  # of turns that may wait in the node's memory
        while True:
            if self._start and turn >= self._start.turn:
                start, self._start = self._start, None
                await self.connection.send(start)
            elif turn < self.history.head and turn < (self.oldest_needed or 0) + window:
                decided = self.history.turns[turn]
                parts = (
                    decided.parts if turn >= current_to.get(self.history.geometry.rotation.fragment(turn), 0) else []
                )
                for part in (part for part in parts if part.name not in self.own_parts):
                    path = self.history.ledger.blob(part.blob)
                    await self._send_part(turn, part.name, path, sent, path.stat().st_size)
                names = [None if part.name in self.own_parts else part.name for part in parts]
                await self.connection.send(p.Decided(decided.decision, names, [part.blob for part in decided.parts]))
                self.own_parts -= {part.name for part in decided.parts}
                turn, sent = turn + 1, {}
            elif turn == self.history.head and (upload := self._next_to_forward(sent)):
                try:
                    await self._send_part(turn, upload.name, upload.path, sent, upload.received)
                except FileNotFoundError:  # it is becoming a blob, or its node is sending it anew
                    await self._hub.changed()
            else:
                await self._hub.changed()

    def _next_to_forward(self, sent: dict[str, int]) -> Upload | None:
        """Messages go on as their chunks arrive, so that an answer takes little longer than one upload."""
        others = (each for node, each in self._hub.uploads_to_forward().items() if node != self.member.node)
        return next((each for each in others if each.received > sent.get(each.name, 0)), None)

    async def _send_part(self, turn: int, name: str, path: Path, sent: dict[str, int], size: int) -> None:
        with path.open("rb", buffering=0) as file:
            start, sent[name] = sent.get(name, 0), size
            for span in chunk_spans(size, start, whole_size=self.history.geometry.message_bytes):
                data = os.pread(file.fileno(), span.stop - span.start, span.start)
                await self.connection.send(p.PartChunk(name, turn, span.start, data))

    def receive_chunk(self, upload: Upload, chunk: p.MessageChunk) -> None:
        """A message of the wrong size is not kept. It counts as having come, and screening then rejects it."""
        if upload.done_at:
            return
        if upload.size == self.history.geometry.message_bytes:
            if chunk.offset != upload.received or chunk.offset + len(chunk.data) > upload.size:
                raise msgspec.ValidationError("a chunk is out of place")
            with upload.path.open("ab") as file:
                file.write(chunk.data)
            upload.received += len(chunk.data)
        if upload.received in (0, upload.size):
            upload.done_at = time.monotonic()
            self.own_parts.add(upload.name)
            self.post(p.Uploaded(chunk.turn))
