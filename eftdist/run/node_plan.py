"""How one rank runs a run: its settings and model, with the choices made for this hardware."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from eftdist.launcher.hardware import Machine
from eftdist.models.spec import ModelSpec, Pass, Role
from eftdist.parallel.base import Sizes
from eftdist.parallel.codec import BLOCK
from eftdist.parallel.offload import Offload
from eftdist.parallel.split import row_counts
from eftdist.rounds.schedule import FRAGMENTS, SYNC_EVERY
from eftdist.run.config.exchanges import EXCHANGES
from eftdist.run.config.rule_files import load_rule
from eftdist.run.config.settings import AUTO, Settings

# Past this many micro-batches, rounding in a bf16 gradient buffer outgrows that of the bf16 passes themselves.
BF16_ACCUMULATION_LIMIT = 16
# Below about this many activations a micro-batch, a GPU finishes a block's kernels faster than the host launches them.
_LAUNCH_BOUND_BELOW = 2**24
OFFLOADS = ("none", "outer", "optimizer")  # each keeps on the host what the one before it does, and more


def _state_size(opt: str) -> float:
    """Returns an optimizer's values of state for each parameter."""
    rule = load_rule(opt)
    return sum(1 / BLOCK if name in rule.row_state else 1 for name in rule.state)


@dataclass(frozen=True)
class Plan:
    settings: Settings
    machine: Machine
    model: ModelSpec
    nodes: int
    ranks: int
    local_ranks: int
    compiled: bool = False
    micro_batch: int = 1  # rows in a micro-batch
    shares: tuple[float, ...] | None = None  # of each step's rows, by rank; None for even ones
    auto_offload: str = "none"  # what the planner chose, where the settings leave it open
    auto_recompute: bool = False
    speed_factor: float = 1.0  # the speed that was measured on this machine, over the estimated speed

    def with_settings(self, **changes: Any) -> "Plan":
        return replace(self, settings=replace(self.settings, **changes))

    @property
    def offload(self) -> str:
        return self.auto_offload if self.settings.offload == AUTO else self.settings.offload

    def offloads(self, what: str) -> Offload:
        """Returns where the `outer` or the `optimizer` state goes, as the `offload` argument of its keeper."""
        if OFFLOADS.index(self.offload) < OFFLOADS.index(what):
            return False
        return self.settings.offload_dir or True

    @property
    def recompute(self) -> bool:
        asked = self.settings.activation_checkpointing
        return self.auto_recompute if asked is None else asked

    @property
    def cuda_graphs(self) -> bool:
        """Whether the blocks are replayed as one CUDA graph. That pays for a single rank with small micro-batches."""
        is_alone_on_a_gpu = self.machine.gpus > 0 and self.ranks == 1
        activations = self.micro_batch * self.settings.seq_len * self.model.hidden_size
        return self.compiled and is_alone_on_a_gpu and not self.recompute and activations < _LAUNCH_BOUND_BELOW

    @property
    def flops_per_token(self) -> float:
        """Unlike the model's own count, this has the blocks' second forward pass under activation checkpointing."""
        head = 6 * self.model.vocabulary * self.model.hidden_size
        return self.model.flops_per_token + self.recompute * (self.model.flops_per_token - head) / 3

    @property
    def device_type(self) -> str:
        return "cuda" if self.machine.gpus else "cpu"

    @property
    def tokens(self) -> int:
        """The whole run's tokens, padding included."""
        return self.settings.steps * self.settings.batch_size * self.settings.seq_len

    @property
    def rows(self) -> int:
        """The most rows that any rank gets in a step."""
        s = self.settings
        if s.share == AUTO or s.min_nodes:  # where the other nodes may turn out far slower, or go
            return math.ceil(s.batch_size / self.local_ranks)
        if not self.shares:
            return math.ceil(s.batch_size / self.ranks)
        return max(row_counts(self.shares, s.batch_size))

    @property
    def passes(self) -> int:
        return math.ceil(self.rows / self.micro_batch)

    @property
    def weight_bytes(self) -> int:
        return 4 if self.settings.precision == "fp32" else 2

    @property
    def grad_bytes(self) -> int:
        if self.settings.precision == "bf16" and self.passes > BF16_ACCUMULATION_LIMIT:
            return 4
        return self.weight_bytes

    @property
    def sizes(self) -> Sizes:
        s, parameters, hidden = self.settings, self.model.parameters, self.model.parameters_by_role[Role.HIDDEN]
        state = hidden * _state_size(s.opt) + (parameters - hidden) * _state_size(s.rest_opt or s.opt)
        state_bytes = 2 if s.precision == "bf16-pure" else 4
        nodes, ranks_per_node = self.nodes, self.local_ranks
        if EXCHANGES[s.exchange].synchronous and self.ranks != self.nodes * self.local_ranks:
            nodes, ranks_per_node = self.ranks, 1  # unequal nodes do not sum their ranks' gradients first
        rounds = (s.sync_every or SYNC_EVERY, s.fragments or FRAGMENTS, bool(s.outer_beta))
        return Sizes(
            parameters,
            state,
            self.weight_bytes,
            self.grad_bytes,
            state_bytes,
            nodes,
            ranks_per_node,
            self.device_type,
            *rounds,
        )

    def activation_bytes(self, *, fast: bool) -> float:
        each = Pass(self.micro_batch, self.device_type, self.weight_bytes, self.compiled, self.recompute, fast)
        return self.model.activation_bytes(each)


def distinct(plans: list[Plan]) -> list[Plan]:
    """Takes a plan for each node, and returns one for each kind of node."""
    return list({plan.machine: plan for plan in plans}.values())


def each_node(plans: list[Plan], change: Callable[[Plan], Plan]) -> list[Plan]:
    """Changes each node's plan. It calls `change` once for each kind of node, since there may be thousands of one."""
    changed = {plan.machine: change(plan) for plan in distinct(plans)}
    return [changed[plan.machine] for plan in plans]
