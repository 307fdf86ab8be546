"""Measures the run, and writes metrics.jsonl and summary.json."""

import json
import math
import os
import platform
import statistics
import time
from importlib import metadata
from typing import Any

from torch import Tensor

import eftdist
from eftdist.cluster.hardware import peak_memory
from eftdist.cluster.world import Team
from eftdist.config.paper import published
from eftdist.engines.plan import Plan
from eftdist.engines.sharded import Engine
from eftdist.reporter import Reporter
from eftdist.train.job import Job
from eftdist.units import show_duration

_JUDGE_NETWORK_AFTER = 5.0  # seconds of training
_MOSTLY = 0.5


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _flattened(record: dict[str, Any]) -> dict[str, float]:
    layers = {f"{name}/{layer}": x for layer, values in record.get("layers", {}).items() for name, x in values.items()}
    return {name: x for name, x in (record | layers).items() if isinstance(x, int | float) and name != "step"}


def _show(loss: float | None) -> str:
    return "–" if loss is None else f"{loss:.3f}"


class Recorder:
    def __init__(
        self,
        job: Job,
        team: Team,
        plan: Plan,
        micro_batch: int,
        accelerator: Any,
        reporter: Reporter,
        writes: bool,
        step: int,
        progress: dict[str, Any],
    ) -> None:
        self._job, self._team, self._plan, self._micro_batch = job, team, plan, micro_batch
        self._accelerator, self._reporter, self._step = accelerator, reporter, step
        self._file = job.folder.open_metrics(step) if writes else None
        self._records = [record for record in job.folder.metrics() if record["step"] <= step] if writes else []
        self._records_before = len(self._records)  # from earlier processes, perhaps on other hardware
        self._totals = {"tokens": 0, "wire_bytes_total": 0, "seconds": 0.0} | progress
        self._published = published(job.settings, job.store.source, job.store.tokenizer)
        self._network_judged = job.settings.exchange != "dense" or team.size == 1
        # Since the last line:
        self._steps = self._tokens = 0
        self._clock = self._waited_before = 0.0

    def begin(self) -> None:
        settings = self._job.settings
        if settings.tracker:
            os.environ.setdefault("WANDB_SILENT", "true")
            name, wandb = "eftdist" if settings.tracker == "wandb" else "tensorboard", {"dir": settings.out}
            config = {key: x if isinstance(x, int | float) else str(x) for key, x in self._job.identity.items()}
            self._accelerator.init_trackers(name, config, {"wandb": wandb | {"name": self._job.folder.path.name}})
        self._summarize("running", self._step, {})
        self._reporter.training(settings.steps, self._plan.wire_bytes("dense", self._micro_batch))
        self._clock = time.perf_counter()

    def count(self, tokens: int, wire_bytes: int) -> None:
        self._steps, self._tokens = self._steps + 1, self._tokens + tokens
        self._totals["tokens"] += tokens
        self._totals["wire_bytes_total"] += wire_bytes

    def progress(self) -> dict[str, Any]:
        """The running totals, for a checkpoint. The metrics that it stands on go to the disk first."""
        if self._file:
            os.fdatasync(self._file.fileno())
        return self._totals | {"seconds": self._totals["seconds"] + time.perf_counter() - self._clock}

    def measure(self, step: int, lr: float, loss: Tensor, engine: Engine) -> dict[str, Any]:
        """The one place where the host waits for the device."""
        own_loss = loss.item()
        seconds, waited = time.perf_counter() - self._clock, engine.seconds_waited()
        waiting = math.nan if waited is None else waited - self._waited_before
        total_loss, all_waiting = self._team.sum(own_loss, waiting)
        self._waited_before = waited or 0.0
        self._totals["seconds"] += seconds
        speed, peak = self._tokens / seconds, self._job.machine.peak_flops
        record = {"step": step, "loss": total_loss, "lr": lr, "grad_norm": engine.grad_norm.item(), **self._totals}
        record |= {"tokens_per_s": speed, "wire_bytes": engine.wire_bytes, "step_seconds": seconds / self._steps}
        record |= {"wait_seconds": all_waiting / self._team.size / self._steps, "skipped": engine.skipped()[0]}
        record |= {"mfu": speed * self._plan.flops_per_token / (peak * self._team.size)} if peak else {}
        return record | {"memory_bytes": peak_memory(engine.device)}

    def write(self, record: dict[str, Any]) -> None:
        record = _finite(record)
        if record["skipped"] > (self._records[-1]["skipped"] if self._records else 0):
            self._reporter.warn(f"steps skipped so far for a gradient that was not finite: {record['skipped']}")
        self._records.append({name: value for name, value in record.items() if name != "layers"})
        if self._file:
            self._file.write(json.dumps(record) + "\n")
        if self._job.settings.tracker:
            self._accelerator.log(_flattened(record), step=record["step"])
        self._reporter.logged(record)
        if record["step"] in (*self._job.settings.eval_at, self._job.settings.steps):
            self._show_losses()
            self._summarize("running", record["step"], {})
        self._judge_network()
        self._steps = self._tokens = 0
        self._clock = time.perf_counter()  # validation's time is not training's

    def _marks(self) -> list[dict[str, Any]]:
        steps = (*self._job.settings.eval_at, self._job.settings.steps)
        return [record for record in self._records if record["step"] in steps and "val_loss" in record]

    def _show_losses(self) -> None:
        header = ["step", "train", "validation", *(["paper's train", "paper's validation"] * bool(self._published))]
        rows = []
        for record in self._marks():
            paper = self._published.get(record["step"], {})
            losses = (record["loss"], record["val_loss"], paper.get("train"), paper.get("validation"))
            rows.append([f"{record['step']:,}", *map(_show, losses)][: len(header)])
        self._reporter.table("Loss", header, rows)

    def _typical(self, name: str) -> float | None:
        """The median over this process's lines, less the first, which pays for compiling."""
        records = self._records[self._records_before :] or self._records
        values = [record[name] for record in records[1:] or records if record.get(name) is not None]
        return statistics.median(values) if values else None

    def _judge_network(self) -> None:
        recent, plan, machine = self._records[self._records_before + 1 :], self._plan, self._job.machine
        if self._network_judged or not recent:
            return
        if recent[-1]["seconds"] - self._records[self._records_before]["seconds"] < _JUDGE_NETWORK_AFTER:
            return
        self._network_judged = True
        step, waiting = self._typical("step_seconds") or 0.0, self._typical("wait_seconds") or 0.0
        # Ranks that take turns on a core or a card wait for each other, not for the network.
        if waiting > _MOSTLY * step and self._team.local_ranks <= (machine.gpus or machine.cores):
            share = plan.wire_bytes("onebit", self._micro_batch) / plan.wire_bytes("dense", self._micro_batch)
            steps = self._job.settings.steps
            self._reporter.note(
                f"This run waits on the network for {waiting / step:.0%} of each step. With --exchange onebit it would "
                f"take about {show_duration(steps * (step - waiting + waiting * share))}, "
                f"not {show_duration(steps * step)}."
            )

    def _summarize(self, status: str, step: int, save_timing: dict[str, float]) -> None:
        if not self._file:
            return
        job, last = self._job, self._records[-1] if self._records else {}
        losses = {str(mark["step"]): {"loss": mark["loss"], "val_loss": mark["val_loss"]} for mark in self._marks()}
        summary = {"status": status, "step": step, "val_loss": last.get("val_loss"), "losses": losses}
        summary |= {"published": self._published, "parameters": self._plan.parameters, **self._totals}
        summary |= {name: self._typical(name) for name in ("tokens_per_s", "step_seconds", "wait_seconds", "mfu")}
        summary |= {"wire_bytes": last.get("wire_bytes"), "skipped": last.get("skipped", 0)}
        summary |= {"peak_memory_bytes": peak_memory(self._accelerator.device), "save_seconds": save_timing}
        summary |= {"micro_batch_size": self._micro_batch, "compiled": self._plan.settings.compile}
        versions = {name: metadata.version(name) for name in ("torch", "transformers", "accelerate")}
        versions |= {"eftdist": eftdist.__version__, "python": platform.python_version()}
        hardware = {"device": job.machine.name, "ranks": self._team.size, "nodes": self._team.nodes}
        job.folder.write_summary(summary | {"versions": versions, "hardware": hardware, "identity": job.identity})

    def end(self, status: str, step: int, save_timing: dict[str, float]) -> None:
        self._summarize(status, step, save_timing)
        for tracker in self._accelerator.trackers:
            tracker.finish()
        self._reporter.close()
