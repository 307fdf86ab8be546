"""What a run needs of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor

from eftdist.checkpoint.resume import Checkpoint
from eftdist.config.settings import AUTO, Settings
from eftdist.engines.plan import Plan
from eftdist.engines.split import Split, rebalanced, row_counts
from eftdist.launcher.world import World
from eftdist.models.batch import Batch, MicroBatch
from eftdist.parallel.base import Cost
from eftdist.reporter import Reporter


class Requests(NamedTuple):
    """Any rank may ask. All act on it after the same step."""

    pause: bool = False
    save: bool = False


class Sent(NamedTuple):
    """Bytes that this rank has sent, in all."""

    in_node: int
    between_nodes: int


class Engine(ABC):
    compresses: ClassVar[bool] = True  # `--exchange auto` may choose an exchange that is not exact
    lockstep: ClassVar[bool] = False  # see Batcher
    node_suffices: ClassVar[bool] = False  # any one node's files of a checkpoint are enough to go on
    keeps_residual = False  # in the parameters' gradients
    halted: str | None = None  # why this node has lost its place in the run
    grad_norm: Tensor  # of the last step, before clipping

    @classmethod
    @abstractmethod
    def complete(cls, settings: Settings) -> Settings:
        """Fills in this engine's own defaults, and refuses what it cannot run."""

    @classmethod
    @abstractmethod
    def describe(cls, settings: Settings) -> str: ...

    @classmethod
    @abstractmethod
    def bound_to_ranks(cls, settings: Settings) -> str | None:
        """What, if anything, lets a checkpoint resume only on as many ranks as saved it."""

    @classmethod
    @abstractmethod
    def cost(cls, plan: Plan) -> Cost: ...

    @classmethod
    @abstractmethod
    def memory(cls, plan: Plan) -> dict[str, float]:
        """A rank's peak in bytes, by what it is for."""

    @classmethod
    def make_accelerator(cls, plan: Plan, separate_disks: bool, **options: Any) -> Any:
        return Accelerator(cpu=not plan.machine.gpus, **options)

    def __init__(self, model: Any, plan: Plan, world: World, accelerator: Any, reporter: Reporter) -> None:
        self._model, self._settings, self._world, self._reporter = model, plan.settings, world, reporter
        self.device: torch.device = model.device
        self.split = Split(plan.shares or (1.0,) * world.size, world.rank, tuple(range(world.size)))
        self._follows_speed = plan.settings.share == AUTO

    def fit(self, batch: Batch) -> dict[str, Any]:
        """The settings that it chooses by measuring, before the first step."""
        return {}

    def rebalance(self, seconds: float) -> None:
        """Under --share auto, given how long this rank has lately computed for in a step."""
        if self._follows_speed:
            rows, speeds = self._settings.batch_size, [0.0] * self._world.size
            speeds[self._world.rank] = row_counts(self.split.weights, rows)[self._world.rank] / seconds
            self.split = replace(self.split, weights=rebalanced(self.split.weights, self._world.sum(*speeds), rows))

    @abstractmethod
    def loss(self, batch: MicroBatch) -> Tensor:
        """Summed over the micro-batch's real tokens."""

    @abstractmethod
    def _train(self, batch: Batch, lr: float) -> Tensor: ...

    def step(self, batch: Batch, lr: float, requests: Requests) -> tuple[Tensor, Requests]:
        """Forward and backward, exchange and update. Gives this rank's part of the loss, without waiting for it, and
        the requests that all ranks act on now."""
        counts = self._world.start_sum(list(requests))  # the answer travels while the step runs
        return self._train(batch, lr), Requests(*map(bool, counts()))

    def pool_sum(self, *values: float) -> list[float]:
        """Over the split's pool, whose ranks meet in every step anyway."""
        return self._world.sum(*values)

    @abstractmethod
    def skipped(self) -> tuple[int, int]:
        """Steps skipped because their gradient was not finite: in all, and in a row. The same on every rank."""

    @abstractmethod
    def bytes_sent(self) -> Sent: ...

    def seconds_waited(self) -> float | None:
        return None

    def metrics(self) -> dict[str, Any]:
        """What it adds to a line of metrics.jsonl."""
        return {"nodes": self._world.nodes}

    @contextmanager
    def result(self) -> Iterator[None]:
        """Within it, the model holds the weights to validate and export. Every rank must enter it."""
        yield

    @abstractmethod
    def weights(self) -> dict[str, Tensor]:
        """The whole replica. Every rank must call it."""

    @abstractmethod
    def save(self, folder: Path) -> dict[str, Tensor]:
        """This rank's state, for the caller to write. What the engine must write itself, it puts in `folder` now, or
        raises OSError."""

    @abstractmethod
    def load(self, saved: Checkpoint) -> None:
        """The weights were loaded before the engine was made. Raises ValueError for state that does not fit."""

    def checkpoint_notes(self) -> dict[str, Any]:
        """What it adds to a checkpoint's manifest."""
        return {}

    def leave(self) -> None:  # noqa: B027
        """After this node's last step."""
