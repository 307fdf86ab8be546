"""What the outer loop keeps on each rank: its shard of the shared weights s and of the outer momentum v."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from eftdist.comm.codec import BLOCK, MESSAGE_BYTES, block_keys, decode_sum, encode, store_rounded
from eftdist.optim.fusion import Function, fused
from eftdist.outer.arithmetic import add_message, checksum, step_shared
from eftdist.outer.weights import LocalWeights, overlap, within
from eftdist.parallel.ownership import length
from eftdist.parallel.shards import Shard, copy_overlap, span_tensor


def _encode_drift(w: Tensor, s: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """Returns Q(w − s), and this shard's part of the checksum of s."""
    return encode(w.float() - s, real), checksum(s)


def _outer_step(
    w: Tensor,
    s: Tensor,
    v: Tensor | None,
    g: Tensor,
    own: Tensor,
    lr: Tensor,
    beta: Tensor,
    real: Tensor,
    keys: Tensor,
) -> None:
    """Moves s by d, and then w ← w + d − q. The node's own message q is now part of d, so it must not count twice."""
    change = step_shared(s, v, g, lr, beta)
    store_rounded(w, w.float() + (change - decode_sum([own], real)), keys)


class OuterState:
    """One rank's shard of the shared weights and the outer momentum, beside the node's own weights `local`."""

    def __init__(self, local: LocalWeights, fuse: bool, has_momentum: bool = True) -> None:
        self.local, self.blocks, self._fuse = local, len(local.real), fuse
        self._places, count = [], 0  # each span's rows in s and v
        for span in local.spans:
            self._places.append(slice(count, count := count + length(span)))
        self.shared = torch.zeros(count, BLOCK, device=local.real.device)
        self.momentum = torch.zeros_like(self.shared) if has_momentum else None
        for blocks, w in local.read(self.whole):
            self.shared[self._rows(blocks)] = w

    @property
    def whole(self) -> slice:
        return slice(0, self.blocks)

    def _kernel(self, function: Function) -> Function:
        return fused(function) if self._fuse else function

    def _rows(self, blocks: slice) -> slice:
        for span, place in zip(self.local.spans, self._places, strict=True):
            if span.start <= blocks.start < span.stop:
                return slice(place.start + blocks.start - span.start, place.start + blocks.stop - span.start)
        raise AssertionError("these blocks are not this rank's")

    def _shared_tensors(self) -> dict[str, Tensor]:
        return {"shared": self.shared} | ({} if self.momentum is None else {"momentum": self.momentum})

    def encode(self, fragment: slice, width: int) -> tuple[Tensor, int]:
        """Returns Q(w − s) as [width, 18] bytes on the host, with zeros where other ranks keep the blocks, and this
        rank's part of the fragment's checksum."""
        signs, total = torch.zeros(width, MESSAGE_BYTES, dtype=torch.uint8), 0
        kernel = self._kernel(_encode_drift)
        for blocks, w in self.local.read(fragment):
            message, part = kernel(w, self.shared[self._rows(blocks)], self.local.real[blocks])
            signs[within(blocks, fragment)], total = message.cpu(), total + int(part)
        return signs, total

    def step(
        self,
        fragment: slice,
        turn: int,
        signs: list[Tensor],
        own: Tensor | None,
        weights: list[float],
        lr: float,
        beta: float,
    ) -> None:
        """Takes the outer step on the weighted sum of `signs`. `own` is this node's message, if it is in that sum."""
        device, add, outer_step = self.shared.device, self._kernel(add_message), self._kernel(_outer_step)
        *signs, own = (x.to(device) for x in (*signs, torch.zeros_like(signs[0]) if own is None else own))
        keys = block_keys(torch.tensor(turn, device=device), length(fragment))
        rate, decay, *shares = (torch.full((), x, dtype=torch.float32, device=device) for x in (lr, beta, *weights))
        for blocks, w in self.local.change(fragment):
            rows, part, real = self._rows(blocks), within(blocks, fragment), self.local.real[blocks]
            g = torch.zeros_like(w, dtype=torch.float64)
            for message, share in zip(signs, shares, strict=True):
                add(g, message[part], share, real)
            v = None if self.momentum is None else self.momentum[rows]
            outer_step(w, self.shared[rows], v, g, own[part], rate, decay, real, keys[part])

    def reset_local(self, span: slice) -> None:
        """Sets the node's own weights to the shared ones: w ← s."""
        for blocks, w in self.local.change(span):
            w.copy_(self.shared[self._rows(blocks)])

    def _local_copy(self) -> Tensor:
        parts = [(self._rows(blocks), w) for blocks, w in self.local.read(self.whole)]
        copy = torch.empty_like(self.shared, dtype=parts[0][1].dtype if parts else None)
        for rows, w in parts:
            copy[rows] = w
        return copy

    def _set_local(self, values: Tensor) -> None:
        for blocks, w in self.local.change(self.whole):
            w.copy_(values[self._rows(blocks)])

    @contextmanager
    def showing_shared(self) -> Iterator[None]:
        """Puts the shared weights into the model, and the node's own back afterwards."""
        own = self._local_copy()
        self.reset_local(self.whole)
        try:
            yield
        finally:
            self._set_local(own)

    def export(self) -> dict[str, Tensor]:
        return self._shared_tensors() | {"local": self._local_copy(), "spans": span_tensor(self.local.spans)}

    def load(self, shards: Sequence[Shard]) -> None:
        """Loads what all the ranks of one node exported, however many it had."""
        ours = self.export()
        covered = sum(
            length(overlap(span, slice(*saved)))
            for span in self.local.spans
            for shard in shards
            for saved in shard["spans"].tolist()
        )
        if covered != len(self.shared):
            raise ValueError("this state is of another model, or lacks some of its node's ranks")
        for shard in shards:
            for name in ours.keys() & shard.keys() - {"spans"}:
                copy_overlap(ours[name], ours["spans"], shard[name], shard["spans"])
        self._set_local(ours["local"])

    def copy_out(self, fragment: slice) -> Tensor:
        """Returns s, and v if there is one, as [1 or 2, blocks, 128] on the host. Other ranks' blocks are zero."""
        sources = self._shared_tensors().values()
        copy = torch.zeros(len(sources), length(fragment), BLOCK)
        for target, source in zip(copy, sources, strict=True):
            copy_overlap(target, span_tensor([fragment]), source, span_tensor(self.local.spans))
        return copy

    def copy_in(self, fragment: slice, copy: Tensor) -> None:
        """Replaces this rank's part of a fragment of s and v. `copy` is shaped as `copy_out` returns it."""
        for target, source in zip(self._shared_tensors().values(), copy, strict=True):
            copy_overlap(target, span_tensor(self.local.spans), source, span_tensor([fragment]))
