"""From ranks that have met to a run that is ready for its next step."""

import os
import secrets
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import check_cuda_p2p_ib_support

import eftdist
from eftdist.checkpoint.resume import Checkpoint, find_checkpoint
from eftdist.checkpoint.saver import Saver
from eftdist.cluster.placement import check_batch_fits
from eftdist.cluster.world import Team
from eftdist.engines.plan import Plan
from eftdist.engines.sharded import Engine, ShardedEngine
from eftdist.engines.zero import ZeroEngine, import_deepspeed, zero_plugin
from eftdist.errors import BadInput
from eftdist.models.shapes import model_label
from eftdist.models.weights import build_model, load_weights
from eftdist.optim.fusion import can_compile
from eftdist.reporter import Reporter
from eftdist.train.batches import Batcher
from eftdist.train.job import Job, differences
from eftdist.train.recorder import Recorder
from eftdist.units import counted, show_bytes, show_count

# They don't change the mathematics, but they decide when the ranks talk.
_CADENCE = ("eval_at", "eval_every", "log_every", "save_every", "stop_at", "diagnostics", "resume")


@dataclass(frozen=True)
class Run:
    job: Job
    team: Team
    engine: Engine
    batcher: Batcher
    recorder: Recorder
    saver: Saver
    reporter: Reporter
    step: int  # the last one taken
    lock: IO[str] | None  # held by the rank that keeps the run's folder on its disk


def _compare_nodes(job: Job, team: Team) -> None:
    own = {"version": eftdist.__version__, "device": "GPU" if job.machine.gpus else "CPU", **job.identity}
    first, *others = team.gather(own | {name: getattr(job.settings, name) for name in _CADENCE})
    for rank, other in enumerate(others, 1):
        if found := differences(first, other):
            details = "; ".join(f"{name} is {theirs} there and {ours} on node 0" for name, ours, theirs in found)
            raise BadInput(f"{team.name(rank)} disagrees: {details}")


def _claim_folder(job: Job, team: Team) -> IO[str] | None:
    """Nodes may or may not share a disk. Of those that see each other's marks in the folder, the first keeps it."""
    folder, token = job.folder, team.gather(secrets.token_hex(8))[0]
    mark = folder.path / f".node-{token}-{team.rank:05}"
    if team.local_rank == 0:
        folder.path.mkdir(parents=True, exist_ok=True)
        mark.touch()
    team.gather(None)
    first = team.local_rank == 0 and min(folder.path.glob(f".node-{token}-*")) == mark
    team.gather(None)
    mark.unlink(missing_ok=True)
    lock, refusal = None, None
    try:
        if first:
            lock = folder.lock()
            folder.check_usable(job.settings.resume)  # again: another run may have come and gone meanwhile
    except BadInput as error:
        refusal = str(error)
    for refusal_of_any in filter(None, team.gather(refusal)):
        raise BadInput(refusal_of_any)
    return lock


def _plan(job: Job, team: Team) -> tuple[Plan, int]:
    """What must be the same on nodes that differ: whether to compile, and the micro-batch."""
    settings = job.settings
    plan = Plan(settings, job.machine, job.llama.vocab_size, team.size, team.local_ranks)
    wanted = plan.repays_compiling if settings.compile is None else settings.compile
    compiled = all(team.gather(wanted and can_compile(torch.device(plan.device_type))))
    plan = replace(plan, settings=replace(settings, compile=compiled))
    return plan, min(team.gather(plan.micro_batch()))


def _accelerator(plan: Plan, micro_batch: int, separate_disks: bool, tracker: str | None) -> Any:
    for name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
        del os.environ[name]  # our settings decide, not a config that `accelerate launch` has found
    if plan.machine.gpus and not check_cuda_p2p_ib_support():  # RTX 4000 cards
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
    on_cpu, options = not plan.machine.gpus, {"log_with": tracker, "project_dir": plan.settings.out}
    if plan.settings.engine != "deepspeed":
        return Accelerator(cpu=on_cpu, **options)
    import_deepspeed(torch.device(plan.device_type))
    if on_cpu:
        PartialState(cpu=True)  # Accelerator(cpu=True) would ignore the plugin
    return Accelerator(deepspeed_plugin=zero_plugin(plan, micro_batch, separate_disks), **options)


