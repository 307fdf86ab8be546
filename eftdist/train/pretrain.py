"""`eftdist pretrain`: checks everything, prepares the data, and then runs this node's ranks."""

import math
import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from eftdist import processes
from eftdist.checkpoint.run_folder import RunFolder
from eftdist.config.exchanges import EXCHANGES
from eftdist.config.overrides import Overrides, Values, data_requests
from eftdist.data.cache import describe_source
from eftdist.engines.plan import Plan
from eftdist.errors import BadInput, Exit
from eftdist.launcher import hardware
from eftdist.launcher.addresses import resolve_address
from eftdist.launcher.placement import Placement, check_batch_fits, find_placement
from eftdist.launcher.rank import ExitStatus, Launch, Rank
from eftdist.launcher.rendezvous import reserve_port
from eftdist.launcher.supervisor import run_node
from eftdist.plan import estimates
from eftdist.reporter import Reporter
from eftdist.train.enrolment import member_placement, run_member
from eftdist.train.job import Job, configure, make_job, planned_model
from eftdist.train.loop import train
from eftdist.train.startup import start


def plan_run(overrides: Overrides, machine: hardware.Machine, placement: Placement, reporter: Reporter) -> Plan:
    """Until the nodes have met, this takes the others to be like this one."""
    where: Values = {"nodes": placement.nodes, "node_rank": placement.node}
    where |= {"master_addr": placement.address, "master_port": placement.port}
    settings = configure(Overrides(overrides.values | where), machine, placement.ranks, reporter)
    check_batch_fits(settings.batch_size, placement.world or placement.local_ranks + placement.nodes - 1)
    plan = Plan(settings, machine, planned_model(settings), placement.nodes, placement.ranks, placement.local_ranks)
    return estimates.with_micro_batch(replace(plan, compiled=estimates.wants_compiling(plan)))


def dry_run(overrides: Overrides, gpu: str | None, reporter: Reporter) -> Plan:
    """For this machine, or for one with the card `gpu`."""
    machine = hardware.machine_with(gpu, overrides.values.get("nproc", 1)) if gpu else hardware.probe()
    values = {"node_rank": 0, "master_addr": "127.0.0.1"} | overrides.values  # planning needs neither
    plan = plan_run(overrides, machine, find_placement(values, machine.gpus), reporter)
    for request in data_requests(plan.settings):
        describe_source(request, reporter)
    estimates.show_plan(plan, reporter)
    estimates.warn_of_limits(plan, reporter)
    return plan


def _interrupt(number: int) -> None:
    raise KeyboardInterrupt


def _work(job: Job, rank: Rank) -> Exit:
    trainer = start(job, rank)
    return train(trainer, rank.wants_pause) if trainer else Exit.DONE


def pretrain(overrides: Overrides, reporter: Reporter, began: float | None = None) -> ExitStatus:
    """`began` is when `--time-limit` started counting."""
    began = began or time.monotonic()
    speaker = Reporter() if os.environ.get("LOCAL_RANK", "0") != "0" else reporter  # once a node
    with processes.on_pause_signals(_interrupt):
        machine = hardware.probe()
        locate = member_placement if overrides.values.get("min_nodes") else find_placement
        placement = locate(overrides.values, machine.gpus)
        plan = plan_run(overrides, machine, placement, speaker)
        s, folder = plan.settings, RunFolder(Path(plan.settings.out))
        if s.link and EXCHANGES[s.exchange].synchronous:
            raise BadInput("--link needs --exchange local, or --dry-run")
        folder.check_usable(s.resume)
        if (placement.ranks == placement.local_ranks or s.min_nodes) and folder.finished():
            speaker.note(folder.finished_note())
            return ExitStatus(Exit.DONE)
        resolve_address(placement.address)
        if placement.local_rank is None and placement.node == 0 and not s.min_nodes:
            reserve_port(placement).close()
        estimates.warn_of_limits(plan, speaker)
        job = make_job(s, machine, plan.model, speaker)
        speaker.close()
        launch = Launch(
            partial(_work, job),
            placement,
            machine,
            s.join_timeout,
            s.rank_timeout,
            out_of_memory_hint=estimates.out_of_memory_hint(plan),
            deadline=began + (s.time_limit or math.inf),
            max_restarts=s.max_restarts,
        )
        return run_member(launch, s, reporter) if s.min_nodes else run_node(launch, reporter)
