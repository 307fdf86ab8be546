"""A real coordinator in a thread, with small nodes that run the outer loop on random moves."""

import asyncio
import contextlib
import errno
import os
import select
import socket
import ssl
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import eftdist
from eftdist.coordinator import kernels
from eftdist.coordinator.command import coordinate
from eftdist.coordinator.history import StageHistory
from eftdist.coordinator.hub import Hub
from eftdist.coordinator.ledger import Ledger
from eftdist.coordinator.project import Project
from eftdist.coordinator.records import Person
from eftdist.coordinator.relay import compress_mean
from eftdist.coordinator.server import Coordinator
from eftdist.errors import BadInput
from eftdist.parallel.codec import decode_sum, encode, without_padding
from eftdist.parallel.groups import Group, Meter
from eftdist.reporter import Reporter
from eftdist.rounds import arithmetic
from eftdist.rounds.coordinator_link import CoordinatorLink
from eftdist.rounds.link import Idle
from eftdist.rounds.messages import Decision, Delivery, Status
from eftdist.rounds.net import protocol as p
from eftdist.rounds.net import visitor
from eftdist.rounds.net.connection import Connection
from eftdist.rounds.net.invite import Invite, read_secret
from eftdist.rounds.net.tls import label, tls_context
from eftdist.rounds.node import Node
from eftdist.rounds.state import OuterState
from eftdist.rounds.turns import Turns
from eftdist.rounds.weights import PlainWeights
from tests.coordinator.conftest import small_run

SECRET, SIZES, TELLTALE = b"0123456789abcdef", (700, 90_000), "a-setting-that-must-stay-private"


@contextlib.contextmanager
def coordinator(folder, host="127.0.0.1", port=0):
    stop, log = threading.Event(), []
    with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        invite = Invite(host, listener.getsockname()[1], SECRET)
        thread = threading.Thread(target=Coordinator(folder, SECRET, log.append).serve, args=(listener, stop.is_set))
        thread.start()
        try:
            yield invite, log
        finally:
            stop.set()
            thread.join()


class SmallNode:
    def __init__(self, invite, node=0, nodes=1, beta=0.6):
        self.params = [torch.linspace(1, 2, size) for size in SIZES]
        state = OuterState(PlainWeights(self.params), fuse=False, has_momentum=beta > 0)
        self.loop = Turns(state, Node(Group(None, torch.device("cpu"), Meter()), [0]), node, 4, 4)
        layout = [p.Parameter("a", [SIZES[0]], 0), p.Parameter("b", [SIZES[1]], 6)]
        run = small_run(parameters=layout, blocks=state.blocks, outer_lr=0.8, outer_beta=beta, recipe=TELLTALE.encode())
        hello = p.Hello("one", node, 1, None, run, p.Terms(nodes, nodes, 30), p.TurnPosition(0, 0, self.loop.schedule))
        self.link = CoordinatorLink(invite, hello, {"config.json": b"{}"})
        self.waited_for, self._chance = set(), torch.Generator().manual_seed(node)

    def handle(self, event):
        assert not isinstance(event, p.Refused | p.CatchUp), event
        if isinstance(event, Decision):
            assert not event.rejected, event.rejected  # so the coordinator's weights have our bits
            self.link.post(p.Needs(self.loop.turn))
        if isinstance(event, Idle):
            self.waited_for.add(event.waiting_for)
        if isinstance(event, p.WantFragment):
            content = self.loop.copy_fragment(event.index, Path(tempfile.gettempdir()))
            self.link.upload_fragment(event.index, self.loop.turn, content)

    def train(self, steps, until=lambda: True):
        while steps > 0 or not until():
            steps -= 1
            for param in self.params:
                param.add_(torch.randn(len(param), generator=self._chance), alpha=0.01)
            self.loop.count_step(1 + self.loop.index)
            while event := self.loop.sync(self.link, Status):
                self.handle(event)

    def finish(self):
        while event := self.loop.sync(self.link, Status, final=True):
            self.handle(event)
        while self.link.wants_weights:
            self.handle(self.loop.receive(self.link))
        self.link.close()
        return self.loop.state.shared


def fetched(invite):
    pieces = []
    visitor.download_model(invite, lambda data, total: pieces.append(data))
    return torch.frombuffer(bytearray(b"".join(pieces)), dtype=torch.float32).view(-1, 128)


def stored(folder):
    return Project(folder, SECRET, print).stage.history


def side_by_side(nodes, steps):
    async def train_all():
        await asyncio.gather(
            *(asyncio.to_thread(lambda each=each: (each.train(steps), each.finish())) for each in nodes)
        )

    asyncio.run(train_all())


