"""Parquet and Arrow files, through pyarrow."""

import json
from collections.abc import Iterator
from itertools import accumulate
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from eftdist.data.documents import used_columns
from eftdist.data.reading.formats import CannotSlice, Record, Slice

_BATCH_ROWS = 128
_BUFFER_BYTES = 2**23  # one request fetches a column of a usual row group, and a huge row group comes in parts


def _with_json_parsed(value: Any, kind: pa.DataType) -> Any:
    """Parses the values of Arrow's JSON type, in which `datasets` stores whatever differs in shape from row to row."""
    if value is not None and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):
        return {name: _with_json_parsed(each, kind.field(name).type) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_json_parsed(each, kind.value_type) for each in value]
    return value


def _rows(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    kind = pa.struct(batch.schema)
    has_json = "arrow.json" in str(kind)
    for start in range(0, len(batch), _BATCH_ROWS):
        for row in batch.slice(start, _BATCH_ROWS).to_pylist():
            yield _with_json_parsed(row, kind) if has_json else row


def read_parquet(stream: IO[bytes], column: str, part: Slice, skip: int, wants_fine_slices: bool) -> Iterator[Record]:
    """Reads a slice's row groups one at a time, since pyarrow would otherwise fetch and keep groups far ahead.
    Row groups that lie within `skip` rows are passed over by the footer's counts, and never fetched."""
    table = pq.ParquetFile(stream, page_checksum_verification=True, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    if wants_fine_slices and table.num_row_groups < part.count:
        raise CannotSlice
    columns = used_columns(table.schema_arrow.names, column)
    sizes = (table.metadata.row_group(group).num_rows for group in range(table.num_row_groups))
    first_rows = [0, *accumulate(sizes)]
    groups = part.of(table.num_row_groups)
    start, end = first_rows[groups.start], first_rows[groups.stop]
    for group in groups:
        if first_rows[group + 1] <= start + skip:
            continue
        batches = table.iter_batches(_BATCH_ROWS, row_groups=[group], columns=columns, use_threads=False)
        rows = (row for batch in batches for row in _rows(batch))
        for number, row in enumerate(rows, first_rows[group] + 1):
            if number > start + skip:
                yield Record(f"row {number}", row, (number - start) / (end - start))


def read_arrow(stream: IO[bytes], column: str) -> Iterator[Record]:
    is_feather = stream.read(6) == b"ARROW1"  # a .arrow file may be that, or a stream of batches
    stream.seek(0)
    if is_feather:
        table = pa.ipc.open_file(stream)
        batches = map(table.get_batch, range(table.num_record_batches))
    else:
        table = batches = pa.ipc.open_stream(stream)
    columns = used_columns(table.schema.names, column)
    rows = (row for batch in batches for row in _rows(batch.select(columns)))
    for number, row in enumerate(rows, 1):
        yield Record(f"row {number}", row)
