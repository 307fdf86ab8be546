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
from eftdist.run.plan import estimates
from eftdist.run.plan.plan import OFFLOADS, Plan
from eftdist.units import counted, show_bytes, show_duration

_CPU_MICRO_BATCH_TOKENS = 2048  # larger micro-batches fall out of a CPU's caches, and gain nothing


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
    for recompute in recomputes:
        for offload in OFFLOADS if may_offload else OFFLOADS[:1]:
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
    own = fitted(replace(plan, settings=replace(plan.settings, micro_batch_size=rows)))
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
    where = f" and {show_bytes(estimates.mapped_bytes(plan))} in {s.offload_dir}" if s.offload_dir else ""
    host = f", and the node {show_bytes(estimates.host_bytes(plan))} of host memory" if plan.machine.gpus else ""
    needs = f"a rank needs about {show_bytes(estimates.total_memory(plan))}{host}{where}"
    return f"To fit in memory, chose {' and '.join(chosen)}: {needs}."


def _remedies(plan: Plan) -> list[str]:
    remedies = [] if plan.offload == "optimizer" else ["--offload optimizer"]
    if not plan.machine.gpus and not (plan.settings.offload_dir and plan.offload == "optimizer"):
        remedies = ["--offload optimizer with --offload-dir"]
    return remedies + ([] if plan.recompute else ["--activation-checkpointing"]) + ["more ranks"]


def out_of_memory_hint(plan: Plan) -> str:
    if (rows := plan.micro_batch) > 1:
        return f"out of memory at {rows} rows a micro-batch. Try --micro-batch-size {rows // 2}, with --resume."
    return f"out of memory at --micro-batch-size 1. Try {', '.join(_remedies(plan))}, or a shorter --seq-len."


def check_offload_dir(plan: Plan) -> None:
    """Refuses a folder that cannot take the offloaded state, before any data is prepared."""
    if not (need := estimates.mapped_bytes(plan)):
        return
    folder = Path(plan.settings.offload_dir or "")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"--offload-dir {folder} cannot be used as a folder: {error.strerror}") from error
    if not os.access(folder, os.W_OK):
        raise BadInput(f"--offload-dir {folder} is not writable")
    if (free := shutil.disk_usage(folder).free) < need:
        raise BadInput(f"--offload-dir {folder} has {show_bytes(free)} free, and this run needs {show_bytes(need)}")


def warn_of_limits(plan: Plan, reporter: Reporter) -> None:
    machine, s = plan.machine, plan.settings
    if not machine.gpus:
        expected = f" On this CPU the whole run takes roughly {show_duration(max(1, estimates.cpu_seconds(plan)))}."
        reporter.warn("no GPU was found." + ("" if s.budget else expected))
    if machine.why_cannot_compile and estimates.should_compile(plan):
        reporter.warn(f"this run will be slower, since it cannot be compiled: {machine.why_cannot_compile}.")
    if plan.local_ranks > machine.gpus > 0:
        reporter.warn(f"{plan.local_ranks} ranks will share {counted(machine.gpus, 'GPU')}, over gloo")
    if not estimates.fits(plan):
        need, budget = show_bytes(estimates.total_memory(plan)), show_bytes(estimates.memory_budget(plan))
        remedies = ", ".join(["a lower --micro-batch-size"] * (plan.micro_batch > 1) + _remedies(plan))
        reporter.warn(f"a rank needs about {need}, and has about {budget} to use. Try {remedies}, or a smaller model.")
    elif not estimates.host_fits(plan):
        remedy = (
            " --offload-dir keeps offloaded state in files." if plan.offload != "none" and not s.offload_dir else ""
        )
        need, has = show_bytes(estimates.host_bytes(plan)), show_bytes(machine.host_memory or 0)
        reporter.warn(f"this node needs about {need} of host memory, and has {has}.{remedy}")
    if s.offload_dir and not estimates.mapped_bytes(plan):
        reporter.note("--offload-dir is not used, since no state needs to go there.")
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true") and plan.ranks == 1:
        reporter.warn("`accelerate launch --cpu` starts one process, whatever --num_processes says; use our --nproc")
