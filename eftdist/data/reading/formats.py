"""The file formats that are read, and what the readers of all formats share."""

import bz2
import gzip
import lzma
import sys
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import PurePath
from typing import IO, Any, NamedTuple, Protocol

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")
PROSE_SUFFIXES = (".txt", ".md", ".markdown")
COLUMNAR_SUFFIXES = (".parquet", ".arrow", ".feather")
FORMATS = (
    ".json, .jsonl, .csv, .tsv, .txt or .md (also as .gz, .zst, .bz2 or .xz), .parquet, .arrow, .feather, .zip, "
    "or a suffix of source code"
)
NOT_UTF8 = 'is not UTF-8 text. Save the file as UTF-8 (in Excel, as "CSV UTF-8"), or convert it with iconv.'

# What the libraries raise for a damaged file. zipfile raises RuntimeError for a password, and pyarrow's errors are
# subclasses of these.
DAMAGE = (
    ValueError,
    OSError,
    EOFError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
)


def _open_zstd(raw: IO[bytes]) -> Any:
    """Large public dumps are made with `zstd --long=31`, whose window of 2 GiB is refused by default."""
    return zstd.ZstdFile(raw, options={zstd.DecompressionParameter.window_log_max: 31})


DECOMPRESSORS: dict[str, Any] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def is_compressed(name: PurePath) -> bool:
    return name.suffix.lower() in DECOMPRESSORS


def decompressed(raw: IO[bytes], name: PurePath) -> IO[bytes]:
    if is_compressed(name):
        return DECOMPRESSORS[name.suffix.lower()](raw)
    return raw


def format_suffix(name: PurePath) -> str:
    """Gives the suffix that names a data file's format, or "" for any other file."""
    if name.suffix.lower() in COLUMNAR_SUFFIXES:
        return name.suffix.lower()
    inner = PurePath(name.stem) if is_compressed(name) else name
    suffix = inner.suffix.lower()
    return suffix if suffix in (*JSON_SUFFIXES, *TABLE_SUFFIXES, *PROSE_SUFFIXES) else ""


class DataFile(Protocol):
    @property
    def name(self) -> PurePath: ...

    @property
    def size(self) -> int: ...

    @property
    def can_seek(self) -> bool:
        """Whether reading can begin at any byte, without the cost of reading up to that byte."""

    def open_raw(self) -> IO[bytes]:
        """Opens the file's bytes as they are stored, and so perhaps compressed."""


@dataclass(frozen=True)
class ReadOptions:
    """All that decides a file's documents, beside its bytes."""

    column: str = "text"
    txt_documents: str = "file"
    end_marker: str | None = None  # the text that ends a document within a text file


@dataclass(frozen=True)
class Slice:
    """One of `count` equal parts of a file."""

    number: int = 0
    count: int = 1

    def of(self, total: int) -> range:
        """Gives this slice's share of `total` bytes, row groups or records."""
        return range(total * self.number // self.count, total * (self.number + 1) // self.count)


class Record(NamedTuple):
    place: str | int  # for an error: such as "line 3", or the byte offset of a line whose number is not known
    value: object  # a row, a text, or the ValueError that says why the record cannot be read
    share_read: float | None = None  # of the slice, after this record. None where the file's own offset tells


class CannotSlice(Exception):
    """A reader has found that this file can only be read from its start."""


class DamagedFile(ValueError):
    """The value of a record that stands for all the rest of a file."""
