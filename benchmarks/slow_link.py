"""`onebit` against its peers over a real shaped link, with one CPU rank in each of two network namespaces. Needs root.

The target is the final validation loss of bf16 DDP after --steps. Every contender gets its best learning rate, and the
shortest cosine schedule (from 1 to 2 times --steps) that reaches the target. Those are found on an unshaped link, by
the worse of two seeds, since a high rate that wins on one can fail on the next. Then each is timed on the slow link,
and on one ten times as fast. Times leave out validation, and the first step, which compiles.
"""

import json
import statistics
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks import link_peers
from benchmarks.common import arguments, best_rate, show, small_run
from eftdist import processes
from eftdist.experiments.figures import figure, line_style
from eftdist.experiments.network import Network
from eftdist.experiments.nodes import run_on_nodes
from eftdist.reporter import Reporter
from eftdist.train.config import resolve
from eftdist.train.hardware import probe
from eftdist.train.job import make_job
from eftdist.train.run_folder import RunFolder
from eftdist.train.settings import parse
from eftdist.units import show_bit_rate, show_bytes

FIRST_RATES = {"adamw": 2e-3, "eftom": 4e-3}
STRETCHES = (1, 1.1, 1.25, 1.5, 2)
POWERSGD_RANKS = (2, 4, 8)
UNSHAPED = 1e11
TOLERANCE = 1.002  # of the target: compiled and eager runs differ by about this much


def measure(out: Path, base: dict[str, Any], name: str, rate: float, **settings: Any) -> dict[str, Any]:
    """`name` is a peer's, or EXCHANGE-RULE for ours."""
    result = out / (",".join([name, f"{rate:.0f}bit", *(f"{k}={v}" for k, v in sorted(settings.items()))]) + ".json")
    exchange, _, opt = name.partition("-")
    folder = result.with_suffix("")
    values = parse(base | settings | {"out": str(folder), "opt": opt or "adamw", "resume": True})
    if not result.exists() and opt:
        sent = run_on_nodes(values | {"exchange": exchange}, 2, rate, probe())
        result.write_text(json.dumps({"sent": sent, "records": RunFolder(folder).metrics()}))
    elif not result.exists():
        job = make_job(resolve(None, values, probe(), False, Reporter()), probe(), Reporter())
        with Network(2, rate) as link:
            places = [(rank, link.namespace(rank), link.address(0)) for rank in range(2)]
            ranks = [processes.start(link_peers.train, job, name, *place, folder, cuda=False) for place in places]
            for rank in ranks:
                rank.join()
            if any(rank.exitcode for rank in ranks):
                raise SystemExit(f"{name} failed")
            result.write_text(json.dumps({"sent": link.bytes_sent(0), "records": json.loads(folder.read_text())}))
    run = json.loads(result.read_text())
    records = run["records"]
    paces = [(b["seconds"] - a["seconds"]) / (b["step"] - a["step"]) for a, b in pairwise(records)]
    curve = [(r["seconds"] - records[0]["seconds"], r["val_loss"]) for r in records if "val_loss" in r]
    waits = [record["wait_seconds"] for record in records[1:] if "wait_seconds" in record]
    found = {"step": statistics.median(paces), "bytes": run["sent"] / records[-1]["step"], "curve": curve}
    print(result.stem, f"{found['step'] * 1e3:.1f} ms, loss {curve[-1][1]:.4f}", flush=True)
    return found | {"loss": curve[-1][1], "wait": statistics.median(waits) if waits else None}


def trial(run: Any, name: str, lr: float, steps: int) -> list[float]:
    """The final loss on the default seed, and on another."""
    return [run(name, UNSHAPED, compile=False, lr=lr, steps=steps, **seed)["loss"] for seed in ({}, {"seed": 1})]


def tuned_rate(run: Any, name: str, steps: int) -> float:
    first = FIRST_RATES["eftom" if name.endswith("eftom") else "adamw"]
    return best_rate(lambda lr: max(trial(run, name, lr, steps)), first)


