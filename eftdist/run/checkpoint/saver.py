"""Saves checkpoints. One gets its final name only when it is complete on every rank.

Training waits while the files are written, straight from the live tensors, so a save needs no copy of the state.
Flushing them to the disk, hashing them and agreeing with the other ranks happen in the background.
"""

import contextlib
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eftdist.errors import gist
from eftdist.launcher.world import World
from eftdist.run.checkpoint.format import PARTIAL, saved_steps, shard_file, step_folder, write_manifest
from eftdist.run.checkpoint.run_folder import RunFolder, stored_form
from eftdist.run.config.identity import Identity
from eftdist.run.config.schedule import LrSchedule
from eftdist.run.config.settings import Settings
from eftdist.storage import file_digest, sync
from eftdist.tensor_files import Tensors, save_tensors

WriteModel = Callable[[Path, Any], list[str]]  # writes these weights into a folder, and returns the files' names


@dataclass(frozen=True)
class SavedStep:
    """What a checkpoint's manifest says of the run."""

    step: int
    progress: dict[str, Any]
    notes: dict[str, Any]


def _seal(folder: Path, names: list[str]) -> dict[str, str]:
    for name in names:
        sync(folder / name)
    return {name: file_digest(folder / name) for name in names}


def discard(folder: Path) -> None:
    """Renames the folder first, so that a crash half-way leaves nothing that looks like a checkpoint."""
    shutil.rmtree(folder.rename(folder.with_suffix(".old")))


class Saver:
    def __init__(
        self, settings: Settings, schedule: LrSchedule, identity: Identity, world: World, write_model: WriteModel | None
    ) -> None:
        """Only the rank that manages the run's folder on its disk is given `write_model`."""
        self.settings, self._identity, self._rank, self._write_model = settings, identity, world.rank, write_model
        self._folder, self._schedule = RunFolder(Path(settings.out)), schedule
        self._nodes = [world.node_of(rank) for rank in range(world.size)]
        self._gather = world.store_gather("save").gather
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[str | None] | None = None
        self._began = 0.0  # when the last save began
        self._trouble: str | None = None  # why this rank could not write its files
        self.timing: dict[str, float] = {}  # the last periodic save's seconds: holding training up, and in all
        self.saved_step = 0  # of the last checkpoint that this process completed
        self.last_good_step: int | None = None  # set while the validation loss is far worse than it was then

    def _draft(self, step: int) -> Path:
        return step_folder(self._folder.checkpoints, step, PARTIAL)

    def write_shard(self, step: int, export: Callable[[Path], Tensors]) -> None:
        """Begins a save with this rank's state, which `export` returns. Call `finish` before, and `start` after."""
        draft, self._began, self._trouble = self._draft(step), time.perf_counter(), None
        try:
            shard = export(draft)
            draft.mkdir(parents=True, exist_ok=True)
            save_tensors(shard, draft / shard_file(self._rank))
        except OSError as error:
            self._trouble = gist(error)

    def start(self, saved: SavedStep, weights: Tensors, *, timed: bool) -> None:
        """Writes the weights, and leaves the rest of the save to the background."""
        model_files = []
        try:
            if self._write_model and not self._trouble:
                model_files = self._write_model(self._draft(saved.step), weights)
        except OSError as error:
            self._trouble = gist(error)
        timing = self.timing if timed else {}
        timing["held"] = time.perf_counter() - self._began
        self._pending = self._thread.submit(self._commit, saved, model_files, timing)

    def busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def finish(self) -> str | None:
        """Waits for the save in progress, if any. If it failed, returns the reason, which all ranks share."""
        pending, self._pending = self._pending, None
        return pending.result() if pending else None

    def _commit(self, saved: SavedStep, model_files: list[str], timing: dict[str, float]) -> str | None:
        draft, own, shared, trouble = self._draft(saved.step), {}, {}, self._trouble
        try:
            if not trouble:
                own = _seal(draft, [shard_file(self._rank)])
            if self._write_model and not trouble:
                shared = _seal(draft, [*model_files, *(str(path.relative_to(draft)) for path in draft.glob("*/*"))])
        except OSError as error:
            trouble = gist(error)
        reports = self._gather({"files": own, "trouble": trouble})
        trouble = next((report["trouble"] for report in reports if report["trouble"]), None)
        try:
            if self._write_model and not trouble:
                files = shared | {name: sha for report in reports for name, sha in report["files"].items()}
                about = {"step": saved.step, "ranks": len(reports), "progress": saved.progress, "files": files}
                about |= {"nodes": self._nodes, **saved.notes}
                write_manifest(draft, about | {"identity": self._identity, "settings": stored_form(self.settings)})
        except OSError as error:
            trouble = gist(error)
        # Only now may any node give it its name. So where one has, the others hold it whole, if still as a draft.
        trouble = next(filter(None, self._gather(trouble)), None)
        if self._write_model and trouble:
            shutil.rmtree(draft, ignore_errors=True)
        elif self._write_model:
            if draft.with_suffix("").exists():  # a node saves a step while it waits, and may then save it again
                discard(draft.with_suffix(""))
            draft.rename(draft.with_suffix(""))
            sync(draft.parent)
            with contextlib.suppress(OSError):  # the next save tries again
                self._prune()
        self.saved_step = self.saved_step if trouble else saved.step
        timing["writing"] = time.perf_counter() - self._began
        return trouble and f"the checkpoint of step {saved.step} was not saved: {trouble}. Earlier ones are kept."

    def _prune(self) -> None:
        saved, kept = saved_steps(self._folder.checkpoints), self._schedule.milestones
        if (good := self.last_good_step) is not None:
            kept.add(max((step for step in saved if step <= good), default=min(saved)))
        for step, folder in list(saved.items())[: -self.settings.keep]:
            if step not in kept:
                discard(folder)

    def write_result(self, weights: Tensors) -> None:
        """Writes the run's model/ folder, unless it exists."""
        if self._write_model and not self._folder.model.exists():
            draft = self._folder.model.with_suffix(PARTIAL)
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            for name in self._write_model(draft, weights):
                sync(draft / name)
            draft.rename(self._folder.model)
