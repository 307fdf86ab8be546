"""Times one device's step against transformers' Llama with fused AdamW, eager and compiled; then the update alone.

Each contender runs in a process of its own, on the same model, rows and precision. Tokens are real ones, not padding.
A shared CPU's speed drifts, so there the contenders take turns, a step each. A GPU's memory holds one at a time.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from multiprocessing import Pipe, active_children
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.common import SMALL, job_of, show
from eftdist import processes
from eftdist.exchange import ShardedOptimizer
from eftdist.launcher.hardware import peak_memory, probe
from eftdist.models.spec import model_spec
from eftdist.optim import EFToM
from eftdist.run.batches import Batcher
from eftdist.run.config.settings import parse
from eftdist.run.engines.sharded import ShardedEngine
from eftdist.run.job import Job
from eftdist.run.node_plan import Plan
from eftdist.run.plan.fitting import fitted
from eftdist.units import show_bytes


def timed(work: Callable[[], Any], device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def ours(job: Job, device: torch.device, compiled: bool, exchange: str) -> tuple[Any, int]:
    s = replace(job.settings, exchange=exchange)
    plan = fitted(Plan(s, job.machine, job.model, 1, 1, 1, compiled))
    model = job.model.build(torch.float32 if s.precision == "fp32" else torch.bfloat16, device, 0)
    alone: Any = SimpleNamespace(rank=0, size=1, ranks_per_node=1)  # all that an engine's step asks of a world of one
    engine = ShardedEngine(model, plan, alone, None)
    return lambda batch: engine.step(batch, 1e-4), plan.micro_batch


def peer(job: Job, device: torch.device, mode: str | None, rows: int) -> tuple[Any, int]:
    processes.keep_freed_memory(2**25)  # as eftdist's engine does on a CPU
    model = job.model.build(torch.float32, device, 0)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    forward = torch.compile(model, mode=mode) if mode else model

    def step(batch: Any) -> None:
        for ids, places, *_ in (micro_batch.to(device) for micro_batch in batch.micro_batches):
            labels = torch.full_like(ids, -100).view(-1).index_copy(0, places + 1, ids.view(-1)[places + 1])
            with torch.autocast(device.type, torch.bfloat16, enabled=job.settings.precision != "fp32"):
                loss = forward(input_ids=ids, labels=labels.view_as(ids), use_cache=False).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, rows


def contend(job: Job, make: Any, options: tuple[Any, ...], referee: Connection) -> None:
    """Takes a step whenever it is told to, and answers with the step's tokens a second and the peak of memory."""
    torch.set_num_threads(job.machine.cores)
    s, device = job.settings, torch.device("cuda" if job.machine.gpus else "cpu")
    step, rows = make(job, device, *options)
    batches = Batcher(0, 1, rows, device.type == "cuda").steps(job.corpus.stream().rows_at_once, range(1, s.steps + 1))
    for _, batch in batches:
        referee.recv()
        referee.send((batch.tokens / timed(partial(step, batch), device), peak_memory(device)))


def race(job: Job, contenders: dict[str, Any]) -> dict[str, list[tuple[float, int]]]:
    pipes, results = {}, {name: list[tuple[float, int]]() for name in contenders}
    for name, contender in contenders.items():
        pipes[name], theirs = Pipe()
        processes.start(contend, job, *contender, theirs, cuda=job.machine.gpus > 0)
        theirs.close()
    for _ in range(job.settings.steps):
        for name, pipe in pipes.items():
            try:
                pipe.send("step")
                results[name].append(pipe.recv())
            except (EOFError, OSError):
                raise SystemExit(f"{name} failed") from None
    for process in active_children():
        process.join()
    return results


