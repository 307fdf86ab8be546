"""Measures the run, and writes metrics.jsonl and summary.json. It only reports, so none of its troubles ends a run."""

import math
import os
import platform
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch import Tensor

import eftdist
from eftdist.errors import gist
from eftdist.launcher.hardware import peak_memory
from eftdist.reporter import Reporter
from eftdist.run.checkpoint.format import saved_steps
from eftdist.run.checkpoint.metrics_log import MetricsLog, Record
from eftdist.run.config.exchanges import EXCHANGES
from eftdist.run.config.paper import published
from eftdist.run.config.schedule import LrSchedule
from eftdist.run.diagnostics import layer_diagnostics, snapshot
from eftdist.run.engines.base import Engine, Sent
from eftdist.run.job import Job
from eftdist.run.node_plan import Plan
from eftdist.run.peers import Peers
from eftdist.run.plan import estimates
from eftdist.run.plan.advice import network_advice, rounds_advice
from eftdist.storage import write_json

_ADVISE_AFTER = 5.0  # seconds of training


def _finite(value: Any) -> Any:
    """Replaces NaN and infinity by None, since JSON has neither."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _flattened(record: Record) -> dict[str, float]:
    layers = {f"{name}/{layer}": x for layer, values in record.get("layers", {}).items() for name, x in values.items()}
    return {name: x for name, x in (record | layers).items() if isinstance(x, int | float) and name != "step"}


def _show(loss: float | None) -> str:
    return "–" if loss is None else f"{loss:.3f}"


def _mean_a_step(records: list[Record], name: str) -> float | None:
    """Averages a metric over the steps after the first line, or over their time if it is a speed."""
    unit = "seconds" if name in ("tokens_per_s", "mfu") else "step"
    known = [(now[name], now[unit] - before[unit]) for before, now in pairwise(records) if now.get(name) is not None]
    return statistics.fmean(*zip(*known, strict=True)) if known else None


class Recorder:
    def __init__(
        self,
        job: Job,
        plan: Plan,
        schedule: LrSchedule,
        engine: Engine,
        peers: Peers,
        accelerator: Any,
        reporter: Reporter,
        writes: bool,
        step: int,
        progress: dict[str, Any],
    ) -> None:
        self._job, self._plan, self._engine, self._accelerator = job, plan, engine, accelerator
        self.settings, self._schedule = job.settings, schedule
        self.folder, self._peers, self._reporter = job.folder, peers, reporter
        self._step, self._saved_step = step, max(saved_steps(job.folder.checkpoints), default=0)
        self._log = MetricsLog(job.folder.metrics_file, self._step, reporter) if writes else None
        self._records = [record for record in job.folder.metrics() if record["step"] <= self._step] if writes else []
        self._records_before = len(self._records)  # from earlier processes, perhaps on other hardware
        self._totals = {"tokens": 0, "wire_bytes_total": 0, "seconds": 0.0} | progress
        self._data_wait_seconds = 0.0  # since this process began
        self._published = published(job.settings, job.corpus.sources[0].original_name, job.settings.tokenizer)
        self._advised = False
        self._failed: set[str] = set()
        self._weights_before: dict[str, Tensor] | None = None
        # Since the last line:
        self._steps = self._tokens = 0
        self._clock = self._waited_before = 0.0
        self._sent_before = Sent(0, 0)

    @contextmanager
    def _harmless(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a tracker may raise anything
            if what not in self._failed:
                self._reporter.warn(f"cannot write to {what}: {gist(error)}. Training goes on.")
            self._failed.add(what)

    def begin(self) -> None:
        settings = self.settings
        if settings.tracker:
            os.environ.setdefault("WANDB_SILENT", "true")
            name, wandb = "eftdist" if settings.tracker == "wandb" else "tensorboard", {"dir": settings.out}
            config = {key: x if isinstance(x, int | float) else str(x) for key, x in self._job.identity.items()}
            with self._harmless("the tracker"):
                self._accelerator.init_trackers(name, config, {"wandb": wandb | {"name": self.folder.path.name}})
        if self._log and self._job.corpus.opened.files:
            with self._harmless(str(self.folder.path / "files.json")):
                write_json(self.folder.path / "files.json", self._job.corpus.opened.files)
        self._summarize("running", self._step, {})
        self._reporter.training(
            self._schedule.last_step, estimates.rank_bytes(self._plan, estimates.dense_cost(self._plan))
        )
        self._start_line()

    def _start_line(self) -> None:
        self._steps = self._tokens = 0
        self._waited_before, self._sent_before = self._peers.seconds_waited(), self._sent_in_all()
        self._clock = time.perf_counter()

    def before_step(self, logs: bool) -> None:
        self._weights_before = snapshot(self._engine) if logs and self.settings.diagnostics else None

    def count(self, tokens: int) -> None:
        self._step, self._steps, self._tokens = self._step + 1, self._steps + 1, self._tokens + tokens
        self._totals["tokens"] += tokens

    def discount(self, tokens: int) -> None:
        self._totals["tokens"] -= tokens

    def jump_to(self, step: int, tokens: int) -> None:
        self._step, self._totals["tokens"] = step, tokens

    def validation_losses(self) -> dict[int, float]:
        """Returns the finite ones so far, by step."""
        return {each["step"]: each["val_loss"] for each in self._records if each.get("val_loss") is not None}

    def _sent_in_all(self) -> Sent:
        in_node, between_nodes = self._engine.bytes_sent()
        return Sent(in_node, between_nodes + self._peers.bytes_sent)

    def _sent(self) -> Sent:
        return Sent(*(now - before for now, before in zip(self._sent_in_all(), self._sent_before, strict=True)))

    def _running_totals(self) -> dict[str, Any]:
        since = {"seconds": time.perf_counter() - self._clock, "wire_bytes_total": sum(self._sent())}
        return {name: total + since.get(name, 0) for name, total in self._totals.items()}

    def progress(self) -> dict[str, Any]:
        """Returns the running totals for a checkpoint, after flushing the metrics up to its step."""
        if self._log:
            self._log.sync()
        return self._running_totals()

    def note_wait_for_rows(self, seconds_so_far: float) -> None:
        self._data_wait_seconds = seconds_so_far

    def note_saved(self, step: int) -> None:
        """Records that a checkpoint exists, so that a resume can tell a lost checkpoint from one never saved."""
        if step > self._saved_step:
            self._saved_step = step
            self._summarize("running", self._step, {})

    def measure(self, step: int, lr: float, loss: Tensor) -> Record:
        """Returns a line of metrics. Reading the loss makes the host wait for the device."""
        engine, peers, plan, own_loss = self._engine, self._peers, self._plan, loss.item()
        seconds, sent = time.perf_counter() - self._clock, self._sent()
        self._totals = self._running_totals()
        total_loss, all_waiting = peers.sum(own_loss, peers.seconds_waited() - self._waited_before)
        speed, peak = self._tokens / seconds, plan.machine.peak(plan.settings.precision)
        record = {"step": step, "loss": total_loss, "lr": lr, "grad_norm": engine.grad_norm.item(), **self._totals}
        record |= {"tokens_per_s": speed, "step_seconds": seconds / self._steps, "skipped": peers.skipped()[0]}
        record |= {"wait_seconds": all_waiting / len(peers.split.pool) / self._steps}
        record |= {"wire_bytes": sum(sent) // self._steps, "link_bytes": sent.between_nodes // self._steps}
        record |= {"steps": self._schedule.last_step} if self.settings.budget else {}
        record |= {"mfu": speed * plan.model.flops_per_token / (peak * plan.ranks)} if peak else {}
        record |= {"layers": layer_diagnostics(engine, self._weights_before)} if self._weights_before else {}
        return record | {"memory_bytes": peak_memory(engine.device)} | peers.metrics()

    def write(self, record: Record) -> None:
        record = _finite(record)
        if "members" in record and self._has_settled():
            record["advice"] = rounds_advice(self._plan, record)
        self._peers.publish(record)
        if record["skipped"] > (self._records[-1]["skipped"] if self._records else 0):
            self._reporter.warn(f"steps skipped so far for a gradient that was not finite: {record['skipped']}")
        self._records.append({name: value for name, value in record.items() if name != "layers"})
        if self._log:
            self._log.append(record)
        if self.settings.tracker:
            with self._harmless("the tracker"):
                self._accelerator.log(_flattened(record), step=record["step"])
        self._reporter.logged(record)
        if record["step"] in (*self._schedule.milestones, self._schedule.last_step):
            self._show_losses()
            self._summarize("running", record["step"], {})
        self._advise()
        self._start_line()  # only now, since validation's time, waiting and bytes are not training's

    def add_validation(self, step: int, losses: Record) -> None:
        """Logs a validation of weights that this process did not train, unless that step already has one."""
        if not any(record["step"] == step and "val_loss" in record for record in self._records):
            record = _finite({"step": step, "loss": None, "lr": 0.0, "skipped": 0, **self._totals, **losses})
            self._records_before += self._records_before == len(self._records)  # it says nothing about speed
            self._records.append(record)
            self._peers.publish(record)
            if self._log:
                self._log.append(record)
            self._reporter.note(f"The validation loss at step {step:,} is {losses['val_loss']:.4f}.")
        self._clock = time.perf_counter()

    def _marks(self) -> list[Record]:
        steps = (*self._schedule.milestones, self._schedule.last_step)
        return [record for record in self._records if record["step"] in steps and "val_loss" in record]

    def _show_losses(self) -> None:
        names = [each.name for each, _ in self._job.corpus.validation]
        if len(names) == 1:
            names = []
        header = ["step", "train", "validation", *(f"on {Path(name).name}" for name in names)]
        header += ["paper's train", "paper's validation"] * bool(self._published)
        rows = []
        for record in self._marks():
            paper, by_source = self._published.get(record["step"], {}), record.get("val_loss_by_source", {})
            losses = (record["loss"], record["val_loss"], *map(by_source.get, names))
            rows.append(
                [f"{record['step']:,}", *map(_show, (*losses, paper.get("train"), paper.get("validation")))][
                    : len(header)
                ]
            )
        self._reporter.table("Loss", header, rows)

    def _typical(self, name: str) -> float | None:
        """Returns a metric's median over this process's lines. The first is left out, since it pays for compiling."""
        records = self._records[self._records_before :] or self._records
        takes_turns = not EXCHANGES[self._plan.settings.exchange].synchronous
        if takes_turns and (mean := _mean_a_step(records[:-1], name)) is not None:
            return mean  # a median would miss the few steps that take a turn; the last line has the last round's too
        values = [record[name] for record in records[1:] or records if record.get(name) is not None]
        return statistics.median(values) if values else None

    def _has_settled(self) -> bool:
        own = self._records[self._records_before :]
        return len(own) > 1 and own[-1]["seconds"] - own[0]["seconds"] >= _ADVISE_AFTER

    def _advise(self) -> None:
        """Prints the advice once. Under `local`, the view and `eftdist status` also keep showing the latest advice."""
        if self._advised or not self._has_settled():
            return
        if EXCHANGES[self._plan.settings.exchange].synchronous:
            step, waiting = self._typical("step_seconds") or 0.0, self._typical("wait_seconds") or 0.0
            self._advised, advice = True, network_advice(self._plan, step, waiting)
        else:
            advice = self._records[-1].get("advice")
        if advice:
            self._advised = True
            self._reporter.note(advice)

    def _summarize(self, status: str, step: int, save_timing: dict[str, float]) -> None:
        if not self._log:
            return
        job, plan, last = self._job, self._plan, self._records[-1] if self._records else {}
        losses = {str(mark["step"]): {"loss": mark["loss"], "val_loss": mark["val_loss"]} for mark in self._marks()}
        summary = {"status": status, "step": step, "val_loss": last.get("val_loss"), "losses": losses}
        summary |= {"steps": self._schedule.last_step, "val_bits_per_byte": last.get("val_bits_per_byte")}
        summary |= {"published": self._published, "parameters": plan.model.parameters, **self._totals}
        summary |= {name: self._typical(name) for name in ("tokens_per_s", "step_seconds", "wait_seconds", "mfu")}
        summary |= {name: self._typical(name) for name in ("wire_bytes", "link_bytes")}
        summary |= {"skipped": last.get("skipped", 0), "saved_step": self._saved_step}
        summary |= {"peak_memory_bytes": peak_memory(self._engine.device), "save_seconds": save_timing}
        summary |= {"epochs": job.corpus.epochs(self._schedule.last_step), "data_wait_seconds": self._data_wait_seconds}
        summary |= {"micro_batch_size": plan.micro_batch, "compiled": plan.compiled}
        versions = {name: metadata.version(name) for name in ("torch", "transformers", "accelerate")}
        versions |= {"eftdist": eftdist.__version__, "python": platform.python_version()}
        hardware = {
            "device": job.machine.name,
            "ranks": plan.ranks,
            "nodes": plan.nodes,
            "node": job.settings.node_rank,
        }
        with self._harmless(str(self.folder.path / "summary.json")):
            self.folder.write_summary(summary | {"versions": versions, "hardware": hardware, "identity": job.identity})

    def end(self, status: str, step: int, save_timing: dict[str, float]) -> None:
        if self._log:
            self._log.sync()
        self._summarize(status, step, save_timing)
        for tracker in self._accelerator.trackers:
            with self._harmless("the tracker"):
                tracker.finish()
        self._reporter.close()
