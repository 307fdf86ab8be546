"""What the loop needs of an engine, and our own: the sharded optimizer on the fast loss."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import load_file
from torch import Tensor

from eftdist.checkpoint.format import shard_file
from eftdist.config.rule_files import load_rule, rule_settings
from eftdist.engines.plan import Plan
from eftdist.exchange import ShardedOptimizer
from eftdist.models.forward import FastLoss
from eftdist.models.shapes import shape_of
from eftdist.train.batches import Batch, MicroBatch

# Below about this many activations a pass, a card finishes a block's kernels faster than the host launches them.
_LAUNCH_BOUND_BELOW = 2**24


class Engine(ABC):
    lockstep: ClassVar[bool] = False  # see Batcher
    keeps_residual = False  # in the parameters' gradients
    device: torch.device
    grad_norm: Tensor  # of the last step, before clipping
    wire_bytes: int  # sent in the last step

    @abstractmethod
    def loss(self, batch: MicroBatch) -> Tensor:
        """Summed over the micro-batch's real tokens."""

    @abstractmethod
    def step(self, batch: Batch, lr: float) -> Tensor:
        """Forward and backward, exchange and update. Gives this rank's part of the loss, without waiting for it."""

    @abstractmethod
    def skipped(self) -> tuple[int, int]:
        """Steps skipped because their gradient was not finite: in all, and in a row up to now."""

    def seconds_waited(self) -> float | None:
        return None

    @abstractmethod
    def weights(self) -> dict[str, Tensor]:
        """The whole replica. Every rank must call it."""

    @abstractmethod
    def save(self, folder: Path) -> dict[str, Tensor]:
        """This rank's state, for the caller to write; what the engine must write itself, it puts in `folder` now."""

    @abstractmethod
    def load(self, folder: Path, saved_ranks: list[int]) -> None:
        """From those ranks' files. The weights were loaded before the engine was made."""


class ShardedEngine(Engine):
    def __init__(self, model: Any, plan: Plan, micro_batch: int, ranks_per_node: int) -> None:
        s = plan.settings
        self._model, self.device, self.keeps_residual = model, model.device, s.exchange == "onebit"
        activations = micro_batch * s.seq_len * shape_of(s.model)["hidden_size"]
        alone = model.device.type == "cuda" and plan.ranks == 1 and not s.activation_checkpointing
        cuda_graphs = s.compile and alone and activations < _LAUNCH_BOUND_BELOW
        self._loss = FastLoss(model, compiled=s.compile, recompute=s.activation_checkpointing, cuda_graphs=cuda_graphs)
        self.optimizer = ShardedOptimizer(
            model.parameters(),
            load_rule(s.opt),
            s.lr,
            exchange=s.exchange,
            clip=s.clip,
            average=False,  # each rank's loss is already its part of the global mean
            ranks_per_node=ranks_per_node,
            state_dtype=torch.bfloat16 if s.precision == "bf16-pure" else torch.float32,
            grad_dtype=torch.float32 if plan.grad_bytes(micro_batch) == 4 else torch.bfloat16,
            fused=s.compile,
            **rule_settings(s),
        )

    def loss(self, batch: MicroBatch) -> Tensor:
        return self._loss(batch.to(self.device))

    def step(self, batch: Batch, lr: float) -> Tensor:
        optimizer, total = self.optimizer, torch.zeros((), device=self.device)
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        for micro_batch in batch.micro_batches:
            loss = self.loss(micro_batch) / batch.targets
            with optimizer.overlap() if micro_batch is batch.micro_batches[-1] else nullcontext():
                loss.backward()
            total += loss.detach()
        optimizer.step()
        self.grad_norm, self.wire_bytes = optimizer.grad_norm, optimizer.wire_bytes
        return total

    def skipped(self) -> tuple[int, int]:
        _, in_all, in_a_row = self.optimizer.state_dict()["state"]["counts"].tolist()
        return in_all, in_a_row

    def seconds_waited(self) -> float:
        return self.optimizer.seconds_waited

    def weights(self) -> dict[str, Tensor]:
        return dict(self._model.named_parameters())

    def save(self, folder: Path) -> dict[str, Tensor]:
        return self.optimizer.state_dict()["state"]

    def load(self, folder: Path, saved_ranks: list[int]) -> None:
        groups = self.optimizer.state_dict()["param_groups"]
        shards = [load_file(folder / shard_file(rank)) for rank in saved_ranks]
        self.optimizer.load_state_dict([{"state": shard, "param_groups": groups} for shard in shards])
