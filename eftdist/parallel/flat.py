"""Parameters and gradients as views of two flat buffers."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from eftdist.optim.update import matrix_shape
from eftdist.parallel import ownership
from eftdist.parallel.codec import BLOCK
from eftdist.parallel.groups import Grid, Group
from eftdist.parallel.ownership import Bucket, BucketMaker, blocks_in


def real_elements(params: Sequence[Tensor]) -> Tensor:
    """Returns, for each block, how many leading elements of each block are not padding."""
    sizes = [param.numel() for param in params]
    real = torch.full((sum(map(blocks_in, sizes)),), BLOCK, dtype=torch.int32)
    for size, stop in zip(sizes, accumulate(map(blocks_in, sizes)), strict=True):
        if size % BLOCK:
            real[stop - 1] = size % BLOCK
    return real.to(params[0].device)


def blocks_of(params: Sequence[Tensor]) -> dict[Tensor, slice]:
    """Returns each parameter's blocks, when they lie in this order. ZeRO-3 keeps a parameter's size in `ds_numel`."""
    stops = accumulate(blocks_in(getattr(param, "ds_numel", param.numel())) for param in params)
    return {param: slice(*ends) for param, ends in zip(params, pairwise([0, *stops]), strict=True)}


def align_replicas(tensors: Sequence[Tensor], group: Group) -> bool:
    """Gives every rank the first rank's values, and says whether any differed. Ranks that were seeded alike send a
    checksum, not the model."""
    if group.size == 1:
        return False
    size, checksum = sum(x.numel() for x in tensors), 0
    for x in tensors:
        checksum = zlib.crc32(x.reshape(-1).view(torch.uint8).cpu().numpy().data, checksum)
    extremes = torch.tensor([size, -size, checksum, -checksum], device=group.device)
    group.all_reduce(extremes, dist.ReduceOp.MAX)
    if extremes[0] != -extremes[1]:
        raise ValueError("the ranks were given models of different sizes")
    differ = bool(extremes[2] != -extremes[3])
    for x in tensors if differ else ():
        x.copy_(group.broadcast(x.to(group.device).contiguous()))
    return differ


class Flat:
    """Each tensor starts on a block of its own, in the order given, so blocks don't depend on the number of ranks."""

    def __init__(self, groups: Sequence[Sequence[Tensor]], grad_dtype: torch.dtype | None) -> None:
        self.params = [param for group in groups for param in group]
        self._groups = [range(*ends) for ends in pairwise([0, *accumulate(map(len, groups))])]
        dtype, device = self.params[0].dtype, self.params[0].device
        if any((param.dtype, param.device) != (dtype, device) for param in self.params):
            raise ValueError("all parameters must have one dtype and be on one device")
        if dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"parameters must be float32 or bfloat16, not {dtype}")
        self.starts = [0, *accumulate(blocks_in(param.numel()) for param in self.params)]
        self.blocks, self.real = self.starts[-1], real_elements(self.params)
        self.replica = torch.zeros(self.blocks, BLOCK, dtype=dtype, device=device)
        for param, weight in zip(self.params, self._views(self.replica), strict=True):
            param.data, param.grad = weight.copy_(param.detach()), None
        # Only now, when the parameters' own tensors have been freed, or the device would hold all three.
        self.grad = torch.zeros_like(self.replica, dtype=grad_dtype or dtype)
        self._grads = self._views(self.grad)
        for param, grad in zip(self.params, self._grads, strict=True):
            param.grad_dtype = grad.dtype
            param.grad = grad

    def _views(self, buffer: Tensor) -> list[Tensor]:
        places = zip(self.params, pairwise(self.starts), strict=True)
        return [buffer[start:stop].view(-1)[: param.numel()].view(param.shape) for param, (start, stop) in places]

    def cut(self, grid: Grid, whole_matrices: Sequence[bool]) -> list[Bucket]:
        """Returns the buckets, last parameters first, as backward finishes them. `whole_matrices` says, for each
        parameter group, whether its matrices must stay in one piece."""
        limit = ownership.bucket_blocks(self.blocks, grid.world.device.type)
        maker, buckets = BucketMaker(self.starts, limit, grid.world.rank, grid.neighbours, grid.peers), list[Bucket]()
        for group, (params, whole) in enumerate(zip(self._groups, whole_matrices, strict=True)):
            if whole and params:
                buckets += maker.by_matrices(group, params, [matrix_shape(self.params[index]) for index in params])
            else:
                buckets += maker.by_blocks(group, params)
        return buckets[::-1]

    @contextmanager
    def gradients_hidden(self) -> Iterator[None]:
        """Detaches the gradients during a compiled forward pass. Dynamo cannot trace a parameter whose gradient has
        another dtype, and would silently run all its products eagerly."""
        hides = self.grad.dtype != self.replica.dtype
        for param in self.params if hides else ():
            param.grad = None
        try:
            yield
        finally:
            for param, grad in zip(self.params, self._grads, strict=True) if hides else ():
                param.grad = grad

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
