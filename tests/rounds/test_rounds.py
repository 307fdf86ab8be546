"""`LocalSteps` on real gloo ranks, against a slow simulation of its four steps."""

import copy
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from eftdist.exchange import LocalSteps, ShardedOptimizer
from eftdist.parallel.measure import LinkSpeed
from eftdist.rounds.costs import sync_every_for
from eftdist.rounds.gloo_link import SharedWeightsDiffer
from eftdist.rounds.messages import Status, as_tensor
from eftdist.rounds.schedule import Rotation, Schedule, cut_into_fragments, cycle_of_turns
from eftdist.rounds.screening import Screen
from tests.harness import REPOSITORY, needs_compiler, on_ranks
from tests.reference import quantize

SIZES, STEPS, EVERY, ETA, MU = [300, 1, 128, 700], 19, 8, 0.8, 0.6
BLOCK_STARTS = [0, 128, 256, 300, 301, 429, 557, 685, 813, 941, 1069, 1129]
FRAGMENTS = [slice(BLOCK_STARTS[a], BLOCK_STARTS[b]) for a, b in ((0, 2), (2, 5), (5, 8), (8, 11))]
START = torch.randn(sum(SIZES), generator=torch.Generator().manual_seed(0))


def gradient(step, node):
    return torch.randn(sum(SIZES), generator=torch.Generator().manual_seed(1000 * step + node + 1))


