"""`invite`, `revoke` and `change`: the commands of a project's owner."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from eftdist.cli import terminal
from eftdist.cli.options import Config, with_settings
from eftdist.cli.view import View
from eftdist.errors import BadInput
from eftdist.run.config.settings import RECIPE, parse
from eftdist.units import parse_count

Owner = Annotated[str, typer.Argument(metavar="OWNER", help="The file `owner`, from the coordinator's folder.")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The member's name, as status and the model's card show it.")]


def invite(
    owner: Owner,
    name: Name,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new file, to send to that person.")],
    watch_only: Annotated[bool, typer.Option("--watch-only", help="It allows `eftdist status`, and no more.")] = False,
) -> None:
    """Make one person's invite."""
    from eftdist.rounds.net import protocol, visitor
    from eftdist.rounds.net.invite import Invite

    where = Invite.read(owner)
    if out.exists():
        raise BadInput(f"{out} exists already. Choose another --out.")
    out.parent.mkdir(parents=True, exist_ok=True)
    out.touch(0o600)  # so that a place which cannot be written is found before the name is taken
    try:
        answer = visitor.ask(where, protocol.Admit(name, watch_only))
    except BaseException:
        out.unlink()
        raise
    replace(where, secret=answer["secret"]).write(out)
    terminal.say(f"Wrote {out}, the invite of {answer['name']}. Send it privately.")


def revoke(owner: Owner, name: Name) -> None:
    """End one person's invite at once. What their boxes have trained stays in the model."""
    from eftdist.rounds.net import protocol, visitor
    from eftdist.rounds.net.invite import Invite

    answer = visitor.ask(Invite.read(owner), protocol.Revoke(name))
    terminal.say(f"The invite of {answer['name']} no longer works.")


def parse_step(text: str | None, flag: str) -> int | None:
    try:
        if text is not None and (step := parse_count(text)) < 0:
            raise ValueError("0 or more")
    except ValueError as error:
        raise BadInput(f"{flag} must be {error}, not {text!r:.80}") from error
    return None if text is None else step


@with_settings([*RECIPE, "share_data", "cache_dir"], show_defaults=False)
def change(
    flags: dict[str, Any],
    owner: Owner,
    config: Config = None,
    from_step: Annotated[
        str | None,
        typer.Option(
            metavar="N", help="Go back to the last snapshot that is not past this step.", rich_help_panel="Main"
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and show the change, and make none.", rich_help_panel="Main")
    ] = False,
) -> None:
    """Begin the project's next stage, with other settings. `--steps +N` and `--tokens +N` count from now."""
    lengths = {name: flags[name].strip() for name in ("steps", "tokens") if name in flags}
    values = parse(flags | {name: text.removeprefix("+") for name, text in lengths.items()})
    step, is_relative = parse_step(from_step, "--from-step"), any(text.startswith("+") for text in lengths.values())
    from eftdist.member.change import change
    from eftdist.rounds.net.invite import Invite
    from eftdist.run.config.asked import Asked

    where, asked = Invite.read(owner), Asked.read(config, values)
    with View() as view:
        change(where, asked, view, from_step=step, is_relative=is_relative, dry_run=dry_run)
