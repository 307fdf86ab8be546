"""Answers the callers that do not train: `status`, `fetch`, a `join` that is setting up, and the owner's commands."""

import asyncio
import contextlib
import shutil
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import msgspec

from eftdist.coordinator.geometry import Geometry
from eftdist.coordinator.history import OpenModel
from eftdist.coordinator.hub import Hub
from eftdist.coordinator.project import Project
from eftdist.coordinator.records import Snapshot
from eftdist.coordinator.session import send_fragment
from eftdist.coordinator.shared_weights import Version
from eftdist.coordinator.status import NO_RUN, project_history, project_status
from eftdist.errors import BadInput
from eftdist.rounds.net import protocol as p
from eftdist.rounds.net.connection import Connection, chunk_spans
from eftdist.rounds.net.visitor import Outline
from eftdist.units import show_bytes

_PATIENCE = 30  # seconds, for a caller's next message


class Host(Protocol):
    """What the answers need of the coordinator."""

    project: Project
    hub: Hub | None

    def standing_still(self) -> AbstractAsyncContextManager[None]: ...

    def follow_project(self) -> None: ...

    def expel(self, name: str) -> None: ...


class Visitors:
    def __init__(self, coordinator: Host) -> None:
        self._coordinator, self._project, self._ledger = coordinator, coordinator.project, coordinator.project.ledger

    async def answer(self, connection: Connection, request: object) -> None:
        project, hub = self._project, self._coordinator.hub
        match request:
            case p.Ask("status"):
                await connection.send(p.Answer(project_status(project, hub)))
            case p.Ask("history"):
                await connection.send(p.Answer(project_history(project)))
            case p.Ask("rights"):
                await connection.send(p.Answer({}))
            case p.Admit(name, watch_only):
                person = project.invite(name, watch_only)
                await connection.send(p.Answer({"name": person.name, "secret": person.secret}))
            case p.Revoke(name):
                async with self._coordinator.standing_still():
                    self._coordinator.expel((person := project.revoke(name)).name)
                await connection.send(p.Answer({"name": person.name}))
            case p.Ask("stage") if hub:
                history, is_done = hub.history, hub.roll.is_finished
                outline = Outline(
                    hub.stage.name, history.step, is_done, history.has_model, history.record.stopped_because
                )
                await connection.send(p.Answer({"outline": outline}))
            case p.PutFile():
                await self._receive_file(connection, request)
            case _ if not hub or not hub.history.record.files:
                why = "a node to send the model's config and tokenizer" if hub else NO_RUN["waiting_for"]
                await connection.send(p.Refused(f"the coordinator is waiting for {why}", may_pass=True))
            case p.Ask("run", step):
                await self._describe(connection, None if step is None else project.lineage.snapshot_at(step))
            case p.Ask("model", None):
                await self._send_model(connection, project.last_good_snapshot())
            case p.Ask("model", int(step)):
                await self._send_model(connection, project.lineage.snapshot_at(step))
            case p.Buffers() if self._ledger.blob(request.hash).exists():
                project.keep_buffers(request)
                await connection.send(p.Answer({}))
            case p.GetFile(digest):
                await self._send_file(connection, digest)
            case p.Change():
                await self._change(connection, request)

    def _point(self, snapshot: Snapshot | None) -> Snapshot:
        assert self._project.stage
        return snapshot or self._project.stage.snapshot("recent")

    async def _describe(self, connection: Connection, snapshot: Snapshot | None) -> None:
        """Describes the run as of a snapshot, or else as it is now."""
        project, point = self._project, self._point(snapshot)
        record, story = project.records[point.stage], project.story(point)
        ending = record.budget.ending_now() if record.budget else None
        await connection.send(
            p.Described(record.run, record.name, point.step, point.tokens, story, ending, point.data_place)
        )
        files = self._ledger.blob(record.files).read_bytes() if record.files else msgspec.msgpack.encode({})
        if record.buffers:
            by_name = {f"buffers-{each.node}": self._ledger.blob(each.hash).read_bytes() for each in record.buffers}
            files = msgspec.msgpack.encode(by_name)
        for span in chunk_spans(len(files)):
            await connection.send(p.FilesChunk(span.start, len(files), files[span]))

    async def _send_model(self, connection: Connection, snapshot: Snapshot | None) -> None:
        model: OpenModel
        async with self._coordinator.standing_still():  # so that all fragments are of one turn
            hub = self._coordinator.hub
            assert hub
            point = self._point(snapshot)
            if snapshot:
                versions = [Version(index, point.turn, each) for index, each in enumerate(point.checksums)]
                model = [(each, self._ledger.blob(point.blobs[each.fragment]).open("rb")) for each in versions]
            else:
                model = await hub.worker.call(hub.history.open_model)
        if not model:
            why = "the coordinator lacks the run's weights. A node that has them uploads them when it is started"
            await connection.send(p.Refused(why, may_pass=True))
            return
        with contextlib.ExitStack() as stack:
            for _, file in model:
                stack.enter_context(file)
            await self._describe(connection, point)
            geometry = Geometry(self._project.records[point.stage].run)
            for version, file in model:
                await send_fragment(hub, connection, version, file, geometry.weight_bytes(version.fragment))

    async def _change(self, connection: Connection, change: p.Change) -> None:
        """The run stands still between telling the owner its step and getting the stage that begins there."""
        async with self._coordinator.standing_still():
            hub = self._coordinator.hub
            assert hub
            if hub.stage.name != change.stage:
                raise BadInput(f"stage {hub.stage.name.number} has begun meanwhile. Run the command again.")
            start = None if change.from_step is None else self._project.lineage.snapshot_at(change.from_step)
            await self._describe(connection, start)
            if not isinstance(stage := await connection.receive(_PATIENCE), p.NextStage):
                return
            for digest in filter(None, [stage.files, *(file.hash for file in stage.run.shared_files)]):
                if not self._ledger.blob(digest).exists():
                    raise BadInput("the coordinator lacks a file of the new stage. Run the command again.")
            await hub.worker.settle()
            await hub.worker.call(self._project.begin_next, stage, start)
            self._coordinator.follow_project()
        await connection.send(p.Answer({"stage": change.stage.number + 1}))

    async def _receive_file(self, connection: Connection, file: p.PutFile) -> None:
        is_here = await asyncio.to_thread(self._ledger.is_sound, file.hash)  # sharing again replaces a damaged copy
        if not is_here and (free := shutil.disk_usage(self._ledger.folder).free) < 2 * file.size:
            raise BadInput(
                f"the coordinator's disk has {show_bytes(free)} free, too little for {show_bytes(file.size)}"
            )
        await connection.send(p.Answer({"has_it": is_here}))
        if is_here:
            return
        draft = self._ledger.new_draft()
        try:
            with draft.open("wb") as target:
                while target.tell() < file.size:
                    if not isinstance(chunk := await connection.receive(_PATIENCE), p.DataChunk):
                        return
                    target.write(chunk.data)
            if await asyncio.to_thread(self._ledger.put, draft) != [file.hash]:
                raise BadInput("a file changed while it was being sent. Run the command again.")
        finally:
            draft.unlink(missing_ok=True)
        await connection.send(p.Answer({"has_it": True}))

    async def _send_file(self, connection: Connection, digest: str) -> None:
        shared = {file.hash for record in self._project.records.values() for file in record.run.shared_files}
        if digest not in shared or not self._ledger.blob(digest).exists():
            await connection.send(p.Refused("the coordinator has yet to get the run's data", may_pass=True))
            return
        with self._ledger.blob(digest).open("rb") as file:
            while data := file.read(p.DATA_CHUNK_BYTES):
                await connection.send(p.DataChunk(data))
