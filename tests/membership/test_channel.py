import contextlib
import queue
import socket

import pytest

from eftdist.errors import BadInput
from eftdist.membership.channel import Channel, WrongSecret, in_background, listen, read_secret, serve

SECRET = b"0123456789abcdef"


@pytest.fixture(params=["127.0.0.1", "::1"])
def echo(request):
    """A server's address, and the first note of each caller that it let in."""
    admitted = queue.SimpleQueue()

    def handle(channel, hello):
        admitted.put(hello)
        while True:
            channel.send(*channel.receive())

    try:
        listener = listen((request.param, 0))
    except OSError:
        pytest.skip(f"needs the address {request.param}")
    with listener:
        in_background(serve, listener, SECRET, handle)
        yield listener.getsockname()[:2], admitted
        listener.shutdown(socket.SHUT_RDWR)


def test_frames_pass_and_the_secret_does_not(echo, monkeypatch):
    written, send = [], socket.socket.send
    monkeypatch.setattr(socket.socket, "send", lambda self, data: written.append(bytes(data)) or send(self, data))
    with contextlib.closing(Channel.call(echo[0], SECRET, 5)) as channel:
        channel.send({"hello": 1})
        channel.send({"turn": 2}, b"x" * 3_000_000)
        assert channel.receive() == ({"turn": 2}, b"x" * 3_000_000)
    assert written and SECRET not in b"".join(written)


def test_a_caller_without_the_secret_gets_nothing(echo):
    with contextlib.closing(Channel.call(echo[0], b"another", 5)) as channel, pytest.raises(WrongSecret):
        channel.send({"hello": 1})
        channel.receive()
    assert echo[1].empty()


def test_a_frame_out_of_its_place_ends_the_connection(echo):
    with contextlib.closing(Channel.call(echo[0], SECRET, 5)) as channel, pytest.raises(ConnectionError):
        channel.send({"hello": 1})
        channel._frames_sent = 0
        channel.send({"hello": 1})
        channel.receive()


def test_a_secret_as_editors_save_it(tmp_path):
    (path := tmp_path / "secret").write_bytes(b"\xef\xbb\xbf" + SECRET + b"\r\n")
    assert read_secret(str(path)) == SECRET
    path.write_text("hunter2")
    with pytest.raises(BadInput, match="too short"):
        read_secret(str(path))
