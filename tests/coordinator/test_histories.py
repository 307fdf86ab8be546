"""A state machine over the coordinator's decisions and its ledger, with no sockets.

A power cut zeroes or removes every file that was not flushed. SQLite's own file is trusted to be.
"""

import copy
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from eftdist import storage
from eftdist.coordinator.history import StageHistory
from eftdist.coordinator.project import Project
from eftdist.coordinator.roll import Member, State
from eftdist.coordinator.stage import Upload
from eftdist.parallel.groups import Group, Meter
from eftdist.rounds.messages import Delivery, Status
from eftdist.rounds.net import protocol as p
from eftdist.rounds.node import Node
from eftdist.rounds.state import OuterState
from eftdist.rounds.turns import Turns
from eftdist.rounds.weights import PlainWeights
from tests.coordinator.conftest import small_run

SECRET, FRAGMENTS, STEPS = b"0123456789abcdef", 2, 24
NODES = st.integers(0, 2)


@dataclass
class Box:
    turns: Turns
    stage: p.StageName | None = None
    member: Member | None = None
    told: list = field(default_factory=list)
    backup: tuple | None = None

    @classmethod
    def new(cls, node):
        state = OuterState(PlainWeights([torch.linspace(1, 2, 256)]), fuse=False, has_momentum=False)
        return cls(Turns(state, Node(Group(None, torch.device("cpu"), Meter()), [0]), node, FRAGMENTS, FRAGMENTS))


