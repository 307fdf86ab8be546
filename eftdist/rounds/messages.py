"""What a node sends in a turn, and what it gets back."""

import struct
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from eftdist.parallel.codec import MESSAGE_BYTES
from eftdist.rounds.schedule import Schedule
from eftdist.storage import digest


class Status(NamedTuple):
    """What the other nodes must know of this one. It is sent with the signs, so no step waits for a round trip."""

    loss: float = float("nan")  # the mean since the node's last message
    rows_per_second: float = 0.0  # while it computed, leaving out the time that it waited
    skipped: int = 0
    skipped_in_a_row: int = 0
    pause: bool = False
    save: bool = False


_HEADER = struct.Struct("<IfQffIH??")  # checkpoints hold messages, so this is part of their format


class Message(NamedTuple):
    turn: int
    tokens: float  # trained on since this fragment was last sent, which is the message's weight in the mean
    checksum: int  # of the fragment's shared weights, which must be the same on every node
    status: Status
    signs: Tensor  # [blocks, 18] on the host: Q(w − s) of the turn's fragment

    def to_bytes(self) -> bytes:
        status = self.status._replace(skipped_in_a_row=min(self.status.skipped_in_a_row, 2**16 - 1))
        return b"".join([_HEADER.pack(self.turn, self.tokens, self.checksum, *status), self.signs.numpy().data])

    @classmethod
    def parse(cls, payload: Tensor, turn: int, blocks: int) -> Self:
        """Reads a tensor of bytes without copying it. Raises ValueError for what is not this turn's message."""
        if len(payload) != message_bytes(blocks):
            raise ValueError(f"the message has {len(payload):,} bytes, not {message_bytes(blocks):,}")
        index, tokens, checksum, *status = _HEADER.unpack(payload[: _HEADER.size].numpy().tobytes())
        if index != turn:
            raise ValueError(f"the message is for turn {index:,}, not {turn:,}")
        return cls(turn, tokens, checksum, Status(*status), signs_in(payload, blocks))


def message_bytes(blocks: int) -> int:
    return _HEADER.size + blocks * MESSAGE_BYTES


def as_tensor(payload: bytes | bytearray) -> Tensor:
    """Returns a tensor of bytes. It shares a bytearray's memory, and copies bytes, since tensors are writable."""
    if not payload:
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer(payload if isinstance(payload, bytearray) else bytearray(payload), dtype=torch.uint8)


def signs_in(payload: Tensor, blocks: int) -> Tensor:
    """Returns [blocks, 18]: the end of a payload, which may have a header before it."""
    return payload[-blocks * MESSAGE_BYTES :].view(blocks, MESSAGE_BYTES)


class Seat(NamedTuple):
    """A node that takes rows of each batch."""

    node: int
    ranks: int
    share: float | str | None = None  # its --share
    since: int = 0  # the turn from which it has trained without a break
    speed: float = 0.0  # rows a second, as of the last time that rows moved to the faster nodes


@dataclass(frozen=True)
class Decision:
    """How a turn ends. Every node gets the same one."""

    turn: int
    counted: list[int]  # the nodes whose messages are in the mean
    rejected: dict[int, str]  # why a node's message is not
    statuses: dict[int, Status]  # by node
    weights: list[float]  # one for each of the delivery's parts
    lr: float
    beta: float
    # Only a coordinator gives the rest.
    schedule: Schedule | None = None
    roster: list[Seat] = field(default_factory=list)  # the nodes that train from now on
    others: dict[int, str] = field(default_factory=dict)  # the state of each other node that the run has known
    slowest: int | None = None  # the node whose message came last
    last_steps: dict[int, int] = field(default_factory=dict)  # of the nodes that have just lost their rows
    hash: str = ""  # of this turn and all before it
    step: int = 0  # the last whose work is in the shared weights after this turn


def turn_hash(previous: str, decision: Decision, parts: list[str]) -> str:
    """Covers all that moves the shared weights. `parts` are the SHA-256s of the turn's messages."""
    numbers = [float(each) for each in (decision.lr, decision.beta, *decision.weights)]
    return digest([previous, decision.turn, numbers, parts])


class Delivery(NamedTuple):
    decision: Decision
    parts: list[bytearray]  # one-bit messages, whose weighted sum is the mean of the nodes' moves
    own: bytearray | None  # this node's message, if it counted
