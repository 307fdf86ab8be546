"""What a run says, once, when the network holds it back."""

from eftdist.engines.plan import Plan
from eftdist.exchange.kinds import EXCHANGES
from eftdist.exchange.onebit import OneBit
from eftdist.train import estimates
from eftdist.units import show_duration

_MOSTLY = 0.5


def network_advice(plan: Plan, step: float, waiting: float) -> str | None:
    """`step` and `waiting` are a step's typical seconds."""
    # Ranks that take turns on a core or a card wait for each other, not for the network.
    if plan.ranks == 1 or plan.local_ranks > (plan.machine.gpus or plan.machine.cores):
        return None
    if not EXCHANGES[plan.settings.exchange].exact or waiting <= _MOSTLY * step:
        return None
    packed, dense = (estimates.rank_bytes(plan, each) for each in (OneBit.cost(plan.sizes), estimates.cost(plan)))
    steps, quicker = plan.settings.steps, step - waiting + waiting * packed / dense
    return (
        f"This run waits on the network for {waiting / step:.0%} of each step. With --exchange onebit it would take "
        f"about {show_duration(steps * quicker)}, not {show_duration(steps * step)}."
    )
