"""The validation rows, and the documents that training must therefore pass over.

Both follow from the source alone, and not from --eval-rows or --seq-len. So every branch, stage and member finds the
same held-out documents, and fewer validation rows are the first of more.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from eftdist.data.documents import document_hash
from eftdist.data.encoding import Encoder, Findings, RowBuilder
from eftdist.data.reading.pieces import Cursor, FileSet, Found, Reader
from eftdist.data.rows import Rows
from eftdist.data.sources import Source
from eftdist.data.stream.cache import RowCache
from eftdist.data.stream.windows import HeldOut, document_of, in_batches, readable
from eftdist.storage import digest

# These numbers decide every run's rows, so changing one changes the stored format.
ZONE = 2**25  # characters: validation documents come from the first so many of a source's order
_ONE_IN = 20  # of a small source's documents. Of a large source, up to half of the zone is held out
_BATCH_CHARACTERS = 2**18


@dataclass(frozen=True)
class ValidationInfo:
    findings: Findings
    is_complete: bool  # the source has no more validation rows
    held_out_characters: int = 0
    one_in: int = 0  # if the documents are held out of the training files: one in so many of the zone's
    is_trained_on: bool = False  # the source repeats one document, so nothing can be held out


@dataclass(frozen=True)
class ValidationSet:
    name: str
    rows: Rows
    info: ValidationInfo
    hashes: frozenset[int] = frozenset()

    @property
    def held_out(self) -> HeldOut:
        return HeldOut(self.hashes, self.info.held_out_characters)


def _zone(files: FileSet, encoder: Encoder, characters: float) -> Iterable[Found]:
    return readable(Reader(files, Cursor()).read(characters), encoder, Findings(), strict=True)


def _rows(documents: Iterable[Found], encoder: Encoder, count: int) -> tuple[Rows, Findings, bool]:
    """Gives the first `count` rows of the documents, and whether those are all that the documents make."""
    builder, findings = RowBuilder(encoder), Findings()
    for batch in in_batches(documents, _BATCH_CHARACTERS):
        builder.add(filter(None, encoder.encode(list(map(document_of, batch)), findings)))
        if builder.full_rows > count:
            break
    rows = builder.rows()
    return rows.first_rows(count), findings, rows.count <= count


def _held_out_of(name: str, files: FileSet, encoder: Encoder, count: int) -> ValidationSet:
    """Holds out the documents with the smallest hashes, which are spread over the whole zone. Most stay held out when
    a corpus grows."""
    distinct: dict[int, Found] = {}
    documents = 0
    for found in _zone(files, encoder, ZONE):
        distinct.setdefault(document_hash(document_of(found)), found)
        documents += 1
    one_in = min(max(_ONE_IN * ZONE // max(1, files.size), 2), _ONE_IN)
    hashes = sorted(distinct)[: math.ceil(len(distinct) / one_in)]
    chosen = [distinct[each] for each in hashes]
    rows, findings, is_complete = _rows(chosen, encoder, count)
    if len(distinct) == 1 and documents > 1:
        return ValidationSet(name, rows, ValidationInfo(findings, is_complete, is_trained_on=True))
    info = ValidationInfo(findings, is_complete, sum(each.cost for each in chosen), one_in)
    return ValidationSet(name, rows, info, frozenset(hashes))


def _of_files(name: str, files: FileSet, encoder: Encoder, count: int, is_only_scored: bool) -> ValidationSet:
    if is_only_scored:  # no training has to pass over these documents, so there is no limit
        rows, findings, is_complete = _rows(_zone(files, encoder, math.inf), encoder, count)
        return ValidationSet(name, rows, ValidationInfo(findings, is_complete))
    documents = list(_zone(files, encoder, ZONE))
    rows, findings, is_complete = _rows(documents, encoder, count)
    hashes = frozenset(document_hash(document_of(each)) for each in documents)
    return ValidationSet(name, rows, ValidationInfo(findings, is_complete), hashes)


def choose_validation(
    source: Source, encoder: Encoder, count: int, cache: RowCache, is_only_scored: bool = False
) -> ValidationSet:
    """Takes `count` rows from the source's validation files or, if it has none, from among its training documents."""
    key = digest([source.id, source.stamp, encoder.id, count, is_only_scored])
    entry = cache.read(key)
    if entry is None:
        with cache.locked(key):
            entry = cache.read(key)  # another run may have made it meanwhile
            if entry is None:
                if source.validation:
                    chosen = _of_files(source.name, source.validation, encoder, count, is_only_scored)
                else:
                    chosen = _held_out_of(source.name, source.train, encoder, count)
                cache.write(key, chosen.rows, chosen.info, chosen.hashes)
                return chosen
    info = msgspec.json.decode(entry.info, type=ValidationInfo)
    return ValidationSet(source.name, entry.rows, info, frozenset(entry.hashes.tolist()))
