"""`eftdist.pretrain` and `eftdist.load_run`."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eftdist import processes
from eftdist.errors import BadInput, Exit
from eftdist.health import Health
from eftdist.models.shapes import find_model
from eftdist.run.checkpoint.run_folder import RunFolder
from eftdist.run.config.asked import Asked
from eftdist.run.config.settings import flag, parse, setting_name
from eftdist.run.folder_state import FolderReader, FolderState
from eftdist.run.job import default_out


@dataclass(frozen=True)
class Run:
    """A run's folder, as it was when it was opened. docs/architecture.md gives the keys."""

    path: Path
    status: FolderState
    model: Path | None  # the folder for `from_pretrained`, once the run is done
    settings: dict[str, Any] = field(repr=False)
    metrics: list[dict[str, Any]] = field(repr=False)
    summary: dict[str, Any] = field(repr=False)
    # It holds the time since the last step, which must not make two readings of one folder unequal.
    health: Health = field(repr=False, compare=False)


def load_run(path: str | os.PathLike[str]) -> Run:
    """Raises ValueError for a folder that holds no run."""
    folder = RunFolder(Path(path).expanduser().absolute())
    reader = FolderReader(folder)
    try:
        settings = folder.stored_settings()
        reader.refresh()
    except BadInput as error:
        raise ValueError(str(error)) from None
    if not settings:
        raise ValueError(f"{path} is not a run's folder")
    settings["model"] = find_model(settings["model"])
    model = folder.model if folder.model.is_dir() else None
    return Run(folder.path, reader.state, model, settings, folder.metrics(), reader.summary, reader.health())


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _arguments(name: str, value: Any, scratch: Path) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    if isinstance(value, dict):  # a model's shape
        (scratch / "config.json").write_text(json.dumps(value))
        value = scratch / "config.json"
    if not isinstance(value, list):
        return [f"{flag(name)}={value}"]
    if name in ("data", "val_data"):  # these flags are repeated, since a path may hold a comma
        return [f"{flag(name)}={each}" for each in value]
    return [f"{flag(name)}={','.join(map(str, value))}"]


def _relay(command: list[str]) -> tuple[int, str]:
    """Prints the command's output as it comes, and gives its exit code and its last error."""
    error, parent = "", os.getpid()
    # A notebook sets FORCE_COLOR, under which rich takes a pipe for a terminal, and prints each frame of the view.
    environment = {name: value for name, value in os.environ.items() if name not in ("FORCE_COLOR", "TTY_COMPATIBLE")}
    with subprocess.Popen(
        command,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # so that an interrupt reaches the command only once, through this process
        preexec_fn=lambda: processes.die_with_parent(parent),
    ) as process:
        assert process.stdout
        while True:
            try:
                for line in process.stdout:
                    print(line, end="", flush=True)
                    if line.startswith("error: "):
                        error = line.removeprefix("error: ").strip()
                return process.wait(), error
            except KeyboardInterrupt:
                process.send_signal(signal.SIGINT)


def pretrain(config: str | os.PathLike[str] | None = None, **settings: Any) -> Run:
    """Runs `eftdist pretrain` with these settings, named as in a config file, and gives the run. An interrupt saves
    and pauses it. Raises ValueError for bad input, and RuntimeError for a run that fails or diverges.

    The run has a process of its own, since ranks can be neither forked from one that has used torch nor spawned from a
    notebook.
    """
    try:
        given = {setting_name(name): _plain(value) for name, value in settings.items() if value is not None}
        values = Asked.read(_plain(config), parse(given)).values
    except BadInput as error:
        raise ValueError(str(error)) from None
    given["out"] = values.get("out") or default_out(values)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = [word for name, value in given.items() for word in _arguments(name, value, Path(scratch))]
        arguments += [f"--config={_plain(config)}"] if config else []
        code, message = _relay([sys.executable, "-m", "eftdist", "pretrain", *arguments])
    if code == Exit.BAD_INPUT:
        raise ValueError(message)
    if code not in (Exit.DONE, Exit.PAUSED):
        raise RuntimeError(message or f"the run ended with code {code}")
    if code == Exit.PAUSED and not RunFolder(Path(given["out"])).config.exists():
        raise KeyboardInterrupt  # the interrupt came before the run began
    return load_run(given["out"])
