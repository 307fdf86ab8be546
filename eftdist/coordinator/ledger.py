"""All that a coordinator must never lose: rows in SQLite, and large files that are named by their hash.

A file is flushed and in place before a row names it, and is deleted only once no row does. So a power cut leaves
every row whole, with its files. docs/architecture.md lists the tables. Any thread may call any method.
"""

import errno
import json
import secrets
import shutil
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from eftdist import storage
from eftdist.errors import BadInput, gist

FORMAT_VERSION = 3
FILE = "ledger.sqlite"
Value = TypeVar("Value")
# Each value is msgpack, and `blobs` is a JSON list of the files that it needs.
_KEYS = {
    "members": "name",
    "stages": "stage",
    "turns": "stage, turn",
    "hashes": "stage, turn",  # of the turns before this one. They outlive the turns themselves
    "replaced": "hash",  # the hashes of histories that a longer one has replaced
    "snapshots": "stage, turn, kind",
    "losses": "stage, step",
}


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder, self._blobs, self._drafts = folder, folder / "blobs", folder / "drafts"
        self._lock, self._unnamed = threading.RLock(), set[str]()
        (folder / FILE).touch(0o600)  # it holds the members' secrets
        self._database = sqlite3.connect(folder / FILE, check_same_thread=False, isolation_level=None)
        try:
            if (version := self._database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
                raise storage.NewerFormat(f"{folder} has format {version}, from a newer eftdist. Upgrade to read it.")
            if self._database.execute("PRAGMA quick_check").fetchone()[0] != "ok":
                raise sqlite3.DatabaseError("the ledger fails SQLite's check")
        except sqlite3.DatabaseError as error:
            raise BadInput(f"{folder / FILE} is damaged: {gist(error)}. Nodes refill an empty folder.") from error
        # A write-ahead log would need shared memory, which network file systems lack.
        self._database.executescript("PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = FULL")
        shutil.rmtree(self._drafts, ignore_errors=True)
        for each in (self._blobs, self._drafts):
            each.mkdir(exist_ok=True)
        if not version:
            with self.transaction():
                for table, key in _KEYS.items():
                    self._database.execute(f"CREATE TABLE {table} ({key}, value, blobs, PRIMARY KEY ({key}))")
                self._database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            storage.sync(folder)
        elif version < FORMAT_VERSION:  # `format_4.migrate` comes next, and knows an old row by its keys
            self._database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def close(self) -> None:
        with self._lock:
            self._database.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All that is written within it is on the disk when it ends, or else none is, and it raises OSError."""
        with self._lock:
            if self._database.in_transaction:
                yield
                return
            try:
                with self._database:
                    self._database.execute("BEGIN")
                    yield
            except sqlite3.OperationalError as error:
                raise OSError(errno.EIO, gist(error)) from error

    def write(self, table: str, key: tuple[Any, ...], value: Any, blobs: Iterable[str] = ()) -> None:
        row = (*key, msgspec.msgpack.encode(value), json.dumps(blobs := list(blobs)))
        with self.transaction():
            self._database.execute(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", row)
            self._unnamed.difference_update(blobs)

    def read(self, table: str, kind: type[Value], where: str = "1", *arguments: Any) -> list[Value]:
        with self._lock:
            query = f"SELECT value FROM {table} WHERE {where} ORDER BY {_KEYS[table]}"
            rows = self._database.execute(query, arguments).fetchall()
        return [msgspec.msgpack.decode(value, type=kind) for (value,) in rows]

    def delete(self, table: str, where: str, *arguments: Any) -> None:
        with self.transaction():
            self._database.execute(f"DELETE FROM {table} WHERE {where}", arguments)

    def blob(self, digest: str) -> Path:
        return self._blobs / digest

    def is_sound(self, digest: str) -> bool:
        return self.blob(digest).is_file() and storage.file_digest(self.blob(digest)) == digest

    def new_draft(self) -> Path:
        """Returns a name for a file that is still arriving. Such files are deleted at the next start."""
        return self._drafts / secrets.token_hex(8)

    def discard(self, draft: Path) -> None:
        """Deletes a file unless it has become a blob, which only a sweep may delete."""
        if draft.parent == self._drafts:
            draft.unlink(missing_ok=True)

    def put(self, *files: Path) -> list[str]:
        """Flushes drafts, and gives each its hash as its name. A sweep spares them until a row has named them."""
        digests = [storage.file_digest(file) for file in files]
        for file, digest in zip(files, digests, strict=True):
            storage.sync(file)
            with self._lock:
                self._unnamed.add(digest)
                file.replace(self.blob(digest))
        storage.sync(self._blobs)
        return digests

    def put_bytes(self, content: bytes) -> str:
        (draft := self.new_draft()).write_bytes(content)
        return self.put(draft)[0]

    def sweep(self) -> None:
        """Deletes the files that no row names."""
        with self._lock:
            query = " UNION ".join(f"SELECT blobs FROM {table}" for table in ("stages", "turns", "snapshots"))
            named = {digest for (blobs,) in self._database.execute(query) for digest in json.loads(blobs)}
            for path in self._blobs.iterdir():
                if path.name not in named and path.name not in self._unnamed:
                    path.unlink()
