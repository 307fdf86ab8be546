"""`pretrain` and `prepare`."""

import json
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from eftdist.cli import terminal
from eftdist.cli.options import Config, Follow, HelpAll, with_settings
from eftdist.cli.stderr_reporter import StderrReporter
from eftdist.cli.view import View
from eftdist.errors import BadInput
from eftdist.run.config.settings import ROWS, names_where, parse
from eftdist.units import counted, show_count


def _dry_run(asked: Any, flags: dict[str, Any], config: str | None, gpu: str | None, as_json: bool) -> None:
    from eftdist.tools.planner.dry_run import dry_run

    result = dry_run(asked, flags, config, gpu, StderrReporter() if as_json else View(), as_json=as_json)
    if as_json:
        print(json.dumps(result, indent=2))


@with_settings(hides_rare=True)
def pretrain(
    flags: dict[str, Any],
    config: Config = None,
    follow: Follow = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan, and train nothing.", rich_help_panel="Main")
    ] = False,
    gpu: Annotated[
        str | None,
        typer.Option(
            metavar="NAMES",
            help="With --dry-run: plan for other machines, such as rtx4090, or rtx3090,2xrtx4090 for two unequal ones.",
            rich_help_panel="Main",
        ),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="With --dry-run: print the plan as JSON.", rich_help_panel="Main")
    ] = False,
    help_all: HelpAll = False,
) -> None:
    """Pretrain a Llama, on one GPU, on many, or across nodes. These are the usual flags; --help-all shows the rest."""
    began, values = time.monotonic(), parse(flags)
    from eftdist.run.config.asked import Asked

    if gpu and not dry_run:
        raise BadInput(
            "--gpu is for planning with --dry-run. To choose among this machine's, set CUDA_VISIBLE_DEVICES."
        )
    if as_json and not dry_run:
        raise BadInput("--json needs --dry-run. A run writes metrics.jsonl and summary.json into its folder.")
    asked = Asked.read(config, values)  # finds most typos before the seconds that importing torch takes
    from eftdist.member import pretrain as training

    if dry_run:
        _dry_run(asked, flags, config, gpu, as_json)
        return
    with View() as view:
        status = training.pretrain(asked, view, began, follow)
    if status.message:
        terminal.error(status.message)
    raise typer.Exit(status.code)


@with_settings([*names_where(ROWS), "steps", "tokens", "batch_size", "eval_rows"])
def prepare(
    flags: dict[str, Any],
    config: Config = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="A folder to copy and use as --data, in place of the cache.", rich_help_panel="Main"
        ),
    ] = None,
) -> None:
    """Tokenize as much of a corpus as a run needs, for a machine with no network."""
    values = parse(flags)
    from eftdist.data import prepare as preparing
    from eftdist.run.config.asked import data_draw, data_request, data_settings

    settings = data_settings(config, values, out)
    with View() as view:
        results = list(preparing.prepare(data_request(settings), data_draw(settings).rows_after(0), view, out))
    for each in results:
        terminal.say(
            f"{each.folder} holds {counted(each.rows, 'training row')} ({show_count(each.tokens)} tokens"
            f"{', the whole source' * each.is_whole_source}) and {counted(each.validation_rows, 'validation row')}."
        )
        terminal.say("The first rows, with ⟦brackets⟧ around what is learnt:")
        for number, row in enumerate(each.samples, 1):
            terminal.say(f"  {number}. {row}")
