"""Plans a node, prepares its data, and runs its ranks. `member.pretrain` adds the runs that have a coordinator."""

import math
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from eftdist.errors import BadInput, Exit
from eftdist.launcher import hardware
from eftdist.launcher.addresses import resolve_address
from eftdist.launcher.lending import Lending, machine_when_idle
from eftdist.launcher.placement import Placement, check_batch_fits, find_placement, member_placement
from eftdist.launcher.rank import ExitStatus, Launch, Rank
from eftdist.launcher.rendezvous import reserve_port
from eftdist.launcher.supervisor import run_node
from eftdist.reporter import Reporter
from eftdist.run.assembly import Membership
from eftdist.run.checkpoint.run_folder import RunFolder
from eftdist.run.config.asked import Asked, Values
from eftdist.run.config.exchanges import EXCHANGES
from eftdist.run.config.settings import MAX_TIMEOUT_DAYS
from eftdist.run.job import Job, configure, default_out, make_job, own_settings, planned_model
from eftdist.run.loop import train
from eftdist.run.node_plan import Plan
from eftdist.run.plan import estimates, fitting
from eftdist.run.plan.budget import Measure, check_nodes_agree
from eftdist.run.plan.length import with_length
from eftdist.run.startup import start_trainer
from eftdist.run.trial import measure_speed


def with_invite_defaults(asked: Asked) -> Asked:
    if "invite" not in asked.typed:
        return asked
    # Friends' machines are off for days, and a node should still be waiting when they are back.
    defaults = {"exchange": "local", "min_nodes": 1, "resume": True, "join_timeout": MAX_TIMEOUT_DAYS * 86_400}
    return asked.with_values({name: value for name, value in defaults.items() if name not in asked.values})


def plan_as_asked(asked: Asked, machine: hardware.Machine, placement: Placement, reporter: Reporter) -> Plan:
    """Resolves the settings and plans this node. Until the nodes have met, it takes the others to be the same."""
    where: Values = {"nodes": placement.nodes, "node_rank": placement.node}
    where |= {"master_addr": placement.address, "master_port": placement.port}
    settings = configure(asked.with_values(where), machine, placement.ranks, reporter)
    check_batch_fits(settings.batch_size, placement.world or placement.local_ranks + placement.nodes - 1)
    plan = Plan(settings, machine, planned_model(settings), placement.nodes, placement.ranks, placement.local_ranks)
    return fitting.fitted(replace(plan, compiled=estimates.wants_compiling(plan)))


def plan_run(
    asked: Asked,
    machine: hardware.Machine,
    placement: Placement,
    reporter: Reporter,
    measure: Measure | None = None,
) -> Plan:
    """Settles a new run's length, and plans this node."""
    if not own_settings(asked.values):
        check_nodes_agree(asked.values, placement.nodes)

    def make_plans(each: Asked) -> list[Plan]:
        return [plan_as_asked(each, machine, placement, Reporter())] * placement.nodes

    return plan_as_asked(with_length(asked, make_plans, reporter, measure=measure), machine, placement, reporter)


def interrupt(number: int) -> None:
    raise KeyboardInterrupt


def _work(job: Job, membership: Membership | None, rank: Rank) -> Exit:
    trainer = start_trainer(replace(job, machine=rank.machine), rank, membership)
    return train(trainer) if trainer else Exit.DONE


def make_launch(
    job: Job, plan: Plan, placement: Placement, began: float, membership: Membership | None = None
) -> Launch:
    s = job.settings
    return Launch(
        partial(_work, job, membership),
        placement,
        job.machine,
        s.join_timeout,
        s.rank_timeout,
        out_of_memory_hint=fitting.out_of_memory_hint(plan),
        deadline=began + (s.time_limit or math.inf),
        max_restarts=s.max_restarts,
        lending=Lending(s.hours, s.when_idle, job.machine.uuids),
    )


class PlannedNode(NamedTuple):
    plan: Plan
    placement: Placement
    speaker: Reporter  # silent in all but one of the processes that another launcher has started on this node
    uses_coordinator: bool

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.plan.settings.out))


def plan_node(asked: Asked, reporter: Reporter, began: float) -> PlannedNode:
    """Plans this node's part in a run, and checks its flags and its folder."""
    asked = with_invite_defaults(asked)
    asked = asked.with_values({"out": asked.values.get("out") or default_out(asked.values)})
    values = asked.values
    RunFolder(Path(values["out"])).check_usable(values.get("resume", False))
    speaker = Reporter() if os.environ.get("LOCAL_RANK", "0") != "0" else reporter
    machine = hardware.probe()
    placement = (member_placement if "min_nodes" in values else find_placement)(values, machine.gpus)
    machine = machine_when_idle(values, machine, placement, speaker, began)
    # Ranks that another launcher has started plan one by one, so they all keep the estimate.
    measure = partial(measure_speed, reporter=speaker) if placement.local_rank is None else None
    plan = plan_run(asked, machine, placement, speaker, measure)
    s = plan.settings
    is_local = not EXCHANGES[s.exchange].synchronous
    uses_coordinator = is_local and bool(s.invite or (placement.nodes > 1 and placement.local_rank is None))
    if s.link and not is_local:
        raise BadInput("--link needs --exchange local, or --dry-run")
    if s.secret_file and not uses_coordinator:
        raise BadInput("--secret-file needs several --nodes, and eftdist's own launcher")
    if s.share_data and not uses_coordinator:
        raise BadInput("--share-data needs --invite")
    return PlannedNode(plan, placement, speaker, uses_coordinator)


def check_machine(node: PlannedNode) -> None:
    """Finds, before the data is prepared, what would keep the ranks from starting."""
    placement = node.placement
    resolve_address(placement.address)
    if placement.local_rank is None and placement.node == 0 and not node.uses_coordinator:
        reserve_port(placement).close()
    fitting.check_offload_dir(node.plan)
    fitting.warn_of_limits(node.plan, node.speaker)


def run_without_coordinator(node: PlannedNode, reporter: Reporter, began: float) -> ExitStatus:
    plan, placement, speaker = node.plan, node.placement, node.speaker
    if placement.ranks == placement.local_ranks and node.folder.finished():
        speaker.note(node.folder.finished_note())
        return ExitStatus(Exit.DONE)
    check_machine(node)
    job = make_job(plan.settings, plan.machine, plan.model, speaker)
    speaker.close()
    return run_node(make_launch(job, plan, placement, began), reporter)
