"""What a node's folder has beside a run's: which stage of which project it holds, and the stages before that."""

import math
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import msgspec

from eftdist.errors import BadInput, gist
from eftdist.rounds.net.protocol import Mending, StageName
from eftdist.run.checkpoint.format import newest_manifest, saved_steps
from eftdist.run.checkpoint.run_folder import RunFolder
from eftdist.run.config.identity import Identity, differences
from eftdist.run.folder_state import FolderReader
from eftdist.storage import sync, write_bytes

STAND_IN = "from-the-run"
SHARED_DATA = "shared-data"
_PLACE = "project.json"
_OF_A_STAGE = ("checkpoints", "model", "metrics.jsonl", "summary.json", "files.json", "scores.json", STAND_IN)


class Place(msgspec.Struct):
    stage: StageName
    node: int | None = None
    first_step: int = 0
    went_back_from: int | None = None
    mending: Mending | None = None


@dataclass(frozen=True)
class NodeFolder(RunFolder):
    def place(self) -> Place | None:
        """Returns None for a folder that has never taken part in a run."""
        if not (self.path / _PLACE).exists():
            return Place(StageName.unnamed()) if saved_steps(self.checkpoints) else None
        try:
            return msgspec.json.decode((self.path / _PLACE).read_bytes(), type=Place)
        except msgspec.DecodeError as error:
            raise BadInput(f"{self.path / _PLACE} is damaged: {gist(error)}. Join with another --out.") from error

    def check_holds_a_node(self, kept: Identity) -> None:
        """A folder from before projects had names is known only by its checkpoints. Refuses one whose run was no
        node's, or has other values than the project's for the settings that every stage keeps."""
        if (self.path / _PLACE).exists():
            return
        manifest = newest_manifest(self.checkpoints)
        if "membership" not in manifest or differences(manifest["identity"], kept):
            raise BadInput(f"{self.path} holds a run that is no part of this project. Choose another --out.")

    def write_place(self, place: Place) -> None:
        write_bytes(self.path / _PLACE, msgspec.json.encode(place))
        sync(self.path)

    def of_stage(self, stage: StageName) -> RunFolder:
        """Returns where an earlier stage is kept."""
        return RunFolder(self.path / "stages" / f"{stage.number}-{stage.id[:8]}")

    def put_away(self, stage: StageName) -> None:
        """Moves a stage's files into a folder of their own. If that is cut short, it can be done again."""
        (kept := self.of_stage(stage)).path.mkdir(parents=True, exist_ok=True)
        if not kept.config.exists():  # which moves last. After that, what is here belongs to the next stage
            for name in (name for name in (*_OF_A_STAGE, self.config.name) if (self.path / name).exists()):
                (self.path / name).rename(kept.path / name)

    def _earlier_stages(self) -> list[RunFolder]:
        """Returns the stages that have been put away, the newest first."""
        paths = [path for path in self.path.glob("stages/[0-9]*-*") if path.name.partition("-")[0].isdecimal()]
        return [RunFolder(x) for x in sorted(paths, key=lambda path: -int(path.name.partition("-")[0]))]

    def prune_stages(self, fetchable: Collection[int]) -> None:
        """Deletes a stage's checkpoints only once this folder holds sound ones of a later stage that has been put away
        too. A stage's model goes with them, if its number is among those whose end the coordinator keeps."""
        has_sound_later = False
        for stage in self._earlier_stages():
            if has_sound_later:
                shutil.rmtree(stage.checkpoints, ignore_errors=True)
                if int(stage.path.name.partition("-")[0]) in fetchable:
                    shutil.rmtree(stage.model, ignore_errors=True)
            elif saved_steps(stage.checkpoints):
                reader = FolderReader(stage)
                reader.refresh()
                has_sound_later = bool(reader.losses) and reader.is_sound()

    def checkpoint_for_optimizer(self) -> Path | None:
        """Finds an earlier stage's checkpoint whose optimizer state suits this stage. After going back, the state of
        a later step would bring the trouble along."""
        place = self.place()
        last_step = place.first_step if place and place.went_back_from is not None else math.inf
        for stage in self._earlier_stages():
            suitable = [path for step, path in saved_steps(stage.checkpoints).items() if step <= last_step]
            if suitable:
                return suitable[-1]
        return None
