"""The documents of one local file. A file that cannot be read to its end is an error, never a shorter corpus.

These read one column and infer no schema, so other columns may differ from row to row and from file to file.
"""

import io
from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from eftdist.data.chat_rows import CHAT_EXTRAS
from eftdist.data.documents import MASK, Document, chat_columns_instead, document, find_column
from eftdist.data.local.csv_files import csv_records
from eftdist.data.local.files import COLUMNAR_SUFFIXES, File, file_format
from eftdist.data.local.json_files import json_records
from eftdist.data.local.text_files import Records, text_records


def suffix_of(file: File) -> str:
    return (file_format(file.name) or ("",))[0]


def as_text(stream: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(stream, encoding="utf-8-sig")


def _wanted(schema: pa.Schema, column: str) -> list[str]:
    if found := chat_columns_instead(schema.names, column):
        return found
    name = find_column(schema.names, column)
    beside = (MASK, *CHAT_EXTRAS) if pa.types.is_nested(schema.field(name).type) else ()
    return [name, *(other for other in beside if other in schema.names and other != name)]


def _columnar(stream: IO[bytes], suffix: str, column: str) -> Records:
    is_feather = stream.read(6) == b"ARROW1"  # a .arrow file may be that, or a stream of batches
    stream.seek(0)
    if suffix == ".parquet":
        table = pq.ParquetFile(stream, page_checksum_verification=True, buffer_size=2**20, pre_buffer=False)
        names = _wanted(table.schema_arrow, column)
        batches = table.iter_batches(256, columns=names)
    elif is_feather or suffix == ".feather":
        table = pa.ipc.open_file(stream)
        names, batches = _wanted(table.schema, column), map(table.get_batch, range(table.num_record_batches))
    else:
        batches = pa.ipc.open_stream(stream)
        names = _wanted(batches.schema, column)
    pieces = (batch.select(names).slice(start, 256) for batch in batches for start in range(0, len(batch), 256))
    for number, row in enumerate((row for piece in pieces for row in piece.to_pylist()), 1):
        yield f"row {number}", row


def records(stream: IO[bytes], suffix: str, column: str, txt_documents: str) -> Records:
    if suffix in COLUMNAR_SUFFIXES:
        return _columnar(stream, suffix, column)
    if suffix in (".csv", ".tsv"):
        return csv_records(as_text(stream), column, suffix)
    if suffix in (".txt", ".md", ".markdown"):
        return text_records(as_text(stream), txt_documents if suffix == ".txt" else "file")
    return json_records(as_text(stream))


def documents_of(found: Records, column: str) -> Iterator[Document]:
    for place, record in found:
        try:
            content = document(record, column)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from error
        if content is not None:
            yield content


def read_documents(file: File, column: str, txt_documents: str = "line") -> Iterator[Document]:
    with file.open() as stream:
        yield from documents_of(records(stream, suffix_of(file), column, txt_documents), column)
