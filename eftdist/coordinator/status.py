"""What `eftdist status` shows. docs/watching.md lists the keys."""

from dataclasses import asdict, replace
from typing import Any

from eftdist import health
from eftdist.coordinator.hub import Hub
from eftdist.coordinator.project import EVERYONE, MOST_ATTEMPTS, OWNER, Project
from eftdist.coordinator.records import Person, StageRecord
from eftdist.coordinator.roll import Member, State
from eftdist.rounds.net.protocol import Report

_MOST_POINTS = 500  # of each loss
_SILENT_SECONDS = 5.0  # a node sends a heartbeat every second
_SECONDS_TO_MOVE_ON = 60.0  # that boxes may take to come for a new stage
NO_RUN: dict[str, Any] = {
    "state": "empty",
    "waiting_for": "somebody to start a run, with `eftdist pretrain --invite`",
    "stage": 0,
    "step": 0,
    "nodes": [],
    "health": asdict(
        health.Health(
            "waiting", "Waiting", "Nobody has started a run yet.", "Start one with `eftdist pretrain --invite`."
        )
    ),
}


def _is_silent(hub: Hub, member: Member) -> bool:
    return member.state == State.TRAINING and hub.clock - member.heard_at > _SILENT_SECONDS


def _who(members: list[Member]) -> str:
    def name(member: Member) -> str:
        if member.name in (OWNER, EVERYONE):
            return f"node {member.node} ({member.report.host or member.name})"
        return f"{member.name} (node {member.node})"

    return " and ".join(map(name, members))


def _health(project: Project, hub: Hub) -> health.Health:
    stage, roll, notes = hub.stage, hub.roll, hub.stage.notes
    late = [roll.members[node] for node in hub.late()]
    silent, idle_seconds = [member for member in late if _is_silent(hub, member)], notes.idle_seconds()
    is_expected = bool(roll.members) or (stage.name.number > 1 and idle_seconds < _SECONDS_TO_MOVE_ON)
    is_starting = not hub.history.last and is_expected and len(roll.members) + 1 >= roll.terms.min_nodes
    waiting = stuck = slow = None
    if hub.trouble:
        stuck = health.Reason(f"The run is waiting for {hub.trouble}.", "Make room on the coordinator's disk.")
    elif silent:
        advice = f"A node is dropped after {roll.terms.timeout:.0f} s of silence, and the others then go on."
        stuck = health.Reason(f"The run is waiting for {_who(silent)}, which has fallen silent.", advice)
    elif roll.waiting_for() and not is_starting:
        way = "The training script" if stage.run.own_pace else "`eftdist join`"
        advice = "" if roll.members else f"{way} on any box lets the run go on."
        waiting = health.Reason(f"The run is waiting for {roll.waiting_for()}.", advice)
    elif late:
        slow = health.Reason(
            f"The run is waiting for {_who(late)}.", "That box may be validating, saving or short of data."
        )
    found = health.assess(
        replace(
            stage.facts(),
            waiting=waiting,
            stuck=stuck,
            slow=slow,
            is_starting=is_starting,
            idle_seconds=idle_seconds,
            usual_idle_seconds=notes.usual_turn_seconds(),
        )
    )
    stopped_because, good = hub.history.record.stopped_because, project.last_good_snapshot()
    if stopped_because:
        advice = "Start a new project, with a lower --lr."
        if good:
            advice = (
                f"`eftdist change OWNER --lr X` with a lower rate goes on from the good weights of step {good.step:,}."
            )
        return replace(
            found, state="diverged", summary="Training has broken down", cause=stopped_because, advice=advice
        )
    if stage.run.own_pace and found.state in ("worsening", "diverged"):
        return replace(found, advice=f"`eftdist fetch --step {found.since_step or 0}` gets earlier weights.")
    if found.state in ("worsening", "diverged") and found.should_go_back and stage.run.mends_itself:
        return replace(found, advice="The project is about to go back to its last good weights by itself.")
    return found


def _mending(record: StageRecord) -> str | None:
    mending = record.run.mending
    if not mending:
        return None
    rate = f", at {mending.rate_factor:g} times the learning rate" if mending.rate_factor != 1 else ""
    attempt = f"attempt {mending.attempt} of {MOST_ATTEMPTS}"
    return f"{mending.cause} So the project tries again with later rows{rate} ({attempt})."


def _stages(project: Project, step: int) -> list[dict[str, Any]]:
    kept_until, snapshots, stages = project.lineage.kept_until(), project.lineage.all_snapshots(), []
    for number, record in sorted(project.records.items()):
        run, last_step = record.run, record.last_step
        if number == max(project.records):
            last_step = step
        if last_step is None:  # an earlier release ended this stage
            last_step = max((each.step for each in snapshots if each.stage == number), default=run.first_step)
        stage = {"stage": number, "first_step": run.first_step, "last_step": last_step}
        stage["kept_until"] = int(min(last_step, kept_until.get(number, run.first_step)))
        stages.append(stage | {"went_back_from": run.went_back_from, "mending": _mending(record)})
    return stages


def _node_state(hub: Hub, member: Member) -> str:
    if member.closed_at is not None:
        return "reconnecting"
    if _is_silent(hub, member):
        return "silent"
    return "standing by" if hub.roll.is_standing_by(member) else str(member.state)


