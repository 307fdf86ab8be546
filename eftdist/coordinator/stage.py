"""What the coordinator decides in one stage: where a node stands, and how each turn ends. It uses no socket.

A turn takes four calls: `average`, `decide`, `history.flush` and `advance`. The first and the third are slow, and touch
nothing but the disk, so a worker thread may make them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from eftdist import health
from eftdist.coordinator import thinning
from eftdist.coordinator.history import StageHistory, mapped
from eftdist.coordinator.notes import Notes
from eftdist.coordinator.pacing import Pacer
from eftdist.coordinator.records import Part, Snapshot, Turn
from eftdist.coordinator.relay import MOST_NODES_FORWARDED, write_mean
from eftdist.coordinator.roll import Member, Progress, Roll, State
from eftdist.rounds.arithmetic import outer_lr_for
from eftdist.rounds.budget import BudgetState, Ending, Moment
from eftdist.rounds.messages import Decision, turn_hash
from eftdist.rounds.net import protocol as p
from eftdist.rounds.schedule import Schedule
from eftdist.rounds.screening import Screen, Screened, Size

_STEPS_A_JUDGEMENT = 8


@dataclass
class Upload:
    """A node's message for a turn that is not decided yet."""

    name: str
    path: Path
    member: str  # whose node sent it
    size: int  # as the node gives it
    received: int = 0  # bytes
    done_at: float | None = None
    steps: int = 0  # since the node's last message, if it goes at its own pace


class Average(NamedTuple):
    screened: Screened
    parts: list[Part]
    weights: list[float]  # one for each part
    sizes: list[Size]  # for screening to remember


def _stored_progress(history: StageHistory) -> Progress | None:
    base, last = history.record.base, history.last and history.last.decision
    schedule, roster, others = (
        (last.schedule, last.roster, last.others) if last else (base.schedule, base.roster, base.others)
    )
    if not schedule:
        return None
    gone = {node: "lost" if how in ("joining", "waiting", "standing by") else how for node, how in others.items()}
    return Progress(history.head, history.step, schedule, roster, gone | {seat.node: "lost" for seat in roster})


