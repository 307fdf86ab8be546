"""Compares the validation loss of `onebit` on four ranks with that of `dense` at its best look-ahead (--lead).

`dense` runs on one rank: the tests show that it gives the same curve on any number. `onebit` takes its default lead.
Both take the same learning rate, one at which seeds agree: a little higher, some seeds of either exchange end 5% above
the rest, which would hide a gap of 0.5%. The sign limit runs at two rates, since its gap depends on the rate.
"""

from benchmarks.common import SEEDS, Values, arguments, show, show_gap, show_losses, small_run, val_losses

SIGN_LIMIT: Values = {"opt": "eftom", "p1": 2, "p2": 0}
OPTIMIZERS: list[tuple[str, Values]] = [
    ("eftom", {"opt": "eftom", "lr": 4e-3}),
    *(("sign limit", SIGN_LIMIT | {"lr": lr}) for lr in (7e-4, 5e-4)),
]
LEADS = (0, 1, 2, 3)


def main() -> None:
    args = arguments(__doc__, steps=1000).parse_args()
    base, rows = small_run(args), []
    for name, optimizer in OPTIMIZERS[: 1 if args.smoke else None]:
        dense = optimizer | {"exchange": "dense", "nproc": 1, "precision": "fp32", "seed": 0}
        losses = val_losses(args.out, base, [dense | {"lead": lead} for lead in LEADS])
        best = {"lead": LEADS[losses.index(min(losses))]}
        print(name, "dense by lead:", *(f"{loss:.4f}" for loss in losses), flush=True)
        for precision in ("fp32", "bf16"):
            onebit = optimizer | {"exchange": "onebit", "nproc": 4}
            results = [
                val_losses(
                    args.out,
                    base,
                    [side | {"precision": precision, "seed": seed} for seed in SEEDS[: 1 if args.smoke else None]],
                )
                for side in (dense | best, onebit)
            ]
            gap = show_gap(results[1], results[0])
            rows.append([name, precision, optimizer["lr"], best["lead"], *map(show_losses, results), gap])
            print(rows[-1], flush=True)
    header = ["optimizer", "precision", "lr", "dense's lead", "dense", "onebit", "gap"]
    show(args.out / "onebit_loss.json", header, rows)


if __name__ == "__main__":
    main()
