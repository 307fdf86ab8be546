"""Sets a run up, from the moment that its ranks have met until it is ready for its next step."""

import os
import secrets
import shutil
import time
from dataclasses import replace
from functools import partial
from typing import IO, Any

import torch
from accelerate.utils import check_cuda_p2p_ib_support

import eftdist
from eftdist.errors import BadInput
from eftdist.launcher.placement import check_batch_fits
from eftdist.launcher.rank import Rank
from eftdist.launcher.world import World
from eftdist.models.shapes import model_label
from eftdist.reporter import Reporter
from eftdist.rounds.budget import Moment
from eftdist.rounds.rounds import Rounds
from eftdist.run.assembly import Membership, Parts, assemble
from eftdist.run.batches import Batcher
from eftdist.run.branch import parent_checkpoint
from eftdist.run.checkpoint.format import newest_manifest, read_manifest
from eftdist.run.checkpoint.resume import Checkpoint, Wanted, checkpoint_in_shared_folder, find_checkpoint
from eftdist.run.checkpoint.saver import Saver
from eftdist.run.config.exchanges import EXCHANGES
from eftdist.run.config.identity import differences
from eftdist.run.config.schedule import LrSchedule, saved_budget
from eftdist.run.config.settings import AUTO, CADENCE, Measured, Settings, names_where
from eftdist.run.engines.kinds import engine_class
from eftdist.run.feed import Feed
from eftdist.run.job import Job
from eftdist.run.loop import Trainer
from eftdist.run.node_plan import Plan
from eftdist.run.peers import Peers
from eftdist.run.plan import estimates, fitting
from eftdist.run.recorder import Recorder
from eftdist.run.start import Start, position_of
from eftdist.run.waiting import StepOutcome
from eftdist.storage import lock_folder
from eftdist.units import counted, show_bytes, show_count, show_duration, show_epochs


def _compare_nodes(job: Job, world: World) -> None:
    own = {"version": eftdist.__version__, "device": "GPU" if job.machine.gpus else "CPU", **job.identity}
    own["use of --share auto"] = job.settings.share == AUTO
    if not job.settings.sync_every:
        own["link"] = job.settings.link
    first, *others = world.gather(own | {name: getattr(job.settings, name) for name in names_where(CADENCE)})
    for rank, other in enumerate(others, 1):
        if found := differences(first, other):
            details = "; ".join(f"{name} is {theirs} there and {ours} on node 0" for name, ours, theirs in found)
            raise BadInput(f"{world.name(rank)} disagrees: {details}")


def _claim_folder(job: Job, world: World, resume: bool) -> tuple[int, IO[str] | None]:
    """Nodes may or may not share a disk. Of those that see each other's marker files, the first manages the folder.
    Returns that rank and, on it, the folder's lock."""
    folder, token = job.folder, world.gather(secrets.token_hex(8))[0]
    mark = folder.path / f".node-{token}-{world.rank:05}"
    if world.local_rank == 0:
        folder.path.mkdir(parents=True, exist_ok=True)
        mark.touch()
    world.gather(None)
    keeper = int(min(folder.path.glob(f".node-{token}-*")).name.rpartition("-")[2])
    world.gather(None)
    mark.unlink(missing_ok=True)
    lock, refusal = None, None
    try:
        if keeper == world.rank:
            lock = lock_folder(folder.path)
            folder.check_usable(resume)  # again: another run may have come and gone meanwhile
    except BadInput as error:
        refusal = str(error)
    for refusal_of_any in filter(None, world.gather(refusal)):
        raise BadInput(refusal_of_any)
    return keeper, lock


def _plan(job: Job, world: World, is_member: bool) -> Plan:
    """Nodes that differ must still agree on their shares, on whether to compile, and on the micro-batch."""
    share = job.settings.share
    shares = tuple(world.gather(share / world.local_ranks if share and share != AUTO else 1.0))
    plan = Plan(job.settings, job.machine, job.model, world.nodes, world.size, world.local_ranks, shares=shares)
    if is_member:  # this node is a world of its own, and takes those that are expected to be like it
        plan = replace(plan, nodes=job.settings.nodes or 1, ranks=(job.settings.nodes or 1) * world.size, shares=None)
    compiled = all(world.gather(estimates.wants_compiling(plan)))
    return fitting.fitted_together(replace(plan, compiled=compiled), world)


def start_accelerator(plan: Plan, separate_disks: bool) -> Any:
    for name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
        del os.environ[name]  # our settings decide, not a config that `accelerate launch` has found
    if plan.machine.gpus and not check_cuda_p2p_ib_support():  # RTX 4000 cards
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
    s = plan.settings
    return engine_class(s).make_accelerator(plan, separate_disks, log_with=s.tracker, project_dir=s.out)


