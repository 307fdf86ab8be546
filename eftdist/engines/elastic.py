"""The engine of `--min-nodes`: `local`, between nodes that may leave and join. Each node is a world of its own."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from eftdist.comm.codec import BLOCK
from eftdist.config.settings import AUTO, ROUND_SETTINGS
from eftdist.engines.base import Requests, Sent
from eftdist.engines.local import LocalEngine
from eftdist.engines.split import Split, rebalanced
from eftdist.errors import Paused, Rejoin
from eftdist.launcher.world import World
from eftdist.membership.channel import Note
from eftdist.membership.member import Halted, Membership
from eftdist.models.batch import Batch
from eftdist.outer.messages import Delivery, Status, as_tensor
from eftdist.outer.turns import Arrival, OuterSettings
from eftdist.parallel.ownership import length


@dataclass(frozen=True)
class Admission:
    membership: Membership | None  # on the node's first rank
    note: Note  # the coordinator's: `start` with the roster, or `join`
    wants_pause: Callable[[], bool]


class _Link:
    def __init__(self, membership: Membership, position: Callable[[], Note]) -> None:
        self._membership, self._position = membership, position

    def send(self, turn: int, payload: bytes, last: bool) -> None:
        self._membership.send(turn, payload)

    def receive(self, turn: int) -> Delivery:
        try:
            return Delivery(*self._membership.receive(turn, self._position()))
        except Halted as halt:
            return Delivery({}, {"halted": str(halt)})


class ElasticEngine(LocalEngine):
    @staticmethod
    def _ranks_by_node(world: World) -> list[list[int]]:
        return [list(range(world.size))]

    def _expected_nodes(self) -> int:
        return max(2, self._settings.nodes or 1)

    def attach(self, admission: Admission, tokens: int) -> None:
        """Before a checkpoint is loaded. `tokens` is what the run has trained on until then."""
        self._admission, self._membership, self.tokens = admission, admission.membership, tokens
        self._turns.index, self._turns.link = self._settings.node_rank or 0, None
        if self._membership:
            self._turns.link = _Link(self._membership, lambda: {"steps": self._turns.steps, "tokens": self.tokens})
        self._roster: list[Note] = []
        self._others: dict[int, str] = {}
        self._leaving = False
        self._follow_roster(admission.note)

    @property
    def steps(self) -> int:
        return self._turns.steps

    def _follow_roster(self, news: Note) -> None:
        """Shares follow from the news and the last statuses alone, so a node that has just joined agrees."""
        if "roster" not in news:
            return
        before = {each["node"] for each in self._roster}
        self._roster, self._others = news["roster"], dict(news["others"])
        now = {each["node"] for each in self._roster}
        for node in sorted(before ^ now) if self._turns.index in before else ():
            what = "joined" if node in now else "left" if self._others.get(node) == "left" else "was lost"
            self._reporter.note(f"Node {node} {what} at step {self.steps:,}. Training goes on with {len(now)}.")
        self._follows_speed = any(each["share"] == AUTO for each in self._roster)
        weights, own = list[float](), list[int]()
        for each in self._roster:
            own += range(len(weights), len(weights) + each["ranks"]) if each["node"] == self._turns.index else []
            fixed = each["share"] and not self._follows_speed
            weights += [each["share"] / each["ranks"] if fixed else 1.0] * each["ranks"]
        if own:
            self.split = Split(tuple(weights), own[self._world.rank], tuple(own))

    def _follow_speeds(self) -> None:
        nodes = {each["node"] for each in self._roster}  # one that is catching up has no share yet
        if self._follows_speed and self._turns.index in nodes and nodes <= self._statuses.keys():
            speeds = [
                self._statuses[each["node"]].rows_per_second / each["ranks"]
                for each in self._roster
                for _ in range(each["ranks"])
            ]
            self.split = replace(self.split, weights=rebalanced(self.split.weights, speeds, self._settings.batch_size))

    def _from_leader(self, ask: Callable[[Membership], Delivery]) -> Delivery:
        try:
            return self._turns.node.share(ask(self._membership) if self._membership else None)
        except Halted as halt:
            raise Rejoin(str(halt)) from halt

    def fit(self, batch: Batch) -> dict[str, Any]:
        """The founders agree on the outer settings, and a node that joins takes the run's."""
        if "join" in self._admission.note:
            self._join(batch)
        else:
            super().fit(batch)
            offer = self._turns.settings._asdict()
            offers = self._from_leader(lambda ours: Delivery({}, {"all": ours.all_gather(offer)})).news["all"]
            slowest = max(each["sync_every"] for each in offers)
            self._turns.settings = OuterSettings(**offers[0] | {"sync_every": slowest})
            if self.steps == self._settings.steps:  # it was halted in the last round
                self._finish()
        if self.halted:
            raise Rejoin(self.halted)
        self._start_period()
        return dict(zip(ROUND_SETTINGS, self._turns.settings, strict=True))

    def _warm_up(self, batch: Batch) -> None:
        """Compiles now, so that the others need not wait for it. The momentum stays fresh."""
        self.train_step(batch, 0.0)
        self.optimizer._counts.zero_()
        for name in self._exchange.tensors.keys() - {"master"}:
            self._exchange.tensors[name].zero_()

    def _fetch_state(self) -> None:
        turns, done, total = self._turns, 0, 8 * BLOCK * self._turns.state.blocks

        def fetch(membership: Membership, size: int) -> Delivery:
            nonlocal done
            chunks = []
            for chunk in membership.handed_state(size):
                if self._admission.wants_pause():
                    raise Paused("stopped while joining")
                chunks.append(chunk)
                self._reporter.progress(
                    "Fetching the run's state, in kB", (done := done + len(chunk)) // 1000, total // 1000
                )
            return Delivery({0: b"".join(chunks)})

        header = self._from_leader(lambda ours: Delivery({}, ours.handed_header())).news
        turns.turn, turns.settings = header["turn"], OuterSettings(*header["outer"])
        for fragment in turns.fragments:
            size = 8 * BLOCK * length(fragment)
            [content] = self._from_leader(lambda ours, size=size: fetch(ours, size)).payloads.values()  # type: ignore[misc]
            turns.state.copy_in(fragment, as_tensor(content).view(torch.float32).view(2, -1, BLOCK))

    def _join(self, batch: Batch) -> None:
        """Takes the shared state, and then each turn that has passed meanwhile, until one gives it a place."""
        turns = self._turns
        self._warm_up(batch)
        self._fetch_state()
        admitted = False
        while not admitted and not (turns.steps == self._settings.steps and turns.turn == turns.total):
            delivery = self._from_leader(lambda ours: Delivery(*ours.handed_turn()))
            turns.steps, self.tokens = delivery.news["steps"], delivery.news["tokens"]
            self._note(turns.apply(delivery))
            admitted = any(each["node"] == turns.index for each in self._roster)
        turns.start_from_shared()
        self._reporter.note(f"Joined the run after step {turns.steps:,}.")
        if turns.steps == self._settings.steps:
            self._finish()
        else:
            turns.send(Status())

    def step(self, batch: Batch, lr: float, requests: Requests) -> tuple[Tensor, Requests]:
        """A request to pause is this node's alone: it leaves, and the others go on."""
        leaves = self._world.start_sum([requests.pause])
        self.tokens += batch.tokens
        loss, granted = super().step(batch, lr, requests._replace(pause=False))
        self._leaving = bool(leaves()[0]) and self.steps < self._settings.steps
        return loss, granted._replace(pause=self._leaving or bool(self.halted))

    def _receive(self) -> Delivery:
        meter = self._turns.node.hosts.meter
        with meter.waiting() if self._membership else nullcontext():  # the other ranks' wait for it is timed anyway
            delivery = self._turns.receive()
        self.halted = delivery.news.get("halted")
        return delivery

    def _note(self, arrival: Arrival) -> Requests:
        self._follow_roster(arrival.news)
        for donor, joiner, address in arrival.news.get("handovers", ()):
            if donor == self._turns.index:
                self._hand_over(joiner, address)
        return super()._note(arrival)

    def _hand_over(self, joiner: int, address: list[Any]) -> None:
        """Training waits only for a copy of s and v to the host."""
        turns = self._turns
        copies = [turns.node.sum_to_leader(turns.state.copy_out(each).view(torch.int32)) for each in turns.fragments]
        if self._membership:
            header = {"turn": turns.turn, "outer": turns.settings}
            self._membership.hand_over(joiner, address, header, [x.numpy().data.cast("B") for x in copies])

    def leave(self) -> None:
        """A node that was asked to pause hands in what it has not sent, as its messages for the coming turns."""
        turns, messages = self._turns, {}
        if self._leaving and not self.halted:
            for turn in range(turns.turn + bool(turns.under_way), turns.turn + len(turns.fragments)):
                messages[turn] = turns.compose(turn, Status(), keeps_tokens=True).to_bytes()
        if self._membership:
            finished = self.steps == self._settings.steps and not self.halted
            self._membership.leave(messages, turns.turn if finished else None)

    def checkpoint_notes(self) -> dict[str, Any]:
        """For the coordinator's `founding`. `roster` is the nodes that save this step together."""
        alone = self._leaving or self.halted
        roster = [self._turns.index] if alone else [each["node"] for each in self._roster]
        return {"membership": {"turn": self._turns.turn, "lineage": self._admission.note["lineage"], "roster": roster}}

    def bytes_sent(self) -> Sent:
        return Sent(super().bytes_sent().in_node, self._membership.bytes_sent if self._membership else 0)

    def metrics(self) -> dict[str, Any]:
        training = {each["node"] for each in self._roster}
        members = [member for member in super().metrics()["members"] if member["node"] in training]
        members += [{"node": node, "state": "training"} for node in training - self._statuses.keys()]
        members += [{"node": node, "state": state} for node, state in self._others.items()]
        return {"nodes": len(training), "members": sorted(members, key=lambda member: member["node"])}
