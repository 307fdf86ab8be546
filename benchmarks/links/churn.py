"""Four nodes behind rate limits, through seeded kills, freezes, cuts and returns, against a run left alone. Needs root.

The coordinator has a namespace of its own. Faults come by the run's step, and always spare one node that trains. Every
message carries a checksum of its shared weights, and a node that sees two different ones ends with an error.
"""

import argparse
import json
import random
import re
import shutil
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil

from benchmarks.common import Values, arguments, show, small_run
from benchmarks.links.boxes import finish, log_of, move_in, start_box
from eftdist import processes
from eftdist.checkpoint.run_folder import RunFolder
from eftdist.experiments.network import Network
from eftdist.membership.channel import listen
from eftdist.membership.coordinator import Coordinator

NODES, RATE, TIMEOUT = 4, 50e6, 4
SECRET = b"known to this benchmark's nodes alone"
HANG_SECONDS = 120


def _coordinate(namespace: str, address: str) -> None:
    move_in(namespace, None)
    Coordinator(listen((address, 29_500)), SECRET, lambda line: None).run()


@contextmanager
def coordinated(nodes: int, rate: float, out: Path) -> Iterator[tuple[Network, Values]]:
    """A network with a coordinator on it, and the settings that lead there."""
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    (out / "secret").write_bytes(SECRET)
    with Network(nodes + 1, rate) as link:
        coordinator = processes.start(_coordinate, link.namespace(nodes), link.address(nodes), cuda=False)
        where = {"master_addr": link.address(nodes), "secret_file": str(out / "secret"), "rank_timeout": TIMEOUT}
        try:
            yield link, where | {"exchange": "local", "nodes": nodes, "min_nodes": 1}
        finally:
            coordinator.kill()
            coordinator.join()


def last_line(out: Path, node: int) -> Values:
    with suppress(OSError, ValueError, IndexError), (out / f"node{node}/metrics.jsonl").open("rb") as file:
        file.seek(max(0, file.seek(0, 2) - 4096))
        return json.loads(file.read().split(b"\n")[-2])
    return {"step": 0, "nodes": 0}


def set_cable(link: Network, node: int, state: str) -> None:
    subprocess.run(["ip", "-n", link.namespace("switch"), "link", "set", f"port{node}", state], check=True)


class Churn:
    def __init__(self, link: Network, values: Values, out: Path) -> None:
        self._link, self._values, self._out = link, values, out
        self.boxes: dict[int, BaseProcess] = {node: self._start(node) for node in range(NODES)}
        self.down: dict[int, tuple[str, int]] = {}  # the fault, and the run's step when it came
        self.events: Counter[str] = Counter()
        self.steps_while_cut = 0

    def _start(self, node: int) -> BaseProcess:
        return start_box(self._link, node, self._values, self._out, own_core=False)

    def _signal(self, node: int, action: str) -> None:
        box = psutil.Process(self.boxes[node].pid)
        for process in [box, *box.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                getattr(process, action)()

    def steps(self) -> dict[int, int]:
        return {node: last_line(self._out, node)["step"] for node in range(NODES)}

    def wait_for(self, step: int) -> None:
        reached, moved_at = 0, time.monotonic()
        while reached < step:
            time.sleep(0.05)
            if (now := max(self.steps().values())) > reached:
                reached, moved_at = now, time.monotonic()
            ended = [node for node, box in self.boxes.items() if box.exitcode and node not in self.down]
            if ended or time.monotonic() - moved_at > HANG_SECONDS:
                raise SystemExit(f"the run hangs at step {reached}, or nodes {ended} ended; see {self._out}")

    def strike(self, node: int, fault: str) -> None:
        # A save takes milliseconds here, so every other kill or freeze lies in wait for one.
        drafts, deadline = self._out / f"node{node}/checkpoints", time.monotonic() + 1.5 * (self.events.total() % 2)
        while fault != "cut" and time.monotonic() < deadline and not any(drafts.glob("*.partial")):
            time.sleep(0.001)
        set_cable(self._link, node, "down") if fault == "cut" else self._signal(node, fault)
        behind = self.steps()[node] < max(self.steps().values()) - 50
        self.events[fault + (" while joining" if behind else " in a save" * any(drafts.glob("*.partial")))] += 1
        self.down[node] = (fault, max(self.steps().values()))

    def restore(self, node: int) -> None:
        fault, step = self.down.pop(node)
        if fault == "cut":
            self.steps_while_cut = max(self.steps_while_cut, last_line(self._out, node)["step"] - step)
            set_cable(self._link, node, "up")
        elif fault == "suspend":
            self._signal(node, "resume")
        else:
            self.boxes[node].join()
            self.boxes[node] = self._start(node)
        self.events["return"] += 1

    def happen(self, chance: random.Random) -> None:
        steps = self.steps()
        spared = max((node for node in range(NODES) if node not in self.down), key=steps.__getitem__)
        targets = [node for node in range(NODES) if node != spared and node not in self.down]
        if self.down and (not targets or chance.random() < 0.7):
            self.restore(chance.choice(sorted(self.down)))
        else:
            self.strike(chance.choice(targets), chance.choice(["kill", "suspend", "cut"]))


def steps_lost(out: Path) -> int:
    """Gaps in a node's steps that no joining of its own explains, and steps that the run as a whole took twice."""
    lost = 0
    for node in range(NODES):
        log = log_of(out, node).read_text()
        joins = {int(step.replace(",", "")) for step in re.findall(r"Joined the run after step ([\d,]+)", log)}
        steps = [record["step"] for record in RunFolder(out / f"node{node}").metrics() if record["loss"]]
        lost += sum(after - before - 1 for before, after in pairwise(steps) if after - 1 not in joins)
        lost += log.count("Resuming after")
    return lost


def came_too_late(box: BaseProcess, log: Path) -> bool:
    """Waits for a node's end."""
    box.join(10 * HANG_SECONDS)
    return "finished without this node" in log.read_text()


def run(args: argparse.Namespace, events: int, out: Path) -> Values:
    with coordinated(NODES, RATE, out) as (link, where):
        values = small_run(args) | where | {"log_every": 1, "save_every": 25, "keep": 2, "compile": False}
        churn, chance = Churn(link, values, out), random.Random(0)
        try:
            for event in range(events):
                churn.wait_for(round(0.85 * args.steps * (event + chance.uniform(0.5, 1.5)) / events))
                churn.happen(chance)
            for node in list(churn.down):
                churn.restore(node)
            there = {node: box for node, box in churn.boxes.items() if not came_too_late(box, log_of(out, node))}
            finish(there, out, 0)
        finally:
            for box in churn.boxes.values():
                box.kill()
    models = {(out / f"node{node}/model/model.safetensors").read_bytes() for node in there}
    facts = {"events": dict(churn.events), "steps lost": steps_lost(out), "different models": len(models) - 1}
    facts |= {"nodes at the end": len(there)}
    loss = RunFolder(out / f"node{min(there)}").summary()["val_loss"]
    return facts | {"most steps of a node cut off": churn.steps_while_cut, "validation loss": round(loss, 4)}


def main() -> None:
    parser = arguments(__doc__, steps=3000)
    parser.add_argument("--events", type=int, default=100)
    args = parser.parse_args()
    churned = run(args, args.events, args.out / "churned")
    print(churned, flush=True)
    calm = churned if args.smoke else run(args, 0, args.out / "calm")
    show(args.out / "churn.json", ["", "with faults", "left alone"], [[key, churned[key], calm[key]] for key in calm])


if __name__ == "__main__":
    main()
