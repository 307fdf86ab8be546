"""`eftdist pretrain`: checks everything, prepares the data, and then runs this node's ranks."""

import math
import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from eftdist import processes
from eftdist.errors import BadInput, Exit
from eftdist.launcher import hardware
from eftdist.launcher.addresses import resolve_address
from eftdist.launcher.lending import Lending, machine_when_idle
from eftdist.launcher.placement import Placement, check_batch_fits, find_placement, member_placement
from eftdist.launcher.rank import ExitStatus, Launch, Rank
from eftdist.launcher.rendezvous import reserve_port
from eftdist.launcher.supervisor import run_node
from eftdist.reporter import Reporter
from eftdist.run.checkpoint.run_folder import RunFolder
from eftdist.run.config.exchanges import EXCHANGES
from eftdist.run.config.overrides import Overrides, Values, merge
from eftdist.run.config.settings import MAX_TIMEOUT_DAYS
from eftdist.run.job import Job, configure, default_out, make_job, own_settings, planned_model
from eftdist.run.loop import train
from eftdist.run.plan import estimates, fitting
from eftdist.run.plan.budget import Measure, check_nodes_agree, with_budget
from eftdist.run.plan.plan import Plan
from eftdist.run.startup import start
from eftdist.run.trial import measure_speed

if TYPE_CHECKING:
    from eftdist.run.member.application import Application


def with_invite_defaults(given: Values) -> Values:
    # Friends' machines are off for days, and a node should still be waiting when they are back.
    defaults = {"exchange": "local", "min_nodes": 1, "resume": True, "join_timeout": MAX_TIMEOUT_DAYS * 86_400}
    return defaults | given if "invite" in given else given


def _plan(values: Values, machine: hardware.Machine, placement: Placement, reporter: Reporter) -> Plan:
    where: Values = {"nodes": placement.nodes, "node_rank": placement.node}
    where |= {"master_addr": placement.address, "master_port": placement.port}
    settings = configure(Overrides(values | where), machine, placement.ranks, reporter)
    check_batch_fits(settings.batch_size, placement.world or placement.local_ranks + placement.nodes - 1)
    plan = Plan(settings, machine, planned_model(settings), placement.nodes, placement.ranks, placement.local_ranks)
    return fitting.fitted(replace(plan, compiled=estimates.wants_compiling(plan)))


def plan_run(
    overrides: Overrides,
    machine: hardware.Machine,
    placement: Placement,
    reporter: Reporter,
    measure: Measure | None = None,
) -> Plan:
    """Resolves the settings and plans this node. Until the nodes have met, it takes the others to be the same."""
    values = {"out": default_out(overrides.values)} | overrides.values
    if not own_settings(values):
        check_nodes_agree(values, placement.nodes)
        values = with_budget(
            values, lambda x: [_plan(x, machine, placement, Reporter())] * placement.nodes, reporter, measure=measure
        )
    return _plan(values, machine, placement, reporter)


def interrupt(number: int) -> None:
    raise KeyboardInterrupt


def _work(job: Job, application: "Application | None", rank: Rank) -> Exit:
    trainer = start(replace(job, machine=rank.machine), rank, application)
    return train(trainer) if trainer else Exit.DONE


def _launch(
    job: Job, plan: Plan, placement: Placement, began: float, application: "Application | None" = None
) -> Launch:
    s = job.settings
    return Launch(
        partial(_work, job, application),
        placement,
        job.machine,
        s.join_timeout,
        s.rank_timeout,
        out_of_memory_hint=fitting.out_of_memory_hint(plan),
        deadline=began + (s.time_limit or math.inf),
        max_restarts=s.max_restarts,
        lending=Lending(s.hours, s.when_idle, job.machine.uuids),
    )


