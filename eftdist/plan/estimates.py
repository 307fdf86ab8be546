"""What a run will cost, worked out before it starts, and the choices that follow from that."""

import contextlib
import math
import os
from dataclasses import replace

from eftdist.config.exchanges import EXCHANGES
from eftdist.config.settings import Settings
from eftdist.engines.kinds import ENGINES, engine_class
from eftdist.engines.plan import Plan
from eftdist.errors import BadInput
from eftdist.launcher import hardware
from eftdist.models.shapes import model_label
from eftdist.parallel.base import Cost
from eftdist.parallel.dense import Dense
from eftdist.reporter import Reporter
from eftdist.units import counted, parse_duration, show_bytes, show_count, show_duration

_RUNTIME_BYTES = {"cpu": 0.55e9, "cuda": 0.1e9}  # the interpreter and libraries; cuBLAS's workspaces
_HOST_RUNTIME_BYTES = 2e9  # of a rank on a GPU, with CUDA's libraries
_USABLE = 0.8  # of the memory: the rest is for fragmentation and the CUDA context
_CPU_PASS_TOKENS = 2048  # larger micro-batches fall out of a CPU's caches, and gain nothing
# A few minutes' work for a rank, which is what compiling needs to pay for itself.
_COMPILE_FROM_FLOPS = {"cpu": 3e13, "cuda": 1e16}
_CPU_EFFICIENCY = 0.7  # the passes' rate, against bare matrix products
_UPDATE_FLOPS = 2000  # the products that take as long as one parameter's exchange and update
_STEP_SECONDS = 5e-3  # of Python


def cost(plan: Plan) -> Cost:
    return engine_class(plan.settings).cost(plan)


def rank_bytes(plan: Plan, each: Cost) -> int:
    """Returns the bytes that one rank sends in a step."""
    return round(each.in_node + each.between_nodes / plan.sizes.ranks_per_node)


def dense_cost(plan: Plan) -> Cost:
    return Dense.cost(plan.sizes)


def memory(plan: Plan) -> dict[str, float]:
    """A rank's peak, by what it is for."""
    return engine_class(plan.settings).memory(plan) | {"runtime": _RUNTIME_BYTES[plan.device_type]}


def total_memory(plan: Plan) -> float:
    return sum(memory(plan).values())


def memory_budget(plan: Plan) -> float:
    return _USABLE * plan.machine.memory / math.ceil(plan.local_ranks / max(plan.machine.gpus, 1))


def fits(plan: Plan) -> bool:
    return total_memory(plan) <= memory_budget(plan)


def checkpoint_bytes(plan: Plan) -> float:
    """Written by one node. The host holds a copy of as much while it is written."""
    return plan.model.parameters * plan.weight_bytes + plan.local_ranks * cost(plan).saved


def wants_compiling(plan: Plan) -> bool:
    repays = plan.model.flops_per_token * plan.tokens / plan.ranks >= _COMPILE_FROM_FLOPS[plan.device_type]
    return repays if plan.settings.compile is None else plan.settings.compile


def compiling(plan: Plan) -> str:
    return "not compiled" if not plan.compiled else "compiled" if plan.model.fast else "only the update compiled"