def _engine(job: Job, team: Team, plan: Plan, micro_batch: int, accelerator: Any, saved: Checkpoint | None) -> Engine:
    settings = job.settings
    dtype = torch.float32 if settings.precision == "fp32" else torch.bfloat16
    model = build_model(job.llama, dtype, accelerator.device, settings.seed)
    if source := saved.folder if saved else settings.fork_from:
        load_weights(model, Path(source))
    if settings.engine == "deepspeed":
        engine: Engine = ZeroEngine(model, plan, micro_batch, accelerator)
    else:
        engine = ShardedEngine(model, plan, micro_batch, team.ranks_per_node)
    try:
        if saved:
            engine.load(saved.folder, saved.shards)
    except ValueError as error:
        raise BadInput(f"cannot resume from {saved and saved.folder}: {error}") from error
    return engine


def _describe(job: Job, team: Team, plan: Plan, micro_batch: int, reporter: Reporter) -> None:
    s, rows = plan.settings, job.rows("train").count
    how = f"ZeRO-{s.zero_stage}" if s.zero_stage else s.exchange + (f" with lead {s.lead:g}" if s.lead else "")
    nodes = f" over {team.nodes} nodes" if team.nodes > 1 else ""
    reporter.note(
        f"{model_label(s.model)} ({show_count(plan.parameters)} parameters), {job.identity['opt']} at lr {s.lr:g}, "
        f"{how}, {s.precision}, on {counted(team.size, 'rank')}{nodes} ({job.machine.name})."
    )
    epochs = s.steps * s.batch_size / rows
    reuse = f"{epochs:.1f} epochs over {counted(rows, 'row')}" if epochs > 1 else "no row twice"
    reporter.note(
        f"{counted(s.steps, 'step')} of {s.batch_size} × {s.seq_len} tokens ({reuse}), "
        f"{counted(micro_batch, 'row')} a pass, {'compiled' if s.compile else 'not compiled'}."
    )
    if job.settings.compile and not s.compile:
        reporter.warn("--compile needs a C++ compiler and Python's headers (and Triton, on a GPU) on every node")
    # One more is written before the oldest goes.
    kept = s.keep + 1 + sum(mark < s.steps for mark in s.eval_at) - len(list(job.folder.checkpoints.glob("step-*")))
    need = plan.checkpoint_bytes(micro_batch) * max(kept, 1) + plan.parameters * plan.weight_bytes
    if team.local_rank == 0 and (free := shutil.disk_usage(job.folder.path).free) < need:
        reporter.warn(
            f"the disk of {job.folder.path} has {show_bytes(free)} free, and this run's checkpoints may need "
            f"{show_bytes(need)}. Make room, or lower --keep."
        )


def start_run(job: Job, team: Team, reporter: Reporter) -> Run:
    _compare_nodes(job, team)
    check_batch_fits(job.settings.batch_size, team.size)
    lock = _claim_folder(job, team)
    writes = lock is not None
    saved = find_checkpoint(job, team, writes, reporter)
    plan, micro_batch = _plan(job, team)
    _describe(job, team, plan, micro_batch, reporter)
    if saved:
        reporter.note(f"Resuming after step {saved.step:,}.")
    team.connect(job.machine.gpus)
    separate_disks = sum(team.gather(writes)) == team.nodes
    accelerator = _accelerator(plan, micro_batch, separate_disks, job.settings.tracker)
    engine = _engine(job, team, plan, micro_batch, accelerator, saved)
    if writes:
        job.folder.write_settings(job.settings)
    step, progress = (saved.step, saved.progress) if saved else (0, {})
    recorder = Recorder(job, team, plan, micro_batch, accelerator, reporter, writes, step, progress)
    batcher = Batcher(team.rank, team.size, micro_batch, pin=job.machine.gpus > 0, lockstep=engine.lockstep)
    return Run(job, team, engine, batcher, recorder, Saver(job, team, engine, writes), reporter, step, lock)
