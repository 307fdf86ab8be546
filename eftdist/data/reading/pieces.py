"""The order in which a set of files is read. The order follows from the files alone, and can be joined anywhere.

A piece is a slice of a file that can be read by itself. The pieces are shuffled, so that sorted files are mixed, and
a few are open at once and take turns. A cursor says which pieces are open, and how far each has been read.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from eftdist.data.documents import Document, document
from eftdist.data.reading.formats import CannotSlice, DamagedFile, DataFile, ReadOptions, Record, Slice
from eftdist.data.reading.records import Spool, can_slice, read_records
from eftdist.data.reading.text import LONGEST_STRETCH
from eftdist.data.shuffle import shuffled

# These numbers decide every run's rows, so changing one changes the stored format.
_PIECES = 4096  # the number that is aimed at
_SMALLEST_PIECE, _SMALLEST_HUB_PIECE, _LARGEST_PIECE = 2**16, 2**25, 2**26  # bytes
_LARGEST_SPOOL = 2**28  # bytes of local files
_OPEN_PIECES = 8
_OPEN_DOWNLOADS = 4  # of files that cannot be sliced, since a resume downloads each again from its start
_SHORTEST_STRETCH, _SHORTEST_STRETCH_OF_ONE_FILE = 2**11, 2**7  # bytes
_FEW_FILES = 20  # with fewer, a whole file is too much to hold out for validation
_RECORD_COST = 256  # characters that each record counts for beside its own, so that short records are bounded too


@dataclass(frozen=True)
class Cursor:
    """A place in the order of a set of files."""

    opened: int = 0  # pieces so far
    open_pieces: tuple[tuple[int, int], ...] = ()  # in the order of their next turns: its rank, and records read


@dataclass(frozen=True)
class Unreadable:
    """Stands for a record that cannot be read, or for the rest of a damaged file."""

    file: DataFile
    place: str | int
    cause: str

    def message(self) -> str:
        place = self.place
        if isinstance(place, int):
            place = _line_at(self.file, place)
        return ": ".join(filter(None, [str(self.file.name), place, self.cause]))


def _line_at(file: DataFile, offset: int) -> str:
    if offset > _LARGEST_SPOOL:
        return f"the line at byte {offset:,}"
    line = 1
    with file.open_raw() as raw:
        for start in range(0, offset, 2**24):
            line += raw.read(min(2**24, offset - start)).count(b"\n")
    return f"line {line}"


class Found(NamedTuple):
    piece: int  # pieces are numbered in the files' own order
    record: int
    file: DataFile
    content: Document | Unreadable | None  # None for a record with nothing to train on
    cost: int  # in characters


class FileSet:
    """Files that are read as one sequence of documents."""

    def __init__(
        self,
        files: Sequence[DataFile],
        options: ReadOptions,
        *,
        is_remote: bool = False,
        in_sequence: bool = False,
        scratch: Path | None = None,
    ) -> None:
        """`in_sequence` is for files that are shuffled already: they are read one by one, in their own order."""
        self.files, self.options = files, options
        self.size = sum(file.size for file in files)
        self._in_sequence = in_sequence
        self._spool = Spool(scratch) if not is_remote and self.size <= _LARGEST_SPOOL else None
        smallest = _SMALLEST_HUB_PIECE if is_remote else _SMALLEST_PIECE
        self._piece_bytes = min(max(self.size // _PIECES, smallest), _LARGEST_PIECE)
        self._first_pieces = np.cumsum([0, *map(self._slice_count, files)])
        self.piece_count = int(self._first_pieces[-1])
        self._order = np.arange(self.piece_count)
        if not in_sequence:
            self._order = shuffled(self._order, self.piece_count, "pieces")

        self.open_at_once = _OPEN_PIECES
        if in_sequence:
            self.open_at_once = 1
        elif is_remote and not all(map(can_slice, files)):
            self.open_at_once = _OPEN_DOWNLOADS
        self._stretch_bytes = LONGEST_STRETCH
        if len(files) < _FEW_FILES:
            shortest = _SHORTEST_STRETCH if len(files) > 1 else _SHORTEST_STRETCH_OF_ONE_FILE
            self._stretch_bytes = min(max(self.size // 64, shortest), LONGEST_STRETCH)

    def _slice_count(self, file: DataFile) -> int:
        if self._in_sequence or not (self._spool or can_slice(file)):
            return 1
        return max(1, file.size // self._piece_bytes)

    def unsampled_files(self) -> list[DataFile]:
        """Lists the files that are read from their start, though each is a large part of the whole."""
        if self._spool or self._in_sequence or len(self.files) >= _FEW_FILES:
            return []
        return [file for file in self.files if not can_slice(file) and file.size > _LARGEST_PIECE]

    def piece(self, rank: int) -> tuple[int, int, Slice]:
        """Gives the piece that comes at this place in the order: its number, its file's number, and its slice."""
        number = int(self._order[rank])
        file_number = int(np.searchsorted(self._first_pieces, number, side="right")) - 1
        first, end = self._first_pieces[file_number : file_number + 2].tolist()
        return number, file_number, Slice(number - first, end - first)

    def bytes_before(self, rank: int) -> float:
        """Sums the sizes of the first pieces in the order."""
        counts = np.diff(self._first_pieces)
        piece_sizes = np.repeat(np.array([file.size for file in self.files]) / counts, counts)
        return float(piece_sizes[self._order[:rank]].sum())

    def records(self, file_number: int, part: Slice, skip: int) -> Iterator[Record]:
        file, spool = self.files[file_number], self._spool
        if not (spool and spool.has(file_number)):
            try:
                yield from read_records(file, part, skip, self.options, self._stretch_bytes, spool is not None)
                return
            except CannotSlice:
                pass
        if spool:
            if not spool.has(file_number):
                spool.add(file_number, read_records(file, Slice(), 0, self.options, self._stretch_bytes))
            yield from spool.read(file_number, part, skip)
        elif part.number == 0:  # the first slice stands for the whole file
            yield from read_records(file, Slice(), skip, self.options, self._stretch_bytes)