@pytest.mark.parametrize(("nodes", "beta"), [(2, 0.6), (3, 0.0), (5, 0.6)])
def test_the_coordinators_weights_have_the_nodes_bits_and_traffic_does_not_grow_past_three(tmp_path, nodes, beta):
    with coordinator(tmp_path) as (invite, _):
        members = [SmallNode(invite, node, nodes, beta) for node in range(nodes)]
        side_by_side(members, 12)
        assert all(torch.equal(each.loop.state.shared, fetched(invite)) for each in members)
    records = list(stored(tmp_path).turns.values())[:12]
    assert {len(record.parts) for record in records} == {nodes if nodes <= 3 else 2}
    assert all(record.decision.counted == list(range(nodes)) for record in records)


def test_a_hub_that_is_stopped_just_as_news_arrives_ends(tmp_path):
    with coordinator(tmp_path) as (invite, _):
        side_by_side([SmallNode(invite)], 2)

    async def ends():
        hub = Hub(Project(tmp_path, SECRET, print), print)
        await asyncio.sleep(0.05)
        hub.notify()
        await asyncio.sleep(0)
        hub.stop()
        await asyncio.wait([hub.task], timeout=5)
        return hub.task.cancelled()

    assert asyncio.run(ends())


def random_messages(count, real, size=1.0):
    return [encode(without_padding(size * torch.randn(len(real), 128), real), real) for _ in range(count)]


BLOCKS = st.lists(st.integers(1, 128), min_size=1, max_size=5).map(lambda real: torch.tensor(real, dtype=torch.int32))


@given(st.integers(1, 9), BLOCKS, st.integers(0, 99))
def test_the_two_messages_of_a_mean_are_the_codecs_and_what_they_leave_goes_out_later(nodes, real, seed):
    torch.manual_seed(seed)
    messages, weights = random_messages(nodes, real), torch.rand(nodes).tolist()
    mean = sum(weight * decode_sum([message], real) for message, weight in zip(messages, weights, strict=True))
    residual, arrays = np.zeros((len(real), 128), np.float32), [message.numpy() for message in messages]
    first, *later = (compress_mean(arrays, weights, residual, real.numpy()) for _ in range(30))
    assert torch.allclose(decode_sum([torch.tensor(first[0])], real), decode_sum([encode(mean, real)], real), rtol=0.01)
    sent = sum(decode_sum(list(torch.tensor(parts)), real) for parts in (first, *later))
    assert (sent - 30 * mean).norm() == pytest.approx(np.linalg.norm(residual), abs=1e-3)
    assert (sent / 30 - mean).norm() <= 0.1 * mean.norm()


@given(st.integers(1, 3), BLOCKS, st.sampled_from([1.0, 1e-4, 1e-39]), st.booleans(), st.integers(0, 99))
def test_the_coordinators_outer_step_has_the_bits_of_a_nodes(parts, real, size, has_momentum, seed):
    torch.manual_seed(seed)
    messages, factors = random_messages(parts, real, size), torch.rand(2 + parts)
    state = [without_padding(size * torch.randn(len(real), 128), real) for _ in range(1 + has_momentum)]
    ours, g = [x.numpy().copy() for x in state], torch.zeros(len(real), 128, dtype=torch.float64)
    kernels.step_shared(*[*ours, None][:2], [x.numpy() for x in messages], real.numpy(), factors.tolist())
    for message, weight in zip(messages, factors[2:], strict=True):
        arithmetic.add_message(g, message, weight, real)
    arithmetic.step_shared(*[*state, None][:2], g, *factors[:2])
    assert [x.tobytes() for x in ours] == [x.numpy().tobytes() for x in state]
    assert kernels.checksum(ours[0]) == arithmetic.checksum(state[0])


def test_a_download_keeps_one_version_while_later_turns_replace_it(tmp_path):
    with coordinator(tmp_path) as (invite, _):
        node = SmallNode(invite)
        node.train(2)
        node.finish()
    history = stored(tmp_path)
    _, file = history.open_fragment(0)
    before = os.pread(file.fileno(), 10**6, 0)
    for turn in range(history.head, history.head + 12):
        decision = replace(history.turns[0].decision, turn=turn)
        history.advance(msgspec.structs.replace(history.turns[0], decision=decision, checksum=None))
        history.bring_up_to_date(turn % 4)
    assert file.read() == before != history.open_fragment(0)[1].read()


