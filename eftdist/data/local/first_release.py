"""Reading 1: how the first release chose and read local files, for the runs that it began. It must never change.

It differs from today's in which files it takes, in their splits, in tables, and in the JSON that it lets pass.
"""

import csv
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from eftdist.data.documents import MAX_DOCUMENT, Document, find_column
from eftdist.data.local import readers
from eftdist.data.local.csv_files import as_header, quoted_rows, whole_rows
from eftdist.data.local.files import File, matches, under
from eftdist.data.local.json_files import json_records
from eftdist.data.local.selection import Choice, FileUse
from eftdist.data.local.text_files import Records, lines
from eftdist.errors import BadInput

_FORMAT = re.compile(r".+\.((json|jsonl|ndjson|csv|tsv|txt)(\.(gz|gzip|zst|zstd|bz2))?|parquet|arrow)", re.I | re.S)
_PAPERWORK = re.compile(r"(readme|license|licence|notice)(\.\w+)?|dataset_(info|infos|dict)\.json|_success", re.I)
_VALIDATION = re.compile(r"(?<![a-z])(validation|valid|val|dev)(?![a-z])", re.I)
_TEST = re.compile(r"(?<![a-z])test(?![a-z])", re.I)
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


def _split(pattern: str) -> tuple[list[Path], list[Path], list[Path]]:
    """Gives the training, validation and test files. Test files count as such only beside training files."""
    given = Path(pattern)
    tops = [match for match in matches(pattern) if match == given or not _PAPERWORK.fullmatch(match.name)]
    found = {path for top in tops for path in (under(top, follow_loops=True) if top.is_dir() else [top])}
    files = sorted(p for p in found if _FORMAT.fullmatch(p.name) and (p == given or not _PAPERWORK.fullmatch(p.name)))
    if not files:
        raise BadInput(f"{pattern} no longer has the files that this run began with")
    if missing := [path for path in files if not path.is_file()]:
        raise BadInput(f"{missing[0]} is missing or is not a regular file")
    root = given if given.is_dir() else Path(os.path.commonpath([path.parent for path in files]))
    validation = [path for path in files if _VALIDATION.search(str(path.relative_to(root)))]
    rest = sorted(set(files) - set(validation))
    test = [path for path in rest if _TEST.search(str(path.relative_to(root)))]
    train = sorted(set(rest) - set(test))
    return (train, validation, test) if train else (test, validation, [])


def choose_files(data: str | None, val_data: str | None) -> list[Choice]:
    train, named, test = _split(data) if data else ([], [], [])
    validation = named
    if val_data:
        given = _split(val_data)
        validation = given[1] or sorted(given[0] + given[2])
    held_back = {path.resolve() for path in validation}
    train = [path for path in train if path.resolve() not in held_back]
    if data and not train:
        raise BadInput(f"{data} has only validation files, which are never trained on")
    unused = [path for path in named + test if path.resolve() not in held_back]
    roles: dict[FileUse, list[Path]] = {"train": train, "validation": validation, "left out": unused}
    return [Choice(File(path), role, "as when the run began") for role, paths in roles.items() for path in paths]


def _table(file: IO[str], column: str) -> Records:
    """The first line with anything on it is the header, and quotes are always quoting."""
    csv.field_size_limit(MAX_DOCUMENT)
    source = lines(file)
    number, first = next(((number, line) for number, line in enumerate(source, 1) if line.strip(" \n,;\t")), (0, ""))
    if first:
        header = as_header(first, number, ",;\t")
        index = header.names.index(find_column(header.names, column))
        for line, row in whole_rows(quoted_rows(source, header, number), header):
            yield f"line {line}", row[index]


def _lenient_json(start: str, file: IO[str], line: int, array: bool) -> Records:
    """Reads the rest in memory with Python's decoder, which takes the NaN and half surrogates that ijson refuses."""
    text = start + file.read()
    at = text.index("[") + 1 if array else 0
    while (at := _BETWEEN_VALUES.match(text, at).end()) < len(text) and text[at] != "]":  # type: ignore[union-attr]
        value, at = json.JSONDecoder().raw_decode(text, at)
        yield f"from line {line}", value


def read_documents(file: File, column: str) -> Iterator[Document]:
    suffix = readers.suffix_of(file)
    with file.open() as stream:
        if suffix in (".csv", ".tsv"):
            records = _table(readers.as_text(stream), column)
        elif "json" in suffix:
            records = json_records(readers.as_text(stream), _lenient_json)
        else:
            records = readers.records(stream, suffix, column, "line")
        yield from readers.documents_of(records, column)
