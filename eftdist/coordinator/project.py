"""What a coordinator keeps: its members, and its stages, of which the newest is the one that trains."""

import hmac
import secrets
import shutil
import time
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from eftdist import health
from eftdist.coordinator import format_3, format_4
from eftdist.coordinator.geometry import Geometry
from eftdist.coordinator.history import StageHistory
from eftdist.coordinator.ledger import Ledger
from eftdist.coordinator.lineage import Lineage
from eftdist.coordinator.records import Base, Person, Snapshot, StageRecord
from eftdist.coordinator.roll import State
from eftdist.coordinator.stage import Stage
from eftdist.errors import BadInput
from eftdist.rounds.budget import BudgetState
from eftdist.rounds.costs import coordinator_bytes
from eftdist.rounds.net import protocol as p
from eftdist.rounds.net.tls import label
from eftdist.rounds.schedule import CLOSING_ROUNDS, Schedule, Stretch
from eftdist.units import show_bytes

OWNER, EVERYONE = "owner", "invite"  # the members whose invites are files of those names in the folder
_USUAL_TERMS = p.Terms(nodes=1, min_nodes=1, timeout=60.0)
_LONGEST_NAME = 40
MOST_ATTEMPTS = 3  # at mending, in a row


def new_secret() -> bytes:
    return secrets.token_hex(32).encode()


