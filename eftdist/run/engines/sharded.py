"""The default engine: ShardedOptimizer, on the model's fast forward and backward pass."""

import time
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eftdist.errors import BadInput
from eftdist.launcher.world import World
from eftdist.models.batch import Batch, MicroBatch
from eftdist.models.spec import Role
from eftdist.parallel.base import Cost
from eftdist.parallel.codec import BLOCK
from eftdist.parallel.dense import Dense
from eftdist.parallel.offload import BUCKETS_STAGED
from eftdist.parallel.sharded import ShardedOptimizer
from eftdist.parallel.shards import convert_shards, import_shards
from eftdist.rounds.weights import TURN_BLOCKS, LocalWeights, ShardedWeights
from eftdist.run.checkpoint.resume import Checkpoint, split_outer_state
from eftdist.run.config.exchanges import EXCHANGES
from eftdist.run.config.resolve import rule_settings
from eftdist.run.config.rule_files import load_rule
from eftdist.run.config.settings import Settings
from eftdist.run.engines.base import TURN_BYTES, UPDATE_BYTES, Engine, Footprint, Sent
from eftdist.run.node_plan import Plan


def parameter_groups(model: Any, plan: Plan) -> list[dict[str, Any]]:
    """Each group has a `peak` learning rate. They are in the order of the forward pass, which lets buckets leave during
    backward; a run with one optimizer has one group in the model's own order, which is what its checkpoints hold."""
    s = plan.settings

    def options(role: Role) -> dict[str, Any]:
        rest = s.rest_opt and role != Role.HIDDEN
        rule = load_rule(s.rest_opt if rest else s.opt)
        decay = {"weight_decay": 0.0} if role in (s.no_decay or ()) else {}
        peak = (rest and s.rest_lr) or s.lr * (s.lr_factors or {}).get(role, 1)
        return {"rule": rule, "peak": peak} | rule_settings(s, rule) | decay

    if not (s.rest_opt or s.no_decay or s.lr_factors):
        return [{"params": list(model.parameters())} | options(Role.HIDDEN)]
    by_role = plan.model.by_role(model)
    runs = groupby((role for role in Role if by_role[role]), options)
    return [{"params": [param for role in roles for param in by_role[role]]} | alike for alike, roles in runs]