@pytest.mark.parametrize("damaged", ["shared/*/fragment-*", "blobs/*", "*/**/*"])
def test_damaged_files_are_built_again_or_refilled_by_a_node_and_never_believed(tmp_path, damaged):
    with coordinator(tmp_path) as (invite, _):
        node = SmallNode(invite)
        node.train(9, until=lambda: visitor.status(invite)["snapshots"])
    for path in filter(Path.is_file, tmp_path.glob(damaged)):
        path.write_bytes(bytes(path.stat().st_size))
    with coordinator(tmp_path, port=invite.port):
        assert visitor.status(invite)["step"] >= 8
        node.train(9, until=lambda: visitor.status(invite)["has_model"])
        assert torch.equal(node.finish(), fetched(invite))


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (lambda message: message.to_bytes() + bytes(100), "bytes, not"),
        (lambda message: message.to_bytes()[:-1], "bytes, not"),
        (lambda message: message._replace(tokens=1e30).to_bytes(), "it claims 1e+30 tokens"),
    ],
)
def test_a_message_that_cannot_be_right_is_named_and_holds_nobody_up(tmp_path, spoil, why):
    with coordinator(tmp_path) as (invite, _):
        sound, faulty = SmallNode(invite, 0, 2), SmallNode(invite, 1, 2)
        sound.link.send(0, sound.loop.compose(0, Status())._replace(tokens=1).to_bytes())
        faulty.link.send(0, spoil(faulty.loop.compose(0, Status())))
        while not isinstance(event := sound.link.receive(0), Delivery):
            pass
        sound.link.close(), faulty.link.close()
    assert event.decision.counted == [0] and why in event.decision.rejected[1]


def test_screening_remembers_the_usual_size_through_a_restart(tmp_path):
    with coordinator(tmp_path) as (invite, _):
        node = SmallNode(invite)
        node.train(20)
    with coordinator(tmp_path, port=invite.port), pytest.raises(AssertionError, match="times the usual size"):
        node.params[1].add_(100.0)
        node.train(3)
    node.link.close()


@pytest.mark.parametrize("number", [float("nan"), float("inf"), -1.0])
def test_numbers_that_would_poison_the_others_do_not_get_in(number):
    hello = p.Hello("one", 0, 1, number, small_run(), None, None)
    for message in (hello, p.Heartbeat(p.Report(step_seconds=number)), p.Received(0, number)):
        with pytest.raises(msgspec.ValidationError):
            msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=p.ToCoordinator)


def test_a_turn_that_arrives_damaged_is_not_applied(tmp_path, monkeypatch):
    send = Connection.send

    async def flip_a_bit(connection, message):
        if isinstance(message, p.PartChunk) and message.turn == 2:
            message = msgspec.structs.replace(message, data=bytes([message.data[0] ^ 1]) + message.data[1:])
        await send(connection, message)

    monkeypatch.setattr(Connection, "send", flip_a_bit)
    with coordinator(tmp_path) as (invite, _):
        nodes = [SmallNode(invite, node, 2) for node in range(2)]
        with pytest.raises(AssertionError, match="CatchUp"):
            side_by_side(nodes, 5)
        assert [node.loop.turn for node in nodes] == [2, 2]
        for node in nodes:
            node.link.close()


def test_each_invite_admits_its_holder_alone_until_it_is_revoked(tmp_path, monkeypatch):
    with coordinator(tmp_path) as (invite, _):
        people = {each.name: each for each in Ledger(tmp_path).read("members", Person)}
        owner = replace(invite, secret=people["owner"].secret)
        ann, kid = (
            replace(invite, secret=visitor.ask(owner, p.Admit(name, name == "Kid"))["secret"])
            for name in ("Ann", "Kid")
        )
        for caller in (ann, kid, invite):
            for request in (p.Admit("Eve", False), p.Revoke("Ann"), p.Change(p.StageName.unnamed(), None)):
                with pytest.raises(BadInput, match="only the project's owner"):
                    visitor.ask(caller, request)
        with pytest.raises(BadInput, match="for watching only"):
            visitor.describe(kid)
        for name, why in (("ANN ", "has an invite already"), ("Owner", "Choose another"), ("a\x1b[2J", "printable")):
            with pytest.raises(BadInput, match=why):
                visitor.ask(owner, p.Admit(name, False))
        with monkeypatch.context() as patch, pytest.raises(BadInput, match="has another secret"):
            patch.setattr("eftdist.rounds.net.connection.label", lambda secret: label(owner.secret))
            visitor.status(ann)
        node = SmallNode(ann)
        node.train(9)
        visitor.ask(owner, p.Revoke("ann"))
        with pytest.raises(AssertionError, match="revoked"):
            node.train(9)
    with coordinator(tmp_path, port=invite.port):
        with pytest.raises(BadInput, match="revoked"):
            visitor.status(ann)
        members = {each["name"]: each for each in visitor.status(kid)["members"]}
        assert {name: each["state"] for name, each in members.items()} == {
            "invite": "away",
            "Ann": "revoked",
            "Kid": "watching",
        }
        assert members["Ann"]["tokens"] > 0


