"""The rows of each step. They follow from the run's settings and the source alone, so the position is the step."""

import hashlib

import numpy as np

from eftdist.data.store import Store


def shuffled(positions: np.ndarray, count: int, key: str) -> np.ndarray:
    """Where a permutation of range(count) sends `positions`.

    It is a Feistel network, so it takes no memory, costs the same at any step, and doesn't hang on the stream of a
    library's generator. A value that lands past `count` goes through again.
    """
    half = np.uint64(max(1, ((count - 1).bit_length() + 1) // 2))
    mask = np.uint64(2 ** int(half) - 1)
    round_keys = np.frombuffer(hashlib.sha384(key.encode()).digest(), "<u8")
    values = positions.astype(np.uint64)
    pending = np.ones(len(values), bool)
    while pending.any():
        left, right = values[pending] >> half, values[pending] & mask
        for round_key in round_keys:
            mixed = (right ^ round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        values[pending] = (left << half) | right
        pending = values >= count
    return values.astype(np.int64)


class Rows:
    """The first `count` rows of a split, however many more the store has grown.

    Once made, it goes on working though the store's folder is deleted. Unpickling it opens the folder anew.
    """

    def __init__(self, store: Store, name: str, count: int) -> None:
        self.count, self.seq_len, self._pack = min(count, store.rows(name)), store.seq_len, store.pack
        self._ends, self._tokens = store.arrays(name)
        self._made_from = (store, name, self.count)

    def __reduce__(self) -> tuple[type["Rows"], tuple[Store, str, int]]:
        return Rows, self._made_from

    def of_step(self, step: int, batch_size: int, seed: int) -> np.ndarray:
        """The indices of a step's global batch. Steps count from 1, and each epoch has an order of its own."""
        epochs, positions = np.divmod(np.arange((step - 1) * batch_size, step * batch_size), self.count)
        return np.concatenate(
            [shuffled(positions[epochs == epoch], self.count, f"{seed}/{epoch}") for epoch in np.unique(epochs)]
        )

    def spans(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's first token and its length. Padding is known by length, since a document may spell any id."""
        if self._pack:
            starts = indices * self.seq_len
            return starts, np.minimum(self.seq_len, len(self._tokens) - starts)
        starts = np.where(indices > 0, self._ends[indices - 1], 0)
        return starts, self._ends[indices] - starts

    def take(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Ids as [rows, seq_len], padded with zeros, and each row's length."""
        starts, lengths = self.spans(indices)
        ids = np.zeros((len(indices), self.seq_len), np.int64)
        for row, start, length in zip(ids, starts, lengths, strict=True):
            row[:length] = self._tokens[start : start + length]
        return ids, lengths

    def document_numbers(self, indices: np.ndarray) -> np.ndarray:
        """[rows, seq_len]: which of its row's documents each position is in, from 0. Padding counts as one more."""
        starts, lengths = self.spans(indices)
        positions = starts[:, None] + np.minimum(np.arange(self.seq_len), lengths[:, None])
        documents = np.asarray(np.searchsorted(self._ends, positions, side="right"))
        return documents - documents[:, :1]
