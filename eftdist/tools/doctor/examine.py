"""Runs every check on every rank, and puts what they find into one report."""

import faulthandler
import json
import os
import platform
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import eftdist
from eftdist import processes
from eftdist.data.tokenizer import T5_SIZE
from eftdist.errors import BadInput, Exit, gist
from eftdist.launcher import hardware
from eftdist.launcher.addresses import resolve_address
from eftdist.launcher.placement import find_placement
from eftdist.launcher.rank import ExitStatus, Launch, Rank
from eftdist.launcher.supervisor import run_node
from eftdist.launcher.world import World
from eftdist.models.shapes import padded_vocabulary
from eftdist.models.spec import model_spec
from eftdist.optim.fusion import CompileWarning
from eftdist.reporter import Reporter
from eftdist.run.config.asked import Asked
from eftdist.run.config.resolve import resolve
from eftdist.run.config.settings import flag
from eftdist.run.node_plan import Plan
from eftdist.run.plan.fitting import fitted
from eftdist.run.startup import start_accelerator
from eftdist.tools.doctor.bench import Bench, Check, Outcome
from eftdist.tools.doctor.exchanges import exchange_checks
from eftdist.tools.doctor.passes import pass_checks
from eftdist.tools.doctor.speed import speed_checks

Report = dict[str, Any]  # as JSON; docs/faults.md has its fields
_HUNG_AFTER = 600  # seconds of one check


def _about(machine: hardware.Machine) -> dict[str, Any]:
    """Describes this node, with nothing that names the user or the host."""
    versions = {"eftdist": eftdist.__version__, "python": platform.python_version(), "torch": torch.__version__}
    versions |= {name: metadata.version(name) for name in ("transformers", "accelerate")}
    if machine.gpus:
        versions |= {"cuda": str(torch.version.cuda), "nccl": ".".join(map(str, torch.cuda.nccl.version()))}
    return {
        "device": machine.name,
        "gpus": machine.gpus,
        "memory_bytes": machine.memory,
        "cores": machine.cores,
        "system": platform.platform(),
        "versions": versions,
        "environment": {name: value for name, value in os.environ.items() if name.startswith(("NCCL_", "GLOO_"))},
    }


def _agreed(plan: Plan, world: World) -> tuple[Plan, str | None]:
    """Returns the plan for these ranks and, if it is not compiled, the reason."""
    own = {"the version": eftdist.__version__, "the device": plan.device_type}
    own |= {flag("precision"): plan.settings.precision}
    first, *others = world.gather(own)
    for rank, other in enumerate(others, 1):
        for name in own:
            if other[name] != first[name]:
                raise BadInput(f"{name} is {other[name]} on {world.name(rank)}, and {first[name]} on node 0")
    own_reason = "--no-compile" if plan.settings.compile is False else plan.machine.why_cannot_compile
    why_not = next(filter(None, world.gather(own_reason)), None)
    plan = replace(plan, nodes=world.nodes, ranks=world.size, compiled=not why_not)
    return fitted(plan), why_not


def _attempt(check: Check) -> Outcome:
    faulthandler.dump_traceback_later(_HUNG_AFTER, exit=True, file=2)  # it needs no GIL
    try:
        return check.run()
    except Exception as error:
        if not check.alone:
            raise
        traceback.print_exc()
        return Outcome(False, f"{type(error).__name__}: {gist(error)}", {})
    finally:
        faulthandler.cancel_dump_traceback_later()


def _finding(check: Check, world: World) -> dict[str, Any]:
    if check.skipped:
        return {"name": check.name, "result": "skipped", "detail": check.skipped}
    began = time.monotonic()
    outcomes = [Outcome(*each) for each in world.gather(_attempt(check))]
    failed = [rank for rank, outcome in enumerate(outcomes) if not outcome.passed]
    if failed:
        where = f" (rank {failed[0]} on node {world.node_of(failed[0])})" if len(failed) < world.size else ""
        verdict = {"result": "failed", "detail": outcomes[failed[0]].detail + where, "avoid": check.avoid}
    else:  # the slowest rank sets a run's pace
        verdict = {"result": "ok", "detail": min(outcomes, key=lambda each: each.figures.get("tokens_per_s", 0)).detail}
    figures = {"seconds": round(time.monotonic() - began, 2), "ranks": [each.figures for each in outcomes]}
    return {"name": check.name} | verdict | figures


def _examine(plan: Plan, show: Callable[[Report], None], journal: Path | None, rank: Rank) -> Exit:
    """`journal` keeps the report as it would stand if the check under way ended this process."""
    warnings.simplefilter("error", CompileWarning)  # a check of a compiled path must not pass by running eagerly
    world, speaks = rank.world, rank.world.local_rank == 0
    plan, not_compiled = _agreed(plan, world)
    nodes = world.gather(_about(plan.machine))
    report: Report = {"passed": False, "ranks": world.size, "backend": world.backend}
    report |= {"precision": plan.settings.precision, "nodes": [nodes[each] for each in world.leaders], "checks": []}
    world.connect(plan.machine.gpus)
    bench = Bench(plan, world, start_accelerator(plan, separate_disks=True), not_compiled)
    checks = [*pass_checks(bench), *speed_checks(bench), *exchange_checks(bench)]
    for index, check in enumerate(checks):
        if any(world.gather(rank.wants_pause())):
            return Exit.PAUSED
        rank.reporter.progress(check.name, index, len(checks))
        if journal and speaks:
            under_way = {"name": check.name, "result": "failed", "avoid": check.avoid}
            rest = [{"name": each.name, "result": "skipped", "detail": "not reached"} for each in checks[index + 1 :]]
            draft = journal.with_suffix(".partial")
            draft.write_text(json.dumps(report | {"checks": [*report["checks"], under_way, *rest]}))
            draft.replace(journal)
        report["checks"].append(_finding(check, world))
    report["passed"] = all(finding["result"] != "failed" for finding in report["checks"])
    if speaks:
        show(report)
        if journal:
            journal.unlink()
    return Exit.DONE if report["passed"] else Exit.FAILED


def _interrupt(number: int) -> None:
    raise KeyboardInterrupt


def examine(asked: Asked, reporter: Reporter, show: Callable[[Report], None]) -> ExitStatus:
    """`show` is called once on each node, perhaps in another process, so it must pickle."""
    machine = hardware.probe()
    placement = find_placement(asked.values, machine.gpus)
    resolve_address(placement.address)
    usual = {} if machine.gpus else {"model": "llama-9m", "micro_batch_size": 2}
    s = resolve(usual | asked.values, machine, 1, Reporter())
    spec = model_spec(s.model, padded_vocabulary(T5_SIZE), s.seq_len)
    plan = Plan(s, machine, spec, placement.nodes, placement.ranks, placement.local_ranks)

    def run(journal: Path | None) -> ExitStatus:
        work = partial(_examine, plan, show, journal)
        return run_node(Launch(work, placement, machine, s.join_timeout, s.rank_timeout), reporter)

    if placement.local_rank is not None:  # this process is a rank, and nothing of ours outlives it
        return run(None)
    with processes.on_pause_signals(_interrupt), tempfile.TemporaryDirectory() as folder:
        journal = Path(folder, "report.json")
        status = run(journal)
        if status.code == Exit.FAILED and status.message and journal.exists():
            report = json.loads(journal.read_text())
            show(report | {"checks": [{"detail": status.message} | finding for finding in report["checks"]]})
    return status
