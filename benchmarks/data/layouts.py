"""Files with the names, sizes and inner layout of two real data sets. One file's content serves under every name."""

import gzip
import json
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, cycle, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.data.hub import COMMIT, Files

_FINEWEB_CARD = """\
    ---
    configs:
    - config_name: sample-100BT
      data_files:
      - split: train
        path: sample/100BT/*
    ---
"""
_FINEWEB_FILES, _FINEWEB_ROW_GROUPS, _FINEWEB_GROUP_ROWS, _FINEWEB_CHARACTERS = 140, 726, 1000, 4700
_C4_FILES, _C4_DOCUMENTS, _C4_VALIDATION_DOCUMENTS, _C4_CHARACTERS = 1024, 356_317, 45_576, 2150


@dataclass(frozen=True)
class Layout:
    name: str  # as --data takes it
    repositories: dict[str, dict[str, Files]]
    stored_bytes_a_character: float


def _documents(texts: list[str], characters: int, label: str) -> Iterator[str]:
    """Cuts the texts into documents of one length. Each is numbered, since training skips copies of held-out text."""
    text = "\n".join(texts)
    pieces = [text[start : start + characters] for start in range(0, len(text) - characters, characters)]
    return (f"{label} {number}. {piece}" for number, piece in zip(count(), cycle(pieces)))


def _write_parquet(path: Path, documents: Iterator[str], row_groups: int) -> None:
    draft = path.with_suffix(".draft")
    with pq.ParquetWriter(draft, pa.schema({"text": pa.string(), "url": pa.string()})) as writer:
        for group in range(row_groups):
            urls = [f"https://example.org/{group}/{row}" for row in range(_FINEWEB_GROUP_ROWS)]
            writer.write_table(pa.table({"text": list(islice(documents, _FINEWEB_GROUP_ROWS)), "url": urls}))
    draft.rename(path)


def _write_json_lines(path: Path, documents: Iterator[str], rows: int) -> None:
    draft = path.with_suffix(".draft")
    with gzip.open(draft, "wt", compresslevel=1, encoding="utf-8") as file:
        for number, text in enumerate(islice(documents, rows)):
            file.write(json.dumps({"text": text, "url": f"https://example.org/{number}"}) + "\n")
    draft.rename(path)


def fineweb_edu(texts: list[str], folder: Path, scale: float) -> Layout:
    """`scale` is each file's share of its real size."""
    path, row_groups = folder / f"fineweb-{scale}.parquet", max(2, round(scale * _FINEWEB_ROW_GROUPS))
    if not path.exists():
        _write_parquet(path, _documents(texts, _FINEWEB_CHARACTERS, "Page"), row_groups)
    files: Files = {f"sample/100BT/{n // 10:03}_{n % 10:05}.parquet": path for n in range(_FINEWEB_FILES)}
    files["README.md"] = textwrap.dedent(_FINEWEB_CARD).encode()
    characters = row_groups * _FINEWEB_GROUP_ROWS * _FINEWEB_CHARACTERS
    repository = "HuggingFaceFW/fineweb-edu"
    return Layout(f"{repository}:sample-100BT", {repository: {COMMIT: files}}, path.stat().st_size / characters)


def c4(texts: list[str], folder: Path, scale: float) -> Layout:
    train, validation = (folder / f"c4-{split}-{scale}.json.gz" for split in ("train", "validation"))
    documents = round(scale * _C4_DOCUMENTS)
    if not train.exists():
        held_out = _documents(texts, _C4_CHARACTERS, "Held out")
        _write_json_lines(validation, held_out, round(scale * _C4_VALIDATION_DOCUMENTS))
        _write_json_lines(train, _documents(texts, _C4_CHARACTERS, "Page"), documents)
    files: Files = {f"en/c4-train.{n:05}-of-{_C4_FILES:05}.json.gz": train for n in range(_C4_FILES)}
    files |= {f"en/c4-validation.{n:05}-of-00008.json.gz": validation for n in range(8)}
    return Layout("c4", {"allenai/c4": {COMMIT: files}}, train.stat().st_size / (documents * _C4_CHARACTERS))
