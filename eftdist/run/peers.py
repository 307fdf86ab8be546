"""How a rank keeps together with the others: in every step, or in rounds. The training loop sees no difference."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor

from eftdist.launcher.world import World
from eftdist.parallel.split import AUTO, Split, rebalanced, row_counts
from eftdist.rounds.budget import Ending
from eftdist.rounds.events import Event, Requests
from eftdist.rounds.rounds import Rounds
from eftdist.run.engines.base import Engine
from eftdist.run.node_plan import Plan

_REBALANCE_EVERY = 10  # steps


class EveryStep:
    """For `dense`, `onebit` and `vote`, whose engine does the exchanging. It has the methods of `Rounds`."""

    can_save = True
    is_mended = False
    rate_factor = 1.0
    bytes_sent = 0  # beside the engine's
    ending: Ending | None = None  # under --budget, as its clock last foresaw

    def __init__(self, engine: Engine, plan: Plan, world: World) -> None:
        self._engine, self._settings, self._world = engine, plan.settings, world
        self.split = Split(plan.shares or (1.0,) * world.size, world.rank, tuple(range(world.size)))
        self._requests: Callable[[], list[float]] = list
        self._steps, self._busy, self._began = 0, 0.0, 0.0  # since the rows last moved; and this step's start

    def before_step(self, requests: Requests) -> None:
        self._requests = self._world.start_sum(list(requests))  # the answer travels while the step runs
        self._began = self._busy_clock()

    def after_step(self, loss: Tensor, tokens: int, targets: int) -> Iterator[Event]:
        if self._settings.share == AUTO:
            loss.item()  # so that the device's time is in the step's
            self._steps, self._busy = self._steps + 1, self._busy + self._busy_clock() - self._began
        yield Requests(*map(bool, self._requests()))
        if self._steps == _REBALANCE_EVERY:
            self._move_rows_to_faster_ranks()

    def _busy_clock(self) -> float:
        return time.perf_counter() - self._engine.meter.seconds_waited()

    def _move_rows_to_faster_ranks(self) -> None:
        weights, rows, speeds = self.split.weights, self._settings.batch_size, [0.0] * self._world.size
        speeds[self._world.rank] = self._steps * row_counts(weights, rows)[self._world.rank] / self._busy
        self.split = replace(self.split, weights=rebalanced(weights, self._world.sum(*speeds), rows))
        self._steps, self._busy = 0, 0.0

    def sum(self, *values: float) -> list[float]:
        """Sums over the ranks that sum their gradients with this one, which meet in every step anyway."""
        return self._world.sum(*values)

    def skipped(self) -> tuple[int, int]:
        return self._engine.skipped()

    def seconds_waited(self) -> float:
        return self._engine.meter.seconds_waited() if self._engine.times_its_waits else math.nan

    def metrics(self) -> dict[str, Any]:
        """Returns more keys for a line of metrics.jsonl."""
        return {"nodes": self._world.nodes}

    def showing_result(self) -> AbstractContextManager[None]:
        """Puts the weights to validate and export into the model. Every rank must enter it."""
        return nullcontext()

    def state(self) -> dict[str, Tensor]:
        """Returns more tensors for this rank's file in a checkpoint."""
        return {}

    def checkpoint_notes(self) -> dict[str, Any]:
        """Returns more keys for a checkpoint's manifest."""
        return {}

    def publish(self, record: dict[str, Any]) -> None:
        """Tells other machines of a line of metrics.jsonl."""

    def report_data_place(self, step: int, serialize: Callable[[], bytes]) -> None:
        """Tells a coordinator, now and then, where the run stands in its data after this step."""

    def leave(self) -> None:
        """Called where this node stops before the end, ahead of its last save."""

    def finish(self) -> Iterator[Event]:
        """Called once this node has written the finished model."""
        return iter(())

    def close(self) -> None:
        """Called last."""


Peers = EveryStep | Rounds
