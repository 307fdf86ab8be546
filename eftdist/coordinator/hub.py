"""Runs one stage over the network: it takes the nodes' messages, and has each turn decided once they are all in."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import msgspec

from eftdist.coordinator.keeper import Keeper
from eftdist.coordinator.project import Project
from eftdist.coordinator.relay import MOST_NODES_FORWARDED
from eftdist.coordinator.roll import State
from eftdist.coordinator.session import Session
from eftdist.coordinator.stage import Upload
from eftdist.coordinator.uploads import Uploads
from eftdist.coordinator.worker import Worker
from eftdist.errors import gist
from eftdist.rounds.net import protocol as p
from eftdist.rounds.net.connection import Connection

_TICK_SECONDS = 0.2


class Hub:
    def __init__(self, project: Project, log: Callable[[str], None]) -> None:
        """Serves the stage that is the project's newest now."""
        assert project.stage
        self._project, self._log = project, log
        self.stage, self.history, self.roll = project.stage, project.stage.history, project.stage.roll
        self.sessions: dict[int, Session] = {}  # of the nodes that are connected
        self.trouble: str | None = None  # with the coordinator's own disk, in words that follow "waiting for"
        self.deciding = asyncio.Lock()  # no turn is decided while another task holds it
        self.clock = 0.0  # it stops while this process is suspended, so that no node is blamed for that time
        self.worker = Worker(self.notify, self._note_disk_trouble)
        self._keeper = Keeper(project, self.worker, self._oldest_needed, self.send_pulses, log)
        self._uploads = Uploads(self.history.ledger)
        self._drafts: dict[Session, dict[type, Path]] = defaultdict(dict)  # of the files and fragments that arrive
        self._event = asyncio.Event()
        self._unanswered: dict[int, float] = {}  # by turn: when its last message had arrived
        self.task = asyncio.create_task(self._run())

    def changed(self) -> Awaitable[Any]:
        return self._event.wait()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    def uploads_to_forward(self) -> dict[int, Upload]:
        if len(self.roll.awaited()) > MOST_NODES_FORWARDED:
            return {}
        return self._uploads.of_turn(self.history.head)

    def is_delivering(self) -> bool:
        training = [each for each in self.sessions.values() if each.member.state in (State.TRAINING, State.WAITING)]
        return any(each.oldest_needed is not None and each.delivered < self.history.head for each in training)

    def stop(self, why: p.Refused | None = None) -> None:
        """Another stage has taken this one's place."""
        self.task.cancel()
        self.dismiss(why)

    def dismiss(self, why: p.Refused | None) -> None:
        for member in list(self.roll.members.values()):
            self.roll.forget(member, "left")
        for session in self.sessions.values():
            session.hang_up(why)
        self.sessions = {}
        self._uploads.forget()

    def expel(self, name: str, why: p.Refused) -> None:
        """Drops a member's nodes at once, with whatever they have sent that is not decided yet."""
        for member in [member for member in self.roll.members.values() if member.name == name]:
            if session := self.sessions.pop(member.node, None):
                session.hang_up(why)
            self.roll.drop(member, "revoked")
        self._uploads.forget(lambda node, upload: upload.member == name)
        self.send_pulses()
        self.notify()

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
        self._uploads.forget(lambda sender, upload: sender == node)  # it sends again whatever is not decided
        if hello.position and self.stage.has_longer_history(hello):
            replaced_step = history.step if history.last else None
            self._uploads.forget()
            for each in self.sessions.values():
                each.stop_feed()
            await self.worker.settle()
            await self.worker.call(history.restart_at, hello.position, self.stage.notes.tokens_at(history.step))
        session = self.sessions[node] = Session(self, history, connection, node, name, hello, self.clock)
        session.post(p.Welcome(node, roll.terms, self.stage.name))
        if not history.record.files:
            session.post(p.WantFiles())
        self.stage.enrol(session.member, self.clock, replaced_step)
        session.post(self._pulse(session))
        self.notify()
        return session

    async def attend(self, session: Session) -> None:
        """Serves one node for as long as its connection lasts."""
        member = session.member
        try:
            while True:
                message = await session.connection.receive(3 * self.roll.terms.timeout)  # the roll drops it sooner
                member.heard_at = self.clock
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
                self.roll.disconnected(member, self.clock)
                self.notify()

    def send_pulses(self) -> None:
        for session in self.sessions.values():
            session.post(self._pulse(session))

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
        return p.Pulse(waiting_for, not self.history.has_model, self._project.revocations())

    async def _hear(self, session: Session, message: msgspec.Struct) -> None:
        member, notes = session.member, self.stage.notes
        match message:
            case p.Heartbeat(report):
                member.report = report
                if member.state != State.JOINING:
                    notes.note_report(report)
                session.post(self._pulse(session))
            case p.Validated():
                self.stage.note_validation(message)
            case p.DataPlace():
                notes.note_data_place(message)
            case p.Needs(turn) if session.oldest_needed is not None:
                member.needs = session.oldest_needed = turn
                self.roll.note_progress(self.clock)
                self.notify()
            case p.Received(turn, upload_seconds):
                session.delivered, session.upload_seconds = turn + 1, upload_seconds or session.upload_seconds
                self._time_answer(turn)
                self.notify()
            case p.Holdings() if member.state == State.JOINING:
                member.needs = None
                session.catch_up(message)
            case p.Leaving(last_turn, step, skipped_turns):
                self.roll.leave(member, last_turn, step, skipped_turns)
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
                upload = self._uploads.for_chunk(member, chunk)
                session.receive_chunk(upload, chunk)
                if upload.done_at or self.uploads_to_forward().get(member.node) is upload:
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
        elif isinstance(chunk, p.FragmentChunk):
            self._keeper.take_fragment(session, chunk, draft)
        else:
            draft.unlink()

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
            self.clock, last = self.clock + min(now - last, 5 * _TICK_SECONDS), now
            async with self.deciding:
                self.roll.tick(self.clock, self.late())
                self._keeper.refill(self.sessions.values())
                if self.roll.is_running:
                    self.stage.start_clock()
                else:
                    self.stage.notes.forget_pace()
                try:
                    await self._keeper.take_snapshots()
                    if self._can_decide():
                        await self._decide()
                        continue
                except OSError as error:
                    self._note_disk_trouble(error)
                    await asyncio.sleep(_TICK_SECONDS)
            with contextlib.suppress(TimeoutError):
                # Python 3.11's wait_for would swallow a cancellation that comes together with the event.
                async with asyncio.timeout(_TICK_SECONDS):
                    await event.wait()

    def late(self) -> list[int]:
        """Returns the nodes whose message the open turn still lacks."""
        complete = self._uploads.complete(self.history.head)
        return [node for node in self.roll.awaited() if node not in complete]

    def _can_decide(self) -> bool:
        if self.stage.run.own_pace and self.history.shared.missing():  # a script may not make the same weights twice
            return False
        has_all_messages = bool(self.roll.awaited()) and not self.late()
        return has_all_messages and self.history.has_room_for_turns() and not self.stage.needs_mending

    async def _decide(self) -> None:
        stage, history, number = self.stage, self.history, self.history.head
        uploads = self._uploads.complete(number)
        turn, admitted = stage.decide(uploads, await self.worker.call(stage.average, uploads))
        await self.worker.call(history.flush, turn)
        stage.advance(turn, admitted, self.clock)
        self.trouble, self._unanswered[number] = None, max(upload.done_at or 0.0 for upload in uploads.values())
        unused = self._uploads.close_turn(number, {part.name for part in turn.parts})
        for session in self.sessions.values():
            session.own_parts -= unused
        self.notify()
        index = history.geometry.rotation.fragment(number)
        self.worker.in_background(self.worker.call(history.bring_up_to_date, index, thread="weights"))