class Project:
    def __init__(self, folder: Path, secret: bytes | None, log: Callable[[str], None]) -> None:
        """`secret` is that of the folder's own invite. With None it stays as it was, or is a new one."""
        self.ledger, self._log = Ledger(folder), log
        format_3.migrate(self.ledger)
        format_4.migrate(self.ledger)
        self.ledger.sweep()
        self._earlier_revocations: set[str] = set()
        self.people = {person.name: person for person in self.ledger.read("members", Person)}
        if OWNER not in self.people:
            self._save(Person(OWNER, new_secret(), "owner"))
        if EVERYONE not in self.people or secret not in (None, self.people[EVERYONE].secret):
            self._save(Person(EVERYONE, new_secret() if secret is None else secret, "member"))
        # A project's name begins with this, so that an empty folder with the old invite in it takes the old nodes.
        self._label = label(self.people[EVERYONE].secret)
        self.records = {each.name.number: each for each in self.ledger.read("stages", StageRecord)}
        self.lineage = Lineage(self.ledger, self.records)
        self.stage = Stage(StageHistory(self.ledger, self.records[max(self.records)]), log) if self.records else None

    def _save(self, person: Person) -> None:
        self.ledger.write("members", (person.name,), person)
        self.people[person.name] = person

    def _find(self, name: str) -> Person | None:
        wanted = unicodedata.normalize("NFKC", name).strip().casefold()
        return next(
            (x for x in self.people.values() if unicodedata.normalize("NFKC", x.name).casefold() == wanted), None
        )

    def invite(self, name: str, watch_only: bool) -> Person:
        name = unicodedata.normalize("NFC", name).strip()
        if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
            raise BadInput(f"a member's name has from 1 to {_LONGEST_NAME} printable characters")
        if (before := self._find(name)) and before.name in (OWNER, EVERYONE):
            raise BadInput(f"`{before.name}` is the name of one of the coordinator's own invites. Choose another.")
        if before and not before.is_revoked:
            raise BadInput(f"{before.name} has an invite already. To replace that invite, run `eftdist revoke` first.")
        person = Person(name, new_secret(), "watcher" if watch_only else "member")
        if before:
            person = replace(person, name=before.name, is_anonymous=before.is_anonymous)
        self._save(person)
        self._log(f"{person.name} has been invited.")
        return person

    def revoke(self, name: str) -> Person:
        if not (person := self._find(name)):
            raise BadInput(f"no member has that name. The members are {', '.join(self.people)}.")
        if person.role == "owner":
            raise BadInput("the owner cannot be revoked")
        self._save(replace(person, is_revoked=True))
        self._log(f"The invite of {person.name} has been revoked.")
        return person

    def _revocation(self, person: Person) -> str:
        return hmac.new(self.people[OWNER].secret, person.secret, "sha256").hexdigest()[:32]

    def revocations(self) -> list[str]:
        """Nodes keep these, so that a backup from before a revocation does not undo it for long."""
        return sorted(
            {*self._earlier_revocations, *(self._revocation(x) for x in self.people.values() if x.is_revoked)}
        )

    def repeat_revocations(self, hello: p.Hello) -> list[str]:
        """Revokes again the invites that a node knows to be revoked, and returns their members' names."""
        self._earlier_revocations |= set(hello.revocations)  # a member who was invited again has another secret now
        names = [x.name for x in self.people.values() if not x.is_revoked and self._revocation(x) in hello.revocations]
        for name in names:
            self.revoke(name)
        return names

    def note_wish(self, name: str, hello: p.Hello) -> None:
        if hello.is_anonymous not in (None, self.people[name].is_anonymous):
            self._save(replace(self.people[name], is_anonymous=bool(hello.is_anonymous)))

    def consider(self, hello: p.Hello) -> p.Refused | None:
        """Compares a node's run with the project's. It may make the node's own the stage that trains."""
        stage, theirs = self.stage, hello.stage
        if not stage:
            is_ours = not theirs or theirs.project == p.UNNAMED or theirs.project.startswith(self._label)
            return self._take(hello) if is_ours else _OTHER_PROJECT
        if theirs and theirs.project != stage.name.project:
            return _OTHER_PROJECT
        if theirs and theirs.number > stage.name.number and hello.position:
            self._log(f"A node has stage {theirs.number}, which this folder lacks. The project goes on from there.")
            self._keep_weights("replaced")
            return self._take(hello)
        if theirs != stage.name and (theirs or stage.name.number > 1):
            return p.Refused(f"the project has moved on to stage {stage.name.number}", is_stage_over=True)
        if hello.run.own_pace != stage.run.own_pace:
            way = "the owner's own training script" if stage.run.own_pace else "`eftdist join`"
            return p.Refused(f"this project is of another kind. Take part in it with {way}.")
        if stage.run.own_pace and stage.history.shared.missing() and not stage.history.last and not stage.roll.members:
            return self._take(hello)  # the first node left before it had sent its weights
        if stage.history.record.stopped_because:
            return p.Refused(stage.history.record.stopped_because, is_stage_over=True)
        if stage.run.matches(hello.run.must_match):
            stage.complete(hello.run)
            return None
        has_begun = bool(stage.history.last) or stage.name.number > 1
        if not has_begun and not stage.roll.members:
            return self._take(hello)
        if not has_begun and hello.run.first_step > stage.run.first_step > 0:
            for member in stage.roll.members.values():
                member.tell(_differs(hello.run, member.hello.run))
            return self._take(hello)
        return _differs(stage.run, hello.run)

    def _take(self, hello: p.Hello) -> p.Refused | None:
        geometry, free = Geometry(hello.run), shutil.disk_usage(self.ledger.folder).free
        if free < (needed := coordinator_bytes(geometry.parameters, geometry.has_momentum)):
            return p.Refused(
                f"the coordinator's disk has {show_bytes(free)} free, and this run needs {show_bytes(needed)} there"
            )
        first = secrets.token_hex(8)
        name = hello.stage or p.StageName(f"{self._label}-{first}", 1, first)
        with self.ledger.transaction():  # a stage that it replaces never had a turn
            for table in ("snapshots", "losses"):
                self.ledger.delete(table, "stage = ?", name.number)
        shutil.rmtree(self.ledger.folder / "shared", ignore_errors=True)
        self._begin(StageRecord(name, hello.run, hello.terms or _USUAL_TERMS, Base(hash=name.id)))
        self._log("The run has been set up.")
        return None

    def _begin(self, record: StageRecord, start: Snapshot | None = None) -> None:
        number = record.name.number
        with self.ledger.transaction():
            self.ledger.write("stages", (number,), record, record.blobs)
            if start:
                self.ledger.write("snapshots", (number, 0, "start"), start, start.blobs)
                self.ledger.delete("turns", "stage < ?", number)
                self.ledger.delete("hashes", "stage < ?", number)
        self.records[number], self.stage = record, Stage(StageHistory(self.ledger, record), self._log)

    def _keep_weights(self, kind: str) -> Snapshot | None:
        """Returns a snapshot of the newest weights, unless the coordinator lacks some."""
        assert self.stage
        history = self.stage.history
        if kept := next((x for x in history.snapshots if (x.turn, x.kind) == (history.head, kind)), None):
            return kept
        if model := history.open_model():
            history.write_snapshot(snapshot := self.stage.snapshot(kind), model)
        return snapshot if model else None

    def thin_out(self) -> None:
        assert self.stage
        self.lineage.thin_out(self.stage.good_steps())
        self.stage.history.read_snapshots()

    def last_good_snapshot(self) -> Snapshot | None:
        """Returns where to go back to from a stage that has failed, and None while the stage is sound."""
        assert self.stage
        verdict = self.stage.verdict
        if not verdict.should_go_back:
            return None
        first_step = self.stage.run.first_step  # the stage's schedule has no earlier steps
        return self.lineage.last_before(max(verdict.since_step or 0, first_step), not_before=first_step)

    def mend(self) -> None:
        """Goes back to the last good snapshot with later rows, and from the second attempt on with half the rate."""
        assert self.stage
        stage, record, good = self.stage, self.stage.history.record, self.last_good_snapshot()
        before, cause = record.run.mending, stage.verdict.cause
        attempt, rate_factor = 1, record.run.rate_factor
        if before and good and good.step <= (record.run.went_back_from or 0):
            attempt, rate_factor = before.attempt + 1, rate_factor / 2
        if not good or attempt > MOST_ATTEMPTS:
            why = (
                f"Going back {MOST_ATTEMPTS} times has not helped"
                if good
                else "There are no good weights to go back to"
            )
            record.stopped_because = f"{cause} {why}, so the project has stopped."
            stage.history.save_record()
            self._log(record.stopped_because)
            return
        self._log(f"{cause} Going back to step {good.step:,}: attempt {attempt} of {MOST_ATTEMPTS}.")
        mending = p.Mending(attempt, rate_factor, cause, stage.history.data_place)
        run = replace(record.run, first_step=good.step, mending=mending, first_weights=None)
        self.begin_next(p.NextStage(run, record.files), good, record.budget)

    def _start_loss(self, run: p.Run, start: Snapshot) -> health.Loss | None:
        parent = self.records[start.stage]
        if parent.run.data_id != run.data_id:
            return None
        points = self.ledger.read("losses", dict, "stage = ? AND step <= ?", start.stage, start.step)
        losses = [health.Loss(point["step"], point["loss"]) for point in points if point["loss"] is not None]
        return health.smoothed_loss(losses) or parent.start_loss

    def _first_notes(self, run: p.Run, start_loss: health.Loss | None) -> dict[str, Any]:
        """A new stage shows its parent's figures until it has its own."""
        assert self.stage
        notes, before = self.stage.notes, self.stage.run
        first: dict[str, Any] = {"loss": start_loss and start_loss.value, "stepped_at": time.time()}
        pace = notes.steps_per_s()
        if pace:
            first["steps_per_s"] = pace * (before.batch_size * before.seq_len) / (run.batch_size * run.seq_len)
        if run.went_back_from is None:
            first |= {name: notes.latest[name] for name in ("loss", "validation", "samples") if name in notes.latest}
        return first

    def begin_next(self, change: p.NextStage, start: Snapshot | None, budget: BudgetState | None = None) -> None:
        """Ends the stage that trains, and begins the next from a snapshot, or else from the newest weights. `budget`
        is one whose clock is already running."""
        assert self.stage and self.stage.roll.progress
        history, roll, progress = self.stage.history, self.stage.roll, self.stage.roll.progress
        before, end = history.record, self._keep_weights("end")
        start = start or end
        if not start:
            raise BadInput("the coordinator has yet to get the run's weights from a node. Start a node, and try again.")
        goes_back = start.step < history.step or (start.stage != history.number and history.last is not None)
        run = replace(change.run, went_back_from=history.step if goes_back else None)
        if run.budget and not budget:
            budget = BudgetState(run.budget, run.budget.longest) if run.budget.longest else None

        name = p.StageName(before.name.project, before.name.number + 1, secrets.token_hex(8))
        ending = budget.ending_now() if budget else None
        sync_every = run.sync_every or progress.schedule.sync_every
        stretches = (Stretch(0, start.step, sync_every),)
        schedule = Schedule(len(start.blobs), stretches, ending, CLOSING_ROUNDS, cycle=run.cycle)
        training = [] if roll.is_finished else [member.node for member in roll.in_state(State.TRAINING, State.WAITING)]
        roster = [seat._replace(since=0) for seat in progress.roster if seat.node in training]
        others = progress.others | dict.fromkeys([*roll.members, *(seat.node for seat in progress.roster)], "left")
        base = Base(0, start.step, name.id, schedule, start.by_member, roster, others)
        files = change.files or self.records[start.stage].files
        start_loss = self._start_loss(run, start)
        record = StageRecord(name, run, roll.terms, base, files, start.stage, start.tokens, budget=budget)
        record.notes, record.start_loss = self._first_notes(run, start_loss), start_loss

        before.last_step = history.step
        history.save_record()
        self._begin(record, replace(start, stage=name.number, turn=0, kind="start", hash=name.id, data_place=None))
        self.thin_out()
        self.ledger.sweep()
        self._log(f"Stage {name.number} begins after step {start.step:,}.")

    def credited(self, by_member: dict[str, float], tokens: int) -> dict[str, float]:
        """Messages only estimate their tokens, so this shares out the run's own count, unless that includes the tokens
        of a run that the project branched from."""
        estimate = sum(by_member.values())
        if not estimate or self.records[min(self.records)].run.first_step:
            return by_member
        return {name: own * tokens / estimate for name, own in by_member.items()}

    def keep_buffers(self, buffers: p.Buffers) -> None:
        """Only the latest step's are kept. After the end none are taken, so that all nodes get the same."""
        assert self.stage
        record = self.stage.history.record
        if self.stage.roll.is_finished or any(each.step > buffers.step for each in record.buffers):
            return
        others = [each for each in record.buffers if each.step == buffers.step and each.node != buffers.node]
        record.buffers = [*others, buffers]
        self.stage.history.save_record()

    def story(self, point: Snapshot) -> dict[str, Any]:
        """Returns what a model's card says of its weights: the stages that led to them, and who trained them."""
        stages, number, step = list[dict[str, Any]](), point.stage, point.step
        by_member = self.credited(point.by_member, point.tokens)
        while record := self.records.get(number):
            stages.insert(
                0, record.run.about | {"stage": number, "first_step": record.run.first_step, "last_step": step}
            )
            number, step = record.parent or 0, record.run.first_step
        named = {name: x for name, x in by_member.items() if name not in (OWNER, EVERYONE)}
        credits = {name: round(x) for name, x in named.items() if not self.people[name].is_anonymous}
        return {"stages": stages, "members": credits, "tokens": round(sum(by_member.values()))}


_OTHER_PROJECT = p.Refused("this node's folder belongs to another project than the invite's. Choose another --out.")


def _differs(run: p.Run, node: p.Run) -> p.Refused:
    if node.first_step and run.first_step and node.first_step != run.first_step:
        return p.Refused(
            f"this node branches from step {node.first_step:,}, and the run from step {run.first_step:,}. "
            "Take part by `eftdist join INVITE`, which gets the run's own weights."
        )
    return p.Refused("this node's settings differ from the run's", run=run)
