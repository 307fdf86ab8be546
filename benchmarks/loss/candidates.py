"""Variants of Muon, written as custom update rules. `--opt benchmarks/loss/candidates.py:NAME` runs one."""

import math

import torch
from torch import Tensor

from eftdist.optim import rule
from eftdist.optim.rules import Hyper, Outputs, orthogonalize


def _momentum(g: Tensor, m: Tensor, h: Hyper) -> tuple[Tensor, Tensor]:
    new = h.beta * m + (1 - h.beta) * g
    return h.ahead(new, m), new


def _at_muons_size(u: Tensor) -> Tensor:
    """Scales `u` to the norm of Muon's update, whose singular values Newton–Schulz leaves near 0.9."""
    return u * (0.9 * 0.2 * math.sqrt(u.numel()) / u.norm().clamp(min=1e-30))


@rule("momentum", matrix=True)
def spectral(g: Tensor, m: Tensor, h: Hyper, t: Tensor) -> Outputs:
    """Applies the paper's F to the singular values: σ^p2 in place of sign(σ), without F's second term."""
    ahead, new = _momentum(g, m, h)
    left, sigma, right = torch.linalg.svd(ahead, full_matrices=False)
    return _at_muons_size(left * sigma**h.p2 @ right), new


@rule("momentum", "rows", matrix=True)
def normuon(g: Tensor, m: Tensor, rows: Tensor, h: Hyper, t: Tensor) -> Outputs:
    """Li et al. (2025): each row of Muon's update is divided by its running size."""
    ahead, new = _momentum(g, m, h)
    u = orthogonalize(ahead[None])[0]
    rows = 0.95 * rows + 0.05 * u.square().mean(1, keepdim=True)
    return _at_muons_size(u / (rows.sqrt() + 1e-10)), new, rows


@rule("momentum", matrix=True)
def cautious(g: Tensor, m: Tensor, h: Hyper, t: Tensor) -> Outputs:
    """Liang et al. (2024): an element moves only where the update agrees with the gradient."""
    ahead, new = _momentum(g, m, h)
    u = orthogonalize(ahead[None])[0]
    return _at_muons_size(u * (u * g > 0)), new
