"""One node's part in a `local` run. It is given the node's weights and a link, and says what happens after each step.

Over gloo the link only ever brings answers. A coordinator's also takes the node's rows away, sends it newer weights,
gives it rows again, and makes it wait. Every rank of the node gets the same events, and must make the same calls.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from eftdist.errors import BadInput, Failure, Revoked
from eftdist.parallel.groups import Meter
from eftdist.reporter import Reporter
from eftdist.rounds.budget import Ending
from eftdist.rounds.catching_up import CatchingUp
from eftdist.rounds.events import Event, LastChance, NewWeights, Requests, StageOver, Untrained, Wait
from eftdist.rounds.gloo_link import SharedWeightsDiffer
from eftdist.rounds.link import Idle, Link, SharedRows
from eftdist.rounds.messages import Decision, Delivery, Seat, Status
from eftdist.rounds.net import protocol as p
from eftdist.rounds.reports import Reports
from eftdist.rounds.shares import follow_speeds, rows_by_node, split_among
from eftdist.rounds.stopwatch import Stopwatch
from eftdist.rounds.turns import Turns
from eftdist.units import counted

_FEW_ROUNDS = 20  # on the small model, two nodes barely beat one in 23 rounds, and lose in 9


class Optimizer(Protocol):
    """What the rounds need of whatever takes the node's own steps."""

    update_timer: Meter

    def skipped(self) -> tuple[int, int]: ...

    def reset_optimizer(self) -> None: ...


@dataclass(frozen=True)
class Rules:
    steps: int
    batch_size: int
    # The requests that this node acts on by itself. The others travel with a turn, and all nodes then act together.
    alone: Requests
    min_nodes: int
    scratch: Path  # a folder for a copy of a fragment
    is_mended: bool = False  # a blow-up is the coordinator's to deal with, so this node never gives up by itself
    rate_factor: float = 1.0  # by which the coordinator has lowered every learning rate


class Refusal(BadInput):
    def __init__(self, refused: p.Refused) -> None:
        super().__init__(refused.why)
        self.run = refused.run


