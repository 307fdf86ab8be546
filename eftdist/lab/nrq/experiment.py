"""Runs every study on SGD and on its SDE, and then the finite-time optimizers on the same problem."""

import functools
from dataclasses import asdict, replace

from matplotlib.figure import Figure

from eftdist.lab.nrq import crossing, dynamics, studies, theory
from eftdist.lab.nrq.studies import AS_PRINTED, TWO_LEVELS, Check, Simulator
from eftdist.lab.results import Outcome, Table, cell, panels

RULES = ("sgd", "eft", "eftom", "peftom", "signsgd", "signum")


def examine(simulator: Simulator) -> tuple[list[Check], Figure]:
    figure, axes = panels(3, 2)
    norms, risks, density, tails, sides, escape = axes
    checks = [
        *studies.approach(simulator, norms, risks),
        *studies.equilibrium(simulator, density),
        *studies.tail(simulator, tails, sides),
        *studies.escape(simulator, escape),
        *studies.scale_equivalence(simulator),
    ]
    figure.suptitle(f"The noisy Rayleigh quotient: {simulator.label}, {simulator.walkers} walkers")
    for panel in axes:
        panel.legend(fontsize=9)
    return checks, figure


def compare_rules(walkers: int, seed: int, steps: int = 9000) -> tuple[dict[str, dict[str, float]], Figure]:
    """Runs each optimizer with its default powers at SGD's rate and decay, and again after E.2.1's rescaling by 3."""
    figure, axes = panels(3)
    norm, settled = theory.equilibrium_norm(TWO_LEVELS), {}
    for rule in RULES:
        simulator = Simulator(rule, functools.partial(dynamics.optimizer, rule=rule), walkers, seed)
        trace = simulator.simulate(TWO_LEVELS, norm, 0.3, steps, every=30)
        scaled = simulator.simulate(studies.rescaled(TWO_LEVELS, 3), 9 * norm, 0.3, steps, every=30)
        settled[rule] = trace.settled() | {"risk_rescaled": scaled.settled()["risk"]}
        curves = (trace.norm.mean(1), trace.angle.square().mean(1).sqrt(), trace.risk)
        for panel, curve, name in zip(axes, curves, ("‖X‖²", "angular update", "risk"), strict=True):
            panel.semilogy(trace.steps, curve, label=rule, linewidth=1)
            panel.set(xlabel="step", ylabel=name)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(RULES))
    return settled, figure


def _table(title: str, checks: list[Check]) -> Table:
    rows = [[c.name, cell(c.measured), c.relation, cell(c.predicted), "yes" if c.holds else "NO"] for c in checks]
    return Table(title, ["check", "measured", "", "predicted", "holds"], rows)


def run(seed: int, walkers: int = 2000) -> Outcome:
    simulators = [Simulator("SGD", dynamics.optimizer, walkers, seed), Simulator("SDE", dynamics.sde, walkers, seed)]
    checks, figures = [], {}
    for simulator in simulators:
        found, figures[f"nrq-{simulator.label.lower()}"] = examine(simulator)
        checks += [replace(check, name=f"{simulator.label}: {check.name}") for check in found]
    found, figures["nrq-crossing"] = crossing.examine(simulators)
    groups: dict[str, list[Check]] = {"checks": [], "as_printed": []}
    for check in checks + found:
        groups["as_printed" if AS_PRINTED in check.name else "checks"].append(check)
    rules, figures["nrq-rules"] = compare_rules(walkers // 10, seed)
    tables = [
        _table("Measured against predicted", groups["checks"]),
        _table("Against the formulas that have an error, as the paper prints them", groups["as_printed"]),
        Table(
            f"Each optimizer in equilibrium, at lr {TWO_LEVELS.lr} and weight decay {TWO_LEVELS.decay}",
            ["optimizer", "‖X‖²", "angular update", "risk", "risk after E.2.1's rescaling"],
            [[rule, *map(cell, values.values())] for rule, values in rules.items()],
        ),
    ]
    results = {group: [asdict(c) | {"holds": c.holds} for c in checks] for group, checks in groups.items()}
    return Outcome(results | {"rules": rules}, tables, figures)
