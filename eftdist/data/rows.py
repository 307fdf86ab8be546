"""Tokens that are cut into rows, and the rows that a step takes from them."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

# What `Rows.ignored` says of a token. 0 means that the token counts in the loss.
PROMPT, PADDING = 1, 2


@dataclass(frozen=True)
class RowBatch:
    ids: np.ndarray  # [rows, seq_len] of int64, padded with zeros
    lengths: np.ndarray  # [rows]. Only the length tells padding, since a text may hold any id
    predicted: np.ndarray  # [rows, seq_len] of bool: the tokens that count in the loss
    begins_document: np.ndarray  # [rows, seq_len] of bool. Padding counts as one more document
    keeps_apart: np.ndarray  # [rows] of bool: the row holds packed chats, which never attend to each other

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, indices: np.ndarray) -> Self:
        return type(self)(*(getattr(self, each.name)[indices] for each in fields(self)))

    @classmethod
    def joined(cls, batches: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(batch, each.name) for batch in batches]) for each in fields(cls)))

    def document_numbers(self) -> np.ndarray:
        """Numbers each position's document within its row, from 0, as [rows, seq_len]."""
        return self.begins_document.cumsum(axis=1)


def crc(array: np.ndarray, start: int = 0) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data, start)


@dataclass(frozen=True)
class Rows:
    """Documents end to end. Packed, a row is `seq_len` of their tokens. Otherwise a row is one document."""

    ends: np.ndarray  # [documents] of int64: where each ends among the tokens
    tokens: np.ndarray  # [tokens] of uint16 or uint32
    ignored: np.ndarray | None  # [tokens] of uint8: 0, PROMPT or PADDING. None where every token counts
    seq_len: int
    pack: bool
    count: int
    first: int = 0  # the rows before this one are not among the `count`
    whole_chats: bool = True  # no packed chat crosses the end of a row
    unscored: np.ndarray | None = None  # the numbers of documents that the loss leaves out

    @classmethod
    def of_all(cls, ends: np.ndarray, tokens: np.ndarray, ignored: np.ndarray | None, seq_len: int, pack: bool) -> Self:
        """A short last row counts, if it has a token to predict."""
        count = (len(tokens) + seq_len - 2) // seq_len if pack else len(ends)
        return cls(ends, tokens, ignored, seq_len, pack, count)

    def token_span(self) -> tuple[int, int]:
        """Gives the first token of the first row, and the end of the last row."""
        last = self.first + self.count
        if self.pack:
            return self.first * self.seq_len, min(last * self.seq_len, len(self.tokens))
        return int(self.ends[self.first - 1]) if self.first else 0, int(self.ends[last - 1]) if last else 0

    def first_rows(self, count: int) -> Self:
        """Gives a copy of the first rows alone."""
        rows = replace(self, count=min(count, self.count))
        end = rows.token_span()[1]
        documents = int(np.searchsorted(self.ends, end)) + 1 if end else 0
        ignored = None if self.ignored is None else np.array(self.ignored[:end])
        return replace(
            rows, ends=np.minimum(self.ends[:documents], end), tokens=np.array(self.tokens[:end]), ignored=ignored
        )

    def take(self, indices: np.ndarray) -> RowBatch:
        indices = indices + self.first
        if self.pack:
            starts = indices * self.seq_len
            lengths = np.minimum(self.seq_len, len(self.tokens) - starts)
        else:
            starts = np.where(indices > 0, self.ends[indices - 1], 0)
            lengths = self.ends[indices] - starts
        columns = np.arange(self.seq_len)
        places = starts[:, None] + columns  # [rows, seq_len]
        is_real = columns < lengths[:, None]
        predicted = is_real.copy()
        keeps_apart = np.zeros(len(indices), bool)
        if self.ignored is not None:
            marks = np.asarray(self.ignored.take(places, mode="clip")) * is_real
            predicted &= marks == 0
            is_real &= marks != PADDING
            lengths = is_real.sum(axis=1)
            if self.pack and self.whole_chats:
                keeps_apart = (marks == PROMPT).any(axis=1)
        documents = np.searchsorted(self.ends, np.minimum(places, (starts + lengths)[:, None]), side="right")
        if self.unscored is not None:
            predicted &= ~np.isin(documents, self.unscored)
        predicted[:, 0] = False  # nothing comes before a row's first token to predict it from
        ids = np.asarray(self.tokens.take(places, mode="clip"), np.int64) * is_real
        begins_document = np.diff(documents, axis=1, prepend=documents[:, :1]) > 0
        return RowBatch(ids, lengths, predicted, begins_document, keeps_apart)

    def take_all(self) -> RowBatch:
        return self.take(np.arange(self.count))

    def largest_id(self) -> int:
        return int(self.tokens[slice(*self.token_span())].max(initial=0))

    def fingerprint(self) -> str:
        """Gives the count and the CRC-32s of the rows' ids and masks, which a run's identity holds."""
        end = self.token_span()[1]
        ends_crc = 0 if self.pack else crc(self.ends[: self.count])
        fingerprint = f"{self.count}:{ends_crc:08x}{crc(self.tokens[:end]):08x}"
        if self.ignored is not None and self.ignored[:end].any():
            fingerprint += f"{crc(self.ignored[:end]):08x}"
        return fingerprint

    def checksum(self) -> int:
        """Covers all that is stored, so that any damage shows, and the number of rows that it is cut into."""
        checksum = crc(self.tokens, crc(self.ends, self.count))
        if self.ignored is not None and self.ignored.any():
            checksum = crc(self.ignored, checksum)
        return checksum
