"""Finds the files that a name in `--data` or `--val-data` stands for, and names them by their content."""

import hashlib
import io
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path, PurePath
from typing import IO

from eftdist.data import hub
from eftdist.data.local.files import LocalFile
from eftdist.data.local.selection import Choice, choose_for_training, choose_for_validation, report_choices
from eftdist.data.names import BUILTIN, is_c4, is_on_hub
from eftdist.data.reading.formats import DataFile, ReadOptions, format_suffix
from eftdist.data.reading.pieces import FileSet
from eftdist.data.request import DataRequest
from eftdist.errors import unknown
from eftdist.reporter import Reporter
from eftdist.storage import digest

_HASHED_WHOLE = 2**28  # bytes. A larger corpus is known by its files' sizes, and by samples of their bytes
_SAMPLES = 1024
_SAMPLE_BYTES = 2**14


@dataclass(frozen=True)
class Source:
    name: str  # as the user gave it
    id: str  # follows from the content and from how it is read, and so is the same on every machine
    train: FileSet
    validation: FileSet | None  # the source's own validation files
    stamp: str = ""  # of a corpus that is only sampled for its id: changes when a file here is modified
    commit: str | None = None
    choices: list[Choice] = field(default_factory=list)  # of local files


@cache
def builtin_documents() -> list[str]:
    """Cuts Python's language reference into documents of a few paragraphs. Topics overlap, so repeats are dropped."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(paragraph.split()) for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    documents = [""]
    for paragraph in dict.fromkeys(re.sub(r"([*=+~^-])\1{3,}", "", paragraph).strip() for paragraph in paragraphs):
        if len(documents[-1]) > 200:
            documents.append("")
        documents[-1] = f"{documents[-1]}\n{paragraph}".strip()
    return [text for text in documents if text]


@dataclass(frozen=True)
class _BuiltinFile:
    content: bytes = field(repr=False)
    name = PurePath("builtin.jsonl")
    can_seek = True

    @property
    def size(self) -> int:
        return len(self.content)

    def open_raw(self) -> IO[bytes]:
        return io.BufferedReader(io.BytesIO(self.content))


@cache
def _builtin_file() -> _BuiltinFile:
    return _BuiltinFile("".join(json.dumps(text) + "\n" for text in builtin_documents()).encode())


@lru_cache(2**16)
def _whole_hash(file: LocalFile) -> str:
    with file.opened() as raw:
        return hashlib.file_digest(raw, "sha256").hexdigest()  # type: ignore[call-overload]


def _sampled_hash(files: Sequence[LocalFile]) -> str:
    hashed = hashlib.sha256()
    sampled = files[:: max(1, len(files) // _SAMPLES)]
    samples_a_file = max(1, _SAMPLES // len(sampled))
    for file in sampled:
        with file.opened() as raw:
            for index in range(samples_a_file):
                if file.can_seek:
                    raw.seek(file.size * index // samples_a_file)
                hashed.update(raw.read(_SAMPLE_BYTES))
    return hashed.hexdigest()


def _is_hashed_whole(files: Sequence[LocalFile]) -> bool:
    return sum(file.size for file in files) <= _HASHED_WHOLE


def _content_of(files: Sequence[LocalFile]) -> object:
    outline = [(format_suffix(file.name), file.size) for file in files]
    if _is_hashed_whole(files):
        return [outline, [_whole_hash(file) for file in files]]
    return [outline, _sampled_hash(files)]


def _source_id(content: object, files: Sequence[DataFile], options: ReadOptions) -> str:
    """An option counts only if it bears on one of the files."""
    suffixes = {format_suffix(file.name) for file in files}
    return digest([content, options.column, options.txt_documents if ".txt" in suffixes else None])


def _local_source(name: str, choices: list[Choice], options: ReadOptions, scratch: Path) -> Source:
    train = [choice.file for choice in choices if choice.role == "train"]
    validation = [choice.file for choice in choices if choice.role == "validation"]
    stamps = [file.stamp for files in (train, validation) if not _is_hashed_whole(files) for file in files]
    return Source(
        name,
        _source_id([_content_of(train), _content_of(validation)], train + validation, options),
        FileSet(train, options, scratch=scratch),
        FileSet(validation, options, scratch=scratch) if validation else None,
        stamp=digest(stamps) if stamps else "",
        choices=choices,
    )


def _hub_source(name: str, options: ReadOptions, request: DataRequest, reporter: Reporter) -> Source:
    full_name = hub.C4 if name == "c4" else name
    listing = hub.list_data_set(full_name, request.commits.get(name), request.cache_dir / "listings", reporter)
    in_sequence = is_c4(name)  # C4 is shuffled already, and its first rows stay the paper's
    validation = FileSet(listing.validation, options, is_remote=True, in_sequence=in_sequence)
    return Source(
        name,
        _source_id([hub.without_revision(full_name), listing.commit], listing.train, options),
        FileSet(listing.train, options, is_remote=True, in_sequence=in_sequence),
        validation if listing.validation else None,
        commit=listing.commit,
    )


def local_choices(name: str, given_validation: Sequence[Choice] | None, *, validates: bool = False) -> list[Choice]:
    """Decides on the files of a source, without reading them. Only a local source has any."""
    if name == BUILTIN or is_on_hub(name):
        return []
    if re.fullmatch(r"[\w-]+", name) and not Path(name).exists():
        raise unknown("data source or path", name, ["c4", BUILTIN])
    if validates:
        return choose_for_validation(name)
    return choose_for_training(name, given_validation)


def find_source(
    name: str, choices: list[Choice], request: DataRequest, end_marker: str | None, reporter: Reporter
) -> Source:
    """`choices` are the source's `local_choices`."""
    txt_documents = "file" if request.txt_documents == "auto" else request.txt_documents
    options = ReadOptions(request.text_column, txt_documents, end_marker)
    if name == BUILTIN:
        file = _builtin_file()
        return Source(name, digest(builtin_documents()), FileSet([file], ReadOptions(), in_sequence=True), None)
    if is_on_hub(name):
        source = _hub_source(name, options, request, reporter)
    else:
        report_choices(choices, reporter)
        source = _local_source(name, choices, options, request.cache_dir)
    for large in source.train.unsampled_files()[:1]:
        reporter.warn(
            f"{large.name} can only be read from its start. If the file is sorted, save it as uncompressed JSON "
            "lines or as Parquet, which are sampled throughout."
        )
    return source
