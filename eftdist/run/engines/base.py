"""What the training loop, the planner and the rounds need of an engine."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from accelerate import Accelerator
from torch import Tensor

from eftdist.launcher.world import World
from eftdist.models.batch import Batch, MicroBatch
from eftdist.parallel.base import Cost
from eftdist.parallel.groups import Meter
from eftdist.processes import keep_freed_memory
from eftdist.rounds.weights import LocalWeights
from eftdist.run.checkpoint.resume import Checkpoint
from eftdist.run.config.settings import Settings
from eftdist.run.node_plan import Plan

# The most that an update, and a turn of the outer loop, hold in temporaries for each element that they work on at once.
# They are counted eagerly, in tests/card/peaks.py. Compiled kernels need less.
UPDATE_BYTES, TURN_BYTES = 40, 96


class Sent(NamedTuple):
    """The bytes that this rank has sent so far."""

    in_node: int
    between_nodes: int


class Footprint(NamedTuple):
    """A rank's memory in bytes, apart from the outer loop's state, and the work that offloading adds to a step."""

    resident: dict[str, float]  # on the device all the time, by what it is for
    passing: dict[str, float]  # on the device for a part of a step, one after another
    mappable: float = 0  # offloaded and streamed in each step; --offload-dir keeps it in files
    host: float = 0  # in the host's own memory
    host_traffic: float = 0  # between that and the device, in a step
    host_updates: float = 0  # parameters that the host's cores update in a step


class Engine(ABC):
    """Takes training steps, in each of which its ranks reduce their gradients."""

    compresses: ClassVar[bool] = True  # `--exchange auto` may choose an exchange that is not exact
    lockstep: ClassVar[bool] = False  # every rank must run the same number of micro-batches
    times_its_waits: ClassVar[bool] = True  # in `meter`
    keeps_residual = False  # the parameters' gradients hold an error that is fed back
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
        """Names what, if anything, makes a checkpoint resume only on as many ranks as saved it."""

    @classmethod
    @abstractmethod
    def cost(cls, plan: Plan) -> Cost: ...

    @classmethod
    @abstractmethod
    def footprint(cls, plan: Plan) -> Footprint: ...

    @classmethod
    def make_accelerator(cls, plan: Plan, separate_disks: bool, **options: Any) -> Any:
        return Accelerator(cpu=not plan.machine.gpus, **options)

    def __init__(self, model: Any, plan: Plan, world: World, accelerator: Any, node_group: Any = None) -> None:
        """Under `local`, `node_group` is the process group of this node, and only its ranks reduce."""
        self._model, self._settings, self._world, self._node_group = model, plan.settings, world, node_group
        self.device = model.device
        if self.device.type == "cpu":
            keep_freed_memory(2**25)
        self.meter = Meter()
        self.update_timer = Meter()  # times the optimizer's update, as `meter` times waits

    @abstractmethod
    def loss(self, batch: MicroBatch) -> Tensor:
        """Returns the loss, summed over the micro-batch's real tokens."""

    @abstractmethod
    def step(self, batch: Batch, lr: float) -> Tensor:
        """Runs forward, backward, the exchange and the update. Returns this rank's part of the loss, without waiting
        for the device."""

    @abstractmethod
    def time_passes(self, batch: Batch) -> float:
        """Returns the seconds of this rank's forward and backward passes on a batch. It changes nothing."""

    @abstractmethod
    def skipped(self) -> tuple[int, int]:
        """Returns how many steps were skipped for a gradient that was not finite: in all, and in a row."""

    @abstractmethod
    def bytes_sent(self) -> Sent: ...

    @abstractmethod
    def weights(self) -> dict[str, Tensor]:
        """Returns all of the model's parameters, by name. Every rank must call it."""

    @abstractmethod
    def save(self, folder: Path) -> dict[str, Tensor]:
        """Returns this rank's state, for the caller to write. What the engine must write itself, it puts in `folder`
        now, or raises OSError."""

    @abstractmethod
    def load(self, saved: Checkpoint) -> None:
        """Loads the optimizer's state; the model was built from the same checkpoint. Raises ValueError for state that
        does not fit."""

    @abstractmethod
    def local_weights(self) -> LocalWeights:
        """Returns the master weights, for the rounds to read and change."""

    def whole_model(self) -> Any:
        """Returns the transformers model, for this rank to run by itself, or None if it holds only a part."""
        return self._model

    def flat_order(self) -> list[Tensor]:
        """Returns the parameters in the order in which `local_weights` lays them out."""
        return list(self._model.parameters())

    @abstractmethod
    def reset_optimizer(self) -> None:
        """Zeroes the optimizer's state and its counts of steps. The weights stay as they are."""
