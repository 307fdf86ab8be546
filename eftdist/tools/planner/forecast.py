"""One run under each exchange that it could use, on GPUs and links that are not at hand."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from eftdist.errors import BadInput
from eftdist.rounds.costs import TCP_PAYLOAD, downloads
from eftdist.run.config.exchanges import EXCHANGES
from eftdist.run.config.resolve import choose_precision
from eftdist.run.config.settings import AUTO, Settings
from eftdist.run.engines.kinds import engine_class
from eftdist.run.node_plan import Plan, distinct, each_node
from eftdist.run.plan import estimates, speed
from eftdist.run.plan.budget import expected_steps
from eftdist.run.plan.fitting import fitted
from eftdist.units import LinkRates


class Forecast(NamedTuple):
    plans: list[Plan]  # by node
    step: speed.StepTime
    server: LinkRates | None = None  # what the coordinator sends and receives, where it has a machine of its own

    @property
    def settings(self) -> Settings:
        return self.plans[0].settings

    @property
    def fits(self) -> bool:
        return all(map(estimates.fits_node, distinct(self.plans)))

    def seconds_to_match(self) -> float:
        """Returns the time that this run takes to get as far as one step of `dense` does."""
        return self.step.seconds * speed.steps_to_match(self.plans, expected_steps(self.plans))


class Comparison(NamedTuple):
    alone: Forecast  # of the fastest node by itself, under `dense`
    forecasts: list[Forecast]  # of all the nodes, under each exchange

    def gain(self, forecast: Forecast) -> float:
        """Returns how many times sooner than one node alone that run reaches the same loss."""
        return self.alone.step.seconds / forecast.seconds_to_match()

    @property
    def _at_hand(self) -> list[Forecast]:
        """Leaves out the forecasts that need a server, unless an invite shows that the user has one."""
        return [each for each in self.forecasts if not each.server or each.settings.invite]

    @property
    def soonest(self) -> Forecast:
        """The forecast for all the nodes that reaches a given loss first. It fits into memory, if any does."""
        return min(self._at_hand, key=lambda each: (not each.fits, each.seconds_to_match()))

    def advised(self, exchange: str) -> Forecast | None:
        """Returns the run under `exchange`, or one node alone if that is faster. Returns None if neither fits."""
        options = [each for each in self._at_hand if each.settings.exchange == exchange]
        if len(self.forecasts[0].plans) > 1:
            options.append(self.alone)
        return min((each for each in options if each.fits), key=Forecast.seconds_to_match, default=None)


def needs_coordinator(plans: list[Plan]) -> bool:
    return len(plans) > 1 and not EXCHANGES[plans[0].settings.exchange].synchronous


def _forecast(plans: list[Plan], link: LinkRates | None, *, on_server: bool = False) -> Forecast:
    plans = speed.with_rounds_for(link, each_node(plans, fitted), on_server=on_server)
    step = speed.step_time(plans, link, on_server=on_server)
    if not on_server:
        return Forecast(plans, step)
    incoming = len(plans) * speed.message_bits(plans[0]) / step.seconds / TCP_PAYLOAD
    return Forecast(plans, step, LinkRates(incoming * downloads(len(plans)), incoming))


def with_own_precision(plans: list[Plan], asked: str) -> list[Plan]:
    """Under `local` each node chooses its own precision. Under any other exchange, one precision must suit all."""
    weakest = min((plan.machine for plan in plans), key=lambda machine: machine.bf16)
    if all(plan.machine.bf16 == weakest.bf16 for plan in plans):
        return plans
    if EXCHANGES[plans[0].settings.exchange].synchronous:
        return each_node(plans, lambda plan: plan.with_settings(precision=choose_precision(asked, weakest)))
    return each_node(plans, lambda plan: plan.with_settings(precision=choose_precision(asked, plan.machine)))


def _settings_under(exchange: str, plans: list[Plan]) -> Settings | None:
    """Returns None if the run's engine cannot use this exchange. Unequal nodes share the rows by speed, if it can."""
    settings = replace(plans[0].settings, exchange=exchange)
    shares = [settings.share]
    if EXCHANGES[exchange].synchronous:
        settings = replace(settings, sync_every=None, min_nodes=None)
        is_unequal = len({plan.machine.name for plan in plans}) > 1
        if is_unequal and not settings.share:
            shares = [AUTO, None]
    for share in shares:
        with contextlib.suppress(BadInput):
            return engine_class(settings).complete(replace(settings, share=share))
    return None


def alternatives(plans: list[Plan], precision: str = AUTO) -> Iterator[list[Plan]]:
    """Yields the run under its own exchange, and under each other exchange that could be faster."""
    for name, kind in EXCHANGES.items():
        could_be_faster = kind.pools and (kind.synchronous or len(plans) > 1)
        if name != plans[0].settings.exchange and not could_be_faster:
            continue
        settings = _settings_under(name, plans)
        if settings:
            yield with_own_precision(each_node(plans, partial(replace, settings=settings)), precision)


def _coordinator_places(plans: list[Plan]) -> list[bool]:
    """Returns the values of `on_server` that are worth showing."""
    if not needs_coordinator(plans):
        return [False]
    if plans[0].settings.invite:
        return [True]
    if len(plans) == 2:  # node 0's link then carries no more than the other node's
        return [False]
    return [False, True]


def compare(plans: list[Plan], precision: str = AUTO) -> Comparison:
    link = plans[0].settings.link if len(plans) > 1 else None
    if len(plans) > 1 and not isinstance(link, LinkRates):
        raise BadInput("to plan for several nodes, give their link's rate, such as --link 1gbit or 20mbit/300mbit")
    forecasts = []
    for alternative in alternatives(plans, precision):
        for on_server in _coordinator_places(alternative):
            forecasts.append(_forecast(alternative, link, on_server=on_server))

    dense, alone = replace(forecasts[0].settings, share=None), []
    independent = each_node(plans, lambda plan: plan.with_settings(exchange="local"))
    for node in distinct(with_own_precision(independent, precision)):
        settings = replace(dense, precision=node.settings.precision)
        alone.append(_forecast([replace(node, settings=settings, nodes=1, ranks=node.local_ranks)], None))
    return Comparison(min(alone, key=lambda each: (not each.fits, each.step.seconds)), forecasts)
