import copy
import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eftdist.exchange import ShardedOptimizer
from eftdist.optim import EFT, EFToM, PEFToM, RuleOptimizer, SignSGD, Signum, rules
from eftdist.optim.rules import Hyper, force
from tests.harness import needs_compiler
from tests.reference import Reference

RULES = {name: rule for name, rule in rules.RULES.items() if not (rule.matrix or rule.row_state)}

CASES = [(name, {}) for name in RULES]
CASES += [(name, {"lead": 2.0}) for name, rule in RULES.items() if "lead" in rule.reads]
CASES += [("eftom", {"p1": 2, "p2": 0}), ("eft", {"p1": 1.5, "p2": 0, "c1": 0.3})]
CASES += [(name, {"coupled_decay": True, "weight_decay": 0.1}) for name in ("eftom", "fxts")]


def follow(optimizer, params, gradients):
    for gradient in gradients:
        for param, part in zip(params, gradient.split([param.numel() for param in params]), strict=True):
            param.grad = part.view(param.shape).to(param.dtype).clone()
        optimizer.step()
    return torch.cat([param.detach().flatten() for param in params])


def problem(dtype=torch.float32, steps=100):
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in ((5, 7), (9,))]
    return params, torch.randn(steps, 44, generator=generator) * torch.logspace(-4, 1, 44)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 2e-5)])
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_rule_follows_its_equation_for_100_steps(name, settings, dtype, tolerance):
    params, gradients = problem(dtype)
    reference = Reference(name, torch.cat([param.detach().flatten() for param in params]).numpy(), **settings)
    for gradient in gradients:
        reference.step(gradient.numpy(), 0.01)
    ours = follow(RuleOptimizer(params, name, 0.01, **settings), params, gradients)
    np.testing.assert_allclose(ours, reference.w, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("name", "settings", "theirs"),
    [
        ("adamw", {}, lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0.1)),
        ("sgd", {}, lambda p: torch.optim.SGD(p, 0.01, weight_decay=0.1)),
        ("sgdm", {"coupled_decay": True}, lambda p: torch.optim.SGD(p, 0.01, 0.9, weight_decay=0.1)),
    ],
)
def test_rule_matches_torch(name, settings, theirs):
    (ours, gradients), (others, _) = problem(), problem()
    optimizer = RuleOptimizer(ours, name, 0.01, weight_decay=0.1, **settings)
    torch.testing.assert_close(follow(optimizer, ours, gradients), follow(theirs(others), others, gradients))


@pytest.mark.parametrize(("make", "shape"), [(RuleOptimizer, (5, 7)), (ShardedOptimizer, (5, 128))])
def test_rowadam_is_adam_with_each_rows_mean_square(make, shape):
    torch.manual_seed(0)
    param, m, v, expected = torch.zeros(shape, requires_grad=True), 0, 0, 0
    optimizer = make([param], "rowadam", 0.01, weight_decay=0)
    for t in range(1, 30):
        g = torch.randn(shape) * torch.logspace(-8, 2, 5)[:, None]
        optimizer.zero_grad()
        (param * g).sum().backward()
        optimizer.step()
        m, v = 0.9 * m + 0.1 * g.double(), 0.99 * v + 0.01 * g.double().square().mean(1, keepdim=True)
        expected -= 0.01 * m / (1 - 0.9**t) / ((v / (1 - 0.99**t)).sqrt() + 1e-12)
    torch.testing.assert_close(param.detach(), expected.float())


def test_polar_express_lifts_singular_values_that_newton_schulz_leaves_small():
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(size, 8, dtype=torch.float64))[0] for size in (8, 20))
    x = (left * torch.logspace(0, -2.8, 8) @ right.T)[None]
    plain, polar = ((left.T @ rules.orthogonalize(x, each)[0] @ right).diag() for each in (False, True))
    assert plain.min() < 0.7 < 0.82 < polar.min() and polar.max() < 1.2


def test_a_lead_of_one_is_nesterov():
    (ours, gradients), (others, _) = problem(), problem()
    optimizer = RuleOptimizer(ours, "sgdm", 0.01, lead=1, weight_decay=0)
    # v + β(v − v_before) = βv + g, since v − βv_before = g
    nesterov = torch.optim.SGD(others, 0.01, 0.9, nesterov=True)
    torch.testing.assert_close(follow(optimizer, ours, gradients), follow(nesterov, others, gradients))