class Rounds:
    def __init__(
        self, turns: Turns, link: Link, optimizer: Optimizer, rules: Rules, reporter: Reporter, tokens: int
    ) -> None:
        """`tokens` is what the whole run has trained on so far. Call `seat` or `join` before the first step."""
        self.turns, self._link, self._optimizer, self._rules, self._reporter = turns, link, optimizer, rules, reporter
        self._node = turns.node
        self._stopwatch = Stopwatch(self.seconds_waited, optimizer.update_timer.seconds_waited)
        self._reports = Reports(turns.node, link, self._stopwatch, tokens)
        self._roster: list[Seat] = []
        self._others: dict[int, str] = {}  # the state of each node that does not train
        self._known_nodes: set[int] = set()
        self._statuses: dict[int, Status] = {}  # of the last turn, by node
        self._has_weights = True
        self._has_rows = self._has_left = False
        self._catching_up: CatchingUp | None = None
        self._first_new_turn = 0  # an earlier turn may hold the request that paused this run before
        self._requests = self._unsent = Requests()  # of this step; and those that wait for the next message
        self._has_asked_to_save = self._has_warned_of_few_rounds = False
        self._next_data_place = 0  # the step from which one is due
        self.stage: p.StageName | None = None  # as the coordinator names it

    def seat(self, roster: list[Seat]) -> None:
        """Takes this node's rows from the list of nodes that train."""
        self._roster, self._has_rows = roster, True
        self.split = split_among(roster, self.turns.index, self._node.ranks.index(self._node.hosts.rank))

    def join(self, has_weights: bool, known_nodes: list[int]) -> Iterator[Event]:
        """Waits until the coordinator has given this node rows."""
        self._has_weights, self._known_nodes = has_weights, set(known_nodes)
        yield from self._sync()
        self._stopwatch.restart()

    @property
    def ending(self) -> Ending | None:
        return self.turns.schedule.ending

    @ending.setter
    def ending(self, ending: Ending) -> None:
        self.turns.follow_ending(ending)

    @property
    def _final_step(self) -> int:
        return self.turns.schedule.final_step(self._rules.steps)

    def before_step(self, requests: Requests) -> None:
        self._requests = requests

    def after_step(self, loss: Tensor, tokens: int, targets: int) -> Iterator[Event]:
        """`tokens` are those of all nodes in this step, and `targets` those that this node has predicted."""
        turns, (pauses_alone, saves_alone) = self.turns, self._rules.alone
        pause, save = map(bool, self._node.sum(*self._requests)) if saves_alone else self._requests
        asks_all_to_pause = pause and not pauses_alone
        asks_all_to_save = save and not saves_alone and not self._has_asked_to_save
        self._unsent = Requests(self._unsent.pause or asks_all_to_pause, self._unsent.save or asks_all_to_save)
        self._reports.count_step(loss)
        self._reports.tokens += tokens
        self._reports.tokens_a_row = tokens / self._rules.batch_size
        turns.count_step(targets)
        if turns.is_due:
            loss.item()  # a turn waits for the device anyway, and that wait must not count as the turn's own time
        yield from self.take_turns()
        yield Requests(pause and pauses_alone, save and saves_alone)

    def after_own_step(self, loss: Tensor | None, tokens: float) -> Iterator[Event]:
        """For a node at its own pace. `tokens` are its own, and the ranks' `loss` adds up to the node's."""
        self._reports.count_step(loss)
        self._reports.tokens_a_row = tokens
        self.turns.count_step(tokens)
        self._reports.keep_coordinator_told(self.turns.steps)
        yield from self.take_turns()

    def take_turns(self) -> Iterator[Event]:
        with self._stopwatch.in_turns():
            yield from self._sync()

    def _sync(self) -> Iterator[Event]:
        """Takes the turns that are due. Without rows, it follows the link until it has some."""
        turns = self.turns
        while True:
            if not self._has_rows:
                yield from self._handle(turns.receive(self._link))
                continue
            sync_every = turns.schedule.sync_every
            try:
                event = turns.sync(self._link, self._status, final=turns.steps == self._final_step)
            except SharedWeightsDiffer as error:
                raise Failure(
                    f"{error} at step {turns.steps:,}. A GPU or its memory may be faulty; --resume goes on."
                ) from error
            if event is None:
                return
            if turns.schedule.sync_every != sync_every:
                steps = counted(turns.schedule.sync_every, "step")
                self._reporter.note(f"Rounds now take {steps}, to suit the time that messages take to send and apply.")
                self.warn_of_few_rounds()
            yield from self._handle(event)

    def _handle(self, event: object) -> Iterator[Event]:
        match event:
            case Decision():
                yield from self._on_decision(event)
            case Idle(waiting_for, downloaded):
                if self._catching_up:
                    self._catching_up.show_progress(downloaded)
                yield Wait(waiting_for, may_leave=self._rules.alone.pause or not self._has_rows)
            case p.Welcome(node, _, stage):
                self.turns.index, self.stage = node, stage
            case p.TakeRows():
                yield from self._start(event)
            case p.CatchUp():
                yield from self._lose_rows(event)
            case p.Download() | SharedRows() | Delivery() if self._catching_up:
                self._catching_up.take(event)
            case p.WantFragment(index):
                self._upload_fragment(index)
            case p.Refused(is_stage_over=True):
                yield StageOver()
            case p.Refused(why):
                yield LastChance()
                if event.is_revoked:
                    raise Revoked(why)
                raise Failure(why) if self._roster else Refusal(event)

    def _status(self) -> Status:
        rows = 1 if self.turns.schedule.own_pace else self.split.rows(self._rules.batch_size)
        status = self._reports.status(self._unsent, rows, self._optimizer.skipped())
        self._unsent = Requests()
        self._has_asked_to_save = self._has_asked_to_save or status.save
        self._reports.tell_coordinator(self.turns.steps)
        return status

    def _on_decision(self, decision: Decision) -> Iterator[Event]:
        turns, statuses = self.turns, decision.statuses
        self._link.post(p.Needs(turns.turn))
        self._stopwatch.count_turn(decision.slowest)
        for node, why in decision.rejected.items():
            self._reporter.warn(f"node {node}'s message at step {turns.steps:,} was dropped: {why}")
        # A rejected node's weights have been reset. Where every node was rejected, the run itself is diverging, and
        # the optimizer's count of skipped steps must go on showing that.
        if turns.index in decision.rejected and decision.counted:
            self._optimizer.reset_optimizer()
        self._statuses = statuses
        if decision.schedule:  # it is a coordinator's
            for seat, rows in zip(self._roster, rows_by_node(self._roster, self._rules.batch_size), strict=True):
                missed = turns.steps - decision.last_steps.get(seat.node, turns.steps)
                if missed > 0 and not turns.schedule.own_pace:
                    tokens = round(missed * rows * self._reports.tokens_a_row)
                    self._reports.tokens -= tokens
                    yield Untrained(tokens)
            self._follow_roster(decision.roster, decision.others)
        else:  # all nodes have the same statuses, so all agree
            speeds = {node: status.rows_per_second for node, status in statuses.items()}
            self.seat(follow_speeds(self._roster, speeds, self._rules.batch_size))
        if decision.turn >= self._first_new_turn:
            granted = Requests(any(x.pause for x in statuses.values()), any(x.save for x in statuses.values()))
            self._has_asked_to_save = self._has_asked_to_save and not granted.save
            yield granted

    def _follow_roster(self, roster: list[Seat], others: dict[int, str]) -> None:
        before, now = {seat.node for seat in self._roster}, {seat.node for seat in roster}
        if self.turns.index not in now:  # this node is about to lose its rows, or the run has ended
            return
        for node in sorted(before ^ now) if self._has_rows else ():
            gone = {"left": "left", "joining": "is catching up", "standing by": "stands by"}.get(others.get(node, ""))
            what, step = "joined" if node in now else gone or "was lost", self.turns.steps
            self._reporter.note(f"Node {node} {what} at step {step:,}. Training goes on with {len(now)}.")
        self._others = {node: state for node, state in others.items() if node not in now}
        self._known_nodes |= {*now, *others}
        self.seat(roster)

    def _start(self, start: p.TakeRows) -> Iterator[Event]:
        turns = self.turns
        if not self._has_rows:  # a node that only lost its connection must still heed what was decided meanwhile
            self._first_new_turn = start.first_new_turn
        if start.step is not None or turns.turn == start.first_new_turn:  # or the coming decisions give the schedule
            turns.follow(start.schedule)
        self._follow_roster(start.roster, self._others)
        if not self._roster:  # it has come after the end
            self.seat([Seat(turns.index, len(self._node.ranks))])
        self._has_rows, self._has_weights, self._catching_up = True, True, None
        if start.step is not None:
            if start.step > turns.steps and not turns.schedule.own_pace:
                self._reports.tokens = start.tokens
            self._reports.forget_steps()
            turns.move_to(start.step if turns.schedule.own_pace else max(turns.steps, start.step), start.turn)
            self._reporter.note(f"Joined the run after step {turns.steps:,}, as node {turns.index}.")
            self._stopwatch.restart()
            yield NewWeights(turns.steps, self._reports.tokens, start.data_place)

    def _lose_rows(self, order: p.CatchUp) -> Iterator[Event]:
        if order.why:
            self._reporter.warn(order.why)
        if not self._catching_up:
            yield LastChance(order.other_history)
            self._reporter.note("Catching up with the run.")
        if not self._catching_up or not order.keeps_weights:
            has_weights = self._has_weights and order.keeps_weights
            self._catching_up = CatchingUp(self.turns, self._link, self._reporter, has_weights)
        self._has_rows = False
        self._catching_up.tell_holdings()

    def _upload_fragment(self, index: int) -> None:
        turn = self._catching_up.turn_of(index) if self._catching_up else self.turns.turn
        content = self.turns.copy_fragment(index, self._rules.scratch)
        if turn is not None:
            self._link.upload_fragment(index, turn, content)

    def warn_of_few_rounds(self) -> None:
        steps = self._final_step
        if steps < _FEW_ROUNDS * self.turns.schedule.sync_every and not self._has_warned_of_few_rounds:
            self._has_warned_of_few_rounds = True
            self._reporter.warn(
                f"{steps:,} steps make under {_FEW_ROUNDS} rounds, and one node alone may then train faster. "
                "A larger --batch-size lets nodes sync after fewer steps."
            )

    def leave(self) -> None:
        """Called where this node stops before the end. If the others can go on, it hands in what it has not sent."""
        turns, rules = self.turns, self._rules
        others_go_on = self._has_rows and rules.alone.pause and len(self._roster) > rules.min_nodes
        last_turn = turns.turn + len(turns.rotation.cycle) - 1 if others_go_on else turns.next_to_send - 1
        coming = range(turns.next_to_send, last_turn + 1)
        # A fragment's second message would depend on the answer to its first.
        skipped = [turn for turn in coming if turns.rotation.turn_before(turn) >= turns.turn]
        self._link.post(p.Leaving(last_turn, turns.steps, skipped))
        self._has_left = True
        for turn in coming:
            if turn not in skipped:
                self._link.send(turn, turns.compose(turn, Status()).to_bytes())

    def finish(self) -> Iterator[Event]:
        """After the end, a node stays until the coordinator has the model, for those whose machines are off."""
        while self._node.broadcast_object(self._link.wants_weights):
            if isinstance(event := self.turns.receive(self._link), p.WantFragment):
                self._reporter.note(f"Uploading part {event.index + 1} of the model to the coordinator. Ctrl-C leaves.")
                self._upload_fragment(event.index)
            yield Wait(None, may_leave=True)

    def close(self) -> None:
        if not self._has_left:
            self._link.post(p.Leaving(-1))
        self._link.close()

    @property
    def is_mended(self) -> bool:
        return self._rules.is_mended

    @property
    def rate_factor(self) -> float:
        return self._rules.rate_factor

    @property
    def can_save(self) -> bool:
        """While it catches up, a node's weights belong to no one step."""
        return self._catching_up is None

    @contextmanager
    def showing_result(self) -> Iterator[None]:
        with self._stopwatch.paused(), self.turns.state.showing_shared(in_place=True):
            yield

    def state(self) -> dict[str, Tensor]:
        return self.turns.state_dict(in_place=True)

    def checkpoint_notes(self) -> dict[str, Any]:
        if not self._known_nodes:
            return {}
        membership = {"node": self.turns.index, "known": sorted(self._known_nodes)}
        membership |= {"roster": [seat.node for seat in self._roster], "revocations": self._link.revocations}
        return {"membership": membership}

    def sum(self, *values: float) -> list[float]:
        return self._node.sum(*values)

    def skipped(self) -> tuple[int, int]:
        """Each node skips steps by itself, so this is as of the last turn. The run is stuck only if every node is."""
        statuses = self._statuses.values()
        return sum(each.skipped for each in statuses), min((each.skipped_in_a_row for each in statuses), default=0)

    @property
    def bytes_sent(self) -> int:
        return self._link.bytes_sent

    def seconds_waited(self) -> float:
        return self._node.hosts.meter.seconds_waited() + self._link.seconds_waited

    def publish(self, record: dict[str, Any]) -> None:
        self._reports.publish(record)
        self._reports.tell_coordinator(self.turns.steps)

    def report_data_place(self, step: int, serialize: Callable[[], bytes]) -> None:
        if self.stage and step >= self._next_data_place:
            self._link.post(p.DataPlace(step, serialize()))
            self._next_data_place = step + self.turns.schedule.sync_every

    def metrics(self) -> dict[str, Any]:
        metrics = self._reports.metrics(self._roster, self._others, self._statuses, self._rules.batch_size)
        return metrics | {"sync_every": self.turns.schedule.sync_every}
