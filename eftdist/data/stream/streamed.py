"""A source whose windows are made as they are needed, and kept in the cache."""

from collections.abc import Collection
from typing import Any

import msgspec
import numpy as np

from eftdist.data.encoding import Encoder
from eftdist.data.reading.pieces import Reader
from eftdist.data.rows import crc
from eftdist.data.sources import Source
from eftdist.data.stream.cache import RowCache
from eftdist.data.stream.windows import HeldOut, Window, WindowInfo, WindowStart, make_window
from eftdist.storage import digest


class StreamedSource:
    def __init__(self, source: Source, encoder: Encoder, held_out: HeldOut, cache: RowCache) -> None:
        self.source, self.encoder, self._held_out, self._cache = source, encoder, held_out, cache
        self.name = source.name
        held_out_id = crc(np.array(sorted(held_out.hashes), np.uint64))
        self.rows_id = digest([source.id, encoder.id, len(held_out.hashes), held_out_id])
        self._reader: Reader | None = None  # stands at the end of the last window that this process made
        self._unwritten: Window | None = None  # kept while the disk is full, so that it is not downloaded again

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_reader": None, "_unwritten": None}

    def close(self) -> None:
        self._reader = None

    def key(self, start: WindowStart) -> str:
        place = digest([self.source.stamp, start.cursor.opened, start.cursor.open_pieces])
        return f"{self.rows_id}-{start.number:05}-{place}"

    def info(self, start: WindowStart) -> WindowInfo | None:
        return self._cache.info(self.key(start), WindowInfo)

    def load(self, start: WindowStart, epoch: int = 0) -> Window | None:
        entry = self._cache.read(self.key(start))
        if entry is None:
            return None
        return Window(msgspec.json.decode(entry.info, type=WindowInfo), entry.rows)

    def read(self, start: WindowStart, strict: bool) -> Window:
        """Makes a window from the source's files, without the cache."""
        reader, self._reader = self._reader, None  # a read that fails leaves the reader anywhere
        if reader is None or reader.cursor != start.cursor:
            reader = Reader(self.source.train, start.cursor)
        window = make_window(reader, start, self.encoder, self._held_out, strict)
        self._reader = reader
        return window

    def make(self, start: WindowStart, strict: bool = False, keep: Collection[str] = ()) -> Window:
        """Gives a window, and sees to it that the window is in the cache."""
        key = self.key(start)
        window = self.load(start)
        if window:
            return window
        with self._cache.locked(key):
            window = self.load(start)  # another run may have made it meanwhile
            if window:
                return window
            if self._unwritten is None or self._unwritten.info.start != start:
                self._unwritten = self.read(start, strict)
            window = self._unwritten
            self._cache.write(key, window.rows, window.info, keep=keep)
            self._unwritten = None
            return window
