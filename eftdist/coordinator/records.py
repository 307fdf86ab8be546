"""The values of the ledger's rows. They are part of its format, so a new field needs a default."""

from typing import Any, Literal

from msgspec import Struct

from eftdist.health import Loss
from eftdist.rounds.budget import BudgetState
from eftdist.rounds.messages import Decision, Seat
from eftdist.rounds.net import protocol as p
from eftdist.rounds.schedule import Schedule
from eftdist.rounds.screening import Size

Tokens = dict[str, float]  # in the model, by member


class Person(Struct):
    name: str
    secret: bytes
    role: Literal["owner", "member", "watcher"]
    is_revoked: bool = False
    is_anonymous: bool = False  # the model's card leaves the name out


class Base(Struct):
    """Where a stage's kept history begins."""

    turn: int = 0
    step: int = 0
    hash: str = ""
    schedule: Schedule | None = None  # None until a node has said where the run stands
    by_member: Tokens = {}
    roster: list[Seat] = []  # the nodes to wait for
    others: dict[int, str] = {}


class StageRecord(Struct):
    name: p.StageName
    run: p.Run
    terms: p.Terms
    base: Base
    files: str | None = None  # the blob of the model's config and tokenizer
    parent: int | None = None  # the stage whose weights it began with
    first_tokens: int = 0  # that those weights had been trained on
    notes: dict[str, Any] = {}  # the last losses, samples and count of tokens. They only inform
    budget: BudgetState | None = None
    data_places: list[p.DataPlace] = []  # the latest few that nodes have reported, by rising step
    start_loss: Loss | None = None  # where it began, if its parent had the same data
    last_step: int | None = None  # once a later stage has begun
    stopped_because: str | None = None  # the stage has failed, and the coordinator will not try again
    buffers: list[p.Buffers] = []  # of the nodes that have sent theirs for the latest step

    @property
    def blobs(self) -> list[str]:
        files: list[p.SharedFile | p.Buffers] = [*self.run.shared_files, *self.buffers]
        return [*filter(None, [self.files]), *(file.hash for file in files)]


class Part(Struct):
    """A one-bit message that goes down to the nodes."""

    name: str  # under which it was forwarded while it arrived
    blob: str


class Turn(Struct):
    decision: Decision
    parts: list[Part]
    checksum: int | None  # of its fragment's shared weights before it
    step: int  # the last whose work is in the shared weights after it
    by_member: Tokens  # after it
    sizes: list[Size] = []  # what screening remembers of its fragment


class Snapshot(Struct):
    """All the shared weights, with every turn before `turn` applied."""

    stage: int
    turn: int
    kind: Literal["start", "recent", "periodic", "before the decay", "end", "replaced"]
    step: int
    hash: str
    tokens: int
    by_member: Tokens
    data_place: bytes | None = None
    blobs: list[str] = []  # by fragment
    checksums: list[int] = []
