"""Runs `pretrain` in a process of its own, with its messages in a log."""

import os
import shlex
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import yaml

from eftdist import processes
from eftdist.errors import Exit, Failure, gist
from eftdist.member.pretrain import pretrain
from eftdist.reporter import Reporter
from eftdist.run.config.asked import Asked
from eftdist.run.config.settings import RULE, flag, names_where


class _Log(Reporter):
    def note(self, text: str) -> None:
        print(text, flush=True)

    warn = error = note


def _run(values: dict[str, Any], log: Path, environment: dict[str, str], enter: Callable[[], None] | None) -> None:
    os.environ.update(environment)
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    if enter:
        enter()
    try:
        status = pretrain(Asked.read(None, values), _Log())
        code, message = status.code, status.message
    except (Failure, OSError) as error:
        code, message = getattr(error, "code", Exit.FAILED), gist(error)
    except KeyboardInterrupt:
        code, message = Exit.PAUSED, None
    if message:
        _Log().error(message)
    sys.exit(code)


def start_run(
    values: dict[str, Any],
    log: Path,
    *,
    cuda: bool,
    environment: dict[str, str] | None = None,
    enter: Callable[[], None] | None = None,
) -> BaseProcess:
    """`values` are parsed settings. The process calls `enter` first, and exits with the run's exit code."""
    return processes.start(_run, values, log, environment or {}, enter, cuda=cuda)


def last_words(log: Path) -> str:
    """Returns the last line of a run's log, which names the cause if the run failed."""
    lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
    return f"{lines[-1] if lines else 'it left no message'} (see {log})"


def visible_gpus(gpus: int) -> list[str]:
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:gpus] if named else [str(index) for index in range(gpus)]


def shell_command(given: dict[str, Any], out: Path) -> str:
    """Returns the run's command for a job script, and writes its settings to a file beside `out`."""
    config = out.with_name(f"{out.name}.yaml")
    config.parent.mkdir(parents=True, exist_ok=True)
    config.write_text(yaml.safe_dump(given, allow_unicode=True), encoding="utf-8")
    # A config file may not name an optimizer's Python file, so optimizers are given as flags too.
    optimizers = [word for name in names_where(RULE) if given.get(name) for word in (flag(name), given[name])]
    arguments = ["--config", str(config), *optimizers, "--out", str(out), "--resume"]
    return shlex.join([sys.executable, "-m", "eftdist", "pretrain", *arguments])
