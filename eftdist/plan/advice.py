"""What a run says, once, when the network holds it back."""

from eftdist.config.exchanges import EXCHANGES
from eftdist.engines.plan import Plan
from eftdist.parallel.onebit import OneBit
from eftdist.plan import estimates
from eftdist.units import show_duration

_MOSTLY = 0.5


def network_advice(plan: Plan, step: float, waiting: float) -> str | None:
    """`step` and `waiting` are a step's typical seconds."""
    # Ranks that take turns on a core or a card wait for each other, not for the network.
    if plan.ranks == 1 or plan.local_ranks > (plan.machine.gpus or plan.machine.cores):
        return None
    exchange, steps, compute = EXCHANGES[plan.settings.exchange], plan.settings.steps, step - waiting
    waits = f"This run waits on the network for {waiting / step:.0%} of each step"
    if not exchange.synchronous:
        remedy = "In a new run, --link auto fits the traffic to the link, and --share auto evens out unequal nodes."
        return f"{waits}, or for a slower node. {remedy}" if waiting > _MOSTLY * compute else None
    advice = []
    if plan.nodes > 1 and step > plan.nodes * compute:
        alone = show_duration(steps * plan.nodes * compute)
        advice.append(
            f"It is slower than one of its nodes alone, which would take about {alone}. "
            f"With --exchange local --link auto, in a new run, it would take about {show_duration(steps * compute)}."
        )
    if exchange.exact and waiting > _MOSTLY * step:
        packed, dense = (estimates.rank_bytes(plan, each) for each in (OneBit.cost(plan.sizes), estimates.cost(plan)))
        quicker = compute + waiting * packed / dense
        advice.append(f"With --exchange onebit it would take about {show_duration(steps * quicker)}.")
    return " ".join([f"{waits}, and will take {show_duration(steps * step)}.", *advice]) if advice else None
