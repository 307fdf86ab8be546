"""`local` as one of the exchanges, and for anyone's loop and optimizer."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from eftdist.comm.groups import Group, Meter
from eftdist.optim.fusion import can_compile
from eftdist.outer.messages import FixedLink, Status
from eftdist.outer.node import Node
from eftdist.outer.state import OuterState
from eftdist.outer.turns import FRAGMENTS, OuterSettings, Turns
from eftdist.outer.weights import LocalWeights, PlainWeights, ShardedWeights
from eftdist.parallel.dense import Dense
from eftdist.parallel.flat import align_replicas
from eftdist.parallel.sharded import FUSE_FROM, ShardedOptimizer


def _leaders(hosts: Group, node_ranks: list[int]) -> list[int]:
    leads = torch.zeros(max(hosts.ranks) + 1, dtype=torch.int32)
    leads[node_ranks[0]] = 1
    return hosts.all_reduce(leads).nonzero().flatten().tolist()


class LocalSteps:
    """Wraps an optimizer, in place of DDP. Each rank is a node that trains alone between turns; or, around a
    ShardedOptimizer with a `process_group`, each such group is. docs/library.md describes the arguments."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        sync_every: int | None = None,
        outer_lr: float | None = None,
        outer_beta: float | None = None,
    ) -> None:
        self.optimizer = optimizer
        params = [param for group in optimizer.param_groups for param in group["params"] if param.requires_grad]
        if not params:
            raise ValueError("no parameter requires a gradient")
        meter, node_ranks = Meter(), [dist.get_rank() if dist.is_initialized() else 0]
        fuse = sum(param.numel() for param in params) >= FUSE_FROM and can_compile(params[0].device)
        local: LocalWeights = PlainWeights(params)
        if isinstance(optimizer, ShardedOptimizer):
            if not isinstance(exchange := optimizer._exchange, Dense):
                raise ValueError('a node must exchange exactly: give ShardedOptimizer exchange="dense"')
            local, fuse, node = ShardedWeights(exchange), exchange.fuse, exchange.grid.world
            meter, node_ranks = node.meter, node.ranks
        hosts = Group(dist.new_group(backend="gloo") if dist.is_initialized() else None, torch.device("cpu"), meter)
        self._leaders = _leaders(hosts, node_ranks)

        given = {"sync_every": sync_every, "lr": outer_lr, "beta": outer_beta}
        defaults = OuterSettings.for_nodes(len(self._leaders))
        outer = defaults._replace(**{name: value for name, value in given.items() if value is not None})  # type: ignore[arg-type]
        if not isinstance(outer.sync_every, int) or outer.sync_every < FRAGMENTS:
            raise ValueError(f"sync_every must be a whole number of steps from {FRAGMENTS}, not {sync_every}")
        if not (0 < outer.lr < math.inf and 0 <= outer.beta < 1):
            raise ValueError(f"outer_lr must be above 0 and outer_beta in [0, 1), not {outer.lr} and {outer.beta}")

        if align_replicas([param.detach() for param in params], hosts) and isinstance(optimizer, ShardedOptimizer):
            optimizer._exchange.adopt(slice(0, len(local.real)))
        self._turns = Turns(OuterState(local, fuse), Node(hosts, node_ranks), self._leaders.index(node_ranks[0]), outer)
        if self._turns.node.leads:
            self._turns.link = FixedLink(hosts, self._leaders, self._turns.message_size)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None, *, tokens: float = 1) -> Any:
        """The optimizer's step, and a turn if one is due. Nodes count in the mean by their `tokens`."""
        loss = self.optimizer.step(closure) if closure else self.optimizer.step()
        self._turns.count(tokens)
        if self._turns.is_due():
            self._end_turn()
            self._turns.send(Status())
        return loss

    def _end_turn(self) -> None:
        if self._turns.under_way:
            for node, why in self._turns.apply(self._turns.receive()).dropped.items():
                warnings.warn(f"node {node}'s message was dropped: {why}", stacklevel=3)

    def finish(self) -> None:
        """After the last step: a round that waits. It leaves the shared weights in every node's model."""
        self._end_turn()
        while self._turns.last_round(Status()):
            self._end_turn()

    def shared_weights(self) -> AbstractContextManager[None]:
        """Within it, the model holds the weights that all nodes share: the ones to validate and to export."""
        return self._turns.state.showing_shared()

    @property
    def bytes_sent(self) -> int:
        """By this rank to other nodes, in all."""
        node = self._turns.node
        return sum(count for rank, count in node.hosts.meter.bytes_to.items() if rank not in node.ranks)

    def state_dict(self) -> dict[str, Any]:
        """This rank's, with its node's own weights. Every rank saves its own, at the same step."""
        return {"optimizer": self.optimizer.state_dict(), "rounds": self._turns.export()}

    def load_state_dict(self, state_dict: dict[str, Any] | Sequence[dict[str, Any]]) -> None:
        """Before the first step. It restores the model's parameters too. Where a node's ranks have changed, give a list
        of all that it had."""
        if self._turns.steps:
            raise RuntimeError("messages may be under way: load the state into a new LocalSteps, before its first step")
        saved = [state_dict] if isinstance(state_dict, dict) else state_dict
        states: Any = [each["optimizer"] for each in saved]
        self.optimizer.load_state_dict(states if len(states) > 1 else states[0])
        self._turns.load([each["rounds"] for each in saved])
