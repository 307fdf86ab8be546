"""The ways of keeping simulated nodes in step: eftdist's `local`, and three published methods.

Each is given `local`'s `sync_every`, and uploads no more bytes a step than `local` then does, to within a rounding.
The published methods receive the exact mean of the messages, however many bytes that would take.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.nodes.replicas import Replicas
from eftdist.coordinator.relay import MOST_NODES_FORWARDED, compress_mean
from eftdist.parallel.codec import BLOCK, MESSAGE_BYTES, PACKED_BYTES, decode_sum, encode, encode_by_halving
from eftdist.rounds.arithmetic import step_shared
from eftdist.rounds.schedule import FRAGMENTS, HIDDEN_TURNS, Schedule, cut_into_fragments, cycle_of_turns


class Method(ABC):
    """Holds the shared weights, which are a run's result."""

    def __init__(self, replicas: Replicas, sync_every: int, outer_lr: float, outer_beta: float) -> None:
        self.weights, self.real, self.steps = replicas.weights, replicas.flat.real, replicas.settings.steps
        self.sync_every, self.lr, self.beta = sync_every, outer_lr, outer_beta
        self.shared = self.weights[0].clone()
        self.momentum = torch.zeros_like(self.shared)
        self.fragments = cut_into_fragments(len(self.shared), FRAGMENTS)

    def steps_to_upload(self, bits: float) -> int:
        """Returns the steps in which the uplink carries this many bits a parameter, rounded in the peer's favour."""
        return int(bits / (8 * PACKED_BYTES) * self.sync_every)

    def outer_step(self, blocks: slice, mean: Tensor) -> Tensor:
        """Takes a step with Nesterov's momentum on these blocks, and returns how far the shared weights moved."""
        momentum = self.momentum[blocks] if self.beta else None
        return step_shared(self.shared[blocks], momentum, mean.double(), *torch.tensor([self.lr, self.beta]))

    @abstractmethod
    def sync(self, step: int) -> None:
        """Exchanges whatever is due after this step."""


class _Turn(NamedTuple):
    blocks: slice
    sent: Tensor  # [nodes, blocks, 128]: each node's decoded message
    mean: Tensor


class Local(Method):
    """`--exchange local` through the coordinator, in the order of `Turns.sync`."""

    def __init__(self, replicas: Replicas, sync_every: int, outer_lr: float, outer_beta: float) -> None:
        super().__init__(replicas, sync_every, outer_lr, outer_beta)
        cycle = cycle_of_turns(self.fragments, replicas.vocabulary, HIDDEN_TURNS)
        self._schedule = Schedule.even(len(self.fragments), sync_every, cycle)
        self._shares = [rows / sum(replicas.rows) for rows in replicas.rows]
        self._residual = torch.zeros_like(self.shared)
        self._under_way: list[_Turn] = []
        self._applied = 0

    def _send(self, turn: int) -> _Turn:
        index, nodes = self._schedule.rotation.fragment(turn), len(self.weights)
        blocks = self.fragments[index]
        drift, real = self.weights[:, blocks] - self.shared[blocks], self.real[blocks]
        messages = encode(drift.view(-1, BLOCK), real.repeat(nodes))
        if self._schedule.only_repeats(turn, self.steps):
            messages = encode_by_halving(drift.view(-1, BLOCK))
        sent = decode_sum([messages], real.repeat(nodes)).view_as(drift)
        if nodes <= MOST_NODES_FORWARDED:
            return _Turn(blocks, sent, (sent * torch.tensor(self._shares)[:, None, None]).sum(0))
        by_node = list(messages.view(nodes, -1, MESSAGE_BYTES).numpy())
        parts = compress_mean(by_node, self._shares, self._residual[blocks].numpy(), real.numpy())
        return _Turn(blocks, sent, decode_sum(list(torch.from_numpy(parts)), real))

    def sync(self, step: int) -> None:
        schedule, final = self._schedule, step == self.steps
        due = int(schedule.total_turns(step)) if final else schedule.turns_begun(step)
        while True:
            next_to_send = self._applied + len(self._under_way)
            is_due = next_to_send < due
            if is_due and schedule.rotation.turn_before(next_to_send) < self._applied:
                self._under_way.append(self._send(next_to_send))
            elif self._under_way and (final or is_due or schedule.step_of(self._applied) < schedule.step_of(due - 1)):
                turn = self._under_way.pop(0)
                if schedule.takes_plain_mean(self._applied, self.steps):
                    self.lr, self.beta = 1.0, 0.0
                self.weights[:, turn.blocks] += self.outer_step(turn.blocks, turn.mean) - turn.sent
                self._applied += 1
            else:
                return


