"""How many rows one pass over each source makes. That decides a run's epochs."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from eftdist.data import hub
from eftdist.data.opening import OpenSource, open_sources
from eftdist.data.request import DataRequest
from eftdist.data.stream.position import DataPosition
from eftdist.data.stream.streamed import StreamedSource
from eftdist.data.stream.windows import WindowStart
from eftdist.reporter import Reporter

# The built-in recipes' large data sets, in documents and tokens, so that planning a run on them downloads nothing.
_PUBLISHED_SIZES = {
    "c4": (365e6, 156e9),
    hub.C4: (365e6, 156e9),
    "HuggingFaceFW/fineweb-edu:sample-100BT": (97e6, 100e9),
}


class _ProgressOnly(Reporter):
    """The run opens its sources again, and says then what it finds in them."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter

    def progress(self, task: str, done: int, total: int) -> None:
        self._reporter.progress(task, done, total)


def _epoch_rows(source: OpenSource, reporter: Reporter) -> float:
    tokens = source.tokens
    if isinstance(tokens, StreamedSource):
        task = f"Tokenizing the first rows of {Path(source.name).name}"
        reporter.progress(task, 0, 1)
        rows = tokens.make(WindowStart(), strict=True).info.epoch_rows
        reporter.progress(task, 1, 1)
        return max(1, rows)
    if tokens.manifest.train.is_complete:
        return max(1, tokens.train_rows)
    if tokens.manifest.windows:
        return tokens.manifest.windows[0].info.epoch_rows
    return math.inf


def _rows_at_hand(source: OpenSource) -> float:
    if isinstance(source.tokens, StreamedSource) or source.tokens.manifest.train.is_complete:
        return math.inf
    return source.tokens.train_rows


@dataclass(frozen=True)
class CorpusSize:
    """A source of more than one window has an estimated size, and one of unknown size has an infinite one."""

    epoch_rows: tuple[float, ...]  # by source
    weights: tuple[int, ...]
    rows_at_hand: float = math.inf  # that the mixture can give, where a prepared folder holds part of its source

    @classmethod
    def measure(cls, request: DataRequest, weights: tuple[int, ...], reporter: Reporter) -> Self:
        """Makes each source's first window, which the cache then keeps for the run."""
        rows: dict[str, float] = {}
        for name in request.data:
            if hub.without_revision(name) in _PUBLISHED_SIZES:
                documents, tokens = _PUBLISHED_SIZES[hub.without_revision(name)]
                rows[name] = tokens / request.seq_len if request.pack else documents
        unknown = [name for name in request.data if name not in rows]
        rows_at_hand = math.inf
        if unknown:
            rest = replace(request, data=unknown, val_data=[name for name in request.val_data if name not in rows])
            for source in open_sources(rest, _ProgressOnly(reporter), stored={}).sources:
                rows[source.name] = _epoch_rows(source, reporter)
                share = weights[request.data.index(source.name)] / sum(weights)
                rows_at_hand = min(rows_at_hand, _rows_at_hand(source) / share)
        return cls(tuple(rows[name] for name in request.data), weights, rows_at_hand)

    @classmethod
    def at(cls, position: DataPosition, weights: tuple[int, ...], row_factor: float) -> Self:
        """For whoever lacks the data. `row_factor` is how many of the new rows each of the position's rows makes."""
        rows = [math.inf if source.cuts else source.epoch_rows * row_factor for source in position.own_sources]
        return cls(tuple(rows), weights)

    @property
    def rows_a_pass(self) -> float:
        """The rows of the mixture after which its smallest source, for its weight, has been gone through once."""
        total = sum(self.weights)
        return min(rows * total / weight for rows, weight in zip(self.epoch_rows, self.weights, strict=True))

    def epochs(self, rows: int) -> float | None:
        if math.isinf(self.rows_a_pass):
            return None
        return rows / self.rows_a_pass
