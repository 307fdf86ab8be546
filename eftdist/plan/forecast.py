"""`--dry-run --gpu NAME`: what each exchange would take on GPUs and a link that are not at hand."""

import shlex
from dataclasses import replace
from typing import NamedTuple

from eftdist.comm.measure import LinkSpeed
from eftdist.config.exchanges import EXCHANGES
from eftdist.config.overrides import Values
from eftdist.config.rule_files import load_rule
from eftdist.config.settings import AUTO, ROUND_SETTINGS, flag
from eftdist.engines.plan import Plan
from eftdist.errors import BadInput
from eftdist.models.spec import Role
from eftdist.outer.kind import TCP_PAYLOAD, sync_every_for
from eftdist.plan import estimates
from eftdist.reporter import Reporter
from eftdist.units import counted, show_bit_rate, show_bytes

# Guesses, until they have been measured on GPUs.
_MFU = 0.35  # of the passes and of Newton–Schulz
_BANDWIDTH_USE = 0.7  # of the update, which reads and writes its state, and reads the gradient
_IN_NODE_RATE = 10e9  # bytes a second between a node's GPUs, over PCIe
_OVERLAP = 0.5  # of a rank's computing, the part during which gradients can travel: backward, less its first bucket
_LAST_BUCKET = 1 / 8  # of the gradient: it is ready only when backward ends


def waiting(transfer: float, compute: float) -> float:
    """Seconds that a step waits, if its bytes take `transfer` seconds. The all-gather's half overlaps nothing."""
    return transfer / 2 + max(transfer / 2 * _LAST_BUCKET, transfer / 2 - _OVERLAP * compute)


def transfer_behind(waited: float, compute: float) -> float:
    """The inverse of `waiting`."""
    return min(waited * 2 / (1 + _LAST_BUCKET), waited + _OVERLAP * compute)


class Forecast(NamedTuple):
    plan: Plan
    step_seconds: float


def _compute_seconds(plan: Plan) -> float:
    s, model, machine = plan.settings, plan.model, plan.machine
    owners = plan.ranks if EXCHANGES[s.exchange].synchronous else plan.local_ranks
    # Five steps of three products, each with the matrix's shorter side.
    matrix_flops = 5 * 5 * model.hidden_size * model.parameters_by_role[Role.HIDDEN] * load_rule(s.opt).matrix
    flops = model.flops_per_token * s.seq_len * s.batch_size / plan.ranks + matrix_flops / owners
    moved = 2 * estimates.cost(plan).state + model.parameters * (plan.grad_bytes + plan.weight_bytes)
    return flops / (_MFU * (machine.peak(s.precision) or 1)) + moved / (
        _BANDWIDTH_USE * (machine.memory_bandwidth or 1)
    )


def _forecast(plan: Plan, rate: float) -> Forecast:
    plan = estimates.with_micro_batch(plan)
    compute, synchronous = _compute_seconds(plan), EXCHANGES[plan.settings.exchange].synchronous
    if not synchronous and not plan.settings.sync_every:
        every = sync_every_for(LinkSpeed(rate * TCP_PAYLOAD, 0), plan.model.parameters, plan.nodes, compute)
        plan = replace(plan, settings=replace(plan.settings, sync_every=every))
    cost = estimates.cost(plan)
    crossing = 8 * cost.between_nodes / (rate * TCP_PAYLOAD)
    compute += waiting(cost.in_node / _IN_NODE_RATE, compute)
    return Forecast(plan, compute + waiting(crossing, compute) if synchronous else max(compute, crossing))


def _command(given: Values, config: str | None, best: Forecast, rate: float) -> str:
    plan, s = best.plan, best.plan.settings
    replaced = {"link", "exchange", "node_rank", "master_addr"}
    if EXCHANGES[s.exchange].synchronous:  # it refuses local's flags
        replaced |= {*ROUND_SETTINGS, "min_nodes", "secret_file"}
    values = {name: x for name, x in given.items() if name not in replaced}
    values |= {"exchange": s.exchange} if plan.ranks > 1 else {}
    values |= {} if EXCHANGES[s.exchange].synchronous or "sync_every" in given else {"link": f"{rate / 1e6:g}mbit"}
    values |= {"node_rank": 0, "master_addr": given.get("master_addr", "ADDRESS_OF_NODE_0")} if plan.nodes > 1 else {}
    words = ["eftdist", "pretrain", *(["--config", config] if config else [])]
    for name, value in (values | {"resume": True}).items():
        for each in value if isinstance(value, list) else [value]:
            words += [flag(name if each else f"no_{name}")] if isinstance(each, bool) else [flag(name), str(each)]
    return shlex.join(words)


def show_forecast(plan: Plan, given: Values, config: str | None, reporter: Reporter) -> None:
    """`given` is the flags, as they were typed."""
    s = plan.settings
    if plan.nodes > 1 and s.link in (None, AUTO):
        raise BadInput("to plan for several nodes, give their link's rate, such as --link 1gbit")
    rate = s.link if plan.nodes > 1 else float("inf")
    forecasts = [_forecast(each, rate) for each in estimates.alternatives(plan)]
    alone = _forecast(replace(forecasts[0].plan, nodes=1, ranks=plan.local_ranks), rate)  # under dense, the first

    def gain(each: Forecast) -> float:
        kind, every = EXCHANGES[each.plan.settings.exchange], each.plan.settings.sync_every or 0
        return alone.step_seconds / each.step_seconds / (kind.steps_to_match + kind.rounds_lost * every / s.steps)

    rows = []
    for label, each in [("one node alone", alone)] * (plan.nodes > 1) + [("", each) for each in forecasts]:
        own = each.plan.settings
        label = label or own.exchange + (f", every {own.sync_every} steps" if own.sync_every else "")
        memory = show_bytes(estimates.total_memory(each.plan)) + " (too much)" * (not estimates.fits(each.plan))
        times = [f"{each.step_seconds:.3f}", f"{each.step_seconds * s.steps / 86_400:.2f}"]
        rows.append([label, memory, *times, f"{alone.step_seconds / each.step_seconds:.2f}×", f"{gain(each):.2f}×"])
    where = f"{counted(plan.nodes, 'node')} of {plan.local_ranks} × {plan.machine.name}"
    where += f", at {show_bit_rate(rate)}" if plan.nodes > 1 else ""
    header = ["exchange", "memory a rank", "s a step", "days", "against one node", "to the same loss"]
    reporter.table(f"Estimates, not measurements, at {_MFU:.0%} of the GPU's peak: {where}", header, rows)
    best = max((each for each in (alone, *forecasts) if estimates.fits(each.plan)), key=gain, default=None)
    if not best:
        reporter.note("None of these fits the GPU. Try a smaller model, or --engine deepspeed --zero-stage 3.")
        return
    if best is alone and plan.nodes > 1:
        reporter.note("One node alone is the fastest here. A larger --batch-size gives more nodes more to do.")
        given = {name: value for name, value in given.items() if name != "nodes"}
    each_node = " on each node, with its own --node-rank" * (best.plan.nodes > 1)
    reporter.note(f"Run this{each_node}:")
    reporter.note(_command(given, config, best, rate))
