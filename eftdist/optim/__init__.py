"""Element-wise finite-time optimizers, Muon, and the optimizers that they are compared with."""

from eftdist.optim.optimizers import EFT, EFToM, Muon, PEFToM, RuleOptimizer, SignSGD, Signum
from eftdist.optim.rules import rule

__all__ = ["EFT", "EFToM", "Muon", "PEFToM", "RuleOptimizer", "SignSGD", "Signum", "rule"]
