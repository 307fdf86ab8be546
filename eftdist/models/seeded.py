"""The weights that a run from scratch starts with. It needs no transformers, so a coordinator can draw them too."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor


def draw_weights(shapes: Iterable[tuple[str, Sequence[int]]], std: float, seed: int) -> Iterator[Tensor]:
    """Yields each named tensor in float32 on the host, so a seed gives the same start on any device and in any
    precision. Matrices are normal, biases are zero, and the norms' gains are one."""
    generator = torch.Generator().manual_seed(seed)
    for name, shape in shapes:
        if len(shape) > 1:
            yield torch.empty(shape).normal_(0, std, generator=generator)
        else:
            yield torch.full(shape, 0.0 if name.endswith("bias") else 1.0)