class Histories(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root, self.patch, self.flushed = Path(tempfile.mkdtemp()), pytest.MonkeyPatch(), set()
        self.patch.setattr(storage, "sync", self.note_flush)
        self.patch.setattr(StageHistory, "_turns_a_snapshot", 4)
        self.hub, self.boxes, self.now = self.root / "hub", [Box.new(node) for node in range(3)], 0.0
        self.hub.mkdir()
        self.acknowledged, self.finished, self.chance = None, {}, torch.Generator().manual_seed(0)
        self.project = Project(self.hub, SECRET, lambda line: None)

    def teardown(self):
        self.project.ledger.close()
        self.patch.undo()
        shutil.rmtree(self.root)

    def note_flush(self, path):
        """A file's content is safe once it has been flushed, and its name once its folder has."""
        self.flushed |= {storage.file_digest(path)} if path.is_file() else set(path.iterdir())

    def restart(self):
        self.project.ledger.close()
        self.project = Project(self.hub, SECRET, lambda line: None)
        for box in self.boxes:
            box.member = None

    def settle(self):
        """Does what the hub and the sessions would: passes weights both ways, and takes snapshots."""
        stage = self.project.stage
        history, present = stage.history, [box for box in self.boxes if box.member]
        for _ in range(2):
            self.now += 100
            for box in present:
                box.member.heard_at = self.now
                if box.member.needs is not None:
                    self.replay(box)
                    for index in history.shared.missing():
                        (draft := history.ledger.new_draft()).write_bytes(box.turns.copy_fragment(index, self.root))
                        history.add_fragment(index, box.turns.turn, draft)
            for box in (box for box in present if box.member.needs is None):
                for version, file in (model := history.open_model()):
                    with file:
                        rows = torch.frombuffer(bytearray(file.read()), dtype=torch.float32).view(-1, 128)
                    box.turns.state.copy_in(box.turns.fragments[version.fragment], 0, rows)
                if model:
                    box.turns.skip_to(history.head, history.hash)
                    box.turns.move_to(history.step, history.head)
                    box.member.needs = history.head
            stage.roll.tick(self.now)
        snapshot = stage.due_snapshot() or stage.due_background_snapshot()
        if snapshot and (model := history.open_model()):
            history.write_snapshot(snapshot, model)
            self.project.thin_out()
            history.forget_old_turns(history.head)
        for box in present if stage.roll.is_finished else ():
            if box.member.state == State.TRAINING:
                self.finished[box.turns.index] = (history.hash, box.turns.state.shared.clone())

    def replay(self, box):
        history = self.project.stage.history
        for turn in (history.turns[number] for number in range(box.turns.turn, history.head)):
            parts = [bytearray(history.ledger.blob(part.blob).read_bytes()) for part in turn.parts]
            box.turns.apply(Delivery(turn.decision, parts, None))
        box.turns.move_to(history.step, history.head)
        box.member.needs = history.head

    def hello(self, box, stage):
        run = small_run(parameters=[p.Parameter("w", [256], 0)], blocks=2, steps=STEPS, fragments=FRAGMENTS)
        position = p.TurnPosition(box.turns.steps, box.turns.turn, box.turns.schedule, box.turns.hash)
        return p.Hello(str(self.now), box.turns.index, 1, None, run, p.Terms(1, 1, 1e9), position, stage=stage)

    @initialize(before=st.integers(1, 6), after=st.integers(0, 8))
    def begin(self, before, after):
        self.come(0)
        self.take_turns(before, None)
        self.back_up()
        self.take_turns(after, None)

    @rule(node=NODES)
    def come(self, node):
        box = self.boxes[node]
        if box.member:
            return
        if self.project.consider(hello := self.hello(box, box.stage)):
            assert box.stage.project != self.project.stage.name.project
            return
        stage = self.project.stage
        stage.roll._expected.clear()
        if replaces := stage.has_longer_history(hello):
            stage.history.restart_at(hello.position, 0)
            self.acknowledged = None
        box.stage, box.member = stage.name, Member(node, "invite", hello, box.told.append, self.now)
        stage.enrol(box.member, self.now, 0 if replaces else None)
        self.settle()

    @rule(node=NODES)
    def leave(self, node):
        if member := self.boxes[node].member:
            self.project.stage.roll.drop(member, "lost")
            self.boxes[node].member = None

    @precondition(lambda self: self.project.stage.roll.awaited())
    @rule(count=st.integers(1, 12), dies_before=st.sampled_from([None, None, None, "flush", "telling"]))
    def take_turns(self, count, dies_before, loss=3.0):
        for left in reversed(range(count)):
            stage, uploads = self.project.stage, {}
            for node in stage.roll.awaited():
                turns = self.boxes[node].turns
                for _, w in turns.state.local.change(turns.state.whole):
                    w.add_(torch.rand(w.shape, generator=self.chance) - 0.5, alpha=0.01)
                payload = turns.compose(stage.history.head, Status(loss))._replace(tokens=1).to_bytes()
                (draft := self.project.ledger.new_draft()).write_bytes(payload)
                uploads[node] = Upload(draft.name, draft, "invite", len(payload), len(payload), 1.0)
            if not uploads:
                return
            turn, admitted = stage.decide(uploads, stage.average(uploads))
            assert not turn.decision.rejected, "a node trained on other weights than the run's"
            if left or dies_before != "flush":
                stage.history.flush(turn)
            if not left and dies_before:
                self.power_cut(zeroes=True)
                return
            stage.advance(turn, admitted, self.now)
            self.acknowledged = (stage.history.head, stage.history.hash, bool(stage.history.snapshots))
            self.settle()

    @rule()
    def kill(self):
        self.restart()

    @rule(zeroes=st.booleans())
    def power_cut(self, zeroes):
        for path in filter(Path.is_file, list(self.hub.glob("*/**/*"))):
            if path not in self.flushed or storage.file_digest(path) not in self.flushed:
                path.write_bytes(bytes(path.stat().st_size)) if zeroes else path.unlink()
        self.restart()

    @rule()
    def back_up(self):
        shutil.rmtree(self.root / "backup", ignore_errors=True)
        shutil.copytree(self.hub, self.root / "backup")

    @rule(first=NODES, turns=st.integers(0, 12))
    def restore(self, first, turns):
        """Whoever comes first may then begin a second history."""
        shutil.rmtree(self.hub)
        shutil.copytree(self.root / "backup", self.hub)
        self.acknowledged, self.finished = None, {}
        self.restart()
        self.come(first)
        self.take_turns(turns, None)

    @rule(node=NODES, goes_back=st.booleans())
    def use_a_stale_folder(self, node, goes_back):
        box = self.boxes[node]
        if goes_back and box.backup:
            self.leave(node)
            box.turns.load_state_dict([copy.deepcopy(box.backup[0])])
            box.stage = box.backup[1]
        else:
            box.backup = (copy.deepcopy(box.turns.state_dict()), box.stage)

    @rule()
    def a_foreign_folder_comes(self):
        (box := Box.new(7)).turns.move_to(1000, 1000)
        before = self.project.stage
        assert self.project.consider(self.hello(box, p.StageName("another", 1, "first")))
        assert self.project.stage is before

    @invariant()
    def no_acknowledged_turn_is_lost(self):
        if self.acknowledged:
            (head, hash, had_snapshot), history = self.acknowledged, self.project.stage.history
            assert history.head >= head and history.hash_before(head) == hash
            assert not (had_snapshot and history.shared.missing() and history.record.base.turn == 0)

    @invariant()
    def all_that_finish_have_the_same_weights(self):
        models = list(self.finished.values())
        assert all(hash == models[0][0] and torch.equal(weights, models[0][1]) for hash, weights in models)


TestHistories = Histories.TestCase
TestHistories.settings = settings(max_examples=40, stateful_step_count=40)


class Projects(RuleBasedStateMachine):
    """The same boxes over many stages: blow-ups, going back, restores across stages, and revocations."""

    def __init__(self):
        super().__init__()
        self.world, self.loss, self.revoked, self.known = Histories(), 3.0, set(), []
        self.world.patch.setattr(Histories, "hello", self.hello)
        self.runs, self.best = {}, None  # each stage's description by its id; the weights that last validated well

    def teardown(self):
        self.world.teardown()

    @property
    def project(self):
        return self.world.project

    def hello(self, box, stage):
        first = small_run(parameters=[p.Parameter("w", [256], 0)], blocks=2, fragments=FRAGMENTS, mends_itself=True)
        run = copy.deepcopy(self.runs.get(stage and stage.id, first))
        position = p.TurnPosition(box.turns.steps, box.turns.turn, box.turns.schedule, box.turns.hash)
        position = None if box.turns.hash == "no weights" else position
        terms = p.Terms(1, 1, 1e9)
        return p.Hello(
            str(self.world.now), box.turns.index, 1, None, run, terms, position, stage=stage, revocations=self.known
        )

    def follow(self, node):
        """Does what `eftdist join` would."""
        box, stage = self.world.boxes[node], self.project.stage
        if stage and box.stage != stage.name and (not box.stage or box.stage.number <= stage.name.number):
            box.stage, box.member, box.turns.hash = stage.name, None, "no weights"
        self.project.repeat_revocations(self.hello(box, box.stage))
        if not (stage and stage.history.record.stopped_because):
            self.world.come(node)
            self.runs[self.project.stage.name.id] = self.project.stage.run
        assert all(self.project.people[name].is_revoked for name in self.revoked)

    def next_stage(self):
        self.world.acknowledged, self.world.finished = None, {}
        for box in self.world.boxes:
            box.member = None
        self.follow(0)

    @initialize()
    def begin(self):
        for name in ("Ann", "Bob"):
            self.project.invite(name, watch_only=False)
        self.follow(0)
        self.train(30)
        self.world.back_up()

    @rule(node=NODES)
    def come(self, node):
        self.follow(node)

    @rule(turns=st.integers(1, 60))
    def train(self, turns, loss=3.0):
        stage = self.project.stage
        if stage.roll.awaited() and not stage.history.record.stopped_because:
            self.world.take_turns(turns, None, loss)
            stage.note_validation(p.Validated(stage.history.step, loss, []))
            if loss == 3.0 and not stage.verdict.should_go_back:
                self.best = self.project.lineage.last_before(stage.history.step)

    @rule()
    def blow_up(self):
        before = self.project.stage
        self.train(1)  # a stage that begins at step 0 has no loss yet to rise from
        self.train(110, loss=50.0)
        if before.needs_mending:
            self.project.mend()
            if self.project.stage is not before:
                assert self.project.stage.run.first_step <= before.history.step - 100
                self.next_stage()
        assert before is not self.project.stage or before.history.record.stopped_because or not before.roll.awaited()

    @rule(share=st.floats(0, 1))
    def go_back(self, share):
        stage = self.project.stage
        start = self.project.lineage.last_before(
            int(share * min(stage.history.step, self.best.step if self.best else 0))
        )
        if start and stage.roll.progress and not stage.history.shared.missing():
            run = msgspec.structs.replace(stage.run, first_step=start.step, mending=None)
            self.project.begin_next(p.NextStage(run, None), start)
            self.best = start
            self.next_stage()

    @rule(name=st.sampled_from(["Ann", "Bob"]))
    def revoke(self, name):
        self.project.revoke(name)
        self.revoked.add(name)
        self.known = self.project.revocations()

    @rule(node=NODES, is_restored=st.booleans())
    def restart(self, node, is_restored):
        if is_restored:
            shutil.rmtree(self.world.hub)
            shutil.copytree(self.world.root / "backup", self.world.hub)
            self.best = None
        self.world.power_cut(zeroes=True) if not is_restored else self.world.restart()
        self.follow(node)

    @invariant()
    def the_last_good_weights_survive(self):
        if self.best:
            kept = self.project.lineage.last_before(self.project.stage.history.step + 1, not_before=self.best.step)
            kept = kept and self.project.lineage.last_before(self.best.step)
            assert kept and kept.blobs == self.best.blobs and all(map(self.project.ledger.is_sound, kept.blobs))

    @invariant()
    def boxes_that_train_have_the_projects_weights(self):
        history = self.project.stage.history
        for box in self.world.boxes:
            if box.member and box.member.state == State.TRAINING and not history.shared.missing():
                assert box.turns.checksums() == [history.checksum_at(x, history.head) for x in range(FRAGMENTS)]


TestProjects = pytest.mark.slow(Projects.TestCase)
TestProjects.settings = settings(
    max_examples=8, stateful_step_count=10, phases=[Phase.generate], report_multiple_bugs=False
)
