"""Asking a coordinator about its run without taking part: for `join`, `status`, `fetch` and the owner."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from eftdist.errors import BadInput, Failure, Revoked
from eftdist.rounds.budget import Ending
from eftdist.rounds.net import protocol as p
from eftdist.rounds.net.connection import CONNECTION_ERRORS, Connection, WrongSecret, connect, explain
from eftdist.rounds.net.invite import Invite
from eftdist.storage import file_digest

Answer = TypeVar("Answer")
_SILENCE_SECONDS = 60


class NotYet(Failure):
    """The coordinator is out of reach, or has no answer yet. Asking again later may succeed."""


class Description(NamedTuple):
    run: p.Run
    stage: p.StageName
    step: int
    tokens: int  # trained on up to that step
    files: dict[str, bytes]  # the model's config and tokenizer
    story: dict[str, Any]  # for the model's card
    ending: Ending | None = None  # under a budget
    data_place: bytes | None = None  # the last that a node reported up to `step`

    @property
    def last_step(self) -> int:
        return self.ending.step if self.ending else self.run.steps


class Outline(NamedTuple):
    """The little that a waiting box needs to know of its project."""

    stage: p.StageName
    step: int
    is_done: bool
    has_model: bool
    stopped_because: str | None  # the project has given up mending itself


def error_for(refused: p.Refused) -> Failure:
    if refused.may_pass:
        return NotYet(refused.why)
    if refused.is_revoked:
        return Revoked(refused.why)
    return BadInput(refused.why)


async def _expect(connection: Connection, kind: type[Answer]) -> Answer:
    message = await connection.receive(_SILENCE_SECONDS)
    if isinstance(message, p.Refused):
        raise error_for(message)
    if not isinstance(message, kind):
        raise msgspec.ValidationError(f"expected {kind.__name__}")
    return message


def _visit(invite: Invite, ask: msgspec.Struct, read: Callable[[Connection], Awaitable[Answer]]) -> Answer:
    async def visit() -> Answer:
        async with connect(invite) as connection:
            await connection.send_if_open(ask)
            return await read(connection)

    try:
        return asyncio.run(visit())
    except WrongSecret as error:
        raise BadInput(str(error)) from error
    except CONNECTION_ERRORS as error:
        raise NotYet(f"cannot reach the coordinator at {invite.address}: {explain(error)}") from error


async def _read_description(connection: Connection) -> Description:
    described, packed = await _expect(connection, p.Described), bytearray()
    while True:
        chunk = await _expect(connection, p.FilesChunk)
        packed.extend(chunk.data)
        if len(packed) >= chunk.size:
            files = msgspec.msgpack.decode(packed, type=dict[str, bytes])
            return Description(files=files, **msgspec.structs.asdict(described))


@contextmanager
def _on_disk(what: str) -> Iterator[None]:
    """An error of this machine's disk must not pass for one of the connection."""
    try:
        yield
    except OSError as error:
        raise Failure(f"cannot write {what}: {error.strerror}") from error


def describe(invite: Invite, step: int | None = None) -> Description:
    return _visit(invite, p.Ask("run", step), _read_description)


def ask(invite: Invite, request: msgspec.Struct) -> dict[str, Any]:
    return _visit(invite, request, lambda connection: _expect(connection, p.Answer)).content


def outline(invite: Invite) -> Outline:
    return msgspec.convert(ask(invite, p.Ask("stage"))["outline"], Outline)


def status(invite: Invite) -> dict[str, Any]:
    return ask(invite, p.Ask("status"))


def history(invite: Invite) -> dict[str, Any]:
    return ask(invite, p.Ask("history"))


def download_model(invite: Invite, write: Callable[[bytes, int], None], step: int | None = None) -> Description:
    """Calls `write` with each next piece of the shared weights, as float32 blocks, and with their size in all."""

    async def read(connection: Connection) -> Description:
        description = await _read_description(connection)
        received, total, checksum = 0, description.run.blocks * 128 * 4, 0
        while received < total:
            chunk = await _expect(connection, p.FragmentChunk)
            with _on_disk("the model"):
                write(chunk.data, total)
            received += len(chunk.data)
            checksum = checksum * bool(chunk.offset) + int(np.frombuffer(chunk.data, np.int32).sum(dtype=np.int64))
            if chunk.offset + len(chunk.data) == chunk.size and checksum % 2**64 != chunk.checksum:
                raise Failure(f"the coordinator's weights of step {description.step:,} are damaged")
        return description

    return _visit(invite, p.Ask("model", step), read)


def upload_file(invite: Invite, path: Path, digest: str, on_sent: Callable[[int], None] = lambda size: None) -> None:
    async def send(connection: Connection) -> None:
        if (await _expect(connection, p.Answer)).content["has_it"]:
            return
        with path.open("rb") as file:
            while data := file.read(p.DATA_CHUNK_BYTES):
                await connection.send_if_open(p.DataChunk(data))
                on_sent(len(data))
        await _expect(connection, p.Answer)

    _visit(invite, p.PutFile(digest, path.stat().st_size), send)


def download_file(invite: Invite, file: p.SharedFile, path: Path, on_received: Callable[[int], None]) -> None:
    async def receive(connection: Connection) -> None:
        with path.open("wb") as target:
            while target.tell() < file.size:
                data = (await _expect(connection, p.DataChunk)).data
                with _on_disk(str(path)):
                    target.write(data)
                on_received(len(data))

    _visit(invite, p.GetFile(file.hash), receive)
    if file_digest(path) != file.hash:
        raise Failure(f"the coordinator's copy of `{Path(file.path).name}` is damaged")


def begin_stage(invite: Invite, change: p.Change, make: Callable[[Description], p.NextStage]) -> int:
    """The run stands still while `make` is called with where it stands. Returns the new stage's number."""

    async def converse(connection: Connection) -> int:
        await connection.send_if_open(make(await _read_description(connection)))
        if not isinstance(answer := await connection.receive(), p.Answer):  # a large snapshot takes minutes
            raise BadInput(answer.why)
        return answer.content["stage"]

    return _visit(invite, change, converse)
