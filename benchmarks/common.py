"""The small model and corpus that the benchmarks share, and a way to run them."""

import argparse
import json
import math
import socket
from collections.abc import Callable, Iterator
from itertools import islice, pairwise
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from statistics import mean
from typing import Any, cast

import tokenizers

from eftdist.data.reading.pieces import Cursor, Reader
from eftdist.data.request import DataRequest
from eftdist.data.sources import find_source, local_choices
from eftdist.errors import Exit
from eftdist.launcher.hardware import probe
from eftdist.reporter import Reporter
from eftdist.run.checkpoint.run_folder import RunFolder
from eftdist.run.config.asked import Asked, read_config
from eftdist.run.config.settings import parse
from eftdist.run.job import Job, configure, make_job, planned_model
from eftdist.tools.experiments.runner import last_words, start_run

SMALL = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 2, "num_hidden_layers": 2}
LARGER = "llama-9m"  # 1.1M parameters with the BPE below
VOCABULARY = 1024
SEEDS: tuple[int, ...] = (0, 1, 2)

Values = dict[str, Any]
_OF_REAL_RUNS = ("data", "tokenizer", "seq_len", "batch_size", "eval_rows", "eval_every")
MODERN: Values = {name: value for name, value in read_config("modern").items() if name not in _OF_REAL_RUNS} | {
    "eval_at": []
}


def shape(width: int, layers: int, *, qk_norm: bool) -> Values:
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), width // 32) | {"head_dim": 32}
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    return {"model_type": "qwen3" if qk_norm else "llama"} | sizes | heads


def texts_of(data: str) -> Iterator[str]:
    request = DataRequest([data], "bytes", seq_len=2, pack=True, eval_rows=1)
    source = find_source(data, local_choices(data, None), request, None, Reporter())
    return (found.content for found in Reader(source.train, Cursor()).read(math.inf) if isinstance(found.content, str))


def arguments(description: str | None, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", required=True, help="local files of real text, such as a shard of C4")
    parser.add_argument("--out", required=True, type=Path, help="finished runs in it are not repeated")
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--smoke", action="store_true", help="one trial of everything, only to see that it runs")
    return parser


def small_run(args: argparse.Namespace, vocabulary: int = VOCABULARY) -> dict[str, Any]:
    """Returns the small model's settings. It gets its own BPE, since T5's output head would dwarf the rest of it."""
    path = args.out / "tokenizer.json"
    if not path.exists():
        bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
        bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        bpe.decoder = tokenizers.decoders.ByteLevel()
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=vocabulary, special_tokens=["</s>"], initial_alphabet=alphabet, show_progress=False
        )
        bpe.train_from_iterator(islice(texts_of(args.data), 5000), trainer)
        args.out.mkdir(parents=True, exist_ok=True)
        bpe.save(str(path))
    rows = {
        "data": args.data,
        "tokenizer": str(path),
        "seq_len": 64,
        "pack": True,
        "eval_rows": 8 if args.smoke else 512,
    }
    return {"model": SMALL, **rows, "steps": args.steps, "log_every": 50}


def job_of(values: dict[str, Any]) -> Job:
    """Prepares the data and the model for a benchmark that runs its own training loop."""
    settings = configure(Asked.read(None, values), probe(), 1, Reporter())
    return make_job(settings, probe(), planned_model(settings), Reporter())


