"""One node's side of the membership: its line to the coordinator, and its messages to and from the other nodes."""

import contextlib
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from eftdist.membership.channel import Address, Channel, Frame, Note, in_background, listen, serve
from eftdist.membership.outbox import Outbox

Answer = TypeVar("Answer")
_BEAT_SECONDS = 1.0


class Halted(Exception):
    """This node is out of the run, for the reason given. It may enrol again."""


class Decided(NamedTuple):
    payloads: dict[int, bytes]  # the messages that count, by node
    news: Note  # the coordinator's decision


class Membership:
    def __init__(self, coordinator: Address, secret: bytes, hello: Note) -> None:
        """Enrols. Raises OSError where no coordinator answers."""
        self.node, self._secret, self._timeout = hello["node"], secret, hello["timeout"]
        self._control = Channel.call(coordinator, secret, self._timeout)
        self._listener = listen((self._control.socket.getsockname()[0], 0))  # on the run's own address alone
        self._changed = threading.Condition()
        self._notes: deque[Note] = deque()  # the coordinator's, in order
        self._failure: OSError | None = None
        self._inbox: dict[int, dict[int, bytes]] = {}  # by turn and sender
        self._handed: deque[Frame | None] = deque()  # a joiner's, from its donor; None once that line is down
        self._callers: list[Channel] = []
        self._peers: dict[tuple[int, str], Outbox] = {}  # by node and address
        self._joiners: dict[int, Outbox] = {}
        self._sent_by_closed = 0
        self._turn = -1  # the last that this node has sent
        self.present: list[int] = []  # at the coordinator
        self._control.send(hello | {"address": self._listener.getsockname()[:2]})
        for task in (self._listen_to_coordinator, self._beat):
            in_background(task)
        in_background(serve, self._listener, secret, self._listen_to_node)

    def _listen_to_coordinator(self) -> None:
        try:
            while True:
                note = self._control.receive().note
                with self._changed:
                    self.present = note.get("present", self.present)
                    self._notes.extend([] if "beat" in note else [note])
                    self._changed.notify_all()
        except OSError as error:
            with self._changed:
                self._failure = error
                self._changed.notify_all()

    def _report(self, **more: Any) -> None:
        with self._changed:
            note = {"bytes_received": sum(channel.bytes_received for channel in self._callers)} | more
            note |= {"turn": self._turn, "has": list(self._inbox.get(self._turn, ()))}
            with contextlib.suppress(OSError):  # which the listening thread sees too
                self._control.send(note)

    def _beat(self) -> None:
        while not self._failure:
            time.sleep(min(_BEAT_SECONDS, self._timeout / 4))
            self._report(beat=True)

    def _listen_to_node(self, channel: Channel, hello: Note) -> None:
        if hello["handover"]:
            self._take_handover(channel)
            return
        with self._changed:
            self._callers.append(channel)
        while True:
            note, payload = channel.receive()
            self._put(note["turn"], hello["node"], payload)

    def _take_handover(self, channel: Channel) -> None:
        frame: Frame | None = Frame({}, b"")
        while frame:
            try:
                frame = channel.receive()
                if "bulk" in frame.note:
                    channel.send({"got": True})
            except OSError:
                frame = None
            with self._changed:
                self._handed.append(frame)
                self._changed.notify_all()

    def _put(self, turn: int, sender: int, payload: bytes) -> None:
        with self._changed:
            self._inbox.setdefault(turn, {}).setdefault(sender, payload)
            if turn == self._turn and self._inbox[turn].keys() >= {node for node, _ in self._peers}:
                self._report()

    def _wait(self, ready: Callable[[], Answer | None], seconds: float | None = None) -> Answer | None:
        """For `ready` to give something. What has come already is good even after a halt."""

        def halt() -> str | None:
            lost = "the coordinator is gone, or out of reach" if self._failure else None
            return next((note["halt"] for note in self._notes if "halt" in note), lost)

        with self._changed:
            self._changed.wait_for(lambda: ready() or halt(), seconds)
            if not ready() and (why := halt()):
                raise Halted(why) from self._failure
            return ready()

    def next_note(self, seconds: float | None = None) -> Note:
        """The coordinator's; empty if none came in time."""
        note = self._wait(lambda: self._notes[0] if self._notes and "halt" not in self._notes[0] else None, seconds)
        if note:
            self._notes.popleft()
            self._follow(note)
        return note or {}

    def _follow(self, note: Note) -> None:
        if "roster" not in note:
            return
        wanted = {(each["node"], str(each["address"])): each["address"] for each in note["roster"]}
        with self._changed:
            for key in self._peers.keys() - wanted.keys():
                self._close(self._peers.pop(key))
            for key in (key for key in wanted if key not in self._peers and key[0] != self.node):
                self._peers[key] = self._outbox(wanted[key], handover=False)
        still_joining = {node for node, state in note["others"] if state == "joining"}
        for node in self._joiners.keys() - still_joining - {each["node"] for each in note["roster"]}:
            self._close(self._joiners.pop(node))

    def _outbox(self, address: list[Any], *, handover: bool) -> Outbox:
        return Outbox((address[0], address[1]), self._secret, {"node": self.node, "handover": handover}, self._timeout)

    def _close(self, outbox: Outbox) -> None:
        self._sent_by_closed += outbox.bytes_sent
        outbox.abandon()

    @property
    def bytes_sent(self) -> int:
        return self._sent_by_closed + sum(each.bytes_sent for each in (*self._peers.values(), *self._joiners.values()))

    def all_gather(self, offer: Note) -> list[Note]:
        """Among the founders, before the first turn."""
        self._report(offer=offer)
        note = self._wait(lambda: next((note for note in self._notes if "offers" in note), None))
        assert note
        with self._changed:
            self._notes.remove(note)  # a resumed turn's decision may have come before it
        return note["offers"]

    def post(self, turn: int, payload: bytes) -> None:
        for outbox in self._peers.values():
            outbox.put(Frame({"turn": turn}, payload))

    def send(self, turn: int, payload: bytes) -> None:
        self.post(turn, payload)
        with self._changed:
            self._turn, self._inbox = turn, {each: got for each, got in self._inbox.items() if each >= turn}
            self._put(turn, self.node, payload)

    def receive(self, turn: int, position: Note) -> Decided:
        """Waits for the turn's decision, and passes it on to those who join through this node, with `position`."""
        news = self.next_note()
        decided = Decided({node: self._inbox[turn][node] for node in news["counted"]}, news | position)
        admitted = {each["node"] for each in news.get("roster", ())}
        for node, outbox in list(self._joiners.items()):
            sizes = [[sender, len(payload)] for sender, payload in decided.payloads.items()]
            outbox.put(Frame({"news": decided.news, "sizes": sizes}, b"".join(decided.payloads.values())))
            if node in admitted:
                self._sent_by_closed += outbox.bytes_sent
                self._joiners.pop(node).end()
        return decided

    def hand_over(self, node: int, address: list[Any], header: Note, state: list[memoryview]) -> None:
        if node in self._joiners:
            self._close(self._joiners[node])
        self._joiners[node] = outbox = self._outbox(address, handover=True)
        outbox.put(Frame(header, b""))
        for part in state:
            outbox.put_bulk(part)

    def _next_handed(self) -> Frame:
        with contextlib.suppress(Halted):  # a donor that has finished the run may still be sending the rest
            self._wait(lambda: bool(self._handed) or None)
        with self._changed:
            self._changed.wait_for(lambda: self._handed, self._timeout)
        if not self._handed or not (frame := self._handed.popleft()):
            raise Halted("the node that it was joining through went away")
        return frame

    def handed_header(self) -> Note:
        return self._next_handed().note

    def handed_state(self, size: int) -> Iterator[bytes]:
        while size > 0:
            yield (chunk := self._next_handed().payload)
            size -= len(chunk)

    def handed_turn(self) -> Decided:
        """The next turn that this node has missed. Having none left, it asks for its place."""
        if not self._handed:
            self._report(caught_up=True)
        note, joined = self._next_handed()
        payloads, start = {}, 0
        for sender, size in note["sizes"]:
            payloads[sender], start = joined[start : start + size], start + size
        if any(each["node"] == self.node for each in note["news"].get("roster", ())):
            self._follow(note["news"])
        return Decided(payloads, note["news"])

    def leave(self, last_messages: dict[int, bytes], final_turn: int | None) -> None:
        """Gives up its place at once, and then sees its messages, by turn, to their end. `final_turn` is given where
        the run has finished: those who are joining through this node then get the rest too."""
        for turn, payload in last_messages.items():
            self.post(turn, payload)
        outboxes = [*self._peers.values(), *(self._joiners.values() if final_turn else ())]
        self._report(leaving=True, final_turn=final_turn)
        if self._failure:  # the others may be out of reach too, and have no use for these messages
            outboxes = []
        for outbox in outboxes:
            outbox.end()
        for outbox in outboxes:
            outbox.wait()
        self.close()

    def close(self) -> None:
        self._control.close()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
