import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eftdist.exchange import ShardedOptimizer
from eftdist.optim import Muon, RuleOptimizer, rule
from tests.reference import MuonReference, Reference


def noise(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def follow(optimizer, params, steps=5, scale=1.0):
    for step in range(steps):
        optimizer.zero_grad()
        sum((param * noise(param.shape, step + 1).to(param) * scale).sum() for param in params).backward()
        optimizer.step()
    return [param.detach() for param in params]


@given(st.integers(1, 20), st.integers(1, 20), st.sampled_from([0.0, 1e-30, 1.0, 1e30]))
def test_muon_follows_float64_on_tall_wide_zero_tiny_and_huge_gradients(rows, columns, scale):
    param = noise((rows, columns), 0).requires_grad_()
    reference = MuonReference(param.detach().numpy())
    for step in range(5):
        reference.step(noise(param.shape, step + 1).double().numpy() * scale, 0.02)
    np.testing.assert_allclose(follow(Muon([param], 0.02), [param], scale=scale)[0], reference.w, atol=2e-5)


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_muon_matches_torchs(shape):
    ours, theirs, start = noise(shape, 0).requires_grad_(), noise(shape, 0).requires_grad_(), noise(shape, 0)
    follow(Muon([ours], 0.02, weight_decay=0.1), [ours])
    follow(torch.optim.Muon([theirs], 0.02, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"), [theirs])
    assert (ours - theirs).norm() < 0.02 * (theirs - start).norm()  # torch's iteration runs in bf16


def test_filters_are_matrices_and_vectors_take_eftom():
    filters = noise((6, 3, 2, 2), 0).contiguous(memory_format=torch.channels_last).requires_grad_()
    bias = noise((6,), 0).requires_grad_()
    references = [MuonReference(filters.detach().numpy()), Reference("eftom", bias.detach().numpy())]
    for step in range(5):
        for reference in references:
            reference.step(noise(reference.w.shape, step + 1).numpy(), 0.02)
    for ours, reference in zip(follow(Muon([filters, bias], 0.02), [filters, bias]), references, strict=True):
        np.testing.assert_allclose(ours, reference.w, atol=2e-5)


@pytest.mark.parametrize("kind", [RuleOptimizer, ShardedOptimizer])
def test_each_group_takes_its_own_rule_with_that_rules_defaults(kind):
    params = [noise((4, 5), 0).requires_grad_() for _ in range(3)]
    groups = [{"params": [params[0]]}, {"params": [params[1]], "rule": "lion"}]
    optimizer = kind([*groups, {"params": [params[2]], "rule": "adamw", "lr": 0.1}], "muon", 0.02)
    start = noise((4, 5), 0).numpy()
    references = [(MuonReference(start), 0.02), (Reference("lion", start), 0.02), (Reference("adamw", start), 0.1)]
    for ours, (reference, lr) in zip(follow(optimizer, params), references, strict=True):
        for step in range(5):
            reference.step(noise((4, 5), step + 1).numpy(), lr)
        np.testing.assert_allclose(ours, reference.w, atol=2e-5)
    assert [group.get("rule") for group in optimizer.state_dict()["param_groups"]] == [None, "lion", "adamw"]


def by_rows(g, h, t):
    return (g / g.norm(dim=-1, keepdim=True),)


def expected_by_rows():
    return noise((3, 7), 0) - sum(0.1 * by_rows(noise((3, 7), step + 1), None, None)[0] for step in range(5))


@pytest.mark.parametrize("kind", [RuleOptimizer, ShardedOptimizer])
def test_a_matrix_rule_of_ones_own_gets_whole_matrices(kind):
    params = [noise((3, 7), 0).requires_grad_() for _ in range(2)]
    for ours in follow(kind(params, rule(matrix=True)(by_rows), 0.1, weight_decay=0), params):
        torch.testing.assert_close(ours, expected_by_rows())


def test_an_undeclared_one_runs_on_its_own_shapes_or_is_refused():
    param, undeclared = noise((3, 7), 0).requires_grad_(), rule()(by_rows)
    [ours] = follow(RuleOptimizer([param], undeclared, 0.1, fused=True, weight_decay=0), [param])
    torch.testing.assert_close(ours, expected_by_rows())
    with pytest.raises(ValueError, match="matrix=True"):
        ShardedOptimizer([param], undeclared)
    ShardedOptimizer([param], rule()(lambda g, h, t: (g + torch.rand_like(g),)))  # random, but element by element


def test_a_matrix_that_an_engine_has_flattened_is_refused():
    optimizer = Muon([torch.ones(2, 2, requires_grad=True)])
    flat = optimizer.param_groups[0]["params"][0] = torch.ones(4, requires_grad=True)  # as ZeRO does
    flat.grad = torch.ones(4)
    with pytest.raises(ValueError, match="needs whole matrices"):
        optimizer.step()