def run_all(runs: dict[Path, Values], at_once: int = 1) -> list[dict[str, Any]]:
    """Trains each unfinished run, and returns every summary. A run that diverged counts as finished."""
    waiting = [out for out in runs if RunFolder(out).summary().get("status") not in ("done", "diverged")]
    machine, running = probe(), dict[int, tuple[BaseProcess, Path]]()
    threads = {"OMP_NUM_THREADS": str(max(1, machine.cores // at_once))} if at_once > 1 else {}
    while waiting or running:
        while waiting and len(running) < at_once:
            out = waiting.pop(0)
            log, values = out.with_name(f"{out.name}.log"), parse(runs[out] | {"out": str(out), "resume": True})
            process = start_run(values, log, cuda=machine.gpus > 0, environment=threads)
            running[process.sentinel] = (process, log)
        process, log = running.pop(cast(int, wait(list(running))[0]))
        process.join()
        if process.exitcode not in (Exit.DONE, Exit.DIVERGED):
            raise SystemExit(last_words(log))
    return [RunFolder(out).summary() for out in runs]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_name(variant: Values) -> str:
    return ",".join(f"{name}={Path(str(value)).name}" for name, value in sorted(variant.items()))


def val_losses(out: Path, base: Values, variants: list[Values]) -> list[float]:
    """Returns the final validation loss of each variant of `base`. Single-rank runs train in parallel."""
    runs = {out / run_name(variant): base | variant for variant in variants}
    alone = all(settings.get("nproc", 1) == 1 for settings in runs.values())
    summaries = dict(zip(runs, run_all(runs, probe().cores if alone else 1), strict=True))
    found = [summaries[out / run_name(variant)] for variant in variants]
    return [summary["val_loss"] if summary["status"] == "done" else math.inf for summary in found]


def cost_on_line(target: float, short: tuple[float, float], long: tuple[float, float]) -> float:
    """Returns the cost of `target` on the line through two (cost, loss) points, with cost on a log scale."""
    (short_cost, higher), (long_cost, lower) = short, long
    return short_cost * (long_cost / short_cost) ** ((higher - target) / (higher - lower))


def cost_to_reach(target: float, losses_by_cost: dict[float, float]) -> float:
    """Interpolates the tokens or time at which a full schedule ends at `target`, or NaN if no two runs straddle it."""
    for (short, higher), (long, lower) in pairwise(sorted(losses_by_cost.items())):
        if lower <= target < higher:
            return cost_on_line(target, (short, higher), (long, lower))
    return math.nan


def length_to_reach(
    target: float, loss_at: Callable[[float], float], first: float, tries: int = 4, stride: float = 1.2
) -> float:
    """Returns how many times as long a full schedule must be to end at `target`, or NaN if no two lengths straddle it.

    `loss_at` is called with 1, then with `first`, then in strides toward the target. The result is interpolated.
    """
    losses, factor = {1.0: loss_at(1.0)}, first
    for _ in range(tries):
        losses[factor] = loss_at(factor)
        above, below = ([x for x in losses if (losses[x] > target) == side] for side in (True, False))
        if above and below:
            return cost_to_reach(target, losses)
        factor = round(max(losses) * stride if above else min(losses) / stride, 2)
    return math.nan


def best_rate(loss_at: Callable[[float], float], first: float, smoke: bool = False, doublings: float = 0.5) -> float:
    """Moves from `first`, by `doublings` at a time, to a learning rate that beats both its neighbours."""

    def rate(rung: int) -> float:
        return float(f"{first * 2 ** (rung * doublings):.2g}")

    losses: dict[int, float] = {}
    best = 0
    while not smoke and (untried := [rung for rung in (best - 1, best, best + 1) if rung not in losses]):
        losses |= {rung: loss_at(rate(rung)) for rung in untried}
        best = min(losses, key=losses.__getitem__)
    return rate(best)


def show_losses(losses: list[float]) -> str:
    return ", ".join(f"{loss:.3f}" for loss in losses)


def show_gap(losses: list[float], baseline: list[float]) -> str:
    """Formats the relative gap between the means, over the seeds that `losses` has."""
    return f"{mean(losses) / mean(baseline[: len(losses)]) - 1:+.2%}"


def show(out: Path, header: list[str], rows: list[list[Any]]) -> None:
    """Prints a Markdown table, and keeps it as JSON."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    out.write_text(json.dumps([dict(zip(header, row, strict=True)) for row in rows], indent=1))
