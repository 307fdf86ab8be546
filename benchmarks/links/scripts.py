"""Races `LocalSteps` against DDP, hivemind and one node alone, on the images example at 20 Mbit/s. Needs root.

Each contender gets its best of three learning rates at --steps a node. The target is the loss at which DDP then ends.
The others train half as long again, or shorter, until two lengths straddle the target. Times run from the first step
to the final model. hivemind takes part where it is installed.
"""

import argparse
import importlib.util
import json
import math
import os
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.common import Values, cost_to_reach, show
from benchmarks.links.boxes import Hub, finish, move_in
from docs.examples import images
from eftdist import processes
from eftdist.exchange import LocalSteps
from eftdist.tools.experiments.network import Network
from eftdist.units import show_bytes

RATE, UNSHAPED = 20e6, 1e11
LEARNING_RATES = (2e-3, 4e-3, 8e-3)
_HIVEMIND_STEPS_A_ROUND = 400  # a round must outlast the matchmaking, or the steps wait for the averaging


@dataclass(frozen=True)
class Box:
    node: int
    addresses: list[str]
    lr: float
    steps: int  # a node
    out: Path


def _step(model: nn.Module, optimizer: Any, data: tuple[torch.Tensor, torch.Tensor]) -> None:
    pixels, labels = images.with_noise(*data, images.BATCH_SIZE)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(pixels), labels).backward()
    optimizer.step()


def _timed_steps(box: Box, model: nn.Module, optimizer: Any, inner: torch.optim.Optimizer) -> float:
    """The rate goes to `inner`, since hivemind's optimizer shows only copies of its parameter groups."""
    data, began = images.digits(), time.perf_counter()
    for step in range(box.steps):
        inner.param_groups[0]["lr"] = box.lr * (1 - step / box.steps)
        _step(model, optimizer, data)
    return time.perf_counter() - began


def alone(box: Box, model: nn.Module) -> float:
    optimizer = torch.optim.AdamW(model.parameters())
    return _timed_steps(box, model, optimizer, optimizer)


def ddp(box: Box, model: nn.Module) -> float:
    os.environ["GLOO_SOCKET_IFNAME"] = "wire"
    dist.init_process_group("gloo", f"tcp://{box.addresses[0]}:29500", rank=box.node, world_size=2)
    return alone(box, nn.parallel.DistributedDataParallel(model))


def local_steps(box: Box, model: nn.Module) -> float:
    optimizer = LocalSteps(torch.optim.AdamW(model.parameters()), invite=box.out / "hub/invite", steps=2 * box.steps)
    data, _ = images.digits(), optimizer.progress  # the first use joins
    began = time.perf_counter()
    while not optimizer.done:
        optimizer.param_groups[0]["lr"] = box.lr * (1 - optimizer.progress)
        _step(model, optimizer, data)
    return time.perf_counter() - began


def hivemind_peer(box: Box, model: nn.Module) -> float:
    """Local updates with averaging in the background and in half precision, as hivemind advises for slow links."""
    hivemind, first_peer = importlib.import_module("hivemind"), box.out / "first-peer"
    while box.node and not first_peer.exists():
        time.sleep(0.05)
    known = [first_peer.read_text()] if box.node else []
    table = hivemind.DHT(known, host_maddrs=[f"/ip4/{box.addresses[box.node]}/tcp/0"], start=True)
    if not box.node:
        (box.out / "draft").write_text(str(table.get_visible_maddrs()[0]))
        (box.out / "draft").rename(first_peer)
    inner = torch.optim.AdamW(model.parameters())
    optimizer = hivemind.Optimizer(
        dht=table,
        run_id="images",
        optimizer=inner,
        batch_size_per_step=images.BATCH_SIZE,
        target_batch_size=2 * images.BATCH_SIZE * _HIVEMIND_STEPS_A_ROUND,
        use_local_updates=True,
        delay_state_averaging=True,
        matchmaking_time=0.5,
        averaging_timeout=3,
        averager_opts={"request_timeout": 0.25},
        tracker_opts={"min_refresh_period": 0.1, "default_refresh_period": 0.2, "max_refresh_period": 0.5},
        state_averaging_compression=hivemind.compression.Float16Compression(),
    )
    (box.out / f"ready{box.node}").touch()
    while len(list(box.out.glob("ready*"))) < 2:
        time.sleep(0.01)
    seconds = _timed_steps(box, model, optimizer, inner)
    optimizer.shutdown()
    table.shutdown()
    return seconds


