"""Sharded optimizer state, with a dense or 1-bit exchange between the ranks; and local steps between nodes."""

from eftdist.exchange.rounds.local_steps import LocalSteps
from eftdist.exchange.sharded import ShardedOptimizer

__all__ = ["LocalSteps", "ShardedOptimizer"]
