"""`pretrain` and `prepare`."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from eftdist.cli import terminal
from eftdist.cli.options import Config, with_settings
from eftdist.cli.view import View
from eftdist.config.settings import DATA_SETTINGS, parse
from eftdist.errors import BadInput
from eftdist.units import counted, show_count


@with_settings()
def pretrain(
    flags: dict[str, Any],
    config: Config = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the sizes, and train nothing.", rich_help_panel="Main")
    ] = False,
    gpu: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="With --dry-run: estimate times for a GPU such as rtx4090.", rich_help_panel="Main"
        ),
    ] = None,
) -> None:
    """Pretrain a Llama, on one GPU, on many, or across nodes."""
    began, values = time.monotonic(), parse(flags)
    from eftdist.config.overrides import Overrides

    if gpu and not dry_run:
        raise BadInput(
            "--gpu is for planning with --dry-run. To choose among this machine's, set CUDA_VISIBLE_DEVICES."
        )
    overrides = Overrides.read(config, values)  # finds most typos before the seconds that importing torch takes
    from eftdist.train import pretrain as training

    if dry_run:
        from eftdist.plan.forecast import show_forecast

        plan = training.dry_run(overrides, gpu, View())
        if gpu or (plan.settings.link and plan.machine.peak(plan.settings.precision)):
            show_forecast(plan, flags, config, View())
        return
    with View() as view:
        status = training.pretrain(overrides, view, began)
    if status.message:
        terminal.error(status.message)
    raise typer.Exit(status.code)


@with_settings([*DATA_SETTINGS, "steps", "tokens", "batch_size", "eval_rows"])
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
    """Tokenize as much of a corpus as a run needs."""
    values = parse(flags)
    from eftdist.config.overrides import data_requests, data_settings
    from eftdist.data import cache

    requests = data_requests(data_settings(config, values))
    if out and len(requests) > 1:
        raise BadInput("--out holds one source. Prepare each by itself, and give pretrain all the folders.")
    for request in requests:
        with View() as view:
            store = cache.prepare(request, view, out)
        train, rows = store.splits["train"], counted(store.rows("train"), "training row")
        terminal.say(
            f"{store.folder} holds {rows} ({show_count(train.tokens)} tokens"
            f"{', the whole source' * train.complete}) and {counted(store.rows('validation'), 'validation row')}."
        )
