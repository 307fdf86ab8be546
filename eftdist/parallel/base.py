"""What the exchanges have in common: their abilities and costs, a rank's state, and the three phases of a step."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from eftdist.optim.fusion import Function, fused
from eftdist.optim.rules import RULES, Hyper, Rule
from eftdist.optim.update import Step, update
from eftdist.parallel.codec import BLOCK
from eftdist.parallel.flat import Flat
from eftdist.parallel.groups import Grid
from eftdist.parallel.offload import DeviceMemory
from eftdist.parallel.ownership import Bucket, blocks_in, bucket_blocks, length, overlap, within


class GroupStep(NamedTuple):
    """One parameter group's part in a step."""

    rule: Rule
    h: Hyper
    step: Step


@dataclass(frozen=True)
class Sizes:
    """All that an exchange needs to know of a run to say what it costs."""

    parameters: int
    state_elements: float  # of the optimizers' state, over the whole model
    weight_bytes: int  # an element
    grad_bytes: int
    state_bytes: int
    nodes: int
    ranks_per_node: int
    device_type: str
    round_steps: int = 1  # under `local`, the steps in which a node sends one bit a weight
    fragments: int = 1  # and the messages that a round is cut into
    outer_momentum: bool = False

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def bucket_elements(self) -> int:
        return min(self.parameters, BLOCK * bucket_blocks(blocks_in(self.parameters), self.device_type))

    def of_one_node(self) -> "Sizes":
        """Returns the sizes of what one node trains by itself under `local`. On one machine, each rank is a node."""
        return replace(self, nodes=1, ranks_per_node=1 if self.nodes == 1 else self.ranks_per_node)


class Cost(NamedTuple):
    """What an exchange needs in memory, on disk and on the wire, in bytes."""

    state: float  # a rank's master weights and optimizer state
    buffers: float  # a rank's message buffers
    saved: float  # a rank's file in a checkpoint
    in_node: float  # sent in a step by a rank, to its own node's ranks
    between_nodes: float  # sent in a step by a node, to the others
    outer: float = 0  # a rank's shared weights and outer momentum
    host: float = 0  # a rank's messages on the host


class ExchangeKind(ABC):
    """What one value of `--exchange` can do and what it costs. Planning and checking settings need only this."""

    name: ClassVar[str]
    exact: ClassVar[bool] = False  # it equals one process on the same global batch
    more_steps: ClassVar[float] = 1.0  # to reach dense's loss, as a factor: roughly, and on small models
    keeps_residual: ClassVar[bool] = False  # in the gradient buffer
    pools: ClassVar[bool] = True  # a node's ranks can sum their gradients first, and send as one
    reshards: ClassVar[bool] = True  # its state loads on another number of ranks
    synchronous: ClassVar[bool] = True  # all ranks meet in every step

    @classmethod
    def refusal(cls, rule: Rule, h: Hyper) -> str | None:
        """Returns why the exchange cannot run this optimizer, or None if it can."""
        return None

    @classmethod
    def warning(cls, rule: Rule) -> str | None:
        return None

    @classmethod
    def default_lead(cls, rule: Rule) -> float:
        return rule.hyper().lead

    @classmethod
    def steps_to_match(cls, sizes: Sizes, steps: int, shares: Sequence[float]) -> float:
        """Returns the steps that reach dense's loss, for each of dense's `steps`. `shares` are the nodes' rows."""
        return cls.more_steps

    @classmethod
    @abstractmethod
    def cost(cls, sizes: Sizes) -> Cost: ...


