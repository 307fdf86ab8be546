"""Listens on the coordinator's one port, finds out whose invite each caller has, and sorts nodes from visitors."""

import asyncio
import contextlib
import resource
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import torch
from websockets.asyncio.server import ServerConnection, serve

import eftdist
from eftdist.coordinator.hub import Hub
from eftdist.coordinator.project import EVERYONE, Project
from eftdist.coordinator.records import Person
from eftdist.coordinator.visitors import Visitors
from eftdist.errors import BadInput, gist
from eftdist.processes import keep_freed_memory
from eftdist.rounds.net import protocol as p
from eftdist.rounds.net.connection import CONNECTION_ERRORS, WEBSOCKET_OPTIONS, Connection
from eftdist.rounds.net.tls import certificate, label, tls_context

_GREETING_SECONDS = 30  # for the TLS handshake, and again for the first message
_REVOKED = p.Refused("the project's owner has revoked this invite", is_revoked=True)


def _refusal(person: Person, request: object) -> p.Refused | None:
    if person.is_revoked:
        return _REVOKED
    is_the_owners = isinstance(request, p.Admit | p.Revoke | p.Change) or request == p.Ask("rights")
    if is_the_owners and person.role != "owner":
        return p.Refused("only the project's owner may do that. Give the file `owner`, from the coordinator's folder.")
    only_looks = isinstance(request, p.Ask) and request.what in ("status", "history")
    if person.role == "watcher" and not only_looks:
        return p.Refused("this invite is for watching only, with `eftdist status`")
    return None


