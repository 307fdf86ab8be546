"""A folder of tokens, as `eftdist prepare --out` writes it. docs/architecture.md gives the format.

The manifest says how much of each file is good. Anything past that was left by a crash, and is cut off.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np

from eftdist.data.encoding import Findings
from eftdist.data.rows import Rows, crc
from eftdist.data.stream.position import SourcePosition
from eftdist.data.stream.windows import Window, WindowInfo, WindowStart
from eftdist.data.validation import ValidationInfo, ValidationSet
from eftdist.errors import BadInput
from eftdist.storage import read_versioned, write_bytes, write_json

FORMAT_VERSION = 4
MANIFEST = "tokens.json"
_KINDS = ("ends", "tokens", "ignored")  # a split's files


def _damaged(path: Path) -> BadInput:
    return BadInput(f"{path} is damaged or missing. Copy the folder again, or prepare it afresh.")


@dataclass
class StoredSplit:
    documents: int = 0
    tokens: int = 0
    is_complete: bool = False  # the source has no more
    is_masked: bool = False  # the split holds a chat, and so has a third file, of the tokens that the loss ignores
    checksums: list[int] = field(default_factory=list)  # of each whole file, unless the split is in windows
    findings: Findings = field(default_factory=Findings)


@dataclass(frozen=True)
class StoredWindow:
    info: WindowInfo
    documents: int  # of the split, up to this window's end
    tokens: int


@dataclass
class Manifest:
    tokenizer: str  # as the user named it
    source: str
    seq_len: Annotated[int, msgspec.Meta(gt=0)]
    pack: bool
    dtype: Literal["<u2", "<u4"]
    source_id: str = ""
    rows_id: str = ""
    commit: str | None = None
    whole_chats: bool = True
    train: StoredSplit = field(default_factory=StoredSplit)
    validation: StoredSplit = field(default_factory=StoredSplit)
    windows: list[StoredWindow] | None = None  # None in a folder that holds a source's first rows in no windows


def _upgraded_split(old: dict[str, Any], manifest: dict[str, Any]) -> dict[str, Any]:
    documents, tokens, *checksums = [[0, 0], *old["segments"]][-1]
    if (documents, tokens) != (old["documents"], old["tokens"]):
        raise ValueError("the counts disagree")
    findings = {
        "chats": int(bool(manifest.get("chat_template"))),
        "chats_unanswered": old.get("chats_unanswered", 0),
        "chats_cut": old.get("chats_cut", 0) + old.get("chats_shortened", 0),
        "longest_chat": old.get("longest_chat", 0),
        "line_breaks": int(manifest.get("line_breaks", False)),
    }
    flags = {"is_complete": old["complete"], "is_masked": old.get("masked", False)}
    return {"documents": documents, "tokens": tokens, "checksums": checksums, "findings": findings} | flags


def _upgraded(old: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 to 3 were the cache's entries too, and had no windows."""
    new = {name: old[name] for name in ("tokenizer", "source", "seq_len", "pack", "dtype")}
    new |= {"commit": old["revision"], "whole_chats": old.get("whole_chats", False)}
    return new | {name: _upgraded_split(old["splits"][name], old) for name in ("train", "validation")}


