"""The rows that a model is given."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class MicroBatch(NamedTuple):
    """Padding is on the right, where causal attention never looks, so no mask is needed."""

    ids: Tensor  # [rows, width]
    places: Tensor  # [n]: the positions, in the flattened ids, that have a next token to predict

    def targets(self) -> Tensor:
        return self.ids.view(-1)[self.places + 1]

    def to(self, device: torch.device) -> "MicroBatch":
        return MicroBatch(*(tensor.to(device, non_blocking=True) for tensor in self))


@dataclass(frozen=True)
class Batch:
    micro_batches: list[MicroBatch]  # this rank's
    tokens: int  # real ones, over all ranks
    targets: int  # over the ranks that sum their gradients: what the summed loss is divided by
