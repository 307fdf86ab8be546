"""Each step's rows. They follow from a position and the sources alone, so every rank and node finds the same."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from eftdist.data.overlap import shared_documents
from eftdist.data.rows import RowBatch, Rows
from eftdist.data.shuffle import shuffled
from eftdist.data.stream.position import DataPosition, Landmark, SourcePosition
from eftdist.data.stream.producer import Demand
from eftdist.data.stream.streamed import StreamedSource
from eftdist.data.stream.windows import Window, WindowInfo, WindowSource, WindowStart
from eftdist.errors import BadInput


@dataclass(frozen=True)
class PlacedWindow:
    landmark: Landmark
    window: Window

    @property
    def end(self) -> float:
        """The row after its last. A window that is the whole source serves every later epoch too."""
        info = self.window.info
        return math.inf if info.is_whole_source else self.landmark.first_row + info.rows

    def following(self) -> Landmark:
        info, epoch = self.window.info, self.landmark.epoch
        end = self.landmark.first_row + info.rows
        if info.next is None:
            return Landmark(epoch + 1, end, WindowStart())
        return Landmark(epoch, end, info.next)

    def indices(self, rows: np.ndarray, position: SourcePosition) -> np.ndarray:
        """Finds where in the window the source's `rows` lie. Each window has its own order in each epoch."""
        count, number = self.window.info.rows, self.landmark.start.number
        passes, places = np.divmod(rows - self.landmark.first_row, count)
        indices = np.empty_like(places)
        for each in np.unique(passes).tolist():
            key = f"{position.seed_at(self.landmark.first_row + each * count)}/{self.landmark.epoch + each}"
            if number:
                key += f"/{number}"
            indices[passes == each] = shuffled(places[passes == each], count, key)
        return indices


class _SourceStream:
    def __init__(self, source: WindowSource, position: SourcePosition, unscored: Sequence[Rows]) -> None:
        self.source, self._position, self._unscored = source, position, unscored
        self.windows: list[PlacedWindow] = []
        self.next = position.landmark  # the first window that is not loaded
        self.news: list[WindowInfo] = []

    def seek(self, row: int, others: Sequence[SourcePosition]) -> None:
        """Goes to the nearest landmark at or before a row, so that the windows before that are never made."""
        own = self._position
        landmarks = [own.first_landmark, own.landmark, self.next, *(each.landmark for each in self.windows)]
        landmarks += [other.landmark for other in others if (other.source_id, other.cuts) == (own.source_id, own.cuts)]
        nearest = max(reversed(landmarks), key=lambda each: each.first_row if each.first_row <= row else -1)
        if nearest not in [each.landmark for each in self.windows]:
            self.windows, self.next = [], nearest

    @property
    def loaded_end(self) -> float:
        return self.windows[-1].end if self.windows else 0

    def load(self, first: int, end: int) -> bool:
        """Loads the windows that hold these rows, and drops earlier ones. Says whether all were there."""
        while self.loaded_end < end:
            window = self.source.load(self.next.start, self.next.epoch)
            if window is None:
                return False
            if self.next.checksum not in (None, window.info.checksum):
                raise BadInput(
                    f"{self.source.name} no longer gives the rows that this run has been reading. Its files, the "
                    "tokenizer or the chat template must have changed. Restore them, or go on with --branch-from."
                )
            placed = PlacedWindow(replace(self.next, checksum=window.info.checksum), self._with_unscored(window))
            self.windows = [each for each in self.windows if each.end > first] + [placed]
            self.next = placed.following()
            self.news.append(window.info)
        return True

    def _with_unscored(self, window: Window) -> Window:
        shared = [shared_documents(window.rows, validation)[0] for validation in self._unscored]
        if not any(map(len, shared)):
            return window
        return replace(window, rows=replace(window.rows, unscored=np.concatenate(shared)))

    def take(self, first: int, end: int) -> list[RowBatch]:
        batches = []
        for placed in self.windows:
            rows = np.arange(max(first, placed.landmark.first_row), min(end, placed.end), dtype=np.int64)
            if len(rows):
                batches.append(placed.window.rows.take(placed.indices(rows, self._position)))
        return batches

    def landmark_at(self, taken: int) -> Landmark:
        passed = [each.landmark for each in self.windows if each.landmark.first_row <= taken]
        if passed:
            return passed[-1]
        return self.next if self.next.first_row <= taken else self._position.first_landmark


