"""`eftdist scale`: short runs over ranks, nodes and exchanges, and what they predict for larger ones."""

import os
import shlex
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any

from eftdist.config_files import read_mapping
from eftdist.errors import BadInput
from eftdist.launcher import hardware
from eftdist.launcher.placement import check_batch_fits
from eftdist.reporter import Reporter
from eftdist.rounds.schedule import FRAGMENTS, SYNC_EVERY
from eftdist.run.checkpoint.run_folder import RunFolder
from eftdist.run.config.asked import Asked, as_settings
from eftdist.run.config.exchanges import EXCHANGES
from eftdist.run.config.settings import ROUNDS, names_where, parse
from eftdist.run.job import configure
from eftdist.storage import write_json
from eftdist.tools.experiments import network
from eftdist.tools.experiments.nodes import run_on_nodes
from eftdist.tools.experiments.runner import shell_command
from eftdist.tools.experiments.scale_projections import MeasuredRun, measured_link, projections
from eftdist.tools.experiments.scale_views import chart, tables
from eftdist.tools.report.charts import draw
from eftdist.tools.report.own_files import check_replaceable

FORMAT_VERSION = 1
# Only speed matters here, so the runs are short and need no download. Settings that are given win.
DEFAULTS = {"data": "builtin", "pack": True, "steps": 20, "log_every": 2, "eval_rows": 1}


@dataclass(frozen=True)
class Case:
    scaling: str  # strong: the global batch stays; weak: each rank gets the whole of it
    exchange: str
    nodes: int
    nproc: int
    batch_size: int
    link: float | None  # bit/s

    @property
    def name(self) -> str:
        link = f"-{self.link:.0f}bit" if self.link else ""
        return f"{self.exchange}-{self.nodes}x{self.nproc}-batch{self.batch_size}{link}"


def cases(
    given: dict[str, Any],
    scalings: list[str],
    exchanges: list[str],
    nodes: list[int],
    nprocs: list[int],
    link: float | None,
) -> list[Case]:
    batch, found = as_settings(parse(given)).batch_size, []
    for scaling, exchange, count, nproc in product(scalings, exchanges, sorted(nodes), sorted(nprocs)):
        rows = batch * (count * nproc if scaling == "weak" else 1)
        check_batch_fits(rows, count * nproc)
        found.append(Case(scaling, exchange, count, nproc, rows, link if count > 1 else None))
    return found


def _given(given: dict[str, Any], case: Case) -> dict[str, Any]:
    own = {"exchange": case.exchange, "nproc": case.nproc, "batch_size": case.batch_size}
    if EXCHANGES[case.exchange].synchronous:
        own |= dict.fromkeys(names_where(ROUNDS))
    elif "steps" not in given:  # whole rounds, so that each line of metrics has its share of the turns
        every = parse(given).get("sync_every", SYNC_EVERY)
        own = {"steps": 2 * every, "log_every": every // FRAGMENTS} | own
    return {name: x for name, x in (DEFAULTS | given | own).items() if name != "tokens" and x is not None}


def _values(given: dict[str, Any], case: Case, out: Path) -> dict[str, Any]:
    return parse(_given(given, case)) | {"out": str(out / case.name), "resume": True}


def _measured(case: Case, out: Path) -> dict[str, Any]:
    summary = RunFolder(out / case.name).summary()
    step, waiting = summary["step_seconds"], summary["wait_seconds"] or 0.0
    timing = {"step_seconds": step, "compute_seconds": step - waiting, "wait_seconds": waiting}
    copied = {name: summary[name] for name in ("tokens_per_s", "wire_bytes", "peak_memory_bytes", "parameters")}
    identity, vocabulary = summary["identity"], read_mapping(out / case.name / "model/config.json")["vocab_size"]
    model = {"model": identity["model"], "seq_len": identity["seq_len"], "vocabulary": vocabulary}
    return asdict(case) | {"ranks": case.nodes * case.nproc} | timing | copied | model


def _with_efficiency(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Adds each run's throughput per rank, relative to the run with the fewest ranks (the dense one, if any)."""
    base = min(rows, key=lambda row: (row["ranks"], not EXCHANGES[row["exchange"]].exact))
    return [
        row | {"efficiency": row["tokens_per_s"] / row["ranks"] * base["ranks"] / base["tokens_per_s"]} for row in rows
    ]


def scale(given: dict[str, Any], wanted: list[Case], project_links: list[float], out: Path, reporter: Reporter) -> None:
    check_replaceable(out / "scale.json", [out / "scale.png"])
    machine = hardware.probe()
    settings = [
        configure(Asked.read(None, _values(given, case, out)), machine, case.nodes * case.nproc, Reporter())
        for case in wanted
    ]
    waiting = list({case.name: case for case in wanted if not RunFolder(out / case.name).finished()}.values())
    most = max((case.nodes * case.nproc for case in waiting), default=0)
    if most > machine.gpus > 0:
        raise BadInput(f"{most} ranks need {most} GPUs, and this machine has {machine.gpus}. --slurm uses a cluster.")
    if most > machine.cores and not machine.gpus:
        reporter.warn(f"{most} ranks will take turns on {machine.cores} cores, which shows as waiting")
    if any(case.link for case in waiting):
        with network.Network(2, max(case.link or 0 for case in waiting)):
            pass  # fails now, with what it needs, if namespaces are not allowed
    # A rank gets the same threads in every case, so that the cases compare.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, machine.cores // max(most, 1))))
    for number, case in enumerate(waiting, 1):
        reporter.note(f"[{number}/{len(waiting)}] {case.name}")
        run_on_nodes(_values(given, case, out), case.nodes, case.link, machine)

    rows = _with_efficiency([_measured(case, out) for case in wanted])
    rate, link_use = measured_link(rows)
    projected = projections(list(map(MeasuredRun, rows, settings)), project_links, link_use)
    results = {"measured": rows, "measured_link_rate": rate, "projected": projected}
    write_json(out / "scale.json", {"format_version": FORMAT_VERSION} | results)
    draw(chart(rows), out / "scale.png")
    for table in tables(results):
        reporter.table(*table)
    reporter.note(f"Wrote scale.json and scale.png to {out}.")


def write_slurm_job(given: dict[str, Any], wanted: list[Case], out: Path, reporter: Reporter) -> None:
    """Writes a script that runs the cases one after another, in an allocation that fits the largest."""
    script = out / "scale.sbatch"
    check_replaceable(script, [out / f"{case.name}.yaml" for case in wanted])
    lines = ["#!/bin/bash", "#SBATCH --job-name=eftdist-scale", f"#SBATCH --ntasks={max(c.nodes for c in wanted)}"]
    lines += ["#SBATCH --spread-job", "set -e", f"cd {shlex.quote(str(Path.cwd()))}"]
    for case in {case.name: case for case in wanted}.values():
        command = shell_command(_given(given, case), out / case.name)
        lines.append(f"srun --ntasks={case.nodes} --nodes=1-{case.nodes} --distribution=cyclic {command}")
    script.write_text("\n".join([*lines, ""]), encoding="utf-8")
    gpus = f"--ntasks-per-node=1 --gpus-per-node={max(case.nproc for case in wanted)}"
    reporter.note(f"Submit with: sbatch {gpus} {shlex.quote(str(script))}")
    reporter.note("Afterwards, this command without --slurm makes the table and the plot.")
