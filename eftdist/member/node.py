"""Runs this node through one stage, with a coordinator if the run has one."""

from dataclasses import replace

from eftdist import processes
from eftdist.errors import Exit
from eftdist.launcher.placement import Placement
from eftdist.launcher.rank import ExitStatus
from eftdist.launcher.supervisor import run_node
from eftdist.member import hosting, shared_data
from eftdist.member.application import Application
from eftdist.member.description import stated_position
from eftdist.member.recipe import StageRecipe
from eftdist.reporter import Reporter
from eftdist.run import pretrain
from eftdist.run.config.asked import Asked
from eftdist.run.job import make_job
from eftdist.run.pretrain import PlannedNode


def _run_through_coordinator(
    asked: Asked, node: PlannedNode, reporter: Reporter, began: float, refills: bool
) -> ExitStatus:
    """The node's ranks form a torch.distributed world of their own, on this machine alone."""
    given, plan, placement = asked.values, node.plan, node.placement
    invite = hosting.find_invite(given, placement)
    if node.folder.finished() and not refills:
        reporter.note(node.folder.finished_note())
        hosting.serve_stragglers(plan.settings, invite, placement, reporter)
        return ExitStatus(Exit.DONE)
    pretrain.check_machine(node)
    under_way, position = hosting.run_under_way(invite, plan.settings), None
    if under_way:
        inherited = hosting.settings_of_the_run(StageRecipe.of(under_way.run).settings, asked, plan.settings)
        position = stated_position(under_way)
        asked = pretrain.with_invite_defaults(asked).with_values(inherited | {"out": plan.settings.out})
        plan = pretrain.plan_run(asked, plan.machine, placement, Reporter())
    job = make_job(plan.settings, plan.machine, plan.model, reporter, position)
    with hosting.hosting(job.settings, invite, placement, reporter):
        job = replace(job, settings=hosting.with_own_folder(job.settings, given, invite, reporter))
        files = shared_data.list_files(job.settings) if job.settings.share_data else {}
        hosting.keep_asking(lambda: shared_data.upload(invite, files, reporter), job.settings.join_timeout, reporter)
        reporter.close()
        shared_files = [entry for each in files.values() for entry in each]
        application = Application.of(invite, given, job.settings, shared_files, refills)
        alone = Placement(1, 0, placement.local_ranks, "127.0.0.1", 0)
        return run_node(pretrain.make_launch(job, plan, alone, began, application), reporter)


def run_stage(asked: Asked, reporter: Reporter, began: float, *, refills: bool = False) -> ExitStatus:
    """With `refills`, a node that has finished goes to its coordinator all the same."""
    with processes.on_pause_signals(pretrain.interrupt):
        node = pretrain.plan_node(asked, reporter, began)
        if node.uses_coordinator:
            return _run_through_coordinator(asked, node, reporter, began, refills)
        return pretrain.run_without_coordinator(node, reporter, began)
