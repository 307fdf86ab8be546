"""Weighs a smaller vocabulary, by bits a byte after the same arithmetic.

The larger vocabulary gives the output head the share of the work that GPT-2's has in `qwen3-60m`. The smaller one is to
it as 32k is to 50k, and trains for as many more steps as its smaller head pays for.
"""

import argparse

from benchmarks.common import MODERN, arguments, run_all, shape, show, show_losses, small_run
from eftdist.models.spec import model_spec

VOCABULARIES, SEEDS = (1792, 1152), (0, 1)


def main() -> None:
    args = arguments(__doc__, steps=1200).parse_args()
    model, rows = shape(64, 2, qk_norm=True), []
    flops = {size: model_spec(model, size, 64).flops_per_token for size in VOCABULARIES}
    for size in VOCABULARIES:
        own = argparse.Namespace(**vars(args) | {"out": args.out / str(size)})
        steps = round(args.steps * max(flops.values()) / flops[size])
        values = small_run(own, size) | MODERN | {"model": model, "batch_size": 32, "steps": steps}
        values |= {"compile": not args.smoke, "eval_rows": 8 if args.smoke else 4096}
        seeds = SEEDS[:1] if args.smoke else SEEDS
        summaries = run_all({own.out / f"seed-{seed}": values | {"seed": seed} for seed in seeds}, at_once=2)
        head_share = 6 * size * model["hidden_size"] / flops[size]
        bits = show_losses([summary["val_bits_per_byte"] for summary in summaries])
        rows.append([size, f"{head_share:.0%}", steps, bits])
    show(args.out / "vocabulary.json", ["vocabulary", "the head's share", "steps", "bits a byte"], rows)


if __name__ == "__main__":
    main()
