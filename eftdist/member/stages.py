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
from eftdist.run.config.overrides import Overrides, Values, sources
from eftdist.run.config.settings import MAX_TIMEOUT_DAYS, RECIPE, RULE_FILE, RULE_SETTINGS
from eftdist.run.job import default_out
from eftdist.run.pretrain import interrupt

_OWN_CADENCE = ("log_every", "save_every", "save_interval", "keep")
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
    paths = [
        path for name in ("data", "val_data") for path in sources(stored.get(name, [])) if Path(path).is_absolute()
    ]
    place, is_shared = folder.place(), any(Path(path).is_relative_to(folder.path / SHARED_DATA) for path in paths)
    has_moved = any(not any(Path("/").glob(path.lstrip("/"))) and not Path(path).exists() for path in paths)
    takes_data = not is_shared and (has_moved or not place or place.stage.number == 1)
    rules = [name for name in RULE_SETTINGS if RULE_FILE.fullmatch(given.get(name, ""))]
    kept = [*_OWN_CADENCE, *rules, *("data", "val_data") * takes_data]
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


def take_part(given: Values, reporter: Reporter, began: float, *, starts: bool, follows: bool = False) -> ExitStatus:
    """With `starts`, `given` also holds the recipe of the project's first stage, as under `pretrain --invite`."""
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
            values = (given if starts else _own_values(given, folder)) | {"out": str(folder.path)}
            was_finished = folder.finished()
            refills = was_finished and _coordinator_lacks_the_model(invite)
            status = run_stage(Overrides(values), reporter, began, refills=refills)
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