def _node(hub: Hub, member: Member) -> dict[str, Any]:
    report, session, history, state = (
        member.report,
        hub.sessions.get(member.node),
        hub.history,
        _node_state(hub, member),
    )
    entry: dict[str, Any] = {"node": member.node, "state": state}
    entry |= {"member": member.name, "host": report.host, "ranks": member.hello.ranks}
    if member.state == State.TRAINING:
        entry |= {"step": report.step, "loss": report.loss, "tokens_per_s": report.tokens_per_s}
        entry |= {"waiting": report.waiting, "waits_for": report.waits_for}
    if session and session.upload_seconds:
        entry["upload_bits_per_s"] = 8 * history.geometry.message_bytes / session.upload_seconds
    if session and session.download and member.state == State.JOINING:
        entry |= {"downloaded_bytes": session.downloaded, "download_bytes": session.download.size}
    return entry


def _member(person: Person, tokens: float, nodes: list[dict[str, Any]]) -> dict[str, Any]:
    own = [node for node in nodes if node.get("member") == person.name]
    states = [node["state"] for node in own] or ["watching" if person.role == "watcher" else "away"]
    state = "training" if "training" in states else states[0]
    if person.is_revoked:
        state = "revoked"
    speed = sum(node["tokens_per_s"] for node in own if node["state"] == "training")
    return {"name": person.name, "tokens": round(tokens), "state": state, "tokens_per_s": speed or None}


def project_status(project: Project, hub: Hub | None) -> dict[str, Any]:
    """The owner is listed only once that invite has trained."""
    status, tokens = NO_RUN, {}
    if hub:
        status = _run_status(project, hub)
        tokens = project.credited(hub.history.by_member, hub.stage.notes.tokens_at(hub.history.step))
    people = [person for person in project.people.values() if person.name != OWNER or OWNER in tokens]
    snapshots = [
        {"stage": each.stage, "step": each.step, "kind": each.kind} for each in project.lineage.all_snapshots()
    ]
    members = [_member(person, tokens.get(person.name, 0.0), status["nodes"]) for person in people]
    return status | {"tokens": sum(member["tokens"] for member in members), "members": members, "snapshots": snapshots}


def project_history(project: Project) -> dict[str, Any]:
    points = project.ledger.read("losses", dict)
    losses, validations = ([each for each in points if (each["val_loss"] is None) == side] for side in (True, False))
    kept = [each for kind in (losses, validations) for each in kind[:: len(kind) // _MOST_POINTS + 1] + kind[-1:]]
    kept_until = project.lineage.kept_until()
    by_place = {(x["stage"], x["step"]): x | {"is_discarded": x["step"] > kept_until.get(x["stage"], -1)} for x in kept}
    samples = project.stage.notes.latest.get("samples", []) if project.stage else []
    return {"losses": [by_place[place] for place in sorted(by_place)], "samples": samples}


def _state(hub: Hub) -> str:
    if hub.history.record.stopped_because or hub.stage.verdict.state == "diverged":
        return "diverged"
    if hub.roll.is_finished:
        return "done"
    return "training" if hub.roll.is_running else "waiting"


def _seconds_left(hub: Hub, steps_left: int) -> float | None:
    budget, pace = hub.history.record.budget, hub.stage.notes.steps_per_s()
    if not steps_left or not pace or hub.history.record.stopped_because:
        return None
    if budget and budget.as_of and hub.history.last is None:  # the stage's last step has yet to follow its speed
        return max(0.0, min(steps_left / pace, budget.ending_now().seconds_left or 0.0))
    return steps_left / pace


def _run_status(project: Project, hub: Hub) -> dict[str, Any]:
    roll, history, notes = hub.roll, hub.history, hub.stage.notes
    progress = roll.progress
    step, steps = progress.step if progress else 0, roll.final_step
    tokens_a_step = notes.tokens_at(step + 1) - notes.tokens_at(step)
    nodes = [_node(hub, member) for member in roll.members.values()]
    gone = progress.others.items() if progress else ()
    nodes += [{"node": node, "state": how} for node, how in gone if node not in roll.members]
    pace, good = notes.steps_per_s(), project.last_good_snapshot()
    speed = pace if roll.is_running else None
    # The node that waits most is the fastest, and so the best judge of what holds the run back.
    judge = max((x.report for x in roll.in_state(State.TRAINING)), key=lambda report: report.waiting, default=Report())
    validation_step, validation_loss = notes.latest.get("validation") or (None, None)
    return {
        "state": _state(hub),
        "health": asdict(_health(project, hub)),
        "good_step": good and good.step,
        "stages": _stages(project, step),
        "waiting_for": None if history.record.stopped_because else hub.trouble or roll.waiting_for(),
        "news": notes.latest.get("news"),
        "stage": history.number,
        "step": step,
        "steps": steps,
        "loss": notes.latest.get("loss"),
        "val_loss": validation_loss,
        "val_step": validation_step,
        "tokens_per_s": speed and speed * tokens_a_step,
        "last_tokens_per_s": (pace or 0) * tokens_a_step or None,
        "last_steps_per_s": pace,
        "seconds_left": _seconds_left(hub, steps - step),
        "speedup": judge.speedup if speed else None,
        "advice": judge.advice if speed else None,
        "sync_every": progress.schedule.sync_every if progress else None,
        "has_model": history.has_model,
        "nodes": sorted(nodes, key=lambda entry: entry["node"]),
    }
