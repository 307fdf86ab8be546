"""CSV and TSV files, as spreadsheets and scripts save them. Python's csv module does the parsing."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO, Any

from eftdist.data.documents import ID_EXTRAS, MAX_DOCUMENT, used_columns
from eftdist.data.reading.formats import NOT_UTF8, Record

_HEADER_WITHIN = 20  # lines
_QUOTING_SAMPLE = 1000  # lines
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # in a table of one column, commas and semicolons are text
_ID_COLUMN = re.compile("|".join(["(.*_)?(ids|tokens)", *ID_EXTRAS]), re.I)
_ID_LIST = re.compile(r"\[[-\d,\s]*\]")


@dataclass(frozen=True)
class _Header:
    line: int  # from 1
    names: list[str]
    delimiter: str
    has_spaces: bool  # after each delimiter


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _filled_cells(line: str, delimiter: str) -> int:
    return sum(bool(cell.strip()) for cell in _cells(line, delimiter))


def _as_header(line: str, number: int) -> _Header:
    delimiter = max(_DELIMITERS, key=lambda each: len(_cells(line, each)))
    names = _cells(line, delimiter)
    if len(names) < 2:
        delimiter = _NO_DELIMITER
    return _Header(number, names, delimiter, f"{delimiter} " in line)


def _find_header(opening: list[str], column: str) -> _Header | None:
    """The header is the first line that names the text's column. A title may stand above the header, but a line as
    full as the header may not: that line is the real header, and a cell below it merely spells the column's name."""
    first_error = None
    for index, line in enumerate(opening):
        if not line.strip(" \n" + _DELIMITERS):
            continue
        header = _as_header(line, index + 1)
        try:
            used_columns(header.names, column)
        except ValueError as error:
            first_error = first_error or error
            continue
        width = _filled_cells(line, header.delimiter)
        widths_above = [_filled_cells(each, header.delimiter) for each in opening[:index]]
        if width == 1 or width not in widths_above:
            return header
    if first_error:
        raise first_error
    return None


def _is_well_quoted(lines: list[str], dialect: dict[str, Any], is_whole_file: bool) -> bool:
    """Spreadsheets quote a TSV as they do a CSV, while scripts write a TSV's cells as they are."""
    rows = csv.reader(lines, **dialect)
    try:
        list(rows)
    except csv.Error:
        return not is_whole_file and rows.line_num == len(lines)  # the sample may end within a cell
    return True


def _cell(name: str, text: str) -> object:
    """pandas writes a list of ids as `[5, 7]`, and an array as `[5 7]`."""
    if _ID_LIST.fullmatch(text) and _ID_COLUMN.fullmatch(name.strip()):
        return [int(number) for number in re.findall(r"-?\d+", text)]
    return text


def _fault(row: list[str], header: _Header, is_tsv: bool) -> ValueError | None:
    width = len(header.names)
    if len(row) < width or any(row[width:]):
        return ValueError(f"the row has {len(row)} fields, and the header has {width}")
    lines = "\t".join(row).split("\n")
    if is_tsv and len(lines) > 1 and all(line.count("\t") + 1 == width for line in lines if line):
        return ValueError(
            "the line closes a quote from an earlier line, so this may be one row or several. "
            "If the file uses quoting, rename it to .csv. If its quotes are text, save it as JSON lines."
        )
    return None


def _checked_lines(stream: IO[bytes]) -> Iterator[str]:
    text = io.TextIOWrapper(stream, encoding="utf-8-sig")
    try:
        for line in iter(lambda: text.readline(2 * MAX_DOCUMENT), ""):
            if "\0" in line:
                raise ValueError(f"the file {NOT_UTF8}")
            yield line
    except UnicodeDecodeError as error:
        raise ValueError(f"the file {NOT_UTF8}") from error


def read_table(stream: IO[bytes], column: str, is_tsv: bool) -> Iterator[Record]:
    csv.field_size_limit(MAX_DOCUMENT)
    lines = _checked_lines(stream)
    opening = list(islice(lines, _QUOTING_SAMPLE))
    header = _find_header(opening[:_HEADER_WITHIN], column)
    if header is None:
        return
    used = {name: header.names.index(name) for name in used_columns(header.names, column)}
    is_tsv = is_tsv and header.delimiter in ("\t", _NO_DELIMITER)
    dialect: dict[str, Any] = {"delimiter": header.delimiter, "skipinitialspace": header.has_spaces, "strict": True}
    body = opening[header.line :]
    if is_tsv and not _is_well_quoted(body, dialect, is_whole_file=len(opening) < _QUOTING_SAMPLE):
        dialect["quoting"] = csv.QUOTE_NONE
    rows = csv.reader(chain(body, lines), **dialect)
    try:
        for row in rows:
            repeats_header = len(row) > 1 and row == header.names  # as where tables were joined
            if repeats_header or not any(map(str.strip, row)):
                continue
            value = _fault(row, header, is_tsv) or {name: _cell(name, row[index]) for name, index in used.items()}
            yield Record(f"line {header.line + rows.line_num}", value)
    except csv.Error as error:
        raise ValueError(f"line {header.line + rows.line_num}: bad quoting ({error})") from error
