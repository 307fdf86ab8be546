"""JSON lines, or the items of one array, without holding the file.

A line that is one whole value goes to `json`, which also takes the NaN that Python writes in other columns. From the
first line that is not, the rest of the file goes to ijson.
"""

import json
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from itertools import chain, count
from typing import IO

from eftdist.data.documents import TOO_LONG
from eftdist.data.local.text_files import Records, refuse_nul

_MAX_RECORD = 2**27  # a document that is all \uXXXX escapes, and its other columns
_MAX_DEPTH = 500
_PIECE = 2**20
# ijson would join half a surrogate pair with any escaped character after it, and so make up another.
_HALF_PAIR = re.compile(r"(?<!\\)\\u[dD][89abAB]\w\w\\u(?![dD][c-fC-F])\w{4}")

# Reads on from a line: its text so far, the file, its number, and whether it opens an array of records.
Rest = Callable[[str, IO[str], int, bool], Records]


def _feed(parser: Generator[None, bytes, None], piece: str, line: int) -> None:
    if not _HALF_PAIR.search(piece):
        with suppress(UnicodeDecodeError):  # its answer to the other half
            return parser.send(piece.encode())
    raise ValueError(f"line {line}: half of a surrogate pair. Save the file as JSON lines.")


def _events(start: str, file: IO[str], line: int, array: bool) -> Iterator[tuple[int, str, object]]:
    """The parser is fed a line at a time, since it counts no lines itself."""
    import ijson

    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=not array)
    pending, ended = 0, False
    try:
        for piece in chain([start], iter(lambda: file.readline(_PIECE), "")):
            line += ended
            refuse_nul(piece, line)
            pending, ended = pending + len(piece), piece.endswith("\n")
            if pending > _MAX_RECORD:
                raise ValueError(f"line {line}: {TOO_LONG}")
            _feed(parser, piece, line)
            if events:
                yield from ((line, event, value) for event, value in events)
                events.clear()
                pending = 0
        parser.close()
    except ijson.JSONError as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        advice = ". NaN and Infinity are read only in JSON lines." if re.search("NaN|Infinity", cause) else ""
        raise ValueError(f"line {line}: not valid JSON ({cause.splitlines()[0].rstrip('.')}){advice}") from error
    yield from ((line, event, value) for event, value in events)


def _streamed(start: str, file: IO[str], line: int, array: bool) -> Records:
    import ijson

    builder, depth = ijson.ObjectBuilder(), 0
    for number, event, value in _events(start, file, line, array):
        before, depth = depth, depth + event.startswith("start_") - event.startswith("end_")
        if depth > _MAX_DEPTH:
            raise ValueError(f"line {number}: values are nested more than {_MAX_DEPTH} deep")
        if array and 0 in (before, depth):  # the array's own brackets
            continue
        builder.event(event, value)
        if depth == array:
            yield f"line {number}", builder.value
            builder = ijson.ObjectBuilder()


def json_records(file: IO[str], rest: Rest = _streamed) -> Records:
    first = True
    for number in count(1):
        line = file.readline(_PIECE if first else _MAX_RECORD)  # an array may be one line of any length
        if not line:
            return
        line = line.removeprefix("\ufeff")  # left mid-file by joining files that each began with one
        if not line.strip():
            continue
        if first and line.lstrip().startswith("["):
            yield from rest(line, file, number, True)
            return
        if first and not line.endswith("\n"):
            line += file.readline(_MAX_RECORD)
        first = False
        try:
            value = json.loads(line)
        except json.JSONDecodeError:
            yield from rest(line, file, number, False)
            return
        yield f"line {number}", value