def simulate(nodes):
    """Node n has n + 1 tokens a step. Gives s after each step, and after the last round."""
    s = START.double().numpy()
    w, v, under_way, turn, history = np.stack([s] * nodes), np.zeros_like(s), None, 0, []
    weights = np.arange(1, nodes + 1) / np.arange(1, nodes + 1).sum()

    def send():
        return FRAGMENTS[turn % 4], np.stack([quantize(own - s, SIZES) for own in w])[:, FRAGMENTS[turn % 4]]

    def arrive(part, q, eta=ETA, mu=MU):
        g = weights @ q
        v[part] = mu * v[part] + g
        d = eta * (g + mu * v[part])
        s[part] += d
        w[:, part] += d - q

    for step in range(1, STEPS + 1):
        w -= 0.1 * np.stack([gradient(step, node).numpy() for node in range(nodes)])
        if step % (EVERY // 4) == 0:
            if under_way:
                arrive(*under_way)
            under_way, turn = send(), turn + 1
        history.append(s.copy())
    arrive(*under_way, eta=1, mu=0)
    return np.stack([*history, weights @ w])  # the closing rounds hand in all that is left


def make(rank=0, size=1, ranks_per_node=0, dtype=torch.float32, **options):
    params = [part.to(dtype, copy=True).requires_grad_() for part in START.split(SIZES)]
    if not ranks_per_node:
        return params, LocalSteps(torch.optim.SGD(params, 0.1), EVERY, ETA, MU)
    nodes = [list(range(first, min(first + ranks_per_node, size))) for first in range(0, size, ranks_per_node)]
    group = [dist.new_group(ranks) for ranks in nodes][rank // ranks_per_node] if size > 1 else None
    inner = ShardedOptimizer(params, "sgd", 0.1, exchange="dense", process_group=group, weight_decay=0, **options)
    return params, LocalSteps(inner, EVERY, ETA, MU)


def run(params, optimizer, node, steps=range(1, STEPS + 1)):
    history = []
    for step in steps:
        optimizer.zero_grad()
        sum((p * g.to(p)).sum() for p, g in zip(params, gradient(step, node).split(SIZES), strict=True)).backward()
        optimizer.step(tokens=node + 1)
        with optimizer.shared_weights():
            history.append(torch.cat(params).detach().float())
    if steps[-1] == STEPS:
        optimizer.finish()
        history.append(torch.cat(params).detach().float())
    return torch.stack(history)


def trained(rank, size, ranks_per_node, dtype):
    return run(*make(rank, size, ranks_per_node, dtype), rank // (ranks_per_node or 1))


@pytest.mark.parametrize(("size", "ranks_per_node", "nodes"), [(3, 0, 3), (3, 2, 2)])  # the second has unequal nodes
def test_it_follows_the_four_steps_and_all_nodes_share_the_same_bits(size, ranks_per_node, nodes):
    first, *others = on_ranks(size, trained, ranks_per_node, torch.float32)
    assert all(torch.equal(first, other) for other in others)
    expected = simulate(nodes)
    # float32 may tip a rare sign or scale the other way.
    assert np.isclose(first, expected, rtol=0, atol=0.01 * np.abs(expected[-1] - START.numpy()).mean()).mean() > 0.99


def test_bf16_replicas_track_it():
    first, second = on_ranks(2, trained, 1, torch.bfloat16)
    moves = (first[-1] - START, torch.tensor(simulate(2)[-1]).float() - START)
    assert torch.equal(first, second) and torch.cosine_similarity(*moves, dim=0) > 0.97


def resumed(rank, size):
    params, optimizer = make()
    run(params, optimizer, rank, range(1, 8))
    saved = copy.deepcopy(optimizer.state_dict())
    undisturbed = run(params, optimizer, rank, range(8, STEPS + 1))
    params, optimizer = make()
    optimizer.load_state_dict(saved)
    return torch.equal(run(params, optimizer, rank, range(8, STEPS + 1)), undisturbed)


def test_it_resumes_exactly_with_a_message_under_way():
    assert on_ranks(2, resumed) == [True, True]


def loop_with_a_message(**options):
    """The loop of a lone node, and the message of its first turn."""
    params, optimizer = make(**options)
    run(params, optimizer, 0, range(1, 3))
    return optimizer._turns, optimizer._turns._under_way[0]


def screened(*payloads, checksum=None):
    return Screen(Rotation.of(4), 3).check(
        0, {5 * index: as_tensor(each) for index, each in enumerate(payloads)}, checksum
    )


@needs_compiler
@pytest.mark.slow
def test_the_fused_outer_step_gives_the_eager_ones_bits():
    results = []
    for fused in (False, True):
        loop, own = loop_with_a_message(ranks_per_node=1, fused=False)
        loop.state._fuse = fused
        for turn in (0, 4):
            loop.state.step(loop.fragment(turn), turn, [own.signs, own.signs.flip(0)], own.signs, [0.3, 0.7], ETA, MU)
        results.append(torch.stack([loop.state.shared, loop.state.momentum]))
    assert results[0][1].any() and torch.equal(*results)


def with_scale(message, high_byte):
    signs = message.signs.clone()
    signs[1, 16:] = torch.tensor([0x80, high_byte])
    return message._replace(signs=signs).to_bytes()


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (lambda message: message.to_bytes()[:-1], "bytes, not"),
        (lambda message: message._replace(turn=9).to_bytes(), "for turn 9"),
        (lambda message: message._replace(tokens=float("nan")).to_bytes(), "not finite"),
        (lambda message: with_scale(message, 0x7F), "not finite"),
        (lambda message: with_scale(message, 0x50), "times the usual size"),
        (lambda message: message._replace(status=Status(skipped_in_a_row=3)).to_bytes(), "gradients are not finite"),
        (lambda message: message._replace(checksum=1).to_bytes(), "shared weights differs"),
    ],
)
def test_a_bad_message_is_dropped_and_its_sender_named(spoil, why):
    _, own = loop_with_a_message()
    result = screened(own.to_bytes(), spoil(own))
    assert list(result.rejected) == [5] and why in result.rejected[5]
    assert list(result.accepted) == [0] and result.weights() == [1.0]


def test_messages_that_all_grow_together_pass_and_a_lone_node_is_not_rejected_for_ever():
    _, own = loop_with_a_message()
    pair, lone = Screen(Rotation.of(1), 3), Screen(Rotation.of(1), 3)
    for screen, nodes in ((pair, (0, 1)), (lone, (0,))):
        for _ in range(4):
            screen.check(0, dict.fromkeys(nodes, as_tensor(with_scale(own, 0x3F))))
    grown = as_tensor(with_scale(own, 0x42))  # 64 times as large
    assert not pair.check(0, {0: grown, 1: grown}).rejected
    assert [bool(lone.check(0, {0: grown}).rejected) for _ in range(2)] == [True, False]


@pytest.mark.parametrize(("times_as_long", "is_rejected"), [(1, True), (4, True), (11, False)])
def test_a_lone_nodes_message_may_grow_with_its_round(times_as_long, is_rejected):
    _, own = loop_with_a_message()
    screen = Screen(Rotation.of(1), 3)
    for _ in range(4):
        screen.check(0, {0: as_tensor(with_scale(own._replace(tokens=100), 0x3F))})
    grown = with_scale(own._replace(tokens=100 * times_as_long), 0x42)  # 64 times as large
    assert bool(screen.check(0, {0: as_tensor(grown)}).rejected) == is_rejected


def one_bit_off(rank, size):
    params, optimizer = make()
    optimizer.zero_grad()  # the first use copies the weights
    optimizer._turns.state.shared.view(torch.int32)[1, 3] ^= rank == 1
    with pytest.raises(SharedWeightsDiffer) as raised:
        run(params, optimizer, rank)
    return str(raised.value)


def test_shared_weights_that_differ_by_one_bit_are_noticed_and_the_odd_node_named():
    assert set(on_ranks(3, one_bit_off)) == {"the shared weights of node 1 differ from those of node 0, 2"}


def every_step(rank, size, sync_every):
    params = [part.clone().requires_grad_() for part in START.split(SIZES)]
    frozen = torch.full((3,), float(rank))
    optimizer = LocalSteps(torch.optim.SGD([*params, frozen], 0.1), sync_every, 1.0, 0.0)
    return run(params, optimizer, rank)[-1], frozen


@pytest.mark.parametrize("sync_every", [1, 3])
def test_rounds_shorter_than_the_fragments_track_the_mean_gradient_and_frozen_parameters_agree(sync_every):
    (first, frozen), (second, other_frozen) = on_ranks(2, every_step, sync_every)
    exact = -0.1 * sum(gradient(step, 0) / 3 + gradient(step, 1) * 2 / 3 for step in range(1, STEPS + 1))
    assert torch.equal(first, second) and (first - START - exact).norm() < 0.01 * exact.norm()
    assert frozen.tolist() == other_frozen.tolist() == [0, 0, 0]


@given(st.integers(1, 16), st.integers(1, 50), st.integers(0, 99), st.integers(1, 50))
def test_a_schedule_counts_the_turns_that_have_begun_and_a_change_moves_no_earlier_turn(fragments, old, turn, new):
    before = Schedule.even(fragments, old)
    after = before.changed(turn, new)
    assert [after.step_of(each) for each in range(turn + 1)] == [before.step_of(each) for each in range(turn + 1)]
    steps = [after.step_of(each) for each in range(turn + 200)]
    assert steps == sorted(steps) and steps[-1] - steps[-1 - fragments] == new
    assert all(after.turns_begun(step) == sum(each <= step for each in steps) for step in range(0, steps[-1], 7))


def test_hidden_matrices_take_two_turns_for_each_of_the_embedding_and_the_head():
    fragments = cut_into_fragments(100, 4)
    assert cycle_of_turns(fragments, [slice(0, 24), slice(76, 100)], 2) == (1, 0, 2, 1, 3, 2)
    assert cycle_of_turns(fragments, [slice(0, 24), slice(76, 100)], 1) == ()
    assert cycle_of_turns(fragments, [slice(0, 8), slice(92, 100)], 2) == (), "no fragment is mostly vocabulary"


@given(st.integers(1, 16), st.integers(0, 100), st.integers(0, 100), st.integers(0, 99))
def test_a_rotation_agrees_with_a_list_of_its_turns(count, embedding_end, head_start, start):
    vocabulary = [slice(0, embedding_end), slice(max(embedding_end, head_start), 100)]
    schedule = Schedule.even(count, 8, cycle_of_turns(cut_into_fragments(100, count), vocabulary, 2))
    rotation = schedule.rotation
    turns = [rotation.fragment(turn) for turn in range(1000)]
    for fragment in range(count):
        first = turns.index(fragment, start)
        assert rotation.first_turn(fragment, start) == first
        assert rotation.turn_before(turns.index(fragment, first + 1)) == first
    closing = range(schedule.turns_begun(start), int(schedule.total_turns(start)))
    assert sorted(turns[turn] for turn in closing if not schedule.only_repeats(turn, start)) == list(range(count))
    assert all(turns[closing.start : closing.stop].count(fragment) >= 10 for fragment in range(count))


def test_the_traffic_fits_the_link():
    home, parameters = LinkSpeed(20e6, 0.05), 368_000_000
    every = sync_every_for(home, parameters, 2, step_seconds=0.1)
    seconds_sending = parameters * 1.125 / home.rate
    assert 0.7 < seconds_sending / (every * 0.1) < 0.8
    assert sync_every_for(home, parameters, 3, 0.1) == pytest.approx(2 * every, rel=0.03)
    assert sync_every_for(LinkSpeed(1e12, 0), parameters, 2, 0.1) == 1


@pytest.mark.slowest
def test_the_example_in_the_docs_learns(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/library.md").read_text(), re.S)
    (tmp_path / "train.py").write_text(next(block for block in blocks if "LocalSteps(" in block))
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    output = subprocess.check_output([*command, "--nproc-per-node", "2", tmp_path / "train.py"], text=True)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert losses[-1] < losses[0] / 10
