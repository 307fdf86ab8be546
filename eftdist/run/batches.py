"""One rank's share of a global batch, as micro-batches on its device."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from eftdist.data.rows import RowBatch, Rows
from eftdist.data.tokenizer import Tokenizer
from eftdist.models.batch import Batch, MicroBatch
from eftdist.parallel.split import Split, row_counts
from eftdist.reporter import Reporter

_WORTH_SKIPPING = 0.02  # the share of padding from which skipping it repays the copies around attention


@dataclass(frozen=True)
class Batcher:
    rank: int
    ranks: int
    micro_batch_size: int
    pin: bool
    lockstep: bool = False  # every rank runs as many micro-batches, with empty ones if need be, as ZeRO requires
    within_documents: bool = False  # attention stays within each document of a row

    def batch(self, rows: RowBatch, split: Split | None = None) -> Batch:
        """Without a `split`, all ranks take even parts."""
        split = split or Split.even(self.rank, self.ranks)
        indices, size = np.arange(len(rows)), self.micro_batch_size
        own = split.own(indices)
        count = max(row_counts(split.weights, len(rows))) if self.lockstep else len(own)
        micro_batches = [self._micro_batch(rows[own[start : start + size]]) for start in range(0, count, size)]
        # A batch may hold nothing to predict, such as validation documents alone. Its loss and gradient are then 0.
        targets = max(1, int(rows.predicted[split.pooled(indices)].sum()))
        return Batch(micro_batches, int(rows.lengths.sum()), targets)

    def _micro_batch(self, rows: RowBatch) -> MicroBatch:
        ids, lengths = rows.ids, rows.lengths
        if not len(rows):
            ids, lengths = np.zeros((1, 2), np.int64), np.zeros(1)
        places = np.flatnonzero(rows.predicted) - 1
        apart = rows.keeps_apart | self.within_documents
        documents = real = None
        if apart.any():
            documents = self._tensor(rows.document_numbers() * apart[:, None])
        is_real = np.arange(ids.shape[1]) < lengths[:, None]
        if _WORTH_SKIPPING < 1 - is_real.mean() < 1:
            real = self._tensor(np.flatnonzero(is_real))
        return MicroBatch(self._tensor(ids), self._tensor(places), documents, real)

    def _tensor(self, array: np.ndarray) -> Tensor:
        if self.pin:
            with suppress(RuntimeError):  # a system may refuse, as WSL2 does, and the copy is then only slower
                return torch.from_numpy(array).pin_memory()
        return torch.from_numpy(array)

    def steps(
        self, rows_of: Callable[[int], RowBatch], steps: range, split: Callable[[], Split | None] = lambda: None
    ) -> Iterator[tuple[int, Batch]]:
        """Yields each step's batch. It is read while the step before runs, and again if that step changed the split."""

        def read(step: int, split: Split | None) -> tuple[Batch, Split | None]:
            return self.batch(rows_of(step), split), split

        # A new thread starts on GPU 0.
        on_own_gpu = partial(torch.cuda.set_device, torch.cuda.current_device()) if self.pin else None
        with ThreadPoolExecutor(1, initializer=on_own_gpu) as reader:
            coming = reader.submit(read, steps.start, split())
            for step in steps:
                batch, used_split = coming.result()
                if step + 1 in steps:
                    coming = reader.submit(read, step + 1, split())
                if used_split != split():
                    batch, _ = read(step, split())
                yield step, batch


def predicted_bytes(rows: Rows, tokenizer: Tokenizer) -> int:
    """Counts the UTF-8 bytes that the predicted tokens stand for. Each run of them is counted with the token before
    it, since a tokenizer may drop the space at the start of a text."""
    batch, total = rows.take_all(), 0
    for ids, predicted in zip(batch.ids, batch.predicted, strict=True):
        edges = np.flatnonzero(np.diff(predicted, append=False))
        for before, last in edges.reshape(-1, 2):
            total += tokenizer.byte_count(ids[before : last + 1].tolist()) - tokenizer.byte_count([int(ids[before])])
    return total


@torch.no_grad()
def summed_loss(
    loss_of: Callable[[MicroBatch], Tensor], batcher: Batcher, rows: Rows, reporter: Reporter
) -> tuple[float, int]:
    """Gives this rank's part of the summed loss over all of `rows`, and the number of tokens that all ranks predict."""
    losses, targets, stride = [], 0, batcher.micro_batch_size * batcher.ranks
    for start in range(0, rows.count, stride):
        reporter.progress("Validating", start, rows.count)
        taken = rows.take(np.arange(start, min(start + stride, rows.count)))
        losses += [loss_of(micro_batch) for micro_batch in batcher.batch(taken).micro_batches]
        targets += int(taken.predicted.sum())
    reporter.progress("Validating", rows.count, rows.count)
    return torch.stack(losses).double().sum().item() if losses else 0.0, targets
