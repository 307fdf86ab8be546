"""`dense`: the gradient goes up and the weights come down. It equals one process on the same global batch."""

from collections import deque
from functools import cached_property

import torch
from torch import Tensor

from eftdist.comm.codec import squared_norm
from eftdist.comm.transport import Reduction, expect_parts, gather_parts, send_own_part
from eftdist.exchange.base import Exchange, Settings
from eftdist.exchange.flat import Bucket
from eftdist.optim.rules import Hyper, Rule
from eftdist.optim.update import Step, update

# Each bucket in flight needs about its own size to land in; three keep the link busy.
BUCKETS_IN_FLIGHT = 3


def _update_master(
    rule: Rule, h: Hyper, master: Tensor, g: Tensor, state: list[Tensor], step: Step, replica: Tensor
) -> None:
    update(rule, h, master, g, state, step)
    replica.copy_(master)


class Dense(Exchange):
    @cached_property
    def _in_flight(self) -> deque[Reduction]:
        return deque()

    def needs_master(self, state_dtype: torch.dtype) -> bool:
        return state_dtype != self.flat.replica.dtype  # else the replica is exact, and serves

    def send(self, bucket: Bucket) -> None:
        if len(self._in_flight) == BUCKETS_IN_FLIGHT:
            self._in_flight.popleft().wait()
        Reduction(self.wire, self.flat.grad, bucket.lanes).wait()
        self._in_flight.append(Reduction(self.wire, self.flat.grad, bucket.parts))

    def squares(self) -> Tensor:
        while self._in_flight:
            self._in_flight.popleft().wait()
        return self.total([self.kernel(squared_norm)(self.gradient(bucket)) for bucket in self.owned()])

    def gradient(self, bucket: Bucket) -> Tensor:
        return self.flat.grad[bucket.own]

    def apply(self, settings: Settings, clip: Tensor, seed: Tensor) -> None:
        replica = self.flat.replica
        transfers = {bucket: expect_parts(self.wire, replica, bucket.parts) for bucket in self.flat.buckets}
        for bucket, transfer in transfers.items():
            h, step = settings[bucket.group]
            w, g, state = self.weights(bucket), self.gradient(bucket), self.state(bucket)
            if len(w) and "master" in self.held:
                self.kernel(_update_master)(self.rule, h, w, g, state, step, replica[bucket.own])
            elif len(w):
                self.kernel(update)(self.rule, h, w, g, state, step)
            send_own_part(transfer, self.wire, replica, bucket.parts)
        for bucket, transfer in transfers.items():
            transfer.wait()
            gather_parts(self.wire, replica, bucket.lanes)