def _build_model(plan: Plan, accelerator: Any, start: Start, saved: Checkpoint | None) -> Any:
    s = plan.settings
    dtype = torch.float32 if s.precision == "fp32" else torch.bfloat16
    return plan.model.build(dtype, accelerator.device, s.seed, saved.folder if saved else start.weights)


def _checkpoint_to_load(job: Job, rank: Rank, keeper: int, is_member: bool) -> Checkpoint | None:
    """Returns the checkpoint to go on from: the run's own newest, or else its parent's."""
    s, world, reporter = job.settings, rank.world, rank.reporter
    bound_to_ranks, node_suffices = engine_class(s).bound_to_ranks(s), not EXCHANGES[s.exchange].synchronous
    wanted = Wanted(job.folder, job.identity, keeper, bound_to_ranks, node_suffices, s.reset_lost_shards, is_member)
    saved = find_checkpoint(wanted, world, reporter)
    if is_member and not saved:
        saved = checkpoint_in_shared_folder(job.folder, s.node_rank or 0)
    if saved:
        reporter.note(f"Resuming after step {saved.step:,}.")
    elif job.start.weights_are_remote and not is_member:
        raise BadInput(f"{s.out} has no weights yet. Get the weights from the project with `eftdist join`.")
    elif job.start.parent:
        saved = parent_checkpoint(job.start.parent, s, verifies=world.local_rank == 0)
        reporter.note(f"Branching from {saved.folder}, after step {saved.step:,}.")
    if saved and not is_member:
        _warn_of_layout(s, saved, world, reporter)
    return saved


def _reuse(epochs: float) -> str:
    if epochs < 0.995:
        return f"{show_epochs(epochs)} of an epoch, no row twice"
    return f"{epochs:.1f} epochs"


def _describe_exchange(s: Settings) -> str:
    outer = f" (outer lr {s.outer_lr:g}, β {s.outer_beta:g})" if s.outer_lr else ""
    if EXCHANGES[s.exchange].synchronous:
        return engine_class(s).describe(s)
    return f"local steps{outer}"


def _describe(job: Job, plan: Plan, reporter: Reporter) -> None:
    s, identity = plan.settings, job.identity
    factors = ", ".join(f"{role} {s.lr * factor:.2g}" for role, factor in (s.lr_factors or {}).items())
    rates = f"on the rest ({factors})" if factors and not s.rest_lr else f"at {s.rest_lr or s.lr:g} on the rest"
    rest = f" and {identity['rest_opt']} {rates}" if s.rest_opt else ""
    config = plan.model.config
    widths = f", widths {config.hidden_size:,} and {config.intermediate_size:,}" if plan.model.fast else ""
    nodes = f" over {plan.nodes} nodes" if plan.nodes > 1 else ""
    reporter.note(
        f"{model_label(s.model)} ({show_count(plan.model.parameters)} parameters{widths}), {identity['opt']} "
        f"at lr {s.lr:g}{rest}, {_describe_exchange(s)}, {s.precision}, on {counted(plan.ranks, 'rank')}{nodes} "
        f"({job.machine.name})."
    )
    position, epochs = job.corpus.position, job.corpus.epochs(s.steps)
    reuse = _reuse(max(epochs.values())) if len(epochs) == 1 else f"from {len(epochs)} sources"
    reporter.note(
        f"{'At most ' if s.budget else ''}{counted(s.steps, 'step')} of {s.batch_size} × {s.seq_len} tokens ({reuse}), "
        f"{counted(plan.micro_batch, 'row')} a pass, {estimates.compiling(plan)}."
    )
    if savings := fitting.describe_savings(plan):
        reporter.note(savings)
    for (name, passes), weight in zip(epochs.items(), position.weights, strict=True):
        if len(epochs) > 1:
            reporter.note(f"{name} gives {weight / sum(position.weights):.0%} of the rows ({_reuse(passes)}).")
        if passes > 1 and job.start.origin:
            step = job.corpus.first_repeating_step(name, s.steps)
            reporter.warn(f"{name} runs out: from step {step:,} on, its rows have been trained on before")
    if estimates.wants_compiling(plan) and not plan.compiled:
        reporter.warn("this run is not compiled, since another node lacks a compiler or has --no-compile")


def _schedule(job: Job, saved: Checkpoint | None) -> LrSchedule:
    """A run that resumes goes on with its checkpoint's schedule. A branch has one of its own."""
    if saved and saved.folder != job.start.parent:
        return LrSchedule(job.settings, saved_budget(read_manifest(saved.folder)))
    return LrSchedule(job.settings)


def _describe_budget(seconds_left: float, reporter: Reporter) -> None:
    if seconds_left <= 0:
        reporter.note("The budget's time is up, so the run only finishes its decay.")
        return
    end = time.strftime("%a %d %b at %H:%M", time.localtime(time.time() + seconds_left))
    reporter.note(f"The run ends in {show_duration(seconds_left)} at the latest, on {end}. Its steps follow its speed.")


