"""A window: the rows that come from one stretch of a source's order. A run shuffles the rows within each window."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Protocol

from eftdist.data.documents import Document, document_hash
from eftdist.data.encoding import Encoded, Encoder, Findings, RowBuilder
from eftdist.data.reading.pieces import Cursor, Found, Reader, Unreadable
from eftdist.data.rows import Rows
from eftdist.errors import BadInput

# These numbers decide every run's rows, so changing one changes the stored format. The first window is small, so that
# the first step comes soon. Windows grow slowly, so that a source that is a little faster than the run stays ahead.
FIRST_WINDOW = 2**23  # characters
_LARGEST_WINDOW = 2**26
_GROWTH = 1.25
_PACKED_TOGETHER = 2048  # documents
_TOKENIZED_TOGETHER = 2**21  # characters


@dataclass(frozen=True)
class WindowStart:
    number: int = 0
    cursor: Cursor = field(default_factory=Cursor)
    share_read: float = 0.0  # of the source, roughly


@dataclass(frozen=True)
class WindowInfo:
    start: WindowStart
    next: WindowStart | None  # None for the source's last window
    rows: int
    checksum: int
    epoch_rows: int  # in the whole source: exact if this window is the only one, and otherwise an estimate
    findings: Findings

    @property
    def is_whole_source(self) -> bool:
        return self.start.number == 0 and self.next is None


@dataclass(frozen=True)
class Window:
    info: WindowInfo
    rows: Rows


class WindowSource(Protocol):
    @property
    def name(self) -> str: ...

    def load(self, start: WindowStart, epoch: int) -> Window | None:
        """Gives None if the window has yet to be made."""


@dataclass(frozen=True)
class HeldOut:
    """The documents that training passes over."""

    hashes: frozenset[int] = frozenset()
    characters: int = 0  # of those among them that are known to lie in the training files


def _window_characters(number: int) -> float:
    characters = FIRST_WINDOW
    for _ in range(min(number, 100)):  # in integers, so that every machine agrees
        characters = min(int(characters * _GROWTH), _LARGEST_WINDOW)
    return characters


def readable(found: Iterable[Found], encoder: Encoder, findings: Findings, strict: bool) -> Iterator[Found]:
    """Passes over records that hold no document. An unreadable record is an error if `strict`, and is otherwise
    counted: one bad line must not end a run on its twentieth day."""
    for each in found:
        content = each.content
        if content is not None and not isinstance(content, Unreadable):
            fault = encoder.fault(content)
            if not fault:
                yield each
                continue
            content = Unreadable(each.file, "", fault)
        if content is None:
            continue
        if strict:
            raise BadInput(content.message())
        findings.unreadable += 1
        findings.first_unreadable = findings.first_unreadable or content.message()


def document_of(found: Found) -> Document:
    assert found.content is not None and not isinstance(found.content, Unreadable)
    return found.content


def in_batches(found: Iterable[Found], characters: int) -> Iterator[list[Found]]:
    batch, cost = [], 0
    for each in found:
        batch.append(each)
        cost += each.cost
        if cost >= characters:
            yield batch
            batch, cost = [], 0
    if batch:
        yield batch


def _encoded(batch: list[Found], encoder: Encoder, findings: Findings, strict: bool) -> list[Encoded | None]:
    try:
        return encoder.encode(list(map(document_of, batch)), findings)
    except BadInput as error:  # the template refuses one of the chats
        if strict:
            raise
        if len(batch) > 1:
            return [encoded for each in batch for encoded in _encoded([each], encoder, findings, strict)]
        findings.unreadable += 1
        findings.first_unreadable = findings.first_unreadable or f"{batch[0].file.name}: {error}"
        return [None]


def make_window(reader: Reader, start: WindowStart, encoder: Encoder, held_out: HeldOut, strict: bool) -> Window:
    """`reader` stands at `start`, and is left at the next window's start."""
    findings = Findings()
    characters = _window_characters(start.number)
    placed: list[tuple[tuple[int, int], Encoded]] = []
    kept_characters = 0
    found = readable(reader.read(characters), encoder, findings, strict)
    trained = (each for each in found if document_hash(document_of(each)) not in held_out.hashes)
    for batch in in_batches(trained, _TOKENIZED_TOGETHER):
        kept_characters += sum(each.cost for each in batch)
        for each, encoded in zip(batch, _encoded(batch, encoder, findings, strict), strict=True):
            if encoded:
                placed.append(((each.piece, each.record), encoded))

    placed.sort(key=itemgetter(0))  # into the files' own order, in which a long text's stretches meet again
    builder = RowBuilder(encoder)
    for first in range(0, len(placed), _PACKED_TOGETHER):
        builder.add(encoded for _, encoded in placed[first : first + _PACKED_TOGETHER])
    rows = builder.rows()

    following = None
    epoch_rows = rows.count
    if not reader.is_finished:
        following = WindowStart(start.number + 1, reader.cursor, reader.share_read)
    if following or start.number:
        share = max(reader.share_read - start.share_read, 1e-9)
        source_characters = reader.characters_read / share - held_out.characters
        epoch_rows = max(rows.count, round(rows.count * source_characters / max(1, kept_characters)))
    return Window(WindowInfo(start, following, rows.count, rows.checksum(), epoch_rows, findings), rows)
