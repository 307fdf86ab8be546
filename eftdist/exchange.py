"""Sharded optimizer state, with a dense or 1-bit exchange between the ranks; and local steps between nodes."""

from eftdist.outer.local_steps import LocalSteps
from eftdist.parallel.sharded import ShardedOptimizer

__all__ = ["LocalSteps", "ShardedOptimizer"]
