"""Compares Muon with AdamW at two sizes, with the same number of trials; then compares variants of Muon.

Each optimizer tries its changes in turn, and keeps those that lower the mean loss of two seeds. The larger model starts
from the small one's best settings, and tunes the rate again. Results are of three seeds.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

from benchmarks.common import (
    LARGER,
    SEEDS,
    Values,
    arguments,
    length_to_reach,
    run_all,
    run_name,
    show,
    show_gap,
    show_losses,
    small_run,
    val_losses,
)

FIRST = {
    "adamw": {"opt": "adamw", "lr": 4e-3, "lead": 1, "clip": 1},
    "muon": {"opt": "muon", "lr": 8e-3, "beta": 0.9},
}
DECAY = {"weight_decay": 0.1, "no_decay": "norms,embeddings"}
FURTHER: dict[str, list[Values]] = {"adamw": [DECAY, {"beta2": 0.99}], "muon": [DECAY, {"clip": 1}]}
RATE_STRIDE = 1.5
_CANDIDATES = Path(__file__).with_name("candidates.py")


def seeded(out: Path, base: Values, variant: Values, seeds: tuple[int, ...]) -> list[float]:
    losses = val_losses(out, base, [variant | {"seed": seed} for seed in seeds])
    print(out.name, run_name(variant), show_losses(losses), flush=True)
    return losses


def with_rate(values: Values, factor: float) -> Values:
    return values | {"lr": float(f"{values['lr'] * factor:.2g}")}


def tune(losses: Any, start: Values, further: list[Values]) -> Values:
    """Tries two rates, then a third beyond the better of them, then each further change."""

    def score(values: Values) -> float:
        return mean(losses(values, SEEDS[:2]))

    higher = with_rate(start, RATE_STRIDE)
    third = with_rate(higher, RATE_STRIDE) if score(higher) < score(start) else with_rate(start, 1 / RATE_STRIDE)
    best = min(start, higher, third, key=score)
    for change in further:
        best = min(best, best | change, key=score)
    return best


def variations(muon: Values) -> dict[str, Values]:
    own = {name: muon | {"opt": f"{_CANDIDATES}:{name}", "lead": 1} for name in ("spectral", "normuon", "cautious")}
    # EFToM's step is about a fifth of its rate at these gradients, and the sign limit's is twice its rate.
    sign = muon | {"p1": 2, "p2": 0, "rest_lr": muon["lr"] / 10}
    return own | {"the sign limit on the rest": sign, "twice the rate on the rest": muon | {"rest_lr": 2 * muon["lr"]}}


def compare(
    args: argparse.Namespace, name: str, base: Values, starts: dict[str, Values], tunes_all: bool
) -> dict[str, Values]:
    losses = partial(seeded, args.out / name, base)
    seeds = SEEDS[:1] if args.smoke else SEEDS
    best = starts if args.smoke else {opt: tune(losses, starts[opt], FURTHER[opt] * tunes_all) for opt in starts}
    found = {opt: losses(values, seeds) for opt, values in best.items()}
    rows = [[opt, run_name(best[opt]), show_losses(found[opt]), show_gap(found[opt], found["muon"])] for opt in best]

    def adamw_at(factor: float) -> float:
        return mean(losses(best["adamw"] | ({"steps": round(factor * base["steps"])} if factor != 1 else {}), seeds))

    ratio = length_to_reach(mean(found["muon"]), adamw_at, 1.4, 1 if args.smoke else 4)
    onebit = losses(best["muon"] | {"exchange": "onebit", "nproc": 4}, seeds)
    rows += [["muon, onebit on 4 ranks", "", show_losses(onebit), show_gap(onebit, found["muon"])]]
    rows += [["adamw's steps to muon's loss", "", f"{ratio:.2f} times", ""]]
    show(args.out / f"{name}.json", [name, "settings", "validation loss", "against muon"], rows)
    return best


def search(args: argparse.Namespace, base: Values, muon: Values) -> None:
    """A change that is behind after two seeds gets no third."""
    losses, rows = partial(seeded, args.out / "small", base), []
    for name, values in variations(muon).items():
        seeds = SEEDS[:1] if args.smoke else SEEDS[:2]
        seeds = SEEDS if not args.smoke and mean(losses(values, seeds)) < mean(losses(muon, seeds)) else seeds
        found = losses(values, seeds)
        rows.append([name, show_losses(found), show_gap(found, losses(muon, seeds))])
    show(args.out / "search.json", ["change", "validation loss", "against muon"], rows)


def step_times(args: argparse.Namespace, base: Values, best: dict[str, Values]) -> None:
    """Times each optimizer three times, on one rank with all the cores. This needs an otherwise idle machine."""
    brief = base | {"steps": min(50, args.steps), "log_every": 5, "eval_rows": 2}
    runs = {args.out / "pace" / f"{opt}{n}": brief | best[opt] for n in range(1 if args.smoke else 3) for opt in best}
    seconds = [summary["step_seconds"] for summary in run_all(runs)]
    rows = [[opt, f"{median(seconds[index :: len(best)]) * 1e3:.0f} ms"] for index, opt in enumerate(best)]
    show(args.out / "pace.json", ["optimizer", "a step"], rows)


def main() -> None:
    parser = arguments(__doc__, steps=1000)
    parser.add_argument("--larger-steps", type=int, default=400)
    args = parser.parse_args()
    base = small_run(args)
    best = compare(args, "small", base, FIRST, tunes_all=True)
    search(args, base, best["muon"])
    if not args.smoke:
        starts = {opt: with_rate(values, 1 / RATE_STRIDE) for opt, values in best.items()}
        base |= {"model": LARGER, "steps": args.larger_steps}
        best = compare(args, "larger", base, starts, tunes_all=False)
    step_times(args, base, best)


if __name__ == "__main__":
    main()
