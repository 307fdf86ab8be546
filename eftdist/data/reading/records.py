"""The records of one slice of a file, whatever its format."""

import io
import os
import pickle
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from eftdist.data.reading import text
from eftdist.data.reading.formats import (
    DAMAGE,
    JSON_SUFFIXES,
    TABLE_SUFFIXES,
    CannotSlice,
    DamagedFile,
    DataFile,
    ReadOptions,
    Record,
    Slice,
    decompressed,
    format_suffix,
    is_compressed,
)
from eftdist.data.reading.json_values import read_json
from eftdist.data.reading.tables import read_table
from eftdist.errors import SourceUnavailable, gist

_DOWNLOAD_BYTES = 2**22  # in one request to the hub


def can_slice(file: DataFile) -> bool:
    """Whether the file's name suggests that reading can begin in the middle."""
    is_sequential = format_suffix(file.name) in (*TABLE_SUFFIXES, ".arrow", ".feather")
    return file.can_seek and not is_compressed(file.name) and not is_sequential


def _by_format(file: DataFile, raw: Any, part: Slice, options: ReadOptions, stretch_bytes: int) -> Iterator[Record]:
    suffix = format_suffix(file.name)
    stream = decompressed(raw, file.name)
    if suffix in (".arrow", ".feather"):
        from eftdist.data.reading.columnar import read_arrow  # late, since pyarrow is slow to import

        return read_arrow(stream, options.column)
    if suffix in TABLE_SUFFIXES:
        return read_table(stream, options.column, is_tsv=suffix == ".tsv")
    if suffix in JSON_SUFFIXES:
        return read_json(stream, file.size, part)
    if suffix == ".txt" and options.txt_documents == "line":
        return text.read_lines(stream, file.size, part)
    if suffix == ".txt" and options.txt_documents == "paragraph":
        return text.read_paragraphs(stream, file.size, part)
    errors = "strict" if suffix else "replace"  # one stray byte in an old comment must not refuse a tree of code
    return text.read_whole(stream, file.size, part, stretch_bytes, options.end_marker, errors)


def read_records(
    file: DataFile, part: Slice, skip: int, options: ReadOptions, stretch_bytes: int, wants_fine_slices: bool = False
) -> Iterator[Record]:
    """Yields a slice's records after the first `skip`. If the file is damaged, the last record holds the error."""
    if part.count > 1 and not can_slice(file):
        raise CannotSlice
    try:
        with file.open_raw() as raw:
            if format_suffix(file.name) == ".parquet":
                from eftdist.data.reading.columnar import read_parquet

                yield from read_parquet(raw, options.column, part, skip, wants_fine_slices)
                return
            stream = io.BufferedReader(raw, _DOWNLOAD_BYTES) if isinstance(raw, io.RawIOBase) else raw
            for record in islice(_by_format(file, stream, part, options, stretch_bytes), skip, None):
                if record.share_read is None:
                    offset = file.size if stream.closed else stream.tell()
                    record = record._replace(share_read=offset / max(1, file.size))
                yield record
    except DAMAGE as error:
        if isinstance(error, OSError) and error.errno:  # the system has failed, and the file may be sound
            raise SourceUnavailable(f"cannot read {file.name}: {error.strerror}") from error
        yield Record("", DamagedFile(gist(error)), 1.0)


class Spool:
    """A temporary copy of the records of files that can only be read from their start, so that they can be sliced."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._offsets: dict[int, array[int]] = {}  # by a file's number: where each record begins, and the last ends

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool, (self._folder,)  # another process makes a copy of its own

    def has(self, number: int) -> bool:
        return number in self._offsets

    def add(self, number: int, records: Iterable[Record]) -> None:
        try:
            if self._file is None:
                if self._folder:
                    self._folder.mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            offsets = array("q", [self._file.tell()])
            for record in records:
                offsets.append(offsets[-1] + self._file.write(pickle.dumps(record)))
            self._file.flush()
        except OSError as error:
            self._file, self._offsets = None, {}
            raise SourceUnavailable(
                f"cannot write to {self._folder}: {error.strerror}. Make room, or choose another --cache-dir."
            ) from error
        self._offsets[number] = offsets

    def read(self, number: int, part: Slice, skip: int) -> Iterator[Record]:
        file, offsets = self._file, self._offsets[number]
        assert file
        wanted = part.of(len(offsets) - 1)
        for index in wanted[skip:]:
            data = os.pread(file.fileno(), offsets[index + 1] - offsets[index], offsets[index])
            yield pickle.loads(data)._replace(share_read=(index + 1 - wanted.start) / len(wanted))