class _OpenPiece:
    def __init__(self, files: FileSet, rank: int, records_read: int) -> None:
        self.rank, self.records_read = rank, records_read
        self._number, file_number, part = files.piece(rank)
        self._file, self._column = files.files[file_number], files.options.column
        self._size = self._file.size / part.count
        self._records = files.records(file_number, part, records_read)
        self._share_read = 0.0
        self.has_ended = False

    @property
    def bytes_left(self) -> float:
        return self._size * (1 - self._share_read)

    def read(self) -> Found | None:
        record = next(self._records, None)
        self.has_ended = record is None or isinstance(record.value, DamagedFile)
        if record is None:
            return None
        self.records_read += 1
        self._share_read = record.share_read or 0.0
        content: Document | Unreadable | None
        cost = _RECORD_COST
        try:
            if isinstance(record.value, ValueError):
                raise record.value
            content = document(record.value, self._column)
            cost += len(content or "")
        except ValueError as error:
            content = Unreadable(self._file, record.place, str(error))
        return Found(self._number, self.records_read, self._file, content, cost)


class Reader:
    """Reads a set of files on from a cursor. The open pieces stay open between reads, so nothing is fetched twice."""

    def __init__(self, files: FileSet, cursor: Cursor) -> None:
        self._files, self._opened = files, cursor.opened
        self._open = deque(_OpenPiece(files, rank, records_read) for rank, records_read in cursor.open_pieces)
        self.characters_read = 0  # by the last `read`

    @property
    def cursor(self) -> Cursor:
        return Cursor(self._opened, tuple((piece.rank, piece.records_read) for piece in self._open))

    @property
    def is_finished(self) -> bool:
        return not self._open and self._opened == self._files.piece_count

    @property
    def share_read(self) -> float:
        """Estimates how much of all the files lies before the cursor."""
        bytes_read = self._files.bytes_before(self._opened) - sum(piece.bytes_left for piece in self._open)
        return bytes_read / max(1, self._files.size)

    def read(self, characters: float) -> Iterator[Found]:
        """Yields records until they have cost `characters`, or the files end."""
        self.characters_read = 0
        while self.characters_read < characters and not self.is_finished:
            while len(self._open) < self._files.open_at_once and self._opened < self._files.piece_count:
                self._open.append(_OpenPiece(self._files, self._opened, 0))
                self._opened += 1
            piece = self._open.popleft()
            found = piece.read()
            if not piece.has_ended:
                self._open.append(piece)
            if found is not None:
                self.characters_read += found.cost
                yield found
