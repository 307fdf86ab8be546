"""The commands that start the run that a forecast describes."""

import shlex
from pathlib import Path
from typing import NamedTuple

from eftdist.run.config.asked import Values, sources
from eftdist.run.config.exchanges import EXCHANGES
from eftdist.run.config.settings import AUTO, ROUNDS, flag, names_where
from eftdist.tools.planner.forecast import Forecast, needs_coordinator

_LOCAL_ONLY = (*names_where(ROUNDS), "min_nodes", "secret_file", "invite", "link")  # the other exchanges refuse these
_PLACEMENT = ("nodes", "node_rank", "master_addr", "master_port", "share")
_MEETING = ("master_addr", "master_port", "secret_file")


class Commands(NamedTuple):
    pretrain: str
    on_each_node: bool = False  # `pretrain` is for every node, each with its own --node-rank
    coordinate: str | None = None  # to run first, unless the user has an invite
    join: str | None = None  # for the other nodes


def _flags(values: Values) -> list[str]:
    words = []
    for name, value in values.items():
        for each in value if isinstance(value, list) else [value]:
            if each is True:
                words.append(flag(name))
            elif each is False:
                words.append(flag(f"no_{name}"))
            else:
                words += [flag(name), str(each)]
    return words


def _without(values: Values, names: tuple[str, ...]) -> Values:
    return {name: value for name, value in values.items() if name not in names}


def _only(values: Values, names: tuple[str, ...]) -> Values:
    return {name: value for name, value in values.items() if name in names}


def _shared_values(forecast: Forecast, given: Values) -> Values:
    """Returns the settings without the nodes' places. A node's own --nproc defaults to its GPUs."""
    plan, s = forecast.plans[0], forecast.settings
    values = _without(given, _PLACEMENT)
    if EXCHANGES[s.exchange].synchronous:
        values = _without(values, _LOCAL_ONLY)
    if plan.ranks > 1 or "exchange" in values:
        values["exchange"] = s.exchange
    # One node measures its own speed. The first of several nodes does not know the others' GPUs.
    if s.budget and plan.nodes > 1 and not values.keys() & {"fork_from", "branch_from"}:
        if isinstance(s.model, str):
            values = {"model": s.model} | values
        if "tokens" not in values:
            values |= {"steps": s.steps, "warmup": s.warmup, "batch_size": s.batch_size}
    return values


def commands_for(forecast: Forecast, given: Values, config: str | None) -> Commands:
    """`given` is the flags, as they were typed."""
    s, nodes = forecast.settings, len(forecast.plans)
    values = _shared_values(forecast, given)

    def pretrain(values: Values) -> str:
        recipe = ["--config", config] if config else []
        return shlex.join(["eftdist", "pretrain", *recipe, *_flags(values | {"resume": True})])

    if nodes == 1:
        return Commands(pretrain(values))

    if not needs_coordinator(forecast.plans):
        values |= {"nodes": nodes, "node_rank": 0, "master_addr": "ADDRESS_OF_NODE_0"}
        values |= _only(given, ("master_addr", "master_port", "share"))
        if s.share == AUTO:
            values["share"] = AUTO
        if len({plan.machine.bf16 for plan in forecast.plans}) > 1:
            values["precision"] = s.precision
        return Commands(pretrain(values), on_each_node=True)

    values = {"invite": "invite"} | _without(values, ("exchange", "link", "secret_file")) | {"nodes": nodes}
    if any(Path(name).is_absolute() for name in sources(s.data)):
        values["share_data"] = True
    coordinate = None
    if not s.invite:
        meeting = {"master_addr": "ITS_ADDRESS"} | _only(given, _MEETING)
        coordinate = shlex.join(["eftdist", "coordinate", *_flags(meeting)])
    invite_file = s.invite if s.invite and Path(s.invite).is_file() else "invite"  # never print an invite's secret
    return Commands(pretrain(values), coordinate=coordinate, join=shlex.join(["eftdist", "join", invite_file]))
