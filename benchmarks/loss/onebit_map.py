"""Finds where `onebit`'s gap to `dense` is wide, with EFToM in bf16 on four ranks and one change at a time.

`dense` takes a lead of 1, and `onebit` its default. The first case has three seeds, and the others two.
"""

from benchmarks.common import SEEDS, SMALL, Values, arguments, show, show_gap, show_losses, small_run, val_losses

LR = 2.5e-3
SIDES: list[Values] = [{"exchange": "dense", "lead": 1}, {"exchange": "onebit", "nproc": 4}]


def main() -> None:
    args = arguments(__doc__, steps=1200).parse_args()
    base, rows = small_run(args), list[list[str]]()
    first = base | {"model": SMALL | {"num_hidden_layers": 3}, "tokenizer": "bytes", "precision": "bf16", "lr": LR}
    changes: dict[str, Values] = {
        "3 layers, bytes": {},
        "the BPE": {"tokenizer": base["tokenizer"]},
        "half the steps": {"steps": args.steps // 2},
        "2 layers": {"model": SMALL},
        "half the rate": {"lr": LR / 2},
    }
    for name, change in list(changes.items())[: 1 if args.smoke else None]:
        seeds = SEEDS[: 1 if args.smoke else 2 if change else None]
        dense, onebit = (
            val_losses(args.out / name, first | change, [side | {"seed": seed} for seed in seeds]) for side in SIDES
        )
        rows.append([name, show_losses(dense), show_losses(onebit), show_gap(onebit, dense)])
        print(rows[-1], flush=True)
    show(args.out / "onebit_map.json", ["case", "dense", "onebit", "gap"], rows)


if __name__ == "__main__":
    main()
