"""Sharded optimizer state, with a dense or 1-bit exchange between the ranks."""

from eftdist.exchange.sharded import ShardedOptimizer

__all__ = ["ShardedOptimizer"]
