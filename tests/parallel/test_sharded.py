"""The exchanges on real gloo ranks, against one slow process."""

import copy
import re
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from eftdist.exchange import ShardedOptimizer
from eftdist.optim.rules import RULES
from eftdist.parallel import ownership
from tests.harness import REPOSITORY, needs_compiler, on_ranks
from tests.reference import Reference, quantize

SIZES, STEPS, LR = [300, 1, 128, 700], 8, 0.01
START = torch.randn(sum(SIZES), generator=torch.Generator().manual_seed(0))


def gradient(step, rank):
    return torch.randn(sum(SIZES), generator=torch.Generator().manual_seed(1000 * step + rank + 1))


def make(dtype=torch.float32, device="cpu", start=START, **options):
    params = [part.to(device, dtype, copy=True).requires_grad_() for part in start.split(SIZES)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ownership, "bucket_blocks", lambda *_: 4)  # several buckets, with uneven and empty parts
        return params, ShardedOptimizer(params, lr=LR, **{"average": False} | options)


def take_step(params, optimizer, g, overlap=True):
    optimizer.zero_grad()
    loss = sum((param * part.to(param)).sum() for param, part in zip(params, g.split(SIZES), strict=True))
    with optimizer.overlap() if overlap else nullcontext():
        loss.backward()
    optimizer.step()
    return torch.cat(params).detach().float().cpu()


def trajectories(rank, size, cases):
    results = []
    for options in cases:
        params, optimizer = make(**options)
        steps = [take_step(params, optimizer, gradient(step, rank), step % 2) for step in range(STEPS)]
        results.append(torch.stack(steps))
    return results


def agreed(size, cases):
    """Each case's weights after every step, which must be bit-identical on all ranks."""
    first, *others = on_ranks(size, trajectories, cases)
    for other in others:
        assert all(torch.equal(a, b) for a, b in zip(first, other, strict=True))
    return first


def clip_factor(g, clip):
    return min(1, clip / (np.linalg.norm(g) + 1e-6)) if clip else 1


@pytest.mark.parametrize(("size", "ranks_per_node"), [(1, 1), (3, 1), (4, 2)])
def test_dense_equals_one_process_for_every_rule(size, ranks_per_node):
    cases = [{"rule": name} for name, rule in RULES.items() if not rule.matrix]
    cases += [{"rule": "eftom", "clip": 5.0}, {"rule": "eft", "average": True}]
    cases = [case | {"exchange": "dense", "ranks_per_node": ranks_per_node} for case in cases]
    for case, weights in zip(cases, agreed(size, cases), strict=True):
        reference = Reference(case["rule"], START.numpy(), SIZES)
        for step in range(STEPS):
            g = sum(gradient(step, rank).double().numpy() for rank in range(size))
            g /= size if case.get("average") else 1
            reference.step(g * clip_factor(g, case.get("clip")), LR)
        np.testing.assert_allclose(weights[-1], reference.w, atol=2e-5, err_msg=str(case))


