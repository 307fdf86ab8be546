"""What `eftdist status` shows. docs/coordinator.md lists the keys."""

from typing import Any

from eftdist.coordinator.history import StageHistory
from eftdist.coordinator.hub import Hub
from eftdist.coordinator.project import OWNER, Project
from eftdist.coordinator.records import Person
from eftdist.coordinator.roll import Member, State
from eftdist.coordinator.session import Session
from eftdist.rounds.net.protocol import Report

_MOST_POINTS = 500  # of each loss
NO_RUN: dict[str, Any] = {
    "state": "empty",
    "waiting_for": "somebody to start a run, with `eftdist pretrain --invite`",
    "stage": 0,
    "step": 0,
    "nodes": [],
}


def _node(member: Member, session: Session | None, history: StageHistory, stands_by: bool) -> dict[str, Any]:
    report, is_connected = member.report, member.closed_at is None
    state = "reconnecting" if not is_connected else "standing by" if stands_by else str(member.state)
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
    state = "revoked" if person.is_revoked else "training" if "training" in states else states[0]
    speed = sum(node.get("tokens_per_s", 0.0) for node in own)
    return {"name": person.name, "tokens": round(tokens), "state": state, "tokens_per_s": speed or None}


def project_status(project: Project, hub: Hub | None) -> dict[str, Any]:
    """The owner is listed only once that invite has trained."""
    status, tokens = (_run_status(hub), hub.history.by_member) if hub else (NO_RUN, {})
    people = [person for person in project.people.values() if person.name != OWNER or OWNER in tokens]
    snapshots = [{"stage": each.stage, "step": each.step, "kind": each.kind} for each in project.snapshots()]
    members = [_member(person, tokens.get(person.name, 0.0), status["nodes"]) for person in people]
    return status | {"members": members, "snapshots": snapshots}


def project_history(project: Project) -> dict[str, Any]:
    points = project.ledger.read("losses", dict)
    losses, validations = ([each for each in points if (each["val_loss"] is None) == side] for side in (True, False))
    kept = [each for kind in (losses, validations) for each in kind[:: len(kind) // _MOST_POINTS + 1] + kind[-1:]]
    by_place = {(each["stage"], each["step"]): each for each in kept}
    samples = project.stage.notes.latest.get("samples", []) if project.stage else []
    return {"losses": [by_place[place] for place in sorted(by_place)], "samples": samples}


def _run_status(hub: Hub) -> dict[str, Any]:
    roll, history, sessions, notes = hub.roll, hub.history, hub.sessions, hub.stage.notes
    progress = roll.progress
    step, steps = progress.step if progress else 0, roll.final_step
    tokens_a_step = notes.tokens_at(step + 1) - notes.tokens_at(step)
    nodes = [
        _node(member, sessions.get(node), history, roll.is_standing_by(member)) for node, member in roll.members.items()
    ]
    gone = progress.others.items() if progress else ()
    nodes += [{"node": node, "state": how} for node, how in gone if node not in roll.members]
    speed = notes.steps_per_s() if roll.is_running else None
    # The node that waits most is the fastest, and so the best judge of what holds the run back.
    judge = max((x.report for x in roll.in_state(State.TRAINING)), key=lambda report: report.waiting, default=Report())
    validation_step, validation_loss = notes.latest.get("validation") or (None, None)
    return {
        "state": "done" if roll.is_finished else "training" if roll.is_running else "waiting",
        "waiting_for": hub.trouble or roll.waiting_for(),
        "news": notes.latest.get("news"),
        "stage": history.number,
        "step": step,
        "steps": steps,
        "loss": notes.latest.get("loss"),
        "val_loss": validation_loss,
        "val_step": validation_step,
        "tokens_per_s": speed and speed * tokens_a_step,
        "last_tokens_per_s": (notes.latest.get("steps_per_s") or 0) * tokens_a_step or None,
        "last_steps_per_s": notes.latest.get("steps_per_s"),
        "seconds_left": speed and (steps - step) / speed,
        "speedup": judge.speedup if speed else None,
        "advice": judge.advice if speed else None,
        "sync_every": progress.schedule.sync_every if progress else None,
        "has_model": history.has_model,
        "nodes": sorted(nodes, key=lambda entry: entry["node"]),
    }
