"""What a node sends in a turn, and the link that carries it between the nodes' first ranks."""

import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from eftdist.comm.codec import MESSAGE_BYTES, scale_of
from eftdist.comm.groups import Group
from eftdist.comm.transport import Transfer


class Status(NamedTuple):
    """What the other nodes must know of this one. It rides with the signs, so that no step waits for a round trip."""

    loss: float = float("nan")  # the mean since its last message
    rows_per_second: float = 0.0  # while it computed
    skipped: int = 0
    skipped_in_a_row: int = 0
    pause: bool = False
    save: bool = False


_HEADER = struct.Struct("<IfQffIH??")


class Message(NamedTuple):
    turn: int
    tokens: float  # trained on since this fragment was last sent: the message's weight in the mean
    checksum: int  # of the fragment's shared weights, which must be the same on every node
    status: Status
    signs: Tensor  # [blocks, 18] on the host: Q(w − s) of the turn's fragment

    def to_bytes(self) -> bytes:
        status = self.status._replace(skipped_in_a_row=min(self.status.skipped_in_a_row, 2**16 - 1))
        return _HEADER.pack(self.turn, self.tokens, self.checksum, *status) + self.signs.numpy().tobytes()

    @classmethod
    def from_bytes(cls, payload: bytes, turn: int, blocks: int) -> Self:
        """Raises ValueError, with the fault, for what is not this turn's message."""
        if len(payload) != message_bytes(blocks):
            raise ValueError(f"it has {len(payload):,} bytes, not {message_bytes(blocks):,}")
        index, tokens, checksum, *status = _HEADER.unpack_from(payload)
        if index != turn:
            raise ValueError(f"it is for turn {index:,}, not {turn:,}")
        signs = as_tensor(payload)[_HEADER.size :].view(blocks, MESSAGE_BYTES)
        return cls(turn, tokens, checksum, Status(*status), signs)

    def is_finite(self) -> bool:
        return 0 <= self.tokens < float("inf") and bool(scale_of(self.signs).isfinite().all())


def message_bytes(blocks: int) -> int:
    return _HEADER.size + blocks * MESSAGE_BYTES


def as_tensor(payload: bytes) -> Tensor:
    return torch.frombuffer(bytearray(payload), dtype=torch.uint8) if payload else torch.empty(0, dtype=torch.uint8)


@dataclass(frozen=True)
class Delivery:
    """The messages that count in a turn. Every node gets the same ones."""

    payloads: dict[int, bytes]  # by node
    news: dict[str, Any] = field(default_factory=dict)  # what else the link has to say, as JSON


class Link(Protocol):
    def send(self, turn: int, payload: bytes, last: bool) -> None:
        """Returns at once."""

    def receive(self, turn: int) -> Delivery:
        """Waits for the turn's messages, this node's own among them."""


class FixedLink:
    """Between nodes that stay the same for the whole run, over gloo."""

    def __init__(self, group: Group, leaders: list[int], size: int) -> None:
        """`size` is that of every message."""
        self._group, self._leaders, self._size = group, leaders, size
        self._open: dict[int, tuple[Transfer, dict[int, Tensor]]] = {}  # by turn

    def _expect(self, turn: int) -> None:
        if turn not in self._open:
            inbox = {rank: torch.empty(self._size, dtype=torch.uint8) for rank in self._leaders}
            self._open[turn] = (Transfer(self._group, inbox), inbox)

    def send(self, turn: int, payload: bytes, last: bool) -> None:
        self._expect(turn)
        transfer, inbox = self._open[turn]
        inbox[self._group.rank] = as_tensor(payload)
        transfer.send(dict.fromkeys(inbox, inbox[self._group.rank]))
        if not last:  # a turn early, so that the word that this node is ready is there when the others send
            self._expect(turn + 1)

    def receive(self, turn: int) -> Delivery:
        transfer, inbox = self._open.pop(turn)
        transfer.wait()
        return Delivery({node: inbox[rank].numpy().tobytes() for node, rank in enumerate(self._leaders)})
