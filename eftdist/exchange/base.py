"""What the exchanges have in common: the tensors that a rank holds, and the three phases of a step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from eftdist.comm.transport import Wire
from eftdist.exchange.flat import Bucket, Flat
from eftdist.optim.fusion import Function, fused
from eftdist.optim.rules import Hyper, Rule
from eftdist.optim.update import Step

Settings = Sequence[tuple[Hyper, Step]]  # by parameter group


class Exchange(ABC):
    """A step is `send` for each bucket in order, then `squares`, then `apply`."""

    keeps_residual: ClassVar[bool] = False

    def __init__(self, flat: Flat, wire: Wire, rule: Rule, state_dtype: torch.dtype, fuse: bool) -> None:
        self.flat, self.wire, self.rule, self._fuse = flat, wire, rule, fuse
        # This rank's state is its span of each bucket, end to end.
        self._places: dict[Bucket, slice] = {}
        count = 0
        for bucket in flat.buckets:
            start, count = count, count + len(flat.real[self.span(bucket)])
            self._places[bucket] = slice(start, count)
        names = rule.state + (("master",) if self.needs_master(state_dtype) else ())
        self.held = {name: flat.replica.new_zeros((count, flat.replica.shape[1]), dtype=state_dtype) for name in names}
        for bucket in flat.buckets:
            self.weights(bucket).copy_(flat.replica[self.span(bucket)])

    def span(self, bucket: Bucket) -> slice:
        """The blocks of a bucket for which this rank keeps state."""
        return bucket.own

    def needs_master(self, state_dtype: torch.dtype) -> bool:
        return True

    def weights(self, bucket: Bucket) -> Tensor:
        if "master" in self.held:
            return self.held["master"][self._places[bucket]]
        return self.flat.replica[self.span(bucket)]

    def state(self, bucket: Bucket) -> list[Tensor]:
        return [self.held[name][self._places[bucket]] for name in self.rule.state]

    def owned(self) -> list[Bucket]:
        """The buckets of which this rank owns anything."""
        return [bucket for bucket in self.flat.buckets if bucket.own.stop > bucket.own.start]

    def kernel(self, function: Function) -> Function:
        return fused(function, self.rule) if self._fuse else function

    def total(self, terms: list[Tensor]) -> Tensor:
        """The sum of float64 scalars over all ranks."""
        local = torch.stack(terms).sum() if terms else self.flat.real.new_zeros((), dtype=torch.float64)
        return self.wire.sum(local)

    @abstractmethod
    def send(self, bucket: Bucket) -> None:
        """Starts a bucket's gradient on its way to the owners."""

    @abstractmethod
    def squares(self) -> Tensor:
        """Waits for the gradient, and gives its squared norm, the same on every rank."""

    @abstractmethod
    def gradient(self, bucket: Bucket) -> Tensor:
        """The summed gradient of this rank's span, between `squares` and `apply`."""

    @abstractmethod
    def apply(self, settings: Settings, clip: Tensor, seed: Tensor) -> None:
        """Updates the weights and brings every replica up to date. `clip` is clipping's factor, or 0 to skip."""
