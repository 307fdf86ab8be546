"""What `--dry-run` prints: the plan, each exchange's forecast and the commands, as tables or as JSON."""

from collections.abc import Callable
from typing import Any

from eftdist.models.shapes import model_label
from eftdist.reporter import Reporter
from eftdist.rounds.costs import GAINS_MEASURED_ON, coordinator_bytes
from eftdist.run.node_plan import OFFLOADS, Plan, distinct
from eftdist.run.plan import estimates
from eftdist.run.plan.budget import expected_steps
from eftdist.tools.planner.commands import Commands
from eftdist.tools.planner.forecast import Comparison, Forecast, alternatives, needs_coordinator
from eftdist.units import counted, show_bit_rate, show_bytes, show_count, show_epochs

_DAY = 86_400  # seconds
_WORTH_SAYING = 1.1  # times sooner that another exchange would be
_FORECAST_HEADER = [
    "exchange",
    "to fit",
    "GPU",
    "host",
    "s a step",
    "offloading",
    "days",
    "against one node",
    "to the same loss",
]


def _node_name(plan: Plan) -> str:
    return f"{plan.local_ranks} × {plan.machine.name}"


def _savings(plan: Plan) -> str:
    return f"offload {plan.offload}" + ", recomputed" * plan.recompute


def _traffic_rows(plans: list[Plan]) -> list[list[str]]:
    """Gives the bytes of the run's own exchange, and then of the others that its engine could run."""
    own = plans[0]
    others = [each[0] for each in alternatives(plans) if each[0].settings.exchange != own.settings.exchange]

    def rows_for(title: str, sent: Callable[[Plan], float]) -> list[list[str]]:
        first = [f"bytes a step {title}, {own.settings.exchange}", show_bytes(sent(own))]
        return [first, *([f"  against {plan.settings.exchange}", show_bytes(sent(plan))] for plan in others)]

    rows = []
    if own.local_ranks > 1:
        rows += rows_for("within a node, from a rank", lambda plan: estimates.cost(plan).in_node)
    if own.nodes > 1:
        rows += rows_for("from a node", estimates.node_bytes)
    return rows


def _node_rows(plan: Plan) -> list[list[str]]:
    parts, mapped = estimates.memory(plan), estimates.mapped_bytes(plan)
    micro_batch = f"{counted(plan.micro_batch, 'row')} a micro-batch"
    rows = [
        ["step", f"{plan.settings.precision}, {micro_batch}, {estimates.compiling(plan)}, {_savings(plan)}"],
        ["memory a rank", f"{show_bytes(sum(parts.values()))} of {show_bytes(estimates.memory_budget(plan))} usable"],
        *([f"  {part}", show_bytes(size)] for part, size in parts.items() if size),
        ["host memory, a node", show_bytes(estimates.host_bytes(plan))],
    ]
    if mapped:
        rows.append(["mapped from --offload-dir, a node", show_bytes(mapped)])
    return [*rows, ["checkpoint, a node", show_bytes(estimates.checkpoint_bytes(plan))]]


def show_plan(plans: list[Plan], epochs: float | None, reporter: Reporter) -> None:
    plan, s, kinds = plans[0], plans[0].settings, distinct(plans)
    steps = expected_steps(plans)
    tokens = f"{show_count(steps * s.batch_size * s.seq_len)} = {steps:,} steps × {s.batch_size} rows × {s.seq_len}"
    rows = [
        ["parameters", f"{plan.model.parameters:,}"],
        ["tokens, as expected" if s.budget else "tokens", tokens],
        ["epochs", show_epochs(epochs)],
        ["optimizer", f"{s.opt}, lr {s.lr:g}"],
        ["ranks", f"{plan.ranks} ({', '.join(dict.fromkeys(each.machine.name for each in kinds))})"],
        *_traffic_rows(plans),
    ]
    if needs_coordinator(plans):
        disk = coordinator_bytes(plan.model.parameters, bool(s.outer_beta))
        rows.append(["the coordinator's disk", show_bytes(disk)])
    for each in kinds:
        if len(kinds) > 1:
            rows.append(["a node of", _node_name(each)])
        rows += _node_rows(each)
    reporter.table("", [model_label(s.model), ""], rows)


def _days(forecast: Forecast) -> float:
    s = forecast.settings
    return (s.budget or forecast.step.seconds * (s.steps - s.start_step)) / _DAY


def _label(forecast: Forecast) -> str:
    words = [forecast.settings.exchange]
    if forecast.settings.sync_every:
        words.append(f"every {counted(forecast.settings.sync_every, 'step')}")
    if forecast.server:
        words.append("with a server")
    return ", ".join(words)


def _forecast_row(label: str, forecast: Forecast, comparison: Comparison) -> list[str]:
    kinds, step = distinct(forecast.plans), forecast.step
    fullest = max(kinds, key=lambda plan: estimates.total_memory(plan) / plan.machine.memory)
    return [
        label,
        _savings(fullest),
        show_bytes(estimates.total_memory(fullest)) + " (too much)" * (not forecast.fits),
        show_bytes(max(map(estimates.host_bytes, kinds))),
        f"{step.seconds:.3f}",
        f"{step.offloading / step.seconds:.0%}",
        f"{_days(forecast):.2f}",
        f"{comparison.alone.step.seconds / step.seconds:.2f}×",
        f"{comparison.gain(forecast):.2f}×",
    ]


