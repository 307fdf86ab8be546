"""Runs of `modern` at 20 tokens a parameter, on simulated nodes and on one box. Each run's loss is kept in a file."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple, cast

import torch

from benchmarks.common import MODERN, VOCABULARY, Values, cost_on_line, job_of, shape, small_run
from benchmarks.nodes.replicas import Replicas
from eftdist import processes
from eftdist.launcher.hardware import probe
from eftdist.models.spec import model_spec

NODE_ROWS, BOX_ROWS, TOKENS_A_PARAMETER = 32, 64, 20
BOX_LENGTHS = (0.6, 1.0)  # as shares of the nodes' tokens

Method = Callable[[Replicas], Any]  # makes what has `sync(step)` and `shared`


class Size(NamedTuple):
    width: int
    layers: int
    seeds: tuple[int, ...] = (0, 1)

    @property
    def model(self) -> Values:
        return shape(self.width, self.layers, qk_norm=True)

    @property
    def parameters(self) -> int:
        return model_spec(self.model, VOCABULARY, 64).parameters


def _train(values: Values, rows: list[int], method: Method | None, out: Path) -> None:
    torch.set_num_threads(1)
    processes.keep_freed_memory(2**25)
    replicas = Replicas(job_of(values | {"batch_size": sum(rows)}), rows, NODE_ROWS)
    nodes = method and method(replicas)
    for step in range(1, values["steps"] + 1):
        replicas.step(step)
        if nodes:
            nodes.sync(step)
    out.write_text(json.dumps(replicas.validation_loss(nodes.shared if nodes else replicas.weights[0])))


class Simulations:
    """`add` every run, then `train`, and then ask for losses and gains."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._runs = args, dict[Path, Callable[[], None]]()
        self._base = small_run(args) | MODERN | {"compile": not args.smoke, "eval_rows": 8 if args.smoke else 2048}

    def _files(self, size: Size, name: str) -> dict[int, Path]:
        seeds = size.seeds[:1] if self._args.smoke else size.seeds
        return {seed: self._args.out / f"{size.width}x{size.layers}, {name}, seed {seed}.json" for seed in seeds}

    def steps(self, size: Size, rows: list[int], length: float = 1.0) -> int:
        """--steps replaces every run's own length."""
        tokens = length * TOKENS_A_PARAMETER * size.parameters
        return self._args.steps or round(tokens / sum(rows) / self._base["seq_len"])

    def _add(self, size: Size, name: str, rows: list[int], method: Method | None, length: float) -> None:
        for seed, out in self._files(size, name).items():
            values = self._base | {"model": size.model, "steps": self.steps(size, rows, length), "seed": seed}
            self._runs[out] = partial(_train, values, rows, method, out)

    def add(self, size: Size, name: str, rows: list[int], method: Method) -> None:
        self._add(size, name, rows, method, 1.0)
        for length in BOX_LENGTHS:
            self._add(size, f"one box at {length}", [BOX_ROWS], None, length)

    def train(self) -> None:
        running: dict[int, Any] = {}
        waiting = [run for out, run in self._runs.items() if not out.exists()]
        while waiting or running:
            while waiting and len(running) < probe().cores:
                process = processes.start(waiting.pop(0), cuda=False)
                running[process.sentinel] = process
            process = running.pop(cast(int, wait(list(running))[0]))
            process.join()
            if process.exitcode:
                raise SystemExit("a simulation failed")

    def losses(self, size: Size, name: str) -> list[float]:
        return [json.loads(out.read_text()) for out in self._files(size, name).values()]

    def box_losses(self, size: Size) -> list[float]:
        """Returns one box's mean loss at each of `BOX_LENGTHS`."""
        return [mean(self.losses(size, f"one box at {length}")) for length in BOX_LENGTHS]

    def gain(self, size: Size, name: str, rows: list[int]) -> float:
        """Returns the tokens that one box needs for the nodes' mean loss, over those of the fastest node."""
        short, long = zip(BOX_LENGTHS, self.box_losses(size), strict=True)
        if short[1] <= long[1]:
            return float("nan")
        return sum(rows) / max(rows) * cost_on_line(mean(self.losses(size, name)), short, long)
