"""The ranks of one node, which shard its state and speak to other nodes through the first of them."""

import json
from dataclasses import dataclass

import torch
from torch import Tensor

from eftdist.comm.groups import Group
from eftdist.comm.transport import Transfer
from eftdist.outer.messages import Delivery, as_tensor


@dataclass(frozen=True)
class Node:
    hosts: Group  # gloo, whatever the gradients use: messages are small, and must travel with no card's help
    ranks: list[int]

    @property
    def leads(self) -> bool:
        return self.hosts.rank == self.ranks[0]

    def sum_to_leader(self, x: Tensor) -> Tensor:
        """Of host tensors. The other ranks get their own back."""
        if not self.leads:
            Transfer(self.hosts, {}).send({self.ranks[0]: x}).wait()
            return x
        terms = {rank: torch.empty_like(x) for rank in self.ranks[1:]}
        Transfer(self.hosts, terms).wait()
        return sum(terms.values(), x)

    def broadcast(self, x: Tensor) -> Tensor:
        """Of the leader's host tensor, in place."""
        if self.leads:
            Transfer(self.hosts, {}).send(dict.fromkeys(self.ranks, x)).wait()
        else:
            Transfer(self.hosts, {self.ranks[0]: x}).wait()
        return x

    def _broadcast_bytes(self, payload: bytes) -> bytes:
        size = int(self.broadcast(torch.tensor([len(payload)])))
        buffer = as_tensor(payload) if self.leads else torch.empty(size, dtype=torch.uint8)
        return self.broadcast(buffer).numpy().tobytes()

    def share(self, delivery: Delivery | None) -> Delivery:
        """The leader's delivery, on every rank."""
        if delivery and len(self.ranks) == 1:
            return delivery
        delivery = delivery or Delivery({})
        senders, news = json.loads(self._broadcast_bytes(json.dumps([list(delivery.payloads), delivery.news]).encode()))
        return Delivery({node: self._broadcast_bytes(delivery.payloads.get(node, b"")) for node in senders}, news)
