"""Does a second box pay? `local` against one box and four peers, over real shaped links, in equal time. Needs root.

`--part pace` times every contender on the first link, where bf16 DDP waits 70 times its compute, and `local` on others
too. It needs the machine to itself. `--part loss` then gives each contender the steps that fit into the time that
`local` takes for --steps, as a full schedule. Each gets three trials on seed 0, and its best runs on three seeds.
`local`, on both links, and one box then run four times as long, where one box may take `local`'s rate in place of its
own. Nothing is compiled, which gains little at this size.
"""

import argparse
import json
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import torch

from benchmarks.common import (
    SEEDS,
    Values,
    arguments,
    job_of,
    length_to_reach,
    run_all,
    run_name,
    show,
    show_gap,
    show_losses,
    small_run,
    val_losses,
)
from benchmarks.links import link_peers, round_peers
from benchmarks.links.boxes import delayed, finish, start_box
from eftdist import processes
from eftdist.checkpoint.run_folder import RunFolder
from eftdist.config.settings import parse
from eftdist.exchange import LocalSteps, ShardedOptimizer
from eftdist.experiments.network import Network
from eftdist.outer.messages import Delivery, Status
from eftdist.report.figures import figure
from eftdist.units import show_bit_rate, show_bytes

BATCH = 32
WAITS = 70  # times its compute, for bf16 DDP on the first link
LONG_RUN = 4  # times --steps
UNSHAPED = 1e11
MUON, ADAMW = {"opt": "muon", "lr": 1.2e-2}, {"opt": "adamw", "lr": 5e-3, "lead": 1, "clip": 1}
_OUTER = ("outer_lr", "outer_beta")


class Contender(NamedTuple):
    kind: str  # box, one of our exchanges, or a peer
    settings: Values
    trials: list[Values]  # changes to `settings`


