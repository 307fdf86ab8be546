"""Sends a node's messages and applies their answers. docs/architecture.md follows one turn."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eftdist.parallel.codec import BLOCK
from eftdist.parallel.offload import HostMemory
from eftdist.parallel.ownership import length
from eftdist.rounds.budget import Ending
from eftdist.rounds.link import Link
from eftdist.rounds.messages import Decision, Delivery, Message, Status, as_tensor, message_bytes, signs_in
from eftdist.rounds.node import Node
from eftdist.rounds.schedule import Schedule, Stretch, cut_into_fragments
from eftdist.rounds.state import OuterState


class Turns:
    """Keeps one node's weights in step with the other nodes', one fragment of the model at a time.

    After each of the optimizer's steps, every rank of the node calls `count_step`, and then `sync` until that is done.
    """

    def __init__(
        self, state: OuterState, node: Node, index: int, fragments: int, sync_every: int, cycle: tuple[int, ...] = ()
    ) -> None:
        """`index` is this node's number, and `cycle` the order of the fragments' turns."""
        self.state, self.node, self.index = state, node, index
        self.fragments = cut_into_fragments(state.blocks, fragments)
        self.width = max(map(length, self.fragments))  # of every message, in blocks
        self.schedule = Schedule.even(len(self.fragments), sync_every, cycle)
        self.rotation = self.schedule.rotation
        self.steps = 0
        self.turn = 0  # the next to be applied
        self.hash = ""  # of the turns before it, if a coordinator decided them
        self._under_way: dict[int, Message] = {}  # by turn; only the leader's messages have the whole node's signs
        self._restored: list[int] = []  # turns that were under way in a checkpoint, and must be sent again
        self._void_before = 0  # earlier turns' messages were sent from weights that have been reset since
        self._tokens = [0.0] * len(self.fragments)  # trained on since each fragment was last sent
        self._tokens_sent = [0.0] * len(self.fragments)  # in each fragment's last message

    @property
    def next_to_send(self) -> int:
        return self.turn + len(self._under_way)

    @property
    def is_due(self) -> bool:
        return self.next_to_send < self.schedule.turns_begun(self.steps)

    def fragment(self, turn: int) -> slice:
        return self.fragments[self.rotation.fragment(turn)]

    def count_step(self, tokens: float) -> None:
        self.steps += 1
        self._tokens = [before + tokens for before in self._tokens]

    def sync(self, link: Link, status: Callable[[], Status], *, final: bool = False) -> object | None:
        """Sends the turns that begin after this step, and then applies an earlier one. Most steps do neither.

        Returns that turn's `Decision`, or whatever else the link has brought, and None when there is no more to do.
        Sending comes first so that the uplink is never idle. With `final`, the closing rounds follow, all are
        waited for, and the model ends with the shared weights.
        """
        while self._restored:
            turn = self._restored.pop(0)
            link.send(turn, self._under_way[turn].to_bytes())
        due = closing_from = self.schedule.turns_begun(self.steps)
        if final:
            due = int(self.schedule.total_turns(self.steps))
            link.close_rounds(self.schedule, self.steps)
        # A fragment's next message depends on the answer to its last one.
        while (turn := self.next_to_send) < due and self.rotation.turn_before(turn) < self.turn:
            link.send(turn, self.begin_turn(status(), closing_from if final else math.inf))
        must_wait = final or self.next_to_send < due
        if self._under_way and (must_wait or self.schedule.step_of(self.turn) < self.schedule.step_of(due - 1)):
            received = self.receive(link)
            return self.apply(received) if isinstance(received, Delivery) else received
        if final:
            self.reset_to_shared()
        return None

    def begin_turn(self, status: Status, closing_from: float) -> bytes:
        """Returns the next turn's message. All of a fragment's closing messages have one weight in the mean, since
        together they carry one drift."""
        turn = self.next_to_send
        index = self.rotation.fragment(turn)
        is_closing = turn >= closing_from and self.schedule.closing_rounds > 1
        if is_closing and not self._tokens[index]:
            self._tokens[index] = self._tokens_sent[index]
        self._under_way[turn] = self.compose(turn, status, by_halving=self.rotation.turn_before(turn) >= closing_from)
        self._tokens_sent[index] = self._tokens[index]
        if not is_closing:
            self._tokens[index] = 0.0
        return self._under_way[turn].to_bytes()

    def compose(self, turn: int, status: Status, by_halving: bool = False) -> Message:
        """Returns this node's message for a turn: q = Q(w − s) of its fragment. It changes nothing."""
        signs, checksum = self.state.encode(self.fragment(turn), self.width, by_halving)
        signs = self.node.sum_to_leader(signs)
        checksum = int(self.node.sum_to_leader(torch.tensor([checksum]))) % 2**64
        return Message(turn, self._tokens[self.rotation.fragment(turn)], checksum, status, signs)

    def checksum(self, index: int) -> int:
        """Returns the checksum of a fragment's shared weights, on the leader."""
        return self.compose(self.rotation.first_turn(index, 0), Status()).checksum

    def checksums(self) -> list[int]:
        return [self.checksum(index) for index in range(len(self.fragments))]

    def receive(self, link: Link) -> object:
        """Waits for the link, and returns what it gave on every rank."""
        return self.node.broadcast_object(link.receive(self.turn))

    def apply(self, delivery: Delivery) -> Decision:
        """Takes the outer step. What this node has not sent, or sent too late to count, stays in its own weights."""
        decision, parts, own = delivery
        turn = decision.turn
        if parts:
            signs = [signs_in(as_tensor(part), self.width) for part in parts]
            is_in_weights = turn in self._under_way and turn >= self._void_before
            own_signs = signs_in(as_tensor(own), self.width) if own and is_in_weights else None
            self.state.step(self.fragment(turn), turn, signs, own_signs, decision.weights, decision.lr, decision.beta)
        self._under_way.pop(turn, None)
        self.turn, self.hash, self.schedule = turn + 1, decision.hash, decision.schedule or self.schedule
        if self.index in decision.rejected:
            self.reset_to_shared()
        return decision

    def reset_to_shared(self) -> None:
        """Throws away what this node has not sent: w ← s."""
        self.state.reset_local(self.state.whole)
        self._tokens, self._tokens_sent = [0.0] * len(self.fragments), [0.0] * len(self.fragments)
        self._void_before = self.next_to_send

    def open_again(self) -> None:
        """Lets a loop go on after the closing rounds, whose turns no step has counted."""
        self.schedule = replace(self.schedule, stretches=(Stretch(self.turn, self.steps, self.schedule.sync_every),))

    def move_to(self, steps: int, turn: int) -> None:
        """Goes on from another point of the run, with the shared weights as they are and nothing under way."""
        self.steps, self.turn, self._under_way, self._restored = steps, turn, {}, []
        self.reset_to_shared()

    def skip_to(self, turn: int, hash: str) -> None:
        """For a node that catches up: the next turn that it will be sent is this one."""
        self.turn, self.hash = turn, hash

    def follow(self, schedule: Schedule) -> None:
        self.schedule = schedule

    def follow_ending(self, ending: Ending) -> None:
        self.schedule = replace(self.schedule, ending=ending)

    def start_rounds_of(self, sync_every: int) -> None:
        self.schedule = replace(self.schedule, stretches=(Stretch(0, 0, sync_every),))
        self.move_to(self.steps, self.schedule.turns_begun(self.steps))

    def _rows_on_leader(self, fragment: slice, rows: slice) -> Tensor:
        """Returns the bits of some of a fragment's rows. They are summed as integers, which keeps −0 and NaN."""
        return self.node.sum_to_leader(self.state.copy_out(fragment, rows).view(torch.int32))

    def take_first_nodes_weights(self) -> None:
        """Every rank of every node in the torch.distributed world must call it."""
        for fragment in self.fragments:
            for rows in self.state.chunks(fragment):
                bits = self.node.hosts.broadcast(self._rows_on_leader(fragment, rows))
                self.state.copy_in(fragment, rows.start, bits.view(torch.float32))
        self.reset_to_shared()

    def copy_fragment(self, index: int, folder: Path) -> memoryview:
        """Returns a fragment of s and v on the leader. It rests in a mapped file, so it takes no memory."""
        chunks = self.state.chunks(self.fragments[index])
        copy = HostMemory(torch.device("cpu"), folder).zeros((chunks[-1].stop * self.node.leads, BLOCK), torch.int32)
        for rows in chunks:
            bits = self._rows_on_leader(self.fragments[index], rows)
            if self.node.leads:
                copy[rows] = bits
        return copy.view(-1).view(torch.uint8).numpy().data

    def state_dict(self, *, in_place: bool = False) -> dict[str, Any]:
        """Of the messages under way it keeps only this node's own, to send again. So saving waits for nobody.
        With `in_place` it copies no weights, and must be written before the next step."""
        own = [message._replace(status=Status()) for message in self._under_way.values() if self.node.leads]
        return (self.state.export_in_place() if in_place else self.state.export()) | {
            "node": torch.tensor(self.index),
            "position": torch.tensor([self.steps, self.turn, len(self._under_way)]),
            "hash": as_tensor(self.hash.encode()),
            "schedule": torch.tensor(self.schedule.stretches),
            "closing_rounds": torch.tensor(self.schedule.closing_rounds),
            "void_before": torch.tensor(self._void_before),
            "tokens": torch.tensor(self._tokens, dtype=torch.float64),
            "sent": as_tensor(b"".join(message.to_bytes() for message in own)),
        }

    def load_state_dict(self, shards: Sequence[Mapping[str, Tensor]], *, is_alone: bool = False) -> None:
        """Loads what all the ranks of one node saved. Another node's state gives only the shared weights, since that
        node will send its own work. A node that `is_alone` takes over that work too."""
        self.state.load(shards)
        first = shards[0]
        steps, turn, under_way = first["position"].tolist()
        self.hash = bytes(first["hash"].tolist()).decode() if "hash" in first else ""  # since format 4
        if "schedule" in first:  # format 2 has neither this nor void_before
            stretches = tuple(Stretch(*stretch) for stretch in first["schedule"].tolist())
            closing_rounds = int(first.get("closing_rounds", 1))
            self.schedule = replace(self.schedule, stretches=stretches, closing_rounds=closing_rounds)
            self._void_before = int(first["void_before"])
        else:
            self.schedule = replace(self.schedule, closing_rounds=1)
        if first["node"] != self.index and not is_alone:
            self.move_to(steps, turn)
            return
        self.steps, self.turn, self._tokens = steps, turn, first["tokens"].tolist()
        self._restored = list(range(turn, turn + under_way))
        sent = max((shard["sent"] for shard in shards), key=len).to("cpu", torch.uint8)
        for index, each in enumerate(self._restored):
            size = message_bytes(self.width)
            if self.node.leads:
                self._under_way[each] = Message.parse(sent[index * size : (index + 1) * size], each, self.width)
            else:  # the other ranks only need to know that the turn has begun
                self._under_way[each] = Message(each, 0, 0, Status(), sent)
