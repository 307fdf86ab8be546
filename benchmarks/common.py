"""The small model and corpus that the benchmarks share, and a way to run them."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any

import tokenizers

from eftdist.checkpoint.run_folder import RunFolder
from eftdist.cluster.hardware import probe
from eftdist.config.overrides import Overrides
from eftdist.config.settings import parse
from eftdist.data.sources import find_source
from eftdist.experiments.runner import last_words, start_run
from eftdist.reporter import Reporter
from eftdist.train.job import Job, configure, make_job, planned_model

SMALL = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 2, "num_hidden_layers": 2}
VOCABULARY = 1024


def arguments(description: str | None, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", required=True, help="local files of real text, such as a shard of C4")
    parser.add_argument("--out", required=True, type=Path, help="finished runs in it are not repeated")
    parser.add_argument("--steps", type=int, default=steps)
    return parser


def small_run(args: argparse.Namespace) -> dict[str, Any]:
    """Settings for the small model. Under T5's 32,100 tokens it would be all head, so it gets a BPE of its own."""
    path = args.out / "tokenizer.json"
    if not path.exists():
        bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
        bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        bpe.decoder = tokenizers.decoders.ByteLevel()
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=VOCABULARY, special_tokens=["</s>"], initial_alphabet=alphabet, show_progress=False
        )
        documents = find_source(args.data, None, "text", Reporter()).train[0].documents()
        bpe.train_from_iterator((text for text, _ in zip(documents, range(5000), strict=False)), trainer)
        args.out.mkdir(parents=True, exist_ok=True)
        bpe.save(str(path))
    rows = {"data": args.data, "tokenizer": str(path), "seq_len": 64, "pack": True, "eval_rows": 512}
    return {"model": SMALL, **rows, "steps": args.steps, "log_every": 50}


def job_of(values: dict[str, Any]) -> Job:
    """For a benchmark that takes the steps itself."""
    settings = configure(Overrides.read(None, values), probe(), 1, Reporter())
    return make_job(settings, probe(), planned_model(settings), Reporter())


def run_all(runs: dict[Path, dict[str, Any]], at_once: int = 1) -> list[dict[str, Any]]:
    """Trains into each folder, unless that has been done, and gives the summaries."""
    waiting = [out for out in runs if not RunFolder(out).finished()]
    machine = probe()
    threads = {"OMP_NUM_THREADS": str(max(1, machine.cores // at_once))} if at_once > 1 else {}
    for first in range(0, len(waiting), at_once):
        started = {}
        for out in waiting[first : first + at_once]:
            log, values = out.with_name(f"{out.name}.log"), parse(runs[out] | {"out": str(out), "resume": True})
            started[log] = start_run(values, log, cuda=machine.gpus > 0, environment=threads)
        for log, process in started.items():
            process.join()
            if process.exitcode:
                raise SystemExit(last_words(log))
    return [RunFolder(out).summary() for out in runs]


def val_losses(out: Path, base: dict[str, Any], variants: list[dict[str, Any]]) -> list[float]:
    """The final validation loss of each variant of `base`. Runs of one rank go side by side."""
    runs = {out / ",".join(f"{k}={v}" for k, v in sorted(variant.items())): base | variant for variant in variants}
    alone = all(settings.get("nproc", 1) == 1 for settings in runs.values())
    return [summary["val_loss"] for summary in run_all(runs, probe().cores if alone else 1)]


def best_rate(loss_at: Callable[[float], float], first: float) -> float:
    """Moves from `first` by factors of √2, to a learning rate that beats both its neighbours."""

    def rate(rung: int) -> float:
        return float(f"{first * 2 ** (rung / 2):.2g}")

    losses: dict[int, float] = {}
    best = 0
    while untried := [rung for rung in (best - 1, best, best + 1) if rung not in losses]:
        losses |= {rung: loss_at(rate(rung)) for rung in untried}
        best = min(losses, key=losses.__getitem__)
    return rate(best)


def show_losses(losses: list[float]) -> str:
    return ", ".join(f"{loss:.3f}" for loss in losses)


def show_gap(losses: list[float], baseline: list[float]) -> str:
    """Between the means of the same seeds: `losses` may have only the first of the baseline's."""
    return f"{mean(losses) / mean(baseline[: len(losses)]) - 1:+.2%}"


def show(out: Path, header: list[str], rows: list[list[Any]]) -> None:
    """Prints a Markdown table, and keeps it as JSON."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    out.write_text(json.dumps([dict(zip(header, row, strict=True)) for row in rows], indent=1))
