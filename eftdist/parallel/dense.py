"""`dense`: a reduce-scatter of the gradient and an all-gather of the weights. It equals one process."""

from collections import deque
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from eftdist.optim.rules import Hyper, Rule
from eftdist.optim.update import Step, update
from eftdist.parallel.base import Cost, Exchange, GroupStep, Sizes, others_share
from eftdist.parallel.codec import squared_norm
from eftdist.parallel.ownership import Bucket
from eftdist.parallel.transport import AllGather, ReduceScatter, all_gather

# Each bucket in flight needs about its own size to land in; three keep the link busy.
BUCKETS_IN_FLIGHT = 3


def _update_master(
    rule: Rule, h: Hyper, master: Tensor, g: Tensor, state: list[Tensor], step: Step, replica: Tensor
) -> None:
    update(rule, h, master, g, state, step)
    replica.copy_(master)


class Dense(Exchange):
    name = "dense"
    exact = True

    @classmethod
    def cost(cls, sizes: Sizes) -> Cost:
        masters = sizes.parameters * (sizes.state_bytes != sizes.weight_bytes)
        state = (sizes.state_elements + masters) * sizes.state_bytes / sizes.ranks
        landing = BUCKETS_IN_FLIGHT * sizes.bucket_elements * sizes.grad_bytes * (sizes.ranks > 1)
        both_ways = sizes.parameters * (sizes.grad_bytes + sizes.weight_bytes)
        in_node, between_nodes = (both_ways * others_share(count) for count in (sizes.ranks_per_node, sizes.nodes))
        return Cost(state, landing, state, in_node, between_nodes)

    @cached_property
    def _in_flight(self) -> deque[ReduceScatter]:
        return deque()

    def needs_master(self, state_dtype: torch.dtype) -> bool:
        return state_dtype != self.flat.replica.dtype  # otherwise the model's own weights are the master weights

    def send(self, bucket: Bucket) -> None:
        if len(self._in_flight) == BUCKETS_IN_FLIGHT:
            self._in_flight.popleft().wait()
        ReduceScatter(self.grid.node, self.flat.grad, bucket.lanes).wait()
        self._in_flight.append(ReduceScatter(self.grid.world, self.flat.grad, bucket.shards))

    def squares(self) -> list[Tensor]:
        while self._in_flight:
            self._in_flight.popleft().wait()
        return [self.kernel(squared_norm)(self.gradient(bucket)) for bucket in self.owned()]

    def gradient(self, bucket: Bucket) -> Tensor:
        return self.flat.grad[bucket.own]

    def _update(self, bucket: Bucket, group: GroupStep, w: Tensor, state: list[Tensor]) -> None:
        (rule, h, step), replica, g = (
            self.for_bucket(bucket, group),
            self.flat.replica[bucket.own],
            self.gradient(bucket),
        )
        if rule.matrix:
            self.update_matrices(bucket, group, w, g, state)
            replica.copy_(w)
        elif len(w) and "master" in self.tensors:
            self.kernel(_update_master, rule)(rule, h, w, g, state, step, replica)
        elif len(w):
            self.kernel(update, rule)(rule, h, w, g, state, step)

    def apply(self, groups: Sequence[GroupStep], clip: Tensor, seed: Tensor) -> None:
        gathers = {bucket: AllGather(self.grid.world, self.flat.replica, bucket.shards) for bucket in self.buckets}
        for bucket, w, state in self.staged(self.buckets, write_back=True):
            self._update(bucket, groups[bucket.group], w, state)
            gathers[bucket].send()
        for bucket, gather in gathers.items():
            gather.wait()
            all_gather(self.grid.node, self.flat.replica, bucket.lanes)

    def publish(self, bucket: Bucket) -> None:
        """Sends each owner's shard of a bucket of the replica to the other ranks, after a change outside a step."""
        all_gather(self.grid.world, self.flat.replica, bucket.shards)
        all_gather(self.grid.node, self.flat.replica, bucket.lanes)
