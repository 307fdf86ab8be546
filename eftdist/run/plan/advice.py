"""The one change that would speed a run up most, from what it has measured. No advice names a flag that the run already
has, or one that it would refuse."""

import contextlib
from dataclasses import replace
from typing import Any

from eftdist.errors import BadInput
from eftdist.parallel.onebit import OneBit
from eftdist.rounds.costs import Local
from eftdist.rounds.shares import rows_follow_speed
from eftdist.run.engines.kinds import engine_class
from eftdist.run.node_plan import Plan
from eftdist.run.plan import estimates
from eftdist.units import show_duration

_MOSTLY = 0.5
_WORTH_SAYING = 0.1  # of the run's time
_ENOUGH_ROUNDS = 80  # past about this many, shorter rounds gain little


def _can_run(plan: Plan, exchange: str) -> bool:
    with contextlib.suppress(BadInput):
        return bool(engine_class(plan.settings).complete(replace(plan.settings, exchange=exchange)))
    return False


def _shares_a_device(plan: Plan) -> bool:
    """Ranks that take turns on a core or a GPU wait for each other, and not for the network."""
    return plan.local_ranks > (plan.machine.gpus or plan.machine.cores)


def network_advice(plan: Plan, step: float, waiting: float) -> str | None:
    """For an exchange that meets in every step. `step` and `waiting` are a step's typical seconds."""
    if plan.ranks == 1 or _shares_a_device(plan):
        return None
    steps, compute, advice = plan.settings.steps, step - waiting, []
    if plan.nodes > 1 and step > plan.nodes * compute:
        alone = show_duration(steps * plan.nodes * compute)
        advice.append(f"It is slower than one of its nodes alone, which would take about {alone}.")
        if _can_run(plan, Local.name):
            advice.append(f"With --exchange local, in a new run, it would take about {show_duration(steps * compute)}.")
    is_dense = plan.settings.exchange == "dense"
    if is_dense and waiting > _MOSTLY * step and _can_run(plan, OneBit.name):
        packed, dense = (estimates.rank_bytes(plan, each) for each in (OneBit.cost(plan.sizes), estimates.cost(plan)))
        quicker = compute + waiting * packed / dense
        advice.append(f"With --exchange onebit it would take about {show_duration(steps * quicker)}.")
    waits = f"This run waits on the network for {waiting / step:.0%} of each step"
    return " ".join([f"{waits}, and will take {show_duration(steps * step)}.", *advice]) if advice else None


def rounds_advice(plan: Plan, record: dict[str, Any]) -> str | None:
    """For `local`, from a line of metrics.jsonl. It picks the largest of the ways in which the run loses time."""
    s, members = plan.settings, [each for each in record["members"] if each.get("rows_per_s")]
    if len(members) < 2 or _shares_a_device(plan):
        return None
    larger_batch = f"a new run or a branch with --batch-size {2 * s.batch_size}"
    losses: dict[str, float] = {}  # the share of the run's time, by the advice that would win it back

    slowest = max(members, key=lambda member: member["rows"] / member["rows_per_s"])
    even_step, slowest_step = (
        s.batch_size / sum(x["rows_per_s"] for x in members),
        slowest["rows"] / slowest["rows_per_s"],
    )
    imbalance = 1 - even_step / slowest_step
    if rows_follow_speed({member["share"] for member in members}):
        losses[f"The batch has too few rows to share out by speed. That would be finer in {larger_batch}."] = imbalance
    else:
        losses[f"Node {slowest['node']} is the slowest, and --share auto would give it fewer rows."] = imbalance

    link = "the link" if record["waits_for"] is None else f"node {record['waits_for']}'s link"
    remedy = larger_batch if s.follow_link else "a new run or a branch with --link auto"
    losses[f"Answers come too late over {link}. They would have more time in {remedy}."] = record["waiting"] - imbalance

    update = record["update_share"]
    why = f"Every node repeats the optimizer's update, which takes {update:.0%} of its time."
    losses[f"{why} That share would fall in {larger_batch}."] = update / 2

    rounds = record.get("steps", s.steps) // record["sync_every"]
    if rounds < _ENOUGH_ROUNDS:
        remedy = "A longer run has more" if s.follow_link else "A lower --sync-every gives a new run more"
        losses[f"The run has only {rounds} rounds, so the nodes drift apart. {remedy}."] = 10 / (10 + rounds)
    advice = max(losses, key=losses.__getitem__)
    return advice if losses[advice] >= _WORTH_SAYING else None
