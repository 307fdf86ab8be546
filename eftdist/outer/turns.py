"""The four steps of `local`, a fragment of the model at a time. docs/architecture.md walks through them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eftdist.outer.messages import Delivery, Link, Message, Status, as_tensor, message_bytes
from eftdist.outer.node import Node
from eftdist.outer.state import OuterState
from eftdist.parallel.ownership import length, split
from eftdist.parallel.shards import Shard

FRAGMENTS = 4
SYNC_EVERY = 44  # steps: 0.026 bits a parameter a step


class OuterSettings(NamedTuple):
    sync_every: int
    lr: float
    beta: float

    @classmethod
    def for_nodes(cls, nodes: int) -> "OuterSettings":
        """The mean of more nodes' moves is shorter and less noisy, so it takes a longer outer step."""
        lr, beta = (1.0, 0.0) if nodes == 1 else (0.8, 0.6) if nodes == 2 else (1.0, 0.7)
        return cls(SYNC_EVERY, lr, beta)


class Arrival(NamedTuple):
    """What came with a turn. It is the same on every node."""

    statuses: dict[int, Status]  # by node
    dropped: dict[int, str]  # why a node's message did not count
    news: dict[str, Any]


class SharedWeightsDiffer(RuntimeError):
    pass


class Turns:
    """Each fragment has its turn once in `sync_every` steps. A turn's message is due when the next turn begins."""

    def __init__(self, state: OuterState, node: Node, index: int, settings: OuterSettings) -> None:
        """`index` is this node's. Its leader needs a `link` before the first turn."""
        self.state, self.node, self.index, self.settings = state, node, index, settings
        self.fragments = split(state.whole, min(FRAGMENTS, state.blocks))
        self.width = max(map(length, self.fragments))  # of every message, in blocks
        self.link: Link | None = None
        self.steps = self.turn = 0  # taken; and the one that is under way, or else next
        self.under_way: Message | None = None  # this node's; only its leader's has the whole node's signs
        self._tokens = [0.0] * len(self.fragments)  # since each was last sent

    @property
    def message_size(self) -> int:
        return message_bytes(self.width)

    @property
    def total(self) -> int:
        """The turns of a run that ends now, with its last round."""
        return self.steps * len(self.fragments) // self.settings.sync_every + len(self.fragments)

    def fragment(self, turn: int) -> slice:
        return self.fragments[turn % len(self.fragments)]

    def count(self, tokens: float) -> None:
        """After each of this node's steps."""
        self.steps += 1
        self._tokens = [before + tokens for before in self._tokens]

    def is_due(self) -> bool:
        """Whether a turn should begin now, and so the one under way end."""
        begun = self.turn + (self.under_way is not None)
        return begun < self.steps * len(self.fragments) // self.settings.sync_every

    def compose(self, turn: int, status: Status, keeps_tokens: bool = False) -> Message:
        signs, checksum = self.state.encode(self.fragment(turn), self.width)
        signs = self.node.sum_to_leader(signs)
        checksum = int(self.node.sum_to_leader(torch.tensor([checksum]))) % 2**64
        place = turn % len(self.fragments)
        tokens = self._tokens[place]
        self._tokens[place] = tokens if keeps_tokens else 0.0
        return Message(turn, tokens, checksum, status, signs)

    def send(self, status: Status, last: bool = False) -> None:
        self.under_way = self.compose(self.turn, status)
        if self.link:
            self.link.send(self.turn, self.under_way.to_bytes(), last)

    def last_round(self, status: Status) -> bool:
        """After the last step each fragment has one more turn. Begins the next of them; or says that none is left, and
        makes the shared weights this node's own."""
        if self.turn < self.total:
            self.send(status, last=self.turn == self.total - 1)
        else:
            self.start_from_shared()
        return self.under_way is not None

    def receive(self) -> Delivery:
        """Waits for the turn that is under way."""
        return self.node.share(self.link.receive(self.turn) if self.link else None)

    def _check(self, delivery: Delivery) -> tuple[dict[int, Message], Arrival]:
        """All nodes see the same bytes, so all drop the same messages."""
        messages, arrival = dict[int, Message](), Arrival({}, {}, delivery.news)
        for sender, payload in sorted(delivery.payloads.items()):
            try:
                message = Message.from_bytes(payload, self.turn, self.width)
                arrival.statuses[sender] = message.status
                if not message.is_finite():
                    raise ValueError("it holds a value that is not finite")
                messages[sender] = message
            except ValueError as error:
                arrival.dropped[sender] = str(error)
        if len({message.checksum for message in messages.values()}) > 1:
            nodes = ", ".join(map(str, messages))
            raise SharedWeightsDiffer(f"the shared weights differ among nodes {nodes} at step {self.steps:,}")
        return messages, arrival

    def apply(self, delivery: Delivery) -> Arrival:
        """Ends the turn. What a node has not sent, or sent in vain, stays in its own weights."""
        messages, arrival = self._check(delivery)
        fragment, total = self.fragment(self.turn), sum(message.tokens for message in messages.values())
        if total:
            weights = [message.tokens / total for message in messages.values()]
            own = messages[self.index].signs if self.index in messages and self.under_way else None
            signs = [message.signs for message in messages.values()]
            self.state.step(fragment, self.turn, signs, own, weights, self.settings.lr, self.settings.beta)
        if self.index in arrival.dropped:
            self.state.reset_local(fragment)
        self.turn, self.under_way = self.turn + 1, None
        return arrival

    def export(self) -> dict[str, Tensor]:
        """Of a message under way only this node's own is kept, and is sent again. So saving waits for nobody."""
        waiting = self.under_way._replace(status=Status()).to_bytes() if self.under_way and self.node.leads else b""
        position = [self.steps, self.turn, self.under_way is not None]
        tokens = torch.tensor(self._tokens, dtype=torch.float64)
        own = {"node": torch.tensor(self.index)}
        return (
            self.state.export()
            | own
            | {"position": torch.tensor(position), "tokens": tokens, "sent": as_tensor(waiting)}
        )

    def load(self, shards: Sequence[Shard]) -> None:
        """From all the ranks of one node. A node that takes another's state starts from the shared weights."""
        self.state.load(shards)
        self.steps, self.turn, under_way = shards[0]["position"].tolist()
        self._tokens = shards[0]["tokens"].tolist()
        if shards[0]["node"] != self.index:
            self.start_from_shared()
            if under_way:
                self.send(Status())
        elif under_way:
            sent = next((shard["sent"] for shard in shards if len(shard["sent"])), torch.zeros(self.message_size))
            payload = sent.to("cpu", torch.uint8).numpy().tobytes()
            if self.link:
                self.link.send(self.turn, payload, False)
            self.under_way = Message(self.turn, 0, 0, Status(), sent)  # from here on it only marks the turn as begun

    def begin_at(self, steps: int) -> None:
        """For a run whose steps so far were taken without these turns."""
        self.steps, self.turn = steps, steps * len(self.fragments) // self.settings.sync_every

    def start_from_shared(self) -> None:
        self.state.reset_local(self.state.whole)
        self._tokens = [0.0] * len(self.fragments)
