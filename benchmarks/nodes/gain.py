"""Measures what 2, 4 and 8 nodes gain over one box, and compares `local` with published methods at the same bytes.

Every node does the same work whatever their number: --steps steps of 8 rows, with a round every 4 steps. So all runs
have one uplink. The gain is the tokens that one box needs to reach the same loss, over one node's tokens.

Every contender trains with Muon and gets four trials on seed 0: three learning rates, and one further change. Its best
trial then runs on three seeds. One box is tuned again at each length, and its further change is another batch size.
"""

import argparse
import json
import math
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from statistics import mean

import torch

from benchmarks.common import SEEDS, Values, arguments, cost_to_reach, job_of, run_name, show, show_losses, small_run
from benchmarks.nodes.methods import METHODS
from benchmarks.nodes.replicas import MICRO_BATCH, Replicas
from eftdist.run.config.settings import parse
from eftdist.tools.report import charts

TINY = {"hidden_size": 32, "intermediate_size": 88, "num_attention_heads": 2, "num_hidden_layers": 2}
VOCABULARY = 512
NODE_ROWS, SYNC_EVERY = MICRO_BATCH, 4
MUON: Values = {"opt": "muon", "lr": 2.4e-2, "beta": 0.96, "lead": 5}
RATE_STRIDE = 1.4
ONE_BOX = "one box"

# By method and number of nodes: the (outer_lr, outer_beta) of the first three trials, and those of the fourth.
OUTER_TRIALS = {
    ("local", 2): [(1.32, 0.0), (1.6, 0.0)],
    ("local", 4): [(1.74, 0.0), (2.1, 0.0)],
    ("local", 8): [(2.3, 0.0), (2.8, 0.0)],
    ("DiLoCo", 2): [(1.2, 0.0), (0.8, 0.5)],
    ("Streaming DiLoCo", 2): [(0.8, 0.5), (1.3, 0.0)],
    ("SparseLoCo", 2): [(1.4, 0.95), (1.0, 0.95)],
    ("Streaming DiLoCo", 8): [(1.1, 0.5), (2.0, 0.0)],
    ("SparseLoCo", 8): [(2.0, 0.95), (1.5, 0.95)],
    ("DiLoCo", 8): [(1.0, 0.5), (1.7, 0.0)],
}


