"""The shared weights s, the outer momentum v, and the arithmetic of a turn on one rank's shard of them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from eftdist.comm.codec import BLOCK, MESSAGE_BYTES, block_keys, decode_sum, encode, store_rounded
from eftdist.optim.fusion import Function, fused
from eftdist.outer.weights import LocalWeights, overlap, within
from eftdist.parallel.ownership import length
from eftdist.parallel.shards import Shard, copy_overlap, span_tensor


def _encode_drift(w: Tensor, s: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """Q(w − s), and a checksum of s that adds up over shards."""
    return encode(w.float() - s, real), s.view(torch.int32).sum(dtype=torch.int64)


def _rounded(x: Tensor) -> Tensor:
    return x.float().double()


def _add_message(g: Tensor, message: Tensor, weight: Tensor, real: Tensor) -> None:
    """One kernel serves any number of nodes, so that none is compiled when one leaves or joins."""
    g.add_(weight.double() * decode_sum([message], real).double())


def _outer_step(
    w: Tensor, s: Tensor, v: Tensor, g: Tensor, own: Tensor, eta: Tensor, mu: Tensor, real: Tensor, keys: Tensor
) -> None:
    """v ← μv + g; d = η(g + μv); s ← s + d; w ← w + d − q

    s and v must come out the same on every node, whatever its device and compiler. So each product is of two float32
    numbers, taken in float64, where it is exact: fusing it with the sum after it can then change nothing.
    """
    eta, mu, g = eta.double(), mu.double(), _rounded(g)
    momentum = _rounded(mu * v.double() + g)
    moved = (s.double() + eta * _rounded(g + mu * momentum)).float()
    store_rounded(w, w.float() + ((moved - s) - decode_sum([own], real)), keys)
    s.copy_(moved)
    v.copy_(momentum)


class OuterState:
    def __init__(self, local: LocalWeights, fuse: bool) -> None:
        self.local, self.blocks, self._fuse = local, len(local.real), fuse
        self._places, count = [], 0  # each span's rows in s and v
        for span in local.spans:
            self._places.append(slice(count, count := count + length(span)))
        self.shared = torch.zeros(count, BLOCK, device=local.real.device)
        self.momentum = torch.zeros_like(self.shared)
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

    def encode(self, fragment: slice, width: int) -> tuple[Tensor, int]:
        """[width, 18] on the host, zero where other ranks keep the blocks; and this rank's part of the checksum."""
        signs, checksum = torch.zeros(width, MESSAGE_BYTES, dtype=torch.uint8), 0
        kernel = self._kernel(_encode_drift)
        for blocks, w in self.local.read(fragment):
            message, part = kernel(w, self.shared[self._rows(blocks)], self.local.real[blocks])
            signs[within(blocks, fragment)], checksum = message.cpu(), checksum + int(part)
        return signs, checksum

    def step(
        self,
        fragment: slice,
        turn: int,
        signs: list[Tensor],
        own: Tensor | None,
        weights: list[float],
        eta: float,
        mu: float,
    ) -> None:
        """`own` is this node's message, if it counted."""
        device, add_message, outer_step = self.shared.device, self._kernel(_add_message), self._kernel(_outer_step)
        *signs, own = (x.to(device) for x in (*signs, torch.zeros_like(signs[0]) if own is None else own))
        keys = block_keys(torch.tensor(turn, device=device), length(fragment))
        rate, momentum, *shares = (torch.full((), x, dtype=torch.float32, device=device) for x in (eta, mu, *weights))
        for blocks, w in self.local.change(fragment):
            rows, part, real = self._rows(blocks), within(blocks, fragment), self.local.real[blocks]
            g = torch.zeros_like(w, dtype=torch.float64)
            for message, share in zip(signs, shares, strict=True):
                add_message(g, message[part], share, real)
            outer_step(w, self.shared[rows], self.momentum[rows], g, own[part], rate, momentum, real, keys[part])

    def reset_local(self, span: slice) -> None:
        """w ← s"""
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
        """Within it, the model holds s."""
        own = self._local_copy()
        self.reset_local(self.whole)
        try:
            yield
        finally:
            self._set_local(own)

    def export(self) -> dict[str, Tensor]:
        tensors = {"shared": self.shared, "momentum": self.momentum, "local": self._local_copy()}
        return tensors | {"spans": span_tensor(self.local.spans)}

    def load(self, shards: Sequence[Shard]) -> None:
        """From all the ranks of one node, however many it had."""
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
            for name in ("shared", "momentum", "local"):
                copy_overlap(ours[name], ours["spans"], shard[name], shard["spans"])
        self._set_local(ours["local"])

    def copy_out(self, fragment: slice) -> Tensor:
        """[2, blocks, 128] on the host: s and v, and zeros where other ranks keep them."""
        copy = torch.zeros(2, length(fragment), BLOCK)
        for target, source in zip(copy, (self.shared, self.momentum), strict=True):
            copy_overlap(target, span_tensor([fragment]), source, span_tensor(self.local.spans))
        return copy

    def copy_in(self, fragment: slice, copy: Tensor) -> None:
        for target, source in zip((self.shared, self.momentum), copy, strict=True):
            copy_overlap(target, span_tensor(self.local.spans), source, span_tensor([fragment]))
