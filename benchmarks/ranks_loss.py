"""Validation loss of `dense`, `onebit` and `vote` on 2, 8 and 32 real ranks, on one global batch, under Signum.

`dense` doesn't depend on the ranks, so it runs on one. It and `vote` (on 2 ranks) each get their best learning rate;
`onebit` takes that of `dense`, and both look ahead by 2.
"""

from benchmarks.common import arguments, best_rate, show, small_run, val_losses

FIRST_RATE = 2e-3


def main() -> None:
    args = arguments(__doc__, steps=300).parse_args()
    base = small_run(args) | {"opt": "signum", "batch_size": 32, "seq_len": 32}

    def tuned(**settings: object) -> tuple[float, float]:
        def loss_at(lr: float) -> float:
            return val_losses(args.out, base, [settings | {"lr": lr}])[0]

        return loss_at(lr := best_rate(loss_at, FIRST_RATE)), lr

    dense, lr = tuned(exchange="dense", lead=2)
    _, vote_lr = tuned(exchange="vote", nproc=2)
    print(f"lr {lr} for dense and onebit, {vote_lr} for vote", flush=True)
    rows = []
    for ranks in (2, 8, 32):
        sides = [{"exchange": "onebit", "lr": lr, "nproc": ranks}, {"exchange": "vote", "lr": vote_lr, "nproc": ranks}]
        losses = val_losses(args.out, base, sides)
        rows.append([ranks, f"{dense:.3f}", *(f"{loss:.3f} ({loss / dense - 1:+.1%})" for loss in losses)])
    show(args.out / "ranks_loss.json", ["ranks", "dense", "onebit", "vote"], rows)


if __name__ == "__main__":
    main()
