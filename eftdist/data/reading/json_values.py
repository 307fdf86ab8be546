"""JSON files: a value on each line, one array, or values that are spread over several lines each."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import IO

from eftdist.data.reading.formats import CannotSlice, Record, Slice
from eftdist.data.reading.text import decoded, lines
from eftdist.units import show_bytes

_LARGEST_WHOLE_FILE = 10**9  # bytes. A file that is not in lines is parsed in memory
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_DECODER = json.JSONDecoder()


def _values(text: str) -> Iterator[object]:
    """Yields the values in a text. Joining files with `cat` can leave two values on one line."""
    end = 0
    while True:
        gap = _BETWEEN_VALUES.match(text, end)
        assert gap
        if gap.end() == len(text):
            return
        value, end = _DECODER.raw_decode(text, gap.end())
        yield value


def _is_in_lines(stream: IO[bytes]) -> bool:
    opening = stream.peek(4096).removeprefix(codecs.BOM_UTF8).lstrip()  # type: ignore[attr-defined]
    first_line = opening.partition(b"\n")[0].rstrip()
    is_spread_out = b"\n" in opening and first_line.endswith((b"{", b"[", b","))
    return not opening.startswith(b"[") and not is_spread_out


def _read_lines(stream: IO[bytes], size: int, part: Slice) -> Iterator[Record]:
    for line in lines(stream, size, part):
        assert isinstance(line.value, bytes)
        try:
            values = list(_values(decoded(line.value)))
        except json.JSONDecodeError as error:
            values = [ValueError(f"not valid JSON ({error.msg})")]
        except ValueError as error:
            values = [error]
        for value in values:
            yield line._replace(value=value)


def _read_whole(stream: IO[bytes]) -> Iterator[Record]:
    data = b"".join(_blocks(stream))
    try:
        values = list(_values(decoded(data)))
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}: not valid JSON ({error.msg})") from error
    if values and isinstance(values[0], list):
        if len(values) > 1:
            raise ValueError("not valid JSON (more follows the array)")
        values = values[0]
    for number, value in enumerate(values, 1):
        yield Record(f"item {number}", value, number / len(values))


def _blocks(stream: IO[bytes]) -> Iterator[bytes]:
    for block in iter(lambda: stream.read(2**24), b""):
        _check_size(stream.tell())
        yield block


def _check_size(size: int) -> None:
    if size > _LARGEST_WHOLE_FILE:
        raise ValueError(
            f"a JSON file that is not in lines may have {show_bytes(_LARGEST_WHOLE_FILE)} at most. "
            "Convert an array to JSON lines with: jq -cn --stream 'fromstream(1|truncate_stream(inputs))'"
        )


def read_json(stream: IO[bytes], size: int, part: Slice) -> Iterator[Record]:
    if _is_in_lines(stream):
        return _read_lines(stream, size, part)
    if part.count > 1:
        raise CannotSlice
    _check_size(size)
    return _read_whole(stream)