def test_a_name_with_a_dead_address_before_its_live_one_connects(tmp_path, monkeypatch):
    with coordinator(tmp_path) as (invite, _), socket.create_server(("127.0.0.2", invite.port), backlog=0) as dead:
        # Once a listener's queue is full, it drops further attempts without a word, as a dead route does.
        filler = socket.create_connection(dead.getsockname())
        found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (ip, invite.port)) for ip in ("127.0.0.2", "127.0.0.1")]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **options: found)
        monkeypatch.delattr(os, "memfd_create")  # as in conda-forge's Python
        tls_context.cache_clear()
        assert visitor.status(replace(invite, host="home.example"))["state"] == "empty"
        filler.close()


def test_a_full_disk_on_the_coordinator_is_named_and_waited_out(tmp_path, monkeypatch):
    with coordinator(tmp_path) as (invite, log):
        node, append = SmallNode(invite), StageHistory.flush
        node.train(5)

        def append_once_named(history, record):
            if not any("No space left" in str(why) for why in node.waited_for):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            append(history, record)

        monkeypatch.setattr(StageHistory, "flush", append_once_named)
        node.train(5)
        assert torch.equal(node.finish(), fetched(invite))
    assert any("No space left on device. The run waits" in line for line in log)


def test_a_disk_that_is_too_small_is_found_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr("eftdist.coordinator.project.coordinator_bytes", lambda *sizes: 10**15)
    with coordinator(tmp_path) as (invite, _):
        node = SmallNode(invite)
        while isinstance(event := node.link.receive(0), Idle):
            pass
        node.link.close()
    assert "this run needs 1e+03 TB" in event.why


