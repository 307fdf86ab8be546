"""What a run goes on from. A resume, a branch, a fork, a stage and a join all become one `Start`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from eftdist.data.stream.position import DataPosition
from eftdist.data.upgrade import read_position
from eftdist.run import stand_in
from eftdist.run.checkpoint.format import newest_manifest, newest_with, read_manifest, saved_steps
from eftdist.run.checkpoint.run_folder import RunFolder
from eftdist.run.config.identity import Identity, by_content
from eftdist.run.config.settings import Settings


def position_of(manifest: dict[str, Any]) -> DataPosition:
    """Gives the position in the data of a checkpoint, or of a branch's `origin`."""
    return read_position(manifest.get("position"), manifest["identity"], manifest.get("step", 0))


def _origin_in(checkpoint: Path) -> dict[str, Any]:
    manifest = read_manifest(checkpoint)
    weights = by_content(str(checkpoint), f"{manifest['step']}:{manifest['files']['model.safetensors'][:16]}")
    return {"identity": manifest["identity"], "position": position_of(manifest).as_json(), "start": weights}


@dataclass(frozen=True)
class Start:
    """The ranks look for the run's own checkpoint together, since each node has only its own files. Where they find
    none, the run begins with `parent`, or else with `weights`, or else with weights that its seed draws."""

    checkpoints: Path  # the run's own folder of them
    own: dict[str, Any]  # the manifest of its newest checkpoint, or an empty one
    has_checkpoint: bool
    source: str | None  # a folder or a hub id with the config and tokenizer that the run begins with
    parent: Path | None  # a checkpoint that gives weights, the optimizer's state and the step
    weights: Path | None  # a trained model that gives weights alone
    weights_are_remote: bool  # only the coordinator has them, and `source` is a stand-in
    is_fine_tuning: bool  # the model descends from a trained one, whose context and side files it keeps
    origin: dict[str, Any] | None  # of a branch or a stage: its parent's identity, weights and position in the data
    stated: dict[str, Any]  # what the project has told a node that joins

    @classmethod
    def find(cls, settings: Settings) -> Self:
        checkpoints = RunFolder(Path(settings.out)).checkpoints
        own, source = newest_manifest(checkpoints), settings.branch_from or settings.fork_from
        record = stand_in.read_record(source)
        parent = weights = origin = None
        if settings.branch_from and not record:
            parent = Path(settings.branch_from)
        elif settings.fork_from and not record:
            weights = Path(settings.fork_from)

        if settings.branch_from and own.get("origin"):  # checkpoints copy it, so that the parent may be deleted
            origin = own["origin"]
        elif settings.branch_from and record:  # each node of a project has its own precision
            origin = record["origin"] | {"identity": record["origin"]["identity"] | {"precision": settings.precision}}
        elif parent:
            origin = _origin_in(parent)

        stated = record
        if not stated and Path(settings.tokenizer).parent == checkpoints.parent:  # a node that joined a first stage
            stated = stand_in.read_record(settings.tokenizer)
        return cls(
            checkpoints,
            own,
            has_checkpoint=bool(saved_steps(checkpoints)),
            source=source,
            parent=parent,
            weights=weights,
            weights_are_remote=bool(record or (stated and stated.get("went_back"))),
            is_fine_tuning=bool(settings.fork_from),
            origin=origin,
            stated=stated or {},
        )

    @property
    def reads_trained_model(self) -> bool:
        """Once a run has a checkpoint, or a parent's, it needs the trained model no more."""
        return self.is_fine_tuning and not self.origin and not self.has_checkpoint

    @property
    def position(self) -> DataPosition | None:
        """The position of the run's newest checkpoint or, for a node that has just joined, the project's."""
        if self.own:
            return position_of(self.own)
        if self.stated.get("position"):
            return DataPosition.from_json(self.stated["position"])
        return None

    @property
    def parent_position(self) -> DataPosition | None:
        return position_of(self.origin) if self.origin else None

    def known_weights(self) -> Identity:
        """Gives the identity's entry for the first weights, unless a trained model must be read to know them."""
        if self.origin:
            entry = self.origin["start"]
        elif self.reads_trained_model:
            entry = self.stated["start"] if self.weights_are_remote else None
        else:
            entry = self.own.get("identity", {}).get("start")
        return {"start": entry} if entry else {}

    def checkpoint_with(self, names: list[str]) -> Path | None:
        """Finds the newest checkpoint in which these files are intact. A branch that has none yet uses its parent's."""
        if self.origin and not self.has_checkpoint:
            return Path(str(self.source))
        return newest_with(self.checkpoints, names)
