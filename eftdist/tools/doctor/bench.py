"""What the checks have in common: one rank's view of the hardware, and the form of a check."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eftdist.launcher.world import World
from eftdist.models.batch import MicroBatch
from eftdist.models.spec import ModelSpec
from eftdist.reporter import Reporter
from eftdist.run.config.resolve import resolve
from eftdist.run.node_plan import Plan

# Grouped queries, and sizes that leave padding in the last block of a tensor. It fills two buckets.
SMALL_SHAPE = {
    "hidden_size": 96,
    "intermediate_size": 250,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
}
SMALL_VOCABULARY, SMALL_SEQ_LEN = 512, 64


class Outcome(NamedTuple):
    passed: bool
    detail: str
    figures: dict[str, float]


class Check(NamedTuple):
    name: str
    avoid: str  # the flags with which a run stays off this path
    run: Callable[[], Outcome]  # on every rank
    skipped: str | None = None  # why
    alone: bool = False  # it talks to no other rank, so the rest can go on after an exception


@dataclass(frozen=True)
class Bench:
    plan: Plan  # of the user's model, as all ranks have agreed on it
    world: World
    accelerator: Any
    not_compiled: str | None  # why

    @property
    def device(self) -> torch.device:
        return self.accelerator.device

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.plan.settings.precision == "fp32" else torch.bfloat16

    def small_plan(self, spec: ModelSpec, *, compiled: bool, **values: Any) -> Plan:
        """Plans a run of one micro-batch a step. bf16-pure has no exact reference, so it is checked as bf16."""
        precision = "fp32" if self.dtype == torch.float32 else "bf16"
        values |= {"precision": precision, "batch_size": self.world.size, "nodes": self.world.nodes}
        settings = resolve(values, self.plan.machine, self.world.size, Reporter())
        return replace(self.plan, settings=settings, model=spec, compiled=compiled, micro_batch=1)


def random_rows(spec: ModelSpec, rows: int, padding: int = 0) -> MicroBatch:
    ids = torch.randint(spec.vocabulary, (rows, spec.seq_len), generator=torch.Generator().manual_seed(0))
    return MicroBatch(ids, torch.arange(ids.numel()).view_as(ids)[:, : spec.seq_len - 1 - padding].flatten())


def on_host(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor.detach().to("cpu", torch.float32, copy=True) for tensor in tensors]


def within(found: list[Tensor], expected: list[Tensor], tolerance: float) -> Outcome:
    """Compares by the relative error of the worst tensor, so that a large one cannot hide a small one's fault."""
    errors = torch.stack([(x - y).norm() / y.norm() for x, y in zip(found, expected, strict=True)])
    error = errors.nan_to_num(nan=1e30, posinf=1e30).max().item()  # JSON has no NaN
    detail = f"error {error:.1e}, limit {tolerance:.0e}" if error < 1e30 else "not finite"
    return Outcome(error <= tolerance, detail, {"error": error, "limit": tolerance})
