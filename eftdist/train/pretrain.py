"""`eftdist pretrain`: checks everything, prepares the data, and then runs this node's ranks."""

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from eftdist import processes
from eftdist.checkpoint.run_folder import RunFolder
from eftdist.cluster import hardware
from eftdist.cluster.placement import Placement, check_batch_fits, find_placement
from eftdist.cluster.rank import Outcome, run_rank
from eftdist.cluster.rendezvous import reserve_port, resolve_address
from eftdist.cluster.supervisor import supervise
from eftdist.config.overrides import given_values
from eftdist.config.resolve import resolve
from eftdist.config.settings import Settings
from eftdist.data.cache import is_prepared
from eftdist.data.sources import find_source
from eftdist.engines.plan import Plan
from eftdist.errors import Exit
from eftdist.models.shapes import model_label
from eftdist.reporter import Reporter
from eftdist.train.job import make_job, planned_vocabulary
from eftdist.units import counted, parse_duration, show_bytes, show_count, show_duration

_CPU_EFFICIENCY = 0.7  # the passes' rate, against bare matrix products
_UPDATE_FLOPS = 2000  # the products that take as long as one parameter's exchange and update
_STEP_SECONDS = 5e-3  # of Python


def _settle(config: str | None, flags: dict[str, Any], reporter: Reporter) -> tuple[Plan, Placement]:
    machine = hardware.probe()
    placement = find_placement(given_values(config, flags), machine.gpus)
    settings = resolve(config, flags, machine, placement.ranks > 1, reporter)
    check_batch_fits(settings.batch_size, placement.world or placement.local_ranks + placement.nodes - 1)
    return Plan(settings, machine, planned_vocabulary(settings), placement.ranks, placement.local_ranks), placement


def _cpu_seconds(plan: Plan) -> float:
    steps, cores = plan.settings.steps, plan.machine.cores * plan.ranks / plan.local_ranks
    flops = plan.tokens * plan.flops_per_token + steps * plan.parameters * _UPDATE_FLOPS
    return flops / (hardware.core_flops() * cores * _CPU_EFFICIENCY) + steps * _STEP_SECONDS


def _warn_of_limits(plan: Plan, reporter: Reporter) -> None:
    if not plan.machine.gpus:
        expected = show_duration(max(1, _cpu_seconds(plan)))
        reporter.warn(f"no GPU was found. On this CPU the whole run takes roughly {expected}.")
    if plan.local_ranks > plan.machine.gpus > 0:
        reporter.warn(f"{plan.local_ranks} ranks will share {counted(plan.machine.gpus, 'GPU')}, over gloo")
    if (need := sum(plan.memory(plan.micro_batch()).values())) > plan.memory_budget:
        reporter.warn(
            f"a rank needs about {show_bytes(need)}, and has about {show_bytes(plan.memory_budget)} to use. "
            "More ranks, --activation-checkpointing or a lower --micro-batch-size need less."
        )
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true") and plan.ranks == 1:
        reporter.warn("`accelerate launch --cpu` starts one process, whatever --num_processes says; use our --nproc")


def dry_run(config: str | None, flags: dict[str, Any], reporter: Reporter) -> None:
    plan, _ = _settle(config, flags, reporter)
    if not is_prepared(plan.settings.data):
        find_source(plan.settings.data, plan.settings.val_data, plan.settings.text_column, reporter)
    compiled = plan.repays_compiling if plan.settings.compile is None else plan.settings.compile
    plan = replace(plan, settings=replace(plan.settings, compile=compiled))
    s, micro_batch = plan.settings, plan.micro_batch()
    memory = plan.memory(micro_batch)
    if not plan.machine.gpus and _saves_on_the_way(s, _cpu_seconds(plan)):  # with a GPU this is the host's memory
        memory["checkpoint's copy"] = plan.checkpoint_bytes(micro_batch) / plan.local_ranks
    rows = [
        ["parameters", f"{plan.parameters:,}"],
        ["tokens", f"{show_count(plan.tokens)} = {s.steps:,} steps × {s.batch_size} rows × {s.seq_len}"],
        ["rule", f"{s.opt}, lr {s.lr:g}"],
        ["ranks", f"{plan.ranks} ({plan.machine.name})"],
        ["step", f"{s.precision}, {counted(micro_batch, 'row')} a pass, {'' if compiled else 'not '}compiled"],
        ["memory a rank", show_bytes(sum(memory.values()))],
        *([f"  {part}", show_bytes(size)] for part, size in memory.items() if size),
        [f"bytes a step and rank, {s.exchange}", show_bytes(plan.wire_bytes(s.exchange, micro_batch))],
    ]
    other = "onebit" if s.exchange == "dense" else "dense"
    rows += [[f"  against {other}", show_bytes(plan.wire_bytes(other, micro_batch))]] * (plan.ranks > 1)
    rows += [["checkpoint, a node", show_bytes(plan.checkpoint_bytes(micro_batch))]]
    reporter.table("", [model_label(s.model), ""], rows)
    _warn_of_limits(plan, reporter)


def _saves_on_the_way(s: Settings, seconds: float) -> bool:
    last = min(s.steps, s.stop_at or s.steps)
    by_step = any(0 < step < last for step in (*s.eval_at, s.save_every))
    return by_step or seconds * last / s.steps > parse_duration(s.save_interval)


def _interrupt(number: int) -> None:
    raise KeyboardInterrupt


def pretrain(config: str | None, flags: dict[str, Any], reporter: Reporter, began: float | None = None) -> Outcome:
    """`flags` are parsed values; `began` is when `--time-limit` started counting."""
    began = began or time.monotonic()
    speaker = Reporter() if os.environ.get("LOCAL_RANK", "0") != "0" else reporter  # once a node
    with processes.on_pause_signals(_interrupt):
        plan, placement = _settle(config, flags, speaker)
        settings, folder = plan.settings, RunFolder(Path(plan.settings.out))
        folder.check_usable(settings.resume)
        if placement.ranks == placement.local_ranks and folder.finished():
            speaker.note(f"{folder.path} has finished. The model is in {folder.model}.")
            return Outcome(Exit.DONE)
        resolve_address(placement.address)
        if placement.local_rank is None and placement.node == 0:
            reserve_port(placement).close()
        _warn_of_limits(plan, speaker)
        job = make_job(settings, plan.machine, speaker)
        speaker.close()
        if placement.local_rank is None:
            return supervise(job, placement, began, reporter)

    def tell(outcome: Outcome) -> None:
        if outcome.message and not (outcome.code != Exit.FAILED and placement.local_rank):
            reporter.error(outcome.message)

    processes.die_with_parent(os.getppid())
    return run_rank(job, placement, placement.local_rank, None, began, reporter, tell)
