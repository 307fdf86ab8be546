"""`coordinate`, `join` and `fetch`: the commands for a run between machines."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from eftdist.cli import terminal
from eftdist.cli.options import Follow, InviteFile, with_settings
from eftdist.cli.owner import parse_step
from eftdist.cli.view import View
from eftdist.run.config.settings import JOIN, names_where, parse


@with_settings(["master_addr", "master_port", "secret_file"])
def coordinate(
    flags: dict[str, Any],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder for the project, and for its files `invite` and `owner`.")
    ] = Path("hub"),
) -> None:
    """Run the coordinator, which relays between the nodes of a run and keeps its weights. It needs no GPU."""
    values = parse(flags)
    from eftdist.coordinator.command import coordinate

    coordinate(out, values.get("master_addr"), values.get("master_port"), values.get("secret_file"), View())


@with_settings(names_where(JOIN), show_defaults=False)
def join(
    flags: dict[str, Any],
    invite: InviteFile,
    follow: Follow = False,
) -> None:
    """Take part in a run, with its settings. Run the same command again to come back after a pause."""
    began, values = time.monotonic(), parse(flags | {"invite": invite})
    from eftdist.member.stages import take_part
    from eftdist.run.config.asked import Asked

    with View() as view:
        status = take_part(Asked.read(None, values), view, began, starts=False, follows=follow)
    if status.message:
        terminal.error(status.message)
    raise typer.Exit(status.code)


def fetch(
    invite: InviteFile,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")],
    step: Annotated[
        str | None, typer.Option(metavar="N", help="Get the last snapshot that is not past this step.")
    ] = None,
) -> None:
    """Download a run's newest model as a transformers folder, during the run or after it."""
    wanted = parse_step(step, "--step")
    from eftdist.member.fetch import fetch_model
    from eftdist.rounds.net.invite import Invite

    with View() as view:
        fetched = fetch_model(Invite.read(invite), out, wanted, view)
    stage = f", from stage {fetched.stage.number}," * (fetched.stage.number > 1 or wanted is not None)
    terminal.say(f"The model at step {fetched.step:,} of {fetched.last_step:,}{stage} is in {out}.")
