"""The exchanges that `ShardedOptimizer` runs, by name."""

from eftdist.optim.rules import Hyper, Rule
from eftdist.parallel.base import Exchange
from eftdist.parallel.dense import Dense
from eftdist.parallel.onebit import OneBit
from eftdist.parallel.vote import Vote

GRADIENT_EXCHANGES: dict[str, type[Exchange]] = {kind.name: kind for kind in (Dense, OneBit, Vote)}


def choose_gradient_exchange(asked: str, rule: Rule, h: Hyper, ranks: int) -> type[Exchange]:
    """`auto` compresses only where the update is signs already, so other optimizers run exactly by default."""
    if asked == "auto":
        return OneBit if ranks > 1 and rule.in_sign_limit(h) else Dense
    if asked not in GRADIENT_EXCHANGES:
        raise ValueError(
            f"unknown exchange {asked!r}; choose from auto, {', '.join(GRADIENT_EXCHANGES)}. "
            "For local steps, wrap any optimizer in eftdist.exchange.LocalSteps."
        )
    return GRADIENT_EXCHANGES[asked]