def simulate(method: str, nodes: int, values: Values) -> float:
    """Trains one run and returns its validation loss. `values` are settings of `eftdist pretrain`."""
    values = dict(values)
    outer = {name: values.pop(name) for name in ("sync_every", "outer_lr", "outer_beta") if name in values}
    job = job_of(parse(values))
    replicas = Replicas(job, [job.settings.batch_size // nodes] * nodes)
    exchange = None if method == ONE_BOX else METHODS[method](replicas, **outer)
    for step in range(1, replicas.settings.steps + 1):
        replicas.step(step)
        if exchange:
            exchange.sync(step)
    loss = replicas.validation_loss(exchange.shared if exchange else replicas.weights[0])
    return loss if math.isfinite(loss) else math.inf


class Benchmark:
    """Keeps every run's loss in losses.json, so that it can be stopped and started again."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._smoke, self._path = args.smoke, args.out / "losses.json"
        self._steps: int = args.steps
        self._base = small_run(args, VOCABULARY) | {"model": TINY, "seq_len": 32, "compile": not args.smoke}
        self._base |= {"eval_rows": 8 if args.smoke else 1024}
        self._losses = json.loads(self._path.read_text()) if self._path.exists() else {}

    def loss(self, method: str, nodes: int, trial: Values, seed: int = 0) -> float:
        name = f"{method},nodes={nodes},seed={seed},{run_name(trial)}"
        if name not in self._losses:
            self._losses[name] = simulate(method, nodes, self._base | trial | {"seed": seed})
            self._path.write_text(json.dumps(self._losses, indent=1))
            print(name, f"{self._losses[name]:.4f}", flush=True)
        return self._losses[name]

    def tuned(self, method: str, nodes: int, first: Values, change: Values) -> tuple[Values, list[float]]:
        """Returns the best of four trials, and its loss on each seed."""
        if self._smoke:
            return first, [self.loss(method, nodes, first)]

        def score(trial: Values) -> float:
            return self.loss(method, nodes, trial)

        def at_rate(strides: int) -> Values:
            return first | {"lr": float(f"{first['lr'] * RATE_STRIDE**strides:.2g}")}

        third = at_rate(-2 if score(at_rate(-1)) < score(first) else 1)
        best = min(first, at_rate(-1), third, key=score)
        best = min(best, best | change, key=score)
        return best, [self.loss(method, nodes, best, seed) for seed in SEEDS]

    def on_nodes(self, method: str, nodes: int) -> tuple[Values, list[float]]:
        first, change = ({"outer_lr": lr, "outer_beta": beta} for lr, beta in OUTER_TRIALS[method, nodes])
        work = {"batch_size": nodes * NODE_ROWS, "steps": self._steps, "sync_every": SYNC_EVERY}
        return self.tuned(method, nodes, MUON | work | first, change)

    def on_one_box(self, length: float) -> tuple[Values, list[float]]:
        """Trains on `length` times one node's tokens."""

        def at_batch(multiple: int) -> Values:
            return {"batch_size": multiple * NODE_ROWS, "steps": max(1, round(length * self._steps / multiple))}

        return self.tuned(ONE_BOX, 1, MUON | at_batch(2), at_batch(1 if length < 2.5 else 3))


def lengths() -> Iterator[float]:
    return (round(2 ** (rung / 2), 2) for rung in count(1))


def draw(gains: dict[tuple[str, int], float], path: Path) -> None:
    curves = []
    for method in METHODS:
        found = {nodes: gain for (name, nodes), gain in gains.items() if name == method}
        if method == "local":
            curves.append(charts.curve("eftdist (local)", [1, *found], [1, *found.values()], "joined"))
        else:
            curves.append(charts.curve(method, found, found.values(), "dots"))
    curves.append(charts.reference("the limit", [1, 8], [1, 8]))
    gain = "one box's tokens to the same loss ÷ a node's"
    panel = charts.Panel("boxes", gain, curves, y_range=(0.8, 5), x_ticks=[1, 2, 4, 8])
    charts.draw(charts.Chart(path.stem, "What added boxes gain, at one uplink", [panel]), path)


def main() -> None:
    args = arguments(__doc__, steps=320).parse_args()
    torch.set_num_threads(1)
    benchmark, rows, gains = Benchmark(args), [], {}
    one_box = {1.0: benchmark.on_one_box(1.0)}
    for method, nodes in OUTER_TRIALS:
        best, losses = benchmark.on_nodes(method, nodes)
        for length in lengths():  # One box trains ever longer, until it is level with this contender.
            if args.smoke or length > 2 * nodes or mean(one_box[max(one_box)][1]) <= mean(losses):
                break
            one_box[length] = benchmark.on_one_box(length)
        gains[method, nodes] = cost_to_reach(mean(losses), {x: mean(found) for x, (_, found) in one_box.items()})
        settings = run_name({name: best[name] for name in ("lr", "outer_lr", "outer_beta")})
        rows.append([method, nodes, settings, show_losses(losses), f"{gains[method, nodes]:.2f}"])
    show(args.out / "gain.json", ["method", "nodes", "its best trial", "validation loss", "gain"], rows)
    rows = [[x, best["batch_size"], best["lr"], show_losses(losses)] for x, (best, losses) in one_box.items()]
    show(args.out / "one_box.json", ["one box's tokens ÷ a node's", "batch", "lr", "validation loss"], rows)
    draw(gains, args.out / "gain.png")


if __name__ == "__main__":
    main()