def _where(plans: list[Plan]) -> str:
    where = f"{counted(len(plans), 'node')} of {' or '.join(map(_node_name, distinct(plans)))}"
    if len(plans) == 1:
        return where
    up, down = plans[0].settings.link
    if up == down:
        return f"{where}, at {show_bit_rate(up)}"
    return f"{where}, at {show_bit_rate(up)} up and {show_bit_rate(down)} down"


def show_comparison(comparison: Comparison, exchange: str, reporter: Reporter) -> None:
    """`exchange` is the run's own."""
    alone, forecasts = comparison
    plans = forecasts[0].plans
    rows = [_forecast_row(_label(each), each, comparison) for each in forecasts]
    if len(plans) > 1:
        rows.insert(0, _forecast_row("one node alone", alone, comparison))
    reporter.table(f"Estimates, not measurements: {_where(plans)}", _FORECAST_HEADER, rows)

    if any(needs_coordinator(each.plans) for each in forecasts):
        reporter.note(f"What local gains to the same loss follows a fit to {GAINS_MEASURED_ON}.")
    for each in forecasts:
        if each.server:
            reporter.note(
                f"A server runs `eftdist coordinate` and trains nothing. It sends {show_bit_rate(each.server.up)} and "
                f"receives {show_bit_rate(each.server.down)}. Without a server, node 0 runs the coordinator, and "
                "node 0's link carries the other nodes' messages."
            )

    advised, soonest = comparison.advised(exchange), comparison.soonest
    if not advised and soonest.fits:
        reporter.note(f"Under --exchange {exchange} the run does not fit. Try --exchange {soonest.settings.exchange}.")
    elif not advised:
        reporter.note(
            "None of these fits the GPU. Try a smaller model, or several GPUs a node with --engine deepspeed "
            "--zero-stage 3 and an element-wise optimizer."
        )
    elif soonest.fits and advised.seconds_to_match() > _WORTH_SAYING * soonest.seconds_to_match():
        gain = advised.seconds_to_match() / soonest.seconds_to_match()
        reporter.note(f"With --exchange {soonest.settings.exchange}, the run would be {gain:.1f} times as fast.")
    if advised is alone:
        reporter.note(
            f"One node alone is the fastest under --exchange {exchange}: the node with {_node_name(alone.plans[0])}. "
            "A larger --batch-size gives more nodes more to do."
        )


def show_commands(commands: Commands, reporter: Reporter) -> None:
    if commands.coordinate:
        reporter.note("Start the coordinator on node 0 or on a server, and copy the invite that it writes to each box:")
        reporter.note(commands.coordinate)
    if commands.join:
        reporter.note("Run this on one box:")
    elif commands.on_each_node:
        reporter.note("Run this on each node, with its own --node-rank:")
    else:
        reporter.note("Run this:")
    reporter.note(commands.pretrain)
    if commands.join:
        reporter.note("And this on each other box:")
        reporter.note(commands.join)


def _node_json(plan: Plan) -> dict[str, Any]:
    return {
        "device": plan.machine.name,
        "ranks": plan.local_ranks,
        "fits": estimates.fits_node(plan),
        "offload": plan.offload,
        "activation_checkpointing": plan.recompute,
        "micro_batch_size": plan.micro_batch,
        "card_bytes": round(estimates.total_memory(plan)),
        "card_budget_bytes": round(estimates.memory_budget(plan)),
        "card_bytes_by_use": {part: round(size) for part, size in estimates.memory(plan).items() if size},
        "host_bytes": round(estimates.host_bytes(plan)),
        "offload_dir_bytes": round(estimates.mapped_bytes(plan)),
        "checkpoint_bytes": round(estimates.checkpoint_bytes(plan)),
    }


def _nodes_json(plans: list[Plan]) -> dict[str, Any]:
    """Gives the worst figures of any node, and then each kind of node."""
    kinds = [_node_json(plan) for plan in distinct(plans)]
    return {
        "exchange": plans[0].settings.exchange,
        "nodes": len(plans),
        "fits": all(kind["fits"] for kind in kinds),
        **{key: max(kind[key] for kind in kinds) for key in ("card_bytes", "host_bytes", "activation_checkpointing")},
        "offload": max((kind["offload"] for kind in kinds), key=OFFLOADS.index),
        "kinds_of_node": kinds,
    }


def _forecast_json(forecast: Forecast, comparison: Comparison) -> dict[str, Any]:
    return _nodes_json(forecast.plans) | {
        "sync_every": forecast.settings.sync_every,
        "step_seconds": forecast.step.seconds,
        "offload_seconds": forecast.step.offloading,
        "days": _days(forecast),
        "gain_to_same_loss": comparison.gain(forecast),
        "hub_bits_per_s": forecast.server and forecast.server._asdict(),
    }


def as_json(
    plans: list[Plan], epochs: float | None, comparison: Comparison | None, commands: Commands | None
) -> dict[str, Any]:
    """docs/planning.md lists the fields."""
    plan, s = plans[0], plans[0].settings
    steps, forecasts = expected_steps(plans), []
    if comparison:
        shown = [comparison.alone, *comparison.forecasts] if len(plans) > 1 else comparison.forecasts
        forecasts = [_forecast_json(each, comparison) for each in shown]
    return {
        "model": model_label(s.model),
        "parameters": plan.model.parameters,
        "steps": steps,
        "tokens": steps * s.batch_size * s.seq_len,
        "epochs": epochs,
        "lr": s.lr,
        "engine": s.engine,
        "precision": s.precision,
        "ranks": plan.ranks,
        **_nodes_json(plans),
        "forecasts": forecasts,
        "command": commands and commands.pretrain,
    }
