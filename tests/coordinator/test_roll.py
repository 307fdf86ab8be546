"""The coordinator's decisions about who trains, on a clock of the test's own."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eftdist.coordinator.pacing import Pacer
from eftdist.coordinator.roll import RECONNECT_SECONDS, STUCK_SECONDS, Member, Progress, Roll, State
from eftdist.rounds.messages import Seat
from eftdist.rounds.net import protocol as p
from eftdist.rounds.schedule import Schedule
from eftdist.rounds.screening import WEIGHTS_DIFFER
from eftdist.rounds.shares import rows_by_node

TIMEOUT, SCHEDULE = 10, Schedule.even(4, 8)


class Run:
    def __init__(self, nodes, min_nodes, progress=None, steps=10_000):
        self.roll = Roll(p.Terms(nodes, min_nodes, TIMEOUT), steps, 5, progress, lambda line: None)
        self.now, self.told = 0, {}

    def come(self, node, turn=0, session=None, **more):
        position = None if turn is None else p.TurnPosition(2 * turn, turn, SCHEDULE)
        hello = p.Hello(session or str(self.now), node, more.pop("ranks", 1), None, None, None, position, **more)
        self.told[node] = told = []
        if refusal := self.roll.refusal(hello, "invite"):
            return [refusal]
        if self.roll.is_ahead(position):
            self.roll.go_on_from(position, p.CatchUp())
        self.roll.enrol(Member(node, "invite", hello, told.append, self.now), 0, self.now, p.CatchUp())
        return told

    def wait(self, seconds, alive, late=()):
        for _ in range(int(seconds)):
            self.now += 1
            for node in set(alive) & self.roll.members.keys():
                self.roll.members[node].heard_at = self.now
            self.roll.tick(self.now, list(late))

    def decide(self, turns=1, rejected=None):
        for _ in range(turns):
            assert self.roll.awaited()
            self.roll.judge(rejected or {}, {}, someone_counted=True)
            roster, _, admitted = self.roll.next_roster()
            self.roll.advance(roster, SCHEDULE, admitted, self.now)
            self.roll.tick(self.now)

    def catch_up(self, node, behind=0):
        self.roll.members[node].needs = self.roll.progress.turn - behind
        self.roll.tick(self.now)

    def leave(self, node):
        self.roll.leave(self.roll.members[node], -1)
        self.roll.disconnected(self.roll.members[node], self.now)
        self.wait(1, self.roll.members)

    @property
    def training(self):
        return [member.node for member in self.roll.in_state(State.TRAINING)]


def started(nodes, min_nodes, **options):
    run = Run(nodes, min_nodes, **options)
    for node in range(nodes):
        run.come(node)
    return run


def test_it_starts_with_all_or_after_a_while_with_enough():
    assert started(3, 1).training == [0, 1, 2]
    run = Run(3, 2)
    run.come(0)
    run.wait(3 * TIMEOUT, [0])
    told = run.come(2)
    run.wait(TIMEOUT - 1, [0, 2])
    assert not told
    run.wait(1, [0, 2])
    assert [seat.node for seat in told[0].roster] == [0, 2]


def test_rows_follow_the_speeds_from_the_first_step_unless_the_steps_are_too_short_to_time():
    for speeds, rows in (((3.0, 2.0), [3, 2]), ((1.0, 4.0), [1, 4]), ((100.0, 400.0), [3, 2])):
        run = Run(2, 1)
        for node, speed in enumerate(speeds):
            run.come(node, speed=speed)
        assert rows_by_node(run.roll.progress.roster, 5) == rows


@pytest.mark.parametrize("slow_comes_first", [False, True])
def test_a_node_that_would_slow_the_run_stands_by_until_it_is_needed(slow_comes_first):
    run, speeds = Run(1, 1), {0: 10.0, 1: 1.0}
    first, second = (1, 0) if slow_comes_first else (0, 1)
    run.come(first, speed=speeds[first])
    run.decide()
    run.come(second, turn=None, speed=speeds[second])
    for _ in range(3):
        for node in (member.node for member in run.roll.in_state(State.JOINING)):
            run.catch_up(node)
        run.decide()
    assert run.roll.awaited() == [0] and run.roll.next_roster()[1] == {1: "standing by"}
    run.catch_up(1)
    run.leave(0)
    assert run.roll.awaited() == [1]


def test_a_silent_node_is_dropped_and_a_slow_one_is_waited_for_but_not_for_ever():
    run = started(3, 1)
    run.wait(TIMEOUT + 1, [0, 1], late=[1, 2])
    assert run.roll.awaited() == [0, 1] and run.roll.next_roster()[1] == {2: "lost"}
    run.wait(STUCK_SECONDS - 2 * TIMEOUT, [0, 1], late=[1])
    assert run.roll.awaited() == [0, 1]
    run.wait(TIMEOUT, [0, 1], late=[1])
    assert run.roll.awaited() == [0]


def test_a_node_that_connects_again_at_once_keeps_its_rows_and_a_later_one_catches_up():
    run = started(2, 1)
    run.decide(9)
    run.roll.disconnected(run.roll.members[1], run.now)
    run.wait(1, [0])
    assert run.come(1, 9, is_training=True)[0].step is None and run.training == [0, 1]
    run.roll.disconnected(run.roll.members[1], run.now)
    run.wait(RECONNECT_SECONDS + 1, [0])
    run.decide()
    assert run.come(1, 9, is_training=True) == [p.CatchUp()]


def test_a_joiner_takes_rows_only_once_it_has_caught_up():
    run = started(2, 1)
    run.decide(300)
    told = run.come(7, None)
    run.catch_up(7, behind=228)
    run.decide()
    assert told == [p.CatchUp()] and run.roll.awaited() == [0, 1]
    run.catch_up(7)
    run.decide()
    assert (told[1].turn, told[1].step) == (302, 606) and run.roll.awaited() == [0, 1, 7]


def test_too_few_wait_and_a_joiner_does_not_count_until_it_has_caught_up():
    run = started(2, 2)
    run.decide(5)
    run.leave(1)
    assert not run.roll.awaited() and "the run needs 2, and has 1 node" in run.roll.waiting_for()
    run.come(2, None)
    run.wait(3 * TIMEOUT, [0, 2])
    assert not run.roll.awaited() and run.roll.waiting_for() == "node 2 to catch up"
    run.catch_up(2)
    assert run.roll.awaited() == [0, 2]


def test_a_leaving_node_is_waited_for_only_until_its_last_message():
    run = started(2, 1)
    run.roll.leave(run.roll.members[1], last_turn=1)
    run.decide()
    assert run.roll.awaited() == [0, 1] and run.roll.progress.roster == [Seat(0, 1)]
    run.decide()
    assert run.roll.awaited() == [0]


def test_refusals():
    run = started(2, 1)
    run.wait(1, [0, 1])
    [taken], [crowded] = run.come(1), run.come(2, ranks=4)
    assert "another process has" in taken.why and taken.may_pass
    assert "6 ranks would share a batch of 5" in crowded.why and not crowded.may_pass


@given(st.permutations([(0, 201), (1, 11), (2, None), (3, 0)]), st.booleans())
def test_in_whatever_order_they_come_the_run_goes_on_from_the_newest(morning, remembers):
    run = Run(4, 1, Progress(201, 402, SCHEDULE, [Seat(0, 1)]) if remembers else None)
    for node, turn in morning:
        run.come(node, turn, known_nodes=[0, 1] if turn else [])
        assert not run.training or run.roll.progress.step == 402
        run.wait(1, range(4))
    run.wait(TIMEOUT, range(4))
    assert run.training == [0] and run.roll.progress.step == 402


def test_with_the_run_forgotten_a_checkpoint_waits_for_those_that_may_be_ahead_unless_told_not_to():
    run = Run(2, 1)
    run.come(1, 11, known_nodes=[0, 1])
    run.wait(100 * TIMEOUT, [1])
    assert not run.training and "node 0, which may have a newer checkpoint than step 22" in run.roll.waiting_for()
    run.leave(1)
    run.come(1, 11, known_nodes=[0, 1], accepts_gaps=True)
    run.wait(TIMEOUT + 1, [1])
    assert run.training == [1]
    run.decide(3)
    run.come(0, 201, known_nodes=[0, 1])
    assert run.roll.progress.step == 402 and run.told[1][-1] == p.CatchUp(), "it came after all"


@pytest.mark.parametrize("parent_step, number", [(0, 2), (4, 2), (20, 1)])
def test_a_newcomer_takes_an_awaited_number_only_in_a_branch_that_has_not_begun(parent_step, number):
    run = Run(nodes=2, min_nodes=1)
    run.come(0, turn=10, known_nodes=[0, 1])
    assert run.roll.free_number(parent_step) == number


def test_a_finished_run_gives_a_late_node_its_end_and_no_second_model():
    run = started(2, 1, steps=20)
    run.wait(TIMEOUT + 1, [0])
    run.decide(50)
    run.leave(0)
    told = run.come(1, 3)
    run.catch_up(1)
    assert run.roll.is_finished and told[0] == p.CatchUp() and told[1].step == 20 and not run.roll.awaited()


@pytest.mark.parametrize(("apart", "is_dropped"), [(5, True), (100, False)])
def test_a_node_is_dropped_for_failing_often_and_not_for_failing_now_and_then(apart, is_dropped):
    run = started(2, 1)
    for _ in range(3):
        run.decide(2, rejected={1: "it is odd"})  # the second message was under way when the first was rejected
        run.decide(apart)
    assert run.training == ([0] if is_dropped else [0, 1])
    assert any("node 1" in getattr(each, "why", "") for each in run.told[1]) == is_dropped


def test_a_leaving_node_is_awaited_only_for_the_turns_that_it_hands_in():
    run, awaited = started(2, 1), []
    run.roll.leave(run.roll.members[1], 3, skipped_turns=[2])
    for _ in range(5):
        awaited.append(1 in run.roll.awaited())
        run.decide()
    assert awaited == [True, True, False, True, False]


def test_a_dropped_node_that_calls_again_is_told_why_until_it_is_restarted():
    run = Run(2, 1)
    run.come(0)
    run.come(1, session="faulty")
    for _ in range(3):
        run.decide(rejected={1: "it is odd"})
        run.decide(5)
    [refusal] = run.come(1, turn=run.roll.progress.turn, session="faulty", is_training=True)
    assert "it is odd" in refusal.why and not refusal.may_pass and run.training == [0]
    assert run.come(1, session="restarted") == [p.CatchUp()]


def test_a_node_with_other_shared_weights_is_sent_to_get_the_right_ones():
    run = started(2, 1)
    run.decide(rejected={1: WEIGHTS_DIFFER})
    assert WEIGHTS_DIFFER in run.told[1][-1].why and run.roll.awaited() == [0]


def paced(schedule, first_turn, answer_seconds, turn_seconds=0.0):
    pacer = Pacer()
    for turn in range(first_turn, first_turn + 60):
        pacer.note_answer(answer_seconds)
        schedule = pacer.schedule_from(turn, schedule, 10**6, 1.0, turn_seconds)
    return schedule


def test_rounds_follow_the_link_down_to_one_step_unless_the_codec_would_take_too_long():
    slow = paced(SCHEDULE, 0, answer_seconds=7.5)
    assert slow.sync_every == 40 and paced(slow, 60, answer_seconds=7.0) == slow
    assert paced(slow, 60, answer_seconds=0.01).sync_every == 1
    assert paced(slow, 60, answer_seconds=0.01, turn_seconds=0.1).sync_every == 8
