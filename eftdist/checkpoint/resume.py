"""Agrees, over all ranks, on the newest checkpoint that each of them can load."""

import shutil
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from eftdist.checkpoint.format import PARTIAL, read_manifest, saved_steps, shard_file, step_folder, verify
from eftdist.cluster.world import Team
from eftdist.errors import BadInput
from eftdist.reporter import Reporter
from eftdist.storage import NewerFormat
from eftdist.train.job import Job, check_unchanged


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    progress: dict[str, Any]
    shards: list[int]  # the ranks whose files are on this disk


def _inspect(job: Job, team: Team, writes: bool, folder: Path) -> tuple[str | None, str | None]:
    """Why this rank must refuse to resume at all, and why it cannot use this one checkpoint."""
    try:
        manifest = read_manifest(folder)
    except BadInput as error:
        return (str(error), None) if isinstance(error, NewerFormat) else (None, str(error))
    ranks, s = manifest["ranks"], job.settings
    shards = [shard_file(rank) for rank in range(ranks)]
    try:
        check_unchanged(manifest["identity"], job.identity, job.folder.path)
    except BadInput as error:
        return str(error), None
    if ranks != team.size and (s.exchange == "vote" or s.engine == "deepspeed"):
        what = "--exchange vote" if s.exchange == "vote" else "DeepSpeed"
        return f"{what} resumes on the {ranks} ranks that saved, not on {team.size}. --fork-from takes any.", None
    missing = [name for name in shards if not (folder / name).exists()]
    if ranks != team.size and missing:
        return (
            f"going from {ranks} ranks to {team.size} needs every node's rank files: copy {missing[0]} to {folder}",
            None,
        )
    try:
        verify(folder, manifest, [shards[team.rank]] if ranks == team.size else shards)
        verify(folder, manifest, manifest["files"].keys() - set(shards) if writes else ())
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


def find_checkpoint(job: Job, team: Team, writes: bool, reporter: Reporter) -> Checkpoint | None:
    checkpoints = job.folder.checkpoints
    named = saved_steps(checkpoints)
    chosen, problems = 0, []
    for step in sorted({step for steps in team.gather(list(named)) for step in steps}, reverse=True):
        verdicts = team.gather(_inspect(job, team, writes, named.get(step, step_folder(checkpoints, step, PARTIAL))))
        for refusal in (refusal for refusal, _ in verdicts if refusal):
            raise BadInput(refusal)
        found = [f"{problem} ({team.name(rank)})" for rank, (_, problem) in enumerate(verdicts) if problem]
        if not found:
            chosen = step
            break
        problems.append(found[0])
    if problems and not chosen:
        raise BadInput(f"no checkpoint of {job.folder.path} can be used: {problems[0]}")
    for problem in problems:
        reporter.warn(f"{problem}; falling back to step {chosen}")
    if writes:
        _tidy(checkpoints, chosen)
    team.gather(None)
    if not chosen:
        return None
    folder = step_folder(checkpoints, chosen)
    manifest = read_manifest(folder)
    shards = [rank for rank in range(manifest["ranks"]) if (folder / shard_file(rank)).exists()]
    return Checkpoint(folder, chosen, manifest["progress"], shards)
