"""Parameters and gradients as views of two flat buffers, cut into buckets and shared out among the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from eftdist.comm.codec import BLOCK
from eftdist.comm.transport import Wire


@dataclass(frozen=True, eq=False)
class Bucket:
    """Blocks that travel together. All slices index the model's blocks.

    A bucket is cut into a lane for each rank of a node, and each lane into a part for each node.
    """

    group: int  # the parameter group
    params: frozenset[int]  # the parameters that it overlaps
    blocks: slice
    lanes: dict[int, slice]  # by neighbour
    lane: slice  # this rank's
    parts: dict[int, slice]  # of this rank's lane, by owner
    own: slice  # this rank's


def blocks_in(elements: int) -> int:
    return -(-elements // BLOCK)


def split(span: slice, count: int) -> list[slice]:
    """`count` consecutive slices, whose lengths differ by one at most and may be zero."""
    edges = [span.start + (span.stop - span.start) * index // count for index in range(count + 1)]
    return [slice(start, stop) for start, stop in pairwise(edges)]


def bucket_blocks(total: int, device_type: str) -> int:
    """An eighth of the model, so that most of it overlaps with backward; within what repays a message's fixed cost,
    and what keeps a kernel's temporaries small.

    It decides what each rank owns. Nodes with separate disks can resume only while that stays as it was saved.
    """
    return min(max(total // 8, 2**11), 2**18 if device_type == "cuda" else 2**14)


class Flat:
    """Each tensor starts on a block of its own, in the order given, so blocks don't depend on the number of ranks."""

    def __init__(self, groups: Sequence[Sequence[Tensor]], wire: Wire, grad_dtype: torch.dtype | None) -> None:
        self.params = [param for group in groups for param in group]
        dtype, device = self.params[0].dtype, self.params[0].device
        if any((param.dtype, param.device) != (dtype, device) for param in self.params):
            raise ValueError("all parameters must have one dtype and be on one device")
        if dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"parameters must be float32 or bfloat16, not {dtype}")
        self._starts = [0, *accumulate(blocks_in(param.numel()) for param in self.params)]
        self.blocks = self._starts[-1]
        self.replica = torch.zeros(self.blocks, BLOCK, dtype=dtype, device=device)
        self.grad = torch.zeros_like(self.replica, dtype=grad_dtype or dtype)
        real = torch.full((self.blocks,), BLOCK, dtype=torch.int32)
        self._grads = []
        for param, (start, stop) in zip(self.params, pairwise(self._starts), strict=True):
            if param.numel() % BLOCK:
                real[stop - 1] = param.numel() % BLOCK
            weight, grad = (
                x[start:stop].view(-1)[: param.numel()].view(param.shape) for x in (self.replica, self.grad)
            )
            param.data = weight.copy_(param.detach())
            param.grad = None
            param.grad_dtype = grad.dtype
            param.grad = grad
            self._grads.append(grad)
        self.real = real.to(device)
        self.buckets = self._cut([len(group) for group in groups], wire)

    def _cut(self, group_sizes: list[int], wire: Wire) -> list[Bucket]:
        """Last parameters first: the order in which backward finishes them."""
        limit = bucket_blocks(self.blocks, wire.device.type)
        buckets = []
        for group, (first, last) in enumerate(pairwise([0, *accumulate(group_sizes)])):
            span = slice(self._starts[first], self._starts[last])
            if span.start == span.stop:
                continue
            for blocks in split(span, -(-(span.stop - span.start) // limit)):
                params = frozenset(
                    index
                    for index in range(first, last)
                    if max(self._starts[index], blocks.start) < min(self._starts[index + 1], blocks.stop)
                )
                lanes = dict(zip(wire.neighbours, split(blocks, len(wire.neighbours)), strict=True))
                parts = dict(zip(wire.peers, split(lanes[wire.rank], len(wire.peers)), strict=True))
                buckets.append(Bucket(group, params, blocks, lanes, lanes[wire.rank], parts, parts[wire.rank]))
        return buckets[::-1]

    def check_bound(self) -> None:
        home = self.replica.untyped_storage().data_ptr()
        for param, grad in zip(self.params, self._grads, strict=True):
            if param.grad is not grad:
                raise RuntimeError(
                    "a gradient is no longer a view of the exchange's buffer, as happens after model.zero_grad(). "
                    "Call the optimizer's zero_grad() instead."
                )
            if param.untyped_storage().data_ptr() != home:
                raise RuntimeError("a parameter was moved or cast after the optimizer was made. Do that first.")