def test_a_capture_of_the_link_holds_no_setting_weight_or_secret(tmp_path):
    capture = bytearray()

    def tap(listener, port):
        near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        with contextlib.suppress(OSError), near, far:
            while data := (source := select.select([near, far], [], [])[0][0]).recv(2**16):
                capture.extend(data)
                (far if source is near else near).sendall(data)

    with coordinator(tmp_path) as (invite, _), socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=tap, args=(listener, invite.port), daemon=True).start()
        node = SmallNode(replace(invite, port=listener.getsockname()[1]))
        node.train(2)
        node.finish()
    assert len(capture) > 8 * sum(SIZES), "the weights and their momentum were uploaded"
    first_weights = np.lib.stride_tricks.sliding_window_view(torch.linspace(1, 2, SIZES[1]).numpy(), 2)[::5000]
    assert not any(each in capture for each in (TELLTALE.encode(), SECRET, b"steps", *map(bytes, first_weights)))


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_caller_with_a_wrong_secret_or_none_gets_nothing(tmp_path, host):
    with contextlib.ExitStack() as stack:
        try:
            invite, _ = stack.enter_context(coordinator(tmp_path, host))
        except OSError:
            pytest.skip(f"needs the address {host}")
        assert visitor.status(invite)["state"] == "empty"
        for secret in (b"another secret, as long", b""):
            with pytest.raises(BadInput, match="has another secret"):
                visitor.status(replace(invite, secret=secret))
        careless = ssl.create_default_context()  # it accepts any server, and has no certificate of its own
        careless.check_hostname, careless.verify_mode = False, ssl.CERT_NONE
        answer = b""
        with (
            contextlib.suppress(OSError),
            careless.wrap_socket(socket.create_connection((host, invite.port))) as caller,
        ):
            caller.sendall(f"GET /{eftdist.__version__} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
            answer = caller.recv(1000)
        assert not answer


def test_a_thousand_idle_connections_and_a_failed_accept_lock_nobody_out(tmp_path, monkeypatch):
    accept, failures = socket.socket.accept, [OSError(errno.EMFILE, "Too many open files"), OSError(errno.EPROTO, "")]

    def failing_accept(listener):
        if failures:
            raise failures.pop()
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", failing_accept)
    with coordinator(tmp_path) as (invite, _), contextlib.ExitStack() as idle:
        visitor.status(invite)
        callers = [idle.enter_context(socket.create_connection((invite.host, invite.port))) for _ in range(1000)]
        node = SmallNode(invite)
        node.train(5)
        assert torch.equal(node.finish(), fetched(invite)) and not failures
        with pytest.raises(BlockingIOError):  # they are still open
            callers[0].recv(1, socket.MSG_DONTWAIT)


def hold_back_until_closed(monkeypatch, kinds):
    """Makes a caller so slow that the coordinator has hung up before it sends a message of these kinds."""
    send = Connection.send

    async def late_send(connection, message):
        if isinstance(message, kinds):
            await connection._websocket.wait_closed()
        await send(connection, message)

    monkeypatch.setattr(Connection, "send", late_send)


def test_another_version_is_refused_by_name_however_late_it_speaks(tmp_path, monkeypatch):
    why = f"has eftdist 0.2.9 and the coordinator has {eftdist.__version__}"
    hold_back_until_closed(monkeypatch, (p.Ask, p.Hello))
    with coordinator(tmp_path) as (invite, _):
        monkeypatch.setattr("eftdist.rounds.net.connection.eftdist", type("Older", (), {"__version__": "0.2.9"}))
        with pytest.raises(BadInput, match=why):
            visitor.status(invite)
        link = SmallNode(invite).link
        refusal = link._events.get(timeout=20)
        link.close()
        assert why in refusal.why


def test_a_node_keeps_the_reason_to_wait_when_its_heartbeat_finds_the_connection_closed(tmp_path, monkeypatch):
    refusals = threading.Semaphore(0)

    def refuse(coordinator, hello):
        refusals.release()
        return p.Refused("a place in the run", may_pass=True)

    monkeypatch.setattr(Project, "consider", refuse)
    hold_back_until_closed(monkeypatch, p.Heartbeat)
    failures = []
    monkeypatch.setattr("eftdist.rounds.coordinator_link.explain", failures.append)
    with coordinator(tmp_path) as (invite, _):
        link = SmallNode(invite).link
        assert refusals.acquire(timeout=20) and refusals.acquire(timeout=20)
        waiting_for = link.receive(0).waiting_for
        link.close()
    assert waiting_for == "a place in the run" and not failures


def test_a_message_of_the_wrong_type_ends_only_its_own_connection(tmp_path):
    class Hello(msgspec.Struct, tag=True, array_like=True):
        session: int

    with coordinator(tmp_path) as (invite, _):
        with pytest.raises(visitor.NotYet, match="the connection closed"):
            visitor._visit(invite, Hello(1), lambda connection: connection.receive())
        assert visitor.status(invite)["state"] == "empty"


@given(st.binary(max_size=40), st.sampled_from(["example.org", "10.0.0.1", "::1"]))
def test_an_invite_as_editors_and_chat_programs_save_it(tmp_path, secret, host):
    Invite(host, 29500, secret).write(path := tmp_path / "invite")
    assert path.stat().st_mode & 0o077 == 0
    path.write_bytes(b"\xef\xbb\xbf " + path.read_bytes().strip() + b"\r\n\r\n")
    assert Invite.read(path) == Invite(host, 29500, secret)


@pytest.mark.parametrize("content", [b"", b"\xff\xfe", b"https://a@b:1", b"eftdist://a@b", b"eftdist://a@b:99999"])
def test_what_is_no_invite_is_refused(tmp_path, content):
    (tmp_path / "invite").write_bytes(content)
    with pytest.raises(BadInput, match="is not an invite"):
        Invite.read(tmp_path / "invite")


def test_an_invite_may_be_pasted_and_no_message_repeats_its_secret(cli):
    secret = "0123456789abcdef" * 4
    assert Invite.read(f" eftdist://{secret}@example.org:29500\n") == Invite("example.org", 29500, secret.encode())
    for typed in (f"eftdist://{secret}@example.org", f"eftdist:/{secret}@a:1", secret, f"x eftdist://{secret}@a:1"):
        assert secret[:12] not in cli(f"join {typed}", expect=2)


def test_a_secret_as_editors_save_it(tmp_path):
    (path := tmp_path / "secret").write_bytes(b"\xef\xbb\xbf" + SECRET + b"\r\n")
    assert read_secret(str(path)) == SECRET
    path.write_text("hunter2")
    with pytest.raises(BadInput, match="too short"):
        read_secret(str(path))


def test_a_folder_with_files_of_the_users_own_is_refused_and_left_alone(tmp_path):
    (tmp_path / "shared").mkdir()
    with pytest.raises(BadInput, match="has a `shared` that the coordinator would write over"):
        coordinate(tmp_path, "127.0.0.1", None, None, Reporter())
    assert [path.name for path in tmp_path.iterdir()] == ["shared"]
