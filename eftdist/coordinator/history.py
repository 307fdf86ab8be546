"""One stage's history: its turns and snapshots in the ledger, and the newest shared weights that follow from them.

The methods that work on weights are slow, and are called from worker threads. Each fragment has a lock.
"""

import shutil
import threading
from pathlib import Path
from typing import BinaryIO

import msgspec
import torch
from torch import Tensor

from eftdist.coordinator.geometry import Geometry
from eftdist.coordinator.ledger import Ledger
from eftdist.coordinator.records import Base, Snapshot, StageRecord, Tokens, Turn
from eftdist.coordinator.relay import MOST_NODES_FORWARDED
from eftdist.coordinator.shared_weights import SharedWeights, Version
from eftdist.rounds.messages import signs_in
from eftdist.rounds.net import protocol as p

_MOST_TURNS_KEPT = 4096
_LEAST_TURN_BYTES_KEPT = 2**28
_MOST_HASHES_KEPT = 2**17
_MOST_ROUNDS_REPLAYED = 8  # a round is a fifteenth of the weights in bytes, and takes a pass over them to apply

OpenModel = list[tuple[Version, BinaryIO]]


def mapped(path: Path) -> Tensor:
    return torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8)


class StageHistory:
    def __init__(self, ledger: Ledger, record: StageRecord) -> None:
        self.ledger, self.record, self.number = ledger, record, record.name.number
        self.geometry = Geometry(record.run)
        self.shared = SharedWeights(ledger.folder / "shared", self.geometry, record.name.id)
        self._locks = [threading.RLock() for _ in self.geometry.fragments]
        stored = ledger.read("turns", Turn, "stage = ?", self.number)
        self.last = stored[-1] if stored else None
        self.head = self.last.decision.turn + 1 if self.last else record.base.turn  # the turn to be decided next
        damaged = [i for i, turn in enumerate(stored) if not all(ledger.is_sound(part.blob) for part in turn.parts)]
        # Those that can be replayed, with no gaps.
        self.turns = {turn.decision.turn: turn for turn in stored[max(damaged, default=-1) + 1 :]}
        self.read_snapshots()
        if record.files and not ledger.is_sound(record.files):
            record.files = None  # a node sends them again
        for index in range(len(self.geometry.fragments)):
            self._check(index)

    def save_record(self) -> None:
        self.ledger.write("stages", (self.number,), self.record, self.record.blobs)

    @property
    def has_model(self) -> bool:
        return bool(self.record.files) and not self.shared.missing()

    @property
    def oldest(self) -> int:
        return next(iter(self.turns), self.head)

    @property
    def step(self) -> int:
        return self.last.step if self.last else self.record.base.step

    @property
    def hash(self) -> str:
        return self.last.decision.hash if self.last else self.record.base.hash

    @property
    def by_member(self) -> Tokens:
        return self.last.by_member if self.last else self.record.base.by_member

    @property
    def data_place(self) -> bytes | None:
        """The last place in the data that a node has reported up to the shared weights' step, or else the nearest."""
        places = self.record.data_places
        reached = [place for place in places if place.step <= self.step]
        if reached:
            return reached[-1].content
        return places[0].content if places else None

    def hash_before(self, turn: int) -> str | None:
        """Returns the hash that a node has once it has applied every turn before this one, if that is still known."""
        if turn == self.record.base.turn:
            return self.record.base.hash or None
        return next(iter(self.ledger.read("hashes", str, "stage = ? AND turn = ?", self.number, turn)), None)

    def is_elsewhere(self, position: p.TurnPosition) -> bool:
        """Whether a node's weights are known to come from another history than this one."""
        if not position.hash or (ours := self.hash_before(position.turn)) == position.hash:
            return False
        return bool(ours or self.ledger.read("replaced", bool, "hash = ?", position.hash))

    def flush(self, turn: Turn) -> None:
        """Writes a decided turn. Call `advance` next, and only then let any node hear of it."""
        key = (self.number, turn.decision.turn)
        with self.ledger.transaction():
            self.ledger.write("turns", key, turn, (part.blob for part in turn.parts))
            self.ledger.write("hashes", (self.number, turn.decision.turn + 1), turn.decision.hash)

    def advance(self, turn: Turn) -> None:
        self.turns[self.head] = self.last = turn
        self.head += 1

    def restart_at(self, position: p.TurnPosition, tokens: int) -> None:
        """Follows a node's longer history. The weights of this one stay as a snapshot, which has seen `tokens`."""
        if model := self.open_model():
            self.write_snapshot(self.describe_snapshot("replaced", tokens), model)
        base = Base(position.turn, position.step, position.hash, position.schedule, self.by_member)
        with self.ledger.transaction():
            for each in self.ledger.read("hashes", str, "stage = ?", self.number):
                self.ledger.write("replaced", (each,), True)
            for table in ("turns", "hashes"):
                self.ledger.delete(table, "stage = ?", self.number)
            self.ledger.write(
                "stages", (self.number,), msgspec.structs.replace(self.record, base=base), self.record.blobs
            )
        self.record.base = base
        self.turns, self.last, self.head = {}, None, position.turn
        for index, lock in enumerate(self._locks):
            with lock:
                self.shared.discard(index)

    def checksum_at(self, index: int, turn: int) -> int | None:
        """Returns a fragment's checksum once every turn before `turn` has been applied, if it is known."""
        if (its_next := self.geometry.rotation.first_turn(index, turn)) < self.head:
            return self.turns[its_next].checksum if its_next in self.turns else None
        self.bring_up_to_date(index)
        return self.shared.versions[index].checksum if index in self.shared.versions else None

    def can_bring_up_to_date(self, index: int, turn: int, checksum: int) -> bool:
        """Whether the kept turns lead from this copy of a fragment to the newest one."""
        is_covered = turn <= self.head and self.geometry.rotation.first_turn(index, turn) >= self.oldest
        return is_covered and self.checksum_at(index, turn) in (checksum, None)

    def is_worth_replaying(self, index: int, turn: int) -> bool:
        is_near = self.head - turn <= _MOST_ROUNDS_REPLAYED * len(self.geometry.fragments)
        return is_near or index not in self.shared.versions

    def bring_up_to_date(self, index: int) -> None:
        """Applies a fragment's decided turns to its file. A file that proves wrong is built again from a snapshot."""
        with self._locks[index]:
            if not self._replay(index):
                self._restore(index)

    def _replay(self, index: int) -> bool:
        while version := self.shared.versions.get(index):
            if (number := self.geometry.rotation.first_turn(index, version.turn)) >= self.head:
                break
            turn = self.turns.get(number)
            if not turn or turn.checksum not in (version.checksum, None):
                return False
            signs = [signs_in(mapped(self.ledger.blob(part.blob)), self.geometry.width).numpy() for part in turn.parts]
            if not self.shared.apply(turn.decision, signs):
                return False
        return True

    def _check(self, index: int) -> None:
        """The files of the newest weights are never flushed, so a power cut may have left anything in them."""
        with self._locks[index]:
            version = self.shared.versions.get(index)
            is_sound = version and self.shared.checksum_of(index, self.shared.path(version)) == version.checksum
            if not (
                version and is_sound and self.record.base.turn <= version.turn <= self.head and self._replay(index)
            ):
                self._restore(index)

    def _own_snapshots(self) -> list[Snapshot]:
        """Returns those of this history that the kept turns go on from, newest first."""
        usable = [x for x in self.snapshots if x.turn >= self.oldest and x.hash == (self.hash_before(x.turn) or "")]
        return sorted(usable, key=lambda snapshot: snapshot.turn, reverse=True)

    def _restore(self, index: int) -> None:
        self.shared.discard(index)
        for snapshot in self._own_snapshots():
            if self.ledger.is_sound(snapshot.blobs[index]):
                draft = shutil.copyfile(self.ledger.blob(snapshot.blobs[index]), self.ledger.new_draft())
                self.shared.install(Version(index, snapshot.turn, snapshot.checksums[index]), draft)
                if self._replay(index):
                    return
                self.shared.discard(index)

    def add_fragment(self, index: int, turn: int, draft: Path, expected_checksum: int | None = None) -> None:
        """Takes a fragment that was missing, as of `turn`, if it belongs to this history."""
        checksum = self.shared.checksum_of(index, draft)
        fits = expected_checksum in (checksum, None) and self.can_bring_up_to_date(index, turn, checksum)
        with self._locks[index]:
            if fits and index not in self.shared.versions:
                self.shared.install(Version(index, turn, checksum), draft)
                self.bring_up_to_date(index)
        draft.unlink(missing_ok=True)

    def open_fragment(self, index: int) -> tuple[Version, BinaryIO] | None:
        """The open file stays as it is while later turns replace it."""
        with self._locks[index]:
            if index in self.shared.versions:
                self._check(index)
            version = self.shared.versions.get(index)
            return (version, self.shared.open(version)) if version else None

    def open_model(self) -> OpenModel:
        """Returns all the fragments as of the newest turn, or none if any is missing."""
        indices = () if self.shared.missing() else range(len(self.geometry.fragments))
        model = [opened for index in indices if (opened := self.open_fragment(index))]
        return model if len(model) == len(self.geometry.fragments) else []

    def describe_snapshot(self, kind: str, tokens: int) -> Snapshot:
        return Snapshot(self.number, self.head, kind, self.step, self.hash, tokens, self.by_member, self.data_place)  # type: ignore[arg-type]

    def write_snapshot(self, snapshot: Snapshot, model: OpenModel) -> None:
        """Any snapshot takes the place of the recent one, which only serves to build the newest weights again."""
        drafts = [self.ledger.new_draft() for _ in model]
        try:
            for (_, file), draft in zip(model, drafts, strict=True):
                with file, draft.open("wb") as copy:
                    shutil.copyfileobj(file, copy, 2**20)
            snapshot.blobs, snapshot.checksums = self.ledger.put(*drafts), [version.checksum for version, _ in model]
        finally:
            for draft in drafts:
                draft.unlink(missing_ok=True)
        with self.ledger.transaction():
            self.ledger.delete("snapshots", "stage = ? AND kind = 'recent' AND turn <= ?", self.number, snapshot.turn)
            self.ledger.write("snapshots", (self.number, snapshot.turn, snapshot.kind), snapshot, snapshot.blobs)
        self.read_snapshots()

    def read_snapshots(self) -> None:
        self.snapshots = self.ledger.read("snapshots", Snapshot, "stage = ?", self.number)

    @property
    def _turns_a_snapshot(self) -> int:
        """About as many as take the room of the weights."""
        turn_bytes = MOST_NODES_FORWARDED * self.geometry.message_bytes
        most = max(self.geometry.state_bytes, _LEAST_TURN_BYTES_KEPT) // turn_bytes
        return min(_MOST_TURNS_KEPT, most)

    def _newest_snapshot_turn(self) -> int | None:
        return max((x.turn for x in self.snapshots if x.turn >= self.oldest and x.kind != "replaced"), default=None)

    def needs_recent_snapshot(self) -> bool:
        newest = self._newest_snapshot_turn()
        return not self.shared.missing() and (newest is None or self.head - newest >= self._turns_a_snapshot)

    def forget_old_turns(self, needed_from: int, *, disk_is_full: bool = False) -> None:
        """Drops turns that a snapshot holds, but for the last few, which nodes that come back may replay."""
        versions = [version.turn for version in list(self.shared.versions.values())]
        kept = 1 if disk_is_full else self._turns_a_snapshot // 2
        first = min(needed_from, self._newest_snapshot_turn() or 0, self.head - max(kept, 1), *versions)
        with self.ledger.transaction():
            self.ledger.delete("turns", "stage = ? AND turn < ?", self.number, first)
            self.ledger.delete("hashes", "stage = ? AND turn < ?", self.number, first - _MOST_HASHES_KEPT)
        for turn in range(self.oldest, first):
            del self.turns[turn]
        self.ledger.sweep()

    def has_room_for_turns(self) -> bool:
        """No turn is deleted while a fragment is missing, so turns must leave room for the fragments to arrive."""
        missing = sum(map(self.geometry.fragment_bytes, self.shared.missing()))
        return not missing or shutil.disk_usage(self.ledger.folder).free > missing + 2 * self.geometry.fragment_bytes(0)
