"""Writes checkpoints beside training. One gets its name only when it is whole on every rank."""

import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eftdist.checkpoint.format import MODEL_FILES, PARTIAL, saved_steps, shard_file, step_folder, write_manifest
from eftdist.cluster.world import Team
from eftdist.engines.sharded import Engine
from eftdist.errors import gist
from eftdist.models.weights import save_tensors, write_model
from eftdist.storage import file_digest, sync
from eftdist.train.job import Job


def _seal(folder: Path, names: list[str]) -> dict[str, str]:
    for name in names:
        sync(folder / name)
    return {name: file_digest(folder / name) for name in names}


def discard(folder: Path) -> None:
    """Renamed first, so that a crash half-way leaves nothing that looks like a checkpoint."""
    shutil.rmtree(folder.rename(folder.with_suffix(".old")))


class Saver:
    def __init__(self, job: Job, team: Team, engine: Engine, writes: bool) -> None:
        """`writes`: this rank keeps the run's folder on its disk."""
        self._job, self._rank, self._engine, self._writes = job, team.rank, engine, writes
        self._meeting = team.meeting("save")
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[str | None] | None = None
        self._copies: dict[str, Tensor] = {}
        self.timing: dict[str, float] = {}  # of the last save in the background: seconds held, and writing

    def _snapshot(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Into host buffers that are made once."""
        for name, tensor in tensors.items():
            if name not in self._copies:
                self._copies[name] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
            self._copies[name].copy_(tensor.detach())
        return {name: self._copies[name] for name in tensors}

    def start(self, step: int, progress: dict[str, Any], *, training_goes_on: bool) -> None:
        """Call `finish` before the next one."""
        began = time.perf_counter()
        draft = step_folder(self._job.folder.checkpoints, step, PARTIAL)
        shard, weights = self._engine.save(draft), self._engine.weights()
        weights = weights if self._writes else {}
        if training_goes_on:
            shard, weights = self._snapshot(shard), self._snapshot(weights)
        timing = self.timing if training_goes_on else {}
        timing["held"] = time.perf_counter() - began
        self._pending = self._thread.submit(self._write, step, draft, shard, weights, progress, timing)

    def busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def finish(self) -> str | None:
        """Waits for the save under way, if any. Gives the reason, the same on every rank, if it failed."""
        pending, self._pending = self._pending, None
        return pending.result() if pending else None

    def _write(
        self,
        step: int,
        draft: Path,
        shard: dict[str, Tensor],
        weights: dict[str, Tensor],
        progress: dict[str, Any],
        timing: dict[str, float],
    ) -> str | None:
        job, began = self._job, time.perf_counter()
        own, shared, trouble = {}, {}, None
        try:
            draft.mkdir(parents=True, exist_ok=True)
            save_tensors(shard, draft / shard_file(self._rank))
            own = _seal(draft, [shard_file(self._rank)])
            if self._writes:
                write_model(draft, weights, job.llama, job.store.folder)
                engines_own = [str(path.relative_to(draft)) for path in draft.glob("*/*")]
                shared = _seal(draft, [*MODEL_FILES, *engines_own])
        except OSError as error:
            trouble = gist(error)
        reports = self._meeting.gather({"files": own, "trouble": trouble})
        trouble = next((report["trouble"] for report in reports if report["trouble"]), None)
        try:
            if self._writes and not trouble:
                files = shared | {name: sha for report in reports for name, sha in report["files"].items()}
                manifest = {"step": step, "ranks": len(reports), "identity": job.identity, "progress": progress}
                write_manifest(draft, manifest | {"files": files})
        except OSError as error:
            trouble = gist(error)
        # Only now may any node give it its name. So where one has, the others hold it whole, if still as a draft.
        trouble = next(filter(None, self._meeting.gather(trouble)), None)
        if self._writes and trouble:
            shutil.rmtree(draft, ignore_errors=True)
        elif self._writes:
            draft.rename(draft.with_suffix(""))
            sync(draft.parent)
            self._prune()
        timing["writing"] = time.perf_counter() - began
        return trouble and f"the checkpoint of step {step} was not saved: {trouble}. Earlier ones are kept."

    def _prune(self) -> None:
        settings = self._job.settings
        for step, folder in list(saved_steps(self._job.folder.checkpoints).items())[: -settings.keep]:
            if step not in settings.eval_at:
                discard(folder)