def shortest(run: Any, name: str, lr: float, steps: int, targets: list[float]) -> dict[str, Any]:
    for stretch in STRETCHES:
        length = round(steps * stretch)
        if all(loss <= target for loss, target in zip(trial(run, name, lr, length), targets, strict=True)):
            return {"lr": lr, "steps": length}
    raise SystemExit(f"{name} did not reach the target in {length} steps")


def draw(results: dict[float, dict[str, Any]], target: float, path: Path) -> None:
    with figure(path, 1, 2, (11, 4.2)) as (page, axes):
        for axis, (rate, runs) in zip(axes, results.items(), strict=True):
            for index, (name, run) in enumerate(runs.items()):
                axis.plot(*zip(*run["curve"], strict=True), label=name, marker=".", **line_style(index))
            axis.axhline(target, color="gray", linewidth=0.8)
            axis.set(title=f"Two nodes at {show_bit_rate(rate)}", xlabel="seconds", ylabel="validation loss", xlim=0)
        page.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)


def main() -> None:
    args = arguments(__doc__, steps=400).parse_args()
    run = partial(measure, args.out, small_run(args) | {"log_every": 10, "eval_rows": 256})
    ddp = {"lr": tuned_rate(run, "ddp", args.steps), "steps": args.steps}
    targets = [loss * TOLERANCE for loss in trial(run, "ddp", **ddp)]
    target, chosen = targets[0], {"ddp": ddp, "zero1": ddp}  # one mathematics
    for name in ("onebit-eftom", "onebit-adamw"):
        chosen[name] = shortest(run, name, tuned_rate(run, name, args.steps), args.steps, targets)
    lr = tuned_rate(run, f"powersgd{POWERSGD_RANKS[len(POWERSGD_RANKS) // 2]}", args.steps)
    names = [f"powersgd{rank}" for rank in POWERSGD_RANKS]
    powers = {name: shortest(run, name, lr, args.steps, targets) for name in names}

    brief = partial(run, compile=True, lr=FIRST_RATES["adamw"], steps=60)
    free = {name: brief(name, UNSHAPED) for name in ("ddp", "dense-eftom", "onebit-eftom")}
    # DDP hides about half its compute behind the transfer, so this rate leaves it waiting for 90% of its step.
    slow = round(8 * free["ddp"]["bytes"] / (9.5 * free["ddp"]["step"]), -6)
    results, rows = {}, []
    for rate in (slow, 10 * slow):

        def time_to_target(name: str, rate: float = rate) -> float:
            return powers[name]["steps"] * run(name, rate, compile=False, lr=lr, steps=40)["step"]

        best = min(powers, key=time_to_target)
        results[rate] = {}
        for name, settings in (chosen | {best: powers[best]}).items():
            result = results[rate][name] = run(name, rate, compile=True, eval_every=20, **settings)
            reached = next((f"{time:.1f} s" for time, loss in result["curve"] if loss <= target), None)
            ended = f"not reached: {result['loss']:.3f} at {result['curve'][-1][0]:.1f} s"
            figures = [show_bytes(result["bytes"]), f"{result['step'] * 1e3:.1f} ms", reached or ended]
            rows.append([show_bit_rate(rate), name, settings["lr"], settings["steps"], *figures])
    show(args.out / "slow_link.json", ["link", "", "lr", "steps", "bytes a step", "step", f"to {target:.3f}"], rows)
    draw(results, target, args.out / "slow_link.png")
    ours = results[slow]["onebit-eftom"]
    print(f"bf16 DDP waits {1 - free['ddp']['step'] / results[slow]['ddp']['step']:.0%} of its step on the slow link")
    print(f"onebit's bytes over the time that it waits: {8 * ours['bytes'] / ours['wait'] / slow:.0%} of the link")
    print(f"unshaped, onebit's step is {free['onebit-eftom']['step'] / free['dense-eftom']['step']:.2f} of dense's")


if __name__ == "__main__":
    main()
