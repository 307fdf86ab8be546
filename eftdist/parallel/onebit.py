"""`onebit`: signs and a scale a block, both ways, with each side's error fed back at no cost in memory.

Going up, the error stays in the gradient buffer, which is never zeroed. Going down, it is the difference between the
master weights and the replica. docs/architecture.md walks through a step.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from eftdist.optim.rules import Hyper, Rule
from eftdist.optim.update import Step, update
from eftdist.parallel.base import Cost, Exchange, GroupStep, Sizes, others_share
from eftdist.parallel.codec import (
    PACKED_BYTES,
    block_keys,
    decode_sum,
    encode,
    squared_norm,
    store_rounded,
    without_padding,
)
from eftdist.parallel.ownership import Bucket, length
from eftdist.parallel.packed import PackedRoute
from eftdist.parallel.transport import ReduceScatter


def _encode_gradient(grad: Tensor, real: Tensor, out: Tensor) -> None:
    message = encode(grad, real)
    out.copy_(message)
    grad.copy_(grad - decode_sum([message], real))


def _squares(messages: list[Tensor], real: Tensor) -> Tensor:
    return squared_norm(decode_sum(messages, real))


def _encode_change(master: Tensor, replica: Tensor, real: Tensor, step: Step, out: Tensor) -> None:
    assert step.finite is not None
    out.copy_(encode(without_padding((master.float() - replica) * step.finite, real), real))


def _update_and_encode(
    rule: Rule,
    h: Hyper,
    master: Tensor,
    messages: list[Tensor],
    state: list[Tensor],
    step: Step,
    replica: Tensor,
    real: Tensor,
    out: Tensor,
) -> None:
    # Decoding a second time is cheaper than holding the float32 sum.
    update(rule, h, master, decode_sum(messages, real), state, step)
    _encode_change(master, replica, real, step, out)


def _add_to_replica(replica: Tensor, message: Tensor, real: Tensor, keys: Tensor) -> None:
    store_rounded(replica, replica + decode_sum([message], real), keys)


def _scale_residual(grad: Tensor, clip: Tensor) -> None:
    grad.copy_(torch.where(clip > 0, grad * clip, 0.0))


class OneBit(Exchange):
    name = "onebit"
    keeps_residual = True
    more_steps = 1.05

    @classmethod
    def warning(cls, rule: Rule) -> str | None:
        if rule.state:
            return None
        return f"{rule.name} has no momentum to average out the noise of onebit, so expect a higher loss than dense"

    @classmethod
    def default_lead(cls, rule: Rule) -> float:
        """Fed-back errors arrive late, and sign-like optimizers answer a lag with larger swings. Nesterov look-ahead
        cancels that, but lets more of the codec's noise through, which a matrix optimizer would amplify."""
        return 2.0 if "lead" in rule.reads and rule.state and not rule.matrix else super().default_lead(rule)

    @classmethod
    def cost(cls, sizes: Sizes) -> Cost:
        state = (sizes.state_elements + sizes.parameters) * sizes.state_bytes / sizes.ranks
        packed, residual = sizes.parameters * PACKED_BYTES, sizes.parameters * sizes.grad_bytes
        in_node = (residual + packed if sizes.nodes > 1 else 2 * packed) * others_share(sizes.ranks_per_node)
        return Cost(state, 2 * packed, state + residual, in_node, 2 * packed * others_share(sizes.nodes))

    @cached_property
    def _route(self) -> PackedRoute:
        return PackedRoute(self.buckets, self.flat.blocks, self.grid)

    def send(self, bucket: Bucket) -> None:
        grad, lane = self.flat.grad, bucket.lane
        if len(bucket.lanes) > 1:
            # A node's ranks first pool their gradients densely, so that the slow link carries one message a node.
            ReduceScatter(self.grid.node, grad, bucket.lanes).wait()
            grad[bucket.blocks.start : lane.start].zero_()
            grad[lane.stop : bucket.blocks.stop].zero_()
        if length(lane):
            self.kernel(_encode_gradient)(grad[lane], self.flat.real[lane], self._route.buffer[lane])
        self._route.scatter(bucket)

    def squares(self) -> list[Tensor]:
        kernel, real = self.kernel(_squares), self.flat.real
        return [kernel(self._route.received(bucket), real[bucket.own]) for bucket in self.owned()]

    def gradient(self, bucket: Bucket) -> Tensor:
        return self.kernel(decode_sum)(self._route.received(bucket), self.flat.real[bucket.own])

    def _update(self, bucket: Bucket, group: GroupStep, master: Tensor, state: list[Tensor]) -> None:
        """Updates this rank's shard, and writes the message that tells the other ranks of the change."""
        (rule, h, step), own = self.for_bucket(bucket, group), bucket.own
        replica, real, out = self.flat.replica[own], self.flat.real[own], self._route.buffer[own]
        if rule.matrix:
            self.update_matrices(bucket, group, master, self.gradient(bucket), state)
            self.kernel(_encode_change)(master, replica, real, step, out)
        else:
            messages = self._route.received(bucket)
            self.kernel(_update_and_encode, rule)(rule, h, master, messages, state, step, replica, real, out)

    def apply(self, groups: Sequence[GroupStep], clip: Tensor, seed: Tensor) -> None:
        replica, real = self.flat.replica, self.flat.real

        def updated() -> Iterator[Bucket]:
            for bucket, master, state in self.staged(self.buckets, write_back=True):
                if length(bucket.own):
                    self._update(bucket, groups[bucket.group], master, state)
                yield bucket

        keys = block_keys(seed, self.flat.blocks)
        # Unscaled, a clipped spike would drain out of the residual over dozens of steps. On a GPU, checking whether
        # there was one would wait for the device.
        rescale = clip.is_cuda or clip.item() != 1
        for bucket, message in self._route.all_gather(updated()):
            blocks = bucket.blocks
            self.kernel(_add_to_replica)(replica[blocks], message, real[blocks], keys[blocks])
            if rescale:
                self.kernel(_scale_residual)(self.flat.grad[blocks], clip)
