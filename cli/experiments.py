"""`report`, `sweep` and `scale`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from eftdist.cli.options import Config, with_settings
from eftdist.cli.view import View
from eftdist.errors import BadInput, unknown
from eftdist.run.config.settings import FIELDS, MEETING, names_where, parse, setting_name
from eftdist.units import parse_bit_rate

# The settings that `sweep` and `scale` choose themselves, and so have no flags for.
_PLACEMENT = ("out", "resume", *names_where(MEETING))
_SCALED = ("nproc", "exchange", "tokens", "epochs", "stop_at", "time_limit", "link", "share")


def _main(text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel="Main")


Slurm = Annotated[bool, _main("Write a Slurm script, and run nothing.", "--slurm")]


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Runs, or folders of runs.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write HTML, Markdown, CSV and PNG here.")
    ] = None,
) -> None:
    """Compare runs, finished or not: a table of losses by optimizer, and curves."""
    from eftdist.tools.report import report as reports

    reports.report(runs, out, View())


@with_settings(name for name in FIELDS if name not in _PLACEMENT)
def sweep(
    flags: dict[str, Any],
    out: Annotated[Path, _main("The folder for the runs and the report.", metavar="DIR")],
    config: Annotated[str | None, _main("Settings with a `grid`, or a built-in sweep.", metavar="FILE|NAME")] = None,
    grid: Annotated[list[str] | None, _main("An axis, such as lr=1e-3,2e-3. Repeat it.", metavar="NAME=A,B")] = None,
    seeds: Annotated[str | None, _main("Short for --grid seed=...", metavar="A,B")] = None,
    jobs: Annotated[str | None, _main("Runs at a time; by default, one per GPU or core.", metavar="N")] = None,
    slurm: Slurm = False,
) -> None:
    """Run a grid over any settings and seeds, and report on it. The same command resumes."""
    parse(flags)
    if jobs is not None and not (jobs.isdecimal() and 0 < int(jobs) <= 1024):
        raise BadInput(f"--jobs must be from 1 to 1,024, not {jobs!r}")
    from eftdist.tools.experiments import grid as grids
    from eftdist.tools.experiments import sweep as sweeps

    points = grids.points(config, flags, grids.flag_axes(grid or [], seeds))
    if slurm:
        sweeps.write_slurm_array(points, out, View())
    else:
        raise typer.Exit(sweeps.sweep(points, out, int(jobs) if jobs else None, View()))


def _parse_list(name: str, text: str) -> list[Any]:
    return list(dict.fromkeys(parse({name: item})[name] for item in text.split(",")))


def _rate(flag: str, text: str) -> float:
    try:
        return parse_bit_rate(text)
    except ValueError as error:
        raise BadInput(f"{flag} must be {error}, not {text!r}") from error


@with_settings((name for name in FIELDS if name not in _PLACEMENT + _SCALED), show_defaults=False)
def scale(
    flags: dict[str, Any],
    out: Annotated[Path, _main("The folder for the runs, the JSON and the plot.", metavar="DIR")],
    config: Config = None,
    nproc: Annotated[str | None, _main("Ranks per node; 1,2 by default, or 1 with --link.", metavar="A,B")] = None,
    nodes: Annotated[str | None, _main("Node counts; 1 by default, or 1,2 with --link.", metavar="A,B")] = None,
    exchange: Annotated[str, _main("Exchanges to compare.", metavar="A,B")] = "dense,onebit",
    scaling: Annotated[
        str, _main("strong splits one batch over the ranks; weak gives each rank a whole batch.", metavar="A,B")
    ] = "strong,weak",
    link: Annotated[str | None, _main("Put the nodes behind a link of this rate. Needs root.", metavar="RATE")] = None,
    project: Annotated[str, _main("Links to project for.", metavar="RATE,RATE")] = "1gbit,10gbit",
    slurm: Slurm = False,
) -> None:
    """Measure strong and weak scaling, and project it. Runs are 20 steps on built-in text unless told otherwise."""
    parse(flags)
    scalings = list(dict.fromkeys(name.strip().lower() for name in scaling.split(",")))
    for name in set(scalings) - {"strong", "weak"}:
        raise unknown("scaling", name, ["strong", "weak"])
    node_counts = _parse_list("nodes", nodes or ("1,2" if link else "1"))
    rank_counts = _parse_list("nproc", nproc or ("1" if link else "1,2"))
    rate = _rate("--link", link) if link else None
    projected = [_rate("--project", each) for each in project.split(",")]
    if rate and (slurm or max(node_counts) == 1):
        raise BadInput("--link shapes a link between nodes on this machine, so it needs --nodes above 1 and no --slurm")
    from eftdist.config_files import find_config, read_mapping
    from eftdist.run.config.asked import read_config, refuse_code_from_files
    from eftdist.tools.experiments import scale as scales

    given = flags
    if config:
        refuse_code_from_files(read_config(config), flags)
        given = {setting_name(key): x for key, x in read_mapping(find_config(config, "recipes")).items()} | flags
    cases = scales.cases(given, scalings, _parse_list("exchange", exchange), node_counts, rank_counts, rate)
    if slurm:
        scales.write_slurm_job(given, cases, out, View())
    else:
        scales.scale(given, cases, projected, out, View())