def with_micro_batch(plan: Plan) -> Plan:
    """The user's, or else even passes of as many rows as fit."""
    if plan.settings.micro_batch_size:
        return replace(plan, micro_batch=min(plan.settings.micro_batch_size, plan.rows))
    most = plan.rows if plan.machine.gpus else min(plan.rows, max(1, _CPU_PASS_TOKENS // plan.settings.seq_len))
    while most > 1 and not fits(replace(plan, micro_batch=most)):
        most = most * 7 // 8
    return replace(plan, micro_batch=math.ceil(plan.rows / math.ceil(plan.rows / most)))


def out_of_memory_hint(plan: Plan) -> str:
    if (rows := plan.micro_batch) > 1:
        return f"out of memory at {rows} rows a micro-batch. Try --micro-batch-size {rows // 2}, with --resume."
    more = "more ranks, " if plan.settings.activation_checkpointing else "--activation-checkpointing, more ranks, "
    return f"out of memory at --micro-batch-size 1. Try {more}or a shorter --seq-len."


def cpu_seconds(plan: Plan) -> float:
    steps, cores = plan.settings.steps, plan.machine.cores * plan.ranks / plan.local_ranks
    flops = plan.tokens * plan.model.flops_per_token + steps * plan.model.parameters * _UPDATE_FLOPS
    return flops / (hardware.core_flops() * cores * _CPU_EFFICIENCY) + steps * _STEP_SECONDS


def host_bytes(plan: Plan) -> float:
    """A node's peak of host memory, while it saves."""
    a_rank = _HOST_RUNTIME_BYTES if plan.machine.gpus else total_memory(plan)
    return plan.local_ranks * a_rank + checkpoint_bytes(plan)


def warn_of_limits(plan: Plan, reporter: Reporter) -> None:
    machine = plan.machine
    if not machine.gpus:
        expected = show_duration(max(1, cpu_seconds(plan)))
        reporter.warn(f"no GPU was found. On this CPU the whole run takes roughly {expected}.")
    if plan.local_ranks > machine.gpus > 0:
        reporter.warn(f"{plan.local_ranks} ranks will share {counted(machine.gpus, 'GPU')}, over gloo")
    if not fits(plan):
        reporter.warn(
            f"a rank needs about {show_bytes(total_memory(plan))}, and has about {show_bytes(memory_budget(plan))} "
            "to use. More ranks, --activation-checkpointing or a lower --micro-batch-size need less."
        )
    elif host_bytes(plan) > machine.host_memory > 0:
        reporter.warn(
            f"saving a checkpoint needs about {show_bytes(host_bytes(plan))} of host memory, and this node has "
            f"{show_bytes(machine.host_memory)}. More nodes, or an exchange that keeps no residual, need less."
        )
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true") and plan.ranks == 1:
        reporter.warn("`accelerate launch --cpu` starts one process, whatever --num_processes says; use our --nproc")


def _saves_on_the_way(s: Settings, seconds: float) -> bool:
    last = min(s.steps, s.stop_at or s.steps)
    by_step = any(0 < step < last for step in (*s.eval_at, s.save_every))
    return by_step or seconds * last / s.steps > parse_duration(s.save_interval)


def alternatives(plan: Plan) -> list[Plan]:
    """The plan under its own exchange, and under each other that is worth a thought and that its engine can run."""
    s, found = plan.settings, []
    for name, kind in EXCHANGES.items():
        if name == s.exchange or (kind.pools and (kind.synchronous or plan.nodes > 1)):
            settings = replace(s, exchange=name, sync_every=None if kind.synchronous else s.sync_every)
            with contextlib.suppress(BadInput):
                found.append(replace(plan, settings=ENGINES[s.engine].complete(settings)))
    return found


def _traffic_rows(plan: Plan) -> list[list[str]]:
    """For the run's exchange, then for the others that its engine could run."""
    costs = {plan.settings.exchange: cost(plan)} | {each.settings.exchange: cost(each) for each in alternatives(plan)}
    rows = []
    parts = [("in_node", "within a node, from a rank", plan.local_ranks), ("between_nodes", "from a node", plan.nodes)]
    for part, title, _ in (part for part in parts if part[2] > 1):
        own, *others = ((name, show_bytes(getattr(each, part))) for name, each in costs.items())
        rows += [[f"bytes a step {title}, {own[0]}", own[1]], *([f"  against {name}", size] for name, size in others)]
    return rows


def show_plan(plan: Plan, reporter: Reporter) -> None:
    s, parts = plan.settings, memory(plan)
    rows = [
        ["parameters", f"{plan.model.parameters:,}"],
        ["tokens", f"{show_count(plan.tokens)} = {s.steps:,} steps × {s.batch_size} rows × {s.seq_len}"],
        ["optimizer", f"{s.opt}, lr {s.lr:g}"],
        ["ranks", f"{plan.ranks} ({plan.machine.name})"],
        [
            "step",
            f"{s.precision}, {counted(plan.micro_batch, 'row')} a micro-batch, {compiling(plan)}",
        ],
        ["memory a rank", show_bytes(sum(parts.values()))],
        *([f"  {part}", show_bytes(size)] for part, size in parts.items() if size),
        *_traffic_rows(plan),
        ["checkpoint, a node", show_bytes(checkpoint_bytes(plan))],
    ]
    if plan.machine.gpus or _saves_on_the_way(s, cpu_seconds(plan)):
        rows += [["host memory a node, with the checkpoint's copy", show_bytes(host_bytes(plan))]]
    reporter.table("", [model_label(s.model), ""], rows)
