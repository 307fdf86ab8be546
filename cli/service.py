"""`eftdist service install` and `eftdist service remove`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from eftdist.cli.stderr_reporter import StderrReporter
from eftdist.cli.view import View
from eftdist.errors import BadInput, unknown
from eftdist.run.config.settings import FIELDS, RULE, names_where, parse
from eftdist.tools import service

_INVITE_SCHEME = "eftdist://"
_PATHS = ("invite", "out", "cache_dir", "offload_dir", "secret_file")
_PATHS_OR_NAMES = ("data", "val_data", *names_where(RULE))


def _check_command(command: str) -> None:
    if command not in service.COMMANDS:
        raise unknown("command for a service", command.partition(_INVITE_SCHEME)[0], service.COMMANDS)


def _with_absolute_paths(given: dict[str, Any]) -> dict[str, Any]:
    paths = {name: str(Path(given[name]).expanduser().absolute()) for name in _PATHS if name in given}
    values = parse({name: value for name, value in (given | paths).items() if name in FIELDS})
    if named := {name: values[name] for name in _PATHS_OR_NAMES if name in values}:
        from eftdist.run.config.asked import Asked

        paths |= Asked.read(None, named).values
    return given | paths


def _check(command: str, given: dict[str, Any], invite_line: str | None) -> None:
    """Finds now what would otherwise fail where nobody is looking."""
    from eftdist.rounds.net.invite import Invite, read_secret

    if command == "coordinate":
        if "master_addr" not in given and not Path(given["out"], "invite").exists():
            raise BadInput("coordinate needs --master-addr: this machine's address or name, as the nodes will reach it")
        if "secret_file" in given:
            read_secret(given["secret_file"])
    else:
        Invite.read(invite_line or given["invite"])


def _spelled(parameter: Any, value: Any) -> list[str]:
    if parameter.param_type_name == "argument":
        return [value]
    if parameter.is_flag:
        return parameter.opts[:1] if value else parameter.secondary_opts[:1]
    return [f"{parameter.opts[0]}={each}" for each in (value if isinstance(value, list | tuple) else [value])]


def install(
    context: typer.Context,
    command: Annotated[str, typer.Argument(metavar="join|coordinate ...", help="The command, with its arguments.")],
    only_print: Annotated[bool, typer.Option("--print", help="Show the unit, and change nothing.")] = False,
) -> None:
    """Write a unit and start it. `join` also gets --follow."""
    _check_command(command)
    # Before anything can repeat it in a message, an invite's line gives way to the path at which it will be kept.
    invite_line = next(iter(re.findall(rf"{_INVITE_SCHEME}[^\s`>]*", " ".join(context.args))), None)
    words = [str(service.kept_invite_path()) if _INVITE_SCHEME in word else word for word in context.args]
    root: Any = context.find_root().command
    real = root.get_command(context, command)
    parsed = real.make_context(command, words).params
    given = _with_absolute_paths({name: value for name, value in parsed.items() if value not in (None, [], ())})
    _check(command, given, invite_line)
    arguments = [word for each in real.params if each.name in given for word in _spelled(each, given[each.name])]
    if command == "join" and "--follow" not in arguments:
        arguments.append("--follow")
    if not only_print:
        service.install(command, arguments, invite_line, View())
        return
    typer.echo(service.unit_text(command, arguments), nl=False)
    if invite_line:
        StderrReporter().note(f"Without --print, the invite would be kept in {service.kept_invite_path()}.")


def remove(
    command: Annotated[str | None, typer.Argument(metavar="[join|coordinate]", help="Both, by default.")] = None,
) -> None:
    """Stop the service and remove its unit. The run's folder stays."""
    if command:
        _check_command(command)
    service.remove((command,) if command else service.COMMANDS, View())
