"""Moves a coordinator's folder of release 0.3 into the ledger. Its own files go only once the ledger has all of it."""

import dataclasses
import shutil
from pathlib import Path

import msgspec

from eftdist.coordinator.format_4 import upgraded_record
from eftdist.coordinator.geometry import Geometry
from eftdist.coordinator.ledger import Ledger
from eftdist.coordinator.records import Base, Part, StageRecord, Turn
from eftdist.errors import BadInput, gist
from eftdist.parallel.codec import MESSAGE_BYTES
from eftdist.rounds.messages import Decision, turn_hash
from eftdist.rounds.net import protocol as p
from eftdist.storage import read_versioned


class _Record(msgspec.Struct):
    decision: Decision
    parts: list[str]
    checksum: int | None
    step: int


def _whole_records(turns: Path, least_bytes: int) -> list[_Record]:
    """Returns the newest unbroken run of whole records. They were never flushed, so the last few may be torn."""
    records: list[_Record] = []
    for path in sorted(turns.glob("*.decision"), reverse=True):
        try:
            record = msgspec.msgpack.decode(path.read_bytes(), type=_Record)
            parts = [(turns / name).read_bytes() for name in record.parts]
        except (msgspec.DecodeError, FileNotFoundError):
            continue
        is_whole = all(len(part) >= least_bytes and part.strip(b"\0") for part in parts)
        if is_whole and (not records or records[0].decision.turn == record.decision.turn + 1):
            records.insert(0, record)
    return records


def _copy_into(ledger: Ledger) -> None:
    folder = ledger.folder
    try:
        content = read_versioned(folder / "run.json", 1)
        name = msgspec.to_builtins(p.StageName.unnamed())
        stage = upgraded_record({key: content[key] for key in ("run", "terms", "notes")} | {"name": name, "base": {}})
    except (msgspec.ValidationError, KeyError) as error:
        raise BadInput(f"{folder / 'run.json'} is damaged: {gist(error)}. Nodes refill an empty folder.") from error
    run, notes = stage.run, stage.notes
    records = _whole_records(folder / "turns", Geometry(run).width * MESSAGE_BYTES)
    packed = (folder / "files").read_bytes() if (folder / "files").exists() else b""
    files, previous = ledger.put_bytes(packed) if packed.strip(b"\0") else None, p.UNNAMED
    tokens_a_step = notes.get("tokens_a_step") or run.batch_size * run.seq_len
    with ledger.transaction():
        for record in records:
            parts = [Part(name, ledger.put_bytes((folder / "turns" / name).read_bytes())) for name in record.parts]
            blobs, number = [part.blob for part in parts], record.decision.turn
            decision = dataclasses.replace(
                record.decision, hash=(previous := turn_hash(previous, record.decision, blobs))
            )
            turn = Turn(decision, parts, record.checksum, record.step, {"invite": tokens_a_step * record.step})
            ledger.write("turns", (1, number), turn, blobs)
            ledger.write("hashes", (1, number + 1), previous)
        stage.base = Base(records[0].decision.turn if records else 0, hash=p.UNNAMED)
        notes["count"] = [records[-1].step, tokens_a_step * records[-1].step] if records else None
        stage.files = files
        ledger.write("stages", (1,), stage, filter(None, [files]))


def migrate(ledger: Ledger) -> None:
    folder = ledger.folder
    if not (folder / "run.json").exists():
        return
    if not ledger.read("stages", StageRecord):
        _copy_into(ledger)
    weights = folder / "shared" / p.UNNAMED
    weights.mkdir(parents=True, exist_ok=True)
    for path in (*folder.glob("shared/fragment-*"), *folder.glob("residual-*")):
        path.rename(weights / path.name)
    shutil.rmtree(folder / "turns", ignore_errors=True)
    for name in ("files", "run.json"):
        (folder / name).unlink(missing_ok=True)
