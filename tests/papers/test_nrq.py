import functools
import math
from dataclasses import replace

import pytest
import torch

from eftdist.papers.nrq import crossing, dynamics, experiment, studies, theory
from eftdist.papers.nrq.dynamics import Model
from eftdist.papers.nrq.studies import Check, Simulator


def test_without_noise_a_step_is_sgd_on_the_rayleigh_quotient():
    model, generator = replace(studies.SPREAD, sigma=0.0), torch.Generator().manual_seed(0)
    start = dynamics.place(model, 4, 2.0, 0.3, generator)
    _, stepped = (x for x, _ in zip(dynamics.optimizer(model, start, generator), range(2), strict=False))
    x = start.clone().requires_grad_()
    ((torch.tensor(model.eigenvalues) @ x**2) / (2 * (x**2).sum(0))).sum().backward()
    torch.optim.SGD([x], model.lr, weight_decay=model.decay).step()
    torch.testing.assert_close(stepped, x.detach())


def test_stationary_mean_is_the_ratio_of_kummer_functions():
    def kummer(a, b, z):
        term = total = 1.0
        for n in range(400):
            term *= (a + n) / (b + n) * z / (n + 1)
            total += term
        return total

    z = 3 / math.sqrt(0.001)  # 2κ
    f, probability = theory.stationary(Model())
    assert float(f @ probability) == pytest.approx(kummer(1.5, 6, z) / kummer(0.5, 5, z) / 10, rel=1e-6)


def test_on_a_flat_loss_decay_rates_are_those_of_the_sphere():
    unit = 0.001 / 9 / 2  # q²/2, times the Laplacian's eigenvalues l·(l + p − 2)
    assert theory.decay_rates(Model(eigenvalues=(1.0,) * 10)) == pytest.approx((9 * unit, 20 * unit), rel=1e-3)


def test_the_printed_kramers_rate_is_twice_the_eigenvalue_in_deep_wells():
    model = Model(sigma=1.0, decay=0.1)
    assert theory.kramers_rate(model) / theory.decay_rates(model)[0] == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("model", [studies.SHALLOW, crossing.with_angular_update(0.08), Model(eigenvalues=(1.0,) * 10)])
def test_inverse_iteration_finds_the_first_eigenvalue(model):
    assert theory.slowest_rate(model) == pytest.approx(theory.decay_rates(model)[0], rel=2e-3)


@pytest.mark.parametrize("p, power", [(3, 0.5), (6, -1), (10, -3)])
def test_the_power_of_a_small_angular_update_depends_on_the_dimension(p, power, monkeypatch):
    model = replace(studies.SHALLOW, eigenvalues=(0.0,) + (1.0,) * (p - 1))
    monkeypatch.setattr(crossing, "SHALLOW", model)
    barrier = math.sqrt(p - 1) / 2
    assert theory.small_update_law(model) == pytest.approx((barrier, power))
    assert crossing.fit() == (pytest.approx(power, abs=0.1), pytest.approx(barrier, rel=1e-3))


def test_the_bound_over_time_ends_at_its_equilibrium_form():
    steps = torch.arange(0.0, 8000, 10, dtype=torch.float64)
    least = theory.least_risk(studies.SPREAD, 20.0, 0.5, steps, theory.PRINTED)
    assert float(least[-1]) == pytest.approx(theory.risk_limit(studies.SPREAD, 1.5), rel=1e-4)


@pytest.mark.parametrize(
    "measured, relation, holds",
    [(1.05, "≈", True), (0.8, "≈", False), (0.5, "≤", True), (1.2, "≤", False), (2.0, "≥", True), (0.8, "≥", False)],
)
def test_a_check_can_fail_in_each_direction(measured, relation, holds):
    assert Check("", measured, relation, 1.0, 0.1).holds is holds


@pytest.mark.slowest
def test_sgd_and_its_sde_meet_the_theory_and_not_its_misprints(monkeypatch):
    monkeypatch.setattr(experiment, "compare_rules", functools.partial(experiment.compare_rules, steps=300))
    with torch.inference_mode():
        results = experiment.run(0, walkers=1000).results
    assert [check["name"] for check in results["checks"] if not check["holds"]] == []
    for label in ("SGD", "SDE"):
        names = " ".join(check["name"] for check in results["checks"] if check["name"].startswith(label))
        assert all(source in names for source in ("B.1.4", "C.0.3", "D.1.1", "D.3", "D.4.1", "D.4.6", "E.1.1", "E.2.1"))
    assert all(check["holds"] == ("upper bound" in check["name"]) for check in results["as_printed"])
    assert results["rules"]["eft"]["norm"] > 2 * results["rules"]["sgd"]["norm"]


def test_scale_equivalence_fails_for_eft():
    (check,) = studies.scale_equivalence(Simulator("", functools.partial(dynamics.optimizer, rule="eft"), 100, 0))
    assert not check.holds