@dataclass(frozen=True)
class TokenFolder:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: Path) -> Self:
        if not (path / MANIFEST).is_file():
            raise _damaged(path / MANIFEST)
        content = read_versioned(path / MANIFEST, FORMAT_VERSION)
        try:
            if content["format_version"] < 4:
                content = _upgraded(content)
            return cls(path, msgspec.convert(content, Manifest))
        except (KeyError, TypeError, ValueError, msgspec.ValidationError) as error:
            raise _damaged(path / MANIFEST) from error

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def findings(self) -> Findings:
        return self.manifest.train.findings + self.manifest.validation.findings

    def _files(self, split_name: str) -> list[tuple[Path, np.dtype, int]]:
        """Gives each file of a split, the type of its entries, and their count."""
        split = getattr(self.manifest, split_name)
        dtypes = map(np.dtype, ("<i8", self.manifest.dtype, "u1"))
        counts = (split.documents, split.tokens, split.tokens)
        files = [
            (self.path / f"{split_name}.{kind}", *rest) for kind, *rest in zip(_KINDS, dtypes, counts, strict=True)
        ]
        return files if split.is_masked else files[:2]  # type: ignore[return-value]

    def _mapped(self, split_name: str) -> list[np.ndarray]:
        arrays: list[np.ndarray] = []
        for path, dtype, count in self._files(split_name):
            if count and (not path.exists() or path.stat().st_size < count * dtype.itemsize):
                raise _damaged(path)
            arrays.append(np.memmap(path, dtype, "r", shape=(count,)) if count else np.empty(0, dtype))
        return arrays

    def _rows(self, arrays: Sequence[np.ndarray]) -> Rows:
        ignored = arrays[2] if len(arrays) > 2 else None
        rows = Rows.of_all(arrays[0], arrays[1], ignored, self.manifest.seq_len, self.manifest.pack)
        return replace(rows, whole_chats=self.manifest.whole_chats)

    def whole_split(self, split_name: str) -> Rows:
        """Maps a split that is not in windows."""
        rows = self._rows(self._mapped(split_name))
        if rows.pack and not getattr(self.manifest, split_name).is_complete:  # the last row was to be filled later
            return replace(rows, count=len(rows.tokens) // rows.seq_len)
        return rows

    @property
    def train_rows(self) -> int:
        if self.manifest.windows is None:
            return self.whole_split("train").count
        return sum(window.info.rows for window in self.manifest.windows)

    def rows_before(self, start: WindowStart) -> int:
        return sum(window.info.rows for window in (self.manifest.windows or [])[: start.number])

    def covers(self, rows: int) -> bool:
        return self.manifest.train.is_complete or self.train_rows >= rows

    def fingerprint(self, rows: int) -> str:
        """Stands for the first rows of a folder that has no windows."""
        return replace(self.whole_split("train"), count=rows).fingerprint()

    def holds(self, known: SourcePosition) -> bool:
        """Whether this folder has no windows, and begins with the rows that a run has cut into its own."""
        if self.manifest.windows is not None or not known.cuts or self.train_rows < known.cuts[-1]:
            return False
        return self.fingerprint(known.cuts[-1]) == known.rows_id

    def verify(self, split_name: str) -> None:
        checksums = getattr(self.manifest, split_name).checksums
        for (path, _, _), array, checksum in zip(
            self._files(split_name), self._mapped(split_name), checksums, strict=False
        ):
            if crc(array) != checksum:
                raise _damaged(path)

    def verify_windows(self, first: WindowStart, rows: int) -> None:
        """Reads the windows from `first` on, up to the one that holds the last of the folder's first `rows` rows."""
        row = self.rows_before(first)
        for stored in (self.manifest.windows or [])[first.number :]:
            if row < rows:
                self.load(stored.info.start)
            row += stored.info.rows

    def validation(self, count: int) -> ValidationSet:
        self.verify("validation")
        rows, split = self.whole_split("validation"), self.manifest.validation
        if rows.count < count and not split.is_complete:
            raise BadInput(
                f"{self.path} holds {rows.count:,} validation rows, and this run needs {count:,}. "
                "Lower --eval-rows, or run `eftdist prepare` again with this run's --eval-rows."
            )
        return ValidationSet(self.name, rows.first_rows(count), ValidationInfo(split.findings, split.is_complete))

    def load(self, start: WindowStart, epoch: int = 0) -> Window:
        windows = self.manifest.windows or []
        if start.number >= len(windows):
            raise BadInput(
                f"{self.path} ends before the run's place in its data. Prepare the folder with more --steps."
            )
        stored = windows[start.number]
        first_document = first_token = 0
        if start.number:
            first_document, first_token = windows[start.number - 1].documents, windows[start.number - 1].tokens
        ends, *by_token = self._mapped("train")
        arrays = [np.array(ends[first_document : stored.documents]) - first_token]
        arrays += [np.array(array[first_token : stored.tokens]) for array in by_token]
        rows = self._rows(arrays)
        if rows.checksum() != stored.info.checksum:
            raise _damaged(self.path / "train.tokens")
        return Window(stored.info, rows)

    def save(self) -> None:
        write_json(self.path / MANIFEST, {"format_version": FORMAT_VERSION} | msgspec.to_builtins(self.manifest))

    def write_validation(self, validation: ValidationSet) -> None:
        rows, info = validation.rows, validation.info
        arrays = [array for array in (rows.ends, rows.tokens, rows.ignored) if array is not None]
        for kind, array in zip(_KINDS, arrays, strict=False):
            write_bytes(self.path / f"validation.{kind}", array.tobytes())
        self.manifest.validation = StoredSplit(
            len(rows.ends), len(rows.tokens), info.is_complete, len(arrays) > 2, list(map(crc, arrays)), info.findings
        )
        self.save()

    def keep_windows(self, count: int) -> None:
        """Forgets all but the first windows. The next `append` cuts the files."""
        manifest = self.manifest
        kept = manifest.windows = (manifest.windows or [])[:count]
        split = manifest.train = StoredSplit(is_masked=manifest.train.is_masked)
        if kept:
            split.documents, split.tokens = kept[-1].documents, kept[-1].tokens
            split.is_complete = kept[-1].info.next is None
            split.findings = sum((each.info.findings for each in kept), Findings())

    def append(self, window: Window) -> None:
        """The window counts once this returns: its tokens are on the disk before the manifest names them."""
        rows, split = window.rows, self.manifest.train
        if rows.ignored is not None and not split.is_masked:
            (self.path / "train.ignored").unlink(missing_ok=True)
            split.is_masked = True
        ignored = np.zeros(len(rows.tokens), np.uint8) if rows.ignored is None else rows.ignored
        arrays = (rows.ends + split.tokens, rows.tokens, ignored)
        for (path, dtype, count), array in zip(self._files("train"), arrays, strict=False):
            with path.open("ab") as file:
                file.truncate(count * dtype.itemsize)  # a new mask thus begins with zeros for all earlier tokens
                file.write(array.data)
                file.flush()
                os.fsync(file.fileno())
        stored = StoredWindow(window.info, split.documents + len(rows.ends), split.tokens + len(rows.tokens))
        self.manifest.windows = [*(self.manifest.windows or []), stored]
        self.keep_windows(len(self.manifest.windows))
        self.save()


@dataclass(frozen=True)
class CutFolder:
    """A token folder without windows, which a run cuts into windows of its own: one for the rows that the run needs,
    and one more for each branch that needs further rows. Later epochs shuffle all those rows together."""

    folder: TokenFolder
    cuts: tuple[int, ...]
    name: str

    def load(self, start: WindowStart, epoch: int = 0) -> Window:
        cuts = (0, self.cuts[-1]) if epoch else (0, *self.cuts)
        first, end = cuts[start.number : start.number + 2]
        following = WindowStart(start.number + 1) if end < cuts[-1] else None
        rows = replace(self.folder.whole_split("train"), first=first, count=end - first)
        return Window(WindowInfo(start, following, rows.count, end, cuts[-1], self.folder.findings), rows)
