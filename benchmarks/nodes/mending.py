"""Blows a project up and leaves it alone, and then runs healthy projects whose losses have spikes."""

import random
import shutil
from collections.abc import Collection
from functools import partial
from pathlib import Path

from benchmarks.common import Values, arguments, show, small_run
from benchmarks.links.boxes import Hub, finish, log_of
from eftdist.run.checkpoint.run_folder import RunFolder
from eftdist.run.config.schedule import LrSchedule
from eftdist.run.config.settings import parse
from eftdist.tools.experiments.runner import start_run

_BLOW_UP_STEPS, _BLOW_UP_FACTOR = 20, 1000
_SPIKES, _SPIKE_FACTOR = 3, 30


def raise_the_rate(steps: Collection[int], factor: float, folder: Path) -> None:
    """Multiplies the learning rate of these steps, in this process and in the first stage alone."""
    usual = LrSchedule.rate

    def rate(schedule: LrSchedule, step: int) -> float:
        is_struck = step in steps and not (folder / "stages").exists()
        return usual(schedule, step) * (factor if is_struck else 1)

    LrSchedule.rate = rate  # type: ignore[method-assign, assignment]


def run_project(values: Values, nodes: int, out: Path, steps: Collection[int], factor: float) -> tuple[Values, float]:
    """Returns the project's last status, and the most that a logged loss rose above the lowest before it."""
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    with Hub(out / "hub") as hub:
        boxes = {}
        for node in range(nodes):
            folder = out / f"node{node}"
            own = parse(values | {"invite": str(out / "hub/invite"), "nodes": nodes, "out": str(folder)})
            strike = partial(raise_the_rate, steps, factor, folder)
            boxes[node] = start_run(
                own, log_of(out, node), cuda=False, environment={"OMP_NUM_THREADS": "1"}, enter=strike
            )
        finish(boxes, out)
        status = hub.status()
    assert status
    first_stage = next(iter(sorted(out.glob("node0/stages/1-*"))), out / "node0")
    losses = [line["loss"] for line in RunFolder(first_stage).metrics() if line["loss"]]
    rise = max(loss - min(losses[: index + 1]) for index, loss in enumerate(losses))
    return status | {"val_loss": RunFolder(out / "node0").summary()["val_loss"]}, rise


def main() -> None:
    args = arguments(__doc__, steps=1000).parse_args()
    base = small_run(args) | {"opt": "adamw", "lr": 2.8e-3, "sync_every": 8, "log_every": 1, "compile": False}
    blow_up = range(args.steps // 2, args.steps // 2 + _BLOW_UP_STEPS)
    rows = []
    for name, steps in (("undisturbed", ()), ("blown up", blow_up)):
        status, rise = run_project(base, 2, args.out / name, steps, _BLOW_UP_FACTOR)
        repeated = sum(stage["last_step"] - stage["kept_until"] for stage in status["stages"])
        rows.append([name, f"{rise:.2f}", status["stage"] - 1, repeated, f"{status['val_loss']:.3f}"])
    for seed in range(1 if args.smoke else 10):
        spikes = random.Random(seed).sample(range(args.steps // 5, args.steps), _SPIKES)
        values = base | {"seed": seed, "batch_size": 4, "eval_rows": 8}
        status, rise = run_project(values, 1, args.out / f"spiky-{seed}", spikes, _SPIKE_FACTOR)
        rows.append([f"spiky, seed {seed}", f"{rise:.2f}", status["stage"] - 1, "", f"{status['val_loss']:.3f}"])
    header = ["run", "largest rise of the loss", "times gone back", "steps taken again", "validation loss"]
    show(args.out / "mending.json", header, rows)


if __name__ == "__main__":
    main()