def _warn_of_disk(job: Job, plan: Plan, reporter: Reporter) -> None:
    s = plan.settings
    # One more is written before the oldest goes.
    kept = s.keep + 1 + sum(mark < s.steps for mark in s.eval_at) - len(list(job.folder.checkpoints.glob("step-*")))
    need = estimates.checkpoint_bytes(plan) * max(kept, 1) + plan.model.parameters * plan.weight_bytes
    if (free := shutil.disk_usage(job.folder.path).free) < need:
        reporter.warn(
            f"the disk of {job.folder.path} has {show_bytes(free)} free, and this run's checkpoints may need "
            f"{show_bytes(need)}. Make room, or lower --keep."
        )


def _warn_of_layout(s: Settings, saved: Checkpoint, world: World, reporter: Reporter) -> None:
    if saved.ranks != world.size and not (EXCHANGES[s.exchange].exact or saved.converts):
        reporter.warn(
            f"step {saved.step:,} was saved by {counted(saved.ranks, 'rank')}, and this run has {world.size}. "
            f"Under {s.exchange} the result then differs from a run left alone; --nproc and --nodes set the number."
        )


def _as_last_attempt_left_it(job: Job) -> Job:
    """A restart is given the job that the launcher made, without what the run has measured or been told since."""
    manifest = newest_manifest(job.folder.checkpoints)
    sync_every, node = manifest.get("identity", {}).get("sync_every"), manifest.get("membership", {}).get("node")
    return job.with_measured(Measured(sync_every, node))


def start_trainer(job: Job, rank: Rank, membership: Membership | None = None) -> Trainer | None:
    """Returns None where the run has finished. `membership` is for a node that trains through a coordinator."""
    job = _as_last_attempt_left_it(job) if rank.restarted else job
    s, world, reporter = job.settings, rank.world, rank.reporter
    _compare_nodes(job, world)
    check_batch_fits(s.batch_size, world.size)
    keeper, lock = _claim_folder(job, world, s.resume or rank.restarted)
    writes = lock is not None
    world.connect(job.machine.gpus)
    if all(world.gather(job.folder.finished())) and not (membership and membership.refills):
        reporter.note(job.folder.finished_note())
        return None
    plan = _plan(job, world, bool(membership))
    _describe(job, plan, reporter)
    if writes:
        _warn_of_disk(job, plan, reporter)
    saved = _checkpoint_to_load(job, rank, keeper, bool(membership))
    accelerator = start_accelerator(plan, separate_disks=sum(world.gather(writes)) == world.nodes)
    model = _build_model(plan, accelerator, job.start, saved)
    lockstep, within_documents = engine_class(s).lockstep, bool(s.document_attention)
    batcher = Batcher(world.rank, world.size, plan.micro_batch, job.machine.gpus > 0, lockstep, within_documents)
    rows = job.corpus.typical_rows(min(s.batch_size, plan.micro_batch * world.size))
    schedule = _schedule(job, saved)
    parts = Parts(model, plan, world, accelerator, reporter, saved, batcher.batch(rows), schedule.state)
    peers: Peers
    if membership:
        engine, peers, new_weights = membership.join(job, rank, parts, bool(saved) or not job.start.weights_are_remote)
    else:
        (engine, peers), new_weights = assemble(parts), None
    if isinstance(peers, Rounds):
        measured = Measured(s.sync_every or peers.turns.schedule.sync_every, peers.turns.index if membership else None)
        job = job.with_measured(measured)
    s, plan = job.settings, replace(plan, settings=job.settings)
    step, progress = (saved.step, saved.progress) if saved else (0, {})
    feed = Feed(job.corpus, s.seq_len, job.model.vocabulary, world, reporter)
    is_own = saved and saved.folder.parent == job.folder.checkpoints
    feed.seek(step, position_of(read_manifest(saved.folder)) if saved and is_own else None)
    if writes:
        job.folder.write_settings(s)
    write_model = partial(job.model.write, side_files=job.side_files) if writes else None
    clock = None
    if schedule.state and not membership:
        clock, peers.ending = schedule.state.clock(), schedule.state.ending
        _describe_budget(clock.seconds_left(Moment.now()), reporter)
    elif peers.ending:
        _describe_budget(peers.ending.seconds_left or s.budget or 0, reporter)
    return Trainer(
        s,
        schedule,
        rank,
        engine,
        peers,
        batcher,
        feed,
        job.start,
        Recorder(job, plan, schedule, engine, peers, accelerator, reporter, writes, step, progress),
        Saver(s, schedule, job.identity, world, write_model),
        outcome=StepOutcome(new_weights=new_weights),
        step=step,
        lock=lock,
        saved_at=time.monotonic(),
        saved_step=step if is_own else 0,
        clock=clock,
        will_compile=plan.compiled,
    )
