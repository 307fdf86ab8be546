"""Makes a run fit this machine: chooses what to offload, whether to recompute, and the micro-batch."""

import contextlib
import math
import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from eftdist.errors import BadInput
from eftdist.launcher.world import World
from eftdist.reporter import Reporter
from eftdist.run.config.settings import AUTO
from eftdist.run.engines.kinds import engine_class
from eftdist.run.node_plan import OFFLOADS, Plan
from eftdist.run.plan import estimates, speed
from eftdist.units import counted, show_bytes, show_duration

_CPU_MICRO_BATCH_TOKENS = 2048  # larger micro-batches fall out of a CPU's caches, and gain nothing
_LEAST_BUSY_SHARE = 0.5  # of a GPU's time, below which a run warns of too small a batch


def _micro_batches(plan: Plan) -> list[int]:
    """Returns the user's size, or else the sizes that cut a rank's rows evenly, largest first."""
    rows, s = plan.rows, plan.settings
    if s.micro_batch_size:
        return [min(s.micro_batch_size, rows)]
    most = rows if plan.machine.gpus else max(1, _CPU_MICRO_BATCH_TOKENS // s.seq_len)
    return sorted({math.ceil(rows / count) for count in range(math.ceil(rows / most), rows + 1)}, reverse=True)


def _savings(plan: Plan) -> Iterator[Plan]:
    """Yields the plan with each way of saving memory that the user has left open, from the least costly in time."""
    s, recomputes = plan.settings, [False]
    if s.activation_checkpointing is None:
        with contextlib.suppress(BadInput):
            plan.model.check_recompute()
            recomputes.append(True)
    may_offload = s.offload == AUTO and (plan.machine.gpus or s.offload_dir)  # on a CPU, only files save memory
    offloads = OFFLOADS if may_offload else OFFLOADS[:1]
    for recompute in recomputes:
        for offload in offloads:
            yield replace(plan, auto_offload=offload, auto_recompute=recompute)


def fitted(plan: Plan) -> Plan:
    """Returns the first plan that fits, with its largest micro-batch. If none does, returns the smallest."""
    sizes, tried = _micro_batches(plan), []
    for saving in _savings(plan):
        for rows in sizes:
            tried.append(replace(saving, micro_batch=rows))
            if estimates.fits(tried[-1]):
                return tried[-1]
    return min(tried, key=estimates.total_memory)


def fitted_together(plan: Plan, world: World) -> Plan:
    """The ranks of one world must share a micro-batch, which decides the gradients' dtype. Under ZeRO they must also
    save memory in the same way, since that decides their collectives."""
    rows = min(world.gather(fitted(plan).micro_batch))
    own = fitted(plan.with_settings(micro_batch_size=rows))
    if engine_class(plan.settings).lockstep:
        offload, recompute = max(world.gather(own.offload), key=OFFLOADS.index), any(world.gather(own.recompute))
        own = replace(own, auto_offload=offload, auto_recompute=recompute)
    return replace(own, settings=plan.settings)


def describe_savings(plan: Plan) -> str | None:
    """Says what `fitted` chose by itself, if anything."""
    s, chosen = plan.settings, []
    if s.offload == AUTO and plan.offload != "none":
        chosen.append(f"--offload {plan.offload}")
    if s.activation_checkpointing is None and plan.recompute:
        chosen.append("--activation-checkpointing")
    if not chosen:
        return None
    needs = [f"A rank needs about {show_bytes(estimates.total_memory(plan))}."]
    if plan.machine.gpus:
        needs.append(f"The node needs {show_bytes(estimates.host_bytes(plan))} of host memory.")
    if s.offload_dir:
        needs.append(f"The files in {s.offload_dir} take {show_bytes(estimates.mapped_bytes(plan))}.")
    return f"To fit in memory, chose {' and '.join(chosen)}. {' '.join(needs)}"


def _remedies(plan: Plan) -> list[str]:
    """Returns the ways of saving memory that the plan does not use yet, apart from a smaller micro-batch."""
    remedies = []
    if not plan.machine.gpus and not (plan.offload == "optimizer" and plan.settings.offload_dir):
        remedies.append("--offload optimizer with --offload-dir")
    elif plan.offload != "optimizer":
        remedies.append("--offload optimizer")
    if not plan.recompute:
        remedies.append("--activation-checkpointing")
    return [*remedies, "more ranks"]


def out_of_memory_hint(plan: Plan) -> str:
    rows = plan.micro_batch
    if rows > 1:
        return f"out of memory at {rows} rows a micro-batch. Try --micro-batch-size {rows // 2}, with --resume."
    return f"out of memory at --micro-batch-size 1. Try {', '.join(_remedies(plan))}, or a shorter --seq-len."


def check_offload_dir(plan: Plan) -> None:
    """Refuses a folder that cannot take the offloaded state, before any long work."""
    need = estimates.mapped_bytes(plan)
    if not need:
        return
    folder = Path(plan.settings.offload_dir or "")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"--offload-dir {folder} cannot be used as a folder: {error.strerror}") from error
    if not os.access(folder, os.W_OK):
        raise BadInput(f"--offload-dir {folder} is not writable")
    free = shutil.disk_usage(folder).free
    if free < need:
        raise BadInput(f"--offload-dir {folder} has {show_bytes(free)} free, and this run needs {show_bytes(need)}")