class DiLoCo(Method):
    """Douillard et al. (2023): nodes send their whole change in bf16, and all restart from the new shared weights."""

    def sync(self, step: int) -> None:
        if (self.steps - step) % self.steps_to_upload(16) == 0:
            self.outer_step(slice(None), (self.weights - self.shared).bfloat16().float().mean(0))
            self.weights[:] = self.shared


def round_to_e3m0(x: Tensor) -> Tensor:
    """Rounds to four bits: a sign, and zero or one of seven powers of two times each block's largest magnitude."""
    largest = x.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
    size = x.abs() / largest
    nearest = (size.clamp(min=2**-6) * 4 / 3).log2().floor().exp2()
    return x.sign() * largest * torch.where(size < 2**-7, 0, nearest)


class StreamingDiLoCo(Method):
    """Douillard et al. (2025): fragments take turns to send four bits an element. Nodes train on for one step, and
    then move half-way to that fragment's new shared weights."""

    _arriving: slice | None = None

    def sync(self, step: int) -> None:
        if self._arriving:
            self.weights[:, self._arriving].lerp_(self.shared[self._arriving], 0.5)
            self._arriving = None
        schedule = Schedule.even(len(self.fragments), self.steps_to_upload(4 + 16 / BLOCK))
        turns = range(schedule.turns_begun(step - 1), schedule.turns_begun(step))
        for turn in range(len(self.fragments)) if step == self.steps else turns:
            blocks = self._arriving = self.fragments[turn % len(self.fragments)]
            self.outer_step(blocks, round_to_e3m0(self.weights[:, blocks] - self.shared[blocks]).mean(0))


class SparseLoCo(Method):
    """Sarfi et al. (2025): each node adds its change to a decaying error buffer, and sends the largest of each 4,096
    elements as a 12-bit index and a 2-bit value. `outer_beta` is the buffer's decay; there is no other momentum."""

    _EVERY, _CHUNK, _BITS_AN_ELEMENT, _BITS_OF_LEVELS = 15, 4096, 14, 32
    _error = torch.zeros(())

    def _compress(self, chunks: Tensor) -> Tensor:
        bits = 8 * PACKED_BYTES * self._CHUNK * self._EVERY / self.sync_every
        kept = int(bits - self._BITS_OF_LEVELS) // self._BITS_AN_ELEMENT
        sizes, places = chunks.abs().topk(min(kept, self._CHUNK))
        levels = torch.cat([half.mean(-1, keepdim=True).expand_as(half) for half in sizes.chunk(2, -1)], -1)
        return torch.zeros_like(chunks).scatter_(-1, places, levels * chunks.gather(-1, places).sign())

    def sync(self, step: int) -> None:
        if (self.steps - step) % self._EVERY == 0:
            change = (self.weights - self.shared).flatten(1)
            chunks = F.pad(change, (0, -change.shape[1] % self._CHUNK)).unflatten(1, (-1, self._CHUNK))
            self._error = self.beta * self._error + chunks
            sent = self._compress(self._error)
            self._error -= sent
            self.shared += self.lr * sent.mean(0).flatten()[: change.shape[1]].view_as(self.shared)
            self.weights[:] = self.shared


METHODS: dict[str, type[Method]] = {
    "local": Local,
    "DiLoCo": DiLoCo,
    "Streaming DiLoCo": StreamingDiLoCo,
    "SparseLoCo": SparseLoCo,
}
