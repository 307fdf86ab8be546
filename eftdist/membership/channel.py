"""A TCP connection between two holders of the run's secret. Frames are authenticated, and not encrypted."""

import codecs
import contextlib
import hmac
import json
import secrets
import socket
import struct
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

from eftdist.errors import BadInput

Address = tuple[str, int]
Note = dict[str, Any]

_GREETING = b"eftdist members 1\n"
_NONCE_BYTES = _TAG_BYTES = _LEAST_SECRET_BYTES = 16
_LENGTHS = struct.Struct("<II")  # of a frame's note and its payload; two zeros turn a caller away
_MOST_NOTE_BYTES = 2**20
_GREETING_SECONDS = 10


class WrongSecret(ConnectionError):
    pass


class Frame(NamedTuple):
    note: Note
    payload: bytes


def read_secret(path: str | None) -> bytes:
    """Empty for a run that has none. White space around it doesn't count, since editors add some."""
    if path is None:
        return b""
    try:
        with Path(path).expanduser().open("rb") as file:
            secret = file.read(2**16).removeprefix(codecs.BOM_UTF8).strip()
    except OSError as error:
        raise BadInput(f"--secret-file {path}: {error.strerror}") from error
    if len(secret) < _LEAST_SECRET_BYTES:
        raise BadInput(f"--secret-file {path} is too short to resist guessing. Fill it by `openssl rand -hex 32`.")
    return secret


def listen(address: Address) -> socket.socket:
    family, *_, where = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
    return socket.create_server(where, family=family)


def in_background(task: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=task, args=arguments, daemon=True)
    thread.start()
    return thread


def serve(listener: socket.socket, secret: bytes, handle: Callable[["Channel", Note], None]) -> None:
    """Until the listener closes. `handle` gets each caller that has the secret, and its first note, in a thread."""

    def answer(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            channel = Channel(connection, secret, calls=False)
            try:
                hello = channel.receive().note
            except WrongSecret:
                connection.sendall(_LENGTHS.pack(0, 0))
                raise
            connection.settimeout(None)
            handle(channel, hello)

    with contextlib.suppress(OSError):
        while True:
            in_background(answer, listener.accept()[0])


class Channel:
    """Both ends send a random number. Each frame then carries an HMAC of itself and its place in the stream, under a
    key made of the secret and both numbers. The caller speaks first, so a stranger who calls learns nothing.

    Every failure is an OSError."""

    def __init__(self, connection: socket.socket, secret: bytes, *, calls: bool) -> None:
        self.socket, self._calls, self._sending = connection, calls, threading.Lock()
        self.bytes_sent = self.bytes_received = self._frames_sent = self._frames_received = 0
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(min(_GREETING_SECONDS, connection.gettimeout() or _GREETING_SECONDS))
        ours = secrets.token_bytes(_NONCE_BYTES)
        connection.sendall(_GREETING + ours)
        if self._read(len(_GREETING)) != _GREETING:
            raise ConnectionError("what answers there is not eftdist")
        theirs = self._read(_NONCE_BYTES)
        self._key = hmac.digest(secret, ours + theirs if calls else theirs + ours, "sha256")

    @classmethod
    def call(cls, address: Address, secret: bytes, timeout: float) -> Self:
        """`timeout` then limits each silence, not a whole frame."""
        connection = socket.create_connection(address, min(timeout, _GREETING_SECONDS))
        try:
            channel = cls(connection, secret, calls=True)
        except OSError:
            connection.close()
            raise
        connection.settimeout(timeout)
        return channel

    def _tag(self, from_caller: bool, place: int, *parts: bytes) -> bytes:
        tag = hmac.new(self._key, struct.pack("<?Q", from_caller, place), "sha256")
        for part in parts:
            tag.update(part)
        return tag.digest()[:_TAG_BYTES]

    def send(self, note: Note, payload: bytes = b"") -> None:
        text = json.dumps(note, separators=(",", ":")).encode()
        head = _LENGTHS.pack(len(text), len(payload)) + text
        with self._sending:
            rest = memoryview(head + payload + self._tag(self._calls, self._frames_sent, head, payload))
            self._frames_sent, self.bytes_sent = self._frames_sent + 1, self.bytes_sent + len(rest)
            while rest:  # sendall's timeout would cover all of it, even while bytes flow
                rest = rest[self.socket.send(rest) :]

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            parts.append(self.socket.recv(min(size, 2**20)))
            if not parts[-1]:
                raise ConnectionError("the connection closed")
            size, self.bytes_received = size - len(parts[-1]), self.bytes_received + len(parts[-1])
        return b"".join(parts)

    def receive(self) -> Frame:
        lengths = self._read(_LENGTHS.size)
        note_size, payload_size = _LENGTHS.unpack(lengths)
        unproven = not self._calls and not self._frames_received
        if not 0 < note_size <= _MOST_NOTE_BYTES or (unproven and payload_size):
            raise WrongSecret
        text, payload = self._read(note_size), self._read(payload_size)
        expected = self._tag(not self._calls, self._frames_received, lengths + text, payload)
        if not hmac.compare_digest(self._read(_TAG_BYTES), expected):
            raise WrongSecret
        self._frames_received += 1
        return Frame(json.loads(text), payload)

    def close(self) -> None:
        """It also wakes a thread that waits on this channel."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()