@pytest.mark.parametrize("size", [0.0, 1e-41, 1e-30, 1e25, 1e36])
@pytest.mark.parametrize("name", RULES)
def test_zeros_denormals_and_huge_gradients_give_the_right_step(name, size):
    param, gradient = torch.zeros(3, requires_grad=True), torch.tensor([size, -size, 0.0])
    reference = Reference(name, np.zeros(3))
    for _ in range(3):
        reference.step(gradient.double().numpy(), 0.5)
    ours = follow(RuleOptimizer([param], name, 0.5), [param], [gradient] * 3)
    np.testing.assert_allclose(ours, reference.w, rtol=5e-3, atol=1e-43)


@pytest.mark.parametrize("name", RULES)
def test_the_largest_float_leaves_weights_finite(name):
    param, gradient = torch.zeros(2, requires_grad=True), torch.full((2,), torch.finfo(torch.float32).max)
    settings = {"lead": 2} if "lead" in RULES[name].reads else {}
    ours = follow(RuleOptimizer([param], name, 1e-4, **settings), [param], [gradient, gradient, -gradient])
    assert ours.isfinite().all()


@given(st.lists(st.floats(0, 2.0**60, width=32), min_size=2), st.floats(0.01, 2), st.floats(0, 0.99))
def test_force_is_odd_and_monotone(values, p1, p2):
    x, h = torch.tensor(sorted(values)), Hyper(p1=p1, p2=p2)
    assert torch.equal(force(-x, h), -force(x, h))
    assert (force(x, h)[1:] >= force(x, h)[:-1] * (1 - 1e-4)).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"p1": 2.5}, r"p1 must be in \(0, 2\]"),
        ({"p2": 1}, r"p2 must be in \[0, 1\)"),
        ({"p2": float("nan")}, "p2 must be in"),
        ({"beta": 1}, r"beta must be in \[0, 1\)"),
        ({"c1": 0, "c2": 0}, "both 0"),
        ({"lr": -1}, "lr must be"),
        ({"eps": 1e-8}, "takes no eps"),
    ],
)
def test_bad_settings_are_refused_with_the_range(settings, message):
    with pytest.raises(ValueError, match=message):
        EFToM(problem()[0], **settings)


def test_groups_schedulers_and_closures():
    first, second = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    unused = torch.ones(2, requires_grad=True)
    groups = [{"params": [first, unused]}, {"params": [second], "p1": 2, "p2": 0, "lr": 0.2}]
    optimizer = EFT(groups, lr=0.1, p2=0.5, c2=0, weight_decay=0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def closure():
        optimizer.zero_grad()
        loss = 4 * (first.sum() + second.sum())
        loss.backward()
        return loss

    assert optimizer.step(closure) == 16
    scheduler.step()
    optimizer.step(closure)
    assert [first[0].item(), second[0].item(), unused[0].item()] == pytest.approx([1 - 0.15 * 2, 1 - 0.3, 1])
    with pytest.raises(ValueError, match="p2 must be"):
        optimizer.add_param_group({"params": [torch.ones(1, requires_grad=True)], "p2": 3})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [EFT, EFToM, PEFToM, SignSGD, Signum])
def test_state_dict_resumes_exactly(kind, dtype):
    params, gradients = problem(dtype, steps=10)
    optimizer, file = kind(params), io.BytesIO()
    follow(optimizer, params, gradients[:5])
    torch.save(optimizer.state_dict(), file)
    copies = copy.deepcopy(params)
    resumed = kind(copies, lr=123)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(follow(resumed, copies, gradients[5:]), follow(optimizer, params, gradients[5:]))


def test_small_steps_add_up_in_bf16_weights():
    param = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    ours = follow(Signum([param], lr=1e-4, weight_decay=0), [param], torch.ones(1000, 1))
    assert ours.item() == pytest.approx(0.9, abs=2**-8)


@needs_compiler
@pytest.mark.slowest
def test_fused_update_matches_eager_and_compiles_once():
    from torch._dynamo.utils import counters

    results, graphs = [], counters["stats"]["unique_graphs"]
    for fused in (False, True):
        params, gradients = problem(steps=10)
        gradients[:, :3] = torch.tensor([0, 1e-41, 1e20])
        optimizer = EFToM(params, fused=fused, lead=1)
        for gradient in gradients:
            optimizer.param_groups[0]["lr"] *= 0.9
            result = follow(optimizer, params, [gradient])
        results.append(result)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)
    assert counters["stats"]["unique_graphs"] == graphs + 1
