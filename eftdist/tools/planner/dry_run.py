"""`--dry-run`: plans each node, chooses the exchange, and shows the result."""

import math
from dataclasses import replace
from typing import Any

from eftdist.data.local.selection import report_choices
from eftdist.data.opening import FileChoices
from eftdist.data.size import CorpusSize
from eftdist.errors import BadInput, SourceUnavailable
from eftdist.launcher import hardware
from eftdist.launcher.hardware import Machine
from eftdist.launcher.placement import Placement, find_placement
from eftdist.reporter import Reporter
from eftdist.run.config.asked import Asked, Values, data_request
from eftdist.run.config.settings import AUTO, Settings
from eftdist.run.job import own_settings
from eftdist.run.node_plan import Plan, distinct, each_node
from eftdist.run.plan import fitting, speed
from eftdist.run.plan.budget import expected_steps
from eftdist.run.plan.length import size_of, with_length
from eftdist.run.pretrain import plan_as_asked, with_invite_defaults
from eftdist.tools.planner import views
from eftdist.tools.planner.commands import commands_for
from eftdist.tools.planner.forecast import compare, with_own_precision


def _placement(values: Values, machines: list[Machine], is_imagined: bool) -> Placement:
    where: Values = {"node_rank": 0, "master_addr": "127.0.0.1"}  # a plan needs neither
    if len(machines) > 1:
        where["nodes"] = len(machines)
    placement = find_placement(where | values, machines[0].gpus)
    if len(machines) not in (1, placement.nodes):
        raise BadInput(f"--gpu lists {len(machines)} nodes, and --nodes is {placement.nodes}")
    if is_imagined and "nproc" in values and any(machine.gpus != values["nproc"] for machine in machines):
        raise BadInput("give each node's number of GPUs in --gpu or in --nproc, not in both")
    if len(machines) > 1:
        return replace(placement, world=sum(machine.gpus for machine in machines))
    return placement


def _can_forecast(plan: Plan, gpu: str | None) -> bool:
    """The machine at hand gets a forecast only with --link, and only if its GPUs have a data sheet."""
    return bool(gpu or (plan.settings.link and plan.machine.peak(plan.settings.precision)))


def _size_if_at_hand(s: Settings, reporter: Reporter) -> CorpusSize:
    """A plan needs no network. Without one, the size of a source on the hub stays unknown."""
    try:
        return size_of(s, reporter)
    except SourceUnavailable:
        return CorpusSize((math.inf,), (1,))


def plan_nodes(asked: Asked, gpu: str | None, reporter: Reporter) -> list[Plan]:
    """Returns a plan for each node. The nodes are all like this machine, or have the GPUs that `--gpu` lists."""
    asked = with_invite_defaults(asked)
    values = asked.values
    machines = hardware.machines_with(gpu, values.get("nproc", 1)) if gpu else [hardware.probe()]
    placement = _placement(values, machines, is_imagined=bool(gpu))
    weakest = min(machines, key=lambda machine: machine.bf16)
    precision = values.get("precision", AUTO)

    def make_plans(each: Asked, reporter: Reporter) -> list[Plan]:
        plan = plan_as_asked(each, weakest, placement, reporter)
        plans = [plan]
        if gpu:
            plans = [replace(plan, machine=machine, local_ranks=machine.gpus) for machine in machines]
        plans *= placement.nodes // len(plans)
        return each_node(with_own_precision(plans, precision), fitting.fitted)

    def plans_on_any_link(each: Asked) -> list[Plan]:
        if placement.nodes > 1 and "exchange" not in values:
            each = each.with_values({"exchange": "local"})
        return make_plans(each, Reporter())

    is_new = not own_settings(values)
    asked = with_length(asked, plans_on_any_link, reporter, find_size=_size_if_at_hand)
    if is_new and placement.ranks > 1 and values.get("exchange", AUTO) == AUTO and "branch_from" not in values:
        plans = make_plans(asked, Reporter())
        if _can_forecast(plans[0], gpu):
            exchange = compare(plans, precision).soonest.settings.exchange
            asked = asked.with_values({"exchange": exchange})
            reporter.note(f"Chose --exchange {exchange}, the quickest to a given loss on all these ranks.")
    plans = make_plans(asked, reporter)
    choices = FileChoices.of(data_request(plans[0].settings))
    for files in (choices.data | choices.val_data).values():
        report_choices(files, reporter)
    return plans


def dry_run(
    asked: Asked, flags: Values, config: str | None, gpu: str | None, reporter: Reporter, *, as_json: bool
) -> dict[str, Any] | None:
    """`flags` and `config` are as they were typed. With `as_json`, the forecasts are returned and not shown."""
    plans = plan_nodes(asked, gpu, reporter)
    comparison, commands = None, None
    if _can_forecast(plans[0], gpu):
        comparison = compare(plans, flags.get("precision", AUTO))
        advised = comparison.advised(plans[0].settings.exchange)
        commands = commands_for(advised, flags, config) if advised else None

    s = plans[0].settings
    epochs = _size_if_at_hand(s, reporter).epochs((expected_steps(plans) - s.start_step) * s.batch_size)
    views.show_plan(plans, epochs, reporter)
    for plan in distinct(plans):
        fitting.warn_of_limits(plan, reporter)
    if plans[0].settings.budget and speed.is_guessed(plans[0].machine):
        reporter.warn(
            f"eftdist has no data sheet for the {plans[0].machine.name}, so this plan takes an {speed.STAND_IN.name}'s "
            "speed. The run itself measures the GPU first."
        )
    if as_json:
        return views.as_json(plans, epochs, comparison, commands)
    if comparison:
        views.show_comparison(comparison, plans[0].settings.exchange, reporter)
    if commands:
        views.show_commands(commands, reporter)
    return None
