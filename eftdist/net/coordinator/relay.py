"""Past three nodes, the coordinator sends down their mean, so that a node's traffic does not grow with their number."""

import torch
from torch import Tensor
from torch.nn import functional as F

from eftdist.comm.codec import BLOCK, MESSAGE_BYTES, SIGN_BYTES, encode, scale_of, without_padding

MOST_NODES_FORWARDED = 3  # each then gets two messages, which is what the mean takes
_SIGNS_OF_BYTE = ((torch.arange(256)[:, None] >> torch.arange(8)) & 1) * 2.0 - 1  # [256, 8]


def weighted_sum(messages: list[Tensor], weights: list[float], real: Tensor) -> Tensor:
    """Decodes and sums [blocks, 18] messages to [blocks, 128]. Looking each byte up in a table of its eight signs is
    several times faster on a CPU than unpacking bits."""
    indices = torch.stack([message[:, :SIGN_BYTES] for message in messages], dim=-1).int()  # [blocks, 16, messages]
    scales = torch.stack([scale_of(message) for message in messages], dim=-1) * torch.tensor(weights)
    per_byte = scales[:, None].expand_as(indices).flatten(0, 1)
    sums = F.embedding_bag(indices.flatten(0, 1), _SIGNS_OF_BYTE, mode="sum", per_sample_weights=per_byte)
    values = sums.view(-1, SIGN_BYTES, 8).transpose(1, 2).reshape(-1, BLOCK)
    return values if int(real.min()) == BLOCK else without_padding(values, real)


def compress_mean(messages: list[Tensor], weights: list[float], residual: Tensor, real: Tensor) -> Tensor:
    """Returns [2, blocks, 18]: Q(g + e) of the mean g, and Q of what that left. What both leave stays in the residual
    e, and goes out with this fragment's next turn."""
    rest = weighted_sum(messages, weights, real).add_(residual)
    parts = torch.empty(2, len(real), MESSAGE_BYTES, dtype=torch.uint8)
    for part in parts:
        part.copy_(encode(rest, real))
        rest.sub_(weighted_sum([part], [1.0], real))
    residual.copy_(rest)
    return parts
