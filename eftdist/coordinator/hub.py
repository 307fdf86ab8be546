"""Runs one stage over the network: it takes the nodes' messages, and has each turn decided once they are all in."""

import asyncio
import contextlib
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from eftdist.coordinator.first_weights import write_first_weights
from eftdist.coordinator.relay import MOST_NODES_FORWARDED
from eftdist.coordinator.roll import State
from eftdist.coordinator.session import Session
from eftdist.coordinator.stage import Stage, Upload
from eftdist.errors import gist
from eftdist.rounds.net import protocol as p
from eftdist.rounds.net.connection import Connection

_TICK_SECONDS = 0.2


class Hub:
    def __init__(self, stage: Stage, log: Callable[[str], None]) -> None:
        self.stage, self.history, self.roll, self._log = stage, stage.history, stage.roll, log
        self.sessions: dict[int, Session] = {}  # of the nodes that are connected
        self.trouble: str | None = None  # with the coordinator's own disk, in words that follow "waiting for"
        self.deciding = asyncio.Lock()  # no turn is decided while another task holds it
        self._uploads: dict[int, dict[int, Upload]] = defaultdict(dict)  # by turn and node
        self._drafts: dict[Session, dict[type, Path]] = defaultdict(dict)  # of the files and fragments that arrive
        self._clock = 0.0  # it stops while this process is suspended, so that no node is blamed for that time
        self._event = asyncio.Event()
        # A decision need not wait for the turn before it to be applied, nor for a snapshot.
        self._worker, self._applier, self._keeper = (ThreadPoolExecutor(1) for _ in range(3))
        self._jobs: set[asyncio.Future[Any]] = set()
        self._first_weights: asyncio.Future[Any] | None = None
        self._snapshot: asyncio.Future[Any] | None = None
        self._unanswered: dict[int, float] = {}  # by turn: when its last message had arrived
        self.task = asyncio.create_task(self._run())

    def work(self, function: Callable[..., Any], *arguments: Any) -> Awaitable[Any]:
        return asyncio.get_running_loop().run_in_executor(self._worker, function, *arguments)

    def changed(self) -> Awaitable[Any]:
        return self._event.wait()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    def uploads_to_forward(self) -> dict[int, Upload]:
        return self._uploads[self.history.head] if len(self.roll.awaited()) <= MOST_NODES_FORWARDED else {}

    def is_delivering(self) -> bool:
        training = [each for each in self.sessions.values() if each.member.state in (State.TRAINING, State.WAITING)]
        return any(each.oldest_needed is not None and each.delivered < self.history.head for each in training)

    async def settle(self) -> None:
        """Waits for the work on the disk that is under way."""
        await asyncio.gather(*self._jobs, return_exceptions=True)

    def stop(self, why: p.Refused | None = None) -> None:
        """Another stage has taken this one's place."""
        self.task.cancel()
        for session in self.sessions.values():
            session.hang_up(why)
        self.sessions = {}
        self._forget_uploads(lambda node, upload: True)

    def expel(self, name: str, why: p.Refused) -> None:
        """Drops a member's nodes at once, with whatever they have sent that is not decided yet."""
        for member in [member for member in self.roll.members.values() if member.name == name]:
            if session := self.sessions.pop(member.node, None):
                session.hang_up(why)
            self.roll.drop(member, "revoked")
        self._forget_uploads(lambda node, upload: upload.member == name)
        self.notify()

    def _in_background(self, job: Awaitable[Any]) -> asyncio.Future[Any]:
        def on_end(future: asyncio.Future[Any]) -> None:
            self._jobs.discard(future)
            if not future.cancelled() and (error := future.exception()):
                if not isinstance(error, OSError):
                    raise error
                self._note_disk_trouble(error)
            else:
                self.notify()

        future = asyncio.ensure_future(job)
        self._jobs.add(future)
        future.add_done_callback(on_end)
        return future

    def _note_disk_trouble(self, error: OSError) -> None:
        if not self.trouble:
            self._log(
                f"Cannot write to {self.history.ledger.folder}: {error.strerror}. The run waits until there is room."
            )
        self.trouble = f"the coordinator, which cannot write to its disk ({error.strerror or gist(error)})"
        with contextlib.suppress(OSError):
            self.history.forget_old_turns(self._oldest_needed(), disk_is_full=True)

    def _oldest_needed(self) -> int:
        needed = [each.oldest_needed for each in self.sessions.values() if each.oldest_needed is not None]
        needed += [member.needs for member in self.roll.members.values() if member.needs is not None]
        return min(needed, default=self.history.head)

    async def enrol(self, connection: Connection, hello: p.Hello, name: str) -> Session:
        """Call it while holding `deciding`. `name` is the member whose invite the node has."""
        roll, history, replaced_step = self.roll, self.history, None
        known = roll.members.get(-1 if hello.node is None else hello.node)
        is_taken = known and known.name != name  # a number is no reason to give one member another's place
        node = roll.free_number(self.stage.run.first_step) if hello.node is None or is_taken else hello.node
        if before := self.sessions.pop(node, None):
            before.connection.abort()
        if hello.terms and hello.terms != roll.terms and roll.members.keys() <= {node}:
            roll.terms = history.record.terms = hello.terms
            self.stage.notes.save()
        self._forget_uploads(lambda sender, upload: sender == node)  # it sends again whatever is not decided
        if hello.position and self.stage.has_longer_history(hello):
            replaced_step = history.step if history.last else None
            self._forget_uploads(lambda sender, upload: True)
            for each in self.sessions.values():
                each.stop_feed()
            await self.settle()
            await self.work(history.restart_at, hello.position, self.stage.notes.tokens_at(history.step))
        session = self.sessions[node] = Session(self, history, connection, node, name, hello, self._clock)
        session.post(p.Welcome(node, roll.terms, self.stage.name))
        if not history.record.files:
            session.post(p.WantFiles())
        self.stage.enrol(session.member, self._clock, replaced_step)
        session.post(self._pulse(session))
        self.notify()
        return session

    async def attend(self, session: Session) -> None:
        """Serves one node for as long as its connection lasts."""
        member = session.member
        try:
            while True:
                message = await session.connection.receive(3 * self.roll.terms.timeout)  # the roll drops it sooner
                member.heard_at = self._clock
                if self.sessions.get(member.node) is session:
                    if self.roll.members.get(member.node) is not member:
                        return
                    await self._hear(session, message)
        finally:
            session.close()
            for draft in self._drafts.pop(session, {}).values():
                draft.unlink(missing_ok=True)
            if self.sessions.get(member.node) is session:
                del self.sessions[member.node]
                self.roll.disconnected(member, self._clock)
                self.notify()

    def _forget_uploads(self, matches: Callable[[int, Upload], bool]) -> None:
        for turn, uploads in list(self._uploads.items()):
            for node in [node for node, upload in uploads.items() if matches(node, upload)]:
                self.history.ledger.discard(uploads.pop(node).path)
            if not uploads:
                del self._uploads[turn]

    def _pulse(self, session: Session) -> p.Pulse:
        missing = self.history.shared.missing()
        waiting_for = self.trouble or self.roll.waiting_for()
        if not self.history.has_room_for_turns():
            waiting_for = "the run's weights to reach the coordinator, whose disk has no room for more turns until then"
        if session.member.state == State.JOINING:
            is_stuck = session.download and set(session.download.fragments) & set(missing)
            if is_stuck or session.member.needs is None:
                waiting_for = "a node to upload the run's weights to the coordinator" if is_stuck else self.trouble
            elif self.roll.is_running and self.roll.is_standing_by(session.member):
                waiting_for = "the faster nodes to need this one. Now it would only slow them down"
        return p.Pulse(waiting_for, wants_weights=not self.history.has_model)

    async def _hear(self, session: Session, message: msgspec.Struct) -> None:
        member, notes = session.member, self.stage.notes
        match message:
            case p.Heartbeat(report):
                member.report = report
                if member.state != State.JOINING:
                    notes.note_report(report)
                session.post(self._pulse(session))
            case p.Validated():
                notes.note_validation(message)
            case p.DataPlace():
                notes.note_data_place(message)
            case p.Needs(turn) if session.oldest_needed is not None:
                member.needs = session.oldest_needed = turn
                self.roll.note_progress(self._clock)
                self.notify()
            case p.Received(turn, upload_seconds):
                session.delivered, session.upload_seconds = turn + 1, upload_seconds or session.upload_seconds
                self._time_answer(turn)
                self.notify()
            case p.Holdings() if member.state == State.JOINING:
                member.needs = None
                session.catch_up(message)
            case p.Leaving(last_turn, step):
                self.roll.leave(member, last_turn, step)
                if self.roll.is_finished and last_turn < 0:
                    notes.latest.setdefault("nodes_with_the_model", []).append(member.node)
                notes.save()
                session.stop_feed()
                self.notify()
            case p.MessageChunk() | p.FragmentChunk() | p.FilesChunk():
                try:
                    self._store_chunk(session, message)
                except OSError as error:
                    self._note_disk_trouble(error)
                    await session.connection.send(p.Refused(self.trouble or "", may_pass=True))
                    raise

    def _store_chunk(self, session: Session, chunk: p.MessageChunk | p.FragmentChunk | p.FilesChunk) -> None:
        history, member = self.history, session.member
        if isinstance(chunk, p.MessageChunk):
            if member.state != State.JOINING and 0 <= chunk.turn - history.head <= 2 * len(history.geometry.fragments):
                uploads = self._uploads[chunk.turn]
                if member.node not in uploads:
                    uploads[member.node] = Upload(
                        secrets.token_hex(8), history.ledger.new_draft(), member.name, chunk.size
                    )
                session.receive_chunk(uploads[member.node], chunk)
                if uploads[member.node].done_at or uploads is self.uploads_to_forward():
                    self.notify()
            return
        drafts = self._drafts[session]
        if not chunk.offset:
            drafts.setdefault(type(chunk), history.ledger.new_draft()).write_bytes(b"")
        if type(chunk) not in drafts:
            raise msgspec.ValidationError("a chunk is out of place")
        with drafts[type(chunk)].open("ab") as file:
            file.write(chunk.data)
        if chunk.offset + len(chunk.data) < chunk.size:
            return
        draft = drafts.pop(type(chunk))
        if isinstance(chunk, p.FilesChunk) and not history.record.files:
            [history.record.files] = history.ledger.put(draft)
            history.save_record()
        elif isinstance(chunk, p.FragmentChunk) and self._is_wanted(session, chunk):
            self._in_background(self._add_fragment(session, chunk, draft))
        else:
            draft.unlink()

    def _is_wanted(self, session: Session, chunk: p.FragmentChunk) -> bool:
        return chunk.index == session.wanted_fragment and chunk.size == self.history.geometry.fragment_bytes(
            chunk.index
        )

    async def _add_fragment(self, session: Session, last_chunk: p.FragmentChunk, draft: Path) -> None:
        try:
            await self.work(self.history.add_fragment, last_chunk.index, last_chunk.turn, draft)
        finally:
            session.wanted_fragment = None
        self._announce_weights()

    def _announce_weights(self) -> None:
        if not self.history.shared.missing():
            self._log("The coordinator holds the run's weights.")
            for session in self.sessions.values():
                session.post(self._pulse(session))

    def _time_answer(self, turn: int) -> None:
        training = [each for each in self.sessions.values() if each.member.state == State.TRAINING]
        if turn in self._unanswered and training and all(each.delivered > turn for each in training):
            slowest_upload = max(each.upload_seconds or 0.0 for each in training)
            self.stage.pacer.note_answer(slowest_upload + time.monotonic() - self._unanswered[turn])
            self._unanswered = {later: at for later, at in self._unanswered.items() if later > turn}

    async def _run(self) -> None:
        """Drops silent nodes, and decides each turn once its messages are in."""
        last = time.monotonic()
        while True:
            event, now = self._event, time.monotonic()
            self._clock, last = self._clock + min(now - last, 5 * _TICK_SECONDS), now
            async with self.deciding:
                self.roll.tick(self._clock, self._late())
                self._refill()
                if self.roll.is_running:
                    self.stage.start_clock()
                else:
                    self.stage.notes.forget_pace()
                try:
                    await self._keep_snapshots()
                    if self.roll.awaited() and not self._late() and self.history.has_room_for_turns():
                        await self._decide()
                        continue
                except OSError as error:
                    self._note_disk_trouble(error)
                    await asyncio.sleep(_TICK_SECONDS)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(event.wait(), _TICK_SECONDS)

    def _complete_uploads(self) -> dict[int, Upload]:
        return {node: upload for node, upload in self._uploads[self.history.head].items() if upload.done_at}

    def _late(self) -> list[int]:
        complete = self._complete_uploads()
        return [node for node in self.roll.awaited() if node not in complete]

    async def _decide(self) -> None:
        stage, history, number, uploads = self.stage, self.history, self.history.head, self._complete_uploads()
        turn, admitted = stage.decide(uploads, await self.work(stage.average, uploads))
        await self.work(history.flush, turn)
        stage.advance(turn, admitted, self._clock)
        self.trouble, self._unanswered[number] = None, max(upload.done_at or 0.0 for upload in uploads.values())
        for upload in self._uploads.pop(number).values():
            if upload.name not in (part.name for part in turn.parts):
                history.ledger.discard(upload.path)
                for session in self.sessions.values():
                    session.own_parts.discard(upload.name)
        self.notify()
        applying = self._applier.submit(history.bring_up_to_date, history.geometry.index_of(number))
        self._in_background(asyncio.wrap_future(applying))

    async def _keep_snapshots(self) -> None:
        """The next turn waits for a snapshot that must be of this very step. A recent one is written meanwhile."""
        history = self.history
        if (snapshot := self.stage.due_snapshot()) and (model := await self.work(history.open_model)):
            await self.work(history.write_snapshot, snapshot, model)
            self.history.forget_old_turns(self._oldest_needed())
        is_writing = self._snapshot and not self._snapshot.done()
        if history.needs_recent_snapshot() and not is_writing and (model := await self.work(history.open_model)):
            writing = self._keeper.submit(history.write_snapshot, self.stage.snapshot("recent"), model)
            self._snapshot = self._in_background(self._finish_snapshot(asyncio.wrap_future(writing)))

    async def _finish_snapshot(self, writing: Awaitable[None]) -> None:
        await writing
        self.history.forget_old_turns(self._oldest_needed())

    def _refill(self) -> None:
        """Gets the missing fragments from the seed or the Hugging Face hub if it can, and otherwise from the nodes."""
        missing, source = self.history.shared.missing(), self.stage.run.first_weights
        if not missing or not self.roll.progress:
            return
        if source and not self.history.oldest and not self._first_weights:
            self._first_weights = self._in_background(self._make_first_weights(source))
        if self._first_weights and not self._first_weights.done():
            return
        unasked = [index for index in missing if index not in {x.wanted_fragment for x in self.sessions.values()}]
        for session in self.sessions.values():
            has_weights = session.member.needs is not None and session.member.state != State.LEAVING
            if unasked and has_weights and session.wanted_fragment is None:
                session.wanted_fragment = unasked.pop(0)
                session.post(p.WantFragment(session.wanted_fragment))

    async def _make_first_weights(self, source: p.FirstWeights) -> None:
        drafts = [self.history.ledger.new_draft() for _ in self.history.geometry.fragments]
        try:
            await asyncio.to_thread(write_first_weights, self.stage.run, source, self.history.geometry, drafts)
            for index, (draft, checksum) in enumerate(zip(drafts, source.checksums, strict=True)):
                await self.work(self.history.add_fragment, index, 0, draft, checksum)
        except Exception as error:  # the hub's client raises many kinds, and a node can always upload them instead
            self._log(f"Cannot make the first weights here ({gist(error)}), so a node will upload them.")
        finally:
            for draft in drafts:
                draft.unlink(missing_ok=True)
        self._announce_weights()
