"""`onebit`: signs and a scale a block, both ways, with each side's error fed back at no cost in memory.

Going up, the error stays in the gradient buffer, which is never zeroed. Going down, it is the difference between the
master weights and the replica. docs/architecture.md walks through a step.
"""

from functools import cached_property

import torch
from torch import Tensor

from eftdist.comm.codec import block_keys, decode_sum, encode, squared_norm, store_rounded, without_padding
from eftdist.comm.transport import Reduction
from eftdist.exchange.base import Exchange, Settings
from eftdist.exchange.flat import Bucket
from eftdist.exchange.packed import Mail
from eftdist.optim.rules import Hyper, Rule
from eftdist.optim.update import Step, update


def _encode_gradient(grad: Tensor, real: Tensor, out: Tensor) -> None:
    message = encode(grad, real)
    out.copy_(message)
    grad.copy_(grad - decode_sum([message], real))


def _squares(messages: list[Tensor], real: Tensor) -> Tensor:
    return squared_norm(decode_sum(messages, real))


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
    assert step.finite is not None
    out.copy_(encode(without_padding((master.float() - replica) * step.finite, real), real))


def _add_to_replica(replica: Tensor, message: Tensor, real: Tensor, keys: Tensor) -> None:
    store_rounded(replica, replica + decode_sum([message], real), keys)


def _scale_residual(grad: Tensor, clip: Tensor) -> None:
    grad.copy_(torch.where(clip > 0, grad * clip, 0.0))


class OneBit(Exchange):
    keeps_residual = True

    @cached_property
    def _mail(self) -> Mail:
        return Mail(self.flat, self.wire)

    def send(self, bucket: Bucket) -> None:
        grad, lane = self.flat.grad, bucket.lane
        if len(bucket.lanes) > 1:
            # A node's ranks first pool their gradients densely, so that the slow link carries one message a node.
            Reduction(self.wire, grad, bucket.lanes).wait()
            grad[bucket.blocks.start : lane.start].zero_()
            grad[lane.stop : bucket.blocks.stop].zero_()
        if lane.stop > lane.start:
            self.kernel(_encode_gradient)(grad[lane], self.flat.real[lane], self._mail.box[lane])
        self._mail.send_up(bucket)

    def squares(self) -> Tensor:
        kernel, real = self.kernel(_squares), self.flat.real
        return self.total([kernel(self._mail.received(bucket), real[bucket.own]) for bucket in self.owned()])

    def gradient(self, bucket: Bucket) -> Tensor:
        return decode_sum(self._mail.received(bucket), self.flat.real[bucket.own])

    def apply(self, settings: Settings, clip: Tensor, seed: Tensor) -> None:
        replica, real = self.flat.replica, self.flat.real

        def write(bucket: Bucket, out: Tensor) -> None:
            (h, step), own = settings[bucket.group], bucket.own
            master, messages, state = self.weights(bucket), self._mail.received(bucket), self.state(bucket)
            self.kernel(_update_and_encode)(self.rule, h, master, messages, state, step, replica[own], real[own], out)

        keys = block_keys(seed, self.flat.blocks)
        # Unscaled, a clipped spike would drain out of the residual over dozens of steps. Only on a CPU is it free to
        # look whether there was one.
        rescale = clip.is_cuda or clip.item() != 1
        for bucket, message in self._mail.send_down(write):
            blocks = bucket.blocks
            self.kernel(_add_to_replica)(replica[blocks], message, real[blocks], keys[blocks])
            if rescale:
                self.kernel(_scale_residual)(self.flat.grad[blocks], clip)
