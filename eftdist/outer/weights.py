"""A node's own weights w, as blocks that can be read and changed, whichever optimizer keeps them."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Protocol

import torch
from torch import Tensor

from eftdist.comm.codec import BLOCK
from eftdist.parallel.dense import Dense
from eftdist.parallel.flat import real_elements
from eftdist.parallel.ownership import blocks_in, length


def overlap(first: slice, second: slice) -> slice:
    start = max(first.start, second.start)
    return slice(start, max(start, min(first.stop, second.stop)))


def within(inner: slice, outer: slice) -> slice:
    return slice(inner.start - outer.start, inner.stop - outer.start)


class LocalWeights(Protocol):
    real: Tensor  # [blocks] of the whole model: see codec.py
    spans: list[slice]  # the blocks that this rank keeps

    def read(self, span: slice) -> Iterator[tuple[slice, Tensor]]:
        """This rank's runs of blocks within `span`, each with its values."""

    def change(self, span: slice) -> Iterator[tuple[slice, Tensor]]:
        """The same, to be changed in place. Once the last has been taken, every replica of the node follows."""


class ShardedWeights:
    """The master weights of a ShardedOptimizer over one node's ranks."""

    def __init__(self, exchange: Dense) -> None:
        self._exchange, self.real = exchange, exchange.flat.real
        self.spans = [bucket.own for bucket in exchange.owned()]

    def read(self, span: slice) -> Iterator[tuple[slice, Tensor]]:
        for bucket in self._exchange.buckets:
            if length(blocks := overlap(span, bucket.own)):
                yield blocks, self._exchange.weights(bucket)[within(blocks, bucket.own)]

    def change(self, span: slice) -> Iterator[tuple[slice, Tensor]]:
        yield from self.read(span)
        for bucket in self._exchange.buckets:
            if length(overlap(span, bucket.blocks)):
                self._exchange.publish(bucket)


class PlainWeights:
    """The parameters of any other optimizer. They stay where they are, and pass through a padded copy."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params, self.real = params, real_elements(params)
        starts = [0, *accumulate(blocks_in(param.numel()) for param in params)]
        self.spans = [slice(start, stop) for start, stop in pairwise(starts)]

    def _copies(self, span: slice) -> Iterator[tuple[Tensor, Tensor, slice, Tensor]]:
        for param, own in zip(self._params, self.spans, strict=True):
            if length(blocks := overlap(span, own)):
                padded = param.new_zeros(length(own) * BLOCK, dtype=torch.float32)
                padded[: param.numel()] = param.detach().flatten()
                yield param, padded, blocks, padded.view(-1, BLOCK)[within(blocks, own)]

    def read(self, span: slice) -> Iterator[tuple[slice, Tensor]]:
        return ((blocks, values) for _, _, blocks, values in self._copies(span))

    def change(self, span: slice) -> Iterator[tuple[slice, Tensor]]:
        for param, padded, blocks, values in self._copies(span):
            yield blocks, values
            param.detach().copy_(padded[: param.numel()].view(param.shape))
