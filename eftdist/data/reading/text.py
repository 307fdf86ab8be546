"""Text files. A file is one document, unless it spells the end token or the user asks for lines or paragraphs."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import count, groupby
from typing import IO

from eftdist.data.documents import MAX_DOCUMENT, TOO_LONG, Stretch
from eftdist.data.reading.formats import NOT_UTF8, Record, Slice

LONGEST_STRETCH = 2**16  # bytes
_LONGEST_LINE = 2**27  # bytes: a document of JSON that is all \uXXXX escapes, and its other columns
# Where a long text may be cut, best first. Tokenizers give the same ids on both sides of a cut before a word's space.
_CUTS = (
    re.compile(rb"(?<=\w)(?= \w)"),
    re.compile(rb"(?<=[^\r\n])(?=[\r\n])"),
    re.compile(rb"(?=[^\x80-\xbf\n])"),  # the first byte of a character
    re.compile(rb""),
)


def decoded(data: bytes, errors: str = "strict") -> str:
    """Gives the text with Unix line breaks, whatever system saved the file."""
    if b"\0" in data:
        raise ValueError(f"the file holds a NUL, so the file is damaged or {NOT_UTF8}")
    try:
        text = data.decode("utf-8", errors)
    except UnicodeDecodeError as error:
        raise ValueError(f"the file {NOT_UTF8}") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_line(stream: IO[bytes]) -> bytes:
    line = stream.readline(_LONGEST_LINE)
    if len(line) == _LONGEST_LINE:
        raise ValueError(TOO_LONG)
    return line


def _boundary(stream: IO[bytes], offset: int, after_blank_line: bool) -> int:
    """Finds the start of the first line, or of the first paragraph, that lies at or after `offset`."""
    if offset == 0:
        return 0
    stream.seek(offset - 1)
    _read_line(stream)
    while after_blank_line and _read_line(stream).strip():
        pass
    return stream.tell()


def lines(stream: IO[bytes], size: int, part: Slice, whole_paragraphs: bool = False) -> Iterator[Record]:
    """Yields a slice's lines as bytes."""
    if part.count == 1:
        for number, line in enumerate(iter(lambda: _read_line(stream), b""), 1):
            yield Record(f"line {number}", line.removeprefix(codecs.BOM_UTF8))
        return
    wanted = part.of(size)
    end = _boundary(stream, wanted.stop, whole_paragraphs)
    start = offset = _boundary(stream, wanted.start, whole_paragraphs)
    stream.seek(start)
    while offset < end:
        line = _read_line(stream)
        if not line:
            raise ValueError("the file is shorter than its listed size")
        # Joining files leaves their byte-order marks in the middle.
        yield Record(offset, line.removeprefix(codecs.BOM_UTF8), (offset + len(line) - start) / (end - start))
        offset += len(line)


def read_lines(stream: IO[bytes], size: int, part: Slice) -> Iterator[Record]:
    for line in lines(stream, size, part):
        assert isinstance(line.value, bytes)
        for text in decoded(line.value).removesuffix("\n").split("\n"):
            yield line._replace(value=text)


def _is_blank(line: Record) -> bool:
    assert isinstance(line.value, bytes)
    return not line.value.strip()


def read_paragraphs(stream: IO[bytes], size: int, part: Slice) -> Iterator[Record]:
    for is_blank, paragraph in groupby(lines(stream, size, part, whole_paragraphs=True), _is_blank):
        if is_blank:
            continue
        text = bytearray()
        for line in paragraph:
            assert isinstance(line.value, bytes)
            text += line.value
            if len(text) > 4 * MAX_DOCUMENT:
                raise ValueError(f"{TOO_LONG}. Choose another --txt-documents.")
        yield line._replace(value=decoded(bytes(text)).rstrip())


def _cut(block: bytes, end_marker: str | None) -> tuple[int, bool]:
    """Finds where to cut a block of text, and says whether a document ends there."""
    if end_marker:
        marked = re.search(re.escape(end_marker.encode()) + rb"(\r?\n|(?=[^\r\n]))", block)
        if marked:
            return marked.end(), True
    found = next(filter(None, (pattern.search(block) for pattern in _CUTS)))
    return found.start(), False


def _documents(text: str, is_first: bool, is_last: bool, end_marker: str | None) -> Iterator[str | Stretch]:
    """Splits a stretch at the end token. The line break after the token belongs to the token's own line."""
    parts = re.split(re.escape(end_marker) + "\n?", text) if end_marker else [text]
    for index, part in enumerate(parts):
        begins = is_first or index > 0
        ends = is_last or index < len(parts) - 1
        if begins and not part.strip():
            continue
        yield part if begins and ends else Stretch(part, begins, ends)


def read_whole(
    stream: IO[bytes], size: int, part: Slice, stretch_bytes: int, end_marker: str | None, errors: str
) -> Iterator[Record]:
    """Yields a file's text in stretches, so that one long file can be sampled throughout and validated on.

    The file is read in blocks of `stretch_bytes`. Each full block but the first is cut once, at a place that follows
    from that block alone. So a slice finds the same stretches as a reader that begins at the file's start.
    """
    if end_marker and stretch_bytes < LONGEST_STRETCH:  # a small file that has documents of its own needs few cuts
        content = stream.read()
        stream = io.BytesIO(content)
        if end_marker.encode() in content.rstrip()[:-1]:
            stretch_bytes = LONGEST_STRETCH
    wanted = part.of(max(1, size // stretch_bytes))
    is_sliced = part.count > 1
    if is_sliced:
        stream.seek(wanted.start * stretch_bytes)
    pending = stream.read(stretch_bytes)
    if wanted.start == 0:
        pending, is_first = pending.removeprefix(codecs.BOM_UTF8), True
    else:
        cut, is_first = _cut(pending, end_marker)
        pending = pending[cut:]
    for index in range(len(wanted)) if is_sliced else count():
        block = stream.read(stretch_bytes)
        is_last = len(block) < stretch_bytes
        cut, next_is_first = (len(block), False) if is_last else _cut(block, end_marker)
        text = decoded(pending + block[:cut], errors)
        share_read = (index + 1) / len(wanted) if is_sliced else None
        for each in _documents(text, is_first, is_last, end_marker):
            yield Record("", each, share_read)
        if is_last:
            return
        pending, is_first = block[cut:], next_is_first
