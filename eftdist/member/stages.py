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
from eftdist.rounds.net.protocol import StageName
from eftdist.rounds.net.visitor import Description, Outline
from eftdist.run.config.asked import Asked, Values
from eftdist.run.config.settings import JOIN, MAX_TIMEOUT_DAYS, RECIPE, RULE, RULE_FILE, SOURCE, names_where
from eftdist.run.job import default_out
from eftdist.run.pretrain import interrupt

_LONGEST_PAUSE = 15  # seconds between looks for a next stage


def _look(invite: Invite) -> Outline | None:
    try:
        return visitor.outline(invite)
    except visitor.NotYet:
        return None


def _is_behind(folder: NodeFolder, outline: Outline | None) -> bool:
    """Whether the folder lacks the project's newest stage. One that has a later stage refills the coordinator."""
    place = folder.place()
    if not outline or not place:
        return bool(outline)
    if place.stage.project != outline.stage.project:
        raise BadInput(f"{folder.path} belongs to another project than the invite's. Choose another --out.")
    return place.stage != outline.stage and place.stage.number <= outline.stage.number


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


def _coordinator_lacks_the_model(invite: Invite, folder: NodeFolder) -> bool:
    """Whether a finished folder has more than the coordinator, as after the coordinator's was lost or restored."""
    try:
        status = visitor.status(invite)
    except visitor.NotYet:
        return False
    place = folder.place()
    has_later_stage = place is not None and place.stage.number > status["stage"]
    return has_later_stage or not (status["state"] == "done" and status["has_model"])


def _move_on(folder: NodeFolder, invite: Invite, description: Description, given: Values, reporter: Reporter) -> None:
    is_new = not folder.place()
    join.set_up(folder, invite, description, given, reporter)
    if description.run.mending:
        reporter.warn(f"{description.run.mending.cause} The project goes back to step {description.run.first_step:,}.")
    what = "Took the run's settings" if is_new else f"Moved on to stage {description.stage.number}"
    reporter.note(f"{what}. This node's folder is {folder.path}.")
    with contextlib.suppress(visitor.NotYet):
        folder.prune_stages([each["stage"] for each in visitor.status(invite)["snapshots"] if each["kind"] == "end"])


def _wait_for_next_stage(invite: Invite, stage: StageName, deadline: float, reporter: Reporter) -> bool:
    reporter.note("Waiting for the owner to begin another stage. Ctrl-C leaves.")
    began = time.monotonic()
    while time.monotonic() < deadline:
        outline = _look(invite)
        if outline and outline.stage != stage:
            return True
        time.sleep(min(_LONGEST_PAUSE, 0.2 + (time.monotonic() - began) / 20))
    return False


def take_part(asked: Asked, reporter: Reporter, began: float, *, starts: bool, follows: bool = False) -> ExitStatus:
    """With `starts`, `asked` also holds the recipe of the project's first stage, as under `pretrain --invite`."""
    given = asked.values
    invite, deadline = Invite.read(given["invite"]), began + given.get("time_limit", math.inf)
    patience = given.get("join_timeout", MAX_TIMEOUT_DAYS * 86_400)
    describe = partial(keep_asking, partial(visitor.describe, invite), patience, reporter)
    with processes.on_pause_signals(interrupt):
        if given.get("out") or starts:
            folder = NodeFolder(Path(given.get("out") or default_out(given)).absolute())
        else:
            folder = join.default_folder(describe())
        is_stage_over = False
        while True:
            outline = _look(invite)
            if not outline and (is_stage_over or not (starts or folder.stored_settings())):
                outline = keep_asking(partial(visitor.outline, invite), patience, reporter)
            if outline and outline.stopped_because:
                if not follows:
                    return ExitStatus(Exit.DIVERGED, f"{outline.stopped_because} `eftdist status` says how to go on.")
                reporter.warn(outline.stopped_because)
                if not _wait_for_next_stage(invite, outline.stage, deadline, reporter):
                    return ExitStatus(Exit.PAUSED)
                continue

            is_behind, place = _is_behind(folder, outline), folder.place()
            if starts and any(each.stage.number > 1 for each in (outline, place) if each):
                if not is_stage_over:
                    reporter.note(
                        "The project is past its first stage, so its own settings hold, and not this command's."
                    )
                starts = False
            if is_behind and not starts and (place or not folder.stored_settings()):
                _move_on(folder, invite, describe(), given, reporter)
            elif is_stage_over:
                raise BadInput(f"{folder.path} holds none of this project's stages. Choose another --out.")

            own = asked if starts else Asked(_own_values(given, folder))
            was_finished = folder.finished()
            refills = was_finished and _coordinator_lacks_the_model(invite, folder)
            status = run_stage(own.with_values({"out": str(folder.path)}), reporter, began, refills=refills)
            is_stage_over = status.code == Exit.NEXT_STAGE
            if is_stage_over:
                continue
            if status.code != Exit.DONE or not folder.finished():
                return status
            outline = _look(invite)
            if _is_behind(folder, outline) or (outline and outline.stopped_because):
                continue
            if outline and not was_finished:
                with contextlib.suppress(visitor.NotYet):
                    folder.write_card(folder.model, visitor.describe(invite).story)
            place = folder.place()
            if not (follows and place and _wait_for_next_stage(invite, place.stage, deadline, reporter)):
                return status