class Coordinator:
    def __init__(self, folder: Path, secret: bytes | None, log: Callable[[str], None]) -> None:
        torch.set_num_threads(1)
        self.project, self._log = Project(folder, secret, log), log
        self.hub: Hub | None = None
        self._visitors = Visitors(self)
        self._callers: dict[Connection, str] = {}  # with each one's member
        self._changing = asyncio.Lock()  # held by whoever may replace the stage

    def is_needed(self) -> bool:
        """Whether a node that is connected has yet to get a decided turn or, after the end, to leave."""
        hub = self.hub
        return bool(hub and hub.sessions and (hub.roll.is_finished or hub.is_delivering()))

    def nodes_without_the_model(self) -> list[int]:
        """Returns the nodes that trained to the end of a finished run, but have not said that they wrote its model."""
        if not (stage := self.project.stage) or not stage.history.last:
            return []
        nodes = [seat.node for seat in stage.history.last.decision.roster]
        return [node for node in nodes if node not in stage.notes.latest.get("nodes_with_the_model", ())]

    def serve(self, listener: socket.socket, until: Callable[[], bool] = lambda: False) -> None:
        # Idle connections are closed only after a while, and until then must not use up all file descriptors.
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        keep_freed_memory(2**23)
        asyncio.run(self._serve(listener, until))

    def _choose_key(self, connection: ssl.SSLObject, name: str | None, _: ssl.SSLContext) -> None:
        """A caller names its invite, and must then prove that it holds it."""
        if person := next((each for each in self.project.people.values() if label(each.secret) == name), None):
            connection.context = tls_context(person.secret, server=True)

    async def _serve(self, listener: socket.socket, until: Callable[[], bool]) -> None:
        def ignore_failed_accepts(loop: asyncio.AbstractEventLoop, context: dict) -> None:
            if not isinstance(context.get("exception"), OSError):  # asyncio accepts again after a second
                loop.default_exception_handler(context)

        asyncio.get_running_loop().set_exception_handler(ignore_failed_accepts)
        self.follow_project()
        if self.hub and (progress := self.hub.roll.progress):
            self._log(f"The run stands at step {progress.step:,} of {self.hub.roll.final_step:,}.")
        front = tls_context(self.project.people[EVERYONE].secret, server=True)  # for a caller that names no invite
        front.sni_callback = self._choose_key
        options = {"ssl": front, "open_timeout": _GREETING_SECONDS, "backlog": 1024}
        async with serve(self._answer, sock=listener, server_header=None, **options, **WEBSOCKET_OPTIONS):  # type: ignore[arg-type]
            while not until():
                await asyncio.sleep(0.05)
                if self.hub and self.hub.task.done():
                    self.hub.task.result()
                if self.hub and self.hub.stage.needs_mending:
                    await self._mend()
        if self.hub:
            await self.hub.worker.settle()

    async def _mend(self) -> None:
        async with self.standing_still():
            hub = self.hub
            if not (hub and hub.stage.needs_mending):  # the owner has begun a stage meanwhile
                return
            await hub.worker.settle()
            await asyncio.wait([hub.worker.in_background(hub.worker.call(self.project.mend))])
            self.follow_project()
            if hub.stage.needs_mending and self.hub is hub:  # the disk is full, which the hub has said
                await asyncio.sleep(1)
            if hub.history.record.stopped_because:
                hub.dismiss(p.Refused(hub.history.record.stopped_because, is_stage_over=True))

    def follow_project(self) -> None:
        """Makes the hub serve the project's newest stage."""
        stage = self.project.stage
        if stage and not (self.hub and self.hub.stage is stage):
            if self.hub:
                is_over = stage.name.number > self.hub.stage.name.number
                why = p.Refused(f"the project has moved on to stage {stage.name.number}", is_stage_over=True)
                self.hub.stop(why if is_over else None)
            self.hub = Hub(self.project, self._log)

    @contextlib.asynccontextmanager
    async def standing_still(self) -> AsyncIterator[None]:
        """Within it, no turn is decided, and nobody else can replace the stage."""
        async with self._changing, self.hub.deciding if self.hub else contextlib.nullcontext():
            yield

    def expel(self, name: str) -> None:
        if self.hub:
            self.hub.expel(name, _REVOKED)
        for connection in [connection for connection, caller in self._callers.items() if caller == name]:
            asyncio.get_running_loop().call_later(0.2, connection.abort)  # a node should first hear why

    async def _answer(self, websocket: ServerConnection) -> None:
        shown = websocket.transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
        name = next((each.name for each in self.project.people.values() if certificate(each.secret) == shown), None)
        with contextlib.suppress(*CONNECTION_ERRORS):
            connection = Connection(websocket, p.ToCoordinator)
            version = websocket.request.path.lstrip("/") if websocket.request else ""
            if version != eftdist.__version__:
                why = f"this machine has eftdist {version} and the coordinator has {eftdist.__version__}"
                await connection.send(p.Refused(f"{why}. Install the same version on all."))
            elif name:
                self._callers[connection] = name
                try:
                    await self._serve_caller(connection, name, await connection.receive(_GREETING_SECONDS))
                except BadInput as error:
                    await connection.send(p.Refused(str(error)))
                except OSError as error:
                    why = f"the coordinator, which cannot write to its disk ({error.strerror or gist(error)})"
                    if error.errno and not isinstance(error, ConnectionError):
                        await connection.send(p.Refused(why, may_pass=True))
                finally:
                    del self._callers[connection]

    async def _serve_caller(self, connection: Connection, name: str, request: object) -> None:
        if refusal := _refusal(self.project.people[name], request):
            await connection.send(refusal)
        elif isinstance(request, p.Hello):
            await self._serve_node(connection, name, request)
        else:
            await self._visitors.answer(connection, request)

    async def _serve_node(self, connection: Connection, name: str, hello: p.Hello) -> None:
        async with self.standing_still():
            revoked = self.project.repeat_revocations(hello)
            for each in revoked:
                self.expel(each)
            refusal = _refusal(self.project.people[name], hello) or self.project.consider(hello)
            self.follow_project()
            hub = self.hub
            if hub and revoked:
                names = " and ".join(revoked)
                hub.stage.notes.tell(f"A restore from a backup had undone the revocation of {names}. It holds again.")
            if hub:
                refusal = refusal or hub.roll.refusal(hello, name)
            if refusal or not hub:
                await connection.send(refusal or _REVOKED)
                return
            self.project.note_wish(name, hello)
            session = await hub.enrol(connection, hello, name)
        await hub.attend(session)
