"""What a run needs of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor

from eftdist.cluster.world import World
from eftdist.config.settings import Settings
from eftdist.engines.plan import Plan
from eftdist.exchange.base import Cost
from eftdist.models.batch import Batch, MicroBatch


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
    keeps_residual = False  # in the parameters' gradients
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

    def __init__(self, model: Any, plan: Plan, world: World, accelerator: Any) -> None:
        self._model, self._settings, self._world = model, plan.settings, world
        self.device: torch.device = model.device
        self.pool = list(range(world.size))  # the ranks that sum their gradients with this one's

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
        """Over `pool`, whose ranks meet in every step anyway."""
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
    def load(self, folder: Path, saved_ranks: list[int]) -> None:
        """From those ranks' files. The weights were loaded before the engine was made."""