class Exchange(ExchangeKind):
    """Reduces the gradient in every step: `send` for each bucket in order, then `squares`, then `apply`."""

    def __init__(
        self, flat: Flat, grid: Grid, rules: Sequence[Rule], state_dtype: torch.dtype, fuse: bool, memory: DeviceMemory
    ) -> None:
        """`rules` has one update rule for each parameter group."""
        self.flat, self.grid, self.rules, self.fuse = flat, grid, rules, fuse
        self.buckets = flat.cut(grid, [rule.matrix for rule in rules])
        # Each tensor of this rank's state is its span of each bucket that needs it, end to end.
        self.places: dict[str, dict[Bucket, slice]] = {}
        self.tensors: dict[str, Tensor] = {}
        masters = ["master"] if self.needs_master(state_dtype) else []
        self.memory = memory
        for name in [*dict.fromkeys(name for rule in rules for name in rule.state), *masters]:
            count, self.places[name] = 0, {}
            for bucket in (bucket for bucket in self.buckets if name in (*rules[bucket.group].state, *masters)):
                start, count = count, count + length(self.span(bucket))
                self.places[name][bucket] = slice(start, count)
            width = 1 if any(name in rule.row_state for rule in rules) else BLOCK
            self.tensors[name] = memory.zeros((count, width), state_dtype)
        for bucket in self.buckets:
            self.weights(bucket).copy_(flat.replica[self.span(bucket)])

    def span(self, bucket: Bucket) -> slice:
        """Returns the blocks of a bucket for which this rank keeps state."""
        return bucket.own

    def needs_master(self, state_dtype: torch.dtype) -> bool:
        return True

    def weights(self, bucket: Bucket) -> Tensor:
        """Returns the master weights of this rank's span where they rest, which may be on the host."""
        if "master" in self.tensors:
            return self.tensors["master"][self.places["master"][bucket]]
        return self.flat.replica[self.span(bucket)]

    def staged(self, buckets: Sequence[Bucket], *, write_back: bool) -> Iterator[tuple[Bucket, Tensor, list[Tensor]]]:
        """Yields each bucket with the master weights and the optimizer's state of this rank's span, on the device."""
        homes = ([self.tensors[name][self.places[name][bucket]] for name in self._names(bucket)] for bucket in buckets)
        for bucket, state in zip(buckets, self.memory.staged(homes, write_back=write_back), strict=True):
            yield (bucket, state[-1], state[:-1]) if "master" in self.tensors else (bucket, self.weights(bucket), state)

    def _names(self, bucket: Bucket) -> list[str]:
        return [*self.rules[bucket.group].state, *(["master"] if "master" in self.tensors else [])]

    def adopt(self, blocks: slice) -> None:
        """Makes the master weights follow a change that somebody else made to these blocks of the replica."""
        buckets = [bucket for bucket in self.buckets if length(overlap(blocks, self.span(bucket)))]
        for bucket, w, _ in self.staged(buckets, write_back=True):
            run = overlap(blocks, self.span(bucket))
            master, replica = w[within(run, self.span(bucket))], self.flat.replica[run]
            master.copy_(torch.where(master.to(replica.dtype) == replica, master, replica))

    def owned(self) -> list[Bucket]:
        """Returns the buckets of which this rank owns a part."""
        return [bucket for bucket in self.buckets if length(bucket.own)]

    def kernel(self, function: Function, variant: object = None) -> Function:
        return fused(function, variant) if self.fuse else function

    def for_bucket(self, bucket: Bucket, group: GroupStep) -> GroupStep:
        """Tells a rule with one value for each block how full this rank's blocks of the bucket are."""
        if not group.rule.row_state or group.h.counts_padding:
            return group
        row_share = self.flat.real[self.span(bucket), None] / BLOCK
        return group._replace(step=group.step._replace(row_share=row_share))

    def update_matrices(self, bucket: Bucket, group: GroupStep, w: Tensor, g: Tensor, state: list[Tensor]) -> None:
        """Updates this rank's shard in place with a matrix optimizer, through views of each batch of matrices."""
        if g.is_cpu and not group.step.finite:  # a user's function may raise on NaN. On a GPU, checking would sync.
            return
        for blocks, (rows, columns) in bucket.matrices:
            padded = blocks_in(rows * columns) * BLOCK
            weights, part, *states = (
                x[blocks].view(-1, padded)[:, : rows * columns].unflatten(1, (rows, columns)) for x in (w, g, *state)
            )
            is_ours = group.rule is RULES.get(group.rule.name)  # a user's function may not compile
            kernel = self.kernel(update, (group.rule, rows, columns)) if is_ours else update
            kernel(group.rule, group.h, weights, part, states, group.step)

    def total(self, terms: list[Tensor]) -> Tensor:
        """Sums float64 scalars over all ranks."""
        local = torch.stack(terms).sum() if terms else self.flat.real.new_zeros((), dtype=torch.float64)
        return self.grid.world.all_reduce(local)

    @abstractmethod
    def send(self, bucket: Bucket) -> None:
        """Starts a bucket's gradient on its way to the owners."""

    @abstractmethod
    def squares(self) -> list[Tensor]:
        """Waits for the gradient, and returns this rank's terms of its squared norm."""

    @abstractmethod
    def gradient(self, bucket: Bucket) -> Tensor:
        """Returns the summed gradient of this rank's span. Call it between `squares` and `apply`."""

    @abstractmethod
    def apply(self, groups: Sequence[GroupStep], clip: Tensor, seed: Tensor) -> None:
        """Updates the weights and brings every replica up to date. `clip` is clipping's factor, or 0 to skip."""


def others_share(count: int) -> float:
    """Returns the fraction of a buffer that belongs to other ranks, when `count` ranks divide it."""
    return (count - 1) / count
