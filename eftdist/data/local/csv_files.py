"""Tables as spreadsheets and scripts write them: commas, semicolons or tabs, under a header."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, tee
from typing import IO

from eftdist.data.documents import (
    MASK,
    MAX_DOCUMENT,
    chat_columns_instead,
    find_column,
    matching_columns,
    no_such_column,
)
from eftdist.data.local.text_files import Records, lines

_TITLE_LINES = 30  # the most that may stand above the header
_PROBED_ROWS = 1000
_SEP_LINE = re.compile(r'"?sep=([^\w\n"])"?[,;\t]*\n?', re.I)  # Excel's way to name the separator
_ID_COLUMN = re.compile(rf"(.*_)?(ids|tokens)|{MASK}", re.I)
_ID_LIST = re.compile(r"\[[\d,\s]*\]")


@dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    delimiter: str
    spaced: bool  # the header has a space after its separators, so such spaces are not part of the text


def as_header(text: str, line: int, delimiters: str) -> Header:
    delimiter = max(delimiters, key=text.count)
    names = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    return Header(line, names, delimiter, f"{delimiter} " in text)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_title(above: list[str], header: Header) -> bool:
    """Whether these lines can be a title. Were one the real header, `header` would be a row that spells a name."""
    filled = [_filled(as_header(text, 0, header.delimiter).names) for text in above]
    return not any(filled[-1:]) or (max(filled) == 1 and _filled(header.names) > 1)


def _prompt_columns(names: list[str], column: str) -> list[str]:
    """A cell holds no list, so chats in a table are prompts with their completions."""
    return chat_columns_instead([name for name in names if name in ("system", "prompt", "completion")], column)


def _find_header(source: Iterator[str], column: str, delimiters: str) -> Header | None:
    above: list[str] = []
    candidates: list[Header] = []
    for number, text in enumerate(source, 1):
        if named := not candidates and _SEP_LINE.fullmatch(text):
            delimiters = named[1]
            continue
        if text.strip(" \n,;\t"):
            candidates.append(as_header(text, number, delimiters))
            names = candidates[-1].names
            if (matching_columns(names, column) or _prompt_columns(names, column)) and _is_title(above, candidates[-1]):
                return candidates[-1]
        above.append(text if text.strip(" \n,;\t") else "")
        if len(candidates) > _TITLE_LINES:
            break
    if not candidates:
        return None
    shown = next((each for each in candidates if _filled(each.names) > 1), candidates[0])
    below = next((each for each in candidates if matching_columns(each.names, column)), None)
    advice = f" If line {below.line} is the header, remove the lines above it." if below else ""
    raise ValueError(no_such_column(candidates[0].names if shown is below else shown.names, column) + advice)


def quoted_rows(source: Iterator[str], header: Header, line: int) -> Iterator[tuple[int, list[str]]]:
    """Yields each row with the number of its last line. `line` is the last line that was read before."""
    rows = csv.reader(source, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    try:
        yield from ((line + rows.line_num, row) for row in rows)
    except csv.Error as error:
        raise BadQuoting(f"line {line + rows.line_num}: {error}") from error


class BadQuoting(ValueError):
    pass


def _unambiguous(source: Iterator[str], header: Header, last: int) -> Iterator[tuple[int, list[str]]]:
    for line, row in quoted_rows(source, header, last):
        spanned = "\t".join(row).split("\n")
        if len(spanned) > 1 and all(text.count("\t") + 1 == len(header.names) for text in spanned if text):
            raise ValueError(
                f"line {last + 1} opens a quote that closes on line {line}, so this may be one row or several. "
                "If the file uses quoting, rename it to .csv. If its quotes are text, save it as JSON lines."
            )
        last = line
        yield line, row


def _tsv_rows(source: Iterator[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """Spreadsheets quote a TSV as they do a CSV, and scripts write its cells as they are. The two agree up to the
    first cell that starts with a quote. If the rows from there on are not well quoted, quotes are text."""
    opening = re.compile(r'(^|\t) *"' if header.spaced else r'(^|\t)"')
    line, settled = header.line, False
    while text := next(source, ""):
        if not settled and opening.search(text):
            probe, source = tee(chain([text], source))
            settled = True
            try:
                for _ in islice(quoted_rows(probe, header, line), _PROBED_ROWS):
                    pass
            except BadQuoting:
                del probe  # or `tee` would keep every line for it
                continue
            del probe
            yield from _unambiguous(source, header, line)
            return
        line += 1
        yield line, [cell.lstrip(" ") if header.spaced else cell for cell in text.removesuffix("\n").split("\t")]


def whole_rows(rows: Iterator[tuple[int, list[str]]], header: Header) -> Iterator[tuple[int, list[str]]]:
    width = len(header.names)
    for line, row in rows:
        if not _filled(row):
            continue
        if len(row) < width or any(row[width:]):
            raise ValueError(f"line {line}: it has {len(row)} fields, and the header has {width}")
        yield line, row


def _value(name: str, cell: str) -> object:
    """pandas writes a list of ids as `[5, 7]`, and an array as `[5 7]`."""
    if _ID_COLUMN.fullmatch(name.strip()) and _ID_LIST.fullmatch(cell):
        return [int(number) for number in re.findall(r"\d+", cell)]
    return cell


def csv_records(file: IO[str], column: str, suffix: str) -> Records:
    csv.field_size_limit(MAX_DOCUMENT)
    source = lines(file)
    header = _find_header(source, column, "\t,;" if suffix == ".tsv" else ",;\t")
    if header is None:
        return
    if matching_columns(header.names, column):
        wanted = {column: header.names.index(find_column(header.names, column))}
    else:
        wanted = {name: header.names.index(name) for name in _prompt_columns(header.names, column)}
    wanted |= {MASK: header.names.index(MASK)} if MASK in header.names else {}
    is_tsv = (suffix, header.delimiter) == (".tsv", "\t")
    rows = _tsv_rows(source, header) if is_tsv else quoted_rows(source, header, header.line)
    for line, row in whole_rows(rows, header):
        if len(row) == 1 or row != header.names:  # joining tables repeats their header
            yield f"line {line}", {name: _value(name, row[index]) for name, index in wanted.items()}
