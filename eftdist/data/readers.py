"""The documents of one local file. A file that cannot be read to its end is an error, never a shorter corpus.

These read one column and infer no schema, so other columns may differ from row to row and from file to file.
"""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from eftdist.errors import BadInput, gist

MAX_DOCUMENT = 2**24  # characters
_MAX_RECORD = 2**27  # a document that is all \uXXXX escapes, and its other columns
_TOO_LONG = f"a document is longer than the limit of {MAX_DOCUMENT:,} characters"
_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_SPACE = re.compile(r"\s*")

Cells = Iterator[tuple[str, object]]  # where each value stands in its file, and the value


def find_column(columns: Sequence[str], wanted: str) -> str:
    exact = [name for name in columns if name == wanted]
    matches = exact or [name for name in columns if name.strip().casefold() == wanted.casefold()]
    if len(matches) != 1:
        listed = ", ".join(repr(name[:40]) for name in columns[:20]) or "none"
        problem = "several columns" if matches else "no column"
        raise ValueError(f"{problem} named {wanted!r}; its columns are {listed}. Choose one with --text-column.")
    return matches[0]


def document(value: object) -> str | None:
    """A cell's text, or None where there is nothing to train on."""
    if value is None:
        return None
    if not isinstance(value, str):
        raise ValueError(f"the text is a {type(value).__name__}, not a string")
    if len(value) > MAX_DOCUMENT:
        raise ValueError(_TOO_LONG)
    # JSON can spell half a surrogate pair, which no tokenizer takes.
    return value.encode("utf-8", "replace").decode() if value.strip() else None


class _JsonValues:
    """The values of JSON lines, or the items of one array, without holding the file."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self._buffer, self._at, self.line = file, "", 0, 1

    def _read_more(self) -> bool:
        more = self._file.read(max(2**16, len(self._buffer) - self._at))
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            self._advance(_SPACE.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _skip(self, mark: str) -> bool:
        found = self._peek() == mark
        self._at += found
        return found

    def _value(self) -> Any:
        self._skip("\ufeff")  # left mid-file by joining files that each began with one
        self._peek()
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                line = self.line + self._buffer.count("\n", self._at, error.pos)
                # No token spans lines, so a fault with a line's end after it is not the buffer's edge.
                cut_off = self._buffer.find("\n", error.pos) < 0
                if cut_off and len(self._buffer) - self._at > _MAX_RECORD:
                    raise ValueError(f"line {self.line}: {_TOO_LONG}") from error
                if not cut_off or not self._read_more():
                    raise ValueError(f"line {line}: not valid JSON ({error.msg.removesuffix(' at')})") from error
            else:
                self._advance(end)
                return value

    def __iter__(self) -> Iterator[Any]:
        if not self._skip("["):
            while self._peek():
                yield self._value()
            return
        while not self._skip("]"):
            yield self._value()
            if not self._skip(",") and self._peek() != "]":
                raise ValueError(f"line {self.line}: the array needs a comma or a closing bracket here")
        if self._peek():
            raise ValueError(f"line {self.line}: there is more after the array's end")


def _json(file: IO[str], column: str) -> Cells:
    values = _JsonValues(file)
    for value in values:
        if isinstance(value, dict):
            try:
                value = value[column if column in value else find_column(list(value), column)]
            except ValueError as error:
                raise ValueError(f"line {values.line}: {error}") from error
        yield f"line {values.line}", value


def _lines(file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_DOCUMENT + 2), ""), 1):
        if len(line) > MAX_DOCUMENT + 1:
            raise ValueError(f"line {number}: {_TOO_LONG}")
        if "\0" in line:
            raise ValueError(f"line {number} holds a NUL character, so the file is damaged or is not UTF-8 text")
        yield line


def _text(file: IO[str], column: str) -> Cells:
    for number, line in enumerate(_lines(file), 1):
        yield f"line {number}", line.removesuffix("\n")


def _csv(file: IO[str], column: str) -> Cells:
    csv.field_size_limit(MAX_DOCUMENT)
    lines = _lines(file)
    skipped, first = next(((number, line) for number, line in enumerate(lines, 1) if line.strip(" \n,;\t")), (0, ""))
    if not first:
        return
    delimiter = max(",;\t", key=first.count)
    header = next(csv.reader([first], delimiter=delimiter, skipinitialspace=True))
    index = header.index(find_column(header, column))
    # Spaces after a separator are part of the text, unless the header has them too.
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=f"{delimiter} " in first, strict=True)
    try:
        for row in rows:
            if not any(cell.strip() for cell in row):
                continue
            if len(row) < len(header) or any(row[len(header) :]):
                raise csv.Error(f"it has {len(row)} fields, and the header has {len(header)}")
            yield f"line {skipped + rows.line_num}", row[index]
    except csv.Error as error:
        raise ValueError(f"line {skipped + rows.line_num}: {error}") from error


def _columnar(raw: IO[bytes], suffix: str, column: str) -> Cells:
    if suffix == ".parquet":
        table = pq.ParquetFile(raw, page_checksum_verification=True, buffer_size=2**20, pre_buffer=False)
        name = find_column(table.schema_arrow.names, column)
        batches = table.iter_batches(256, columns=[name])
    else:
        batches = pa.ipc.open_stream(raw)
        name = find_column(batches.schema.names, column)
    values = (value for batch in batches for value in batch[name].to_pylist())
    for number, value in enumerate(values, 1):
        yield f"row {number}", value


_TEXT_FORMATS = {".json": _json, ".jsonl": _json, ".ndjson": _json, ".csv": _csv, ".tsv": _csv, ".txt": _text}
FORMATS = ".json, .jsonl, .csv, .tsv or .txt (also as .gz, .zst or .bz2), .parquet or .arrow"


def file_format(path: Path) -> tuple[str, str | None] | None:
    """The suffix that names the format, and the compression; None for a file that is no corpus."""
    compression = _COMPRESSIONS.get(path.suffix.lower())
    suffix = Path(path.stem if compression else path.name).suffix.lower()
    known = suffix in _TEXT_FORMATS or (suffix in (".parquet", ".arrow") and not compression)
    return (suffix, compression) if known else None


def read_documents(path: Path, column: str) -> Iterator[str]:
    suffix, compression = file_format(path) or ("", None)
    try:
        with path.open("rb") as raw:
            if suffix in _TEXT_FORMATS:
                stream = pa.CompressedInputStream(raw, compression) if compression else raw
                cells = _TEXT_FORMATS[suffix](io.TextIOWrapper(stream, encoding="utf-8-sig"), column)
            else:
                cells = _columnar(raw, suffix, column)
            for place, value in cells:
                try:
                    text = document(value)
                except ValueError as error:
                    raise ValueError(f"{place}: {error}") from error
                if text:
                    yield text
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except (ValueError, OSError, RecursionError, pa.ArrowException) as error:
        raise BadInput(f"{path}: {gist(error)}") from error