def onebit_reference(rule, size, ranks_per_node=1, clip=None):
    master, replica = Reference(rule, START.numpy(), lead=2), START.double().numpy()
    residuals = np.zeros((size // ranks_per_node, sum(SIZES)))
    for step in range(STEPS):
        for rank in range(size):
            residuals[rank // ranks_per_node] += gradient(step, rank).numpy()
        sent = np.stack([quantize(residual, SIZES) for residual in residuals])
        factor = clip_factor(sent.sum(0), clip)
        residuals = (residuals - sent) * factor
        replica = replica + quantize(master.step(sent.sum(0) * factor, LR) - replica, SIZES)
    return replica


@pytest.mark.parametrize(("size", "ranks_per_node"), [(1, 1), (3, 1), (4, 2)])
def test_onebit_follows_the_algorithm(size, ranks_per_node):
    cases = [{"rule": "eftom"}, {"rule": "adamw"}, {"rule": "fxts"}, {"rule": "peftom", "clip": 5.0}]
    cases = [case | {"exchange": "onebit", "ranks_per_node": ranks_per_node} for case in cases]
    for case, weights in zip(cases, agreed(size, cases), strict=True):
        expected = onebit_reference(case["rule"], size, ranks_per_node, case.get("clip"))
        # float32 may tip a rare sign or scale the other way.
        close = np.isclose(weights[-1], expected, rtol=0, atol=0.01 * np.abs(expected - START.numpy()).mean())
        assert close.mean() > 0.98, case


def test_vote_is_the_majority_of_the_ranks_own_signs():
    cases = [{"rule": "signum"}, {"rule": "lion"}, {"rule": "eftom", "p1": 2, "p2": 0}]
    for case, weights in zip(cases, agreed(3, [case | {"exchange": "vote"} for case in cases]), strict=True):
        voters = [Reference(case["rule"], START.numpy(), p1=2, p2=0) for _ in range(3)]
        w = START.double().numpy()
        for step in range(STEPS):
            votes = [voter.direction(gradient(step, rank).double().numpy()) for rank, voter in enumerate(voters)]
            w = w * (1 - LR * 5e-4) - LR * np.sign(sum(votes)) * np.abs(votes[0])
        np.testing.assert_allclose(weights[-1], w, atol=1e-5)


MODES = [{"rule": "signum", "exchange": exchange} for exchange in ("dense", "onebit", "vote")]


def test_bf16_replicas_stay_identical_and_track_fp32():
    variants = [{}, {"dtype": torch.bfloat16}, {"dtype": torch.bfloat16, "grad_dtype": torch.float32}]
    variants += [{"dtype": torch.bfloat16, "state_dtype": torch.bfloat16}]
    results = agreed(2, [mode | variant for mode in MODES for variant in variants])
    for index, weights in enumerate(results):
        exact = results[index - index % len(variants)]
        assert torch.cosine_similarity(weights[-1] - START, exact[-1] - START, dim=0) > 0.9


def test_large_bf16_weights_do_not_stick():
    params, optimizer = make(torch.bfloat16, start=torch.full_like(START, 64), exchange="onebit", rule="signum")
    for _ in range(20):  # each step is a 25th of the spacing
        weights = take_step(params, optimizer, torch.ones_like(START))
    assert 0 < (64 - weights).mean() == pytest.approx(20 * LR, rel=0.5)


@needs_compiler
@pytest.mark.slow
def test_fused_kernels_match_eager():
    case = {"exchange": "onebit", "dtype": torch.bfloat16, "clip": 5.0}
    eager, fused = agreed(2, [case | {"fused": False}, case | {"fused": True}])
    # The compiler keeps float32 between the steps of a kernel, where eager rounds the residual's terms.
    assert (eager[0] == fused[0]).float().mean() > 0.99
    assert torch.cosine_similarity(eager[-1] - START, fused[-1] - START, dim=0) > 0.97


def with_a_bad_step(rank, size):
    results = []
    for mode in [*MODES, {"rule": "adamw", "exchange": "dense"}]:
        params, optimizer = make(**mode)
        before = take_step(params, optimizer, gradient(0, rank))
        poisoned = gradient(1, rank)
        poisoned[500] = float("nan") if rank == 1 else 1
        assert torch.equal(take_step(params, optimizer, poisoned), before)
        assert optimizer.skipped_steps == 1
        assert mode["exchange"] != "onebit" or not any(param.grad.any() for param in params)
        results.append(take_step(params, optimizer, gradient(1, rank)))
        assert results[-1].isfinite().all() and not torch.equal(results[-1], before)
    return results


def test_a_step_that_is_not_finite_on_one_rank_is_skipped_by_all():
    skipping = on_ranks(2, with_a_bad_step)[0]
    [undisturbed] = agreed(2, [{"rule": "adamw", "exchange": "dense"}])
    assert torch.equal(skipping[-1], undisturbed[1])


def with_unused_parameters(rank, size):
    params, optimizer = make(start=START + rank, exchange="onebit", weight_decay=0)
    assert torch.equal(torch.cat(params), START), "replicas start from rank 0's"
    with optimizer.overlap():
        params[3 if rank else 0].sum().backward()
    optimizer.step()
    return [not torch.equal(param, part) for param, part in zip(params, START.split(SIZES), strict=True)]


def test_ranks_may_leave_different_parameters_unused():
    assert on_ranks(2, with_unused_parameters) == [[True, False, False, True]] * 2


def with_a_frozen_layer(rank, size):
    torch.manual_seed(rank)
    frozen, trained = torch.nn.Linear(3, 3).bfloat16().requires_grad_(False), torch.zeros(3, requires_grad=True)
    before = frozen.weight.clone()
    ShardedOptimizer([*frozen.parameters(), trained])
    return before, frozen.weight


def test_frozen_parameters_are_copied_from_rank_0_as_ddp_does():
    (first, kept), (second, copied) = on_ranks(2, with_a_frozen_layer)
    assert not torch.equal(first, second) and torch.equal(kept, first) and torch.equal(copied, first)


def state_elements(rank, size):
    optimizer = ShardedOptimizer([torch.zeros(128 * 600, dtype=torch.bfloat16, requires_grad=True)], exchange="onebit")
    return sum(x.numel() for name, x in optimizer.state_dict()["state"].items() if name.startswith("state."))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_state_falls_as_one_over_the_ranks(size):
    assert on_ranks(size, state_elements) == [2 * 128 * 600 // size] * size


def train_and_save(rank, size, exchange):
    params, optimizer = make(exchange=exchange)
    for step in range(3):
        weights = take_step(params, optimizer, gradient(step, rank))
    return weights, copy.deepcopy(optimizer.state_dict())


def load_and_save(rank, size, exchange, weights, states):
    _, optimizer = make(start=weights, exchange=exchange)
    with pytest.raises(ValueError, match="all 3 ranks"):
        optimizer.load_state_dict(states[0])
    optimizer.load_state_dict(states)
    return optimizer.state_dict()


def assembled(states, name):
    whole = torch.zeros(int(states[0]["state"]["layout"][2]), 128)
    for state in (each["state"] for each in states):
        whole[torch.cat([torch.arange(*span) for span in state["spans"].tolist()])] = state[name]
    return whole


def test_state_loads_on_another_number_of_ranks():
    weights, before = zip(*on_ranks(3, train_and_save, "onebit"), strict=True)
    after = on_ranks(2, load_and_save, "onebit", weights[0], before)
    for name in ("state.momentum", "state.master"):
        assert assembled(before, name).any() and torch.equal(assembled(before, name), assembled(after, name))
    torch.testing.assert_close(*(sum(state["state"]["residual"] for state in side) for side in (before, after)))


def test_misuse_is_an_error_that_says_what_to_do():
    model = torch.nn.Linear(3, 3)
    optimizer = ShardedOptimizer(model.parameters())
    with optimizer.overlap():
        model(torch.ones(3)).sum().backward()
    with pytest.raises(RuntimeError, match="last backward pass only"):
        model(torch.ones(3)).sum().backward()
    model.zero_grad()
    with pytest.raises(RuntimeError, match=r"model\.zero_grad\(\)"):
        optimizer.step()
    with pytest.raises(ValueError, match="vote needs a sign rule"):
        ShardedOptimizer(model.parameters(), "adamw", exchange="vote")
    with pytest.warns(UserWarning, match="no momentum"):
        ShardedOptimizer(model.parameters(), "eft", exchange="onebit")


def test_parameter_groups_keep_their_own_settings():
    first, second = torch.zeros(5, requires_grad=True), torch.zeros(5, requires_grad=True)
    optimizer = ShardedOptimizer([{"params": [first]}, {"params": [second], "lr": 0.5}], "signum", lr=0.25)
    (first + second).sum().backward()
    optimizer.step()
    assert (first[0].item(), second[0].item()) == (-0.25, -0.5)


@pytest.mark.slowest
def test_the_example_in_the_docs_learns(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/library.md").read_text(), re.S)
    (tmp_path / "train.py").write_text(next(block for block in blocks if "ShardedOptimizer(" in block))
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    output = subprocess.check_output([*command, "--nproc-per-node", "2", tmp_path / "train.py"], text=True)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert losses[-1] < losses[0] / 10


@pytest.mark.gpu
def test_two_gloo_ranks_sharing_a_card_match_the_cpu():
    on_card = agreed(2, [mode | {"device": "cuda", "fused": True} for mode in MODES])
    for card, cpu in zip(on_card, agreed(2, MODES), strict=True):
        assert torch.cosine_similarity(card[-1] - START, cpu[-1] - START, dim=0) > 0.99
