"""`export`, `eval` and `generate`: what is done with a trained model."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from eftdist.cli import terminal
from eftdist.cli.options import with_settings
from eftdist.cli.view import View
from eftdist.config.settings import parse
from eftdist.errors import BadInput
from eftdist.reporter import Reporter
from eftdist.units import printable

Weights = Annotated[Path, typer.Argument(metavar="RUN", help="A run, a checkpoint, a transformers folder or a hub id.")]


class _WarningsOnly(Reporter):
    def warn(self, text: str) -> None:
        terminal.warn(text)


def export(run: Weights, out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")]) -> None:
    """Write a checkpoint's model as a transformers folder."""
    from eftdist.checkpoint import format as checkpoints

    terminal.say(f"Exported {checkpoints.export(run, out, View())} to {out}.")


@with_settings(["data", "text_column", "seq_len", "pack", "eval_rows", "cache_dir"], show_defaults=False)
def evaluate(
    flags: dict[str, Any],
    run: Weights,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
) -> None:
    """Score a model: loss, perplexity and bits a byte. Settings default to the run's own."""
    values = parse(flags)
    from eftdist import inference

    with _WarningsOnly() if as_json else View() as view:
        scores = inference.evaluate(run, values, view)
    if as_json:
        typer.echo(json.dumps({name: value if math.isfinite(value) else None for name, value in scores.items()}))
        return
    row = [f"{scores['loss']:.4f}", f"{scores['perplexity']:.2f}", f"{scores['bits_per_byte']:.4f}"]
    header = ["model", "loss", "perplexity", "bits a byte", "rows", "tokens"]
    terminal.show_table(header, [[run, *row, f"{scores['rows']:,}", f"{scores['tokens']:,}"]])


def generate(
    run: Weights,
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "",
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 100,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.8,
    seed: Annotated[int, typer.Option(min=0, max=2**40)] = 0,
) -> None:
    """Continue a prompt."""
    if not 0 <= temperature < math.inf:
        raise BadInput(f"--temperature must be 0 or more, not {temperature}")
    from eftdist import inference

    text = inference.generate(run, prompt, max_new_tokens, temperature, seed, _WarningsOnly())
    typer.echo(printable(text, keep="\n\t"))
