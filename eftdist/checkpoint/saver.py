"""Writes checkpoints beside training. One gets its name only when it is whole on every rank."""

import contextlib
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eftdist.checkpoint.format import PARTIAL, saved_steps, shard_file, step_folder, write_manifest
from eftdist.checkpoint.run_folder import RunFolder, stored_form
from eftdist.config.identity import Identity
from eftdist.config.settings import Settings
from eftdist.errors import gist
from eftdist.launcher.world import World
from eftdist.models.weights import save_tensors
from eftdist.storage import file_digest, sync

Tensors = dict[str, Tensor]
WriteModel = Callable[[Path, Tensors], list[str]]  # into a folder; gives the names of its files


@dataclass(frozen=True)
class Snapshot:
    step: int
    progress: dict[str, Any]
    shard: Tensors  # this rank's state
    weights: Tensors
    notes: dict[str, Any]  # for the manifest
    trouble: str | None = None  # of an engine that writes files itself


def _seal(folder: Path, names: list[str]) -> dict[str, str]:
    for name in names:
        sync(folder / name)
    return {name: file_digest(folder / name) for name in names}


def discard(folder: Path) -> None:
    """Renamed first, so that a crash half-way leaves nothing that looks like a checkpoint."""
    shutil.rmtree(folder.rename(folder.with_suffix(".old")))


class Saver:
    def __init__(self, settings: Settings, identity: Identity, world: World, write_model: WriteModel | None) -> None:
        """`write_model` is for the rank that keeps the run's folder on its disk."""
        self._settings, self._identity, self._rank, self._write_model = settings, identity, world.rank, write_model
        self._folder = RunFolder(Path(settings.out))
        self._nodes = [world.node_of(rank) for rank in range(world.size)]
        self._gather = world.store_gather("save").gather
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[str | None] | None = None
        self._copies: Tensors = {}
        self.timing: dict[str, float] = {}  # of the last save in the background: seconds held, and writing
        self.saved_step = 0  # of the last checkpoint that this process completed

    def draft(self, step: int) -> Path:
        return step_folder(self._folder.checkpoints, step, PARTIAL)

    def on_host(self, tensors: Tensors) -> Tensors:
        """Copies that training cannot change, in buffers that are made once. They are not pinned: torch rounds each
        pinned buffer up to a power of two, which nearly doubles a large run's host memory."""
        for name, tensor in tensors.items():
            if name not in self._copies or self._copies[name].shape != tensor.shape:
                self._copies[name] = torch.empty(tensor.shape, dtype=tensor.dtype)
            self._copies[name].copy_(tensor.detach())
        return {name: self._copies[name] for name in tensors}

    def start(self, snapshot: Snapshot, held: float | None) -> None:
        """Call `finish` before the next one. `held` is how long a loop that goes on has waited for its copies. With
        None the snapshot is the live tensors, and this returns only once they are written."""
        self._pending = self._thread.submit(self._write, snapshot, {} if held is None else self.timing)
        if held is None:
            wait([self._pending])
        else:
            self.timing["held"] = held

    def busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def finish(self) -> str | None:
        """Waits for the save under way, if any. Gives the reason, the same on every rank, if it failed."""
        pending, self._pending = self._pending, None
        return pending.result() if pending else None

    def _write(self, snapshot: Snapshot, timing: dict[str, float]) -> str | None:
        draft, began = self.draft(snapshot.step), time.perf_counter()
        own, shared, trouble = {}, {}, snapshot.trouble
        try:
            draft.mkdir(parents=True, exist_ok=True)
            save_tensors(snapshot.shard, draft / shard_file(self._rank))
            own = _seal(draft, [shard_file(self._rank)])
            if self._write_model:
                names = self._write_model(draft, snapshot.weights)
                shared = _seal(draft, [*names, *(str(path.relative_to(draft)) for path in draft.glob("*/*"))])
        except OSError as error:
            trouble = gist(error)
        reports = self._gather({"files": own, "trouble": trouble})
        trouble = next((report["trouble"] for report in reports if report["trouble"]), None)
        try:
            if self._write_model and not trouble:
                files = shared | {name: sha for report in reports for name, sha in report["files"].items()}
                about = {"step": snapshot.step, "ranks": len(reports), "progress": snapshot.progress, "files": files}
                about |= {"nodes": self._nodes, **snapshot.notes}
                write_manifest(draft, about | {"identity": self._identity, "settings": stored_form(self._settings)})
        except OSError as error:
            trouble = gist(error)
        # Only now may any node give it its name. So where one has, the others hold it whole, if still as a draft.
        trouble = next(filter(None, self._gather(trouble)), None)
        if self._write_model and trouble:
            shutil.rmtree(draft, ignore_errors=True)
        elif self._write_model:
            draft.rename(draft.with_suffix(""))
            sync(draft.parent)
            with contextlib.suppress(OSError):  # the next save tries again
                self._prune()
        self.saved_step = self.saved_step if trouble else snapshot.step
        timing["writing"] = time.perf_counter() - began
        return trouble and f"the checkpoint of step {snapshot.step} was not saved: {trouble}. Earlier ones are kept."

    def _prune(self) -> None:
        for step, folder in list(saved_steps(self._folder.checkpoints).items())[: -self._settings.keep]:
            if step not in self._settings.eval_at:
                discard(folder)

    def write_result(self, weights: Tensors) -> None:
        """model/, unless it is there."""
        if self._write_model and not self._folder.model.exists():
            draft = self._folder.model.with_suffix(PARTIAL)
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            for name in self._write_model(draft, weights):
                sync(draft / name)
            draft.rename(self._folder.model)
