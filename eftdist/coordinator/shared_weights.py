"""The coordinator's copy of the shared weights and the outer momentum, as one file for each fragment.

A turn writes its fragment's file anew and renames it into place. So a kill leaves the old version or the new one, and a
download that has opened a file keeps reading one version. Only a chunk is ever in memory.

The files are not flushed: a small server's disk would then set the run's pace. They are a cache of the ledger's newest
snapshot and the turns since. After a power cut their checksums tell which must be built again.
"""

import os
import re
import shutil
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from eftdist.coordinator.geometry import BLOCK_BYTES, Geometry
from eftdist.coordinator.kernels import checksum, step_shared
from eftdist.parallel.codec import BLOCK
from eftdist.parallel.ownership import length
from eftdist.rounds.messages import Decision


class Version(NamedTuple):
    fragment: int
    turn: int  # every turn before this one has been applied
    checksum: int  # of s

    @property
    def file_name(self) -> str:
        return f"fragment-{self.fragment:02}-turn-{self.turn}-sum-{self.checksum}"


def read_blocks(file: BinaryIO, blocks: slice, offset: int = 0) -> np.ndarray:
    """Reads [blocks, 128] float32 from a file that has such rows from byte `offset` on. Past its end they are zero."""
    values = np.zeros((length(blocks), BLOCK), np.float32)
    os.preadv(file.fileno(), [values.data], offset + blocks.start * BLOCK_BYTES)
    return values


def write_blocks(file: BinaryIO, values: np.ndarray, first_block: int, offset: int = 0) -> None:
    file.seek(offset + first_block * BLOCK_BYTES)
    file.write(values.data)


class SharedWeights:
    def __init__(self, parent: Path, geometry: Geometry, stage: str) -> None:
        """The files are in a folder of their stage's own. Those of other stages are deleted."""
        self._folder, self._geometry = (folder := parent / stage), geometry
        for other in (path for path in parent.glob("*") if path != folder):
            shutil.rmtree(other) if other.is_dir() else other.unlink()
        self.versions: dict[int, Version] = {}  # by fragment; one that is missing must come from a node
        self._opened: list[BinaryIO] = []  # for downloads
        self._spares: list[Path] = []  # old versions' files. Writing over one is faster than making a new file
        folder.mkdir(parents=True, exist_ok=True)
        found = (re.fullmatch(r"fragment-(\d+)-turn-(\d+)-sum-(\d+)", path.name) for path in folder.iterdir())
        for version in sorted(Version(*map(int, match.groups())) for match in found if match):
            if self.path(version).stat().st_size == geometry.fragment_bytes(version.fragment):
                self.versions[version.fragment] = version
        kept = {version.file_name for version in self.versions.values()}
        for path in folder.iterdir():
            if path.name not in kept and not path.name.startswith("residual-"):
                path.unlink()

    def path(self, version: Version) -> Path:
        return self._folder / version.file_name

    def residual(self, index: int) -> Path:
        return self._folder / f"residual-{index:02}"

    def missing(self) -> list[int]:
        return [index for index in range(len(self._geometry.fragments)) if index not in self.versions]

    def checksum_of(self, index: int, path: Path) -> int:
        with path.open("rb") as file:
            return sum(checksum(read_blocks(file, chunk)) for chunk in self._geometry.chunks(index)) % 2**64

    def install(self, version: Version, draft: Path) -> None:
        before = self.versions.get(version.fragment)
        draft.rename(self.path(version))
        self.versions[version.fragment] = version
        if before and before != version:
            self._retire(self.path(before))

    def _retire(self, path: Path) -> None:
        if self._spares or any(file.name == str(path) and not file.closed for file in list(self._opened)):
            path.unlink()
        else:
            self._spares.append(path.rename(path.with_name(f"spare-{path.name}")))

    def _draft(self, index: int) -> Path:
        try:
            draft = self._spares.pop()
        except IndexError:
            draft = self._folder / f"draft-{index:02}"
            draft.touch()
        os.truncate(draft, self._geometry.fragment_bytes(index))
        return draft

    def open(self, version: Version) -> BinaryIO:
        """The file stays as it is for as long as it is open."""
        self._opened = [*(file for file in self._opened if not file.closed), self.path(version).open("rb")]
        return self._opened[-1]

    def discard(self, index: int) -> None:
        if version := self.versions.pop(index, None):
            self.path(version).unlink()

    def apply(self, decision: Decision, parts: list[np.ndarray]) -> bool:
        """Takes a turn's outer step, with the bits that the nodes get. Returns False, and changes nothing, if the
        fragment's file turns out to be damaged."""
        geometry = self._geometry
        index = geometry.rotation.fragment(decision.turn)
        before, real = self.versions[index], geometry.real(index)
        if not parts:
            shutil.copyfile(self.path(before), draft := self._draft(index))
            self.install(before._replace(turn=decision.turn + 1), draft)
            return True
        factors = [decision.lr, decision.beta, *decision.weights]
        v_offset, draft = len(real) * BLOCK_BYTES, self._draft(index)
        sum_before = sum_after = 0
        with self.path(before).open("rb") as old, draft.open("r+b") as new:
            for chunk in geometry.chunks(index):
                s = read_blocks(old, chunk)
                v = read_blocks(old, chunk, v_offset) if geometry.has_momentum else None
                sum_before += checksum(s)
                step_shared(s, v, [part[chunk] for part in parts], real[chunk], factors)
                sum_after += checksum(s)
                write_blocks(new, s, chunk.start)
                if v is not None:
                    write_blocks(new, v, chunk.start, v_offset)
        if sum_before % 2**64 != before.checksum:
            draft.unlink()
            return False
        self.install(Version(index, decision.turn + 1, sum_after % 2**64), draft)
        return True