class Stage:
    def __init__(self, history: StageHistory, log: Callable[[str], None]) -> None:
        self.history, self.name, self._log = history, history.record.name, log
        self.notes, self.pacer = Notes(history), Pacer()
        progress = _stored_progress(history)
        self.roll = Roll(history.record.terms, self.run.steps, self.run.batch_size, progress, log)
        self.roll.tokens_at = self.notes.tokens_at
        self.roll.data_place = lambda: history.data_place
        self._clock = history.record.budget.clock() if history.record.budget else None
        self._judge()

    @property
    def run(self) -> p.Run:
        return self.history.record.run

    def complete(self, run: p.Run) -> None:
        """The owner may have no copy of the data, so the first node of a stage says what follows from that.
        And a node may share files that the coordinator lacks, at any time."""
        if run.shared_files and not self.run.shared_files:
            self.run.shared_files = run.shared_files
            self.history.save_record()
        if run.mends_itself and not self.run.mends_itself:
            self.run.mends_itself = True
            self.history.save_record()
        if self.run.is_draft:
            self.run.must_match = run.must_match | self.run.must_match
            self.run.decay_from, self.run.tokens_a_target = run.decay_from, run.tokens_a_target
            self.run.is_draft = False
            self.history.save_record()

    def has_longer_history(self, hello: p.Hello) -> bool:
        """If so, call `history.restart_at` before `enrol`."""
        position = hello.position
        return bool(position and position.turn != self.history.head and self.roll.is_ahead(position))

    def enrol(self, member: Member, now: float, replaced_step: int | None = None) -> None:
        """`replaced_step` is how far the coordinator's own history had come, if this node's has just replaced it."""
        roll, position, order = self.roll, member.hello.position, p.CatchUp()
        if position and roll.is_ahead(position):
            if replaced_step is not None:
                news = (
                    f"node {member.node} has a longer history, to step {position.step:,}, and the run goes on from that"
                )
                order = p.CatchUp(news, keeps_weights=False, other_history=True)
                self._log(
                    f"The coordinator had step {replaced_step:,}, but {news}. `fetch --step` still gets the other."
                )
                self.notes.tell(f"{news.capitalize()}, in place of the coordinator's step {replaced_step:,}.")
            if position.turn or self._starts_alike(member.hello):
                roll.go_on_from(position, order)
                self._take_budget(position.schedule.ending)
            order = p.CatchUp()
        if position and self.history.is_elsewhere(position):
            why = f"step {position.step:,} of this node is of another history than the run's, which is longer"
            order = p.CatchUp(why, keeps_weights=False, other_history=True)
            self._log(f"Node {member.node} comes from another history, and keeps a copy of that.")
        elif position and not position.turn and not self._starts_alike(member.hello):
            order = p.CatchUp(keeps_weights=False)
        roll.enrol(member, self.history.oldest, now, order)

    def _take_budget(self, ending: Ending | None) -> None:
        """Goes on with the time that a node says is left, unless this coordinator's own clock is running."""
        record = self.history.record
        if self.run.budget and ending and not (record.budget and record.budget.as_of):
            as_of = None if ending.seconds_left is None else Moment.now()
            record.budget = BudgetState(self.run.budget, ending, as_of)
            self._clock = record.budget.clock()
            self.notes.save()

    def start_clock(self) -> None:
        """A budget counts from the moment that the stage first trains."""
        state = self.history.record.budget
        if state and not state.as_of:
            state.follow(state.ending._replace(seconds_left=state.budget.seconds))
            self._clock = state.clock()
            self.notes.save()

    def _starts_alike(self, hello: p.Hello) -> bool:
        """A node's first weights are rounded to its precision, or are whatever its own script has made."""
        return (hello.run.precision, hello.run.weights_id) == (self.run.precision, self.run.weights_id)

    def average(self, uploads: dict[int, Upload]) -> Average:
        """Screens the open turn's messages, and puts what goes down to the nodes on the disk."""
        history, geometry = self.history, self.history.geometry
        assert self.roll.progress
        rotation = geometry.rotation
        index, before = rotation.fragment(history.head), history.turns.get(rotation.turn_before(history.head))
        screen = Screen(rotation, geometry.width, {index: before.sizes} if before else {}, self.run.own_pace)
        payloads = {node: mapped(each.path) if each.received else each.size for node, each in uploads.items()}
        longest_round = max(stretch.sync_every for stretch in self.roll.progress.schedule.stretches)
        steps_a_cycle = longest_round * len(rotation.cycle) / len(geometry.fragments)
        most_tokens = 2 * steps_a_cycle * self.run.batch_size * self.run.seq_len
        repeats = list(uploads) if self.roll.progress.schedule.only_repeats(history.head, self.roll.final_step) else []
        if self.run.own_pace:
            most_tokens, repeats = math.inf, [node for node, upload in uploads.items() if not upload.steps]
        screened = screen.check(history.head, payloads, history.checksum_at(index, history.head), most_tokens, repeats)
        weights, ledger = screened.weights(), history.ledger
        if len(weights) > MOST_NODES_FORWARDED:
            drafts, messages = [ledger.new_draft(), ledger.new_draft()], screened.accepted.values()
            write_mean(
                [x.signs.numpy() for x in messages], weights, geometry, index, history.shared.residual(index), drafts
            )
            return Average(
                screened, [Part(blob, blob) for blob in ledger.put(*drafts)], [1.0, 1.0], screen.sizes(index)
            )
        counted = [uploads[node] for node in screened.accepted if weights]
        for upload in counted:
            upload.path = ledger.blob(*ledger.put(upload.path))
        return Average(screened, [Part(each.name, each.path.name) for each in counted], weights, screen.sizes(index))

    def decide(self, uploads: dict[int, Upload], average: Average) -> tuple[Turn, list[Member]]:
        """Returns the open turn, and the nodes that get rows with it."""
        roll, history, screened = self.roll, self.history, average.screened
        roll.judge(screened.rejected, screened.statuses, someone_counted=bool(screened.accepted))
        roster, others, admitted = roll.next_roster()
        assert roll.progress
        step, before = roll.step_after(history.head), roll.progress.schedule
        schedule = self._on_time(self._next_schedule())
        if self.run.own_pace:
            step = min(self.run.steps, history.step + sum(upload.steps for upload in uploads.values()))
            if step == self.run.steps and schedule.closing_turn is None:
                schedule = replace(schedule, closing_turn=history.head + 1)
        lr, beta = self.run.outer_lr or outer_lr_for(screened.weights()), self.run.outer_beta
        if schedule.takes_plain_mean(history.head, roll.final_step):
            lr, beta = 1.0, 0.0
        decision = Decision(
            history.head,
            list(screened.accepted) if average.parts else [],
            screened.rejected,
            screened.statuses,
            average.weights,
            lr,
            beta,
            schedule,
            roster,
            others,
            slowest=max(uploads, key=lambda node: uploads[node].done_at or 0),
            last_steps=roll.last_steps(roster),
            step=step,
        )
        decision = replace(decision, hash=turn_hash(history.hash, decision, [part.blob for part in average.parts]))
        by_member = dict(history.by_member)
        repeats_tokens = before.only_repeats(history.head, roll.final_step)
        for node, message in (
            () if repeats_tokens else screened.accepted.items()
        ):  # each token reaches the model once in every fragment
            tokens = message.tokens * self.run.tokens_a_target / len(history.geometry.fragments)
            by_member[uploads[node].member] = by_member.get(uploads[node].member, 0.0) + tokens
        return Turn(decision, average.parts, screened.checksum, step, by_member, average.sizes), admitted

    def advance(self, turn: Turn, admitted: list[Member], now: float) -> None:
        assert turn.decision.schedule
        self.history.advance(turn)
        self.roll.advance(turn.decision.roster, turn.decision.schedule, admitted, now, turn.step)
        ending, budget = turn.decision.schedule.ending, self.history.record.budget
        if ending and budget:
            budget.follow(ending)
            if (self.run.decay_from or 0) > turn.step:  # the decay has yet to begin
                self.run.decay_from = max(turn.step, ending.step - ending.decay_steps)
        self.notes.note_turn(turn)
        if turn.step >= self._judged_step + _STEPS_A_JUDGEMENT or self.roll.is_finished:
            self._judge()

    def _why_it_gave_up(self) -> str | None:
        last = self.history.last
        in_a_row = min((x.skipped_in_a_row for x in last.decision.statuses.values()), default=0) if last else 0
        if in_a_row >= health.DIVERGED_AFTER:
            return f"the last {in_a_row} steps had a gradient that was not finite"
        if self.notes.validations and self.notes.validations[-1].value >= p.NOT_FINITE:
            return "the validation loss was not finite"
        return None

    def facts(self) -> health.Facts:
        """Returns what the losses say. `status.py` adds why the run may stand still."""
        progress = self.roll.progress
        return health.Facts(
            step=self.history.step,
            losses=self.notes.losses,
            validations=self.notes.validations,
            start_loss=self.history.record.start_loss,
            warmup_end=self.run.warmup_end,
            round_steps=progress.schedule.sync_every if progress else 1,
            is_project=True,
            is_finished=self.roll.is_finished,
            gave_up=self._why_it_gave_up(),
        )

    def _judge(self) -> None:
        self.verdict, self._judged_step = health.assess(self.facts()), self.history.step

    @property
    def needs_mending(self) -> bool:
        return self.run.mends_itself and self.verdict.should_go_back and not self.history.record.stopped_because

    def good_steps(self) -> list[int]:
        """Returns the last step that validated well, and the last before any present trouble."""
        steps = (health.last_good_validation(self.notes.validations), self.verdict.since_step)
        return [step for step in steps if step is not None]

    def note_validation(self, validated: p.Validated) -> None:
        self.notes.note_validation(validated)
        self._judge()

    def _on_time(self, schedule: Schedule) -> Schedule:
        if not (self._clock and schedule.ending):
            return schedule
        turn = self.history.head  # no node can have passed the next round's turn of this fragment
        step, first_free = schedule.step_of(turn), schedule.step_of(turn + schedule.fragments + 1)
        return replace(schedule, ending=self._clock.ending(schedule.ending, step, first_free, Moment.now()))

    def _next_schedule(self) -> Schedule:
        progress = self.roll.progress
        assert progress
        reports = [member.report for member in self.roll.in_state(State.TRAINING)]
        if not self.run.follows_link or not reports:
            return progress.schedule
        seconds = max(each.step_seconds for each in reports), max(each.turn_seconds for each in reports)
        return self.pacer.schedule_from(progress.turn, progress.schedule, self.roll.final_step, *seconds)

    def due_snapshot(self) -> Snapshot | None:
        """Returns the snapshot of the weights as they are now, if they must be kept before the next turn."""
        history, roll, decay_from = self.history, self.roll, self.run.decay_from
        if not roll.progress or history.shared.missing():
            return None
        if roll.is_finished:
            kind = "end"
        elif decay_from and history.step <= decay_from < roll.step_after(history.head):
            kind = "before the decay"
        else:
            return None
        if any((each.kind, each.turn) == (kind, history.head) for each in history.snapshots):
            return None
        return self.snapshot(kind)

    def due_background_snapshot(self) -> Snapshot | None:
        """Returns the snapshot of the weights as they are now, if one is due that the next turn need not wait for."""
        history = self.history
        if not self.roll.progress or history.shared.missing():
            return None
        steps = [each.step for each in history.snapshots if each.kind not in ("recent", "replaced")]
        if thinning.is_due(history.step, max(steps, default=None)):
            return self.snapshot("periodic")
        return self.snapshot("recent") if history.needs_recent_snapshot() else None

    def snapshot(self, kind: str) -> Snapshot:
        return self.history.describe_snapshot(kind, self.notes.tokens_at(self.history.step))
