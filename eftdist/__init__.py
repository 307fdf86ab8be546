"""Pretraining with sharded momentum and one bit a parameter on the wire.

The public library is `eftdist.optim` and `eftdist.exchange`. Everything else serves the command line and may change.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