def updates(model_name: Any, device: torch.device, out: Path) -> None:
    spec = model_spec(model_name, 128 if model_name is SMALL else 32_128, 256)
    weights = list(spec.build(torch.float32, device, 0).parameters())
    contenders: dict[str, Callable[[list[torch.Tensor]], Any]] = {
        "fused AdamW": lambda params: torch.optim.AdamW(params, 1e-6, fused=True),
        "EFToM.step()": lambda params: EFToM(params, 1e-6),
        "ShardedOptimizer, dense": lambda params: ShardedOptimizer(params, lr=1e-6, exchange="dense"),
        "ShardedOptimizer, onebit": lambda params: ShardedOptimizer(params, lr=1e-6, exchange="onebit"),
    }
    optimizers = {}
    for name, make in contenders.items():
        params = [weight.detach().clone().requires_grad_() for weight in weights]
        optimizers[name] = make(params)
        for param in params:
            param.grad = (torch.empty_like(param) if param.grad is None else param.grad).normal_(0, 1e-3)
    rounds = [{name: timed(each.step, device) for name, each in optimizers.items()} for _ in range(12)]
    medians = {name: statistics.median(seconds[name] for seconds in rounds[3:]) for name in optimizers}
    rows = [[name, f"{x * 1e3:.1f} ms", f"{x / medians['fused AdamW']:.2f}"] for name, x in medians.items()]
    show(out / "update.json", [f"update of {model_name}", "median", "against fused AdamW"], rows)


def main() -> None:
    machine = probe()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a corpus or a prepared folder")
    parser.add_argument("--out", type=Path, default=Path(tempfile.gettempdir()))
    parser.add_argument("--model", default="llama-350m" if machine.gpus else "llama-60m")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--tokenizer", default="t5")
    parser.add_argument("--pack", action="store_true")
    parser.add_argument("--steps", type=int, default=40 if machine.gpus else 6)
    parser.add_argument("--smoke", action="store_true", help="a tiny model, not compiled, only to see that it runs")
    args, warmup = parser.parse_args(), 10 if machine.gpus else 1
    names = ("data", "model", "tokenizer", "seq_len", "batch_size", "pack", "steps")
    flags = {name: getattr(args, name) for name in names} | {"eval_rows": 1}
    if args.smoke:
        flags |= {"model": SMALL, "tokenizer": "bytes"}
    job = job_of(parse(flags))
    rows = args.batch_size
    contenders: dict[str, Any] = {
        "transformers, eager": (peer, (None, rows)),
        "transformers, compiled": (peer, ("default", rows)),
    }
    if machine.gpus:
        modes = ("reduce-overhead", "max-autotune")
        contenders |= {f"transformers, compiled ({mode})": (peer, (mode, rows)) for mode in modes}
        contenders["eftdist, compiled, onebit"] = (ours, (True, "onebit"))
    else:  # Smaller micro-batches stay in a CPU's caches.
        few = max(1, 1024 // args.seq_len)
        contenders[f"transformers, eager, micro-batches of {few}"] = (peer, (None, few))
        contenders[f"transformers, compiled, micro-batches of {few}"] = (peer, ("default", few))
    contenders |= {"eftdist, eager": (ours, (False, "dense")), "eftdist, compiled": (ours, (True, "dense"))}
    contenders = {name: x for name, x in contenders.items() if not (args.smoke and "compiled" in name)}
    args.out.mkdir(parents=True, exist_ok=True)
    heats = [{name: each} for name, each in contenders.items()] if machine.gpus else [contenders]
    results = {name: steps[warmup:] for heat in heats for name, steps in race(job, heat).items()}
    medians = {name: statistics.median(speed for speed, _ in steps) for name, steps in results.items()}
    table, best_peer = [], max(median for name, median in medians.items() if name.startswith("transformers"))
    for name, median in medians.items():
        speeds, memory = zip(*results[name], strict=True)
        mfu = f"{median * job.model.flops_per_token / machine.peak_flops:.0%}" if machine.peak_flops else "–"
        spread = f"{min(speeds):,.0f} to {max(speeds):,.0f}"
        table.append([name, f"{median:,.0f}", spread, f"{median / best_peer:.2f}", mfu, show_bytes(max(memory))])
    step = f"{args.model}, {rows} × {args.seq_len} tokens, {job.settings.precision}"
    print(f"{step}, {machine.name}, torch {torch.__version__}")
    show(args.out / "step.json", ["", "tokens/s", "spread", "against the best peer", "MFU", "peak memory"], table)
    torch.set_num_threads(machine.cores)
    updates(SMALL if args.smoke else args.model, torch.device("cuda" if machine.gpus else "cpu"), args.out)


if __name__ == "__main__":
    main()
