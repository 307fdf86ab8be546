"""What `--data` and `--val-data` name: a list of parts to train on, and a list to validate on."""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from eftdist.data import hub
from eftdist.data.files import find_files, split_files
from eftdist.data.readers import file_format, read_documents
from eftdist.errors import BadInput, unknown
from eftdist.reporter import Reporter
from eftdist.storage import digest
from eftdist.units import counted

_HUB_ID = re.compile(r"[\w][\w.-]*/[\w][\w.-]*(:[\w.-]+)?")


@dataclass(frozen=True)
class Part:
    """A file or a shard."""

    documents: Callable[[], Iterator[str]]
    path: Path | None = None


@dataclass(frozen=True)
class Source:
    """Local parts are known at once. A hub's are listed only when the cache falls short, so a warm run needs no
    network."""

    identity: Any  # cheap to take; the cache checks a file's whole content once it has read from it
    train: list[Part]
    validation: list[Part]
    hub_name: str | None = None


def is_hub_id(name: str) -> bool:
    path = Path(name)
    return bool(_HUB_ID.fullmatch(name)) and not path.parent.exists() and not file_format(path)


def _builtin() -> list[str]:
    """Python's language reference, in documents of a few paragraphs. Topics repeat each other, so drop repeats."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(paragraph.split()) for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    documents = [""]
    for paragraph in dict.fromkeys(re.sub(r"([*=+~^-])\1{3,}", "", paragraph).strip() for paragraph in paragraphs):
        if len(documents[-1]) > 200:
            documents.append("")
        documents[-1] = f"{documents[-1]}\n{paragraph}".strip()
    return [text for text in documents if text]


def _parts(files: list[Path], column: str) -> list[Part]:
    return [Part(partial(read_documents, path, column), path) for path in files]


def _outline(files: list[Path]) -> list[Any]:
    outline: list[Any] = [(file_format(path), path.stat().st_size) for path in files]
    for path in files[:1]:
        with path.open("rb") as file:
            outline.append(hashlib.sha256(file.read(2**20)).hexdigest())
    return outline


def find_source(
    data: str, val_data: str | None, column: str, reporter: Reporter, *, for_training: bool = True
) -> Source:
    """Without `for_training`, local files are all for validation, unless some are named as such."""
    if not for_training and data not in ("builtin", "c4") and not is_hub_id(data):
        val_data = data
    validation: list[Path] = []
    if val_data:
        files = find_files(val_data, reporter)
        validation = split_files(files)[1] or list(files.values())
    if data == "builtin":
        documents = _builtin()
        identity = [digest(documents), _outline(validation)]
        return Source(identity, [Part(partial(iter, documents))], _parts(validation, column))
    if data == "c4" or is_hub_id(data):
        name = hub.C4 if data == "c4" else data
        return Source([name, _outline(validation)], [], _parts(validation, column), name)
    if re.fullmatch(r"[\w-]+", data) and not Path(data).exists():
        raise unknown("data source or path", data, ["c4", "builtin"])

    train, named, test = split_files(find_files(data, reporter)) if for_training else ([], [], [])
    validation = validation or named
    held_back = {path.resolve() for path in validation}
    train = [path for path in train if path.resolve() not in held_back]
    if for_training and not train:
        raise BadInput(f"{data} has only validation files, which are never trained on")
    if named or test:
        reporter.note(f"Not training on {counted(len(named + test), 'file')} named like {(named + test)[0].name}.")
    return Source([_outline(train), _outline(validation)], _parts(train, column), _parts(validation, column))