def _run_through_coordinator(
    given: Values, plan: Plan, placement: Placement, reporter: Reporter, began: float, refills: bool
) -> ExitStatus:
    """The node's ranks form a torch.distributed world of their own, on this machine alone."""
    from eftdist.run.member import hosting, shared_data  # late, since only these runs need the network's libraries
    from eftdist.run.member.application import Application

    invite = hosting.find_invite(given, placement)
    if inherited := hosting.settings_of_the_run(invite, given, plan.settings):
        values = merge(with_invite_defaults(given), inherited) | {"out": plan.settings.out}
        plan = plan_run(Overrides(values), plan.machine, placement, Reporter())
    job = make_job(plan.settings, plan.machine, plan.model, reporter)
    with hosting.hosting(job.settings, invite, placement, reporter):
        job = replace(job, settings=hosting.with_own_folder(job.settings, given, invite, reporter))
        files = shared_data.list_files(job.settings) if job.settings.share_data else {}
        hosting.keep_asking(lambda: shared_data.upload(invite, files, reporter), job.settings.join_timeout, reporter)
        reporter.close()
        shared_files = [entry for each in files.values() for entry in each]
        application = Application.of(invite, given, job.settings, shared_files, refills)
        alone = Placement(1, 0, placement.local_ranks, "127.0.0.1", 0)
        return run_node(_launch(job, plan, alone, began, application), reporter)


def pretrain(overrides: Overrides, reporter: Reporter, began: float | None = None) -> ExitStatus:
    """`began` is when `--time-limit` started counting."""
    began = began or time.monotonic()
    if "invite" in overrides.values:
        from eftdist.run.member.stages import take_part

        return take_part(overrides.values, reporter, began, starts=True)
    status = run_stage(overrides, reporter, began)
    if status.code == Exit.NEXT_STAGE:
        return ExitStatus(Exit.FAILED, "the project has moved on to another stage. Go on by `eftdist join INVITE`.")
    return status


def run_stage(overrides: Overrides, reporter: Reporter, began: float, *, refills: bool = False) -> ExitStatus:
    """With `refills`, a node that has finished goes to its coordinator all the same."""
    given = overrides.values
    values = with_invite_defaults(given)
    speaker = Reporter() if os.environ.get("LOCAL_RANK", "0") != "0" else reporter  # once a node
    with processes.on_pause_signals(interrupt):
        machine = hardware.probe()
        placement = (member_placement if "min_nodes" in values else find_placement)(values, machine.gpus)
        machine = machine_when_idle(values, machine, placement, speaker, began)
        # Ranks that another launcher has started plan one by one, so they all keep the estimate.
        measure = partial(measure_speed, reporter=speaker) if placement.local_rank is None else None
        plan = plan_run(Overrides(values), machine, placement, speaker, measure)
        s, folder = plan.settings, RunFolder(Path(plan.settings.out))
        is_local = not EXCHANGES[s.exchange].synchronous
        uses_coordinator = is_local and bool(s.invite or (placement.nodes > 1 and placement.local_rank is None))
        if s.link and not is_local:
            raise BadInput("--link needs --exchange local, or --dry-run")
        if s.secret_file and not uses_coordinator:
            raise BadInput("--secret-file needs several --nodes, and eftdist's own launcher")
        if s.share_data and not uses_coordinator:
            raise BadInput("--share-data needs --invite")
        folder.check_usable(s.resume)
        if (placement.ranks == placement.local_ranks or uses_coordinator) and folder.finished() and not refills:
            speaker.note(folder.finished_note())
            if uses_coordinator:
                from eftdist.run.member import hosting

                hosting.serve_stragglers(s, hosting.find_invite(given, placement), placement, reporter)
            return ExitStatus(Exit.DONE)
        resolve_address(placement.address)
        if placement.local_rank is None and placement.node == 0 and not uses_coordinator:
            reserve_port(placement).close()
        fitting.check_offload_dir(plan)
        fitting.warn_of_limits(plan, speaker)
        if uses_coordinator:
            return _run_through_coordinator(given, plan, placement, reporter, began, refills)
        job = make_job(s, machine, plan.model, speaker)
        speaker.close()
        return run_node(_launch(job, plan, placement, began), reporter)
