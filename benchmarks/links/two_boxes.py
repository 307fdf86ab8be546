"""Times two nodes on a shaped link against one box, to the same loss. Needs root, and two otherwise idle cores.

These are real runs of `eftdist pretrain` on the small model, and the two nodes meet through the coordinator. Two cores
slow each other, as two boxes would not, so one box is always timed beside another run of the same length.

Each side gets two trials on seed 0, and its better one runs on three seeds. One box runs two full schedules, and its
time to the nodes' loss is interpolated between them.
"""

import json
import math
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from benchmarks.common import (
    SEEDS,
    Values,
    arguments,
    cost_to_reach,
    run_all,
    run_name,
    show,
    show_losses,
    small_run,
)
from benchmarks.links.boxes import finish, start_box
from eftdist.checkpoint.run_folder import RunFolder
from eftdist.experiments.network import Network
from eftdist.units import show_bytes

LINK = 2e6  # bits a second
NODE_ROWS = 8
MUON: Values = {"opt": "muon", "beta": 0.96, "lead": 5, "compile": False}
LOCAL: Values = {"exchange": "local", "nodes": 2, "batch_size": 2 * NODE_ROWS, "sync_every": 4}
LOCAL |= {"outer_lr": 1.32, "outer_beta": 0}
LOCAL_TRIALS: list[Values] = [{"lr": 1.2e-2}, {"lr": 8e-3}]
BOX_TRIALS: list[Values] = [{"batch_size": 2 * NODE_ROWS, "lr": 1.2e-2}, {"batch_size": 3 * NODE_ROWS, "lr": 1.6e-2}]
BOX_LENGTHS = (1.3, 1.9)  # times one node's tokens


class Result(NamedTuple):
    loss: float
    seconds: float


def result_of(folder: Path) -> Result:
    last = RunFolder(folder).metrics()[-1]
    return Result(last["val_loss"], last["seconds"])


def on_two_nodes(home: Path, base: Values, trial: Values) -> tuple[Result, int]:
    """Trains unless that has been done. Also returns the bytes that node 1 sent, by the kernel's counter."""
    out = home / run_name(trial)
    if not (out / "sent.json").exists():
        out.mkdir(parents=True, exist_ok=True)
        with Network(2, LINK) as link:
            finish({node: start_box(link, node, base | LOCAL | trial, out, own_core=True) for node in range(2)}, out)
            (out / "sent.json").write_text(json.dumps(link.bytes_sent(1)))
    return result_of(out / "node0"), json.loads((out / "sent.json").read_text())


def on_one_box(home: Path, base: Values, pair: list[Values]) -> list[list[Result]]:
    """Returns each trial's result at each length. The trials of one length run side by side."""
    results: list[list[Result]] = [[] for _ in pair]
    for length in BOX_LENGTHS:
        rows = length * NODE_ROWS * base["steps"]
        variants = [trial | {"steps": max(1, round(rows / trial["batch_size"]))} for trial in pair]
        run_all({home / run_name(variant): base | variant for variant in variants}, at_once=2)
        for own, variant in zip(results, variants, strict=True):
            own.append(result_of(home / run_name(variant)))
    return results


def seconds_to(target: float, results: list[Result]) -> float:
    return cost_to_reach(target, {result.seconds: result.loss for result in results})


def averaged(results: list[Result]) -> Result:
    return Result(mean(result.loss for result in results), mean(result.seconds for result in results))


def main() -> None:
    args = arguments(__doc__, steps=320).parse_args()
    base, seeds = small_run(args) | MUON, SEEDS[:1] if args.smoke else SEEDS
    nodes_home, box_home = args.out / "two-nodes", args.out / "one-box"

    trials = LOCAL_TRIALS[:1] if args.smoke else LOCAL_TRIALS
    local_best = min(trials, key=lambda trial: on_two_nodes(nodes_home, base, trial | {"seed": 0})[0].loss)
    runs = [on_two_nodes(nodes_home, base, local_best | {"seed": seed}) for seed in seeds]
    local = [result for result, _ in runs]

    tried = on_one_box(box_home, base, [trial | {"seed": 0} for trial in BOX_TRIALS])
    times = [seconds_to(local[0].loss, results) for results in tried]
    best = times.index(min(times, key=lambda seconds: math.inf if math.isnan(seconds) else seconds))
    by_seed = [tried[best], *on_one_box(box_home, base, [BOX_TRIALS[best] | {"seed": seed} for seed in seeds[1:]])]
    by_length = [list(results) for results in zip(*by_seed, strict=True)]

    named = {f"two nodes, {run_name(local_best)}": local}
    for length, results in zip(BOX_LENGTHS, by_length, strict=True):
        named[f"one box, {length} times a node's tokens, {run_name(BOX_TRIALS[best])}"] = results
    rows = [
        [name, show_losses([each.loss for each in results]), ", ".join(f"{each.seconds:.1f}" for each in results)]
        for name, results in named.items()
    ]
    show(args.out / "two_boxes.json", ["", "validation loss", "seconds"], rows)
    target = averaged(local)
    print(f"the gain in time is {seconds_to(target.loss, list(map(averaged, by_length))) / target.seconds:.2f}")
    print(f"a node sent {show_bytes(runs[0][1] / args.steps)} a step")


if __name__ == "__main__":
    main()
