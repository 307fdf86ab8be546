"""The validation loss of `local` with its defaults on 2, 4 and 8 nodes, against `dense`, on one global batch."""

from benchmarks.common import LARGER, Values, arguments, show, show_gap, small_run, val_losses

NODES = (2, 4, 8)


def main() -> None:
    parser = arguments(__doc__, steps=1000)
    parser.add_argument("--larger-steps", type=int, default=400)
    args = parser.parse_args()
    base, rows = small_run(args) | {"opt": "muon"}, []
    sizes: dict[str, Values] = {"small": {}, "larger": {"model": LARGER, "steps": args.larger_steps}}
    for name, size in list(sizes.items())[: 1 if args.smoke else None]:
        dense = val_losses(args.out / name, base | size, [{"seed": 0}])
        variants = [{"exchange": "local", "nproc": nodes} for nodes in NODES[: 1 if args.smoke else None]]
        cells = [
            f"{loss:.3f} ({show_gap([loss], dense)})" for loss in val_losses(args.out / name, base | size, variants)
        ]
        rows.append([name, f"{dense[0]:.3f}", *cells])
    show(args.out / "nodes_loss.json", ["model", "dense", *(f"{n} nodes" for n in NODES)][: len(rows[0])], rows)


if __name__ == "__main__":
    main()
