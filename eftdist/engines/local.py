"""The engine of `--exchange local`: each node is a dense run of its own, and turns join them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from eftdist.checkpoint.resume import OUTER_PREFIX, Checkpoint, split_outer_state
from eftdist.comm.measure import LinkSpeed, measure_link
from eftdist.config.settings import AUTO, Settings
from eftdist.engines.base import Requests
from eftdist.engines.plan import Plan
from eftdist.engines.sharded import ShardedEngine
from eftdist.engines.split import rebalanced
from eftdist.errors import Failure
from eftdist.launcher.world import STUCK_AFTER, World
from eftdist.models.batch import Batch
from eftdist.outer.kind import TCP_PAYLOAD, sync_every_for
from eftdist.outer.local_steps import LocalSteps
from eftdist.outer.messages import Delivery, Status
from eftdist.outer.turns import Arrival, SharedWeightsDiffer
from eftdist.reporter import Reporter
from eftdist.units import show_bit_rate

_SMOOTHING = 0.5  # of a node's measured speed, from turn to turn
_FEW_ROUNDS = 20  # on the small model, two nodes barely beat one in 23 rounds, and lose in 9


class LocalEngine(ShardedEngine):
    @classmethod
    def describe(cls, settings: Settings) -> str:
        return f"local steps (outer lr {settings.outer_lr:g}, β {settings.outer_beta:g})"

    def __init__(self, model: Any, plan: Plan, world: World, accelerator: Any, reporter: Reporter) -> None:
        self._nodes = self._ranks_by_node(world)
        own = next(ranks for ranks in self._nodes if world.rank in ranks)
        # All ranks must make every group.
        groups = [dist.new_group(ranks, timeout=STUCK_AFTER) for ranks in self._nodes]
        super().__init__(model, plan, world, accelerator, reporter, groups[self._nodes.index(own)])
        self._follows_speed = plan.settings.share == AUTO
        s = plan.settings
        self.split = replace(self.split, pool=tuple(own))
        self._turns = LocalSteps(self.optimizer, s.sync_every, s.outer_lr, s.outer_beta)._turns
        self._statuses: dict[int, Status] = {}  # of the last turn, by node
        self._requests, self._speed, self._parameters = Requests(), 0.0, plan.model.parameters
        self._start_period()

    @staticmethod
    def _ranks_by_node(world: World) -> list[list[int]]:
        if world.nodes == 1:  # each rank stands for a node
            return [[rank] for rank in range(world.size)]
        return [[rank for rank in range(world.size) if world.node_of(rank) == node] for node in range(world.nodes)]

    def fit(self, batch: Batch) -> dict[str, Any]:
        """Chooses --sync-every for --link."""
        s = self._settings
        if not s.sync_every:
            seconds = min(self._world.gather(self.time_passes(batch)))
            if s.link != AUTO:
                link = LinkSpeed(float(s.link or 0) * TCP_PAYLOAD, 0.0)
            else:
                link = measure_link(self._turns.node.hosts, [ranks[0] for ranks in self._nodes])
            every = sync_every_for(link, self._parameters, self._expected_nodes(), seconds)
            self._turns.settings = self._turns.settings._replace(sync_every=every)
            self._turns.begin_at(self._turns.steps)
            self._reporter.note(
                f"--link chose --sync-every {every}: the link carries {show_bit_rate(link.rate)}, and a step computes "
                f"for {seconds * 1e3:,.0f} ms."
            )
            if s.steps < _FEW_ROUNDS * every:
                self._reporter.warn(
                    f"{s.steps:,} steps make under {_FEW_ROUNDS} rounds, and one node alone may then train faster. "
                    "A larger --batch-size lets nodes sync after fewer steps."
                )
        self._start_period()
        return {"sync_every": self._turns.settings.sync_every}

    def _expected_nodes(self) -> int:
        return len(self._nodes)

    def _start_period(self) -> None:
        self._losses: list[Tensor] = []
        self._idle_from = time.perf_counter() - self.seconds_waited()

    def _status(self) -> Status:
        """Of the whole node, on its leader. Reading the losses waits for the device, once a turn."""
        steps, own = len(self._losses), torch.stack(self._losses).sum().item() if self._losses else 0.0
        loss, pause, save = self._turns.node.sum_to_leader(torch.tensor([own, *self._requests])).tolist()
        if steps:
            seconds = time.perf_counter() - self.seconds_waited() - self._idle_from
            speed = steps * self.split.rows(self._settings.batch_size) / seconds
            self._speed = speed + _SMOOTHING * (self._speed - speed) * bool(self._speed)
        mean_loss = loss / steps if steps else float("nan")
        return Status(mean_loss, self._speed, *super().skipped(), pause=bool(pause), save=bool(save))

    def step(self, batch: Batch, lr: float, requests: Requests) -> tuple[Tensor, Requests]:
        """Requests ride with the next turn's message, and are granted when that arrives."""
        loss, turns, granted = self.train_step(batch, lr), self._turns, Requests()
        self._losses.append(loss)
        self._requests = Requests(self._requests.pause or requests.pause, self._requests.save or requests.save)
        turns.count(batch.targets)
        if turns.steps == self._settings.steps:
            granted = self._finish()
        elif turns.is_due():
            granted = self._next_turn()
        return loss, granted

    def _next_turn(self) -> Requests:
        granted = self._end_turn()
        if self.halted:
            return granted
        self._requests = self._requests._replace(save=self._requests.save and not granted.save)
        self._turns.send(self._status())
        self._start_period()
        return granted

    def _finish(self) -> Requests:
        self._end_turn()
        status = self._status()
        while not self.halted and self._turns.last_round(status):
            self._end_turn()
        return Requests()

    def _receive(self) -> Delivery:
        return self._turns.receive()

    def _end_turn(self) -> Requests:
        delivery = self._receive() if self._turns.under_way else None
        if not delivery or self.halted:
            return Requests()
        try:
            return self._note(self._turns.apply(delivery))
        except SharedWeightsDiffer as error:
            raise Failure(f"{error}. A node's memory or card may be faulty; --resume goes on.") from error

    def _note(self, arrival: Arrival) -> Requests:
        for node, why in arrival.dropped.items():
            self._reporter.warn(f"all nodes dropped node {node}'s message at step {self._turns.steps:,}: {why}")
        self._statuses = arrival.statuses
        self._follow_speeds()
        statuses = arrival.statuses.values()
        return Requests(any(status.pause for status in statuses), any(status.save for status in statuses))

    def _follow_speeds(self) -> None:
        if self._follows_speed and len(self._statuses) == len(self._nodes):
            by_node = zip(self._statuses.values(), self._nodes, strict=True)
            speeds = [status.rows_per_second / len(ranks) for status, ranks in by_node for _ in ranks]
            self.split = replace(self.split, weights=rebalanced(self.split.weights, speeds, self._settings.batch_size))

    def rebalance(self, seconds: float) -> None:
        """Speeds ride with the turns."""

    def pool_sum(self, *values: float) -> list[float]:
        node = self._turns.node
        return node.broadcast(node.sum_to_leader(torch.tensor(values, dtype=torch.float64))).tolist()

    def skipped(self) -> tuple[int, int]:
        """As of the last turn: each node skips a step by itself."""
        statuses = self._statuses.values()
        return sum(each.skipped for each in statuses), max((each.skipped_in_a_row for each in statuses), default=0)

    def metrics(self) -> dict[str, Any]:
        members = [
            {"node": node, "state": "training", "loss": status.loss, "rows_per_s": status.rows_per_second}
            for node, status in self._statuses.items()
        ]
        return {"nodes": len(self._nodes), "members": members}

    @contextmanager
    def result(self) -> Iterator[None]:
        began = time.perf_counter() - self.seconds_waited()
        with self._turns.state.showing_shared():
            yield
        self._idle_from += time.perf_counter() - self.seconds_waited() - began

    def save(self, folder: Path) -> dict[str, Tensor]:
        return super().save(folder) | {OUTER_PREFIX + name: tensor for name, tensor in self._turns.export().items()}

    def load(self, saved: Checkpoint) -> None:
        saved = saved.of_one_node(self._turns.index)
        super().load(saved)
        if saved.converts or not saved.shards:
            self._turns.begin_at(saved.step)
        else:
            self._turns.load([split_outer_state(tensors)[1] for tensors in saved.rank_files()])
