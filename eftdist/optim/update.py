"""One step of an update rule on one tensor, in place. Every optimizer here goes through it, eagerly or fused."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from eftdist.optim.rules import Hyper, Outputs, Rule, saturate


class Step(NamedTuple):
    """What changes from step to step. These are 0-d tensors, so that a fused kernel is compiled only once."""

    lr: Tensor
    t: Tensor
    scale: Tensor | None = None  # multiplies the gradient: averaging and clipping
    finite: Tensor | None = None  # where false, nothing changes; decided on the device, without a sync
    gain: Tensor | None = None  # Rule.gain of the whole model
    row_share: Tensor | None = None  # [rows, 1]: the share of each row that is not padding


def scalar(value: float | Tensor, device: torch.device) -> Tensor:
    """Returns a 0-d float64, since 1 − β₂ᵗ cancels in float32. It is filled on the device, as a copy would sync."""
    if isinstance(value, Tensor):
        return value.to(device, torch.float64)
    return torch.full((), value, dtype=torch.float64, device=device)


def widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def matrix_shape(x: Tensor) -> tuple[int, int]:
    """A convolution's filters count as a matrix, with a row each."""
    return len(x), x.shape[1:].numel()


def direction(rule: Rule, h: Hyper, w: Tensor, g: Tensor, state: Sequence[Tensor], step: Step) -> Outputs:
    """Returns (u, *new_state), and changes nothing."""
    g = widen(g) if step.scale is None else widen(g) * step.scale
    if h.coupled_decay:
        g = g + h.weight_decay * widen(w)
    return rule.function(g, *[widen(part) for part in state], h, step.t)


def sum_of_squares(x: Tensor) -> Tensor:
    """Sums in float64, where the square of no float32 overflows."""
    return torch.linalg.vector_norm(x, dtype=torch.float64).square()


def descend(h: Hyper, w: Tensor, u: Tensor, step: Step) -> Tensor:
    """Returns w·(1 − lr·wd) − lr·u. The decay is added to the step, since 1 − lr·wd loses most of it in float32."""
    w, change = widen(w), step.lr * u
    if h.weight_decay and not h.coupled_decay:
        change = change + (step.lr * h.weight_decay) * w
    return w - change


def store(targets: Sequence[Tensor], values: Sequence[Tensor], step: Step) -> None:
    for target, value in zip(targets, values, strict=True):
        target.copy_(value if step.finite is None else torch.where(step.finite, value, target))


def update(rule: Rule, h: Hyper, w: Tensor, g: Tensor, state: Sequence[Tensor], step: Step) -> None:
    u, *new_state = direction(rule, h, w, g, state, step)
    if step.gain is not None:
        u = saturate((u.double() * step.gain).to(u.dtype))  # the gain of a denormal norm is past float32
    if step.row_share is not None:  # padding has made the row's root mean square too small by this factor
        u = u * step.row_share.sqrt()
    store([w, *state], [descend(h, w, u, step), *new_state], step)


def clip_or_skip(norm: Tensor, clip: float | None, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Returns whether a step with this gradient norm is taken, and clipping's factor (0 if it is not).

    Advances `counts`: the steps taken, skipped, and skipped in a row.
    """
    finite = norm.isfinite()
    counts.copy_(torch.stack([counts[0] + finite, counts[1] + ~finite, (counts[2] + 1) * ~finite]))
    factor = (clip / (norm + 1e-6)).clamp(max=1) if clip else torch.ones_like(norm)
    return finite, torch.where(finite, factor, 0.0)
