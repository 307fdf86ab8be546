"""The coordinator's decisions, on a clock of the test's own."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eftdist.membership.roll import Roll, founding

TIMEOUT = 10


class Run:
    def __init__(self, nodes, min_nodes, admits=True):
        self.roll, self.now, self.told = Roll(admits, lambda: "lineage", lambda line: None), 0, {}
        self.terms = {"nodes": nodes, "min_nodes": min_nodes, "timeout": TIMEOUT, "identity": {"batch_size": 5}}

    def enrol(self, node, **changes):
        hello = {"node": node, "address": ["::1", node], "ranks": 1, "share": None, "saved": []}
        self.told[node] = notes = []
        self.roll.enrol(hello | self.terms | changes, notes.append, self.now)
        return notes

    def say(self, node, **note):
        self.roll.hear(self.roll.members[node], note, self.now)

    def wait(self, seconds, alive):
        for _ in range(seconds):
            self.now += 1
            for node in alive:
                if node in self.roll.members:
                    self.say(node)
            self.roll.tick(self.now)

    def decisions(self, node):
        return [note for note in self.told[node] if "decided" in note]


def started(nodes, min_nodes, **options):
    run = Run(nodes, min_nodes, **options)
    for node in range(nodes):
        run.enrol(node)
    return run


def test_it_starts_with_all_or_after_a_while_with_enough():
    assert started(3, 1).told[0][0]["start"] == 0
    run = Run(3, 2)
    run.enrol(0)
    run.wait(3 * TIMEOUT, [0])
    notes = run.enrol(2)
    run.wait(TIMEOUT - 1, [0, 2])
    assert not notes
    run.wait(1, [0, 2])
    assert [each["node"] for each in notes[0]["roster"]] == [0, 2]


@given(st.sets(st.integers(0, 2)))
def test_a_dead_nodes_message_counts_only_if_every_survivor_has_it(reached):
    run = started(4, 2)
    for node in range(3):
        run.say(node, turn=0, has=[0, 1, 2, *[3] * (node in reached)])
    run.wait(TIMEOUT + 1, range(3))
    [decision] = run.decisions(0)
    assert run.decisions(1) == run.decisions(2) == [decision] and decision["others"] == [[3, "lost"]]
    assert decision["counted"] == [0, 1, 2, *[3] * (len(reached) == 3)]


def test_of_nodes_cut_off_from_each_other_one_side_goes_on():
    run = started(3, 1)
    for node, has in enumerate([[0], [1, 2], [1, 2]]):
        run.say(node, turn=0, has=has)
    run.wait(TIMEOUT + 1, range(3))
    assert "halt" in run.told[0][-1] and not run.decisions(0) and run.decisions(1)[0]["counted"] == [1, 2]


def test_a_slow_transfer_and_a_slow_node_are_waited_for():
    run = started(2, 1)
    run.say(0, turn=0, has=[0])
    run.wait(5 * TIMEOUT, [0, 1])
    run.say(1, turn=0, has=[0, 1])
    for received in range(1, 9):
        run.say(0, turn=0, has=[0], bytes_received=received)
        run.wait(TIMEOUT // 2, [0, 1])
    run.say(0, turn=0, has=[0, 1])
    assert run.decisions(0)[0]["counted"] == [0, 1]


def test_too_few_are_told_to_save_and_wait():
    run = started(2, 2)
    run.say(1, leaving=True)
    assert "--min-nodes 2" in run.told[0][-1]["halt"]


def test_a_joiner_gets_a_donor_and_then_a_place_and_falls_with_its_donor():
    run = started(2, 1)
    assert "join" in run.enrol(7)[0]
    for turn in range(2):
        for node in range(2):
            run.say(node, turn=turn, has=[0, 1])
        run.say(7, caught_up=True)
    first, second = run.decisions(1)
    assert first["handovers"] == [[0, 7, ["::1", 7]]] and [each["node"] for each in second["roster"]] == [0, 1, 7]
    run.say(0, leaving=True)
    assert "halt" in run.told[7][-1]


@pytest.mark.parametrize(
    ("node", "changes", "why"),
    [(1, {}, "taken"), (2, {"identity": {}}, "differs"), (2, {"ranks": 4}, "crowded"), (2, {}, "no secret")],
)
def test_refusals(node, changes, why):
    assert started(2, 1, admits=False).enrol(node, **changes)[0]["refused"] == why


def saved(*checkpoints):
    return [{"step": step, "turn": step // 10, "lineage": "a", "roster": roster} for step, roster in checkpoints]


def test_a_finished_run_is_not_formed_again_from_before_its_end():
    run = started(3, 1)
    run.wait(TIMEOUT + 1, alive=[0, 2])
    for node in (0, 2):
        run.say(node, leaving=True, final_turn=3)
    for checkpoints in ([], saved((20, [1]), (10, [0, 1, 2]))):
        assert run.enrol(1, saved=checkpoints) == [{"refused": "finished", "nodes": [0, 2]}]
    assert run.enrol(0, saved=saved((30, [0, 2])), nodes=1)[0]["start"] == 30, "one that has yet to write its model"
    run.say(0, leaving=True, final_turn=3)
    assert run.enrol(1, identity={"batch_size": 6}, nodes=1)[0]["start"] == 0, "another run"


def test_where_a_run_goes_on_from():
    both = [0, 1]
    assert founding({0: [], 1: []}) == (0, both)
    assert founding({0: saved((20, both), (10, both)), 1: saved((10, both))}) == (10, both), "killed in a save"
    assert founding({0: saved((10, both)), 1: saved((17, [1]), (10, both))}) == (17, [1]), "no survivor's step is lost"
    assert founding({0: [], 1: saved((20, both), (10, both))}) == (20, [1]), "a folder was lost"