class RowStream:
    """Windows are loaded only by `load`, so that all ranks need a new window at the same step."""

    def __init__(
        self, sources: Sequence[WindowSource], position: DataPosition, unscored: Sequence[Sequence[Rows]]
    ) -> None:
        """`unscored` has, for each source, validation rows whose documents are left out of its training loss."""
        self.start = position
        self._sources = [_SourceStream(*each) for each in zip(sources, position.own_sources, unscored, strict=True)]

    def seek(self, step: int, other: DataPosition | None = None) -> None:
        """Makes ready for the steps after `step`. `other` is any position of this run, which may know a shorter way."""
        for source, taken in zip(self._sources, self.start.taken_at(step), strict=True):
            source.seek(taken, other.sources if other else ())

    def load(self, step: int) -> bool:
        """Loads the windows of a step, and says whether all were there."""
        spans = zip(self._sources, self.start.taken_at(step - 1), self.start.taken_at(step), strict=True)
        loaded = [source.load(first, end) for source, first, end in spans if end > first]  # each, even if one fails
        return all(loaded)

    def last_loaded_step(self, step: int, last_step: int) -> int:
        """Finds how far the loaded windows reach, among the steps from `step`, which is loaded, to `last_step`."""
        at_start = self.start.taken_at(step)
        limits = [max(taken, source.loaded_end) for taken, source in zip(at_start, self._sources, strict=True)]

        def needs_more(later: int) -> bool:
            return any(taken > limit for taken, limit in zip(self.start.taken_at(later), limits, strict=True))

        return step - 1 + bisect_right(range(step, last_step + 1), False, key=needs_more)

    def rows(self, step: int) -> RowBatch:
        """Gives a loaded step's global batch."""
        spans = zip(self._sources, self.start.taken_at(step - 1), self.start.taken_at(step), strict=True)
        batch = RowBatch.joined([batch for source, first, end in spans for batch in source.take(first, end)])
        if len(self._sources) == 1:
            return batch
        # Ranks take every nth row, so rows sorted by source give each rank the same mix. Rolling rotates the remainder.
        shift = shuffled(np.zeros(1), len(batch), f"{self.start.seed}/step {step}")[0]
        return batch[np.roll(np.arange(len(batch)), shift)]

    def rows_at_once(self, step: int) -> RowBatch:
        """Gives any step's batch, and makes the windows that it needs in this process."""
        self.seek(step - 1)
        while not self.load(step):
            for demand in self.demands(step):
                demand.source.make(demand.start)
        return self.rows(step)

    def position(self, step: int) -> DataPosition:
        """Gives the position after `step`, with the nearest landmarks."""
        position = self.start.at(step)
        own = [
            replace(each, landmark=source.landmark_at(each.taken))
            for each, source in zip(position.own_sources, self._sources, strict=True)
        ]
        return replace(position, sources=(*own, *position.sources[len(own) :]))

    def checksums(self) -> dict[str, int | None]:
        """Gives the loaded windows' checksums by their source's id and their first row, for nodes to compare."""
        pairs = zip(self._sources, self.start.own_sources, strict=True)
        landmarks = [(known.source_id, each.landmark) for source, known in pairs for each in source.windows]
        return {f"{source_id}/{landmark.first_row}": landmark.checksum for source_id, landmark in landmarks}

    def demands(self, last_step: int) -> list[Demand]:
        demands = []
        for source, taken in zip(self._sources, self.start.taken_at(last_step), strict=True):
            if isinstance(source.source, StreamedSource) and source.loaded_end < taken:
                demands.append(Demand(source.source, source.next.start, taken - source.next.first_row))
        return demands

    def take_news(self) -> list[tuple[str, WindowInfo]]:
        """Gives the windows that have been loaded since the last call, each with its source's name."""
        news = [(source.source.name, info) for source in self._sources for info in source.news]
        for source in self._sources:
            source.news = []
        return news
