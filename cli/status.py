"""`eftdist status`."""

import contextlib
import json
import time
from typing import Annotated, Any

import typer
from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from eftdist import processes
from eftdist.cli import terminal
from eftdist.cli.view import View
from eftdist.errors import BadInput
from eftdist.tools.page import words
from eftdist.tools.page.words import NONE
from eftdist.units import printable, show_bit_rate, show_bytes, show_count, show_waiting

_WATCH_SECONDS = 2
_HEALTH_STYLES = {
    "improving": "bold green",
    "done": "bold green",
    "waiting": "bold yellow",
    "stalled": "bold yellow",
    "worsening": "bold red",
    "diverged": "bold red",
}


def _node_row(node: dict[str, Any]) -> list[str]:
    state = node["state"]
    if node.get("download_bytes"):
        state += f", {show_bytes(node['downloaded_bytes'])} of {show_bytes(node['download_bytes'])}"
    return [
        str(node["node"]),
        node.get("host") or NONE,
        state,
        show_count(node["tokens_per_s"]) if node.get("tokens_per_s") else NONE,
        f"{node['loss']:.4f}" if node.get("loss") else NONE,
        show_waiting(node["waiting"], node["waits_for"]) if "waiting" in node else NONE,
        show_bit_rate(node["upload_bits_per_s"]) if "upload_bits_per_s" in node else NONE,
    ]


def _figures(status: dict[str, Any]) -> RenderableType:
    """Each figure is a cell, so that no line breaks within one."""
    figures = [f"{name[0].upper()}{name[1:]}: {value}" for name, value in words.figures(status).items()]
    if status.get("sync_every"):
        figures.append(f"Steps in a round: {status['sync_every']:,}")
    return Columns(map(Text, figures), padding=(0, 3))


def draw_status(status: dict[str, Any]) -> RenderableType:
    if "error" in status:
        return Text(printable(f"Out of touch with the run: {status['error']}."))
    health, position = status["health"], words.position(status)
    summary = (f"{health['summary']}.", _HEALTH_STYLES[health["state"]])
    parts: list[RenderableType] = [Text.assemble(summary, " ", printable(health["cause"]))]
    lines = [health["advice"], position and f"{position}.", words.notice(status)]
    if status["state"] == "done" and status.get("has_model"):
        lines.append("`eftdist fetch` gets the model.")
    parts += [Text(printable(line)) for line in lines if line]
    parts.append(_figures(status))
    if stages := words.stage_lines(status):
        parts += ["", *(Text(printable(line)) for line in stages)]
    if status.get("members"):
        parts += ["", terminal.make_table(words.MEMBER_HEADER, words.member_rows(status["members"]))]
    if status.get("nodes"):
        header = ["node", "host", "state", "tokens/s", "loss", "waiting", "uplink"]
        parts += ["", terminal.make_table(header, map(_node_row, status["nodes"]))]
    parts += [Text(printable(status["advice"]))] if status.get("advice") else []
    return Group(*parts)


def status(
    where: Annotated[str, typer.Argument(metavar="INVITE|RUN_FOLDER", help="An invite, or the folder of a run.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON; with --watch, a line for each look.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep looking until the run is done.")] = False,
    serve: Annotated[
        str | None,
        typer.Option(
            metavar="PORT",
            help="Serve a live page to this machine. 0.0.0.0:PORT serves it to others, with a token in its link.",
        ),
    ] = None,
) -> None:
    """Show how a run is going, its step, losses and time left, and each member's state, speed and share."""
    if serve is not None and (as_json or watch):
        raise BadInput("--serve shows the run on a page, so leave out --json and --watch")
    from eftdist.rounds.net.visitor import NotYet
    from eftdist.tools.page.sources import open_source

    source = open_source(where)
    if serve is not None:
        from eftdist.tools.page import server

        processes.make_output_lossy()  # the page must outlast its terminal
        server.serve(source, where, serve, View())
        return
    is_live = watch and not as_json and terminal.out.is_terminal
    with Live(console=terminal.out, auto_refresh=False) if is_live else contextlib.nullcontext() as live:
        while True:
            try:
                answer = source.status()
            except NotYet as error:
                if not watch:
                    raise
                answer = {"state": "unreachable", "error": str(error)}
            if as_json:
                typer.echo(json.dumps(answer))
            elif live:
                live.update(draw_status(answer), refresh=True)
            else:
                terminal.show(draw_status(answer))
            if not watch or answer["state"] in ("done", "diverged"):
                return
            time.sleep(_WATCH_SECONDS)
