"""Figure 1 of the finite-time paper. It gives no learning rates, so each optimizer takes its best from a grid."""

import itertools
from typing import Any

import torch
from matplotlib.axes import Axes
from torch import Tensor

from eftdist.lab.descent import first_below, iterates, path
from eftdist.lab.problems import Quadratic, Rosenbrock
from eftdist.lab.results import Outcome, Table, cell, panels

STEPS, TARGET, FLOOR, SHARED_RATE = 5000, 1e-2, 1e-12, 1e-3
RATES = 10 ** torch.arange(-6, 1.1, 0.25, dtype=torch.float64)
POWERS = {"p1": 1.5, "p2": 0.5, "c1": 1.0, "c2": 1.0}  # those of table 1
METHODS: dict[str, tuple[str, dict[str, float]]] = {
    "GD": ("sgd", {}),
    "GD with momentum": ("sgdm", {}),
    "Adam": ("adamw", {}),
    "FxTS-GF": ("fxts", {"beta": 0.0}),
    "FxTS-GF(M)": ("fxts", {}),
    "EFT": ("eft", POWERS),
    "EFToM": ("eftom", POWERS),
    "PEFToM": ("peftom", {}),  # its defaults: with POWERS it would be EFToM at √10 times the rate
}


def losses_by_rate(problem: Rosenbrock | Quadratic, rule: str, settings: dict[str, float], steps: int) -> Tensor:
    """Returns the loss curve at each learning rate, as (rates, steps + 1)."""
    points = iterates(problem.gradient, problem.start.expand(len(RATES), -1), RATES[:, None], rule, **settings)
    return torch.stack([problem.loss(w) for w in itertools.islice(points, steps + 1)], -1)


def race(
    problem: Rosenbrock | Quadratic, steps: int, panel: Axes
) -> tuple[dict[str, Tensor], dict[str, Any], list[Table]]:
    """Runs every optimizer, and draws its loss on `panel`. Returns the paths, the results and their table."""
    paths, rules = {}, {}
    for label, (rule, settings) in METHODS.items():
        losses = losses_by_rate(problem, rule, settings, steps)
        # The mean log loss rewards both speed and a low floor.
        lr = float(RATES[losses.clamp(min=FLOOR).log().mean(-1).nan_to_num(torch.inf).argmin()])
        paths[label] = path(iterates(problem.gradient, problem.start, lr, rule, **settings), steps)
        loss = problem.loss(paths[label])
        rules[label] = {"lr": lr, "steps_to_target": first_below(loss, TARGET), "final_loss": float(loss[-1])}
        rules[label]["steps_at_shared_lr"] = first_below(losses[(RATES - SHARED_RATE).abs().argmin()], TARGET)
        panel.loglog(range(1, steps + 2), loss.cummin(0).values.clamp(min=FLOOR), label=label)
    panel.set(xlabel="step + 1", ylabel="least loss so far")
    panel.legend(fontsize=8, loc="lower left")
    table = Table(
        f"Each optimizer at its best learning rate, for {steps} steps",
        ["optimizer", "lr", f"steps to a loss of {TARGET:g}", "final loss", f"steps at lr {SHARED_RATE:g}"],
        [[label, *map(cell, row.values())] for label, row in rules.items()],
    )
    return paths, {"steps": steps, "target": TARGET, "rules": rules}, [table]


def rosenbrock(seed: int, steps: int = STEPS) -> Outcome:
    """Nothing here is random, so `seed` changes nothing."""
    problem = Rosenbrock()
    figure, (losses, *maps) = panels(3, 3)
    paths, results, tables = race(problem, steps, losses)
    x, y = torch.meshgrid(torch.linspace(-2, 2, 200), torch.linspace(-1, 3, 200), indexing="xy")
    heights = problem.loss(torch.stack([x, y], -1)).log10()
    for index, (panel, (label, points)) in enumerate(zip(maps, paths.items(), strict=True)):
        panel.contour(x, y, heights, levels=[-1, 0, 1, 2, 3], colors="silver", linewidths=0.7, linestyles="solid")
        panel.plot(*points.T, color=f"C{index}", linewidth=1)
        panel.plot(*problem.start, "ko", 1, 1, "k*", markersize=7)
        panel.set(title=f"{label}, from ● to ★", xlabel="x", ylabel="y", xlim=(-2, 2), ylim=(-1, 3))
    return Outcome(results, tables, {"rosenbrock": figure})


def quadratic(seed: int, steps: int = STEPS) -> Outcome:
    problem = Quadratic(seed)
    figure, (losses, *blocks) = panels(2, 2)
    paths, results, tables = race(problem, steps, losses)
    losses.set_title("The whole loss")
    for index, (panel, eigenvalues) in enumerate(zip(blocks, problem.EIGENVALUES, strict=True)):
        for points in paths.values():
            panel.loglog(range(1, steps + 2), problem.block_losses(points)[:, index].cummin(0).values.clamp(min=FLOOR))
        title = f"The block with eigenvalues {eigenvalues[0]:g} to {eigenvalues[-1]:g}"
        panel.set(title=title, xlabel="step + 1", ylabel="least loss so far")
    return Outcome(results, tables, {"quadratic": figure})
