"""What the runs of `eftdist scale` predict: the planner's formula, scaled to the speed that was measured."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from eftdist.data.tokenizer import T5_SIZE
from eftdist.launcher import hardware
from eftdist.launcher.gpus import recognize
from eftdist.launcher.hardware import Machine
from eftdist.models.shapes import model_label, padded_vocabulary
from eftdist.models.spec import model_spec
from eftdist.rounds.costs import TCP_PAYLOAD
from eftdist.run.checkpoint.run_folder import RunFolder
from eftdist.run.config.exchanges import EXCHANGES
from eftdist.run.config.settings import Settings
from eftdist.run.node_plan import Plan
from eftdist.run.plan import speed
from eftdist.units import LinkRates

Row = dict[str, Any]  # as in scale.json


class _Size(NamedTuple):
    model: Any
    nodes: int
    nproc: int
    vocabulary: int = padded_vocabulary(T5_SIZE)


_LARGER_SIZES = (_Size("llama-350m", 2, 4), _Size("llama-1b", 8, 8), _Size("llama-7b", 128, 8))


class MeasuredRun(NamedTuple):
    row: Row
    settings: Settings


def measured_link(rows: list[Row]) -> tuple[float | None, float]:
    """Infers the link's payload rate in bit/s, and its share of the nominal rate, from the run that waited most."""
    across_nodes = [
        row
        for row in rows
        if row["nodes"] > 1 and row["nproc"] == 1 and row["wait_seconds"] and EXCHANGES[row["exchange"]].synchronous
    ]
    if not across_nodes:
        return None, TCP_PAYLOAD
    row = max(across_nodes, key=lambda row: row["wait_seconds"] / row["step_seconds"])
    rate = 8 * row["wire_bytes"] / speed.transfer_behind(row["wait_seconds"], row["compute_seconds"])
    if row["link"] and row["wait_seconds"] > row["compute_seconds"]:  # the link set this run's pace
        return rate, min(1.0, rate / row["link"])
    return rate, TCP_PAYLOAD


def _machine(device: str, nproc: int) -> Machine:
    """Imagines a node with `nproc` of the run's devices. After a Slurm job, those are not this machine's."""
    if device.startswith("CPU"):
        return Machine(0, device, 0, True, nproc, None)
    return hardware.imagined_machine(recognize(device) or speed.STAND_IN, nproc)


def _plans(run: MeasuredRun, summary: dict[str, Any], size: _Size) -> list[Plan]:
    """Plans the run at another size, with the same rows a rank. Memory is taken to suffice."""
    ranks = size.nodes * size.nproc
    batch_size = math.ceil(run.row["batch_size"] / run.row["ranks"]) * ranks
    settings = replace(run.settings, model=size.model, batch_size=batch_size)
    machine = _machine(summary["hardware"]["device"], size.nproc)
    model = model_spec(size.model, size.vocabulary, settings.seq_len)
    plan = Plan(settings, machine, model, size.nodes, ranks, size.nproc)
    return [replace(plan, compiled=summary["compiled"], micro_batch=summary["micro_batch_size"])] * size.nodes


def _projections_of(run: MeasuredRun, links: list[float], link_use: float) -> list[Row]:
    row, summary = run.row, RunFolder(Path(run.settings.out)).summary()
    own_size = _Size(row["model"], row["nodes"], row["nproc"], row["vocabulary"])
    speed_factor = speed.step_time(_plans(run, summary, own_size)).working / row["compute_seconds"]
    projected = []
    for size in (own_size._replace(nodes=row["ranks"], nproc=1), *_LARGER_SIZES):
        plans = speed.calibrated(_plans(run, summary, size), speed_factor)
        for link in links:
            rate = link * link_use / TCP_PAYLOAD  # the formula takes the usual overhead off again
            step = speed.step_time(plans, LinkRates(rate, rate), on_server=True)
            projected.append(
                {
                    "model": model_label(size.model),
                    "exchange": row["exchange"],
                    "nodes": size.nodes,
                    "ranks": size.nodes * size.nproc,
                    "link": link,
                    "step_seconds": step.seconds,
                    "compute_seconds": step.working,
                    "wait_seconds": step.seconds - step.working,
                }
            )
    return projected


def projections(runs: list[MeasuredRun], links: list[float], link_use: float) -> list[Row]:
    """Projects each exchange from its largest run on several ranks. `link_use` is as `measured_link` gives it."""
    largest: dict[str, MeasuredRun] = {}
    for run in sorted(runs, key=lambda run: (run.row["nodes"], run.row["ranks"], run.row["batch_size"])):
        if run.row["ranks"] > 1:
            largest[run.row["exchange"]] = run
    projected = [row for run in largest.values() for row in _projections_of(run, links, link_use)]
    return sorted(projected, key=lambda row: (row["ranks"], row["model"], row["link"]))
