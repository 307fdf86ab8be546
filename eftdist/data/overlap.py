"""Finds the documents that two sets of rows share, token for token."""

from dataclasses import dataclass

import numpy as np

from eftdist.data.documents import MAX_DOCUMENT
from eftdist.data.rows import PADDING, Rows


@dataclass(frozen=True)
class _Documents:
    tokens: np.ndarray
    numbers: np.ndarray  # [documents], as are the others
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, rows: Rows, longest: int) -> "_Documents":
        """Lists the documents that the rows are made of, each cut to `longest` tokens."""
        first, end = rows.token_span()
        numbers = np.arange(np.searchsorted(rows.ends, first, side="right"), np.searchsorted(rows.ends, end) + 1)
        numbers = numbers[numbers < len(rows.ends)]
        starts = np.where(numbers > 0, rows.ends[numbers - 1], 0)
        if rows.ignored is not None:
            is_real = rows.ignored[starts] != PADDING
            numbers, starts = numbers[is_real], starts[is_real]
        return cls(rows.tokens, numbers, starts, np.minimum(rows.ends[numbers] - starts, longest))

    def sketches(self) -> np.ndarray:
        """Gives a cheap hash of each document, from its length and five of its tokens."""
        sketches = self.lengths.copy()
        for fifth in range(5):
            sketches = sketches * 1_000_003 + self.tokens[self.starts + self.lengths * fifth // 5]
        return sketches

    def ids(self, index: int) -> bytes:
        return self.tokens[self.starts[index] : self.starts[index] + self.lengths[index]].astype("<u4").tobytes()


def shared_documents(rows: Rows, others: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Gives pairs of equal documents: their numbers in `rows`, and their numbers in `others`."""
    longest = min([MAX_DOCUMENT, *(each.seq_len for each in (rows, others) if not each.pack)])
    ours, theirs = _Documents.of(rows, longest), _Documents.of(others, longest)
    our_sketches, their_sketches = ours.sketches(), theirs.sketches()
    known: dict[bytes, list[int]] = {}
    for index in np.flatnonzero(np.isin(their_sketches, our_sketches)).tolist():
        known.setdefault(theirs.ids(index), []).append(theirs.numbers[index])
    pairs = []
    for index in np.flatnonzero(np.isin(our_sketches, their_sketches)).tolist():
        pairs += [(ours.numbers[index], number) for number in known.get(ours.ids(index), ())]
    columns = np.array(pairs, np.int64).reshape(-1, 2)
    return columns[:, 0], columns[:, 1]


def row_spans(rows: Rows, documents: np.ndarray) -> list[slice]:
    """Gives the rows that each of these documents lies in."""
    first = last = documents
    if rows.pack:
        first = np.where(documents > 0, rows.ends[documents - 1], 0) // rows.seq_len
        last = (rows.ends[documents] - 1) // rows.seq_len
    return [slice(max(0, a - rows.first), b + 1 - rows.first) for a, b in zip(first, last, strict=True)]
