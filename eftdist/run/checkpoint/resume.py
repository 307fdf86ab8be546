"""Agrees, over all ranks, on the newest checkpoint that they can load between them, and brings its files together."""

import shutil
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from eftdist.errors import BadInput
from eftdist.launcher.world import World
from eftdist.reporter import Reporter
from eftdist.run.checkpoint.fetch import Copy, fetch
from eftdist.run.checkpoint.format import (
    MANIFEST,
    PARTIAL,
    newest_manifest,
    read_manifest,
    saved_steps,
    shard_file,
    step_folder,
    verify,
    verify_own,
    write_manifest,
)
from eftdist.run.checkpoint.run_folder import RunFolder
from eftdist.run.config.identity import Identity, check_unchanged
from eftdist.storage import NewerFormat

OUTER_PREFIX = "rounds."  # of the tensors that the outer loop adds to a rank's file


def split_outer_state(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Splits a rank's file into the optimizer's tensors and the outer loop's."""
    inner = {name: x for name, x in tensors.items() if not name.startswith(OUTER_PREFIX)}
    return inner, {name.removeprefix(OUTER_PREFIX): x for name, x in tensors.items() if name not in inner}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    progress: dict[str, Any]
    shards: list[int]  # the ranks whose files are sound, and on this disk
    has_gaps: bool = False  # some ranks' state is gone for good
    converts: bool = False  # it was saved under another exchange
    ranks: int = 1  # that saved it

    def rank_files(self) -> list[dict[str, Tensor]]:
        return [load_file(self.folder / shard_file(rank)) for rank in self.shards]

    def of_one_node(self, preferred: int = 0) -> "Checkpoint":
        """Under `local` each node has an optimizer of its own. Returns this checkpoint with the files of one node only:
        the preferred one's if they are all here, and otherwise another's."""
        by_node: dict[int, list[int]] = {}
        expected: dict[int, int] = {}
        for rank, tensors in zip(self.shards, self.rank_files(), strict=True):
            inner, outer = split_outer_state(tensors)
            if not outer:
                return self
            node = int(outer["node"])
            by_node.setdefault(node, []).append(rank)
            expected[node] = int(inner["layout"][1]) if "layout" in inner else self.ranks
        whole = {node: ranks for node, ranks in by_node.items() if len(ranks) == expected[node]}
        if by_node and not whole:
            raise ValueError("the checkpoint lacks some rank's file of every node")
        return replace(self, shards=whole.get(preferred) or next(iter(whole.values()), []))


@dataclass(frozen=True)
class Wanted:
    """Describes the run that is resuming, which a checkpoint must fit."""

    folder: RunFolder
    identity: Identity
    keeper: int  # the rank that keeps the run's folder on this rank's disk
    bound_to_ranks: str | None = None  # what, if anything, needs as many ranks as saved
    node_suffices: bool = False  # any one node's ranks' files are enough
    accepts_gaps: bool = False
    can_catch_up: bool = False  # a coordinator has the run's weights, so this node can do without a checkpoint


@dataclass
class _Disk:
    """Holds what the ranks that share one disk found when they checked a checkpoint."""

    ranks: list[int]
    manifest: dict[str, Any]  # empty where it has none
    faults: dict[str, str]  # by file: why it cannot be used

    def has(self, name: str, sha: str) -> bool:
        return name not in self.faults and self.manifest["files"].get(name) == sha


def _folder(checkpoints: Path, step: int) -> Path:
    named = step_folder(checkpoints, step)
    return named if named.exists() else step_folder(checkpoints, step, PARTIAL)


def _survey(wanted: Wanted, world: World, step: int) -> tuple[dict[int, _Disk], str | None]:
    """Verifies a checkpoint on every disk, whose ranks share that work. Returns each disk's findings by the rank that
    manages it, and the reason if some disk has no manifest."""
    folder, manifest, fault, newer = _folder(wanted.folder.checkpoints, step), None, None, False
    try:
        manifest = read_manifest(folder)
    except BadInput as error:
        fault, newer = str(error), isinstance(error, NewerFormat)
    reports = world.gather([wanted.keeper, manifest if world.rank == wanted.keeper else None, fault, newer])
    for _, _, refusal, _ in (report for report in reports if report[3]):
        raise BadInput(refusal)
    # DeepSpeed's files, in a folder of their own, are listed only on the disk that has them.
    known = (report[1] for report in reports if report[1] and not any("/" in name for name in report[1]["files"]))
    borrowed: dict[str, Any] = next(known, {})
    disks: dict[int, _Disk] = {}
    for rank, (keeper, *_) in enumerate(reports):
        disks.setdefault(keeper, _Disk([], reports[keeper][1] or borrowed, {})).ranks.append(rank)
    if lacking := [keeper for keeper, disk in disks.items() if not disk.manifest]:
        return disks, f"{reports[lacking[0]][2]} ({world.name(lacking[0])})"
    own, faults = disks[wanted.keeper], {}
    for name in sorted(own.manifest["files"])[own.ranks.index(world.rank) :: len(own.ranks)]:
        try:
            verify(folder, own.manifest, [name])
        except BadInput as error:
            faults[name] = str(error)
    for (keeper, *_), found in zip(reports, world.gather(faults), strict=True):
        disks[keeper].faults |= found
    return disks, None


def _spared(wanted: Wanted, manifest: dict[str, Any], nodes: list[int], gone: set[str]) -> set[str]:
    """Returns the lost files that the run can do without, because another node's are all there. With the same ranks as
    before it returns none, since an earlier checkpoint repeats the run exactly."""
    if not wanted.node_suffices or (manifest["nodes"] == nodes and not wanted.accepts_gaps):
        return set()
    owners = manifest["nodes"] if len(set(manifest["nodes"])) > 1 else range(manifest["ranks"])
    broken = {owner for rank, owner in enumerate(owners) if shard_file(rank) in gone}
    return gone if broken != set(owners) else set()


def _copies(wanted: Wanted, world: World, disks: dict[int, _Disk]) -> tuple[list[Copy], dict[str, str]]:
    """Returns the files that disks must send each other, and those that no disk has, each with the reason."""
    manifest = next(iter(disks.values())).manifest
    check_unchanged(manifest["identity"], wanted.identity, wanted.folder.path)
    ranks, nodes = manifest["ranks"], [world.node_of(rank) for rank in range(world.size)]
    if ranks != world.size and (what := wanted.bound_to_ranks):
        raise BadInput(
            f"{what} resumes on the {ranks} ranks that saved, not on {world.size}. "
            "Set that number by --nproc and --nodes, or take the weights alone by --fork-from."
        )
    shards = [shard_file(rank) for rank in range(ranks)]
    savers = dict(zip(shards, manifest.get("nodes", ()), strict=False))
    gone = {name for name in shards if not any(disk.has(name, manifest["files"][name]) for disk in disks.values())}
    same_layout = ranks == world.size and manifest.get("nodes", nodes) == nodes and not gone
    copies, lost = [], dict[str, str]()
    for keeper, disk in disks.items():
        others = set(shards) - {shard_file(rank) for rank in disk.ranks}
        for name in sorted(disk.faults.keys() - (others if same_layout else _spared(wanted, manifest, nodes, gone))):
            sha = disk.manifest["files"][name]
            if (source := next((other for other in disks if disks[other].has(name, sha)), None)) is not None:
                copies.append(Copy(name, sha, source, keeper))
            else:
                saver = f", and node {savers[name]} saved it" if name in savers else ""
                lost.setdefault(name, f"{disk.faults[name]} ({world.name(keeper)}){saver}")
    return copies, lost


def _tidy(checkpoints: Path, step: int) -> None:
    """Clears the way for the steps after `step`. Any later checkpoint has proved unusable, and is set aside."""
    draft = step_folder(checkpoints, step, PARTIAL)
    if step and draft.exists() and not draft.with_suffix("").exists():
        draft.rename(draft.with_suffix(""))
    for leftover in (*checkpoints.glob(f"step-*{PARTIAL}"), *checkpoints.glob("step-*.old")):
        shutil.rmtree(leftover)
    for later, folder in saved_steps(checkpoints).items():
        if later > step:
            names = (folder.with_suffix(f".damaged-{number}") for number in count(1))
            folder.rename(next(name for name in names if not name.exists()))


def open_checkpoint(folder: Path, unsound: frozenset[str] = frozenset(), gaps: bool = False) -> Checkpoint:
    manifest = read_manifest(folder)
    names = {rank: shard_file(rank) for rank in range(manifest["ranks"])}
    shards = [rank for rank, name in names.items() if name not in unsound and (folder / name).exists()]
    return Checkpoint(folder, manifest["step"], manifest["progress"], shards, gaps, ranks=manifest["ranks"])


def checkpoint_in_shared_folder(folder: RunFolder, node: int) -> Checkpoint | None:
    """In format 2, nodes that shared a disk wrote one checkpoint together. It lies in node 0's folder, which holds the
    other nodes' folders now."""
    checkpoints = RunFolder(folder.path.parent).checkpoints
    if folder.path.name != f"node-{node}" or node not in (manifest := newest_manifest(checkpoints)).get("nodes", ()):
        return None
    verify_own(step_folder(checkpoints, manifest["step"]), manifest)
    return open_checkpoint(step_folder(checkpoints, manifest["step"]))


def _assemble(
    wanted: Wanted, world: World, step: int, disks: dict[int, _Disk], gaps: bool, reporter: Reporter
) -> Checkpoint:
    copies, _ = _copies(wanted, world, disks)
    checkpoints, own = wanted.folder.checkpoints, disks[wanted.keeper]
    fetch(copies, _folder(checkpoints, step), world, reporter)
    if world.rank == wanted.keeper:
        try:
            read_manifest(_folder(checkpoints, step))
        except BadInput:
            write_manifest(_folder(checkpoints, step), own.manifest)
        _tidy(checkpoints, step)
    world.gather(None)
    fetched = {copy.name for copy in copies if copy.target == wanted.keeper}
    return open_checkpoint(step_folder(checkpoints, step), frozenset(own.faults.keys() - fetched), gaps)


def find_checkpoint(wanted: Wanted, world: World, reporter: Reporter) -> Checkpoint | None:
    """Returns the newest usable checkpoint, if any. Every rank must call it, once torch.distributed has started."""
    named = world.gather(list(saved_steps(wanted.folder.checkpoints)))
    steps = sorted({step for each in named for step in each}, reverse=True)
    problems, with_gaps = list[str](), None
    for step in steps:
        disks, problem = _survey(wanted, world, step)
        lost = {MANIFEST: problem} if problem else _copies(wanted, world, disks)[1]
        if not lost:
            for problem in problems:
                reporter.warn(f"{problem}; falling back to step {step}")
            return _assemble(wanted, world, step, disks, False, reporter)
        problems.append(next(iter(lost.values())))
        if not with_gaps and all(name.startswith("rank-") for name in lost):
            with_gaps = (step, disks, len(lost))
    if with_gaps and wanted.accepts_gaps:
        step, disks, missing = with_gaps
        reporter.warn(
            f"going on from step {step:,} without the state of {missing} of its ranks. Their part of the model "
            "restarts from the replica, with its momentum at zero: the loss may rise for some tens of steps, and the "
            "run will differ from one left alone."
        )
        return _assemble(wanted, world, step, disks, True, reporter)
    if wanted.can_catch_up:
        for problem in problems:
            reporter.warn(f"{problem}; this node will get the run's weights from the coordinator")
    elif problems:
        remedy = " Start the node that has it too, or go on without it by --reset-lost-shards." * bool(with_gaps)
        newest = f"In the newest, of step {steps[0]:,}: {problems[0]}."
        raise BadInput(f"no checkpoint of {wanted.folder.path} can be used. {newest}{remedy}")
    elif any(world.gather(wanted.folder.has_saved())):
        raise BadInput(
            f"the run in {wanted.folder.path} has saved before, but {wanted.folder.checkpoints} holds no checkpoint. "
            "Put the checkpoints back, or choose another --out to start again."
        )
    if world.rank == wanted.keeper:
        _tidy(wanted.folder.checkpoints, 0)
    world.gather(None)
    return None
