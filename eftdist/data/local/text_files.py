"""Plain text, as lines, paragraphs or one document."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, islice, pairwise
from typing import IO

from eftdist.data.documents import MAX_DOCUMENT, TOO_LONG
from eftdist.data.local.files import SAVE_AS_UTF8

Records = Iterator[tuple[str, object]]  # where each row or value stands in its file, and itself

TXT_DOCUMENTS = ("line", "paragraph", "file")
_SENTENCE_END = re.compile(r"[.!?][\"'”’)]*$")


def refuse_nul(line: str, number: int) -> None:
    if "\0" in line:
        raise ValueError(f"line {number} holds a NUL, so the file is damaged or is not UTF-8 text. {SAVE_AS_UTF8}")


def lines(file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_DOCUMENT + 2), ""), 1):
        if len(line) > MAX_DOCUMENT + 1:
            raise ValueError(f"line {number}: {TOO_LONG}")
        refuse_nul(line, number)
        yield line


def _joined(numbered: Iterable[tuple[int, str]]) -> Records:
    kept, first, length = [], 0, 0
    for number, line in numbered:
        first, length = first or number, length + len(line)
        if length > MAX_DOCUMENT + 1:
            raise ValueError(f"line {first}: {TOO_LONG}. Split the file, or choose another --txt-documents.")
        kept.append(line)
    yield f"line {first}", "".join(kept).lstrip("\n").rstrip()


def text_records(file: IO[str], unit: str) -> Records:
    numbered = enumerate(lines(file), 1)
    if unit == "line":
        yield from ((f"line {number}", line.removesuffix("\n")) for number, line in numbered)
    elif unit == "file":
        yield from _joined(numbered)
    else:
        for blank, paragraph in groupby(numbered, lambda each: each[1].isspace()):
            if not blank:
                yield from _joined(paragraph)


def looks_wrapped(file: IO[str]) -> bool:
    """Whether sentences run on from one short line to the next, as in a book."""
    sample = [line.strip() for line in islice(iter(lambda: file.readline(1000), ""), 400)]
    filled = [line for line in sample if line]
    run_on = sum(
        20 <= len(line) <= 120 and not _SENTENCE_END.search(line) and following[:1].islower()
        for line, following in pairwise(sample)
    )
    return 4 * run_on >= len(filled) and any(map(_SENTENCE_END.search, filled))
