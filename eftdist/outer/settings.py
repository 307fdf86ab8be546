"""The outer step's settings, and their defaults."""

from typing import NamedTuple

from eftdist.outer.schedule import FRAGMENTS, SYNC_EVERY


class OuterSettings(NamedTuple):
    sync_every: int
    lr: float
    beta: float
    fragments: int = FRAGMENTS

    @classmethod
    def for_nodes(cls, nodes: int) -> "OuterSettings":
        """The mean of more nodes' moves is shorter and less noisy, so it takes a longer outer step."""
        lr, beta = (1.0, 0.0) if nodes == 1 else (0.8, 0.6) if nodes == 2 else (1.0, 0.7)
        return cls(SYNC_EVERY, lr, beta)
