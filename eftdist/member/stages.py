"""A box's life in a project: it trains the newest stage, and moves on by itself when the owner begins the next."""

import contextlib
import math
import time
from functools import partial
from pathlib import Path

from eftdist import processes
from eftdist.errors import BadInput, Exit
from eftdist.launcher.rank import ExitStatus
from eftdist.member import join
from eftdist.member.hosting import keep_asking
from eftdist.member.node import run_stage
from eftdist.member.node_folder import SHARED_DATA, NodeFolder
from eftdist.reporter import Reporter
from eftdist.rounds.net import visitor
from eftdist.rounds.net.invite import Invite
from eftdist.rounds.net.visitor import Description
from eftdist.run.config.asked import Asked, Values
from eftdist.run.config.settings import JOIN, MAX_TIMEOUT_DAYS, RECIPE, RULE, RULE_FILE, SOURCE, names_where
from eftdist.run.job import default_out
from eftdist.run.pretrain import interrupt

_LONGEST_PAUSE = 15  # seconds between looks for a next stage


def _look(invite: Invite) -> Description | None:
    try:
        return visitor.describe(invite)
    except visitor.NotYet:
        return None


def _is_behind(folder: NodeFolder, description: Description | None) -> bool:
    """Whether the folder lacks the project's newest stage. One that has a later stage refills the coordinator."""
    if not description or not (place := folder.place()):
        return bool(description)
    if place.stage.project != description.stage.project:
        raise BadInput(f"{folder.path} belongs to another project than the invite's. Choose another --out.")
    return place.stage != description.stage and place.stage.number <= description.stage.number


def _own_values(given: Values, folder: NodeFolder) -> Values:
    """Returns what this machine chooses. The recipe is in the folder, and so is the place of the data, unless that
    has moved."""
    stored = folder.stored_settings() or {}
    place = folder.place()
    is_shared = any(path.is_relative_to(folder.path / SHARED_DATA) for path in join.local_paths(stored))
    takes_data = not is_shared and (join.data_has_moved(stored) or not place or place.stage.number == 1)
    rules = [name for name in names_where(RULE) if RULE_FILE.fullmatch(given.get(name, ""))]
    kept = [name for name in names_where(JOIN) if name not in names_where(RULE | SOURCE)] + rules
    if takes_data:
        kept += ["data", "val_data"]
    return {name: x for name, x in given.items() if name in kept or name not in (*RECIPE, "share_data")}


def _coordinator_lacks_the_model(invite: Invite) -> bool:
    with contextlib.suppress(visitor.NotYet):
        status = visitor.status(invite)
        return not (status["state"] == "done" and status["has_model"])
    return False


def _wait_for_next_stage(invite: Invite, folder: NodeFolder, deadline: float, reporter: Reporter) -> bool:
    reporter.note("Waiting for the owner to begin another stage. Ctrl-C leaves.")
    began = time.monotonic()
    while time.monotonic() < deadline:
        if _is_behind(folder, _look(invite)):
            return True
        time.sleep(min(_LONGEST_PAUSE, 0.2 + (time.monotonic() - began) / 20))
    return False


def take_part(asked: Asked, reporter: Reporter, began: float, *, starts: bool, follows: bool = False) -> ExitStatus:
    """With `starts`, `asked` also holds the recipe of the project's first stage, as under `pretrain --invite`."""
    given = asked.values
    invite = Invite.read(given["invite"])
    ask = partial(keep_asking, partial(visitor.describe, invite), given.get("join_timeout", MAX_TIMEOUT_DAYS * 86_400))
    out = given.get("out") or (default_out(given) if starts else None)
    folder, status = NodeFolder(Path(out).absolute()) if out else None, ExitStatus(Exit.DONE)
    with processes.on_pause_signals(interrupt):
        while True:
            can_begin = folder and (starts or folder.stored_settings()) and status.code != Exit.NEXT_STAGE
            description = _look(invite) if can_begin else ask(reporter)
            folder = folder or join.default_folder(description)  # type: ignore[arg-type]
            is_behind, place = _is_behind(folder, description), folder.place()
            stages = [each.stage.number for each in (description, place) if each]
            if starts and max(stages, default=1) > 1:
                reporter.note("The project is past its first stage, so its own settings hold, and not this command's.")
                starts = False
            if description and is_behind and not starts and (place or not folder.stored_settings()):
                join.set_up(folder, invite, description, given, reporter)
                what = "Took the run's settings" if not place else f"Moved on to stage {description.stage.number}"
                reporter.note(f"{what}. This node's folder is {folder.path}.")
            elif status.code == Exit.NEXT_STAGE:
                raise BadInput(f"{folder.path} holds none of this project's stages. Choose another --out.")
            own = asked if starts else Asked(_own_values(given, folder))
            was_finished = folder.finished()
            refills = was_finished and _coordinator_lacks_the_model(invite)
            status = run_stage(own.with_values({"out": str(folder.path)}), reporter, began, refills=refills)
            if status.code == Exit.NEXT_STAGE:
                continue
            if status.code != Exit.DONE or not folder.finished():
                return status
            if _is_behind(folder, description := _look(invite)):
                continue
            if description and not was_finished:
                folder.write_card(folder.model, description.story)
            deadline = began + given.get("time_limit", math.inf)
            if not (follows and _wait_for_next_stage(invite, folder, deadline, reporter)):
                return status
