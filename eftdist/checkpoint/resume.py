"""Agrees, over all ranks, on the newest checkpoint that each of them can load."""

import shutil
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from eftdist.checkpoint.format import PARTIAL, read_manifest, saved_steps, shard_file, step_folder, verify
from eftdist.checkpoint.run_folder import RunFolder
from eftdist.cluster.world import World
from eftdist.config.identity import Identity, check_unchanged
from eftdist.errors import BadInput
from eftdist.reporter import Reporter
from eftdist.storage import NewerFormat


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    progress: dict[str, Any]
    shards: list[int]  # the ranks whose files are on this disk


@dataclass(frozen=True)
class Wanted:
    """What a checkpoint must fit."""

    folder: RunFolder
    identity: Identity
    bound_to_ranks: str | None  # what, if anything, needs as many ranks as saved
    writes: bool  # this rank keeps the run's folder on its disk


def _inspect(wanted: Wanted, world: World, folder: Path) -> tuple[str | None, str | None]:
    """Why this rank must refuse to resume at all, and why it cannot use this one checkpoint."""
    try:
        manifest = read_manifest(folder)
    except BadInput as error:
        return (str(error), None) if isinstance(error, NewerFormat) else (None, str(error))
    ranks = manifest["ranks"]
    shards = [shard_file(rank) for rank in range(ranks)]
    try:
        check_unchanged(manifest["identity"], wanted.identity, wanted.folder.path)
    except BadInput as error:
        return str(error), None
    if ranks != world.size and (what := wanted.bound_to_ranks):
        return f"{what} resumes on the {ranks} ranks that saved, not on {world.size}. --fork-from takes any.", None
    missing = [name for name in shards if not (folder / name).exists()]
    if ranks != world.size and missing:
        return (
            f"going from {ranks} ranks to {world.size} needs every node's rank files: copy {missing[0]} to {folder}",
            None,
        )
    try:
        verify(folder, manifest, [shards[world.rank]] if ranks == world.size else shards)
        verify(folder, manifest, manifest["files"].keys() - set(shards) if wanted.writes else ())
    except BadInput as error:
        return None, str(error)
    return None, None


def _tidy(checkpoints: Path, step: int) -> None:
    """Clears the way for the steps after `step`. A checkpoint that failed its check is set aside, not deleted."""
    draft = step_folder(checkpoints, step, PARTIAL)
    if step and not draft.with_suffix("").exists():
        draft.rename(draft.with_suffix(""))
    for leftover in (*checkpoints.glob(f"step-*{PARTIAL}"), *checkpoints.glob("step-*.old")):
        shutil.rmtree(leftover)
    for later, folder in saved_steps(checkpoints).items():
        if later > step:
            names = (folder.with_suffix(f".damaged-{number}") for number in count(1))
            folder.rename(next(name for name in names if not name.exists()))


def find_checkpoint(wanted: Wanted, world: World, reporter: Reporter) -> Checkpoint | None:
    checkpoints = wanted.folder.checkpoints
    named = saved_steps(checkpoints)
    chosen, problems = 0, []
    for step in sorted({step for steps in world.gather(list(named)) for step in steps}, reverse=True):
        verdicts = world.gather(_inspect(wanted, world, named.get(step, step_folder(checkpoints, step, PARTIAL))))
        for refusal in (refusal for refusal, _ in verdicts if refusal):
            raise BadInput(refusal)
        found = [f"{problem} ({world.name(rank)})" for rank, (_, problem) in enumerate(verdicts) if problem]
        if not found:
            chosen = step
            break
        problems.append(found[0])
    if problems and not chosen:
        raise BadInput(f"no checkpoint of {wanted.folder.path} can be used: {problems[0]}")
    if not chosen and any(world.gather(wanted.folder.has_saved())):
        raise BadInput(
            f"the run in {wanted.folder.path} has saved before, but {checkpoints} holds no checkpoint. "
            "Put them back, or choose another --out to start again."
        )
    for problem in problems:
        reporter.warn(f"{problem}; falling back to step {chosen}")
    if wanted.writes:
        _tidy(checkpoints, chosen)
    world.gather(None)
    if not chosen:
        return None
    folder = step_folder(checkpoints, chosen)
    manifest = read_manifest(folder)
    shards = [rank for rank in range(manifest["ranks"]) if (folder / shard_file(rank)).exists()]
    return Checkpoint(folder, chosen, manifest["progress"], shards)
