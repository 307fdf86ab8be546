"""Which files a path means, and which of them are for validation."""

import glob
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from eftdist.data.readers import FORMATS, file_format
from eftdist.errors import BadInput, gist
from eftdist.reporter import Reporter

_PAPERWORK = re.compile(r"(readme|license|licence|notice)(\.\w+)?|dataset_(info|infos|dict)\.json|_success", re.I)
_VALIDATION = re.compile(r"(?<![a-z])(validation|valid|val|dev)(?![a-z])", re.I)
_TEST = re.compile(r"(?<![a-z])test(?![a-z])", re.I)
_SHARD = re.compile(r"(.*?)(\d{5})-of-(\d{5})")


def _fail(error: OSError) -> None:
    raise error


def _under(folder: Path) -> Iterator[Path]:
    for root, folders, names in os.walk(folder, onerror=_fail, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        if {"state.json", "dataset_info.json"} <= set(names):  # save_to_disk lists its files, beside stale caches
            state = Path(root, "state.json")
            try:
                names = [entry["filename"] for entry in json.loads(state.read_bytes())["_data_files"]]
            except (ValueError, KeyError, TypeError) as error:
                raise BadInput(f"{state} is damaged: {gist(error)}") from error
        yield from (Path(root, name) for name in names if not name.startswith(".") and not _PAPERWORK.fullmatch(name))


def _warn_of_gaps(files: list[Path], reporter: Reporter) -> None:
    """A prefix of the shards is a choice. A hole among them is more likely a failed download."""
    series: dict[tuple[Path, str], set[int]] = {}
    for path in files:
        if match := _SHARD.match(path.name):
            series.setdefault((path.parent, match[1]), set()).add(int(match[2]))
    for (folder, stem), numbers in series.items():
        if missing := set(range(min(numbers), max(numbers))) - numbers:
            reporter.warn(f"shard {min(missing):05} of {folder / stem}* is missing")


def find_files(pattern: str, reporter: Reporter) -> dict[str, Path]:
    """The corpus files that a file, folder or glob means, in a fixed order, by their names below what they share."""
    given = Path(pattern)
    matches = [given] if given.exists() else [Path(match) for match in glob.glob(pattern, recursive=True)]  # noqa: PTH207
    if not matches:
        raise BadInput(f"{pattern} does not exist")
    matches = [match for match in matches if match == given or not _PAPERWORK.fullmatch(match.name)]
    found = sorted({path for match in matches for path in (_under(match) if match.is_dir() else [match])})
    files = [path for path in found if file_format(path)]
    if not files:
        raise BadInput(f"{pattern} has no file that ends in {FORMATS}")
    if others := [path for path in found if not file_format(path)]:
        reporter.warn(f"left out {len(others)} files of unknown format, such as {others[0]}")
    for path in files:
        if not path.is_file():
            raise BadInput(f"{path} is missing or is not a regular file")
        if path.stat().st_size == 0:
            raise BadInput(f"{path} is empty, as a failed download would be. Fetch it again, or remove it.")
    _warn_of_gaps(files, reporter)
    root = given if given.is_dir() else Path(os.path.commonpath([path.parent for path in files]))
    return {str(path.relative_to(root)): path for path in files}


def split_files(files: dict[str, Path]) -> tuple[list[Path], list[Path], list[Path]]:
    """Training, validation and test files, by their names. Test files count as such only beside training files."""
    validation = [path for name, path in files.items() if _VALIDATION.search(name)]
    rest = {name: path for name, path in files.items() if not _VALIDATION.search(name)}
    train = [path for name, path in rest.items() if not _TEST.search(name)]
    test = [path for name, path in rest.items() if _TEST.search(name)]
    return (train, validation, test) if train else (test, validation, [])
