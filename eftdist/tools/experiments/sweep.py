"""`eftdist sweep`: runs a grid over this machine's GPUs or cores, or writes it as a Slurm array."""

import shlex
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from eftdist import processes
from eftdist.errors import BadInput, Exit
from eftdist.launcher import hardware
from eftdist.reporter import Reporter
from eftdist.run.checkpoint.run_folder import RunFolder
from eftdist.run.config.asked import Asked
from eftdist.run.config.settings import parse
from eftdist.run.job import configure
from eftdist.tools.experiments.grid import Point
from eftdist.tools.experiments.runner import last_words, shell_command, start_run, visible_gpus
from eftdist.tools.experiments.sweep_columns import columns
from eftdist.tools.report.own_files import check_replaceable, check_report_folder
from eftdist.tools.report.report import report
from eftdist.units import counted


def _values(point: Point, out: Path) -> dict[str, Any]:
    """Gives each run one rank by default, since separate runs use several GPUs better than one run does."""
    return {"nproc": 1} | parse(point.given) | {"out": str(out / point.name), "resume": True, "nodes": 1}


def _check(points: list[Point], out: Path, machine: hardware.Machine) -> None:
    for point in points:
        values = _values(point, out)
        try:
            configure(Asked.read(None, values), machine, values["nproc"], Reporter())
        except BadInput as error:
            raise BadInput(f"{point.name}: {error}") from error


def _has_ended(folder: RunFolder) -> bool:
    return folder.finished() or folder.summary().get("status") == "diverged"


def _slots(machine: hardware.Machine, ranks: int, jobs: int | None) -> list[dict[str, str]]:
    """Returns the environment variables for each of the runs that go on at the same time."""
    jobs = jobs or max(1, (machine.gpus or machine.cores) // ranks)
    gpus, slots = visible_gpus(machine.gpus), []
    for slot in range(jobs):
        own = {gpus[(slot * ranks + rank) % len(gpus)] for rank in range(ranks)} if gpus else set()
        threads = {"OMP_NUM_THREADS": str(max(1, machine.cores // (jobs * ranks)))}
        slots.append(threads | ({"CUDA_VISIBLE_DEVICES": ",".join(sorted(own))} if own else {}))
    return slots


def _run_all(waiting: list[Point], out: Path, slots: list[dict[str, str]], cuda: bool, reporter: Reporter) -> set[int]:
    """Runs the points as slots come free, and returns their exit codes."""
    running: dict[Any, tuple[BaseProcess, Point, dict[str, str]]] = {}
    codes: set[int] = set()
    total, ended = len(waiting), 0

    def pause(number: int) -> None:
        codes.add(Exit.PAUSED)
        waiting.clear()
        for process, _, _ in running.values():
            process.terminate()

    with processes.on_pause_signals(pause):
        while waiting or running:
            while waiting and slots:
                point, slot = waiting.pop(0), slots.pop()
                process = start_run(_values(point, out), out / f"{point.name}.log", cuda=cuda, environment=slot)
                running[process.sentinel] = (process, point, slot)
            for sentinel in wait(list(running)):
                process, point, slot = running.pop(sentinel)
                process.join()
                slots.append(slot)
                code, ended = process.exitcode or 0, ended + 1
                codes.add(Exit.PAUSED if -code in processes.PAUSE_SIGNALS else code)
                folder = RunFolder(out / point.name)
                if folder.finished():
                    reporter.note(f"[{ended}/{total}] {point.name}: validation loss {folder.summary()['val_loss']:.4f}")
                else:
                    reporter.warn(f"[{ended}/{total}] {point.name}: {last_words(out / f'{point.name}.log')}")
    return codes


def sweep(points: list[Point], out: Path, jobs: int | None, reporter: Reporter) -> Exit:
    check_report_folder(out)
    machine = hardware.probe()
    _check(points, out, machine)
    folders = {point.name: RunFolder(out / point.name) for point in points}
    waiting = [point for point in points if not _has_ended(folders[point.name])]
    slots = _slots(machine, max(_values(point, out)["nproc"] for point in points), jobs)
    reporter.note(
        f"{counted(len(points), 'run')}, {len(waiting)} to do, {len(slots)} at a time. Their logs are in {out}."
    )
    out.mkdir(parents=True, exist_ok=True)
    codes = _run_all(waiting, out, slots, machine.gpus > 0, reporter)

    if started := [folder.path for folder in folders.values() if folder.summary()]:
        report(started, out, reporter, columns(points))
    # A diverged run is a result, not a failure of the sweep.
    codes -= {Exit.DONE, Exit.DIVERGED}
    if codes:
        reporter.note("Not every run has ended. The same command goes on from here.")
    return next((code for code in (Exit.PAUSED, Exit.BAD_INPUT) if code in codes), Exit.FAILED if codes else Exit.DONE)


def write_slurm_array(points: list[Point], out: Path, reporter: Reporter) -> None:
    script = out / "sweep.sbatch"
    check_replaceable(script, [out / f"{point.name}.yaml" for point in points])
    # The login node's hardware says nothing of the compute nodes'.
    _check(points, out, hardware.Machine(0, "unknown", 0, False, 1, None))
    cases = [f"  {index}) exec {shell_command(point.given, out / point.name)} ;;" for index, point in enumerate(points)]
    lines = ["#!/bin/bash", "#SBATCH --job-name=eftdist-sweep", f"#SBATCH --array=0-{len(points) - 1}"]
    lines += ["#SBATCH --signal=B:USR1@120", f"cd {shlex.quote(str(Path.cwd()))} || exit"]
    script.write_text("\n".join([*lines, 'case "$SLURM_ARRAY_TASK_ID" in', *cases, "esac\n"]), encoding="utf-8")
    reporter.note(f"Submit {counted(len(points), 'run')} with: sbatch --gpus=1 {shlex.quote(str(script))}")
    reporter.note("Submitting again resumes them. Afterwards, this command without --slurm makes the report.")
