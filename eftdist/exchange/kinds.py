"""The exchanges by name. Whatever differs between them, ask the class."""

from eftdist.exchange.base import Exchange
from eftdist.exchange.dense import Dense
from eftdist.exchange.onebit import OneBit
from eftdist.exchange.rounds.kind import Local
from eftdist.exchange.vote import Vote
from eftdist.optim.rules import Hyper, Rule

EXCHANGES: dict[str, type[Exchange]] = {kind.name: kind for kind in (Dense, OneBit, Vote, Local)}


def choose_exchange(asked: str, rule: Rule, h: Hyper, ranks: int) -> type[Exchange]:
    """`auto` compresses only where the update is signs already, so that other rules run exactly unless asked."""
    if asked == "auto":
        return OneBit if ranks > 1 and rule.in_sign_limit(h) else Dense
    if asked not in EXCHANGES:
        raise ValueError(f"unknown exchange {asked!r}; choose from auto, {', '.join(EXCHANGES)}")
    return EXCHANGES[asked]
