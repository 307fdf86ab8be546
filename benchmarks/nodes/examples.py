"""The manual's examples as nodes of a project: two nodes against one, and nodes of unequal speeds.

Every run has its example's own rate and batch. One node trains for the project's length and for 0.6 of that length,
and the line through those losses gives the examples that one node needs for the loss of two.
"""

import argparse
import importlib
import json
import shutil
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from statistics import mean

import torch

from benchmarks.common import Values, cost_on_line, show, show_losses
from benchmarks.links.boxes import Hub, finish, log_of
from docs.examples import images
from eftdist import processes
from eftdist.exchange import LocalSteps

STEPS = {"images": 2000, "trainer": 1000, "sft_lora": 80}
SHORTER = 0.6
STEP_SECONDS = (0.01, 0.03)


def _run_example(name: str, arguments: list[str], log: Path) -> None:
    torch.set_num_threads(1)
    sys.argv = [name, *arguments]
    with log.open("w") as file, redirect_stdout(file), redirect_stderr(file):
        importlib.import_module(f"docs.examples.{name}").main()


def final_loss(name: str, nodes: int, steps: int, out: Path) -> float:
    kept = out / "result.json"
    if not kept.exists():
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir(parents=True)
        with Hub(out / "hub"):
            boxes = {}
            for node in range(nodes):
                arguments = [str(out / "hub/invite"), f"--steps={steps}", f"--out={out / f'model{node}'}"]
                boxes[node] = processes.start(_run_example, name, arguments, log_of(out, node), cuda=False)
            finish(boxes, out)
        results = [json.loads(log_of(out, node).read_text().splitlines()[-1]) for node in range(nodes)]
        kept.write_text(json.dumps(results))
    return json.loads(kept.read_text())[0]["loss"]


def _paced_loop(invite: Path | None, step_seconds: float, steps: int, result: Path) -> None:
    """A sleep stands for the device's work, so that the nodes' speeds are known and they share no core."""
    torch.set_num_threads(1)
    data, model, ends = images.digits(), images.make_model(), list[float]()
    inner = torch.optim.AdamW(model.parameters(), images.LR)
    optimizer = LocalSteps(inner, invite=invite, steps=steps) if invite else inner
    while not (optimizer.done if isinstance(optimizer, LocalSteps) else len(ends) == steps):
        pixels, labels = images.with_noise(*data, images.BATCH_SIZE)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(pixels), labels).backward()
        time.sleep(step_seconds)
        optimizer.step()
        ends.append(time.perf_counter())
    result.write_text(json.dumps((len(ends) - 1) * images.BATCH_SIZE / (ends[-1] - ends[0])))


def examples_a_second(invite: Path | None, steps: int, out: Path) -> list[float]:
    results = [out / f"pace{node}.json" for node in range(len(STEP_SECONDS))]
    boxes = {
        node: processes.start(_paced_loop, invite, seconds, steps, results[node], cuda=False)
        for node, seconds in enumerate(STEP_SECONDS)
    }
    finish(boxes, out)
    return [json.loads(result.read_text()) for result in results]


def unequal_speeds(out: Path, steps: int) -> list[list[str]]:
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    alone = examples_a_second(None, steps // 8, out)
    with Hub(out / "hub"):
        together = examples_a_second(out / "hub/invite", steps, out)
    return [
        [name, *(f"{pace:.0f}" for pace in paces), f"{sum(paces) / sum(alone):.0%}"]
        for name, paces in (("each alone, with plain AdamW", alone), ("in one project", together))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True, type=Path, help="finished runs in it are not repeated")
    parser.add_argument("--examples", nargs="*", default=list(STEPS), choices=list(STEPS))
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--smoke", action="store_true", help="one short trial of everything, only to see that it runs")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in args.examples:
        steps = 100 if args.smoke else STEPS[name]
        losses: Values = {}
        for nodes, share in ((1, SHORTER), (1, 1.0), (2, 1.0)):
            repeats = range(1 if args.smoke else args.repeats)
            folders = [args.out / f"{name}-{nodes}-{share}-{repeat}" for repeat in repeats]
            losses[f"{nodes}-{share}"] = [final_loss(name, nodes, round(share * steps), out) for out in folders]
        shorter, one, two = map(mean, losses.values())
        gain = 2 * cost_on_line(two, (SHORTER, shorter), (1.0, one))
        rows.append([name, str(steps), *map(show_losses, losses.values()), f"{gain:.2f}"])
    header = ["example", "steps", "one node, 0.6 of the steps", "one node", "two nodes", "two nodes are worth"]
    show(args.out / "examples.json", header, rows)
    paces = unequal_speeds(args.out / "speeds", 80 if args.smoke else 2000)
    show(args.out / "speeds.json", ["examples a second", "fast node", "slow node", "of their sum"], paces)


if __name__ == "__main__":
    main()