class ShardedEngine(Engine):
    @classmethod
    def complete(cls, settings: Settings) -> Settings:
        if settings.zero_stage:
            raise BadInput("--zero-stage needs --engine deepspeed")
        return settings

    @classmethod
    def describe(cls, settings: Settings) -> str:
        return settings.exchange + (f" with lead {settings.lead:g}" if settings.lead else "")

    @classmethod
    def bound_to_ranks(cls, settings: Settings) -> str | None:
        return None if EXCHANGES[settings.exchange].reshards else f"--exchange {settings.exchange}"

    @classmethod
    def cost(cls, plan: Plan) -> Cost:
        return EXCHANGES[plan.settings.exchange].cost(plan.sizes)

    @classmethod
    def footprint(cls, plan: Plan) -> Footprint:
        cost, sizes, parameters = cls.cost(plan), plan.sizes, plan.model.parameters
        offloaded = cost.state * bool(plan.offloads("optimizer"))
        resident = {
            "weights": parameters * plan.weight_bytes,
            "gradients": parameters * plan.grad_bytes,
            "optimizer": cost.state - offloaded,
            "exchange": cost.buffers + 4 * parameters / BLOCK,  # with each block's count of real elements
        }
        staged = BUCKETS_STAGED * offloaded / parameters  # for each element of a bucket, of which a rank owns a part
        passing = {
            "activations": plan.activation_bytes(fast=True),
            "update": sizes.bucket_elements * (UPDATE_BYTES + staged),
            "turn": min(sizes.bucket_elements, TURN_BLOCKS * BLOCK) * TURN_BYTES * bool(cost.outer),
        }
        return Footprint(resident, passing, offloaded)

    def __init__(self, model: Any, plan: Plan, world: World, accelerator: Any, node_group: Any = None) -> None:
        super().__init__(model, plan, world, accelerator, node_group)
        s = plan.settings
        cuda_graphs = plan.cuda_graphs
        self._loss = plan.model.loss(model, compiled=plan.compiled, recompute=plan.recompute, cuda_graphs=cuda_graphs)
        self.optimizer = ShardedOptimizer(
            parameter_groups(model, plan),
            load_rule(s.opt),
            s.lr,
            clip=s.clip,
            average=False,  # each rank's loss is already its part of the mean
            state_dtype=torch.bfloat16 if s.precision == "bf16-pure" else torch.float32,
            grad_dtype=torch.float32 if plan.grad_bytes == 4 else torch.bfloat16,
            fused=plan.compiled,
            offload=plan.offloads("optimizer"),
            exchange=Dense.name if node_group else s.exchange,
            process_group=node_group,
            model=model,
            ranks_per_node=1 if node_group else world.ranks_per_node,
        )
        self._state = self.optimizer.sharded_state
        self.keeps_residual = self._state.keeps_residual
        self.meter = self._state.grid.world.meter

    def local_weights(self) -> LocalWeights:
        assert isinstance(self._state, Dense)
        return ShardedWeights(self._state)

    def flat_order(self) -> list[Tensor]:
        return self._state.flat.params

    def reset_optimizer(self) -> None:
        self.optimizer.reset()

    def loss(self, batch: MicroBatch) -> Tensor:
        with self._state.flat.gradients_hidden():
            return self._loss(batch.to(self.device))

    def step(self, batch: Batch, lr: float) -> Tensor:
        optimizer, total = self.optimizer, torch.zeros((), device=self.device)
        for group in optimizer.param_groups:
            group["lr"] = lr * (group["peak"] / self._settings.lr)
        optimizer.zero_grad()
        for micro_batch in batch.micro_batches:
            loss = self.loss(micro_batch) / batch.targets
            with optimizer.overlap() if micro_batch is batch.micro_batches[-1] else nullcontext():
                loss.backward()
            total += loss.detach()
        with self.update_timer.waiting(on_device=self.device.type == "cuda" and bool(self._node_group)):
            optimizer.step()
        self.grad_norm = optimizer.grad_norm
        return total

    def time_passes(self, batch: Batch) -> float:
        seconds: list[float] = []
        while len(seconds) < 3 or (len(seconds) < 20 and sum(seconds[1:]) < 0.5):  # the first compiles
            began = time.perf_counter()
            for micro_batch in batch.micro_batches:
                self.loss(micro_batch).backward()
            self._state.flat.grad.zero_()[0, 0].item()  # which waits for the device
            seconds.append(time.perf_counter() - began)
        return min(seconds)

    def bytes_sent(self) -> Sent:
        sent, node_of = self.meter.bytes_to, self._world.node_of
        in_node = sum(count for rank, count in sent.items() if node_of(rank) == node_of(self._world.rank))
        return Sent(in_node, sent.total() - in_node)

    def skipped(self) -> tuple[int, int]:
        _, in_all, in_a_row = self.optimizer.counts.tolist()
        return in_all, in_a_row

    def weights(self) -> dict[str, Tensor]:
        return dict(self._model.named_parameters())

    def save(self, folder: Path) -> dict[str, Tensor]:
        return self.optimizer.state_dict()["state"]

    def load(self, saved: Checkpoint) -> None:
        shards = [split_outer_state(tensors)[0] for tensors in saved.of_one_node().rank_files()]
        if not shards and not saved.has_gaps:
            raise ValueError("the checkpoint has no rank's file on this node")
        if saved.converts:
            convert_shards(self._state, self.optimizer.counts, shards)
        elif shards:
            import_shards(self._state, self.optimizer.counts, shards, saved.has_gaps)
