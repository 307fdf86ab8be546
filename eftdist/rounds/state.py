"""What the outer loop keeps on each rank: its shard of the shared weights s and of the outer momentum v."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from eftdist.optim.fusion import Function, fused
from eftdist.parallel.codec import (
    BLOCK,
    MESSAGE_BYTES,
    block_keys,
    decode_sum,
    encode,
    encode_by_halving,
    store_rounded,
)
from eftdist.parallel.offload import Offload, state_memory
from eftdist.parallel.ownership import length, overlap, split, within
from eftdist.parallel.shards import Shard, copy_overlap, span_tensor
from eftdist.rounds.arithmetic import add_message, checksum, step_shared
from eftdist.rounds.weights import TURN_BLOCKS, LocalWeights
from eftdist.tensor_files import LazyTensor


def _encode_drift(w: Tensor, s: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """Returns Q(w − s), and this shard's part of the checksum of s."""
    return encode(w.float() - s, real), checksum(s)


def _encode_rest(w: Tensor, s: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    return encode_by_halving(w.float() - s), checksum(s)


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

    def __init__(self, local: LocalWeights, fuse: bool, has_momentum: bool = True, offload: Offload = False) -> None:
        self.local, self.blocks, self._fuse = local, len(local.real), fuse
        self._places, count = [], 0  # each span's rows in s and v
        for span in local.spans:
            self._places.append(slice(count, count := count + length(span)))
        self._memory = state_memory(local.real.device, offload)
        self.shared = self._memory.zeros((count, BLOCK), torch.float32)
        self.momentum = self._memory.zeros((count, BLOCK), torch.float32) if has_momentum else None
        self.adopt_local()

    def adopt_local(self) -> None:
        """Makes the node's own weights the shared ones, before the first step: s ← w."""
        for blocks, w in self.local.read(self.whole):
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

    def _staged(self, span: slice, *tensors: Tensor, write_back: bool) -> Iterator[list[Tensor]]:
        """Yields these tensors' rows on the device, for the same runs of blocks as `local.read(span)` yields."""
        runs = [run for own in self.local.spans if length(run := overlap(span, own))]
        return self._memory.staged(([x[self._rows(run)] for x in tensors] for run in runs), write_back=write_back)

    def encode(self, fragment: slice, width: int, by_halving: bool = False) -> tuple[Tensor, int]:
        """Returns Q(w − s) as [width, 18] bytes on the host, with zeros where other ranks keep the blocks, and this
        rank's part of the fragment's checksum."""
        signs, total = torch.zeros(width, MESSAGE_BYTES, dtype=torch.uint8), 0
        kernel = _encode_rest if by_halving else self._kernel(_encode_drift)  # the first is too rare to compile
        shared = self._staged(fragment, self.shared, write_back=False)
        for (blocks, w), (s,) in zip(self.local.read(fragment), shared, strict=True):
            message, part = kernel(w, s, self.local.real[blocks])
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
        device, add, outer_step = self._memory.device, self._kernel(add_message), self._kernel(_outer_step)
        own = torch.zeros_like(signs[0]) if own is None else own
        keys = block_keys(torch.tensor(turn, device=device), length(fragment))
        rate, decay, *shares = (torch.full((), x, dtype=torch.float32, device=device) for x in (lr, beta, *weights))
        shared = self._staged(fragment, *self._shared_tensors().values(), write_back=True)
        for (blocks, w), (s, *v) in zip(self.local.change(fragment), shared, strict=True):
            part, real = within(blocks, fragment), self.local.real[blocks]
            g = torch.zeros_like(w, dtype=torch.float64)
            for message, share in zip(signs, shares, strict=True):
                add(g, message[part].to(device), share, real)
            outer_step(w, s, v[0] if v else None, g, own[part].to(device), rate, decay, real, keys[part])

    def reset_local(self, span: slice) -> None:
        """Sets the node's own weights to the shared ones: w ← s."""
        for blocks, w in self.local.change(span):
            w.copy_(self.shared[self._rows(blocks)])

    def _local_copy(self) -> Tensor:
        """Returns this rank's shard of w, on the host."""
        copy = torch.empty(self.shared.shape, dtype=self.local.dtype)
        for blocks, w in self.local.read(self.whole):
            copy[self._rows(blocks)] = w
        return copy

    def _swap(self) -> None:
        shared = self._staged(self.whole, self.shared, write_back=True)
        for (_, w), (s,) in zip(self.local.change(self.whole), shared, strict=True):
            own = w.clone()
            w.copy_(s)
            s.copy_(own)

    @contextmanager
    def showing_shared(self, in_place: bool = False) -> Iterator[None]:
        """Puts the shared weights into the model, and the node's own back afterwards.

        The node's own wait in a copy on the host. With `in_place`, float32 ones swap places with s instead, which takes
        no memory; the caller must then neither change the model nor use this state until they have swapped back.
        """
        with ExitStack() as afterwards:
            if in_place and self.local.dtype == torch.float32:
                self._swap()
                afterwards.callback(self._swap)
            else:
                afterwards.callback(self._set_local, [self.export()])
                self.reset_local(self.whole)
            yield

    def _set_local(self, shards: Sequence[Shard]) -> None:
        """With no shards, it only brings the model up to date with the master weights."""
        for blocks, w in self.local.change(self.whole):
            for shard in shards:
                copy_overlap(w, span_tensor([blocks]), shard["local"], shard["spans"])

    def export(self) -> dict[str, Tensor]:
        return self._shared_tensors() | {"local": self._local_copy(), "spans": span_tensor(self.local.spans)}

    def export_in_place(self) -> dict[str, Tensor | LazyTensor]:
        """Returns what `export` does, with no copy, for writing at once beside the optimizer's state. It leaves w out
        where that state holds it."""
        w = LazyTensor(self.shared.shape, self.local.dtype, lambda: (w for _, w in self.local.read(self.whole)))
        own = {} if self.local.saved_by_optimizer else {"local": w}
        return {**self._shared_tensors(), **own, "spans": span_tensor(self.local.spans)}

    def load(self, shards: Sequence[Shard]) -> None:
        """Loads what all the ranks of one node exported, however many it had. Load the optimizer's state first."""
        saved = [slice(*span) for shard in shards for span in shard["spans"].tolist()]
        if sum(length(overlap(ours, theirs)) for ours in self.local.spans for theirs in saved) != len(self.shared):
            raise ValueError("this state is of another model, or lacks some of its node's ranks")
        for shard in shards:
            for name, tensor in self._shared_tensors().items():
                if name in shard:
                    copy_overlap(tensor, span_tensor(self.local.spans), shard[name], shard["spans"])
        self._set_local([shard for shard in shards if "local" in shard])

    def _pieces(self, fragment: slice, rows: slice) -> Iterator[tuple[Tensor, slice, slice]]:
        """A fragment travels as its blocks of s and then its blocks of v, if there is one. Yields each tensor that
        these rows of it touch, the blocks of the model that they are, and their place within `rows`."""
        for index, tensor in enumerate(self._shared_tensors().values()):
            own = slice(index * length(fragment), (index + 1) * length(fragment))
            if length(part := overlap(rows, own)):
                start = fragment.start + part.start - own.start
                yield tensor, slice(start, start + length(part)), within(part, rows)

    def chunks(self, fragment: slice) -> list[slice]:
        """Cuts a fragment's rows of s and v into pieces that are small enough to copy between ranks."""
        count = len(self._shared_tensors()) * length(fragment)
        return split(slice(0, count), -(-count // TURN_BLOCKS))

    def copy_out(self, fragment: slice, rows: slice) -> Tensor:
        """Returns these rows of a fragment as [rows, 128] on the host. Other ranks' blocks are zero."""
        copy = torch.zeros(length(rows), BLOCK)
        for tensor, blocks, place in self._pieces(fragment, rows):
            copy_overlap(copy[place], span_tensor([blocks]), tensor, span_tensor(self.local.spans))
        return copy

    def copy_in(self, fragment: slice, first_row: int, copy: Tensor) -> None:
        """Replaces this rank's part of some rows of a fragment. `copy` is shaped as `copy_out` returns it."""
        for tensor, blocks, place in self._pieces(fragment, slice(first_row, first_row + len(copy))):
            copy_overlap(tensor, span_tensor(self.local.spans), copy[place], span_tensor([blocks]))
