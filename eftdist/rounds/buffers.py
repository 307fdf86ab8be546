"""Buffers, such as the statistics of batch norm, take no part in the turns. The nodes average them at the end."""

from collections.abc import Mapping, Sequence

import safetensors.torch
import torch
from torch import Tensor


def packed(buffers: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save({name: x.detach().to("cpu", copy=True).contiguous() for name, x in buffers.items()})


def mean_of(nodes: Sequence[bytes]) -> dict[str, Tensor]:
    """Takes each node's packed buffers. One that holds no floats, such as a count of batches, is the first node's."""
    unpacked = [safetensors.torch.load(each) for each in nodes]
    mean = {}
    for name in dict.fromkeys(name for each in unpacked for name in each):
        values = [each[name] for each in unpacked if name in each]
        mean[name] = values[0]
        if values[0].is_floating_point():
            mean[name] = (sum(value.double() for value in values) / len(values)).to(values[0].dtype)  # type: ignore[union-attr]
    return mean


def in_project(files: Mapping[str, bytes]) -> dict[str, Tensor]:
    """`files` are those of a project's description."""
    return mean_of([files[name] for name in sorted(files) if name.startswith("buffers-")])


@torch.no_grad()
def assign(buffers: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name in buffers.keys() & values.keys():
        buffers[name].copy_(values[name])
