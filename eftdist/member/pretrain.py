"""`eftdist pretrain`. With an invite, the node also follows its project from stage to stage."""

import time

from eftdist.errors import BadInput, Exit
from eftdist.launcher.rank import ExitStatus
from eftdist.member.node import run_stage
from eftdist.member.stages import take_part
from eftdist.reporter import Reporter
from eftdist.run.config.asked import Asked


def pretrain(asked: Asked, reporter: Reporter, began: float | None = None, follows: bool = False) -> ExitStatus:
    """`began` is when `--time-limit` started counting."""
    began = began or time.monotonic()
    if "invite" in asked.values:
        return take_part(asked, reporter, began, starts=True, follows=follows)
    if follows:
        raise BadInput("--follow waits for a project's next stage, so it needs --invite.")
    status = run_stage(asked, reporter, began)
    if status.code == Exit.NEXT_STAGE:
        return ExitStatus(Exit.FAILED, "The project has moved on to another stage. Go on with `eftdist join INVITE`.")
    return status
