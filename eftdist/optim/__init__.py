"""Element-wise finite-time optimizers, and the rules that they are compared with."""

from eftdist.optim.optimizers import EFT, EFToM, PEFToM, RuleOptimizer, SignSGD, Signum
from eftdist.optim.rules import rule

__all__ = ["EFT", "EFToM", "PEFToM", "RuleOptimizer", "SignSGD", "Signum", "rule"]
