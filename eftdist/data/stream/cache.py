"""A folder of rows with a limit on its size. Any file may be deleted at any time, and is then made again."""

import fcntl
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from eftdist.data.rows import Rows, crc
from eftdist.errors import SourceUnavailable, gist

Info = TypeVar("Info")

_SUFFIX = ".safetensors"
_LEFT_FREE = 2 * 10**9  # bytes. Old files give way before the disk has less room than this, which checkpoints need


@dataclass(frozen=True)
class Entry:
    rows: Rows
    info: bytes  # as JSON
    hashes: np.ndarray  # of uint64


def _checksum(arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> str:
    checksum = crc(np.frombuffer((metadata["info"] + metadata["rows"]).encode(), np.uint8))
    for name in sorted(arrays):
        checksum = crc(arrays[name], checksum)
    return f"{checksum:08x}"


@dataclass(frozen=True)
class RowCache:
    folder: Path
    limit: int  # bytes

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}{_SUFFIX}"

    def info(self, key: str, kind: type[Info]) -> Info | None:
        """Reads an entry's header alone."""
        try:
            with safetensors.safe_open(self._path(key), "numpy") as file:
                return msgspec.json.decode(file.metadata()["info"], type=kind)
        except (OSError, safetensors.SafetensorError, msgspec.DecodeError, KeyError, TypeError):
            return None

    def read(self, key: str) -> Entry | None:
        """Gives None for an entry that is missing. A damaged entry is deleted, and so is missing too."""
        path = self._path(key)
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata()
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if metadata["checksum"] != _checksum(arrays, metadata):
                raise ValueError("the checksum differs")
        except OSError:
            return None
        except (safetensors.SafetensorError, ValueError, KeyError, TypeError):
            with suppress(OSError):
                path.unlink()
            return None
        with suppress(OSError):
            os.utime(path)  # it is now the last to be evicted
        seq_len, pack, count = msgspec.json.decode(metadata["rows"])
        rows = Rows(arrays["ends"], arrays["tokens"], arrays.get("ignored"), seq_len, pack, count)
        return Entry(rows, metadata["info"].encode(), arrays["hashes"])

    def entries(self, prefix: str) -> Iterator[Entry]:
        """Reads the entries whose keys begin with `prefix`."""
        keys = sorted(path.stem for path in self.folder.glob(f"*{_SUFFIX}") if path.name.startswith(prefix))
        return filter(None, map(self.read, keys))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SourceUnavailable(
                f"cannot write rows to {self.folder}: {error.strerror or gist(error)}. "
                "Make room on its disk, or choose another --cache-dir."
            ) from error

    @contextmanager
    def locked(self, key: str) -> Iterator[None]:
        """Runs that share the cache wait for each other, rather than make the same rows twice. A few lock files serve
        all keys."""
        with self._writing():
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = (self.folder / f".lock-{key[0]}").open("a")
        with lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def write(
        self, key: str, rows: Rows, info: object, hashes: Collection[int] = (), keep: Collection[str] = ()
    ) -> None:
        """The caller holds the key's lock. The entries in `keep` are about to be used, and are never evicted."""
        arrays = {"ends": rows.ends, "tokens": rows.tokens, "hashes": np.array(sorted(hashes), np.uint64)}
        if rows.ignored is not None:
            arrays["ignored"] = rows.ignored
        layout = [rows.seq_len, rows.pack, rows.count]
        metadata = {"info": msgspec.json.encode(info).decode(), "rows": msgspec.json.encode(layout).decode()}
        content = safetensors.numpy.save(arrays, metadata | {"checksum": _checksum(arrays, metadata)})
        draft = self.folder / f".draft-{key[0]}"
        with self._writing():
            self._make_room(len(content), {self._path(each) for each in keep})
            try:
                draft.write_bytes(content)  # not flushed: the checksum shows what a power cut has left
                draft.replace(self._path(key))
            finally:
                draft.unlink(missing_ok=True)

    def _make_room(self, size: int, keep: set[Path]) -> None:
        entries = []
        for path in self.folder.glob(f"*{_SUFFIX}"):
            with suppress(FileNotFoundError):  # another run has just evicted it
                stat = path.stat()
                entries.append((stat.st_mtime, stat.st_size, path))
        over_limit = sum(entry_size for _, entry_size, _ in entries) + size - self.limit
        excess = max(over_limit, size + _LEFT_FREE - shutil.disk_usage(self.folder).free)
        for _, entry_size, path in sorted(entries):
            if excess > 0 and path not in keep:
                path.unlink(missing_ok=True)
                excess -= entry_size
