"""Pretraining with sharded momentum and signs on the wire.

The public library is `pretrain`, `load_run`, `eftdist.optim` and `eftdist.exchange`. Everything else serves the
command line and may change.
"""

import importlib
from typing import Any

__version__ = "0.5.0"
__all__ = ["__version__", "load_run", "pretrain"]


def __getattr__(name: str) -> Any:
    """Late, because they import torch and `--help` must not."""
    if name not in __all__:
        raise AttributeError(f"module 'eftdist' has no attribute {name!r}")
    return getattr(importlib.import_module("eftdist.api"), name)
