"""Gives a command the flags of a run's settings."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import typer

from eftdist.run.config.settings import COMMON, FIELDS, UNLISTED, flag
from eftdist.units import parse_switch

Config = Annotated[
    str | None,
    typer.Option(metavar="FILE|RECIPE", help="A YAML file of settings, or a recipe's name.", rich_help_panel="Main"),
]
Follow = Annotated[
    bool, typer.Option("--follow", help="After the end, wait for the project's next stage.", rich_help_panel="Main")
]
InviteFile = Annotated[str, typer.Argument(metavar="INVITE", help="An invite's file, or its one line.")]


def _show_all_flags(context: typer.Context, is_wanted: bool) -> None:
    if not is_wanted:
        return
    for parameter in context.command.params:
        if parameter.name in FIELDS:
            parameter.hidden = FIELDS[parameter.name].metadata["help"] == UNLISTED  # type: ignore[attr-defined]
    typer.echo(context.get_help())
    raise typer.Exit


HelpAll = Annotated[
    bool, typer.Option("--help-all", help="Show every flag, and exit.", callback=_show_all_flags, is_eager=True)
]


def _parameter(name: str, show_default: bool, hides_rare: bool) -> inspect.Parameter:
    setting = FIELDS[name]
    about, default = setting.metadata, setting.default
    shown = ",".join(map(str, default)) if isinstance(default, tuple) else str(default or "")
    style = {
        "help": about["help"] + (f" [dim]Default: {shown}.[/]" if show_default and shown else ""),
        "rich_help_panel": about["group"],
        "show_default": False,
        "hidden": about["help"] == UNLISTED or (hides_rare and not about["scope"] & COMMON),
    }
    kind: Any
    if about["parse"] is parse_switch:
        kind, option = bool | None, typer.Option(None, f"{flag(name)}/--no-{flag(name)[2:]}", **style)
    else:
        kind = list[str] | None if name in ("data", "val_data") else str | None
        option = typer.Option(None, flag(name), metavar=about["metavar"], **style)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind)


def with_settings(
    names: Iterable[str] = FIELDS, show_defaults: bool = True, hides_rare: bool = False
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The command's first argument gets the flags that were given, still as text. They go through the parser that
    config files go through, so both take the same spellings and give the same errors."""
    names = list(names)

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in names}
            command({name: value for name, value in given.items() if value is not None}, **arguments)

        own = list(inspect.signature(command).parameters.values())[1:]
        parameters = [*own, *(_parameter(name, show_defaults, hides_rare) for name in names)]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