_DILOCO: list[Values] = [
    {"outer_lr": 0.7, "outer_beta": 0.9},
    {"outer_lr": 0.7, "outer_beta": 0.5},
    {"outer_lr": 1, "outer_beta": 0},
]
_SPARSE = [{"outer_lr": lr, "outer_beta": 0.95} for lr in (1.0, 1.5, 2.2)]
_HALF: Values = {"batch_size": BATCH // 2}
CONTENDERS = {
    "local": Contender("local", MUON, [{}, {"lr": 8e-3}, {"lr": 1.8e-2}]),
    "one box": Contender("box", MUON, [{}, _HALF, _HALF | {"lr": 8e-3}]),
    "onebit, large batch": Contender(
        "onebit", MUON | {"batch_size": 4 * BATCH}, [{}, {"batch_size": 2 * BATCH}, {"lr": 1.8e-2}]
    ),
    "DiLoCo": Contender("diloco", ADAMW, _DILOCO),
    "DiLoCo with Muon": Contender("diloco", MUON, _DILOCO),
    "SparseLoCo": Contender("sparseloco", ADAMW, _SPARSE),
    "SparseLoCo with Muon": Contender("sparseloco", MUON, _SPARSE),
}
FITTED = {"--link": 1, "--link, ten times slower": 10}  # how much slower than the first link
PROJECTED = {"bf16 DDP": "ddp", "PowerSGD, rank 4": "powersgd4"}


def _on_link(kind: str, values: Values, link: Network, out: Path) -> list[dict[str, Any]]:
    if kind in ("local", "onebit", "dense"):
        own = values | {"exchange": kind, "nodes": 2}
        finish({node: start_box(link, node, own, out, own_core=True) for node in range(2)}, out)
        return RunFolder(out / "node0").metrics()
    outer = {name: values[name] for name in _OUTER if name in values}
    job = job_of(parse({name: x for name, x in values.items() if name not in outer} | {"out": str(out)}))
    train: Callable[..., None] = partial(round_peers.train, job, kind, outer)
    train = train if kind in round_peers.PEERS else partial(link_peers.train, job, kind)
    places = [(rank, link.namespace(rank), link.address(0), out / "records.json") for rank in range(2)]
    finish(dict(enumerate(processes.start(train, *place, cuda=False) for place in places)), out)
    return json.loads((out / "records.json").read_text())


def measure(home: Path, base: Values, kind: str, settings: Values, rate: float, round_trip: float = 0) -> Values:
    """One run's seconds a step, bytes a step by the kernel, and loss. The start is not timed."""
    out = home / f"{kind},{rate:.0f}bit,{round_trip}s,{run_name(settings)}"
    if not (out / "result.json").exists():
        out.mkdir(parents=True, exist_ok=True)
        sent = 0
        with nullcontext() if kind == "box" else Network(2, rate) as link:
            if link:
                with delayed(link, round_trip):
                    records, sent = _on_link(kind, base | settings, link, out), link.bytes_sent(0)
            else:
                run_all({out / "run": base | settings}, at_once=2)  # which gives it one thread, as a node has
                records = RunFolder(out / "run").metrics()
        last = records[-1]
        first = [record for record in records if record["step"] <= max(1, last["step"] / 5)][-1]
        pace = (last["seconds"] - first["seconds"]) / max(1, last["step"] - first["step"])
        result = {"step": pace, "bytes": sent / last["step"], "loss": last["val_loss"]}
        (out / "result.json").write_text(json.dumps(result))
    result = json.loads((out / "result.json").read_text())
    print(out.name, result, flush=True)
    return result


def _shape(contender: Contender, trial: Values) -> Values:
    """The settings of a trial that decide its pace."""
    return contender.settings | contender.trials[0] | {name: trial[name] for name in ("batch_size",) if name in trial}


def turn_seconds(base: Values) -> float:
    """Encoding each fragment and taking its outer step, for two nodes: a whole round's work."""
    torch.set_num_threads(1)
    model = job_of(parse(base)).model.build(torch.float32, torch.device("cpu"), 0)
    turns = LocalSteps(ShardedOptimizer(model.parameters(), fused=base["compile"]))._turns
    began = 0.0
    for turn in range(11 * len(turns.fragments)):
        began = time.perf_counter() if turn == len(turns.fragments) else began
        turns.count(1)
        payload = turns.compose(turn, Status()).to_bytes()
        turns.apply(Delivery({0: payload, 1: payload}))
    return (time.perf_counter() - began) / 10


def contenders(args: argparse.Namespace) -> dict[str, Contender]:
    if not args.smoke:
        return CONTENDERS
    return {name: x._replace(trials=x.trials[:1]) for name, x in CONTENDERS.items() if "with Muon" not in name}


def paces(args: argparse.Namespace, base: Values) -> Values:
    """What is bound by compute is timed three times, in turn with the others, and gives its median."""
    base = base | {"eval_rows": 2}

    def brief(steps: int) -> Values:
        return {"steps": min(steps, args.steps)}

    free = measure(args.out / "pace0", base, "ddp", ADAMW | brief(200), UNSHAPED)
    rate = 1e8 if args.smoke else round(8 * free["bytes"] / (WAITS * free["step"]), -4)
    runs: dict[str, tuple[str, Values, float, float]] = {}  # the kind, settings, rate and round trip
    for name, each in contenders(args).items():
        for shape in (_shape(each, trial) for trial in each.trials):
            steps = (440 if each.kind == "local" else 220) * BATCH // shape.get("batch_size", BATCH)
            steps = round_peers.DiLoCo.every if each.kind == "diloco" else steps  # a whole round
            runs[f"{name}/{run_name(shape)}"] = (each.kind, shape | brief(steps), rate, 0)
    for name, kind in PROJECTED.items():  # PowerSGD's first two steps are dense
        runs[name] = (kind, ADAMW | brief(5 if kind == "ddp" else 25) | {"log_every": 1}, rate, 0)
    runs["delayed"] = ("local", MUON | brief(440), rate, 0.1)
    for kind in ("local", "box"):  # where the update, which each node pays whole, is a smaller part of a step
        runs[f"{kind}, large batch"] = (kind, MUON | {"batch_size": 4 * BATCH, "log_every": 1} | brief(55), rate, 0)
    for name, slower in FITTED.items():
        runs[name] = ("local", MUON | {"link": f"{rate / slower / 1e3:.0f}kbit"} | brief(args.steps), rate / slower, 0)
    found: dict[str, list[Values]] = {name: [] for name in runs}
    for repeat in range(1 if args.smoke else 3):
        for name, run in runs.items():
            if not repeat or (run[0] in ("local", "box", "sparseloco") and name not in FITTED):
                found[name].append(measure(args.out / f"pace{repeat}", base, *run))
    medians = {name: sorted(each, key=lambda run: run["step"])[len(each) // 2] for name, each in found.items()}
    for name in FITTED:
        [folder] = (args.out / "pace0").glob(f"*{run_name(runs[name][1])}/node0")
        medians[name]["sync_every"] = RunFolder(folder).summary()["identity"]["sync_every"]
    return medians | {"rate": rate, "ddp_bytes": free["bytes"]}


def draw(finals: dict[str, list[float]], seconds: float, rate: float, path: Path) -> None:
    names = sorted(finals, key=lambda name: -mean(finals[name]))
    with figure(path, 1, 1, (8, 3.4)) as (_, [axis]):
        for row, name in enumerate(names):
            axis.plot(
                finals[name], [row] * len(finals[name]), "o", color="C0" if name == "local" else "gray", alpha=0.7
            )
        axis.set_yticks(range(len(names)), names)
        title = f"After {seconds:.0f} s, on a link of {show_bit_rate(rate)}. A dot is a seed."
        axis.set(title=title, xlabel="validation loss")


def compare(args: argparse.Namespace, base: Values, pace: Values) -> None:
    seeds, rate = SEEDS[:1] if args.smoke else SEEDS, pace["rate"]

    def pace_of(name: str, trial: Values) -> Values:
        return pace[f"{name}/{run_name(_shape(CONTENDERS[name], trial))}"]

    seconds = args.steps * pace_of("local", {})["step"]

    def losses(name: str, trial: Values, seeds: tuple[int, ...], factor: float = 1) -> list[float]:
        each, steps = CONTENDERS[name], max(1, round(factor * seconds / pace_of(name, trial)["step"]))
        variants = [each.settings | trial | {"steps": steps, "seed": seed} for seed in seeds]
        if each.kind == "box":
            return val_losses(args.out / "box", base, variants)
        return [measure(args.out / "loss", base, each.kind, variant, rate)["loss"] for variant in variants]

    rows, finals, best = [], {}, {}
    for name, each in contenders(args).items():
        best[name] = min(each.trials, key=lambda trial: losses(name, trial, seeds[:1]))
        finals[name], timed = losses(name, best[name], seeds), pace_of(name, best[name])
        figures = [show_bytes(timed["bytes"]), f"{timed['step'] * 1e3:.1f} ms", round(seconds / timed["step"])]
        rows.append([name, run_name(each.settings | best[name]), *figures, show_losses(finals[name])])
        print(rows[-1], flush=True)
    for name in PROJECTED:  # their few steps' bytes are mostly those of starting
        rows.append([name, "", "–", f"{pace[name]['step'] * 1e3:.1f} ms", round(seconds / pace[name]["step"]), "–"])
    show(args.out / "second_box.json", ["", "settings", "bytes a step", "step", "steps", "validation loss"], rows)
    draw(finals, seconds, rate, args.out / "second_box.png")

    ours, local = MUON | best["local"] | {"steps": args.steps}, pace_of("local", {})
    sent = measure(args.out / "loss", base, "local", ours | {"seed": 0}, rate)["bytes"]
    dense = val_losses(args.out / "box", base, [ours | {"seed": seed} for seed in seeds])

    def gain(found: list[float], length: int = 1) -> str:
        def box_at(factor: float) -> float:
            return mean(losses("one box", best["one box"], seeds, length * factor))

        return f"{length_to_reach(mean(found), box_at, 1.4, 1 if args.smoke else 4):.2f} times"

    large = pace["box, large batch"]["step"] / pace["local, large batch"]["step"]
    rows = [
        ["fewer bytes than bf16 DDP", f"{pace['ddp_bytes'] / sent:.0f} times"],
        ["tokens/s against one box at the same batch", f"{pace_of('one box', {})['step'] / local['step']:.2f} times"],
        [f"the same, at a batch of {4 * BATCH}", f"{large:.2f} times"],
        ["one box's time to the same loss", gain(finals["local"])],
        ["loss against dense, after the same steps", f"{show_gap(finals['local'], dense)} ({show_losses(dense)})"],
        ["tokens/s with 100 ms more round trip", f"{local['step'] / pace['delayed']['step'] - 1:+.1%}"],
        ["codec and outer step, of the time", f"{pace['round'] / round_peers.SYNC_EVERY / local['step']:.1%}"],
    ]

    def fitted(length: int) -> list[list[str]]:
        found = []
        for name, slower in FITTED.items():
            steps, every = max(1, round(length * seconds / pace[name]["step"])), pace[name]["sync_every"]
            runs = [ours | {"sync_every": every, "steps": steps, "seed": seed} for seed in seeds]
            ends = [measure(args.out / "loss", base, "local", run, rate / slower)["loss"] for run in runs]
            found.append([f"{name}: every {every} of {steps} steps", f"{gain(ends, length)} ({show_losses(ends)})"])
        return found

    rows += fitted(1)
    length = 1 if args.smoke else LONG_RUN
    rates = [best["one box"], best["one box"] | {"lr": ours["lr"]}]  # a longer run favours a lower one
    best["one box"] = min(rates, key=lambda trial: losses("one box", trial, seeds[:1], length))
    found, alone = (losses(name, best[name], seeds, length) for name in ("local", "one box"))
    against = f"{show_losses(found)} against {show_losses(alone)}"
    rows.append([f"one box's time, in {length * args.steps} steps", f"{gain(found, length)} ({against})"])
    rows += fitted(length)
    show(args.out / "second_box_targets.json", ["local", ""], rows)


def _time_a_round(base: Values, path: Path) -> None:
    path.write_text(json.dumps(turn_seconds(base)))


def main() -> None:
    parser = arguments(__doc__, steps=1000)
    parser.add_argument("--part", choices=["pace", "loss", "both"], default="both")
    args = parser.parse_args()
    base = small_run(args) | {"batch_size": BATCH, "log_every": 44, "compile": False}
    if args.part != "loss":
        found = paces(args, base)
        processes.start(_time_a_round, base, args.out / "round.json", cuda=False).join()
        found["round"] = json.loads((args.out / "round.json").read_text())
        (args.out / "paces.json").write_text(json.dumps(found, indent=1))
    if args.part != "pace":
        compare(args, base, json.loads((args.out / "paces.json").read_text()))


if __name__ == "__main__":
    main()