CONTENDERS: dict[str, Callable[[Box, nn.Module], float]] = {
    "DDP": ddp,
    "LocalSteps": local_steps,
    "one node alone": alone,
    "hivemind": hivemind_peer,
}


def _train(name: str, box: Box, namespace: str) -> None:
    move_in(namespace, box.node)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = images.make_model()
    torch.manual_seed(1 + box.node)
    seconds = CONTENDERS[name](box, model)
    result = {"seconds": seconds, "loss": images.loss_on_fresh_noise(model)}
    (box.out / f"node{box.node}.json").write_text(json.dumps(result))


def measure(name: str, lr: float, steps: int, rate: float, folder: Path) -> Values:
    out = folder / f"{name},{lr},{steps},{rate:.0f}"
    if not (out / "result.json").exists():
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir(parents=True)
        with ExitStack() as stack:
            link = stack.enter_context(Network(3, rate))
            if name == "LocalSteps":
                stack.enter_context(Hub(out / "hub", link, 2))
            addresses, boxes = [link.address(0), link.address(1)], {}
            for node in range(1 if name == "one node alone" else 2):
                box = Box(node, addresses, lr, steps, out)
                boxes[node] = processes.start(_train, name, box, link.namespace(node), cuda=False)
            finish(boxes, out)
            result = json.loads((out / "node0.json").read_text()) | {"bytes": link.bytes_sent(0)}
        (out / "result.json").write_text(json.dumps(result))
    return json.loads((out / "result.json").read_text())


def cost_of(target: float, name: str, lr: float, steps: int, folder: Path, tries: int) -> list[float]:
    """Returns the seconds, and the bytes that one node sent."""
    runs = [measure(name, lr, steps, RATE, folder)]
    needs_more = runs[0]["loss"] > target
    while (runs[-1]["loss"] > target) == needs_more and len(runs) < tries:
        steps = round(steps * 1.5 if needs_more else steps / 1.5)
        runs.append(measure(name, lr, steps, RATE, folder))
    return [cost_to_reach(target, {run[cost]: run["loss"] for run in runs}) for cost in ("seconds", "bytes")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True, type=Path, help="finished runs in it are not repeated")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--smoke", action="store_true", help="one trial of everything, only to see that it runs")
    args = parser.parse_args()
    names = [name for name in CONTENDERS if name != "hivemind" or importlib.util.find_spec("hivemind")]
    rows, target = [], math.nan
    for name in names:
        rate = UNSHAPED if name == "DDP" and not args.smoke else RATE  # DDP's loss does not depend on the link
        rates = LEARNING_RATES[: 1 if args.smoke else None]
        losses = {lr: measure(name, lr, args.steps, rate, args.out)["loss"] for lr in rates}
        lr = min(losses, key=losses.__getitem__)
        if name == "DDP":
            run = measure(name, lr, args.steps, RATE, args.out)
            target, seconds, sent = run["loss"], run["seconds"], run["bytes"]
        else:
            seconds, sent = cost_of(target, name, lr, args.steps, args.out, 1 if args.smoke else 5)
        sent_text = "–" if name == "one node alone" or math.isnan(sent) else show_bytes(sent)
        rows.append([name, lr, f"{losses[lr]:.4f}", f"{seconds:.1f}", sent_text])
    header = ["contender", "lr", "loss at equal steps a node", "seconds to DDP's loss", "bytes that a node sent"]
    show(args.out / "scripts.json", header, rows)


if __name__ == "__main__":
    main()