def _warn_of_speed(plan: Plan, reporter: Reporter) -> None:
    machine, s = plan.machine, plan.settings
    if not machine.gpus and s.budget:
        reporter.warn("no GPU was found.")
    elif not machine.gpus:
        seconds = (s.steps - s.start_step) * speed.step_time([plan] * plan.nodes).seconds
        reporter.warn(f"no GPU was found. On this CPU the whole run takes roughly {show_duration(max(1, seconds))}.")
    if machine.why_cannot_compile and estimates.should_compile(plan):
        reporter.warn(f"this run will be slower, since it cannot be compiled: {machine.why_cannot_compile}.")
    if plan.local_ranks > machine.gpus > 0:
        reporter.warn(f"{plan.local_ranks} ranks will share {counted(machine.gpus, 'GPU')}, over gloo")
    elif machine.gpus and plan.ranks > 1 and speed.busy_share(plan) < _LEAST_BUSY_SHARE:
        reporter.warn(
            f"each {machine.name} gets only {plan.rows * s.seq_len:,} tokens a step, and will be idle for most of the "
            "time. Fewer GPUs would be about as fast, and a larger --batch-size would keep these busy."
        )


def _warn_of_memory(plan: Plan, reporter: Reporter) -> None:
    s = plan.settings
    if not estimates.fits(plan):
        need, usable = show_bytes(estimates.total_memory(plan)), show_bytes(estimates.memory_budget(plan))
        remedies = _remedies(plan)
        if plan.micro_batch > 1:
            remedies.insert(0, "a lower --micro-batch-size")
        reporter.warn(
            f"a rank needs about {need}, and has about {usable} to use. Try {', '.join(remedies)}, or a smaller model."
        )
    elif not estimates.host_fits(plan):
        need, has = show_bytes(estimates.host_bytes(plan)), show_bytes(plan.machine.host_memory or 0)
        warning = f"this node needs about {need} of host memory, and has {has}."
        if plan.offload != "none" and not s.offload_dir:
            warning += " --offload-dir keeps offloaded state in files."
        reporter.warn(warning)
    if s.offload_dir and not estimates.mapped_bytes(plan):
        reporter.note("--offload-dir is not used, since no state needs to go there.")


def warn_of_limits(plan: Plan, reporter: Reporter) -> None:
    _warn_of_speed(plan, reporter)
    _warn_of_memory(plan, reporter)
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true") and plan.ranks == 1:
        reporter.warn("`accelerate launch --cpu` starts one process, whatever --num_processes says. Use --nproc.")
