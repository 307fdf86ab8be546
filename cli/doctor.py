"""`doctor`."""

import json
from functools import partial
from typing import Annotated, Any

import typer

from eftdist.cli import terminal
from eftdist.cli.options import with_settings
from eftdist.cli.stderr_reporter import StderrReporter
from eftdist.run.config.settings import parse
from eftdist.units import counted

_PLACEMENT = ("nproc", "nodes", "node_rank", "master_addr", "master_port", "join_timeout", "rank_timeout")
_MEASURED = ("model", "seq_len", "batch_size", "micro_batch_size", "precision", "activation_checkpointing", "compile")


class _Progress(StderrReporter):
    def progress(self, task: str, done: int, total: int) -> None:
        self.note(f"[{done + 1}/{total}] {task}")


def _show(as_json: bool, report: dict[str, Any]) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
        return
    devices = "; ".join(dict.fromkeys(node["device"] for node in report["nodes"]))
    ranks = f"{counted(report['ranks'], 'rank')} on {counted(len(report['nodes']), 'node')}"
    checks = report["checks"]
    rows = [[each["name"], each["result"].replace("failed", "FAILED"), each["detail"]] for each in checks]
    title = f"{ranks} ({devices}), {report['backend']}, {report['precision']}."
    terminal.show_table(["check", "result", "found"], rows, title)
    for each in (each for each in checks if each["result"] == "failed"):
        terminal.say(f"To avoid the fault in '{each['name']}', train with {each['avoid']}.")
    terminal.say("No check failed." if report["passed"] else "For a bug report, run this again with --json.")


@with_settings([*_PLACEMENT, *_MEASURED], show_defaults=False)
def doctor(
    flags: dict[str, Any],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON for a bug report, in place of the table.", rich_help_panel="Main")
    ] = False,
) -> None:
    """Check every fast path and exchange on your own GPUs and nodes, and measure their speed and link."""
    values = parse(flags)
    from eftdist.run.config.asked import Asked

    asked = Asked.read(None, values)
    from eftdist.tools.doctor.examine import examine

    status = examine(asked, _Progress(), partial(_show, as_json))
    if status.message:
        terminal.error(status.message)
    raise typer.Exit(status.code)
