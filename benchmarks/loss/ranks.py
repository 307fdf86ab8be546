"""Compares the loss of `dense`, `onebit` and `vote` on 2, 8 and 32 real ranks, with Signum and one global batch.

`dense` doesn't depend on the ranks, so it runs on one, at the learning rate that is best on its worst seed. `onebit`
takes that rate, and both use --lead 2. `vote` is tuned on 2 ranks. It runs one seed, as do the 32 ranks, which are
slow on a few cores.
"""

from benchmarks.common import SEEDS, arguments, best_rate, show, show_gap, show_losses, small_run, val_losses

FIRST_RATE = 1e-3


def main() -> None:
    args = arguments(__doc__, steps=1000).parse_args()
    base = small_run(args) | {"opt": "signum", "batch_size": 32, "seq_len": 32}

    def losses(exchange: str, lr: float, **settings: object) -> list[float]:
        seeds = SEEDS[:1] if args.smoke or exchange == "vote" or settings.get("nproc") == 32 else SEEDS
        return val_losses(args.out, base, [settings | {"exchange": exchange, "lr": lr, "seed": seed} for seed in seeds])

    def cell(found: list[float]) -> str:
        return f"{show_losses(found)} ({show_gap(found, dense)})"

    lr = best_rate(lambda lr: max(losses("dense", lr, lead=2)), FIRST_RATE, args.smoke)
    dense = losses("dense", lr, lead=2)
    ours = {ranks: losses("onebit", lr, nproc=ranks) for ranks in (2, 8, 32)[: 1 if args.smoke else None]}
    vote_lr = best_rate(lambda lr: max(losses("vote", lr, nproc=2)), 2 * FIRST_RATE, args.smoke)
    print(f"lr {lr} for dense and onebit, {vote_lr} for vote", flush=True)
    rows = [[n, show_losses(dense), cell(found), cell(losses("vote", vote_lr, nproc=n))] for n, found in ours.items()]
    show(args.out / "ranks_loss.json", ["ranks", "dense", "onebit", "vote"], rows)


if __name__ == "__main__":
    main()
