"""The loss over validation rows."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from eftdist.data.rows import Rows
from eftdist.reporter import Reporter
from eftdist.train.batches import Batcher, MicroBatch


@torch.no_grad()
def summed_loss(
    loss_of: Callable[[MicroBatch], Tensor], batcher: Batcher, rows: Rows, reporter: Reporter
) -> tuple[float, int]:
    """This rank's part of the loss, summed over tokens; and the number of those tokens on all ranks."""
    losses, targets, stride = [], 0, batcher.micro_batch_size * batcher.ranks
    for start in range(0, rows.count, stride):
        reporter.progress("Validating", start, rows.count)
        batch = batcher.batch(rows, np.arange(start, min(start + stride, rows.count)))
        losses += [loss_of(micro_batch) for micro_batch in batch.micro_batches]
        targets += batch.targets
    reporter.progress("Validating", rows.count, rows.count)
    return torch.stack(losses).double().sum().item() if losses else 0.0, targets
