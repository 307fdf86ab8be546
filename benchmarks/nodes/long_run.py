"""Measures what equal and unequal nodes gain over the fastest alone, in a run of 20 tokens a parameter.

These are real runs of `eftdist pretrain` with `modern`'s defaults, on one seed, and nothing is tuned. The nodes meet
through a coordinator on loopback. A node's rows a step stand for its speed, and together the nodes train on the tokens
of one box's full run. That box also runs a shorter schedule, to interpolate with.
"""

from pathlib import Path

from benchmarks.common import MODERN, Values, arguments, cost_on_line, free_port, run_all, shape, show, small_run
from benchmarks.links.boxes import finish, log_of
from eftdist.run.checkpoint.run_folder import RunFolder
from eftdist.run.config.settings import parse
from eftdist.tools.experiments.runner import start_run

SYNC_EVERY = 8
SHORTER = 0.6  # of the full run's tokens
STEPS = 5120  # of one box: 21M tokens, for 1.05M parameters
NODES = ["32,32,32,32", "32,16,16,8"]


def on_nodes(rows: list[int], values: Values, out: Path) -> float:
    """Trains unless that has been done, and returns the validation loss."""
    if RunFolder(out / "node0").summary().get("status") != "done":
        out.mkdir(exist_ok=True)
        meeting = {"master_addr": "127.0.0.1", "master_port": free_port(), "rank_timeout": 3600}
        values = values | meeting | {"exchange": "local", "nodes": len(rows), "sync_every": SYNC_EVERY}
        boxes = {}
        for node, share in enumerate(rows):
            own = parse(values | {"node_rank": node, "share": share, "out": str(out / f"node{node}"), "resume": True})
            boxes[node] = start_run(own, log_of(out, node), cuda=False, environment={"OMP_NUM_THREADS": "1"})
        finish(boxes, out, timeout=24 * 3600)
    return RunFolder(out / "node0").summary()["val_loss"]


def main() -> None:
    parser = arguments(__doc__, steps=STEPS)
    parser.add_argument("--nodes", nargs="+", default=NODES, help="each run's rows a step, by node")
    parser.add_argument("--rows", type=int, default=64, help="of one box's step")
    args = parser.parse_args()
    model = shape(32, 1, qk_norm=True) if args.smoke else shape(128, 3, qk_norm=True)
    base = small_run(args) | MODERN | {"model": model, "compile": not args.smoke}
    base |= {"batch_size": args.rows, "eval_rows": 8 if args.smoke else 2048}

    lengths = (1.0, SHORTER)
    runs = {args.out / f"one-box-{x}": base | {"steps": round(x * args.steps)} for x in lengths}
    one_box = {x: summary["val_loss"] for x, summary in zip(lengths, run_all(runs, at_once=2), strict=True)}
    table = [[args.rows, f"{x:.0%}", f"{loss:.4f}", "", ""] for x, loss in one_box.items()]
    for name in args.nodes:
        rows = [int(each) for each in name.split(",")]
        work = {"batch_size": sum(rows), "steps": round(args.steps * args.rows / sum(rows))}
        loss, limit = on_nodes(rows, base | work, args.out / f"nodes-{name}"), sum(rows) / max(rows)
        gain = limit * cost_on_line(loss, (SHORTER, one_box[SHORTER]), (1.0, one_box[1.0]))
        table.append([name, "100%", f"{loss:.4f}", f"{gain:.2f}", f"{limit:.2f}"])
    show(args.out / "long_run.json", ["rows a step", "tokens in all", "validation loss", "gain", "limit"], table)


if __name__ == "__main__":
    main()
