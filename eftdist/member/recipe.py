"""What the nodes of `eftdist pretrain` tell each other of a stage. The coordinator keeps it as bytes, unopened."""

from typing import Any

import msgspec

from eftdist.errors import BadInput
from eftdist.rounds.net import protocol as p
from eftdist.run.config.identity import Identity

# Decisions carry the first two, and precision is each node's own choice.
_MAY_DIFFER = ("sync_every", "outer_lr", "precision")


class CorpusFile(msgspec.Struct):
    name: str
    role: str  # train or validation
    content: str  # a fingerprint


class StageRecipe(msgspec.Struct):
    settings: dict[str, Any]  # as in config.yaml, with no path of any machine
    identity: Identity
    origin: dict[str, Any] | None  # of a branch: its parent's identity, weights and position in the data
    corpus: list[CorpusFile]
    position: dict[str, Any] | None = None  # in the data at the stage's start, if its author had the data
    most_rows: list[int | None] = []  # that each source can give, where a prepared folder holds only part of it

    @classmethod
    def of(cls, run: p.Run) -> "StageRecipe":
        try:
            return msgspec.msgpack.decode(run.recipe, type=cls)
        except msgspec.DecodeError as error:
            raise BadInput(
                "This project was not started by `eftdist pretrain`, so `join` and `change` have no settings to work "
                "with. Take part with the training script that its owner uses."
            ) from error


def must_match(identity: Identity) -> dict[str, Any]:
    """Returns what all nodes must agree on. A file or a corpus counts by its fingerprint."""
    entries = {name: entry for name, entry in identity.items() if name not in _MAY_DIFFER}
    return {name: x.get("content", x) if isinstance(x, dict) else x for name, x in entries.items()}
