"""The files that a path, a folder or a glob reaches. A .zip is a folder."""

import glob
import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePath
from typing import IO, Self

from eftdist.data.reading.formats import DAMAGE, decompressed
from eftdist.errors import BadInput, SourceUnavailable, gist

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LARGEST_LFS_POINTER = 1024  # bytes
_INSTALLED = ("node_modules", "__pycache__", "site-packages")  # folders of other people's code, or of compiled code


def is_archive(path: PurePath) -> bool:
    return path.suffix.lower() == ".zip"


def _stamp(path: Path) -> tuple[int, int]:
    """Gives the numbers that change when a file is written."""
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns


@contextmanager
def _naming(name: PurePath) -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        raise BadInput(f"{name}: {gist(error)}") from error


@lru_cache(16)
def _archive(path: Path, stamp: tuple[int, int]) -> zipfile.ZipFile:
    """Keeps the last archives open, since opening one reads the listing of all its members."""
    return zipfile.ZipFile(path)


@dataclass(frozen=True)
class LocalFile:
    path: Path  # on the disk
    stamp: tuple[int, int]  # the size and the time of modification, when the file was found
    member: zipfile.ZipInfo | None = None  # the file within `path`, if that is an archive

    @classmethod
    def at(cls, path: Path) -> Self:
        return cls(path, _stamp(path) if path.is_file() else (0, 0))

    @property
    def name(self) -> Path:
        if self.member:
            return self.path / self.member.filename.lstrip("/")
        return self.path

    @property
    def size(self) -> int:
        return self.member.file_size if self.member else self.stamp[0]

    @property
    def can_seek(self) -> bool:
        return self.member is None

    def open_raw(self) -> IO[bytes]:
        if _stamp(self.path) != self.stamp:
            raise SourceUnavailable(
                f"{self.path} was modified after the run began. Put the file back as it was and start the run again, "
                "or train on the new file with --branch-from."
            )
        if self.member:
            return _archive(self.path, self.stamp).open(self.member)
        return self.path.open("rb")

    @contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        """Opens the stored bytes. Whatever goes wrong meanwhile becomes an error that names the file."""
        with _naming(self.name), self.open_raw() as raw:
            yield raw

    def head(self, length: int) -> bytes:
        """Gives the first bytes, decompressed."""
        with self.opened() as raw:
            return decompressed(raw, self.name).read(length)


def check_fetched(path: Path) -> None:
    if not path.is_file():
        raise BadInput(f"{path} is missing or is not a regular file")
    with _naming(path):
        if path.stat().st_size < _LARGEST_LFS_POINTER and path.read_bytes().startswith(_LFS_POINTER):
            raise BadInput(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")


def _is_passed_over(name: str) -> bool:
    return name.startswith((".", "__MACOSX")) or name in _INSTALLED


def _refuse_listing(error: OSError) -> None:
    raise BadInput(f"cannot list {error.filename}: {error.strerror}") from error


def _saved_data_files(state: Path) -> list[str]:
    """`datasets`' save_to_disk lists its files, which may lie beside stale caches."""
    try:
        return [entry["filename"] for entry in json.loads(state.read_bytes())["_data_files"]]
    except (ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{state} is damaged: {gist(error)}") from error


def _under(folder: Path) -> Iterator[Path]:
    for root, folders, names in os.walk(folder, onerror=_refuse_listing, followlinks=True):
        links_back_up = any((folder / above).samefile(root) for above in Path(root).relative_to(folder).parents)
        if links_back_up:
            folders.clear()
            continue
        folders[:] = [name for name in folders if not _is_passed_over(name)]
        if {"state.json", "dataset_info.json"} <= set(names):
            names = _saved_data_files(Path(root, "state.json"))
        yield from (Path(root, name) for name in names if not name.startswith("."))


def _members(path: Path) -> list[LocalFile]:
    check_fetched(path)
    stamp = _stamp(path)
    with _naming(path):
        members = [member for member in _archive(path, stamp).infolist() if not member.is_dir()]
    shown = [member for member in members if not any(map(_is_passed_over, PurePath(member.filename).parts))]
    return [LocalFile(path, stamp, member) for member in shown]


def find_files(pattern: str) -> list[LocalFile]:
    """Lists the files of any format that `pattern` reaches, in a fixed order and without hidden ones."""
    matches = [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
    if not matches:
        raise BadInput(f"{pattern} does not exist")
    paths: set[Path] = set()
    for match in map(Path, matches):
        paths.update(_under(match) if match.is_dir() else [match])
    files = []
    for path in paths:
        files += _members(path) if is_archive(path) else [LocalFile.at(path)]
    return sorted(files, key=lambda file: file.name)
