"""Times two nodes on a shaped link against one box, to the same loss. Needs root, and two otherwise idle cores.

These are real runs of `eftdist pretrain` with `modern`'s defaults, and the two nodes meet through the coordinator. Two
cores slow each other, as two boxes would not, so one box is always timed beside another run of the same length.

Neither side's rates are tuned. One box has a node's batch, and its time to the nodes' loss is interpolated between two
full schedules. Compiling is left out of all times, since a real run repays it many times over.
"""

import json
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from benchmarks.common import MODERN, Values, arguments, cost_on_line, run_all, shape, show, show_losses, small_run
from benchmarks.links.boxes import finish, start_box
from eftdist.run.checkpoint.run_folder import RunFolder
from eftdist.tools.experiments.network import Network
from eftdist.units import show_bytes

LINK = 2e6  # bits a second
LOCAL: Values = {"exchange": "local", "nodes": 2, "sync_every": 8, "share": 1}  # rows that moved would compile again
BOX_LENGTHS = (1.3, 1.9)  # times one node's tokens
SEEDS = (0, 1)


class Result(NamedTuple):
    loss: float
    seconds: float


def result_of(folder: Path) -> Result:
    _, first, *_, last = RunFolder(folder).metrics()  # the first turns compile too
    per_step = (last["seconds"] - first["seconds"]) / (last["step"] - first["step"])
    return Result(last["val_loss"], per_step * last["step"])


def on_two_nodes(out: Path, values: Values) -> Result:
    """Trains unless that has been done. sent.json gets the bytes that node 1 sent, by the kernel's counter."""
    if not (out / "sent.json").exists():
        out.mkdir(parents=True, exist_ok=True)
        with Network(2, LINK) as link:
            finish({node: start_box(link, node, values | LOCAL, out, own_core=True) for node in range(2)}, out)
            (out / "sent.json").write_text(json.dumps(link.bytes_sent(1)))
    return result_of(out / "node0")


def on_one_box(home: Path, values: Values, seeds: tuple[int, ...]) -> list[Result]:
    runs = {home / f"one-box-{values['steps']}-{seed}": values | {"seed": seed} for seed in seeds}
    run_all(runs, at_once=2)
    return [result_of(out) for out in runs]


def averaged(results: list[Result]) -> Result:
    return Result(mean(result.loss for result in results), mean(result.seconds for result in results))


def main() -> None:
    parser = arguments(__doc__, steps=1200)
    parser.add_argument("--rows", type=int, default=64, help="that each node takes in a step")
    args = parser.parse_args()
    model, seeds = (shape(32, 1, qk_norm=True), SEEDS[:1]) if args.smoke else (shape(128, 3, qk_norm=True), SEEDS)
    base = small_run(args) | MODERN | {"model": model, "compile": not args.smoke, "eval_every": 0}
    base |= {"log_every": max(1, args.steps // 20)}

    both = base | {"batch_size": 2 * args.rows}
    named = {"two nodes": [on_two_nodes(args.out / f"two-nodes-{seed}", both | {"seed": seed}) for seed in seeds]}
    for length in BOX_LENGTHS:
        values = base | {"batch_size": args.rows, "steps": round(length * args.steps)}
        named[f"one box, {length} times a node's tokens"] = on_one_box(args.out, values, seeds)
    rows = [
        [name, show_losses([each.loss for each in results]), ", ".join(f"{each.seconds:.1f}" for each in results)]
        for name, results in named.items()
    ]
    show(args.out / "two_boxes.json", ["", "validation loss", "seconds"], rows)

    nodes, short, long = map(averaged, named.values())
    seconds = cost_on_line(nodes.loss, (short.seconds, short.loss), (long.seconds, long.loss))
    tokens = cost_on_line(nodes.loss, (BOX_LENGTHS[0], short.loss), (BOX_LENGTHS[1], long.loss))
    sent = json.loads((args.out / "two-nodes-0/sent.json").read_text())
    print(f"The gain is {seconds / nodes.seconds:.2f} in time, and {tokens:.2f} in tokens.")
    print(f"A node sent {show_bytes(sent / args.steps)} a step.")


if __name__ == "__main__":
    main()
