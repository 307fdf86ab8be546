"""Where a run, with all its ancestors, stands in each source: a small JSON value that names no path.

A run shuffles a window of a source: the rows that it will need. A branch takes the rest of that window in the same
order, and then shuffles a window of its own that starts where the last one ends. Only once the source has no more
rows does it go round them all again.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from eftdist.data.rows import Rows, shared_rows, shuffled
from eftdist.data.store import Store
from eftdist.errors import BadInput, gist


@dataclass(frozen=True)
class Trail:
    """A run's position in one source: its shuffle windows, and how many rows it has taken from them."""

    head: str | None  # the fingerprint of its first row, to find it cheaply; the first release kept none
    fingerprint: str  # the checksum of all the rows in its windows
    windows: list[list[int]]  # each one's end and seed
    fresh: int = 0  # rows taken for the first time
    repeated: int = 0

    @property
    def end(self) -> int:
        return self.windows[-1][0]

    def after(self, rows: int) -> "Trail":
        fresh = min(rows, self.end - self.fresh)
        return replace(self, fresh=self.fresh + fresh, repeated=self.repeated + rows - fresh)

    def first_epoch(self, places: np.ndarray) -> np.ndarray:
        rows, start = np.empty_like(places), 0
        for number, (end, seed) in enumerate(self.windows):
            inside = (start <= places) & (places < end)
            key = f"{seed}/0/{number}" if number else f"{seed}/0"
            rows[inside] = start + shuffled(places[inside] - start, end - start, key)
            start = end
        return rows

    def ahead(self, offsets: np.ndarray, seed: int) -> np.ndarray:
        """Gives the rows that come `offsets` rows from here. Each later epoch has an order of its own."""
        places = self.fresh + offsets
        epochs, places = np.divmod(np.where(places < self.end, places, places + self.repeated), self.end)
        rows = np.empty_like(places)
        for epoch in np.unique(epochs):
            within = places[epochs == epoch]
            rows[epochs == epoch] = shuffled(within, self.end, f"{seed}/{epoch}") if epoch else self.first_epoch(within)
        return rows

    def matches(self, store: Store) -> bool:
        return store.rows("train") >= self.end and store.checksum("train", self.end) == self.fingerprint


@dataclass(frozen=True)
class Position:
    step: int
    seq_len: int
    pack: bool
    trails: list[Trail]  # the run's own sources in their order, and then those that only ancestors had
    weights: list[int]  # the weights of its own sources, in lowest terms
    dealt: int  # the rows taken since the mixture last changed

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, value: Any) -> "Position":
        try:
            position = cls(**value | {"trails": [Trail(**trail) for trail in value["trails"]]})
            counts = [position.step, position.dealt]
            for trail in position.trails:
                ends = [0, *(end for end, _ in trail.windows)]
                counts += [trail.fresh, trail.repeated, trail.end - trail.fresh]
                counts += [end - start - 1 for start, end in pairwise(ends)]
            if not all(type(count) is int and count >= 0 for count in counts):
                raise ValueError("its counts do not add up")
        except (LookupError, TypeError, ValueError) as error:
            raise BadInput(f"the position in the data is damaged: {gist(error)}") from error
        return position


def position_in_one_source(
    fingerprint: str, *, step: int, batch_size: int, seed: int, seq_len: int, pack: bool
) -> dict[str, Any]:
    """Works out the position of a checkpoint that holds none. `fingerprint` is `Store.checksum` of its rows."""
    trail = Trail(None, fingerprint, [[int(fingerprint.partition(":")[0]), seed]])
    return Position(step, seq_len, pack, [trail.after(step * batch_size)], [1], step * batch_size).as_json()


def _stores_of(trail: Trail, position: Position, folders: list[Path]) -> Iterator[Store]:
    for folder in folders:
        with suppress(BadInput, OSError):  # not a token folder, or not a sound one
            store = Store.open(folder)
            alike = (store.seq_len, store.pack) == (position.seq_len, position.pack) and store.rows("train") > 0
            if alike and trail.head in (None, store.checksum("train", 1)) and trail.matches(store):
                yield store


def trained_on(rows: Rows, position: Any, folders: Iterable[Path]) -> int:
    """Counts how many of `rows` hold a document that the run at `position`, or an ancestor, has trained on.

    Documents are compared token for token with the run's own, which are looked for in `folders`: cache entries and
    prepared folders. Nothing is tokenized, so a source whose tokens are gone adds nothing, and the count is a floor.
    """
    at, folders = Position.from_json(position), list(folders)
    seen = np.zeros(rows.count, bool)
    for trail in at.trails:
        if store := next(_stores_of(trail, at, folders), None):
            taken = np.zeros(trail.end, bool)
            taken[trail.first_epoch(np.arange(trail.fresh))] = True
            seen |= shared_rows(rows, Rows(store, "train", trail.end), taken)
    return int(seen.sum())
