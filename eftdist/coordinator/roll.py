"""The coordinator's decisions about who trains. It does no I/O and is given the time, so it can be tested alone."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import StrEnum

from eftdist.parallel.split import AUTO
from eftdist.rounds.messages import Seat, Status
from eftdist.rounds.net import protocol as p
from eftdist.rounds.schedule import Schedule
from eftdist.rounds.screening import WEIGHTS_DIFFER
from eftdist.rounds.shares import follow_speeds, holds_back
from eftdist.units import counted

RECONNECT_SECONDS = 2.0  # that a node keeps its rows after its connection has closed
STUCK_SECONDS = 1800.0  # for a node that is alive but sends no message
MOST_FAILURES, FAILURE_ROUNDS = 3, 20  # a node is dropped if its messages are rejected this often in this many rounds


class State(StrEnum):
    JOINING = "joining"  # it is downloading the shared weights, or replaying turns
    WAITING = "waiting"  # it is up to date, and too few nodes are here
    TRAINING = "training"
    LEAVING = "leaving"  # it has no more rows, and is handing in its last messages


@dataclass(eq=False)
class Member:
    node: int
    name: str  # of the person whose invite it has
    hello: p.Hello
    tell: Callable[[p.TakeRows | p.CatchUp | p.Refused], None]
    heard_at: float
    state: State = State.JOINING
    needs: int | None = None  # the next turn that it must apply; None until it has all of the shared weights
    last_turn: int = 0  # that it sends a message for, if it is leaving
    skipped_turns: Collection[int] = ()  # before that one, for which it sends none
    closed_at: float | None = None  # when its connection closed
    speed: float = 0.0  # rows a second in its last steps, with the update
    report: p.Report = field(default_factory=p.Report)


@dataclass
class Progress:
    """How far the run has come. It never goes back."""

    turn: int  # the next to be decided
    step: int  # the last whose work is in the shared weights
    schedule: Schedule
    roster: list[Seat] = field(default_factory=list)  # as the nodes were last told
    others: dict[int, str] = field(default_factory=dict)  # how each former member went


def name_nodes(nodes: list[int]) -> str:
    return f"node{'s' * (len(nodes) > 1)} {', '.join(map(str, sorted(nodes)))}"


class Roll:
    def __init__(
        self, terms: p.Terms, steps: int, batch_size: int, progress: Progress | None, log: Callable[[str], None]
    ) -> None:
        """`progress` is None until a node has said where the run stands."""
        self.terms, self.progress, self._steps, self._log = terms, progress, steps, log
        self._batch_size = batch_size
        self.members: dict[int, Member] = {}
        self.is_running = False
        self.tokens_at: Callable[[int], int] = lambda step: 0  # that the run has trained on after a step
        self.data_place: Callable[[], bytes | None] = lambda: None
        self._left_after: dict[int, int] = {}  # by node, the last step that it took and handed in
        # After a restart, the nodes that were training get `terms.timeout` to come back.
        self._expected = {seat.node for seat in progress.roster} if progress else set()
        self._is_first_start = progress is None
        self._may_be_ahead: set[int] = set()  # nodes that must come before the run may go on from a checkpoint
        self._enough_since: float | None = None
        self._progress_at = 0.0
        self._failures: dict[int, list[int]] = defaultdict(list)  # by node, the turns in which it was rejected
        # By session. A dropped node's connection may close before it has heard why, and then the node calls again.
        self._dismissals: dict[str, p.Refused] = {}

    def in_state(self, *states: State) -> list[Member]:
        return [member for _, member in sorted(self.members.items()) if member.state in states]

    @property
    def final_step(self) -> int:
        return self.progress.schedule.final_step(self._steps) if self.progress else self._steps

    @property
    def is_finished(self) -> bool:
        return bool(self.progress and self.progress.turn >= self.progress.schedule.total_turns(self.final_step))

    def free_number(self, parent_step: int) -> int:
        """A newcomer must not pass for a node that may hold later steps. But a branch that is still at its parent's
        step waits only for enough nodes, and any will do."""
        is_new_branch = self.progress and self.progress.step == parent_step > 0
        taken = {*self.members, *(() if is_new_branch else self._may_be_ahead)}
        if self.progress:
            taken |= {*self.progress.others, *(seat.node for seat in self.progress.roster)}
        return max(taken, default=-1) + 1

    def refusal(self, hello: p.Hello, name: str) -> p.Refused | None:
        if hello.session in self._dismissals:
            return self._dismissals[hello.session]
        before = self.members.get(-1 if hello.node is None else hello.node)
        before = before if before and before.name == name else None
        if before and before.hello.session != hello.session and before.closed_at is None:
            # The other process may have died without a word, in which case it is dropped soon.
            why = f"node {hello.node}'s place, which another process has. Give each node its own --node-rank"
            return p.Refused(why, may_pass=True)
        ranks = hello.ranks + sum(member.hello.ranks for member in self.members.values() if member is not before)
        if ranks > self._batch_size:
            return p.Refused(f"with this node, {ranks} ranks would share a batch of {self._batch_size} rows")
        return None

    def is_ahead(self, position: p.TurnPosition | None) -> bool:
        """Whether a node holds later weights than the coordinator does, as after its folder was lost."""
        if not position or not self.progress:
            return position is not None
        if self._is_first_start and position.turn == self.progress.turn == 0:  # rounds must suit the slowest link
            return position.schedule.sync_every > self.progress.schedule.sync_every
        return position.turn > self.progress.turn and position.step >= self.progress.step

    def go_on_from(self, position: p.TurnPosition, order: p.CatchUp) -> None:
        """Takes a node's position as the run's. The nodes that were here before it must then catch up with it."""
        others = self.progress.others if self.progress else {}
        turn_changed = not self.progress or self.progress.turn != position.turn
        self.progress = Progress(position.turn, position.step, position.schedule, [], others)
        self.is_running, self._is_first_start = False, True
        for member in self.members.values() if turn_changed else ():
            self._send_to_catch_up(member, order)

    def enrol(self, member: Member, oldest_turn: int, now: float, order: p.CatchUp) -> None:
        """`oldest_turn` is the first that the coordinator can still replay. `order` is what the node is told if it
        must catch up."""
        before, hello = self.members.get(member.node), member.hello
        self.members[member.node] = member
        if not before or before.hello.session != hello.session:
            self._log(f"Node {member.node} has come, with the invite `{member.name}`.")
        self._note_who_may_be_ahead(hello)
        if hello.position and order.keeps_weights and self._keeps_its_place(member, hello.position, oldest_turn):
            member.state, member.needs = State.WAITING, hello.position.turn
            if self.is_running:
                self._start(member, step=None)
            else:
                self._expect_those_that_paused_with(member, hello.position.step)
        else:
            self._send_to_catch_up(member, order)
        self.tick(now)

    def _expect_those_that_paused_with(self, member: Member, step: int) -> None:
        """Nodes that paused together hold work that the run lacks. Whoever came second would have to give that up."""
        together = {node for node, last_step in self._left_after.items() if last_step == step > 0}
        if member.node in together:
            self._expected |= together

    def _note_who_may_be_ahead(self, hello: p.Hello) -> None:
        """A checkpoint cannot know what happened after it was saved. So where the run is rebuilt from one, every node
        that it has known must come first. A node that was training a moment ago knows that no other is far ahead."""
        if not self._is_first_start:
            return
        self._may_be_ahead |= set(hello.known_nodes)
        self._may_be_ahead -= {*self.members, *(self.progress.others if self.progress else ())}
        hellos = [member.hello for member in self.members.values()]
        if any(each.is_training or each.accepts_gaps for each in hellos):
            self._expected |= self._may_be_ahead
            self._may_be_ahead = set()

    def _keeps_its_place(self, member: Member, position: p.TurnPosition, oldest_turn: int) -> bool:
        """Whether a node can go on with its own weights, as if nothing had happened."""
        progress = self.progress
        assert progress
        if not self.is_running:  # the run may stand where this node paused, but for a turn that was under way
            last_begun = max(position.turn, progress.schedule.turns_begun(position.step))
            if position.turn == progress.turn or oldest_turn <= position.turn < progress.turn <= last_begun:
                return True
        seat = next((seat for seat in progress.roster if seat.node == member.node), None)
        if not seat or not max(seat.since, oldest_turn) <= position.turn <= progress.turn:
            return False
        # Repeating the steps since a checkpoint gives an undisturbed run's bits, but the others must wait for it. They
        # would wait anyway where the run needs every one of its nodes.
        needs_every_node = self.terms.min_nodes >= max(2, len(progress.roster))
        is_close = progress.turn - position.turn <= progress.schedule.fragments
        return member.hello.is_training or is_close or needs_every_node

    def _send_to_catch_up(self, member: Member, order: p.CatchUp) -> None:
        member.state, member.needs = State.JOINING, None
        member.tell(order)

    def _stand_by(self, members: list[Member]) -> None:
        for member in members:
            self._log(f"Node {member.node} stands by, since the others are faster without it.")
            self._send_to_catch_up(member, p.CatchUp())

    def _start(self, member: Member, step: int | None) -> None:
        progress = self.progress
        assert progress and member.needs is not None
        member.state, turn = State.TRAINING, member.needs if step is None else progress.turn
        tokens = self.tokens_at(step or 0)
        place = None if step is None else self.data_place()
        member.tell(p.TakeRows(turn, step, tokens, progress.turn, progress.schedule, progress.roster, place))

    def note_progress(self, now: float) -> None:
        self._progress_at = now

    def leave(self, member: Member, last_turn: int, step: int = 0, skipped_turns: Collection[int] = ()) -> None:
        """`step` is the last that the node has taken."""
        self._left_after[member.node] = step
        member.state, member.last_turn, member.needs = State.LEAVING, last_turn, None
        member.skipped_turns = skipped_turns
        self._stop_if_too_few()  # at once: a further turn would take the run past the checkpoints of those who paused

    def disconnected(self, member: Member, now: float) -> None:
        member.closed_at = now
        if member.state != State.TRAINING:
            self.drop(member, "left" if member.state == State.LEAVING else "lost")

    def forget(self, member: Member, how: str) -> None:
        del self.members[member.node]
        if self.progress:
            self.progress.others[member.node] = how
        self._expected.discard(member.node)

    def drop(self, member: Member, how: str) -> None:
        if self.members.get(member.node) is member:
            self.forget(member, how)
            self._log(f"Node {member.node} left." if how == "left" else f"Node {member.node} was {how}.")
            member.tell(p.Refused("the coordinator, which had taken this node for lost", may_pass=True))

    def tick(self, now: float, late: list[int] | None = None) -> None:
        """`late` is the nodes whose message of the open turn has not come."""
        for member in list(self.members.values()):
            has_closed = member.closed_at is not None and now - member.closed_at > RECONNECT_SECONDS
            is_stuck = self.is_running and member.node in (late or ()) and now - self._progress_at > STUCK_SECONDS
            if has_closed or is_stuck or now - member.heard_at > self.terms.timeout:
                self.drop(member, "lost")
        self._stop_if_too_few()
        if not self.is_running:
            self._form(now)

    def _stop_if_too_few(self) -> None:
        if self.is_running and len(self.in_state(State.TRAINING)) < self.terms.min_nodes:
            self.is_running = False
            for member in self.in_state(State.TRAINING):
                member.state = State.WAITING

    def _caught_up(self) -> list[Member]:
        head = self.progress.turn if self.progress else None
        return [member for member in self.in_state(State.JOINING) if member.needs is not None and member.needs == head]

    def _form(self, now: float) -> None:
        ready = [member for member in (*self.in_state(State.WAITING), *self._caught_up()) if member.closed_at is None]
        has_enough = len(ready) >= (1 if self.is_finished else self.terms.min_nodes)
        has_enough = has_enough and (self.is_finished or not self._may_be_ahead)  # nobody is ahead of the end
        self._enough_since = (now if self._enough_since is None else self._enough_since) if has_enough else None
        if self._enough_since is None or not self.progress:
            return
        all_came = len(ready) >= self.terms.nodes or not self._is_first_start
        all_came = all_came and self._expected <= {member.node for member in ready}
        if not (all_came or self.is_finished or now - self._enough_since >= self.terms.timeout):
            return
        if not self.is_finished:
            self.is_running, self._progress_at = True, now
            ready = self._without_the_slow(ready)
            self._stand_by([member for member in self.in_state(State.WAITING) if member not in ready])
            self.progress.roster = self._seats(ready, self.progress.turn)
            names = name_nodes([member.node for member in ready])
            self._log(f"The run goes on from step {self.progress.step:,}, on {names}.")
        self._expected, self._is_first_start, self._enough_since = set(), False, None
        for member in ready:
            self._start(member, None if member.state == State.WAITING else self.progress.step)

    def _seats(self, members: list[Member], turn: int) -> list[Seat]:
        """A node that has caught up gets a new seat from `turn` on. One that kept its place keeps its seat."""
        assert self.progress
        before, seats = {seat.node: seat for seat in self.progress.roster}, []
        for member in members:
            old = None if member.state == State.JOINING else before.get(member.node)
            since, speed = (old.since, old.speed) if old else (turn, 0.0)
            seats.append(Seat(member.node, member.hello.ranks, member.hello.share, since, speed))
        return follow_speeds(seats, {each.node: each.speed or each.hello.speed for each in members}, self._batch_size)

    def _without_the_slow(self, members: list[Member]) -> list[Member]:
        """Leaves out the nodes that would make the run slower, unless it needs them or they have a fixed share."""
        kept = sorted(members, key=lambda member: member.hello.speed, reverse=True)
        while len(kept) > self.terms.min_nodes and (hello := kept[-1].hello).share in (None, AUTO):
            if not holds_back(hello.ranks, hello.speed, sum(x.hello.speed for x in kept[:-1]), self._batch_size):
                break
            kept.pop()
        return sorted(kept, key=lambda member: member.node)

    def is_standing_by(self, member: Member) -> bool:
        """Whether a node only follows the run, because it is too slow to help."""
        training = self.in_state(State.TRAINING)
        return member.state == State.JOINING and member not in self._without_the_slow([*training, member])

    def awaited(self) -> list[int]:
        """Returns the nodes whose messages the open turn must have. It is empty while no turn can be decided."""
        if not self.is_running or not self.progress:
            return []
        turn, leaving = self.progress.turn, self.in_state(State.LEAVING)
        handing_in = [member for member in leaving if turn <= member.last_turn and turn not in member.skipped_turns]
        return [member.node for member in (*self.in_state(State.TRAINING), *handing_in)]

    def judge(self, rejected: dict[int, str], statuses: dict[int, Status], someone_counted: bool) -> None:
        """Acts on the open turn's messages. A node resets itself when it sees that its own was rejected."""
        assert self.progress
        for node in statuses.keys() & self.members.keys():
            self.members[node].speed = statuses[node].rows_per_second
        training = self.in_state(State.TRAINING)
        self._stand_by([member for member in training if member not in self._without_the_slow(training)])
        turn, a_round = self.progress.turn, self.progress.schedule.fragments
        for node, why in rejected.items():
            member = self.members.get(node)
            failures = self._failures[node] = [x for x in self._failures[node] if x > turn - FAILURE_ROUNDS * a_round]
            # Messages that were already under way when the node was reset are part of the same failure.
            is_new = not failures or turn - failures[-1] > self.progress.schedule.most_turns_under_way
            if not member or member.state != State.TRAINING or not (is_new or why == WEIGHTS_DIFFER):
                continue
            self._log(f"Node {node}'s message at step {self.progress.step:,} was dropped: {why}.")
            if someone_counted:  # where all fail together, the run is at fault and not the node
                failures.append(turn)
            if len(failures) >= MOST_FAILURES:
                failures.clear()
                dismissal = self._dismissals[member.hello.session] = p.Refused(
                    f"the coordinator dropped this node, node {node}, after its messages were rejected "
                    f"{MOST_FAILURES} times; the last because {why}. Its GPU or memory may be faulty: "
                    "`eftdist doctor` checks them"
                )
                member.tell(dismissal)
                self.drop(member, "dropped for failing again and again")
            elif why == WEIGHTS_DIFFER:
                self._send_to_catch_up(member, p.CatchUp(f"this node's message was dropped: {why}"))

    def next_roster(self) -> tuple[list[Seat], dict[int, str], list[Member]]:
        """Returns who trains once the open turn is decided, the state of the others, and who is new among the first.

        A joiner takes rows only when it has applied every turn before the open one, so nobody waits for its download.
        """
        assert self.progress
        admitted = [member for member in self._caught_up() if not self.is_standing_by(member)]
        seated = sorted([*self.in_state(State.TRAINING), *admitted], key=lambda member: member.node)
        states = {State.JOINING: "joining", State.WAITING: "waiting", State.LEAVING: "left"}
        present = {node: states[member.state] for node, member in self.members.items() if member not in seated}
        present |= {node: "standing by" for node in present if self.is_standing_by(self.members[node])}
        others = {node: how for node, how in self.progress.others.items() if node not in self.members} | present
        return self._seats(seated, self.progress.turn + 1), dict(sorted(others.items())), admitted

    def last_steps(self, roster: list[Seat]) -> dict[int, int]:
        """Returns, for each node that is not in the next roster any more, the last step whose rows it trained on."""
        assert self.progress
        gone = {seat.node for seat in self.progress.roster} - {seat.node for seat in roster}
        return {node: max(self.progress.step, self._left_after.get(node, 0)) for node in sorted(gone)}

    def step_after(self, turn: int) -> int:
        """Returns the last step whose work is in the shared weights once `turn` has been applied."""
        assert self.progress
        return max(self.progress.step, min(self.final_step, self.progress.schedule.step_of(turn)))

    def advance(
        self, roster: list[Seat], schedule: Schedule, admitted: list[Member], now: float, step: int = 0
    ) -> None:
        """Moves on, once the open turn's decision is on the disk. Nodes at their own pace have reached `step`."""
        progress = self.progress
        assert progress
        progress.step, progress.turn = max(step, self.step_after(progress.turn)), progress.turn + 1
        progress.roster, progress.schedule, self._progress_at = roster, schedule, now
        for member in admitted:
            self._start(member, self.step_after(progress.turn))
        if self.is_finished:
            self.is_running = False
            self._log("The run has finished.")

    def waiting_for(self) -> str | None:
        """Says why the run stands still, in words that follow "waiting for"."""
        if self.is_running or self.is_finished:
            return None
        if not self.progress:
            return "a node that has the run's weights: the coordinator has none"
        if self._may_be_ahead:
            return (
                f"{name_nodes(list(self._may_be_ahead))}, which may have a newer checkpoint than step "
                f"{self.progress.step:,}. Start each such node, or pass --reset-lost-shards to continue without"
            )
        here = len(self.in_state(State.WAITING)) + len(self._caught_up())
        if joining := [member.node for member in self.in_state(State.JOINING) if member not in self._caught_up()]:
            return f"{name_nodes(joining)} to catch up"
        if here < self.terms.min_nodes:
            return f"more nodes: the run needs {self.terms.min_nodes}, and has {counted(here, 'node')}"
        return f"the other nodes, for up to {self.terms.timeout:.0f} s"
