"""The validation loss of `onebit` on four ranks, against `dense` at its own best learning rate and lead.

`dense` runs on one rank: the tests show that it gives the same curve on any number. `onebit` is not tuned: it takes
the learning rate that was best for `dense`, and its default lead.
"""

from statistics import mean

from benchmarks.common import arguments, show, small_run, val_losses

RULES = {
    "eftom": ({"opt": "eftom"}, [4e-3, 8e-3, 16e-3]),
    "sign limit": ({"opt": "eftom", "p1": 2, "p2": 0}, [5e-4, 1e-3, 2e-3]),
}
SEEDS = (0, 1, 2)


def main() -> None:
    args = arguments(__doc__, steps=1000).parse_args()
    base, rows = small_run(args), []
    for name, (rule, rates) in RULES.items():
        dense = rule | {"exchange": "dense", "nproc": 1, "precision": "fp32", "seed": 0}
        grid = [{"lr": lr, "lead": lead} for lr in rates for lead in (1, 2)]
        losses = val_losses(args.out, base, [dense | point for point in grid])
        best = grid[losses.index(min(losses))]
        grid += [best | {"lead": lead} for lead in (0, 3)]
        losses = val_losses(args.out, base, [dense | point for point in grid])
        best = grid[losses.index(min(losses))]
        print(name, *(f"{point}: {loss:.4f}" for point, loss in zip(grid, losses, strict=True)), sep="\n  ", flush=True)
        for precision in ("fp32", "bf16"):
            onebit = rule | {"exchange": "onebit", "nproc": 4, "lr": best["lr"]}
            results = [
                val_losses(args.out, base, [side | {"precision": precision, "seed": seed} for seed in SEEDS])
                for side in (dense | best, onebit)
            ]
            shown = [", ".join(f"{loss:.3f}" for loss in side) for side in results]
            gap = f"{mean(results[1]) / mean(results[0]) - 1:+.2%}"
            rows.append([name, precision, best["lr"], best["lead"], *shown, gap])
            print(rows[-1], flush=True)
    show(args.out / "onebit_loss.json", ["rule", "precision", "lr", "dense's lead", "dense", "onebit", "gap"], rows)


if __name__ == "__main__":
    main()
